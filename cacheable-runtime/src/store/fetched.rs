//! The bytes that a read gave. Callers that shared the read also share the decoding.

use std::any::TypeId;
use std::sync::{Arc, OnceLock};

use crate::base::error::BoxError;
use crate::entry::EntrySpec;
use crate::format::Header;
use crate::value::Stored;

/// What a server had for an entry, and for each of its tags.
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
    /// The first caller's type and `lossy` option, and its value unless that failed to decode.
    decoded: OnceLock<((TypeId, bool), Option<Stored>)>,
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

    /// `header` and `payload` are the two parts of these bytes.
    pub fn decode(&self, spec: &EntrySpec, header: &Header, payload: &[u8]) -> Result<Stored, BoxError> {
        let decode = || spec.value_type.decode_entry(&header.written(), payload, spec.policy.lossy);
        let Self::Shared(shared) = self else { return decode() };
        let reader = (spec.value_type.id, spec.policy.lossy);
        match shared.decoded.get_or_init(|| (reader, decode().ok())) {
            (first, Some(value)) if *first == reader => Ok(value.clone()),
            _ => decode(),
        }
    }
}
