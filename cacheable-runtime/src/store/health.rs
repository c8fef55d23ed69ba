//! The part of a store that knows its servers: which are in reach, which can be trusted, and what they announce.
//!
//! 1. **A primary answers no read on a connection that is not trusted,** and no entry from before a loss of data is usable.
//! 2. **A listener hears of other processes' removals,** or is told that it may have missed some.

use std::sync::Weak;
use std::time::Duration;

use super::redis::Redis;
use super::{CheckIn, Health, Listener, Primary, Receipt, Store, StoreError, StoreResult, Trust, dispatch, remote};
use crate::base::trace::Tier;
use crate::key::Key;

/// Servers and connections.
impl Store {
    /// Whether other processes see this store. Only then does a process keep local copies of its entries.
    pub fn is_shared(&self) -> bool {
        !matches!(self, Self::Memory(_))
    }

    pub fn tier(&self) -> Tier {
        if self.is_shared() { Tier::Redis } else { Tier::Memory }
    }

    /// Starts to pass other processes' invalidations to the listener, and waits for the first attempt to subscribe.
    pub async fn subscribe(&self, listener: Weak<dyn Listener>) {
        dispatch!(self, store => store.subscribe(listener).await, memory => ());
    }

    /// Waits until the listener has heard of every invalidation so far, or has been told that it missed some. False if that
    /// does not happen in time.
    pub async fn wait_for_invalidations(&self, limit: Duration) -> bool {
        // A heartbeat passes through only one of the shards.
        if self.as_redis().is_some_and(Redis::hides_shards) {
            return false;
        }
        dispatch!(self, store => store.waiters.is_subscribed() && store.waiters.heartbeats.wait_for_next(limit).await,
            memory => true)
    }

    /// A slot is a set of keys that one server holds. Outside Cluster there is only slot 0.
    pub fn slot(&self, key: &Key) -> u16 {
        dispatch!(self, store => store.slot(key), memory => 0)
    }

    pub fn slots(&self) -> Vec<u16> {
        (0..).take(dispatch!(self, store => store.slot_count(), memory => 1)).collect()
    }

    /// Whether the circuit breaker in front of this slot is closed.
    pub fn is_reachable(&self, slot: u16) -> bool {
        dispatch!(self, store => store.is_reachable(slot), memory => true)
    }

    pub fn is_any_reachable(&self) -> bool {
        dispatch!(self, store => store.is_any_reachable(), memory => true)
    }

    /// Whether a request for this key failed because its server is away, and not just slow or being replaced.
    pub fn is_outage(&self, key: &Key, error: &StoreError) -> bool {
        (*error == StoreError::Unavailable || !self.is_reachable(self.slot(key)))
            && dispatch!(self, store => store.has_outage(), memory => false)
    }

    /// Whether the key's server is known to be away.
    pub fn is_down(&self, key: &Key) -> bool {
        self.is_outage(key, &StoreError::TimedOut)
    }

    pub fn health(&self) -> Health {
        dispatch!(self, store => store.health(), memory => Health::default())
    }

    /// Frees every lock that this process holds.
    pub fn release_all_locks(&self) {
        dispatch!(self, store => remote::release_all(&**store), memory => ());
    }

    /// Ages every entry. False if the store's clock is not ours to move.
    pub fn advance(&self, time: Duration) -> bool {
        dispatch!(self, _store => false, memory => {
            _store.table.advance(time);
            true
        })
    }

    /// Entries that were locked before this time, on the server's clock, may have come back from an eviction.
    pub fn void_until(&self) -> u64 {
        dispatch!(self, store => remote::Server::void_until(&**store), memory => 0)
    }

    /// For the operator's tool.
    pub fn as_redis(&self) -> Option<&Redis> {
        if let Self::Redis(redis) = self { Some(redis) } else { None }
    }
}

/// Noticing that a server has gone back in time. A store in memory never does, and has no primaries.
impl Store {
    /// Counts the connections to primaries so far. A new one may have reached a server that lacks writes.
    #[inline]
    pub fn connections(&self) -> u32 {
        dispatch!(self, store => store.connections(), memory => 0)
    }

    pub fn primaries(&self) -> Vec<Primary> {
        dispatch!(self, store => store.primaries(), memory => Vec::new())
    }

    /// Ends once there is a new connection, or has been one since the last call.
    pub async fn primaries_changed(&self) {
        dispatch!(self, store => store.primaries_changed().notified().await, memory => std::future::pending().await);
    }

    pub fn is_kept_by(&self, key: &Key, primary: &Primary) -> bool {
        dispatch!(self, store => store.is_kept_by(key, primary), memory => true)
    }

    pub async fn check_in(&self, primary: &Primary, check_in: CheckIn) -> StoreResult<Receipt> {
        dispatch!(self, store => store.check_in(primary, check_in).await, memory => Err(StoreError::Unavailable))
    }

    /// It holds for the primary's present connection only.
    pub fn set_trust(&self, primary: &Primary, trust: Trust) {
        dispatch!(self, store => store.set_trust(primary, trust), memory => ());
    }
}
