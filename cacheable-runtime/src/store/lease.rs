//! A lock that guards no entry: that of `Cache::lock`, of a schedule or of a filter's rebuild.

use std::future::pending;
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard, SetOnce};
use tokio::time::timeout;

use super::{Lock, StoreResult};
use crate::base::{Clock, CoarseInstant, sweep};
use crate::key::Key;

/// Dropping it frees the lock.
pub(crate) struct Lease {
    /// It is higher than that of each earlier holder.
    pub number: u64,
    /// `None` in a store that no other process shares, where it cannot be lost.
    pub(super) shared: Option<(Lock, Arc<Certainty>)>,
    /// Dropped last, so that the store hears of the release before the next task in this process asks it.
    pub(super) _turn: Turn,
}

pub(super) type Turn = OwnedMutexGuard<()>;

/// The queue, in this process, for each lease. Only its head asks the store.
#[derive(Default)]
pub(super) struct Turns(Mutex<HashMap<Key, Weak<AsyncMutex<()>>>>);

impl Turns {
    pub fn of(&self, key: &Key) -> Arc<AsyncMutex<()>> {
        let mut queues = self.0.lock();
        sweep(&mut queues, |queue| queue.strong_count() > 0);
        let queue = queues.get(key).and_then(Weak::upgrade).unwrap_or_default();
        queues.insert(key.clone(), Arc::downgrade(&queue));
        queue
    }
}

/// Until when no other process can have the lock. Once that time has passed, no late renewal brings it back.
pub(super) struct Certainty {
    until: Mutex<CoarseInstant>,
    is_lost: SetOnce<()>,
    /// The lease, less a margin for clocks that differ in speed and for a timer that is late.
    span: Duration,
    clock: Clock,
}

impl Lease {
    /// Its number comes from the wall clock, so that it also rises across restarts.
    pub(super) fn unshared(turn: Turn) -> Self {
        static LAST: Mutex<u64> = Mutex::new(0);
        let micros = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_micros() as u64);
        let mut last = LAST.lock();
        *last = micros.max(*last + 1);
        Self { number: *last, shared: None, _turn: turn }
    }

    /// Ends once the holder can no longer be sure.
    pub async fn lost(&self) {
        let Some((_, certainty)) = &self.shared else { return pending().await };
        while let Some(left) = certainty.time_left() {
            let _ = timeout(left, certainty.is_lost.wait()).await;
        }
    }

    /// Runs the work, or gives it up when the lease is lost.
    pub async fn guard<F: Future>(&self, work: F) -> Option<F::Output> {
        tokio::select! {
            biased;
            () = self.lost() => None,
            output = work => Some(output),
        }
    }

    /// Frees the lock, and waits until the server has done so.
    pub async fn release(&mut self) -> StoreResult<()> {
        match &mut self.shared {
            Some((lock, _)) => lock.free().await,
            None => Ok(()),
        }
    }

    /// Frees the lock, and keeps others from it for a time.
    pub fn cool_down(self, time: Duration) {
        if let Some((lock, _)) = self.shared {
            lock.cool_down(time);
        }
    }
}

impl Certainty {
    /// For a lock that is about to be requested.
    pub fn new(lease: Duration, clock: Clock) -> Arc<Self> {
        let span = (lease - lease / 10).saturating_sub(CoarseInstant::LAG);
        Arc::new(Self { until: Mutex::new(clock.now() + span), is_lost: SetOnce::new(), span, clock })
    }

    /// `None` once it is lost.
    pub fn time_left(&self) -> Option<Duration> {
        self.check(*self.until.lock())
    }

    fn check(&self, until: CoarseInstant) -> Option<Duration> {
        let left = until.since(self.clock.now());
        if left.is_zero() {
            self.lose();
        }
        (!self.is_lost.initialized()).then_some(left)
    }

    /// The server has renewed the lock, at some time after `sent_at`.
    pub fn confirm(&self, sent_at: CoarseInstant) {
        let mut until = self.until.lock();
        if self.check(*until).is_some() {
            *until = (sent_at + self.span).max(*until);
        }
    }

    pub fn lose(&self) {
        let _ = self.is_lost.set(());
    }
}
