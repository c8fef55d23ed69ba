//! The marks of `replica_lag`. Each write of a key or tag leaves one, which lasts until every replica has that write.

use std::time::Duration;

/// How many of a key's latest marks a store keeps. `lag.lua` has the same number.
pub(super) const KEPT: usize = 8;
/// Stands for a mark that may end at any moment.
pub(super) const UNKNOWN: Duration = Duration::from_millis(1);

/// The time until the first of a key's marks ends, or zero if none stands. It takes the time left of each, oldest first.
pub(super) fn first_to_end(times_left: &[Duration]) -> Duration {
    match times_left.iter().position(|left| !left.is_zero()) {
        Some(0) if times_left.len() >= KEPT => UNKNOWN,
        Some(first) => times_left[first],
        None => Duration::ZERO,
    }
}
