//! Counters for each annotated function, and snapshots of them.

mod counters;
#[cfg(feature = "metrics")]
mod export;
mod stats;

pub(crate) use self::counters::{Count, Function, Functions, Warning};
pub use self::counters::{Site, name_of};
#[cfg(feature = "metrics")]
pub(crate) use self::export::export;
pub use self::stats::{Counts, Stats};
