//! Taking changes to Redis and the local tier. A change that has been asked for is never dropped:
//! it is delivered, or it is owed.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};

use crate::backlog::Change;
use crate::clock::Moment;
use crate::context::Context;
use crate::error::Error;
use crate::redis::{Failure, Outcome, Redis, Removal, together};
use crate::state::{Cache, State, call_hook};

/// Changes that go to Redis together.
pub(super) const CHUNK: usize = 1000;

impl Cache {
    /// Delivers the changes, or inside `deferred` leaves them for its end.
    pub(crate) async fn change(&self, changes: Vec<Change>) -> Result<(), Error> {
        match Context::current().deferred {
            Some(deferred) => deferred.lock().extend(changes.into_iter().map(|change| (self.clone(), change))),
            None => self.state.deliver(changes).await?,
        }
        Ok(())
    }
}

/// Changes on their way, the next at the end. If the future is dropped, they are owed.
struct Underway<'a> {
    state: &'a Arc<State>,
    changes: Vec<Change>,
}

impl Drop for Underway<'_> {
    fn drop(&mut self) {
        for change in self.changes.drain(..) {
            self.state.owe(change);
        }
    }
}

impl State {
    pub(crate) async fn deliver(self: &Arc<Self>, mut changes: Vec<Change>) -> Result<(), Error> {
        // Admits go first: after an eviction, a reader asks the filter.
        let is_admit = |change: &Change| matches!(change, Change::Admit { .. });
        changes.sort_by_key(is_admit);
        let Some(redis) = &self.redis else {
            changes.iter().rev().for_each(|change| self.apply_locally(change));
            return Ok(());
        };
        let mut underway = Underway { state: self, changes };
        let mut result = Ok(());
        while let Some(next) = underway.changes.last() {
            let count = underway
                .changes
                .iter()
                .rev()
                .take(CHUNK)
                .take_while(|change| is_admit(change) == is_admit(next))
                .count();
            let start = underway.changes.len() - count;
            let outcomes = match result {
                // One time-out is enough for a caller to lose.
                Err(Failure::TimedOut) => vec![Err(Failure::TimedOut); count],
                _ => {
                    let sends = underway.changes[start..].iter().map(|change| self.send(redis, change));
                    together(async { join_all(sends.collect::<Vec<_>>()).await }).await
                }
            };
            for (change, outcome) in underway.changes.split_off(start).into_iter().zip(outcomes) {
                self.conclude(change, &outcome);
                if result != Err(Failure::TimedOut) {
                    result = outcome.and(result);
                }
            }
        }
        Ok(result?)
    }

    /// For a write that may yet commit: delivers without waiting, and again a lease later.
    pub(crate) fn deliver_in_doubt(self: &Arc<Self>, changes: Vec<Change>) {
        for change in changes {
            if let Some(early) = self.backlog.repeat_at(Moment::now() + self.tuning.lease, change.clone()) {
                self.owe(early);
            }
            self.start_replayer();
            self.apply_locally(&change);
            if let Some(redis) = &self.redis {
                // Queued now, so that this process's next read comes after it.
                let (sent, state) = (self.send(redis, &change), Arc::clone(self));
                self.tasks.chore(async move { state.conclude(change, &sent.await) });
            }
        }
    }

    pub(super) fn send(&self, redis: &Arc<Redis>, change: &Change) -> BoxFuture<'static, Outcome<()>> {
        let (Change::Admit { filter: name, .. } | Change::DistrustFilter(name)) = change else {
            return match change {
                Change::Remove(removal, key) => redis.remove(key, *removal).boxed(),
                _ => std::future::ready(Err(Failure::Owed)).boxed(),
            };
        };
        let (filter, redis, change) = (self.filters.named(name).cloned(), Arc::clone(redis), change.clone());
        Box::pin(async move {
            match (filter, change) {
                (None, _) => Ok(()),
                (Some(filter), Change::Admit { member, .. }) => filter.change(Some(&redis), &member, true).await,
                (Some(filter), _) => filter.distrust(&redis).await,
            }
        })
    }

    fn conclude(self: &Arc<Self>, change: Change, outcome: &Outcome<()>) {
        let Err(failure) = outcome else { return self.apply_locally(&change) };
        self.owe(change.clone());
        if let Change::Remove(_, key) = &change {
            self.failed_evictions.fetch_add(1, Ordering::Relaxed);
            if let Some(hook) = &self.tuning.on_failed_eviction {
                call_hook(|| hook(key, &failure.clone().into()));
            }
        }
    }

    pub(crate) fn owe(self: &Arc<Self>, change: Change) {
        if let Some(redis) = &self.redis {
            self.backlog.owe(redis, change.clone());
            self.start_replayer();
        }
        // Only now, or a read could slip between the two and keep a copy of the old value.
        self.apply_locally(&change);
    }

    /// Comes after Redis has acted, so that it also voids the copies of reads that ran ahead of that.
    pub(super) fn apply_locally(&self, change: &Change) {
        match change {
            Change::Remove(Removal::Tag, tag) => self.local.evict_tag(tag),
            Change::Remove(removal, key) => self.local.invalidate(key, *removal == Removal::Expire),
            Change::Admit { filter, member } if self.redis.is_none() => {
                self.filters.named(filter).inspect(|filter| filter.change_in_memory(member, true));
            }
            _ => {}
        }
    }

    /// Removes every entry. What it cannot reach, or is cancelled before, is owed.
    pub(crate) async fn clear(self: &Arc<Self>) -> Result<(), Error> {
        let mut is_complete = true;
        if let Some(redis) = &self.redis {
            let slots: Vec<u16> = redis.slots().collect();
            let mut underway =
                Underway { state: self, changes: slots.iter().copied().map(Change::ClearSlot).collect() };
            let cleared: foldhash::HashSet<u16> = redis.clear(&slots).await.into_iter().collect();
            underway.changes.retain(|change| !matches!(change, Change::ClearSlot(slot) if cleared.contains(slot)));
            is_complete = underway.changes.is_empty();
        }
        self.local.clear();
        if is_complete { Ok(()) } else { Err(Failure::CutOff.into()) }
    }
}
