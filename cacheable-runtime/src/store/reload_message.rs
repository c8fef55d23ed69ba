//! The text of a queued reload: the loader's argument as JSON. In a namespace, it is a mark and `[names, argument]`.
//!
//! The mark is no JSON, so a worker that knows no namespaces drops the message, and does not reload the wrong entry.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::key::Namespace;

const MARK: &[u8] = b"%in ";

pub(crate) fn encode<A: Serialize + ?Sized>(
    namespace: Option<&Namespace>,
    argument: &A,
) -> serde_json::Result<Vec<u8>> {
    match namespace {
        Some(namespace) => Ok([MARK, &serde_json::to_vec(&(namespace.names(), argument))?].concat()),
        None => serde_json::to_vec(argument),
    }
}

pub(crate) fn decode<A: DeserializeOwned>(text: &[u8]) -> serde_json::Result<(Option<Arc<Namespace>>, A)> {
    let Some(text) = text.strip_prefix(MARK) else { return Ok((None, serde_json::from_slice(text)?)) };
    let (names, argument): (Vec<String>, A) = serde_json::from_slice(text)?;
    Ok((Namespace::from_names(&names), argument))
}
