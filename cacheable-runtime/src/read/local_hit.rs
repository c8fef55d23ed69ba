//! A hit in this process's memory. It allocates nothing, awaits nothing, and writes to no memory that all keys share.
//!
//! [`get`] is the whole of it. [`get_arc`] is a fast path for the commonest case, and leaves all else to `get`.

use super::request::Purpose;
use crate::codec::{Erased, Typed};
use crate::context::{Context, Target};
use crate::inner::{Cache, Inner};
use crate::instance::Instance;
use crate::key::Key;
use crate::metrics::{Count, Site};
use crate::policy::{Policy, Standing};
use crate::table::{Bucket, CompactKey, EntryType, Offer, ReadTime, TypeStamp};
use crate::trace;

/// A function, and the type of its value.
pub(crate) struct Reader<'a, T: 'static> {
    pub site: &'static Site,
    pub policy: &'a Policy,
    pub typed: &'static Typed<T>,
}

impl<T> Clone for Reader<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Reader<'_, T> {}

/// One argument in place of five, so that all travel in registers.
#[derive(Clone, Copy)]
struct Query<'a> {
    site: &'static Site,
    policy: &'a Policy,
    key: &'a Key,
    tags: &'a [Key],
    entry_type: EntryType,
}

/// Gives the output that `to_output` makes of a fresh value. Otherwise it says what the read that follows is for.
#[inline(always)]
pub(crate) fn get<T: Clone, Output>(
    target: Target<'_>,
    Reader { site, policy, typed }: Reader<'_, T>,
    key: &Key,
    tags: &[Key],
    to_output: impl Fn(Option<T>) -> Option<Output>,
) -> Result<Output, Purpose> {
    if matches!(policy.standing, Standing::Lapsed | Standing::Unfollowed) {
        return Err(Purpose::Call);
    }
    let entry_type = EntryType::new(typed.erased.id, policy.version, tags).with_result_tags(policy.result_tags);
    let query = Query { site, policy, key, tags, entry_type };
    let mut output = None;
    let purpose = offer(target, &query, &mut |offer| {
        output = match offer {
            Offer::Shortcut(value) => typed.from_shortcut.and_then(|restore| to_output(Some(restore(value.clone())?))),
            Offer::Value(value) => value.downcast_ref().cloned().and_then(|value| to_output(Some(value))),
            Offer::Absent => to_output(None),
        };
        output.is_some()
    });
    output.ok_or(purpose)
}

