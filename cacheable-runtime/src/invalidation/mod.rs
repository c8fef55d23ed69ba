//! Taking invalidations to the store and the near cache. One that has been asked for is never dropped: it is delivered,
//! or it waits in the retry queue.

mod journal;
pub(crate) mod recovery;
mod retry_queue;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use foldhash::HashSet;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use tracing::Span;

use self::journal::Journal;
pub(crate) use self::retry_queue::Invalidation;
use self::retry_queue::{Pending, RetryQueue};
use crate::base::{CoarseInstant, Error, Tasks, trace};
use crate::config::{Config, call_hook};
use crate::entry::EntrySpec;
use crate::filter::{Filters, LiveFilter};
use crate::key::Key;
use crate::near::NearCache;
use crate::store::{EntryId, Membership, Removal, Store, StoreError, StoreResult, pipelined};

/// Requests that are sent together.
const CHUNK: usize = 1000;
const RETRY_PAUSE: Duration = Duration::from_millis(20);
/// A shutdown gives up after this long without getting anything delivered.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Invalidator {
    store: Store,
    near: Arc<NearCache>,
    filters: Arc<Filters>,
    queue: RetryQueue,
    pub journal: Journal,
    pub evictions: AtomicU64,
    pub failed_evictions: AtomicU64,
    config: Config,
    tasks: Tasks,
}

/// Invalidations on their way. If the future is dropped, they go to the retry queue.
struct InFlight<'a> {
    invalidator: &'a Arc<Invalidator>,
    all: Vec<Invalidation>,
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.invalidator.retry_later(&self.all.iter().collect::<Vec<_>>());
    }
}

