//! Deciding which call loads: single-flight in this process, then the filter, then the lock across processes.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep_until};
use tracing::Instrument;

use super::permit::{LoadPermit, LoadRights};
use super::search::{Route, Search};
use crate::base::{CoarseInstant, SeqNo};
use crate::call::fill::Fill;
use crate::function::Count;
use crate::near::{Flight, FlightResult, Lane, Role, SharedAnswer, Validity};
use crate::state::Purpose;
use crate::store::{Lock, LockAttempt, LockRequest, Store, StoreError, StoreResult, Waiter};
use crate::value::Stored;

/// After this many loads of others have failed, a call runs its own body, and gets its own error.
const MAX_FAILED_LOADS: u8 = 2;
/// After writes have overtaken this many loads of other processes, a leader stops waiting for the lock. The key is
/// written faster than it loads, so no holder will store it.
const MAX_OVERTAKEN_LOADS: u8 = 2;
/// On Cluster a process can hear of one write several times. So those that come within this time count as one.
const SAME_WRITE: Duration = Duration::from_millis(50);
/// Another build may keep storing entries that this one cannot use.
const MAX_LOCK_ATTEMPTS: usize = 5;

/// A call that found no fresh entry, and does not yet know who will load it.
pub(super) struct Miss {
    /// It has no lock yet, but it may lead the flight.
    owned: LoadRights,
    pub search: Search,
    patience: Patience,
    failed_loads: u8,
    /// The loads that it has waited for in vain, because a write came in between.
    overtaken_loads: u8,
    overtaken_at: CoarseInstant,
    has_asked_filter: bool,
    waiter: Option<Waiter>,
    /// The flight that it stopped waiting for, which may still be the first to answer.
    slow_flight: Option<Arc<Flight>>,
}

/// A call gives up waiting in two steps.
#[derive(Clone, Copy, PartialEq)]
enum Patience {
    /// It waits for the key's flight, and with `sync` for the lock.
    Full,
    /// Its `wait` ran out. It shares a second load with the other calls in this process that gave up.
    AfterTimeout,
    /// It runs its own body.
    None,
}

pub(super) enum Attempt {
    Answer(Stored),
    Permit(Box<LoadPermit>),
    Blocked(Box<Miss>, Blocker),
}

pub(super) enum Blocker {
    Flight(Arc<Flight>),
    /// Another process's lock, which lapses in this time unless it is renewed.
    Lock(Duration),
}

pub(super) enum Waited {
    Answer(Stored),
    TryAgain,
    TooLong,
}

#[allow(clippy::large_enum_variant, reason = "it is taken apart at once")]
enum Decision {
    Answer(Stored),
    /// Without a lock, the result is shared in this process but not stored.
    Load(Option<Lock>),
    Wait(Blocker),
}

impl Miss {
    pub fn new(mut search: Search) -> Box<Self> {
        search.has_missed = true;
        let owned = LoadRights::default();
        Box::new(Self {
            owned,
            search,
            patience: Patience::Full,
            failed_loads: 0,
            overtaken_loads: 0,
            overtaken_at: CoarseInstant::PAST,
            has_asked_filter: false,
            waiter: None,
            slow_flight: None,
        })
    }

