//! What any program needs: errors, time, tasks, random ids, TLS and spans.

pub(crate) mod error;
mod macros;
pub(crate) mod random;
pub(crate) mod sweep;
pub(crate) mod tasks;
pub(crate) mod time;
#[cfg(feature = "tls")]
pub(crate) mod tls;
pub(crate) mod trace;
pub(crate) mod type_names;
#[cfg_attr(not(feature = "postgres"), allow(dead_code))]
pub(crate) mod wakes;
#[cfg(test)]
pub(crate) mod yield_point;

pub(crate) use self::error::{BoxError, Error, ErrorKind, Overloaded};
pub(crate) use self::macros::{debug, falls_back};
pub(crate) use self::random::{nonce, token};
pub(crate) use self::sweep::sweep;
pub(crate) use self::tasks::{Host, Place, Tasks, ask_provider};
pub(crate) use self::time::{AtomicInstant, Backoff, Clock, CoarseInstant, SeqNo, Sequence, Throttle, millis};
