//! What a read asks for. It does not change once the read has begun.

use std::borrow::Cow;
use std::sync::Arc;

use tracing::Span;

use crate::base::trace::{self, Tier};
use crate::base::{CoarseInstant, Overloaded, SeqNo};
use crate::call::fill::Filler;
use crate::entry::{Declared, EntrySpec};
use crate::function::{Count, Function, Policy, Reason, Site, Warning};
use crate::inputs::{Dependencies, Inputs};
use crate::key::Namespace;
use crate::state::{Cache, Call, Components, Context, Plan, Purpose, Surroundings, Target};

#[derive(Clone)]
pub(crate) struct Request {
    pub(super) cache: Cow<'static, Cache>,
    pub(super) site: &'static Site,
    pub spec: EntrySpec,
    pub(super) context: Context,
    pub(super) plan: Plan,
    /// The call may take only answers that were current after this.
    pub(super) began: SeqNo,
    pub(super) began_at: CoarseInstant,
    pub(super) span: Span,
    /// The function has an `on_overload`.
    pub can_shed: bool,
    /// The filter's name, and the member to ask it about.
    pub filter: Option<(&'static str, String)>,
    /// The reload queue's name, and the message to post there.
    pub queue: Option<(&'static str, Vec<u8>)>,
    /// The follower's tokens for its `reads`. Only a nested call has them.
    pub followed: Vec<u64>,
}

/// What [`Plan::new`] asks of a call.
#[inline(always)]
pub(crate) fn describe(
    target: Target<'_>,
    cache: &Cache,
    function: &Function,
    policy: &Policy,
    purpose: Purpose,
) -> Call {
    Call {
        purpose,
        is_wanted: target.is_wanted,
        has_key: true,
        is_on: cache.inner.caches(function),
        lacks_tenant: cache.lacks_tenant(),
        transaction: target.transaction,
        coverage: policy.coverage,
    }
}

impl Request {
    /// `None` if there is no cache. It is boxed, since every phase hands it on.
    #[inline(never)]
    pub fn new(target: Target<'_>, site: &'static Site, declared: Declared<'_>, purpose: Purpose) -> Option<Box<Self>> {
        let cache = target.cache()?;
        let context = Context::current();
        let inner = &cache.inner;
        let function = inner.functions.of(site);
        let tags = declared.all_tags(cache.own_namespace(), function);
        let call = Call { has_key: tags.is_some(), ..describe(target, &cache, function, declared.policy, purpose) };
        // Allocated first, so that it is not built on the stack and then copied.
        let mut request = Box::write(
            Box::new_uninit(),
            Self {
                spec: EntrySpec::with_tags(
                    declared,
                    tags.unwrap_or_default(),
                    cache.own_namespace(),
                    function,
                    &inner.config,
                ),
                plan: Plan::new(call, Surroundings::default()),
                span: Span::none(),
                began: inner.near.sequence().current(),
                began_at: inner.local.now(),
                can_shed: false,
                filter: None,
                queue: None,
                followed: Vec::new(),
                cache,
                site,
                context,
            },
        );
        if trace::may_be_wanted() {
            request.span = trace::call(request.function().name, request.function().shown(&request.spec.key));
        }
        let Self { context, cache, spec, .. } = &*request;
        request.plan = Plan::new(call, context.surroundings(&cache.inner, &spec.key, || &*spec.tags));
        if let Some(reason) = request.plan.bypass {
            request.note_bypass(reason);
        }
        Some(request)
    }

    #[cold]
    fn note_bypass(&self, reason: Reason) {
        self.count_reason(reason);
        match reason.advice() {
            Some(advice) => self.function().count_for_reason(Count::Bypassed, Warning::Bypassed, advice),
            None if reason.is_doubt() => self.function().count(Count::Bypassed),
            None => {}
        }
    }

    pub(super) fn count_reason(&self, reason: Reason) {
        self.function().count_reason(reason);
        self.span.record("reason", reason.name());
    }

    pub fn is_nested(&self) -> bool {
        self.plan.is_nested
    }

    /// Tells the bodies around the call.
    pub(super) fn report(&self, inputs: &Inputs) {
        if self.plan.is_nested {
            self.context.report(&self.cache, &self.spec.key, inputs);
        }
    }

    /// Whether the call may have a value with these dependencies. Its plan could not say, since only the value names them.
    pub(super) fn accepts(&self, dependencies: &Dependencies) -> bool {
        !self.context.will_remove(self.inner(), dependencies.names())
    }

    /// Whether a reload may leave the caller's task. In a namespace, the body may find its tenant in a task-local.
    pub fn may_reload_elsewhere(&self) -> bool {
        self.namespace().is_none() || self.inner().config.wrap_tasks.is_some()
    }

    /// The context of a body that runs without the cache. `None` if that is the caller's own.
    pub fn context_of_bare_body(&self) -> Option<Box<Context>> {
        self.namespace().map(|_| Box::new(self.context.passing_on(&self.cache)))
    }

    pub(super) fn filler(&self) -> Filler<'_> {
        Filler { cache: &self.cache, function: self.function(), spec: &self.spec }
    }

    pub fn cache(&self) -> &Cache {
        &self.cache
    }

    pub fn inner(&self) -> &Components {
        &self.cache.inner
    }

    pub fn namespace(&self) -> Option<&Namespace> {
        self.cache.own_namespace()
    }

    pub fn function(&self) -> &Arc<Function> {
        self.inner().functions.of(self.site)
    }

    /// A call with a backup to read, or a filter to ask, must first know that there is no entry.
    pub(super) fn expects_to_miss(&self) -> bool {
        self.function().miss_streak.is_long()
            && self.plan.purpose == Purpose::Call
            && !self.plan.is_nested
            && self.filter.is_none()
            && self.spec.policy.fallback.is_zero()
    }

    pub(super) fn count_hit(&self, kind: Option<Count>) {
        let function = self.function();
        function.count(Count::Hits);
        function.miss_streak.end();
        function.deriving.end_streak();
        if let Some(kind) = kind {
            function.count(kind);
        }
        if !self.span.is_disabled() {
            self.trace_hit(kind);
        }
        self.inner().sampler.saw_hit(|| &self.spec.key);
        self.inner().hot_keys.saw_hit(&self.spec.key, self.spec.policy.hot_ttl);
    }

    fn trace_hit(&self, kind: Option<Count>) {
        let (outcome, tier) = match kind {
            Some(Count::Local) => ("hit", Tier::Memory),
            Some(Count::Shared) => ("hit", Tier::OtherLoad),
            Some(Count::Stale) => ("stale", self.inner().store.tier()),
            _ => ("hit", self.inner().store.tier()),
        };
        trace::conclude(&self.span, outcome, tier);
    }

    pub(super) fn count_miss(&self, kind: Count) {
        self.function().count(kind);
        let (outcome, tier) = match kind {
            Count::Filtered => ("filtered", Tier::Filter),
            Count::Shed => ("shed", Tier::Body),
            _ if self.plan.purpose.ignores_entry() => ("bypass", Tier::Body),
            _ => ("miss", Tier::Body),
        };
        trace::conclude(&self.span, outcome, tier);
        if !self.plan.purpose.is_for_loader() {
            self.inner().sampler.saw_miss(&self.spec.key, self.context.caller.as_deref());
        }
    }

    /// For `auto_block`. An allowed address must not get its neighbours blocked.
    pub(super) fn count_absence(&self) {
        let inner = self.inner();
        if let Some(caller) = &self.context.caller
            && inner.sampler.auto_block().is_some()
            && inner.callers.listing(caller).is_none()
        {
            inner.sampler.saw_absence(caller);
        }
    }

    pub(super) fn shed(&self) -> Overloaded {
        self.count_miss(Count::Shed);
        Overloaded { function: self.function().name, waited: self.spec.policy.wait }
    }
}
