//! Taking invalidations to the store and the near cache. One that has been asked for is never dropped: it is delivered,
//! or it waits in the retry queue.

mod group;
mod retry_queue;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use tracing::Span;

use self::group::{CHUNK, in_chunks, remove_together};
pub(crate) use self::retry_queue::Invalidation;
use self::retry_queue::{Pending, RetryQueue};
use crate::error::Error;
use crate::filter::Filters;
use crate::key::Key;
use crate::near::NearCache;
use crate::store::{EntryId, Membership, Removal, Store, StoreError, StoreResult};
use crate::tasks::Tasks;
use crate::time::{Clock, CoarseInstant};
use crate::trace;
use crate::tuning::{EvictionHook, Tuning, call_hook};

const RETRY_PAUSE: Duration = Duration::from_millis(20);
/// A shutdown gives up after this long without getting anything delivered.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Invalidator {
    store: Store,
    near: Arc<NearCache>,
    filters: Arc<Filters>,
    queue: RetryQueue,
    evictions: AtomicU64,
    failed_evictions: AtomicU64,
    logs_keys: bool,
    on_failed_eviction: Option<EvictionHook>,
    repeat_delay: Duration,
    clock: Clock,
    tasks: Tasks,
}

/// Invalidations on their way. If the future is dropped, they go to the retry queue.
struct InFlight<'a> {
    invalidator: &'a Arc<Invalidator>,
    all: Vec<Invalidation>,
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.invalidator.retry_later(&self.all.iter().collect::<Vec<_>>(), &self.all);
    }
}

/// Delivering.
impl Invalidator {
    pub fn new(store: Store, near: Arc<NearCache>, filters: Arc<Filters>, tuning: &Tuning, tasks: Tasks) -> Self {
        Self {
            queue: RetryQueue::new(store.clone()),
            store,
            near,
            filters,
            evictions: AtomicU64::new(0),
            failed_evictions: AtomicU64::new(0),
            logs_keys: tuning.logs_keys,
            on_failed_eviction: tuning.on_failed_eviction.clone(),
            repeat_delay: tuning.repeat_eviction_delay(),
            clock: tuning.clock,
            tasks,
        }
    }

    /// Delivers the invalidations of one write. After an error, they hold in this process and are retried.
    pub async fn deliver(self: &Arc<Self>, mut all: Vec<Invalidation>) -> Result<(), Error> {
        if all.is_empty() {
            return Ok(());
        }
        if all.len() > 1 {
            let mut seen = HashSet::default();
            all.retain(|invalidation| seen.insert(invalidation.clone()));
        }
        // Admits go first: after an eviction, a reader asks the filter.
        all.sort_by_key(|invalidation| invalidation.removal().is_some());
        let spans = self.count_and_trace(&all);
        let result = self.send_all(all).await;
        for span in spans {
            trace::conclude(&span, if result.is_ok() { "delivered" } else { "queued" }, self.store.tier());
        }
        result
    }

    /// The admits come first in the list.
    async fn send_all(self: &Arc<Self>, all: Vec<Invalidation>) -> Result<(), Error> {
        let mut in_flight = InFlight { invalidator: self, all };
        let removals: Vec<_> = in_flight.all.iter().filter_map(Invalidation::removal).collect();
        let admits = &in_flight.all[..in_flight.all.len() - removals.len()];
        let mut results = in_chunks(admits, |admit| self.send(admit)).await;
        if !removals.is_empty() && !results.contains(&Err(StoreError::TimedOut)) {
            results.extend(remove_together(&self.store, &removals).await);
        }
        results.resize(in_flight.all.len(), Err(StoreError::TimedOut));
        self.conclude(&std::mem::take(&mut in_flight.all), &results);
        Ok(results.into_iter().collect::<StoreResult<()>>()?)
    }

