//! Deciding which call loads: single-flight in this process, then the filter, then the lock across processes.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::{Instant, timeout_at};
use tracing::Instrument;

use super::permit::{LoadPermit, Ownership};
use super::search::{Mode, Search};
use crate::codec::Stored;
use crate::metrics::Count;
use crate::single_flight::{Flight, FlightResult, Lane, Role, SharedAnswer, Validity};
use crate::store::{Lock, LockAttempt, LockRequest, Store, StoreError, StoreResult, Waiter};
use crate::time::{CoarseInstant, SeqNo};

/// After this many loads of others have failed, a call runs its own body, and gets its own error.
const MAX_FAILED_LOADS: u8 = 2;
/// Another build may keep storing entries that this one cannot use.
const MAX_LOCK_ATTEMPTS: usize = 4;

/// A call that found no fresh entry, and does not yet know who will load it.
pub(super) struct Miss {
    /// It has no lock yet, but it may lead the flight.
    owned: Ownership,
    pub search: Search,
    patience: Patience,
    failed_loads: u8,
    has_asked_filter: bool,
    waiter: Option<Waiter>,
}

/// A call gives up waiting in two steps.
#[derive(Clone, Copy, PartialEq)]
enum Patience {
    /// It waits for the key's flight, and with `sync` for the lock.
    Full,
    /// Its `wait` ran out. It waits once more, for one load without a lock in this process.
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

enum Decision {
    Answer(Stored),
    /// Without a lock, the result is shared in this process but not stored.
    Load(Option<Lock>),
    Wait(Blocker),
}

impl Miss {
    pub fn new(search: Search) -> Box<Self> {
        let owned = Ownership::default();
        Box::new(Self {
            owned,
            search,
            patience: Patience::Full,
            failed_loads: 0,
            has_asked_filter: false,
            waiter: None,
        })
    }

    /// One attempt, which never waits for another call. It is boxed to keep the future of a hit small.
    pub fn try_acquire(mut self: Box<Self>) -> BoxFuture<'static, Attempt> {
        Box::pin(async move {
            match self.decide().await {
                Decision::Answer(value) => Attempt::Answer(value),
                Decision::Load(lock) => Attempt::Permit(self.into_permit(lock)),
                Decision::Wait(blocker) => Attempt::Blocked(self, blocker),
            }
        })
    }

