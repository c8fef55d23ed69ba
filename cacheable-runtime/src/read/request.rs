//! What a read asks for. It does not change once the read has begun.

use std::borrow::Cow;
use std::sync::Arc;

use tracing::Span;

use crate::context::{Context, Target};
use crate::entry::{Declared, EntrySpec};
use crate::error::Overloaded;
use crate::inner::{Cache, Inner};
use crate::metrics::{Count, Function, Site};
use crate::namespace::Namespace;
use crate::policy::Standing;
use crate::time::{CoarseInstant, SeqNo};
use crate::trace::{self, Tier};

#[derive(Clone)]
pub(crate) struct Request {
    pub(super) cache: Cow<'static, Cache>,
    pub(super) site: &'static Site,
    pub spec: EntrySpec,
    pub(super) context: Context,
    pub(super) purpose: Purpose,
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
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// The application wants a value.
    Call,
    /// The same, but a hit also runs the body, to compare the two.
    Audit,
    /// A `Loader` wants the entry to be there. It waits for other processes, and takes no stale value for an answer.
    Warm,
    /// The same, but it reloads the entry that is there when it starts.
    Refresh,
    /// Inside `refreshing`: it loads and stores, whatever is there and whoever else is loading.
    Force,
    /// It takes a fresh entry. Without one it waits for nobody, and stores nothing.
    Peek,
    /// Caching is turned off. It runs its own body, within the limits.
    Uncached,
}

impl Purpose {
    pub fn is_for_loader(self) -> bool {
        matches!(self, Self::Warm | Self::Refresh)
    }

    pub(super) fn ignores_entry(self) -> bool {
        matches!(self, Self::Force | Self::Uncached)
    }

    /// What becomes of it here. `None` if the call is to skip the cache.
    fn in_context(self, context: &Context, is_caching: bool) -> Option<Self> {
        if self == Self::Peek || context.deferred.is_some() {
            return (is_caching && !context.is_refreshing).then_some(Self::Peek);
        }
        Some(match &context.loader_call {
            _ if !is_caching => Self::Uncached,
            _ if context.is_refreshing => Self::Force,
            Some(call) if call.is_refresh => Self::Refresh,
            Some(_) => Self::Warm,
            None => self,
        })
    }
}

impl Request {
    /// `None` if the call is to skip the cache. It is boxed, since every phase hands it on.
    #[inline(never)]
    pub fn new(target: Target<'_>, site: &'static Site, declared: Declared<'_>, purpose: Purpose) -> Option<Box<Self>> {
        let cache = target.cache()?;
        let context = Context::current();
        let inner = &cache.inner;
        let function = inner.functions.of(site);
        // A transaction evicts nothing for `reads`, so it could not know which hits it has made old.
        let hides_writes = declared.policy.has_reads() && context.deferred.is_some();
        let is_caching = inner.caches(function) && declared.policy.standing != Standing::Unfollowed && !hides_writes;
        let tags = declared.all_tags(cache.own_namespace(), function)?;
        // Allocated first, so that it is not built on the stack and then copied.
        let mut request = Box::write(
            Box::new_uninit(),
            Self {
                spec: EntrySpec::with_tags(declared, tags, cache.own_namespace(), function, &inner.tuning),
                purpose,
                span: Span::none(),
                began: inner.near.sequence.current(),
                began_at: inner.local.now(),
                can_shed: false,
                filter: None,
                queue: None,
                cache,
                site,
                context,
            },
        );
        if trace::may_be_wanted() {
            request.span = trace::call(request.function().name, request.function().shown(&request.spec.key));
        }
        let Self { context, cache, spec, span, .. } = &*request;
        let purpose = purpose.in_context(context, is_caching);
        let Some(purpose) = purpose.filter(|_| !context.skips_cache(cache, &spec.key, declared.tags)) else {
            trace::conclude(span, "bypass", Tier::Body);
            return None;
        };
        request.purpose = purpose;
        Some(request)
    }

    pub fn inner(&self) -> &Inner {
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
            && self.purpose == Purpose::Call
            && self.filter.is_none()
            && self.spec.policy.fallback.is_zero()
    }

    pub(super) fn count_hit(&self, kind: Option<Count>) {
        let function = self.function();
        function.count(Count::Hits);
        function.miss_streak.end();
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
            _ if self.purpose.ignores_entry() => ("bypass", Tier::Body),
            _ => ("miss", Tier::Body),
        };
        trace::conclude(&self.span, outcome, tier);
        if !self.purpose.is_for_loader() {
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