    /// For a write that may yet commit: delivers without waiting, and again after a delay.
    pub fn deliver_in_doubt(self: &Arc<Self>, all: Vec<Invalidation>) {
        for span in self.count_and_trace(&all) {
            trace::conclude(&span, "in_doubt", self.store.tier());
        }
        let due = self.clock.now() + self.repeat_delay;
        for invalidation in all {
            if let Some(oldest) = self.queue.repeat_at(due, invalidation.clone()) {
                self.retry_later(&[&oldest], &[]);
            }
            self.start_retries();
            self.deliver_unawaited(invalidation);
        }
    }

    /// Sends it now, so that this process's next read comes after it.
    pub fn deliver_unawaited(self: &Arc<Self>, invalidation: Invalidation) {
        let mut sent = self.send(&invalidation);
        if let Some(result) = (&mut sent).now_or_never() {
            return self.conclude(&[invalidation], &[result]);
        }
        self.apply_locally(&invalidation);
        let invalidator = Arc::clone(self);
        self.tasks.spawn_drained(async move { invalidator.conclude(&[invalidation], &[sent.await]) });
    }

    /// Removes tags whose entries are not built from each other, so that it needs no fences. It retries nothing.
    #[cfg(feature = "postgres")]
    pub async fn evict_unrelated_tags(&self, tags: &[Key]) -> StoreResult<()> {
        self.evictions.fetch_add(tags.len() as u64, Ordering::Relaxed);
        let results = in_chunks(tags, |tag| self.store.remove(tag, Removal::Tag)).await;
        tags.iter().for_each(|tag| self.near.invalidate(tag, Removal::Tag));
        results.into_iter().collect()
    }

    /// Removes every entry. What it cannot reach, or is cancelled before, goes to the retry queue.
    pub async fn clear(self: &Arc<Self>) -> Result<(), Error> {
        let slots = self.store.slots();
        let mut in_flight =
            InFlight { invalidator: self, all: slots.iter().copied().map(Invalidation::ClearSlot).collect() };
        let clearing = self.store.clear(&slots).await;
        let settled = clearing.settled();
        in_flight.all.retain(|left| !matches!(left, Invalidation::ClearSlot(slot) if settled.contains(slot)));
        let is_complete = in_flight.all.is_empty();
        drop(in_flight);
        self.near.clear();
        match clearing.refused.first() {
            Some((_, refusal)) => {
                Err(Error::setting("clear", format_args!("{refusal}; allow that command, or change the `prefix`")))
            }
            None if is_complete => Ok(()),
            None => Err(StoreError::PartlyCleared.into()),
        }
    }

    /// Removes the entry if a reader would still get this very write of it.
    pub async fn remove_if_current(&self, key: &Key, tags: &[Key], id: &EntryId) -> StoreResult<bool> {
        self.check_delivered(key, tags)?;
        let is_removed = self.store.remove_if_current(key, tags, id).await?;
        if is_removed {
            self.near.invalidate(key, Removal::Evict);
        }
        Ok(is_removed)
    }

    fn send(&self, invalidation: &Invalidation) -> BoxFuture<'static, StoreResult<()>> {
        let (name, member) = match invalidation {
            Invalidation::Remove(removal, key) => return self.store.remove(key, *removal),
            Invalidation::Admit { filter, member } => (filter, Some(member.clone())),
            Invalidation::ResetFilter(filter) => (filter, None),
            Invalidation::ClearSlot(slot) => {
                let (store, slot) = (self.store.clone(), *slot);
                let clear = async move {
                    store.clear(&[slot]).await.cleared.first().map(drop).ok_or(StoreError::PartlyCleared)
                };
                return clear.boxed();
            }
        };
        let filter = self.filters.named(name);
        Box::pin(async move {
            match (filter, member) {
                (Some(filter), Some(member)) => filter.change(&member, Membership::Add).await,
                (Some(filter), None) => filter.reset().await,
                (None, _) => Ok(()),
            }
        })
    }

    fn conclude(self: &Arc<Self>, all: &[Invalidation], results: &[StoreResult<()>]) {
        let failures: Vec<_> =
            all.iter().zip(results).filter_map(|(one, result)| Some((one, result.as_ref().err()?))).collect();
        self.retry_later(&failures.iter().map(|(failed, _)| *failed).collect::<Vec<_>>(), all);
        all.iter().for_each(|invalidation| self.apply_locally(invalidation));
        for (failed, error) in failures {
            let Some((_, key)) = failed.removal() else { continue };
            self.failed_evictions.fetch_add(1, Ordering::Relaxed);
            if let Some(hook) = &self.on_failed_eviction {
                call_hook(|| hook(key, &error.clone().into()));
            }
        }
    }

    fn count_and_trace(&self, all: &[Invalidation]) -> Vec<Span> {
        let removals = all.iter().filter_map(Invalidation::removal);
        self.evictions.fetch_add(removals.clone().count() as u64, Ordering::Relaxed);
        let span = |(removal, key): (Removal, &Key)| trace::eviction(removal.name(), trace::shown(self.logs_keys, key));
        removals.map(span).take_while(|span| !span.is_disabled()).collect()
    }

    fn apply_locally(&self, invalidation: &Invalidation) {
        if let Some((removal, key)) = invalidation.removal() {
            self.near.invalidate(key, removal);
        }
    }
}

