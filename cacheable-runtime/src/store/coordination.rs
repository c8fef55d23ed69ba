//! The part of a store through which processes work together.
//!
//! 1. **A lease has one holder among processes,** whose number is higher than the last one's. No removal or clear touches it.
//! 2. **A hash gets a new version with each new field,** and refuses one past its capacity.
//! 3. **A reload goes to one worker at a time.**
//! 4. **A write of the record's head keeps its answers.**

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

use super::{
    Field, Lease, Lock, LockAttempt, LockRequest, QueuedReload, RecordCopy, RecordPart, Store, StoreError, StoreResult,
    TtlHash, dispatch, dispatch_unsimulated, remote,
};
use crate::config::Mode;
use crate::key::Key;

/// The answer to a request to do a job that one process does for all.
pub(crate) enum Job {
    Leader(Lease),
    AskAgainIn(Duration),
}

/// Work and facts that processes share.
impl Store {
    /// The mode that an operator has set for all processes.
    pub async fn fleet_mode(&self) -> StoreResult<Mode> {
        dispatch!(self, store => store.fleet_mode().await, memory => Ok(Mode::Normal))
    }

    pub async fn set_fleet_mode(&self, mode: Mode) -> StoreResult<()> {
        dispatch!(self, store => store.set_fleet_mode(mode).await, memory => Ok(()))
    }

    /// Tries for a lease. It knows nothing of holders in this process, so in memory it is always granted.
    pub async fn try_lease(&self, key: &Key, will_wait: bool) -> StoreResult<LockAttempt<Lease, Infallible>> {
        let request = LockRequest::Lease { will_wait };
        match self {
            Self::Redis(store) => remote::lease(store, key, request, Lock::Redis).await,
            Self::Memory(_) => Ok(LockAttempt::Granted(Lease::unshared())),
            #[cfg(any(test, feature = "simulation"))]
            Self::Simulated(store) => remote::lease(store, key, request, Lock::Simulated).await,
        }
    }

    /// No user's lock has such a name, since `%` is escaped there.
    pub async fn try_lead(&self, job: &str) -> StoreResult<Job> {
        match self.try_lease(&Key::verbatim(&format!("%job:{job}")), false).await? {
            LockAttempt::Granted(lease) => Ok(Job::Leader(lease)),
            LockAttempt::CoolingDown(left) => Ok(Job::AskAgainIn(left + Duration::from_millis(1))),
            LockAttempt::Held(_) => Err(StoreError::Contended),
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

    /// The hash's version and its fields, or `None` if the version is still `known`.
    pub async fn read_hash(&self, hash: TtlHash, known: &str) -> StoreResult<Option<(String, Vec<Field>)>> {
        dispatch_unsimulated!(self, store => store.read_hash(hash, known).await,
            memory => Ok(store.hashes[hash as usize].read(known)))
    }

    /// Gives whether the field existed, or `None` if the hash is full.
    pub async fn write_field(&self, hash: TtlHash, field: Field) -> StoreResult<Option<bool>> {
        dispatch_unsimulated!(self, store => store.write_field(hash, &field).await,
            memory => Ok(store.hashes[hash as usize].write(field, hash.capacity())))
    }
}

/// The follower's record.
impl Store {
    /// One for each primary.
    pub async fn read_record(&self, part: RecordPart<'_>) -> StoreResult<Vec<RecordCopy>> {
        dispatch_unsimulated!(self, store => store.read_record(part).await, memory => Ok(vec![store.record_copy(part)]))
    }

    /// `None` if any of the copies is no longer as it was read, or the primaries have changed.
    #[cfg(feature = "postgres")]
    pub async fn replace_record(&self, changes: Vec<(&RecordCopy, Vec<u8>)>) -> StoreResult<Option<Vec<RecordCopy>>> {
        dispatch_unsimulated!(self, store => store.replace_record(changes).await,
            memory => Ok(Some(changes.into_iter().map(|(_, new)| store.replace_record(new)).collect())))
    }
}
