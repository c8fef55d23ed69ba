//! What any program needs: errors, time, tasks, random ids, TLS and spans.

pub(crate) mod error;
pub(crate) mod random;
pub(crate) mod tasks;
pub(crate) mod time;
#[cfg(feature = "tls")]
pub(crate) mod tls;
pub(crate) mod trace;
pub(crate) mod type_names;
#[cfg(test)]
pub(crate) mod yield_point;
