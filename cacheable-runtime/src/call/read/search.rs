//! Looking for the entry. A call looks first without a lock, and again each time that it asks for the lock.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::nested;
use super::request::Request;
use crate::base::trace::{self, Tier};
use crate::base::{CoarseInstant, SeqNo};
use crate::function::{Count, Coverage, Reason, Warning};
use crate::inputs::{Dependencies, Gap, Inputs, LogMark, TagCells};
use crate::key::Key;
use crate::near::{CopyGuard, FlightResult, Lane, Role, SharedAnswer, Validity};
use crate::state::{Context, Purpose};
use crate::store::{EntryId, Flaw, Found, Part, Seen, Store, StoreError, StoreResult};
use crate::value::Stored;

/// A request, and what it has learned so far.
pub(crate) struct Search {
    pub request: Box<Request>,
    pub(super) route: Route,
    pub(super) stale: Option<Stale>,
    /// A backup that is served only after a load has failed, since the follower no longer vouches for it.
    pub(super) last_resort: Option<Stored>,
    /// The entry that was seen and not used. Looking again finds only a newer one.
    pub(super) rejected: Option<EntryId>,
    why_rejected: Option<Reason>,
    /// The tags in the near cache, captured before the read or load that they guard.
    pub(super) local_tags: TagCells,
    /// Those of the value that it has found or loaded. Their cells are among `local_tags`.
    dependencies: Option<Arc<Dependencies>>,
    /// It has skipped the first look, so the store may have a fresh entry.
    pub(super) has_not_looked: bool,
    pub(super) has_missed: bool,
    /// When it began, this process had evictions that the store had not confirmed.
    began_with_pending: bool,
    /// When the call's `wait` runs out. It counts from the first wait.
    pub(super) deadline: Option<Instant>,
}

/// Which store a call uses. After an error it changes for the rest of the call, so the call does not wait again.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Route {
    Normal,
    /// The store is away, or the follower is behind. Values are kept in memory for their `outage_ttl`, which spares the database.
    Degraded,
    /// No store. A request failed, but the store may still receive evictions, which a memory store would miss.
    Bypass,
}

/// A value to answer with in place of a load.
#[derive(Clone)]
pub(super) enum Stale {
    Backup(Stored),
    /// It has not expired, but is within `refresh_ahead` of that.
    DueForRefresh(Stored),
    /// It is fresh, and is to be compared with what the body gives.
    Audited(Stored, EntryId),
}

/// A search is boxed, so that a hit does not pay for moving one.
pub(super) enum Lookup {
    Hit(Stored),
    Audit(Box<Search>),
    Miss(Box<Search>),
    /// The cache does no more for the call. Its body runs in this context, or else in its own.
    Nothing(Option<Box<Context>>),
}

impl Search {
    fn new(request: Box<Request>) -> Self {
        let route = match request.spec.policy.coverage {
            Coverage::Lapsed if request.inner().store.is_shared() && !request.plan.is_nested => Route::Degraded,
            Coverage::Lapsed => Route::Bypass,
            _ => Route::Normal,
        };
        Self {
            began_with_pending: request.inner().invalidator.has_pending(),
            request,
            route,
            stale: None,
            last_resort: None,
            dependencies: None,
            rejected: None,
            why_rejected: None,
            local_tags: TagCells::default(),
            has_not_looked: false,
            has_missed: false,
            deadline: None,
        }
    }

    pub(super) fn skip_look_up(request: Box<Request>) -> Lookup {
        Lookup::Miss(Box::new(Self { has_not_looked: true, ..Self::new(request) }))
    }