/// Delivering.
impl Invalidator {
    pub fn new(store: Store, near: Arc<NearCache>, filters: Arc<Filters>, config: &Config, tasks: Tasks) -> Self {
        Self {
            queue: RetryQueue::new(store.clone()),
            journal: Journal::new(config.clock, config.hold_time()),
            store,
            near,
            filters,
            evictions: AtomicU64::new(0),
            failed_evictions: AtomicU64::new(0),
            config: config.clone(),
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
        let (admits, removals) = in_flight.all.split_at(in_flight.all.partition_point(|one| one.removal().is_none()));
        let mut results = in_chunks(admits, |admit| self.send(admit)).await;
        if !results.contains(&Err(StoreError::TimedOut)) {
            results.extend(in_chunks(removals, |removal| self.send(removal)).await);
        }
        results.resize(in_flight.all.len(), Err(StoreError::TimedOut));
        self.conclude(&std::mem::take(&mut in_flight.all), &results);
        Ok(results.into_iter().collect::<StoreResult<()>>()?)
    }

    /// Delivers the invalidations of a write whose transaction is still open.
    pub async fn deliver_uncommitted(self: &Arc<Self>, all: Vec<Invalidation>) -> Result<(), Error> {
        // A filter that is rebuilt before the commit lacks the new row.
        for admit in all.iter().filter(|one| one.removal().is_none()) {
            self.repeat(admit);
        }
        self.deliver(all.into_iter().map(Invalidation::uncommitted).collect()).await
    }

    /// For a write that has failed or was dropped, and may yet commit: delivers without waiting, and again later.
    pub fn deliver_in_doubt(self: &Arc<Self>, all: Vec<Invalidation>) {
        for span in self.count_and_trace(&all) {
            trace::conclude(&span, "in_doubt", self.store.tier());
        }
        for invalidation in all {
            if !matches!(invalidation, Invalidation::Hold(..)) {
                self.repeat(&invalidation);
            }
            self.deliver_unawaited(invalidation);
        }
    }

    /// Once for a commit that comes soon, and once for the latest that there can be.
    fn repeat(self: &Arc<Self>, invalidation: &Invalidation) {
        for delay in [self.config.repeat_eviction_delay(), self.config.hold_time()] {
            if let Some(oldest) = self.queue.repeat_at(self.config.clock.now() + delay, invalidation.clone()) {
                self.retry_later(&[&oldest]);
            }
        }
        self.start_retries();
    }

    /// A put or a refresh has stored under the key. It began when the store had had this many `connections`.
    pub fn note_replaced(self: &Arc<Self>, key: &Key, connections: u32) {
        let eviction = Invalidation::Remove(Removal::Evict, key.clone());
        if self.note_confirmed(&eviction, connections) {
            self.apply_locally(&eviction);
        } else {
            self.deliver_unawaited(eviction);
        }
    }

    /// False if another server may have taken over since it was sent. The replay for that may have been without it.
    fn note_confirmed(&self, invalidation: &Invalidation, connections: u32) -> bool {
        if self.store.is_shared() {
            self.journal.note(invalidation.clone());
        }
        self.store.connections() == connections
    }

    /// For a server that has lost them. It retries nothing.
    pub async fn replay(&self, all: &[Invalidation]) -> StoreResult<()> {
        let results = in_chunks(all, |invalidation| self.send_once(invalidation)).await;
        all.iter().for_each(|invalidation| self.apply_locally(invalidation));
        results.into_iter().collect()
    }

    /// Sends it now, so that this process's next read comes after it.
    pub fn deliver_unawaited(self: &Arc<Self>, invalidation: Invalidation) {
        let mut sent = Box::pin(self.send(&invalidation));
        if let Some(result) = (&mut sent).now_or_never() {
            return self.conclude(&[invalidation], &[result]);
        }
        self.apply_locally(&invalidation);
        let invalidator = Arc::clone(self);
        self.tasks.spawn_drained(async move { invalidator.conclude(&[invalidation], &[sent.await]) });
    }

    /// For the follower, which does its own retrying.
    pub async fn evict_rows(&self, tags: &[Key]) -> StoreResult<()> {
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
        self.journal.note_unrepeatable();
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
    pub async fn remove_if_current(&self, spec: &EntrySpec, id: &EntryId) -> StoreResult<bool> {
        self.check_delivered(&spec.key, &spec.tags)?;
        let is_removed = self.store.remove_if_current(spec, id).await?;
        if is_removed {
            self.near.invalidate(&spec.key, Removal::SharedEntry);
        }
        Ok(is_removed)
    }

    /// A plain removal is queued by the call, and not by the first poll.
    fn send(self: &Arc<Self>, invalidation: &Invalidation) -> impl Future<Output = StoreResult<()>> + use<> {
        let (invalidator, invalidation) = (Arc::clone(self), invalidation.clone());
        let (mut connections, mut sent) = (self.store.connections(), self.send_once(&invalidation));
        async move {
            loop {
                sent.await?;
                if invalidator.note_confirmed(&invalidation, connections) {
                    return Ok(());
                }
                (connections, sent) = (invalidator.store.connections(), invalidator.send_once(&invalidation));
            }
        }
    }

    fn send_once(&self, invalidation: &Invalidation) -> BoxFuture<'static, StoreResult<()>> {
        let store = &self.store;
        match invalidation.clone() {
            Invalidation::Remove(removal, key) => store.remove(&key, removal),
            Invalidation::Hold(removal, key) => {
                let (store, time) = (store.clone(), self.config.hold_time());
                // The hold comes first, so that every load after the removal sees it.
                Box::pin(async move {
                    match store.hold(&key, removal, time).await {
                        Err(StoreError::TimedOut) => Err(StoreError::TimedOut),
                        held => store.remove(&key, removal).await.and(held),
                    }
                })
            }
            Invalidation::Admit { filter, member } => {
                self.with_filter(&filter, |filter| async move { filter.change(&member, Membership::Add).await })
            }
            Invalidation::AdmitEverywhere { filter, member } => {
                self.with_filter(&filter, |filter| async move { filter.admit_everywhere(&member).await })
            }
            Invalidation::ResetFilter(filter) => {
                self.with_filter(&filter, |filter| async move { filter.reset().await })
            }
            Invalidation::ClearSlot(slot) => {
                let store = store.clone();
                Box::pin(async move {
                    store.clear(&[slot]).await.cleared.first().map(drop).ok_or(StoreError::PartlyCleared)
                })
            }
        }
    }

    fn with_filter<Change: Future<Output = StoreResult<()>> + Send + 'static>(
        &self,
        name: &str,
        change: impl FnOnce(Arc<LiveFilter>) -> Change,
    ) -> BoxFuture<'static, StoreResult<()>> {
        self.filters.named(name).map_or_else(|| std::future::ready(Ok(())).boxed(), |filter| change(filter).boxed())
    }

    fn conclude(self: &Arc<Self>, all: &[Invalidation], results: &[StoreResult<()>]) {
        let failures: Vec<_> =
            all.iter().zip(results).filter_map(|(one, result)| Some((one, result.as_ref().err()?))).collect();
        self.retry_later(&failures.iter().map(|(failed, _)| *failed).collect::<Vec<_>>());
        all.iter().for_each(|invalidation| self.apply_locally(invalidation));
        for (failed, error) in failures {
            let Some((_, key)) = failed.removal() else { continue };
            self.failed_evictions.fetch_add(1, Ordering::Relaxed);
            if let Some(hook) = &self.config.on_failed_eviction {
                call_hook(|| hook(key, &error.clone().into()));
            }
        }
    }

    fn count_and_trace(&self, all: &[Invalidation]) -> Vec<Span> {
        // A tenant's removal counts once, though it also reaches the shared entry.
        let removals = all.iter().filter_map(Invalidation::removal).filter(|(removal, _)| !removal.is_shared());
        self.evictions.fetch_add(removals.clone().count() as u64, Ordering::Relaxed);
        let span =
            |(removal, key): (Removal, &Key)| trace::eviction(removal.name(), trace::shown(self.config.logs_keys, key));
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
        if self.is_pending(std::iter::once(key).chain(tags)) { Err(StoreError::InvalidationPending) } else { Ok(()) }
    }

    #[inline]
    pub fn is_pending<'a>(&self, names: impl Iterator<Item = &'a Key>) -> bool {
        self.queue.has_removal_of(names)
    }

    #[inline]
    pub fn has_pending(&self) -> bool {
        self.queue.has_pending()
    }

    pub fn has_pending_admit(&self, filter: &str, member: &str) -> bool {
        self.queue.has_admit(filter, member)
    }

    pub fn pending_count(&self) -> usize {
        self.queue.len()
    }

    /// Tries to deliver all that is pending or due later. Describes what it had to give up on.
    pub async fn flush(self: &Arc<Self>) -> Vec<String> {
        let mut fewest = usize::MAX;
        let mut progress_at = self.config.clock.now();
        while !self.tasks.is_stopped() && self.config.clock.now().since(progress_at) < SHUTDOWN_TIMEOUT {
            self.retry(CoarseInstant::NEVER).await;
            match self.queue.len() {
                0 => break,
                pending if pending < fewest => {
                    fewest = pending;
                    progress_at = self.config.clock.now();
                }
                _ => tokio::time::sleep(RETRY_PAUSE).await,
            }
        }
        self.queue.pending(|_| true).iter().map(|pending| pending.invalidation.to_string()).collect()
    }
}

