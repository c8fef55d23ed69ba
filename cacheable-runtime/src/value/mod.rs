//! Values as bytes, and with their types erased so that the paths are compiled once.

mod canonical;
mod decoder;
mod digest;
mod encoding;
mod fingerprint;
mod layout;
mod read_back;
mod walk;
mod weight;
mod written;

use std::any::{Any, TypeId, type_name};
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use self::canonical::canonical;
use self::decoder::{Decoder, UnwrittenField, WrittenFields};
use self::digest::Structure;
pub(crate) use self::encoding::Encoding;
use self::fingerprint::Fingerprint;
pub(crate) use self::read_back::{Candidate, Comparison, Encoded, Traits};
use self::walk::Observer;
pub(crate) use self::weight::Survey;
pub(crate) use self::written::{Checks, Written};
use crate::base::BoxError;
use crate::base::trace::MayQuote;

/// Larger values are returned, not stored: they would stall Redis for everyone.
pub(crate) const MAX_VALUE_BYTES: usize = 16 << 20;

/// Deeper values are returned, not stored: cloning one could exhaust a task's stack.
const MAX_DEPTH: usize = 512;

/// The limit that a value is past.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum Limit {
    #[error("it is over 16 MiB")]
    Size,
    #[error("it is nested over 512 levels deep")]
    Depth,
}

/// How values are written to Redis. Every entry names its codec, so a fleet can change over gradually.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Codec {
    /// MessagePack with field names.
    #[default]
    MessagePack,
    /// JSON. A value that JSON cannot hold, such as NaN or a map with compound keys, is not stored.
    Json,
}

#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be cached",
    label = "a cached value is `Serialize + DeserializeOwned + Clone + Send + Sync + 'static`"
)]
pub trait Value: Serialize + DeserializeOwned + Clone + Send + Sync + 'static {}

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned + Clone + Send + Sync + 'static> Value for T {}

pub(crate) type Erased = Arc<dyn Any + Send + Sync>;

/// A value, or the knowledge that there is none.
pub(crate) type Stored = Option<Erased>;

/// Reports a value's structure, in its human-readable form or not, and gives its depth.
type Walk = fn(&dyn Any, bool, &mut dyn Observer) -> Result<usize, BoxError>;
type Decode = fn(Encoding, &[u8], &Decoder<'_>) -> Result<Erased, BoxError>;

/// The operations on one type of value.
pub(crate) struct ValueType {
    pub id: TypeId,
    pub name: fn() -> &'static str,
    pub fingerprint: fn() -> Fingerprint,
    encode: fn(&dyn Any, Encoding) -> Result<Vec<u8>, BoxError>,
    decode: Decode,
    walk: Walk,
    /// If the value is known to be an `Arc`, that `Arc` itself.
    pub shortcut: fn(&dyn Any) -> Option<Erased>,
}

/// A [`ValueType`] with the way in and out of `T`. Code that holds one needs no bounds on `T`, so a
/// value that lacks them is one compile error, not several.
pub(crate) struct Typed<T> {
    pub erased: ValueType,
    pub erase: fn(&T) -> Erased,
    restore: fn(Erased) -> Option<T>,
    pub from_shortcut: Option<fn(Erased) -> Option<T>>,
}

impl<T: Value> Typed<T> {
    pub const OF: &'static Self = &Self {
        erased: ValueType {
            id: TypeId::of::<T>(),
            name: type_name::<T>,
            fingerprint: fingerprint::of::<T>,
            encode: |value, encoding| {
                encoding.encode(value.downcast_ref::<T>().ok_or("not this type")?).map_err(may_quote)
            },
            decode: |encoding, bytes, decoder| {
                Ok(Arc::new(encoding.decode_with::<T>(bytes, decoder).map_err(may_quote)?))
            },
            walk: |value, is_human_readable, observer| {
                walk::walk(value.downcast_ref::<T>().ok_or("not this type")?, is_human_readable, observer)
            },
            shortcut: |_| None,
        },
        erase: |value| Arc::new(value.clone()),
        restore: |value| value.downcast().ok().map(Arc::unwrap_or_clone),
        from_shortcut: None,
    };
}

impl<T: Send + Sync + 'static> Typed<Arc<T>>
where
    Arc<T>: Value,
{
    /// Lets a local hit skip the erased `Arc` around the user's own, which saves one of its three waits for memory.
    pub const WITH_SHORTCUT: &'static Self = &Self {
        erased: ValueType { shortcut: |value| Some(Arc::<T>::clone(value.downcast_ref()?)), ..Self::OF.erased },
        from_shortcut: Some(|value| value.downcast().ok()),
        ..*Self::OF
    };
}

impl<T> Typed<T> {
    /// The outer `None` is for a value of another type, which the paths never give.
    pub fn restore(&self, value: Stored) -> Option<Option<T>> {
        value.map_or(Some(None), |value| (self.restore)(value).map(Some))
    }
}

/// Marks each error that is not the cache's own.
fn may_quote(error: BoxError) -> BoxError {
    if error.is::<Limit>() || error.is::<UnwrittenField>() { error } else { MayQuote(error.to_string()).into() }
}

impl ValueType {
    fn decode(&self, encoding: Encoding, bytes: &[u8], written: Option<&WrittenFields>) -> Result<Erased, BoxError> {
        encoding.on_enough_stack(written, &|decoder| (self.decode)(encoding, bytes, decoder))
    }

    /// Measures a value. After an error it is not safe to clone, since its depth is too great or unknown.
    pub fn survey(&self, value: &dyn Any, codec: Codec) -> Result<Survey, Limit> {
        weight::survey(|observer| self.observe(value, codec, observer))
    }

    /// A hash that is the same for equal values, whatever the order of their maps and sets.
    pub fn structure(&self, value: &dyn Any, codec: Codec) -> Option<u64> {
        let mut structure = Structure::new(false);
        self.observe(value, codec, &mut structure).ok().map(|_| structure.hash)
    }

    fn observe(&self, value: &dyn Any, codec: Codec, observer: &mut dyn Observer) -> Result<usize, BoxError> {
        encoding::catch_panic(|| (self.walk)(value, Encoding::from(codec).is_human_readable(), observer))
    }

    /// A generic `-> T` can hide a `Result` from the macro.
    pub fn is_result(&self) -> bool {
        (self.name)().starts_with("core::result::Result<")
    }
}