    pub(super) async fn look_up(request: Box<Request>) -> Lookup {
        let mut search = Self::new(request);
        if search.request.plan.is_nested
            && let Err(error) = Box::pin(nested::depend_on_entry(&mut search.request)).await
        {
            search.fall_back(&error);
        }
        match search.request.plan.purpose {
            Purpose::Bare => {
                trace::conclude(&search.request.span, "bypass", Tier::Body);
                return Lookup::Nothing(search.request.context_of_bare_body());
            }
            Purpose::Force | Purpose::Uncached => return Lookup::Miss(Box::new(search)),
            // A replica that is behind would make a right entry look wrong.
            Purpose::Audit if Box::pin(search.may_read_old_rows()).await => search.request.plan.purpose = Purpose::Call,
            _ => {}
        }
        let found = loop {
            match search.read_entry().await {
                Ok(found) => break found,
                Err(error) => search.fall_back(&error),
            }
        };
        match found {
            None if search.request.plan.purpose == Purpose::Peek => {
                search.count_miss();
                Lookup::Nothing(search.request.context_of_bare_body())
            }
            None => Lookup::Miss(Box::new(search)),
            Some(found) if search.request.plan.purpose == Purpose::Audit => {
                Lookup::Audit(Box::new(Self { stale: Some(Stale::Audited(found.value, found.id)), ..search }))
            }
            Some(found) => Lookup::Hit(search.count_hit(found)),
        }
    }

    /// Gives the entry if it is fresh by now.
    pub(super) async fn look_again(&mut self) -> Option<Stored> {
        if self.request.plan.purpose != Purpose::Call {
            return None;
        }
        let found = self.read_value().await.ok()??;
        Some(self.count_hit(found))
    }

    #[inline(always)]
    fn count_hit(&self, found: Found) -> Stored {
        self.request.count_hit(found.is_from_memory.then_some(Count::Local));
        found.value
    }

    /// Gives a fresh entry. Without one, it looks for a backup.
    async fn read_entry(&mut self) -> StoreResult<Option<Found>> {
        // Boxed to keep the future of a plain hit small.
        let found = if self.accepts_copies() { Box::pin(self.share_read()).await? } else { self.read_value().await? };
        if found.is_some() {
            return Ok(found);
        }
        // Each call reads the backup itself: one that was read before the call began may have been evicted since.
        let wants_backup = !self.request.spec.policy.fallback.is_zero() && self.request.plan.purpose != Purpose::Peek;
        if wants_backup && self.request.spec.policy.coverage == Coverage::Lapsed {
            self.last_resort = Box::pin(self.read_last_resort()).await;
        } else if wants_backup && self.stale.is_none() {
            match self.get(Part::Backup).await? {
                Some(Seen::Usable(backup)) if self.may_trust(&backup) => self.stale = Some(Stale::Backup(backup.value)),
                Some(Seen::Unusable { flaw: Flaw::Unreadable(reason), .. }) => self.count_unreadable(&reason),
                _ => {}
            }
        }
        Ok(None)
    }

    /// A dead database stops the follower just when a backup is needed.
    async fn read_last_resort(&self) -> Option<Stored> {
        let (inner, spec) = (self.request.inner(), &self.request.spec);
        inner.invalidator.check_delivered(&spec.key, &spec.tags).ok()?;
        match inner.store.get(spec, Part::Backup).await.ok()?? {
            Seen::Usable(backup) if backup.id.dependencies.as_deref().is_none_or(|all| self.is_unevicted(all)) => {
                Some(backup.value)
            }
            _ => None,
        }
    }

    /// The checks that can be made only after the read.
    #[inline(always)]
    fn may_trust(&self, found: &Found) -> bool {
        let (inner, spec) = (self.request.inner(), &self.request.spec);
        // A new connection may have reached a server that lacks evictions.
        let has_reconnected = matches!(spec.policy.coverage, Coverage::Current { connections } if connections != inner.store.connections());
        !has_reconnected && found.id.dependencies.as_deref().is_none_or(|all| self.may_trust_dependencies(all))
    }

    fn may_trust_dependencies(&self, dependencies: &Dependencies) -> bool {
        let following = &self.request.inner().following;
        following.keep_asking_for(&dependencies.followed, self.request.function().name);
        // An entry of degraded mode is too short-lived to need the follower.
        let is_followed =
            self.route == Route::Degraded || following.vouches_for(&dependencies.followed, self.request.began_at);
        is_followed && self.is_unevicted(dependencies)
    }