/// Offers a fresh value to `take`. It is not generic, so that it is compiled once, in one piece.
#[inline(never)]
fn offer(target: Target<'_>, query: &Query<'_>, take: &mut dyn FnMut(Offer<'_>) -> bool) -> Purpose {
    if Context::is_set() {
        return offer_in_context(target, query, take);
    }
    target.resolve(None).map_or(Purpose::Call, |cache| query.offer(cache, None, take))
}

/// Apart, so that other calls do not pay for setting up its closure.
#[inline(never)]
fn offer_in_context(target: Target<'_>, query: &Query<'_>, take: &mut dyn FnMut(Offer<'_>) -> bool) -> Purpose {
    target.with(|cache, context| Some(query.offer(cache, context, take))).unwrap_or(Purpose::Call)
}

impl Query<'_> {
    #[inline(always)]
    fn offer(&self, cache: &Cache, context: Option<&Context>, take: &mut dyn FnMut(Offer<'_>) -> bool) -> Purpose {
        if !is_plain(cache) {
            return self.offer_with_care(cache, context, take);
        }
        self.try_hit(cache, context, take);
        Purpose::Call
    }

    /// The same with a namespace, a mode, an audit or a trace.
    #[inline(never)]
    fn offer_with_care(
        &self,
        cache: &Cache,
        context: Option<&Context>,
        take: &mut dyn FnMut(Offer<'_>) -> bool,
    ) -> Purpose {
        let function = cache.inner.functions.of(self.site);
        if cache.inner.tuning.audit > 0.0 && fastrand::f64() < cache.inner.tuning.audit {
            return Purpose::Audit;
        }
        if !cache.inner.caches(function) || !self.may_be_local(&cache.inner) {
            return Purpose::Call;
        }
        let key = cache.qualify(self.key.clone());
        let entry_type = if cache.namespace.is_some() { self.entry_type.in_namespace() } else { self.entry_type };
        if (Query { key: &key, entry_type, ..*self }).try_hit(cache, context, take) {
            trace::local_hit(function.name, function.shown(&key));
        }
        Purpose::Call
    }

    #[inline(always)]
    fn may_be_local(&self, inner: &Inner) -> bool {
        !inner.store.is_shared() || !self.policy.local.is_zero()
    }

    #[inline(always)]
    fn try_hit(&self, cache: &Cache, context: Option<&Context>, take: &mut dyn FnMut(Offer<'_>) -> bool) -> bool {
        let (Self { site, policy, key, .. }, inner) = (*self, &*cache.inner);
        let rules_out = |context: &Context| {
            context.loader_call.is_some()
                || context.is_refreshing
                || (policy.has_reads() && context.deferred.is_some())
                || ((inner.store.is_shared() || !inner.tuning.replica_lag.is_zero()) && context.is_inside_load())
                || context.skips_cache(cache, key, self.tags)
        };
        if !self.may_be_local(inner) || key.is_broken() || context.is_some_and(rules_out) {
            return false;
        }
        let may_use = |writer: Instance| writer.serves(|| inner.functions.of(site).name, policy.instance);
        let probe = inner.local.probe(key);
        let is_hit =
            probe.read(|bucket, at| bucket.offer(at, &self.entry_type, may_use, &mut *take).then_some(())).is_some()
                || self.try_copy_in_outage(inner, &may_use, take);
        if is_hit {
            inner.functions.of(site).count(Count::InstantHits);
            inner.sampler.saw_hit(|| key);
            inner.hot_keys.saw_hit(key, policy.hot_ttl);
        }
        is_hit
    }

    /// For `outage_ttl`: while the key's server is down, a copy needs no heartbeat.
    #[inline(never)]
    fn try_copy_in_outage(
        &self,
        inner: &Inner,
        may_use: &dyn Fn(Instance) -> bool,
        take: &mut dyn FnMut(Offer<'_>) -> bool,
    ) -> bool {
        let offer = |bucket: &Bucket, at: ReadTime| {
            bucket.offer(ReadTime { are_copies_coherent: true, ..at }, &self.entry_type, may_use, take).then_some(())
        };
        !inner.near.is_coherent()
            && inner.near.has_heard_within(self.policy.outage_ttl.unwrap_or(inner.tuning.outage_ttl))
            && inner.store.is_down(self.key)
            && inner.local.probe(self.key).read(offer).is_some()
    }
}

#[inline(always)]
fn is_plain(cache: &Cache) -> bool {
    cache.namespace.is_none() && cache.inner.switch.is_plain() && !trace::may_want_local_hits()
}

/// A local copy of an `Arc`, under a short key, with no tags and no context.
#[inline(always)]
pub(crate) fn get_arc<T>(
    target: Target<'_>,
    Reader { site, policy, typed }: Reader<'_, T>,
    key: impl FnOnce() -> Option<CompactKey>,
) -> Option<T> {
    let is_simple = policy.hot_ttl.is_zero() && policy.result_tags == 0 && !policy.has_reads();
    let restore = typed.from_shortcut.filter(|_| !policy.local.is_zero() && is_simple)?;
    let CompactKey([first, second, third]) = key()?;
    let stamp = TypeStamp::new(typed.erased.id, policy.version);
    restore(clone_shortcut(target.resolve(None)?, site, stamp, first, second, third)?)
}

/// The key comes word by word, so that it travels in registers.
#[inline(never)]
fn clone_shortcut(
    cache: &Cache,
    site: &'static Site,
    stamp: TypeStamp,
    first: u64,
    second: u64,
    third: u64,
) -> Option<Erased> {
    let inner = &*cache.inner;
    let probe = inner.local.probe_compact(CompactKey([first, second, third]));
    // An in-memory cache has no copies.
    if !inner.store.is_shared() || !is_plain(cache) || Context::is_set() {
        return None;
    }
    let count_hit = inner.functions.of(site).counter(Count::InstantHits);
    let shortcut = probe.read(
        #[inline(always)]
        |bucket, at| {
            let shortcut = bucket.shortcut(at, stamp)?;
            count_hit();
            Some(Erased::clone(shortcut))
        },
    )?;
    inner.sampler.saw_hit(move || CompactKey([first, second, third]).key());
    Some(shortcut)
}
