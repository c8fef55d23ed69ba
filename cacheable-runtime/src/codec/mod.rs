//! Values as bytes, and with their types erased so that the paths are compiled once.

mod canonical;
mod fingerprint;
mod header;
mod walk;
mod weight;

use std::any::{Any, TypeId, type_name};
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use self::canonical::canonical;
pub(crate) use self::header::{FIXED_BYTES, Header};
use crate::error::BoxError;

/// Larger values are returned, not stored: they would stall Redis for everyone.
pub(crate) const MAX_VALUE_BYTES: usize = 16 << 20;

/// The same as JSON's limit. Deeper nesting could exhaust a task's stack.
const MAX_DEPTH: usize = 128;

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

impl Codec {
    fn encode<T: Serialize + ?Sized>(self, value: &T, out: &mut Vec<u8>) -> Result<(), BoxError> {
        match self {
            Self::MessagePack => Ok(rmp_serde::encode::write_named(out, value)?),
            Self::Json => Ok(serde_json::to_writer(out, value)?),
        }
    }

    pub(crate) fn decode<T: DeserializeOwned>(self, bytes: &[u8]) -> Result<T, BoxError> {
        match self {
            Self::MessagePack => {
                let mut decoder = rmp_serde::Deserializer::from_read_ref(bytes);
                decoder.set_max_depth(MAX_DEPTH);
                Ok(T::deserialize(&mut decoder)?)
            }
            Self::Json => Ok(serde_json::from_slice(bytes)?),
        }
    }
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

type Encode = fn(&dyn Any, Codec, &mut Vec<u8>) -> Result<(), BoxError>;

/// The operations on one type of value.
pub(crate) struct ValueType {
    pub id: TypeId,
    pub name: fn() -> &'static str,
    pub fingerprint: fn() -> u64,
    pub encode: Encode,
    pub decode: fn(Codec, &[u8]) -> Result<Erased, BoxError>,
    pub canonical: fn(&dyn Any) -> Option<Vec<u8>>,
    pub survey: fn(&dyn Any) -> weight::Survey,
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
            encode: |value, codec, out| codec.encode(value.downcast_ref::<T>().ok_or("not this type")?, out),
            decode: |codec, bytes| Ok(Arc::new(codec.decode::<T>(bytes)?)),
            canonical: |value| canonical(value.downcast_ref::<T>()?),
            survey: |value| value.downcast_ref::<T>().map(weight::survey).unwrap_or_default(),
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
    /// Lets a local hit skip the erased `Arc` around the user's own, which is one cache miss in three.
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

impl ValueType {
    /// Appends a value's bytes, unless they would read back as something else.
    pub fn encode_faithfully(&self, value: &Erased, codec: Codec, out: &mut Vec<u8>) -> Result<(), BoxError> {
        let survey = (self.survey)(&**value);
        if survey.has_some_null {
            return Err("it holds a `Some(None)` or `Some(())`, which would read back as `None`".into());
        }
        if survey.has_non_finite && codec == Codec::Json {
            return Err("it holds a NaN or an infinity, which JSON lacks".into());
        }
        let start = out.len();
        (self.encode)(&**value, codec, out)?;
        if out.len() - start > MAX_VALUE_BYTES {
            return Err("it is over 16 MiB".into());
        }
        Ok(())
    }

    /// A generic `-> T` can hide a `Result` from the macro.
    pub fn is_result(&self) -> bool {
        (self.name)().starts_with("core::result::Result<")
    }
}