    /// False if this process has evicted one of them, or is about to, and the store may not know yet.
    fn is_unevicted(&self, dependencies: &Dependencies) -> bool {
        let inner = self.request.inner();
        // In this order, since a retry may have landed just after the read.
        let was_pending = || {
            inner.invalidator.is_pending(dependencies.names())
                || !inner.near.are_untouched(dependencies.names(), self.request.began)
        };
        let is_pending = self.began_with_pending && self.route != Route::Degraded && was_pending();
        !is_pending && self.request.accepts(dependencies)
    }

    async fn read_value(&mut self) -> StoreResult<Option<Found>> {
        let read_at = self.request.inner().near.sequence().current();
        if !self.request.spec.policy.local.is_zero() {
            self.capture_tags();
        }
        let mut seen = self.get(Part::Value).await?;
        if let Some(Seen::Usable(Found { id: EntryId { dependencies: Some(dependencies), .. }, .. })) = &seen
            && !dependencies.followed.is_empty()
            && let Some(polled_at) = Box::pin(self.request.inner().following.first_poll()).await
        {
            self.request.began_at = polled_at;
            seen = self.get(Part::Value).await?;
        }
        Ok(match seen {
            Some(Seen::Usable(found)) if self.request.plan.purpose == Purpose::Refresh => {
                self.rejected = Some(found.id);
                None
            }
            seen => seen.and_then(|seen| self.take_if_fresh(seen, read_at)),
        })
    }

    fn accepts_copies(&self) -> bool {
        let request = &self.request;
        !request.spec.policy.local.is_zero()
            && self.route == Route::Normal
            && request.plan.purpose == Purpose::Call
            && !request.plan.is_nested
            && request.inner().near.is_coherent()
    }

    /// A call that accepts a local copy also accepts the read that is about to become one.
    async fn share_read(&mut self) -> StoreResult<Option<Found>> {
        let inner = self.request.inner();
        let flight = match inner.near.flights.join(&self.request.spec.key, Lane::Read) {
            Role::Joiner(flight) => flight,
            Role::Leader(leader) => {
                let found = self.read_value().await?;
                let recent_until = match &found {
                    Some(found) if found.is_provisional => found.expires_at,
                    _ => CoarseInstant::NEVER,
                };
                let validity = Validity { current_at: SeqNo::default(), recent_until };
                leader.complete(match &found {
                    Some(found) => self.shared_answer(&found.value, validity).into(),
                    None if self.rejected.is_none() => FlightResult::NotFound,
                    None => FlightResult::Abandoned,
                });
                return Ok(found);
            }
        };
        // The leader's thread may be blocked.
        match timeout(inner.config.redis_timeout, flight.result()).await {
            Ok(Some(FlightResult::Answered(answer))) if self.may_take(answer, inner.near.is_coherent()) => {
                Ok(Some(Found::shared(answer.value.clone())))
            }
            // Asking for the lock will look again.
            Ok(Some(FlightResult::NotFound)) => Ok(None),
            _ => self.read_value().await,
        }
    }

    /// The rule behind "no stale fill": an answer from before this call began may predate a write that has returned.
    /// A call that `accepts_recent` answers asks only that this process has heard of no such write.
    pub(super) fn may_take(&self, answer: &SharedAnswer, accepts_recent: bool) -> bool {
        let request = &self.request;
        let is_current = request.began < answer.validity.current_at;
        let is_recent = request.began_at < answer.validity.recent_until && answer.tags.are_alive();
        (is_current || (accepts_recent && is_recent))
            && request.spec.check_value(&answer.value, answer.entry_type, answer.instance).is_ok()
            && answer.inputs.dependencies.as_deref().is_none_or(|dependencies| request.accepts(dependencies))
    }

    async fn get(&self, part: Part) -> StoreResult<Option<Seen>> {
        match self.store()? {
            Some(store) => store.get(&self.request.spec, part).await,
            None => Ok(None),
        }
    }

    /// The store of the call's route.
    pub(super) fn store(&self) -> StoreResult<Option<&Store>> {
        let (inner, spec) = (self.request.inner(), &self.request.spec);
        match self.route {
            Route::Normal => inner.invalidator.check_delivered(&spec.key, &spec.tags).map(|()| Some(&inner.store)),
            Route::Degraded => Ok(Some(&inner.near.degraded_store)),
            Route::Bypass => Ok(None),
        }
    }