    async fn decide(&mut self) -> Decision {
        let lane = match self.patience {
            Patience::Full => Lane::Main,
            Patience::AfterTimeout => Lane::AfterTimeout,
            Patience::None => return Decision::Load(None),
        };
        if self.owned.leader.is_none() {
            match self.search.request.inner().near.flights.join(&self.search.request.spec.key, lane) {
                Role::Leader(leader) => self.owned.leader = Some(leader),
                Role::Follower(flight) => return self.stale_or(Decision::Wait(Blocker::Flight(flight))),
            }
        }
        self.search.capture_tags();
        if lane == Lane::AfterTimeout {
            return Decision::Load(None);
        }
        if self.is_ruled_out_by_filter().await {
            return Decision::Answer(None);
        }
        loop {
            // While the store is away, a stale value spares the database a load.
            if self.search.mode != Mode::Normal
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
        let Some(filter) = inner.filters.named(name) else { return false };
        let asked_at = inner.near.sequence.next();
        let can_ask = self.search.mode == Mode::Normal || filter.is_custom();
        if !can_ask || inner.invalidator.has_pending_admit(name, member) {
            return false;
        }
        match filter.may_contain(member).await {
            Ok(false) => {
                request.count_miss(Count::Filtered);
                inner.sampler.saw_absence(request.context.caller.as_deref());
                // An admit detaches no flight, so only calls that began earlier may take this answer.
                self.share(&None, Validity { current_at: asked_at, degraded_until: CoarseInstant::PAST });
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
            let asked_at = self.search.request.inner().near.sequence.next();
            let Some(store) = self.search.store()?.cloned() else { return Ok(Decision::Load(None)) };
            let request = &self.search.request;
            let has_stale = self.search.can_serve_stale();
            if self.waiter.is_none() && !has_stale && (request.spec.policy.sync || request.purpose.is_for_loader()) {
                self.waiter = store.waiter(&request.spec.key);
            }
            let will_wait = self.waiter.is_some() && !has_stale;
            let rejected = self.search.rejected.as_ref();
            let lock_request = LockRequest::Load { rejected, will_wait, respects_cooldown: has_stale };
            match store.lock(&request.spec, lock_request).await? {
                LockAttempt::Granted(lock) => return self.load_or_queue(&store, lock).await,
                LockAttempt::Held(left) if will_wait => return Ok(Decision::Wait(Blocker::Lock(left))),
                LockAttempt::Held(_) | LockAttempt::CoolingDown(_) => return Ok(self.stale_or(Decision::Load(None))),
                LockAttempt::Found(seen) => {
                    let Some(found) = self.search.take_if_fresh(seen, asked_at) else { continue };
                    let has_waited = self.search.deadline.is_some();
                    let kind =
                        if found.is_from_memory { Some(Count::Local) } else { has_waited.then_some(Count::Shared) };
                    self.search.request.count_hit(kind);
                    let validity = match self.search.mode {
                        Mode::Normal => Validity { current_at: asked_at, degraded_until: CoarseInstant::PAST },
                        // It misses other processes' evictions, so it is not known to be current.
                        _ => Validity { current_at: SeqNo::default(), degraded_until: found.expires_at },
                    };
                    self.share(&found.value, validity);
                    return Ok(Decision::Answer(found.value));
                }
            }
        }
        Err(StoreError::Contended)
    }

    /// With `queue` and a stale value to serve, the load is left to a worker.
    async fn load_or_queue(&self, store: &Store, lock: Lock) -> StoreResult<Decision> {
        let request = &self.search.request;
        let Some((queue, argument)) = request.queue.as_ref().filter(|_| self.search.can_serve_stale()) else {
            return Ok(Decision::Load(Some(lock)));
        };
        store.post_reload(queue, argument).await?;
        lock.cool_down(request.inner().tuning.max_hold);
        store.queue_signal(queue).notify_one();
        Ok(self.stale_or(Decision::Load(None)))
    }

    fn share(&mut self, value: &Stored, validity: Validity) {
        self.owned.complete(self.search.shared_answer(value, validity));
    }

    pub fn wait_for(&mut self, blocker: Blocker) -> BoxFuture<'_, Waited> {
        let request = &self.search.request;
        let span = tracing::debug_span!("cache.wait", function = request.function().name, key = %request.spec.key);
        Box::pin(async move {
            let deadline = self.search.start_deadline();
            let started = Instant::now();
            if started >= deadline {
                return Waited::TooLong;
            }
            let waited = match blocker {
                Blocker::Flight(flight) => self.wait_for_flight(&flight, deadline).instrument(span).await,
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

    async fn wait_for_flight(&mut self, flight: &Flight, deadline: Instant) -> Waited {
        match timeout_at(deadline, flight.result()).await {
            Err(_) => return Waited::TooLong,
            Ok(Some(FlightResult::Answered(answer))) if self.may_take(answer) => {
                self.search.request.count_hit(Some(Count::Shared));
                if answer.is_from_backup {
                    self.search.request.context.note_backup();
                }
                return Waited::Answer(answer.value.clone());
            }
            Ok(Some(FlightResult::Failed)) => self.failed_loads += 1,
            Ok(_) => {}
        }
        if self.failed_loads == MAX_FAILED_LOADS {
            self.patience = Patience::None;
        }
        Waited::TryAgain
    }

    /// The rule behind "no stale fill": an answer from before this call began may predate a write that has returned.
    fn may_take(&self, answer: &SharedAnswer) -> bool {
        let request = &self.search.request;
        let is_current = request.began < answer.validity.current_at;
        let is_recent_enough = self.search.mode == Mode::Degraded
            && request.began_at < answer.validity.degraded_until
            && answer.tags.are_alive();
        (is_current || is_recent_enough)
            && request.spec.check_value(&answer.value, answer.entry_type, answer.instance).is_ok()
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
        self.owned = Ownership::default();
        self.waiter = None;
    }

    /// Takes the permit to run the body without waiting any more.
    pub fn go_alone(mut self: Box<Self>) -> Box<LoadPermit> {
        self.release();
        self.patience = Patience::None;
        self.into_permit(None)
    }

    fn into_permit(self, lock: Option<Lock>) -> Box<LoadPermit> {
        let Self { mut owned, search, patience, .. } = self;
        owned.lock = lock;
        let is_unlocked = search.mode != Mode::Normal || patience != Patience::Full;
        Box::new(LoadPermit { owned, search, is_unlocked })
    }

    /// Turns a permit back into a miss. That frees its lock and abandons its flight.
    pub fn from_permit(permit: LoadPermit) -> Box<Self> {
        let mut miss = Self::new(permit.search);
        miss.has_asked_filter = true;
        miss
    }
}
