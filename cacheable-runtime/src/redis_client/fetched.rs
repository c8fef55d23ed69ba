//! The bytes that a read gave. Callers that shared the read also share the decoding.

use std::any::{Any, TypeId};
use std::sync::{Arc, OnceLock};

type Decoded = Option<Arc<dyn Any + Send + Sync>>;
/// Callers decode alike if they have the same type and the same option.
type Decoder = (TypeId, bool);

/// What a server had for a key, and for each of the others that were read with it.
#[derive(Default)]
pub(crate) struct Read {
    pub value: Option<Fetched>,
    pub tags: Vec<Option<Fetched>>,
}

#[derive(Clone)]
pub(crate) enum Fetched {
    Own(Vec<u8>),
    Shared(Arc<Shared>),
}

pub(crate) struct Shared {
    bytes: Vec<u8>,
    /// The first caller's, with its value unless that failed to decode.
    decoded: OnceLock<(Decoder, Option<Decoded>)>,
}

impl Fetched {
    pub fn shared(bytes: Vec<u8>) -> Self {
        Self::Shared(Arc::new(Shared { bytes, decoded: OnceLock::new() }))
    }

    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Own(bytes) => bytes,
            Self::Shared(shared) => &shared.bytes,
        }
    }

    pub fn decode<E>(&self, reader: Decoder, decode: impl Fn() -> Result<Decoded, E>) -> Result<Decoded, E> {
        let Self::Shared(shared) = self else { return decode() };
        match shared.decoded.get_or_init(|| (reader, decode().ok())) {
            (first, Some(value)) if *first == reader => Ok(value.clone()),
            _ => decode(),
        }
    }
}
