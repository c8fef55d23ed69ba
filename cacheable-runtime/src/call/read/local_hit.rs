//! A hit in this process's memory. It allocates nothing, awaits nothing, and writes to no memory that all keys share.
//!
//! [`get`] is the whole of it. [`get_arc`] is a fast path for the commonest case, and leaves all else to `get`.

use std::sync::atomic::Ordering;

use super::request::describe;
use crate::base::{CoarseInstant, trace};
use crate::function::{Count, Coverage, Policy, Site};
use crate::inputs::Dependencies;
use crate::key::{Key, TagSet};
use crate::state::{Cache, Components, Context, Plan, Purpose, Surroundings, Target};
use crate::table::{Bucket, CompactKey, Entry, EntryType, Offer, ReadTime, TypeStamp};
use crate::value::{Erased, Typed};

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
    reader: Reader<'_, T>,
    key: &Key,
    tags: &[Key],
    to_output: impl Fn(Option<T>) -> Option<Output>,
) -> Result<Output, Purpose> {
    if matches!(reader.policy.coverage, Coverage::Lapsed | Coverage::Unfollowed) {
        return Err(Purpose::Call);
    }
    get_of_type(target, reader, (key, tags), EntryType::new(reader.typed.erased.id, reader.policy, tags), to_output)
}

/// The same for a function with `reads` whose key decides its rows. `tokens` comes from [`last_tokens`].
#[inline(always)]
pub(crate) fn get_without_rows<T: Clone, Output>(
    target: Target<'_>,
    reader: Reader<'_, T>,
    (key, declared_tags): (&Key, &[Key]),
    tokens: u64,
    to_output: impl Fn(Option<T>) -> Option<Output>,
) -> Option<Output> {
    let policy = &Policy { coverage: Coverage::Current { connections: 0 }, ..*reader.policy };
    let entry_type = EntryType::without_rows(reader.typed.erased.id, policy.version, declared_tags, tokens);
    get_of_type(target, Reader { policy, ..reader }, (key, declared_tags), entry_type, to_output).ok()
}

/// The digest of the function's tokens as its last call found them. If they have changed since, it fits no entry.
#[inline(never)]
pub(crate) fn last_tokens(target: Target<'_>, site: &'static Site, has_copies: bool) -> Option<u64> {
    target.with(|cache, context| {
        let inner = &*cache.inner;
        let is_checked = context.is_some_and(|context| context.reads_check.is_some());
        // A call that is drawn for an audit would be drawn again.
        if (inner.store.is_shared() && !has_copies) || is_checked || inner.config.audit > 0.0 {
            return None;
        }
        let last = &inner.functions.of(site).last_tokens[usize::from(cache.own_namespace().is_some())];
        Some(inner.following.current_generation(inner.config.clock.now())? ^ last.load(Ordering::Relaxed))
    })
}

#[inline(always)]
fn get_of_type<T: Clone, Output>(
    target: Target<'_>,
    Reader { site, policy, typed }: Reader<'_, T>,
    (key, tags): (&Key, &[Key]),
    entry_type: EntryType,
    to_output: impl Fn(Option<T>) -> Option<Output>,
) -> Result<Output, Purpose> {
    let query = Query { site, policy, key, tags, entry_type };
    let mut output = None;
    let mut take = |offer: Offer<'_>| {
        output = match offer {
            Offer::Shortcut(value) => typed.from_shortcut.and_then(|restore| to_output(Some(restore(value.clone())?))),
            Offer::Value(value) => value.downcast_ref().cloned().and_then(|value| to_output(Some(value))),
            Offer::Absent => to_output(None),
        };
        output.is_some()
    };
    // Decided here, where the compiler knows most of the target.
    let is_offered = target.plain().is_some_and(|cache| offer_if_plain(cache, &query, &mut take));
    let purpose = if is_offered { Purpose::Call } else { offer_by_plan(target, &query, &mut take) };
    output.ok_or(purpose)
}

/// Offers a fresh value to `take`, or gives false if the call needs a plan. It is not generic, so that it is compiled once, in one piece.
#[inline(never)]
fn offer_if_plain(cache: &Cache, query: &Query<'_>, take: &mut dyn FnMut(Offer<'_>) -> bool) -> bool {
    let is_plain = is_plain(cache) && !Context::is_set();
    if is_plain {
        query.try_hit(cache, None, take);
    }
    is_plain
}

