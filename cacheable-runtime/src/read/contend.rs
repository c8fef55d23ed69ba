//! Deciding who loads: the flight in this process, then the filter, then the lock across processes.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};
use tracing::Instrument;

use super::load::Right;
use super::{Lookup, Tier};
use crate::clock::{Moment, Tick};
use crate::codec::Stored;
use crate::local::{Flight, Landing, Lane, QUEUE_CAPACITY, Role, Shared};
use crate::observe::Count;
use crate::redis::{Attempt, Failure, LockRequest, Outcome, Redis};
use crate::subject::Grant;

/// After this many failed loads, a follower runs its own body, and gets its own error.
const MAX_FAILURES: u8 = 2;
/// Another build may keep writing entries that this one cannot read.
const MAX_LOOKS: usize = 4;

/// The end of one attempt, which never waits for another caller.
pub(super) enum Step {
    Answer(Stored),
    Load,
    Blocked(Obstacle),
}

pub(super) enum Obstacle {
    Flight(Arc<Flight>),
    /// Another process's lock, which lapses in this time unless it is renewed.
    Lock(Duration),
}

pub(super) enum Waited {
    Answer(Stored),
    TryAgain,
    TooLong,
}

impl Lookup {
    pub(super) async fn contend(&mut self) -> Step {
        if matches!(self.right, Right::Audit { .. }) || self.is_alone() {
            return Step::Load;
        }
        let state = Arc::clone(self.subject.state());
        if self.leader.is_none() {
            match state.local.join_flight(&self.subject.key, self.lane, state.tuning.max_hold) {
                Role::Lead(leader) => self.leader = Some(Box::new(leader)),
                Role::Follow(_) if self.can_serve_old() => return Step::Answer(self.serve_old()),
                Role::Follow(flight) => return Step::Blocked(Obstacle::Flight(flight)),
            }
        }
        self.capture_tags();
        if self.lane == Lane::Overdue {
            return Step::Load;
        }
        if let Some(step) = self.ask_filter().await {
            return step;
        }
        if let Ok(redis) = self.redis().cloned() {
            match self.lock_in_redis(&redis).await {
                Ok(step) => return step,
                Err(failure) => self.lose_redis(&failure),
            }
        }
        match self.tier {
            Tier::Local if state.redis.is_none() || !self.can_serve_old() => self.claim_in_local(),
            _ if self.can_serve_old() => Step::Answer(self.serve_old()),
            _ => Step::Load,
        }
    }

    async fn ask_filter(&mut self) -> Option<Step> {
        let (filter, member) = self.member.take().filter(|_| self.old.is_none())?;
        let state = Arc::clone(self.subject.state());
        let (filter, asked_at) = (state.filters.named(filter)?, state.local.sequence.next());
        let redis = match self.tier {
            Tier::Redis => state.redis.as_deref(),
            _ if state.redis.is_none() || filter.is_custom() => None,
            _ => return None,
        };
        if state.backlog.owes_admit(filter.name(), &member) {
            return None;
        }
        match filter.may_contain(redis, &member).await {
            Ok(true) => return None,
            Ok(false) => {}
            // Waiting for the lock as well could cost a third time-out. Other failures cost nothing.
            Err(Failure::TimedOut) => {
                self.lose_redis(&Failure::TimedOut);
                return None;
            }
            Err(_) => return None,
        }
        self.count_miss(Count::Filtered);
        state.watch.saw_absence(self.context.caller.as_deref());
        // An admit detaches no flight, so only earlier calls may take this answer.
        self.share(&None, asked_at, Moment::PAST);
        Some(Step::Answer(None))
    }

    async fn lock_in_redis(&mut self, redis: &Arc<Redis>) -> Outcome<Step> {
        for _ in 0..MAX_LOOKS {
            let will_wait = !self.can_serve_old() && (self.subject.policy.sync || self.context.errand.is_some());
            if will_wait && self.wake.is_none() {
                self.wake = Some(Box::new(redis.wake_for(&self.subject.key)));
            }
            let asked_at = self.subject.state().local.sequence.next();
            self.subject.check_backlog(redis)?;
            let request = LockRequest {
                unless_found: Some(&self.passed_over),
                will_wait,
                respects_rest: self.can_serve_old(),
                seizes: false,
            };
            return Ok(match self.subject.lock(redis, request).await? {
                (Attempt::Found(bytes), tokens) => {
                    let Some(fresh) = self.judge(&bytes, Some(&tokens), asked_at) else { continue };
                    self.count_hit(self.waiting_since.map(|_| Count::Shared));
                    self.share(&fresh.value, asked_at, Moment::PAST);
                    Step::Answer(fresh.value)
                }
                (Attempt::Granted(lock), tokens) => {
                    self.wake = None;
                    if let Some((queue, argument)) = self.queue.as_ref().filter(|_| self.can_serve_old()) {
                        redis.post(queue, argument, QUEUE_CAPACITY).await?;
                        lock.rest(self.subject.state().tuning.max_hold);
                        return Ok(self.leave_to_worker());
                    }
                    self.right = Right::Redis(Box::new(Grant { lock, tokens }));
                    Step::Load
                }
                _ if self.can_serve_old() => Step::Answer(self.serve_old()),
                (Attempt::Held(left) | Attempt::Resting(left), _) if will_wait => Step::Blocked(Obstacle::Lock(left)),
                _ => Step::Load,
            });
        }
        Err(Failure::Garbled)
    }