/// What is not delivered yet.
impl Invalidator {
    /// Fails if the store may still hold what this process has evicted. It must not be read then.
    #[inline]
    pub fn check_delivered(&self, key: &Key, tags: &[Key]) -> StoreResult<()> {
        if self.queue.has_removal_of(key, tags) { Err(StoreError::InvalidationPending) } else { Ok(()) }
    }

    pub fn has_pending_admit(&self, filter: &str, member: &str) -> bool {
        self.queue.has_admit(filter, member)
    }

    pub fn pending_count(&self) -> usize {
        self.queue.len()
    }

    pub fn evictions(&self) -> u64 {
        self.evictions.load(Ordering::Relaxed)
    }

    pub fn failed_evictions(&self) -> u64 {
        self.failed_evictions.load(Ordering::Relaxed)
    }

    /// Tries to deliver all that is pending or due later. Describes what it had to give up on.
    pub async fn flush(self: &Arc<Self>) -> Vec<String> {
        let mut fewest = usize::MAX;
        let mut progress_at = self.clock.now();
        while !self.tasks.is_stopped() && self.clock.now().since(progress_at) < SHUTDOWN_TIMEOUT {
            self.retry(CoarseInstant::NEVER).await;
            match self.queue.len() {
                0 => break,
                pending if pending < fewest => {
                    fewest = pending;
                    progress_at = self.clock.now();
                }
                _ => tokio::time::sleep(RETRY_PAUSE).await,
            }
        }
        self.queue.pending(|_| true).iter().map(|pending| pending.invalidation.to_string()).collect()
    }
}

/// Retrying, by a task that exists only while there is something to retry.
impl Invalidator {
    /// `write` is all invalidations of the write that the `failed` ones are part of.
    fn retry_later(self: &Arc<Self>, failed: &[&Invalidation], write: &[Invalidation]) {
        if failed.is_empty() {
            return;
        }
        self.queue.push(failed, write);
        self.start_retries();
        // Only now, or a read could come between the two and keep a copy of the old value.
        failed.iter().for_each(|invalidation| self.apply_locally(invalidation));
    }

    fn start_retries(self: &Arc<Self>) {
        if self.queue.try_start_worker() {
            self.tasks.repeat(self, |invalidator| async move {
                let started = invalidator.clock.now();
                invalidator.retry(started).await;
                // Going through a long queue for one dead shard must not take up a core.
                let busy_for = invalidator.clock.now().since(started).min(Duration::from_millis(50));
                (!invalidator.queue.stop_worker_if_idle()).then_some(RETRY_PAUSE + busy_for * 8)
            });
        }
    }

