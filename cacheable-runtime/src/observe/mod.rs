//! What operators see: counters, hot and missed keys, the alarm, and the callers behind them.

mod alarm;
mod callers;
mod counters;
#[cfg(feature = "metrics")]
mod export;
mod stats;
mod tally;
mod watch;

pub use self::alarm::Alarm;
pub(crate) use self::callers::CallerLists;
pub use self::callers::{Caller, Listing};
pub(crate) use self::counters::{Count, Function, Functions, Warning};
pub use self::counters::{Site, name_of};
pub use self::stats::{Counts, Stats};
pub(crate) use self::tally::Tally;
pub use self::tally::{Ranked, rank};
pub(crate) use self::watch::Watch;
pub use self::watch::{Monitor, Report, Traffic};