    pub(super) fn fall_back(&mut self, error: &StoreError) {
        // A server that refuses locks may still answer reads.
        self.request.function().miss_streak.end();
        let is_outage =
            self.route == Route::Normal && self.request.inner().store.is_outage(&self.request.spec.key, error);
        self.route = if is_outage && !self.request.plan.is_nested { Route::Degraded } else { Route::Bypass };
    }

    /// Gives the entry if it is fresh, and keeps a copy of it. Otherwise it is rejected, and may become the stale value.
    #[inline(always)]
    pub(super) fn take_if_fresh(&mut self, seen: Seen, read_at: SeqNo) -> Option<Found> {
        let found = match seen {
            Seen::Usable(found) => found,
            Seen::Unusable { id, flaw } => {
                self.note_flaw(flaw);
                self.rejected = Some(id);
                return None;
            }
        };
        // The load around this call may have begun after the hold or the lag, and would keep the value for a whole TTL.
        if (found.is_provisional && self.request.plan.is_nested) || !self.may_trust(&found) {
            self.why_rejected = Some(Reason::Untrusted);
            self.rejected = Some(found.id);
            return None;
        }
        self.dependencies = None;
        if let Some(dependencies) = &found.id.dependencies {
            self.adopt_found(dependencies, found.is_from_memory, read_at);
        }
        let spec = &self.request.spec;
        let refresh_at = spec.refresh_at(&found.value, found.expires_at, found.ttl);
        let can_be_due = self.route == Route::Normal && found.value.is_some() && !spec.policy.refresh_ahead.is_zero();
        if can_be_due && self.request.plan.purpose != Purpose::Peek && refresh_at <= self.request.inner().local.now() {
            self.stale = Some(Stale::DueForRefresh(found.value));
            self.why_rejected = Some(Reason::Refresh);
            self.rejected = Some(found.id);
            return None;
        }
        self.keep_copy(&found.value, refresh_at, read_at);
        Some(found)
    }

    fn adopt_found(&mut self, found: &Arc<Dependencies>, is_from_memory: bool, read_at: SeqNo) {
        let request = &self.request;
        // Only a copy, a body around the call or a flight passes the value on, and needs the cells.
        let is_passed_on = !request.spec.policy.local.is_zero() || request.plan.is_nested || self.has_missed;
        let dependencies = if is_from_memory || !is_passed_on {
            Arc::clone(found)
        } else {
            let names: Vec<Key> = found.names().cloned().collect();
            let cells = request.inner().local.tags.capture_at(
                &names,
                LogMark { order: read_at, ..LogMark::default() },
                Duration::ZERO,
            );
            Arc::new(Dependencies { cells, ..Dependencies::clone(found) })
        };
        self.adopt(&Inputs { dependencies: Some(dependencies), ..Inputs::default() });
    }

    /// The call is to answer with a value that has these inputs.
    pub(super) fn adopt(&mut self, inputs: &Inputs) {
        self.request.report(inputs);
        self.dependencies.clone_from(&inputs.dependencies);
        if let Some(dependencies) = &inputs.dependencies {
            self.local_tags = self.local_tags.and(&dependencies.cells);
        }
    }

    /// For `replica_lag`: whether a replica may still lack a write of the entry.
    async fn may_read_old_rows(&self) -> bool {
        let (inner, spec) = (self.request.inner(), &self.request.spec);
        inner.lag_left(&inner.store, spec).await.is_some()
    }

    fn count_unreadable(&self, reason: &dyn std::fmt::Display) {
        let function = self.request.function();
        function.count(Count::Unreadable);
        function.warn_once(Warning::Unreadable, &self.request.spec.key, reason);
    }

    pub(super) fn capture_tags(&mut self) {
        self.local_tags = self.request.inner().local.tags.capture(&self.request.spec.tags);
    }

