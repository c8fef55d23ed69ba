//! The call that runs the body: what it holds meanwhile, and where its result goes.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::Instant;
use tracing::Span;

use super::search::{Route, Search, Stale};
use crate::base::trace::{self, Tier};
use crate::base::{CoarseInstant, SeqNo};
use crate::call::fill::Fill;
use crate::entry::{EntrySpec, Loaded};
use crate::function::{Count, Reason};
use crate::inputs::{Dependencies, Gap, Inputs, ReadSet};
use crate::invalidation::Invalidation;
use crate::limiter::{Demand, GaveUp, LimiterPermits, WhenFull};
use crate::near::{FlightResult, Leader, SharedAnswer, Validity};
use crate::state::{Body, Context, Derivation, OpenTransaction, Purpose};
use crate::store::{Removal, Writer};
use crate::value::Stored;

/// After a reload fails, the stale value is served for this long before the next try.
const RETRY_COOLDOWN: Duration = Duration::from_secs(1);

/// A short `wait` must not lift the limit for bodies that are merely slow.
const LEAST_HANG_TIME: Duration = Duration::from_secs(3);

/// What other calls wait for. Dropping it frees both, which is how a cancelled call gets out of their way.
#[derive(Default)]
pub(super) struct LoadRights {
    /// Only its holder may store the result.
    pub fill: Option<Fill>,
    pub leader: Option<Leader>,
}

impl LoadRights {
    /// Hands a result to the joiners. The lock is freed first, or the next leader would find it held.
    pub fn complete(&mut self, result: impl Into<FlightResult>) {
        self.fill = None;
        if let Some(leader) = self.leader.take() {
            leader.complete(result.into());
        }
    }
}

impl Drop for LoadRights {
    fn drop(&mut self) {
        self.complete(FlightResult::Abandoned);
    }
}

/// A call that is to run the body.
pub(crate) struct LoadPermit {
    pub(super) owned: LoadRights,
    pub search: Search,
    /// It loads because waiting or the store failed, or the store has lost data. `max_unlocked_loads` limits such loads.
    pub(super) is_unlocked: bool,
    /// It has waited for a load that a write made useless.
    pub(super) was_overtaken: bool,
}

/// Who waits for the body.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Waiting {
    Caller,
    /// With `background` or `soft_timeout`, the caller may get the stale value, and is counted apart.
    MaybeNobody,
}

/// A call whose body is running.
pub(crate) struct Load {
    permit: Box<LoadPermit>,
    /// The result is at least as new as this.
    began: SeqNo,
    began_at: CoarseInstant,
    started: Instant,
    pub(super) derivation: Option<Arc<Derivation>>,
}

impl LoadPermit {
    pub(super) fn for_audit(search: Search) -> Box<Self> {
        let is_unlocked = search.route != Route::Normal;
        Box::new(Self { owned: LoadRights::default(), search, is_unlocked, was_overtaken: false })
    }

    pub(super) fn needs_room(&self) -> bool {
        self.is_unlocked || self.search.request.site.load_limit().is_some()
    }

    /// Gets the limiter's permits for one body, which loads all of these.
    pub(super) fn wait_for_room(all: &mut [Box<Self>]) -> BoxFuture<'_, Result<LimiterPermits, GaveUp>> {
        Box::pin(async move {
            let is_unlocked = all.iter().any(|permit| permit.is_unlocked);
            let has_stale = all.iter().all(|permit| permit.search.can_serve_stale());
            let Some(Self { search, owned, .. }) = all.first_mut().map(Box::as_mut) else {
                return Ok(LimiterPermits::default());
            };
            let deadline = search.start_deadline();
            let request = &search.request;
            let is_inside = |test: &dyn Fn(&Body) -> bool| request.context.is_inside(request.inner(), test);
            // A body does not queue for a kind of permit that a body around it holds.
            let has_own_permit = is_inside(&|body| body.permit_of.is_some_and(|site| std::ptr::eq(site, request.site)));
            let when_full = if has_stale {
                WhenFull::GiveUp
            } else if request.can_shed {
                WhenFull::GiveUpAt(deadline)
            } else if is_inside(&|body| body.has_unlocked_permit || body.permit_of.is_some()) {
                WhenFull::GoAheadAt(deadline)
            } else {
                WhenFull::Wait
            };
            // Redis is healthy in these cases, so a body that waits for a call in another task must not stall for long.
            let is_healthy = is_unlocked
                && (request.plan.bypass == Some(Reason::NoTenant) || request.inner().recovery.is_refilling());
            let max_hold = request.inner().config.max_hold;
            let demand = Demand {
                hang_time: if is_healthy {
                    request.spec.policy.wait.clamp(LEAST_HANG_TIME.min(max_hold), max_hold)
                } else {
                    max_hold
                },
                function: (!has_own_permit).then_some(request.site),
                is_unlocked: is_unlocked && !is_inside(&|body| body.has_unlocked_permit),
                when_full,
                began_at: request.began_at,
                new_joiners: owned.leader.as_ref().map(Leader::new_joiners),
            };
            request.inner().limiter.acquire(demand).await
        })
    }

    /// For a call that was queued for room. Without the lock, it cannot know that nobody has stored the entry since.
    pub(super) fn look_again(&mut self) -> BoxFuture<'_, Option<Stored>> {
        Box::pin(async { if self.owned.fill.is_none() { self.search.look_again().await } else { None } })
    }

    /// For a load in a task, which outlives the bodies around this call and so holds nothing of theirs.
    pub fn leave_enclosing_bodies(&mut self) {
        self.search.request.context.body = None;
    }

    /// Call it just before the body starts.
    pub fn begin(self: Box<Self>, waiting: Waiting) -> Load {
        let request = &self.search.request;
        if let Some(call) = &request.context.loader_call {
            call.has_loaded.store(true, Ordering::Relaxed);
        }
        if waiting == Waiting::Caller {
            self.search.count_miss();
        }
        if let Some(leader) = &self.owned.leader {
            leader.begin_load(self.was_overtaken);
        }
        let inner = request.inner();
        let check = request.context.reads_check.as_ref();
        let derives =
            request.plan.purpose != Purpose::Uncached || check.is_some_and(|check| check.explanation.is_some());
        let derivation = if derives { Derivation::begin(&request.cache, request.site, check) } else { None };
        let (began, began_at) = (inner.near.sequence().next(), inner.local.now());
        Load { began, began_at, started: Instant::now(), derivation, permit: self }
    }
}