/// Retrying, by a task that exists only while there is something to retry.
impl Invalidator {
    fn retry_later(self: &Arc<Self>, failed: &[&Invalidation]) {
        if failed.is_empty() {
            return;
        }
        self.queue.push(failed);
        self.start_retries();
        // Only now, or a read could come between the two and keep a copy of the old value.
        failed.iter().for_each(|invalidation| self.apply_locally(invalidation));
    }

    fn start_retries(self: &Arc<Self>) {
        if self.queue.try_start_worker() {
            self.tasks.repeat(self, |invalidator| async move {
                let started = invalidator.config.clock.now();
                invalidator.retry(started).await;
                // Going through a long queue for one dead shard must not take up a core.
                let busy_for = invalidator.config.clock.now().since(started).min(Duration::from_millis(50));
                (!invalidator.queue.stop_worker_if_idle()).then_some(RETRY_PAUSE + busy_for * 8)
            });
        }
    }

    async fn retry(self: &Arc<Self>, repeats_until: CoarseInstant) {
        let _ = self.deliver(self.queue.take_repeats(repeats_until)).await;
        if !self.store.is_any_reachable() {
            return;
        }
        self.retry_clears().await;
        let pending = self.queue.pending(|invalidation| match invalidation {
            Invalidation::Remove(_, key) | Invalidation::Hold(_, key) => self.store.is_reachable(self.store.slot(key)),
            Invalidation::ClearSlot(_) => false,
            Invalidation::Admit { .. } | Invalidation::AdmitEverywhere { .. } | Invalidation::ResetFilter(_) => true,
        });
        for chunk in pending.chunks(CHUNK) {
            let results =
                join_all(chunk.iter().map(|pending| self.send(&pending.invalidation)).collect::<Vec<_>>()).await;
            for (pending, _) in chunk.iter().zip(results).filter(|(_, result)| result.is_ok()) {
                self.apply_locally(&pending.invalidation);
                self.queue.acknowledge(pending);
            }
        }
    }

    /// A clear also delivers the removals that were pending for its slots.
    async fn retry_clears(&self) {
        let is_due =
            |one: &Invalidation| matches!(one, Invalidation::ClearSlot(slot) if self.store.is_reachable(*slot));
        let slot = |pending: &Pending| match &pending.invalidation {
            Invalidation::ClearSlot(slot) => Some(*slot),
            Invalidation::Remove(_, key) => Some(self.store.slot(key)),
            _ => None,
        };
        let due = self.queue.pending(is_due);
        let slots: Vec<u16> = due.iter().filter_map(slot).collect();
        if slots.is_empty() {
            return;
        }
        let before = self.queue.pending(|_| true);
        let clearing = self.store.clear(&slots).await;
        self.journal.note_unrepeatable();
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
    }
}

/// Sends a request for each item. After a time-out the rest fail unsent, so that the caller does not wait again.
async fn in_chunks<'a, Item, Request: Future<Output = StoreResult<()>>>(
    items: &'a [Item],
    send: impl Fn(&'a Item) -> Request,
) -> Vec<StoreResult<()>> {
    let mut results = Vec::with_capacity(items.len());
    for chunk in items.chunks(CHUNK) {
        let answers = pipelined(async { join_all(chunk.iter().map(&send).collect::<Vec<_>>()).await }).await;
        let has_timed_out = answers.contains(&Err(StoreError::TimedOut));
        results.extend(answers);
        if has_timed_out {
            break;
        }
    }
    results.resize(items.len(), Err(StoreError::TimedOut));
    results
}