    fn claim_in_local(&mut self) -> Step {
        let state = Arc::clone(self.subject.state());
        // Claimed before the look, so that an eviction between the two is not missed.
        let (claim, asked_at) =
            (state.local.claim(&self.subject.key, state.tuning.max_hold), state.local.sequence.next());
        if let Some(fresh) = self.find_in_local() {
            drop(claim);
            self.count_hit(Some(Count::Local));
            // A stand-in misses other processes' evictions, so it is not known to be current.
            let current_at = if state.redis.is_some() { Tick::default() } else { asked_at };
            self.share(&fresh.value, current_at, fresh.until);
            return Step::Answer(fresh.value);
        }
        if self.can_serve_old() {
            let resting_until =
                state.local.update(&self.subject.key, |entry| Some(entry.original.as_ref()?.resting_until));
            if claim.is_none() || resting_until.is_some_and(|until| state.local.clock.now() < until) {
                return Step::Answer(self.serve_old());
            }
            if let Some((queue, argument)) = &self.queue {
                self.rest_in_local(state.tuning.max_hold);
                state.queues.named(queue).push(argument.clone());
                return self.leave_to_worker();
            }
        }
        self.right = claim.map(Box::new).map_or(Right::None, Right::Local);
        Step::Load
    }

    fn leave_to_worker(&mut self) -> Step {
        if let Some((queue, _)) = &self.queue {
            self.subject.state().queues.named(queue).posted.notify_one();
        }
        Step::Answer(self.serve_old())
    }

    pub(super) fn rest_in_local(&self, rest: Duration) {
        let local = &self.subject.state().local;
        local.update(&self.subject.key, |entry| {
            entry.original.as_mut().map(|original| original.resting_until = local.clock.now() + rest)
        });
    }

    pub(super) async fn wait(&mut self, obstacle: Obstacle) -> Waited {
        let (deadline, started) = (self.deadline(), Instant::now());
        if started >= deadline {
            return Waited::TooLong;
        }
        let span = tracing::debug_span!("cache.wait", function = self.subject.site.name(), key = %self.subject.key);
        let waited = match obstacle {
            Obstacle::Lock(left) => {
                if let Some(wake) = &self.wake {
                    wake.wait((left + Duration::from_millis(1)).min(deadline - started)).instrument(span).await;
                }
                Waited::TryAgain
            }
            Obstacle::Flight(flight) => match timeout_at(deadline, flight.landing()).instrument(span).await {
                Err(_) => Waited::TooLong,
                Ok(Some(Landing::Shared(shared))) if self.may_take(shared) => {
                    self.count_hit(Some(Count::Shared));
                    if shared.is_from_backup {
                        self.context.note_backup();
                    }
                    Waited::Answer(shared.value.clone())
                }
                Ok(landing) => {
                    self.failures += u8::from(matches!(landing, Some(Landing::Failed)));
                    Waited::TryAgain
                }
            },
        };
        self.subject.function().time_wait(started.elapsed());
        waited
    }

    /// The rule behind "no stale fill": an answer from before this call began may predate a write.
    fn may_take(&self, shared: &Shared) -> bool {
        let stands_in = matches!(self.tier, Tier::Local)
            && !self.context.needs_current(self.subject.state())
            && self.began.1 < shared.stands_in_until
            && shared.tags.are_alive();
        (self.began.0 < shared.current_at || stands_in)
            && shared.kind == self.subject.kind
            && self.subject.is_served_by(shared.instance)
            && (shared.value.is_some() || self.is_optional)
    }

    pub(super) fn share(&mut self, value: &Stored, current_at: Tick, stands_in_until: Moment) {
        if let Some(leader) = self.leader.take() {
            leader.land(Landing::Shared(Shared {
                value: value.clone(),
                kind: self.subject.kind,
                instance: self.subject.instance.map(|own| own.id),
                is_from_backup: self.has_loaded_from_backup,
                current_at,
                stands_in_until,
                tags: self.tag_cells.clone(),
            }));
        }
    }

    /// First for one load in this process, with a new `wait`, and then for a load of its own.
    pub(super) fn give_up_waiting(&mut self) {
        self.let_go();
        match self.lane {
            Lane::Main => (self.lane, self.waiting_since) = (Lane::Overdue, None),
            Lane::Overdue => self.go_alone(),
        }
    }

    pub(super) fn go_alone(&mut self) {
        self.let_go();
        self.failures = MAX_FAILURES;
    }

    /// Gives up the lock and the lead, so that others need not wait for this call.
    pub(super) fn let_go(&mut self) {
        if !matches!(self.right, Right::Audit { .. }) {
            self.right = Right::None;
        }
        (self.leader, self.wake) = (None, None);
    }

    fn is_alone(&self) -> bool {
        self.failures >= MAX_FAILURES
    }

    /// Whether the body runs because waiting or Redis failed.
    pub(super) fn is_unlocked(&self) -> bool {
        let has_lost_redis = self.subject.state().redis.is_some() && self.tier != Tier::Redis;
        has_lost_redis || self.lane == Lane::Overdue || self.is_alone()
    }

    pub(super) fn can_serve_old(&self) -> bool {
        self.old.is_some() && self.context.errand.is_none()
    }
}