impl Load {
    pub fn spec(&self) -> &EntrySpec {
        &self.permit.search.request.spec
    }

    /// Counts one run of the body that loads all of these, and gives its context and tracing span.
    pub fn enter(all: &[Self], room: &LimiterPermits) -> Option<(Context, Span)> {
        let request = &all.first()?.permit.search.request;
        request.function().count(Count::Loads);
        if all.iter().any(|load| load.permit.is_unlocked) {
            request.function().count(Count::Unlocked);
        }
        let body = Body {
            loaded: all.iter().map(|load| load.spec().key.clone()).collect(),
            read_set: (request.plan.purpose != Purpose::Uncached).then(ReadSet::default),
            has_reads: request.spec.policy.has_reads(),
            derivation: all.first()?.derivation.clone(),
            permit_of: room.function.as_ref().map(|_| request.site),
            has_unlocked_permit: room.unlocked.is_some(),
            ..request.context.new_body(&request.cache)
        };
        let (function, key) = (request.function().name, request.function().shown(&request.spec.key));
        let span = tracing::debug_span!(parent: &request.span, "cache.load", function, %key);
        Some((
            Context { body: Some(Arc::new(body)), loader_call: None, ..request.context.passing_on(&request.cache) },
            span,
        ))
    }

    pub fn record_time(&self) {
        self.permit.search.request.function().time_load(self.started.elapsed());
    }

    pub fn count_error(&self) {
        let request = &self.permit.search.request;
        request.function().count(Count::Errors);
        trace::conclude(&request.span, "error", Tier::Body);
    }