    /// For `local`. The value was current at `current_at`.
    pub(super) fn keep_copy(&self, value: &Stored, fresh_until: CoarseInstant, current_at: SeqNo) {
        let (inner, spec) = (self.request.inner(), &self.request.spec);
        if spec.policy.local.is_zero() || self.route != Route::Normal || !inner.store.is_shared() {
            return;
        }
        let guard = CopyGuard { current_at, tags: &self.local_tags, dependencies: self.dependencies.as_ref() };
        if let Err(reason) = inner.near.keep_copy(spec, value, fresh_until, guard) {
            self.request.function().warn_once(Warning::NoLocalCopy, &spec.key, &reason);
        }
    }

    /// For a call that runs the body and waits for it. An audit had a hit all the same.
    pub fn count_miss(&self) {
        match self.stale {
            Some(Stale::Audited(..)) => self.request.count_hit(None),
            _ => {
                self.request.count_miss(Count::Misses);
                // A bypass was counted when it was planned.
                if self.request.plan.bypass.is_none() {
                    self.request.count_reason(self.why_missed());
                }
            }
        }
    }

    fn why_missed(&self) -> Reason {
        let (inner, spec) = (self.request.inner(), &self.request.spec);
        if spec.policy.coverage == Coverage::Lapsed {
            Reason::FollowerBehind
        } else if self.route != Route::Normal {
            Reason::RedisFailed
        } else if matches!(self.request.plan.purpose, Purpose::Force | Purpose::Refresh) {
            Reason::Refresh
        } else {
            let ttl = spec.policy.ttl.unwrap_or(inner.config.default_ttl);
            let has_backup = matches!(self.stale, Some(Stale::Backup(_)));
            let known =
                self.why_rejected.or_else(|| inner.store.why_absent(spec)).or(has_backup.then_some(Reason::Expired));
            known.unwrap_or_else(|| inner.near.fates.why_absent(&spec.key, inner.local.now(), ttl))
        }
    }

    #[cold]
    fn note_flaw(&mut self, flaw: Flaw) {
        let request = &self.request;
        self.why_rejected = Some(match flaw {
            Flaw::Evicted(tag) => {
                request
                    .span
                    .record("evicted_by", tracing::field::display(request.function().shown(&tag.split_hidden().1)));
                Reason::of_evicted(&tag, &request.spec.key)
            }
            Flaw::NewToken => Reason::RowChanged,
            Flaw::Void => Reason::Untrusted,
            Flaw::Unreadable(problem) => {
                self.count_unreadable(&problem);
                Reason::OtherType
            }
        });
    }

    /// A copy that can still serve the stale value once this one belongs to a load. `None` if there is no such value.
    pub fn standby(&self) -> Option<Self> {
        self.can_serve_stale().then(|| Self { stale: self.stale.clone(), ..Self::new(self.request.clone()) })
    }

    pub(super) fn can_serve_stale(&self) -> bool {
        self.stale.is_some() && !self.request.plan.purpose.is_for_loader()
    }

    /// Gives the stale value, if the call has one and may use it, and counts a hit.
    pub fn serve_stale(&self) -> Option<Stored> {
        let value = self.stale_answer()?;
        self.request.count_hit((!matches!(self.stale, Some(Stale::Audited(..)))).then_some(Count::Stale));
        Some(value)
    }

    pub(super) fn stale_answer(&self) -> Option<Stored> {
        match self.stale.as_ref().filter(|_| self.can_serve_stale())? {
            Stale::Backup(value) => {
                self.request.report(&Inputs::of_gap(Gap::Backup));
                Some(value.clone())
            }
            Stale::DueForRefresh(value) | Stale::Audited(value, _) => Some(value.clone()),
        }
    }

    pub(super) fn shared_answer(&self, value: &Stored, validity: Validity) -> SharedAnswer {
        let spec = &self.request.spec;
        SharedAnswer {
            value: value.clone(),
            entry_type: spec.entry_type,
            instance: spec.instance.map(|instance| instance.id),
            inputs: Inputs { dependencies: self.dependencies.clone(), ..Inputs::default() },
            validity,
            tags: self.local_tags.clone(),
        }
    }

    pub(super) fn start_deadline(&mut self) -> Instant {
        const LONGEST_WAIT: Duration = Duration::from_secs(365 * 24 * 3600);
        *self.deadline.get_or_insert_with(|| Instant::now() + self.request.spec.policy.wait.min(LONGEST_WAIT))
    }
}