    /// One attempt, which never waits for another call. It is boxed to keep the future of a hit small.
    pub fn try_acquire(mut self: Box<Self>) -> BoxFuture<'static, Attempt> {
        Box::pin(async move {
            match self.decide().await {
                Decision::Answer(value) => Attempt::Answer(value),
                Decision::Load(lock) => {
                    let fill = match lock {
                        Some(lock) => self.begin_fill(lock).await,
                        None => None,
                    };
                    Attempt::Permit(self.into_permit(fill))
                }
                Decision::Wait(blocker) => Attempt::Blocked(self, blocker),
            }
        })
    }

    async fn begin_fill(&self, lock: Lock) -> Option<Fill> {
        let request = &self.search.request;
        // This fails if an eviction has failed since the lock was granted.
        let store = self.search.store().ok()??;
        Fill::begin(request.filler(), store, lock, request.inner().config.replica_lag).await
    }

    async fn decide(&mut self) -> Decision {
        if self.search.request.plan.purpose.ignores_entry() {
            return Decision::Load(Box::pin(self.seize_lock()).await);
        }
        let lane = match self.patience {
            Patience::Full => Some(Lane::Main),
            Patience::AfterTimeout => Some(Lane::AfterTimeout),
            Patience::None => None,
        };
        if let Some(leader) = &self.owned.leader {
            let was_written = leader.take_invalidation() || !self.search.local_tags.are_alive();
            let now = self.search.request.inner().local.now();
            if was_written && now.since(self.overtaken_at) >= SAME_WRITE {
                self.overtaken_loads = self.overtaken_loads.saturating_add(1);
                self.overtaken_at = now;
            }
        } else if let Some(lane) = lane {
            match self.search.request.inner().near.flights.join(&self.search.request.spec.key, lane) {
                Role::Leader(leader) => self.owned.leader = Some(leader),
                Role::Joiner(flight) => return self.join(flight).await,
            }
        }
        self.search.has_not_looked = false;
        self.search.capture_tags();
        if self.search.request.filter.is_some() && Box::pin(self.is_ruled_out_by_filter()).await {
            return Decision::Answer(None);
        }
        // Even a call that will not wait asks for the lock, since that also looks at the entry again.
        loop {
            // While the store is away, a stale value spares the database a load.
            if self.search.route != Route::Normal
                && let Some(stale) = self.search.serve_stale()
            {
                return Decision::Answer(stale);
            }
            match self.try_lock().await {
                Ok(decision) => return decision,
                Err(error) => self.search.fall_back(&error),
            }
            self.waiter = None;
        }
    }

    /// For a call that runs its own body in any case. Only one that is to store takes the lock, and waits for no holder.
    async fn seize_lock(&mut self) -> Option<Lock> {
        self.search.capture_tags();
        let request = &self.search.request;
        if request.plan.purpose == Purpose::Force
            && self.search.route == Route::Normal
            && let Ok(Some(store)) = self.search.store()
            && let Ok(LockAttempt::Granted(lock)) = store.lock(&request.spec, LockRequest::Put).await
        {
            return Some(lock);
        }
        self.search.route = Route::Bypass;
        None
    }

    async fn join(&mut self, flight: Arc<Flight>) -> Decision {
        // The leader may be reloading an entry that this call can use.
        if std::mem::take(&mut self.search.has_not_looked)
            && let Some(value) = Box::pin(self.search.look_again()).await
        {
            return Decision::Answer(value);
        }
        self.stale_or(Decision::Wait(Blocker::Flight(flight)))
    }

    fn stale_or(&self, otherwise: Decision) -> Decision {
        self.search.serve_stale().map_or(otherwise, Decision::Answer)
    }

    async fn is_ruled_out_by_filter(&mut self) -> bool {
        let request = &self.search.request;
        let inner = request.inner();
        let is_first_time = !std::mem::replace(&mut self.has_asked_filter, true);
        let Some((name, member)) = request.filter.as_ref().filter(|_| is_first_time && self.search.stale.is_none())
        else {
            return false;
        };
        let name = request.cache.qualify_name(name);
        let Some(filter) = inner.filters.named(&name) else { return false };
        let asked_at = inner.near.sequence().next();
        let can_ask = self.search.route == Route::Normal || filter.is_custom();
        // The follower admits new rows only to a filter of the cache's own, outside all namespaces.
        let lacks_admits = request.spec.policy.has_reads() && (request.namespace().is_some() || filter.is_custom());
        if !can_ask || lacks_admits || inner.invalidator.has_pending_admit(&name, member) {
            return false;
        }
        match filter.may_contain(member).await {
            Ok(false) => {
                request.count_miss(Count::Filtered);
                request.count_absence();
                // An admit detaches no flight, so only calls that began earlier may take this answer.
                self.share(&None, Validity { current_at: asked_at, recent_until: CoarseInstant::PAST });
                true
            }
            // Asking for the lock as well could cost a third time-out.
            Err(error @ StoreError::TimedOut) => {
                self.search.fall_back(&error);
                false
            }
            Ok(true) | Err(_) => false,
        }
    }

    async fn try_lock(&mut self) -> StoreResult<Decision> {
        for _ in 0..MAX_LOCK_ATTEMPTS {
            let asked_at = self.search.request.inner().near.sequence().next();
            let Some(store) = self.search.store()?.cloned() else { return Ok(Decision::Load(None)) };
            let request = &self.search.request;
            let has_stale = self.search.can_serve_stale();
            let wants_to_wait = (request.spec.policy.sync || request.plan.purpose.is_for_loader())
                && !has_stale
                && self.patience == Patience::Full
                && self.overtaken_loads < MAX_OVERTAKEN_LOADS;
            let will_wait = wants_to_wait && self.waiter.is_some();
            let rejected = self.search.rejected.as_ref();
            let lock_request = LockRequest::Load { rejected, will_wait, respects_cooldown: has_stale };
            match store.lock(&request.spec, lock_request).await? {
                LockAttempt::Granted(lock) => {
                    request.function().miss_streak.extend();
                    return self.load_or_queue(&store, lock).await;
                }
                LockAttempt::Held(left) if will_wait => return Ok(Decision::Wait(Blocker::Lock(left))),
                // Few calls get here, so only now does it listen. It asks again, in case it has missed the message.
                LockAttempt::Held(_) if wants_to_wait && let Some(waiter) = store.waiter(&request.spec.key) => {
                    self.waiter = Some(waiter);
                }
                LockAttempt::Held(_) | LockAttempt::CoolingDown(_) => return Ok(self.stale_or(Decision::Load(None))),
                LockAttempt::Found(seen) => {
                    let Some(found) = self.search.take_if_fresh(seen, asked_at) else { continue };
                    let has_waited = self.search.deadline.is_some();
                    let kind =
                        if found.is_from_memory { Some(Count::Local) } else { has_waited.then_some(Count::Shared) };
                    self.search.request.count_hit(kind);
                    let validity = match self.search.route {
                        Route::Normal => Validity { current_at: asked_at, recent_until: CoarseInstant::PAST },
                        // It misses other processes' evictions, so it is not known to be current.
                        _ => Validity { current_at: SeqNo::default(), recent_until: found.expires_at },
                    };
                    // A joiner that is inside a load could not use it.
                    if !found.is_provisional {
                        self.share(&found.value, validity);
                    }
                    return Ok(Decision::Answer(found.value));
                }
            }
        }
        Err(StoreError::Contended)
    }

    /// With `queue` and a stale value to serve, the load is left to a worker.
    async fn load_or_queue(&self, store: &Store, lock: Lock) -> StoreResult<Decision> {
        let request = &self.search.request;
        let can_queue = self.search.can_serve_stale() && request.may_reload_elsewhere();
        let Some((queue, argument)) = request.queue.as_ref().filter(|_| can_queue) else {
            return Ok(Decision::Load(Some(lock)));
        };
        Box::pin(store.post_reload(queue, argument)).await?;
        lock.cool_down(request.inner().config.max_hold);
        store.queue_signal(queue).notify_one();
        Ok(self.stale_or(Decision::Load(None)))
    }

    fn share(&mut self, value: &Stored, validity: Validity) {
        self.owned.complete(self.search.shared_answer(value, validity));
    }

    pub fn wait_for(&mut self, blocker: Blocker) -> BoxFuture<'_, Waited> {
        let request = &self.search.request;
        let (function, key) = (request.function().name, request.function().shown(&request.spec.key));
        let span = tracing::debug_span!(parent: &request.span, "cache.wait", function, %key);
        Box::pin(async move {
            let deadline = self.search.start_deadline();
            let started = Instant::now();
            // A third load would help nobody. But the bodies around a nested call could be waiting for each other.
            let has_deadline = self.patience == Patience::Full || self.search.request.plan.is_nested;
            if has_deadline && started >= deadline {
                return Waited::TooLong;
            }
            let waited = match blocker {
                Blocker::Flight(flight) => {
                    self.wait_for_flight(flight, has_deadline.then_some(deadline)).instrument(span).await
                }
                Blocker::Lock(left) => {
                    if let Some(waiter) = &self.waiter {
                        waiter.wait((left + Duration::from_millis(1)).min(deadline - started)).instrument(span).await;
                    }
                    Waited::TryAgain
                }
            };
            self.search.request.function().time_wait(started.elapsed());
            waited
        })
    }

    async fn wait_for_flight(&mut self, flight: Arc<Flight>, deadline: Option<Instant>) -> Waited {
        let slow_flight = self.slow_flight.clone();
        let slow_result = async {
            match &slow_flight {
                Some(flight) => flight.result().await.filter(|result| self.answer_in(result).is_some()),
                None => None,
            }
        };
        let timeout = async {
            match deadline {
                Some(deadline) => sleep_until(deadline).await,
                None => pending().await,
            }
        };
        let result = tokio::select! {
            biased;
            result = flight.result() => result,
            Some(result) = slow_result => Some(result),
            () = timeout => {
                self.slow_flight = Some(Arc::clone(&flight));
                return Waited::TooLong;
            }
        };
        if let Some(answer) = result.and_then(|result| self.answer_in(result)) {
            self.search.request.count_hit(Some(Count::Shared));
            self.search.request.report(&answer.inputs);
            return Waited::Answer(answer.value.clone());
        }
        match result {
            Some(FlightResult::Failed) => self.failed_loads += 1,
            Some(FlightResult::Answered(_)) if flight.was_invalidated() => self.overtaken_loads = 1,
            _ => {}
        }
        if self.failed_loads == MAX_FAILED_LOADS {
            self.patience = Patience::None;
        }
        Waited::TryAgain
    }

    fn answer_in<'a>(&self, result: &'a FlightResult) -> Option<&'a SharedAnswer> {
        let FlightResult::Answered(answer) = result else { return None };
        self.search.may_take(answer, self.search.route == Route::Degraded).then_some(answer)
    }

    /// After [`Waited::TooLong`].
    pub fn stop_waiting(&mut self) {
        self.release();
        if self.patience == Patience::Full {
            self.patience = Patience::AfterTimeout;
            self.search.deadline = None;
        } else {
            self.patience = Patience::None;
        }
    }

    /// Gives up the lead, so that others need not wait for this call.
    pub fn release(&mut self) {
        self.owned = LoadRights::default();
        self.waiter = None;
    }

    /// Takes the permit to run the body without waiting any more.
    pub fn go_alone(mut self: Box<Self>) -> Box<LoadPermit> {
        self.release();
        self.patience = Patience::None;
        self.into_permit(None)
    }

    fn into_permit(self, fill: Option<Fill>) -> Box<LoadPermit> {
        let Self { mut owned, search, patience, overtaken_loads, .. } = self;
        let has_left_the_lock = fill.is_none() && overtaken_loads >= MAX_OVERTAKEN_LOADS;
        owned.fill = fill;
        let is_unlocked = search.route != Route::Normal
            || patience != Patience::Full
            || has_left_the_lock
            || search.request.inner().recovery.is_refilling();
        Box::new(LoadPermit { owned, search, is_unlocked, was_overtaken: overtaken_loads > 0 })
    }

    /// Turns a permit back into a miss. That frees its lock and abandons its flight.
    pub fn from_permit(permit: LoadPermit) -> Box<Self> {
        let mut miss = Self::new(permit.search);
        miss.has_asked_filter = true;
        miss
    }
}
