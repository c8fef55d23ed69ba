//! What an operator sets for all processes: the mode, and the lists of callers.

pub(crate) mod callers;
pub(crate) mod mode;

use std::time::Duration;

pub(crate) use self::callers::{Caller, CallerLists, Listing};
pub(crate) use self::mode::Switch;
use crate::store::{Store, pipelined};

/// Reads both in one pipeline, and says when to do that again. While the store is away, what was last read stands.
pub(crate) async fn poll(store: &Store, switch: &mode::Switch, callers: &callers::CallerLists) -> Duration {
    let lists = async { callers.is_in_use() && callers.refresh().await.is_ok() };
    if let (Ok(mode), _) = pipelined(futures_util::future::join(store.fleet_mode(), lists)).await {
        switch.set_fleet(mode);
    }
    Duration::from_millis(if callers.is_in_use() { 250 } else { 500 })
}