    async fn retry(self: &Arc<Self>, repeats_until: CoarseInstant) {
        let _ = self.deliver(self.queue.take_repeats(repeats_until)).await;
        if !self.store.is_any_reachable() {
            return;
        }
        let cleared = self.retry_clears().await;
        let pending = self.queue.pending(|invalidation| match invalidation {
            Invalidation::Remove(_, key) => self.store.is_reachable(self.store.slot(key)),
            Invalidation::ClearSlot(_) => false,
            Invalidation::Admit { .. } | Invalidation::ResetFilter(_) => true,
        });
        let (grouped, single): (Vec<_>, Vec<_>) = pending.into_iter().partition(|pending| pending.is_grouped);
        for chunk in single.chunks(CHUNK) {
            let results =
                join_all(chunk.iter().map(|pending| self.send(&pending.invalidation)).collect::<Vec<_>>()).await;
            for (pending, _) in chunk.iter().zip(results).filter(|(_, result)| result.is_ok()) {
                self.apply_locally(&pending.invalidation);
                self.queue.acknowledge(pending);
            }
        }
        self.retry_groups(&grouped, &cleared).await;
        self.queue.forget_delivered_groups(&cleared);
    }

    /// Gives the slots that it cleared. That also delivers the removals that were pending for them.
    async fn retry_clears(&self) -> HashSet<u16> {
        let is_due =
            |one: &Invalidation| matches!(one, Invalidation::ClearSlot(slot) if self.store.is_reachable(*slot));
        let slot = |pending: &Pending| match &pending.invalidation {
            Invalidation::ClearSlot(slot) => Some(*slot),
            other => other.removal().map(|(_, key)| self.store.slot(key)),
        };
        let due = self.queue.pending(is_due);
        let slots: Vec<u16> = due.iter().filter_map(slot).collect();
        if slots.is_empty() {
            return HashSet::default();
        }
        let before = self.queue.pending(|_| true);
        let clearing = self.store.clear(&slots).await;
        for (refused, refusal) in clearing.refused.iter().filter(|(refused, _)| !refused.is_empty()) {
            tracing::error!(%refusal, "the prefix cannot be cleared, so old values may stay until they expire");
            self.near.clear();
            let refused: HashSet<u16> = refused.iter().copied().collect();
            for pending in due.iter().filter(|pending| slot(pending).is_some_and(|slot| refused.contains(&slot))) {
                self.queue.acknowledge(pending);
            }
        }
        let cleared: HashSet<u16> = clearing.cleared.into_iter().collect();
        if !cleared.is_empty() {
            tracing::warn!("evictions were lost while Redis was away, so the prefix was cleared");
            self.near.clear();
        }
        for pending in before.iter().filter(|pending| slot(pending).is_some_and(|slot| cleared.contains(&slot))) {
            self.queue.acknowledge(pending);
        }
        cleared
    }

    /// Removes again all keys of the writes that failed in part. Readers may have refilled some from the others.
    async fn retry_groups(self: &Arc<Self>, pending: &[Pending], cleared: &HashSet<u16>) {
        // While a server refuses its part, removing the other keys again would only keep them from being cached.
        let trials = in_chunks(&pending[..pending.len().min(CHUNK)], |pending| self.send(&pending.invalidation)).await;
        if cleared.is_empty() && !trials.iter().any(Result::is_ok) {
            return;
        }
        let mut members = self.queue.group_members();
        if pending.is_empty() {
            members.retain(|member| member.removal().is_some_and(|(_, key)| !cleared.contains(&self.store.slot(key))));
        }
        let removals: Vec<_> = members.iter().filter_map(Invalidation::removal).collect();
        let results = remove_together(&self.store, &removals).await;
        let (delivered, failed): (Vec<_>, Vec<_>) = members.iter().zip(results).partition(|(_, result)| result.is_ok());
        self.retry_later(&failed.into_iter().map(|(member, _)| member).collect::<Vec<_>>(), &[]);
        let pending: HashMap<&Invalidation, &Pending> = pending.iter().map(|one| (&one.invalidation, one)).collect();
        for (member, _) in delivered {
            self.apply_locally(member);
            if let Some(pending) = pending.get(member) {
                self.queue.acknowledge(pending);
            }
        }
    }
}