    /// The body has succeeded. Stores its result and shares it with the joiners.
    pub fn finish(mut self, mut loaded: Loaded) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            self.complete_inputs(&mut loaded).await;
            let value = match loaded.stored() {
                Ok(value) => value,
                Err(limit) => return self.refuse(&limit),
            };
            let search = &self.permit.search;
            let request = &search.request;
            if value.is_none() && !request.plan.purpose.is_for_loader() {
                request.count_absence();
            }
            if let Some(Stale::Audited(cached, id)) = &search.stale {
                if loaded.inputs.gap != Some(Gap::Backup) && loaded.inputs.short_ttl.is_none() {
                    request.inner().auditor.compare(request.function(), &request.spec, id, cached, &value);
                }
                return;
            }
            let connections = request.inner().store.connections();
            let stored_at = self.store(&loaded, &value).await;
            if self.writer() == Writer::Refresh {
                let (inner, key) = (self.permit.search.request.inner(), &self.spec().key);
                match stored_at {
                    Some(_) => inner.invalidator.note_replaced(key, connections),
                    // The caller has asked for the old entry to go. If this fails too, it is replayed.
                    None => drop(Box::pin(inner.invalidator.deliver(vec![self.eviction()])).await),
                }
            }
            self.share(&value, loaded.inputs, stored_at.unwrap_or(self.began));
        })
    }

    async fn complete_inputs(&mut self, loaded: &mut Loaded) {
        self.derivation.iter().for_each(|derivation| derivation.conclude(loaded));
        // The body has used a transaction that came from another task, or has left one open.
        if OpenTransaction::is_in_this_task() {
            loaded.inputs.gap = loaded.inputs.gap.max(Some(Gap::Underived));
        }
        let LoadPermit { owned, search, .. } = &mut *self.permit;
        match &owned.fill {
            Some(fill) => fill.complete_inputs(search.request.filler(), loaded).await,
            None if search.request.spec.policy.has_result_tags() => {
                loaded.inputs.gap = loaded.inputs.gap.max(Some(Gap::Overtaken));
            }
            None => {}
        }
        search.adopt(&loaded.inputs);
    }

    fn writer(&self) -> Writer {
        let plan = self.permit.search.request.plan;
        // A nested call has expired the old entry already.
        let replaces_entry = plan.purpose == Purpose::Force && !plan.is_nested;
        if replaces_entry { Writer::Refresh } else { Writer::Load { began_at: self.began_at } }
    }

    /// Gives the latest point at which the value is known to have been current, or `None` if it was not stored.
    async fn store(&mut self, loaded: &Loaded, value: &Stored) -> Option<SeqNo> {
        let (fill, search) = (self.permit.owned.fill.take()?, &self.permit.search);
        let (inner, spec) = (search.request.inner(), &search.request.spec);
        let sent = inner.near.sequence().next();
        let sent_at = inner.local.now();
        let saved = fill.store(search.request.filler(), loaded, self.writer()).await?.ok()?;
        if let Some(ttls) = saved.ttls.filter(|_| saved.is_accepted) {
            // Redis counts the time from the grant of the lock at the earliest.
            inner.near.fates.note_stored(&spec.key, search.request.began_at + ttls.value - CoarseInstant::LAG);
        }
        // A provisional value must not reach a call that begins after the commit, or after the replica has caught up.
        if !saved.is_accepted || search.route != Route::Normal || loaded.inputs.short_ttl.is_some() {
            return saved.is_accepted.then_some(self.began);
        }
        if let Some(ttls) = saved.ttls {
            let expires_at = sent_at + ttls.value - CoarseInstant::LAG;
            search.keep_copy(value, spec.refresh_at(value, expires_at, ttls.value), self.began);
        }
        // No eviction reached the store between the lock and now. But this process may have evicted a tag that the
        // store has not confirmed yet, and the follower may have given up a token.
        let is_followed = |all: &Dependencies| inner.following.vouches_for(&all.followed, self.began_at);
        let is_current = search.local_tags.are_alive() && loaded.inputs.dependencies.as_deref().is_none_or(is_followed);
        Some(if is_current { sent } else { self.began })
    }

    /// Hands the value to the joiners.
    fn share(&mut self, value: &Stored, inputs: Inputs, current_at: SeqNo) {
        if inputs.gap >= Some(Gap::Underived) {
            return self.give_up();
        }
        let is_tracked = matches!(inputs.gap, None | Some(Gap::NoTokens | Gap::Backup));
        let recent_until = if is_tracked && inputs.short_ttl.is_none() {
            self.began_at + self.spec().outage_ttl - CoarseInstant::LAG
        } else {
            CoarseInstant::PAST
        };
        let answer = self.permit.search.shared_answer(value, Validity { current_at, recent_until });
        self.permit.owned.complete(SharedAnswer { inputs, ..answer });
    }

    /// The body has failed. Gives the stale value, if there is one to answer with.
    pub fn fail(&mut self) -> Option<Stored> {
        self.give_up();
        let search = &mut self.permit.search;
        // A body around the call can turn the error into a value, and nothing says which rows that came from.
        if search.request.spec.policy.has_result_rows() {
            search.request.report(&Inputs::of_gap(Gap::Overtaken));
        }
        // It may answer only now, so it becomes the stale value only now.
        search.stale = search.stale.take().or(search.last_resort.take().map(Stale::Backup));
        search.stale_answer()
    }

    /// The body's error says that the stale value is no longer true, so no call may get it. The eviction is not awaited,
    /// since the error may not be `Send`.
    pub fn discard_stale(&mut self) {
        let search = &mut self.permit.search;
        let purpose = search.request.plan.purpose;
        let had_stale = search.stale.take().is_some() | search.last_resort.take().is_some();
        // The other calls pass over an entry that is there.
        if had_stale || purpose.ignores_entry() || purpose == Purpose::Refresh {
            self.permit.search.request.inner().invalidator.deliver_unawaited(self.eviction());
        }
    }

    fn eviction(&self) -> Invalidation {
        Invalidation::Remove(Removal::Evict, self.spec().key.clone())
    }

    /// The body's result can be neither stored nor shared.
    pub fn refuse(&mut self, reason: &dyn std::fmt::Display) {
        self.permit.search.request.function().count_unstorable(&self.spec().key, reason);
        if self.permit.search.request.plan.purpose == Purpose::Force {
            self.discard_stale();
        }
        self.give_up();
    }

    fn give_up(&mut self) {
        let LoadPermit { owned, search, .. } = &mut *self.permit;
        if let Some(fill) = owned.fill.take().filter(|_| search.stale.is_some()) {
            fill.cool_down(RETRY_COOLDOWN);
        }
        owned.complete(FlightResult::Failed);
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        // A panic counts as a failure. A cancelled load is not the body's fault, so it is merely abandoned.
        if std::thread::panicking() {
            self.give_up();
        }
    }
}
