//! The part of a store through which processes work together.
//!
//! 1. **A lease has one holder,** whose number is higher than the last one's. No removal or clear touches it.
//! 2. **A shared map gets a new version with each new field,** and refuses one past its capacity.
//! 3. **A reload goes to one worker at a time.**
//! 4. **A write of the record's head keeps its answers.**

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{OptionFuture, try_join_all};
use tokio::sync::Notify;

use super::lease::{Turn, Turns};
use super::{
    Field, Lease, Lock, QueuedReload, RecordCopy, RecordPart, SharedMap, Store, StoreError, StoreResult, dispatch,
    dispatch_unsimulated, remote,
};
use crate::config::Mode;
use crate::key::Key;

/// Work and facts that processes share.
impl Store {
    /// The mode that an operator has set for all processes.
    pub async fn fleet_mode(&self) -> StoreResult<Mode> {
        dispatch!(self, store => store.fleet_mode().await, memory => Ok(Mode::Normal))
    }

    pub async fn set_fleet_mode(&self, mode: Mode) -> StoreResult<()> {
        dispatch!(self, store => store.set_fleet_mode(mode).await, memory => Ok(()))
    }

    /// Waits for a lease.
    pub async fn lease(&self, key: &Key) -> StoreResult<Lease> {
        let (mut turn, waiter) = (self.turns().of(key).lock_owned().await, self.waiter(key));
        loop {
            let left;
            (turn, left) = match self.ask_for_lease(key, (true, turn)).await? {
                Ok(lease) => return Ok(lease),
                Err(refusal) => refusal,
            };
            OptionFuture::from(waiter.as_ref().map(|waiter| waiter.wait(left))).await;
        }
    }

    /// Gives the lease, or else the time until it lapses. That is not known if it is held in this process.
    pub async fn try_lease(&self, key: &Key) -> StoreResult<Result<Lease, Duration>> {
        let Ok(turn) = self.turns().of(key).try_lock_owned() else { return Ok(Err(Duration::MAX)) };
        Ok(self.ask_for_lease(key, (false, turn)).await?.map_err(|(_, left)| left))
    }

    /// For a job that one process does for all. No user's lock has such a name, since `%` is escaped there.
    pub async fn try_lead(&self, job: &str) -> StoreResult<Result<Lease, Duration>> {
        let nobody_else = if self.is_shared() { String::new() } else { crate::base::random::token() };
        self.try_lease(&Key::verbatim(&format!("%job:{job}{nobody_else}"))).await
    }

    fn turns(&self) -> &Turns {
        dispatch!(self, store => &store.waiters.turns, memory => &store.turns)
    }

    async fn ask_for_lease(&self, key: &Key, request: (bool, Turn)) -> StoreResult<Result<Lease, (Turn, Duration)>> {
        match self {
            Self::Redis(store) => remote::lease(store, key, request, Lock::Redis).await,
            Self::Memory(_) => Ok(Ok(Lease::unshared(request.1))),
            #[cfg(any(test, feature = "simulation"))]
            Self::Simulated(store) => remote::lease(store, key, request, Lock::Simulated).await,
        }
    }

    /// Adds a reload to a queue. A full queue drops its oldest.
    pub async fn post_reload(&self, queue: &str, argument: &[u8]) -> StoreResult<()> {
        dispatch_unsimulated!(self, store => store.post_reload(queue, argument).await, memory => {
            store.queues.post(queue, argument);
            Ok(())
        })
    }

    /// Up to `count` reloads: first those that a worker took `timeout` ago and has not finished, or else new ones.
    pub async fn take_reloads(&self, queue: &str, count: usize, timeout: Duration) -> StoreResult<Vec<QueuedReload>> {
        dispatch_unsimulated!(self, store => store.take_reloads(queue, count, timeout).await,
            memory => Ok(store.queues.take(queue, count)))
    }

    pub async fn finish_reload(&self, queue: &str, id: &str) -> StoreResult<()> {
        dispatch_unsimulated!(self, _store => _store.finish_reload(queue, id).await, memory => Ok(()))
    }

    /// Spares a worker in this process the wait for its next poll.
    pub fn queue_signal(&self, queue: &str) -> Arc<Notify> {
        dispatch_unsimulated!(self, store => store.queue_signals.of(queue), memory => store.queue_signals.of(queue))
    }

    /// The map's version and its fields, or `None` if the version is still `known`.
    pub async fn read_map(&self, map: SharedMap, known: &str) -> StoreResult<Option<(String, Vec<Field>)>> {
        dispatch!(self, store => store.read_map(map, known).await, memory => Ok(store.maps.lock()[map as usize].read(known)))
    }

    /// Gives whether the field existed, or `None` if the map is full.
    pub async fn write_field(&self, map: SharedMap, field: Field) -> StoreResult<Option<bool>> {
        dispatch!(self, store => store.write_field(map, field).await,
            memory => Ok(store.maps.lock()[map as usize].write(field, map.capacity())))
    }
}

/// The follower's record.
impl Store {
    /// One for each primary.
    pub async fn read_record(&self, part: RecordPart<'_>) -> StoreResult<Vec<RecordCopy>> {
        let reads: Vec<_> = self.record_places().into_iter().map(|place| self.exchange(place, part, None)).collect();
        if reads.is_empty() { Err(StoreError::Unavailable) } else { try_join_all(reads).await }
    }

    /// `None` if any of the copies is no longer as it was read, or the primaries have changed.
    pub async fn replace_record(&self, changes: Vec<(&RecordCopy, Vec<u8>)>) -> StoreResult<Option<Vec<RecordCopy>>> {
        if !changes.iter().map(|(old, _)| &old.place).eq(&self.record_places()) {
            return Ok(None);
        }
        let swaps = changes
            .iter()
            .map(|(old, new)| self.exchange(old.place.clone(), RecordPart::Head, Some((old.version(), new))));
        let copies = try_join_all(swaps.collect::<Vec<_>>()).await?;
        let mut pairs = copies.iter().zip(&changes);
        Ok(pairs.all(|(copy, (_, new))| new.get(..RecordCopy::HEAD_BYTES) == Some(&copy.bytes)).then_some(copies))
    }

    fn record_places(&self) -> Vec<String> {
        if self.is_shared() {
            self.primaries().into_iter().map(|primary| primary.place).collect()
        } else {
            vec![String::new()]
        }
    }

    async fn exchange(
        &self,
        place: String,
        part: RecordPart<'_>,
        change: Option<(&[u8], &[u8])>,
    ) -> StoreResult<RecordCopy> {
        let (bytes, now) = dispatch!(self, store => store.exchange_record(&place, part, change).await?,
            memory => store.exchange_record(part, change));
        Ok(RecordCopy { place, bytes, now })
    }
}
