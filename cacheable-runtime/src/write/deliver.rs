//! Taking changes to Redis and the local tier. A change that has been asked for is never dropped:
//! it is delivered, or it is owed.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::group::{in_chunks, remove_together};
use crate::backlog::Change;
use crate::clock::Moment;
use crate::context::Context;
use crate::error::Error;
use crate::redis::{Failure, Outcome, Redis, Removal};
use crate::state::{Cache, State, call_hook};

impl Cache {
    /// Delivers the changes, or inside `deferred` leaves them for its end.
    pub(crate) async fn change(&self, mut changes: Vec<Change>) -> Result<(), Error> {
        if let Some(deferred) = Context::current().deferred {
            deferred.take_over(self, &mut changes);
        }
        self.state.deliver(changes).await
    }
}

/// Changes on their way. If the future is dropped, they are owed.
struct Underway<'a> {
    state: &'a Arc<State>,
    changes: Vec<Change>,
}

impl Drop for Underway<'_> {
    fn drop(&mut self) {
        self.state.owe(&self.changes.iter().collect::<Vec<_>>(), &self.changes);
    }
}

impl State {
    pub(crate) async fn deliver(self: &Arc<Self>, mut changes: Vec<Change>) -> Result<(), Error> {
        if changes.len() > 1 {
            let mut seen = foldhash::HashSet::default();
            changes.retain(|change| seen.insert(change.clone()));
        }
        // Admits go first: after an eviction, a reader asks the filter.
        changes.sort_by_key(|change| change.removal().is_some());
        let Some(redis) = &self.redis else {
            self.apply_all_locally(&changes);
            return Ok(());
        };
        let mut underway = Underway { state: self, changes };
        let removals: Vec<_> = underway.changes.iter().filter_map(Change::removal).collect();
        let admits = &underway.changes[..underway.changes.len() - removals.len()];
        let mut outcomes = in_chunks(admits, |admit| self.send(redis, admit)).await;
        if !removals.is_empty() && !outcomes.contains(&Err(Failure::TimedOut)) {
            outcomes.extend(remove_together(redis, &removals).await);
        }
        outcomes.resize(underway.changes.len(), Err(Failure::TimedOut));
        self.conclude(&std::mem::take(&mut underway.changes), &outcomes);
        Ok(outcomes.into_iter().collect::<Outcome<()>>()?)
    }

    /// For a write that may yet commit: delivers without waiting, and again a lease later.
    pub(crate) fn deliver_in_doubt(self: &Arc<Self>, changes: Vec<Change>) {
        let due = Moment::now() + self.tuning.lease;
        self.apply_all_locally(&changes);
        for change in changes {
            if let Some(early) = self.backlog.repeat_at(due, change.clone()) {
                self.owe(&[&early], &[]);
            }
            self.start_replayer();
            if let Some(redis) = &self.redis {
                // Queued now, so that this process's next read comes after it.
                let (sent, state) = (self.send(redis, &change), Arc::clone(self));
                self.tasks.chore(async move { state.conclude(&[change], &[sent.await]) });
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

    fn conclude(self: &Arc<Self>, changes: &[Change], outcomes: &[Outcome<()>]) {
        let failures =
            || changes.iter().zip(outcomes).filter_map(|(change, outcome)| Some((change, outcome.as_ref().err()?)));
        self.owe(&failures().map(|(change, _)| change).collect::<Vec<_>>(), changes);
        self.apply_all_locally(changes);
        for (change, failure) in failures() {
            let Change::Remove(_, key) = change else { continue };
            self.failed_evictions.fetch_add(1, Ordering::Relaxed);
            if let Some(hook) = &self.tuning.on_failed_eviction {
                call_hook(|| hook(key, &failure.clone().into()));
            }
        }
    }

    /// `group` is all changes of the write that the `failed` ones are part of.
    pub(crate) fn owe(self: &Arc<Self>, failed: &[&Change], group: &[Change]) {
        if let Some(redis) = self.redis.as_ref().filter(|_| !failed.is_empty()) {
            self.backlog.owe(redis, failed, group);
            self.start_replayer();
        }
        // Only now, or a read could slip between the two and keep a copy of the old value.
        failed.iter().for_each(|change| self.apply_locally(change));
    }

    fn apply_all_locally(&self, changes: &[Change]) {
        let apply = || changes.iter().for_each(|change| self.apply_locally(change));
        // With Redis, a load uses nothing from the local tier.
        if changes.len() > 1 && self.redis.is_none() { self.local.remove_together(apply) } else { apply() }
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
        self.local.remove_together(|| self.local.clear());
        if is_complete { Ok(()) } else { Err(Failure::CutOff.into()) }
    }
}