/// The same for a call with a context, a namespace, a mode, an audit or a trace. It is apart, so that others do not pay for it.
#[inline(never)]
fn offer_by_plan(target: Target<'_>, query: &Query<'_>, take: &mut dyn FnMut(Offer<'_>) -> bool) -> Purpose {
    let offer = |cache: &Cache, context: Option<&Context>| {
        let audit = cache.inner.config.audit;
        if audit > 0.0 && fastrand::f64() < audit {
            return Some(Purpose::Audit);
        }
        if cache.namespace.is_none() {
            query.offer_if_planned(target, cache, context, query.key, take);
        } else if query.may_be_local(&cache.inner) {
            let (key, entry_type) = (cache.qualify(query.key.clone()), query.entry_type.in_namespace());
            Query { key: &key, entry_type, ..*query }.offer_if_planned(target, cache, context, query.key, take);
        }
        None
    };
    target.with(offer).unwrap_or(Purpose::Call)
}

impl Query<'_> {
    #[inline(always)]
    fn offer_if_planned(
        &self,
        target: Target<'_>,
        cache: &Cache,
        context: Option<&Context>,
        plain_key: &Key,
        take: &mut dyn FnMut(Offer<'_>) -> bool,
    ) {
        let function = cache.inner.functions.of(self.site);
        let tags = || TagSet::new(cache.own_namespace(), Some(plain_key), self.tags).unwrap_or_default();
        let around =
            context.map_or_else(Surroundings::default, |context| context.surroundings(&cache.inner, self.key, tags));
        let plan = Plan::new(describe(target, cache, function, self.policy, Purpose::Call), around);
        if plan.takes_local_hit() && self.try_hit(cache, context, take) && trace::may_want_local_hits() {
            trace::local_hit(function.name, function.shown(self.key));
        }
    }

    #[inline(always)]
    fn may_be_local(&self, inner: &Components) -> bool {
        !inner.store.is_shared() || !self.policy.local.is_zero()
    }

    #[inline(always)]
    fn try_hit(&self, cache: &Cache, context: Option<&Context>, take: &mut dyn FnMut(Offer<'_>) -> bool) -> bool {
        let (Self { site, policy, key, .. }, inner) = (*self, &*cache.inner);
        if !self.may_be_local(inner) || key.is_broken() {
            return false;
        }
        let may_use = |entry: &Entry| {
            entry.instance.is_none_or(|writer| writer.serves(|| inner.functions.of(site).name, policy.instance))
                && entry.dependencies.as_deref().is_none_or(|dependencies| may_trust(dependencies, inner, context))
        };
        let probe = inner.local.probe(key);
        let is_hit = probe
            .read(
                #[inline(always)]
                |bucket, at| bucket.offer(at, &self.entry_type, may_use, &mut *take).then_some(()),
            )
            .is_some()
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
        inner: &Components,
        may_use: &dyn Fn(&Entry) -> bool,
        take: &mut dyn FnMut(Offer<'_>) -> bool,
    ) -> bool {
        let offer = |bucket: &Bucket, at: ReadTime| {
            bucket.offer(ReadTime { are_copies_coherent: true, ..at }, &self.entry_type, may_use, take).then_some(())
        };
        !inner.near.is_coherent()
            && inner.near.has_heard_within(self.policy.outage_ttl.unwrap_or(inner.config.outage_ttl))
            && inner.store.is_down(self.key)
            && inner.local.probe(self.key).read(offer).is_some()
    }
}

#[inline(never)]
fn may_trust(dependencies: &Dependencies, inner: &Components, context: Option<&Context>) -> bool {
    inner.following.vouches_for(&dependencies.followed, CoarseInstant::NEVER)
        && context.is_none_or(|context| !context.will_remove(inner, dependencies.names()))
}

#[inline(always)]
fn is_plain(cache: &Cache) -> bool {
    cache.namespace.is_none() && cache.inner.switch.is_plain() && !trace::may_want_local_hits()
}

/// A local copy of an `Arc`, under a short key, with no tags and no context. With `HAS_READS`, it has the tags of rows that its key
/// decides.
#[inline(always)]
pub(crate) fn get_arc<T, const HAS_READS: bool>(
    target: Target<'_>,
    Reader { site, policy, typed }: Reader<'_, T>,
    key: impl FnOnce() -> Option<CompactKey>,
) -> Option<T> {
    let is_simple = policy.hot_ttl.is_zero() && !policy.has_result_tags() && !policy.has_reads();
    let restore = typed.from_shortcut.filter(|_| !policy.local.is_zero() && is_simple)?;
    let CompactKey([first, second, third]) = key()?;
    let stamp = TypeStamp::new(typed.erased.id, policy.version);
    restore(clone_shortcut::<HAS_READS>(target.plain()?, site, stamp, first, second, third)?)
}

/// The key comes word by word, so that it travels in registers.
#[inline(never)]
fn clone_shortcut<const HAS_READS: bool>(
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
    let function = inner.functions.of(site);
    let count_hit = function.counter(Count::InstantHits);
    let shortcut = probe.read(
        #[inline(always)]
        |bucket, at| {
            let shortcut = if HAS_READS {
                let generation = inner.following.current_generation(at.now)?;
                bucket.followed_shortcut(at, stamp, generation ^ function.last_tokens[0].load(Ordering::Relaxed))?
            } else {
                bucket.shortcut(at, stamp)?
            };
            count_hit();
            Some(Erased::clone(shortcut))
        },
    )?;
    inner.sampler.saw_hit(move || CompactKey([first, second, third]).key());
    Some(shortcut)
}
