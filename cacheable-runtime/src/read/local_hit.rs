//! A hit in this process's memory. It allocates nothing, awaits nothing, and writes to no memory that all keys share.
//!
//! [`get`] is the whole of it. [`get_arc`] is a fast path for the commonest case, and leaves all else to `get`.

use super::request::Purpose;
use crate::codec::{Erased, Typed};
use crate::context::{Context, Target};
use crate::inner::Inner;
use crate::instance::Instance;
use crate::key::Key;
use crate::metrics::{Count, Site};
use crate::policy::Policy;
use crate::table::{CompactKey, EntryType, Offer, TypeStamp};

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
    let query = Query { site, policy, key, tags, entry_type: EntryType::new(typed.erased.id, policy.version, tags) };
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
    target.resolve(None).map_or(Purpose::Call, |cache| query.offer(&cache.inner, None, take))
}

/// Apart, so that other calls do not pay for setting up its closure.
#[inline(never)]
fn offer_in_context(target: Target<'_>, query: &Query<'_>, take: &mut dyn FnMut(Offer<'_>) -> bool) -> Purpose {
    target.with(|cache, context| Some(query.offer(&cache.inner, context, take))).unwrap_or(Purpose::Call)
}

impl Query<'_> {
    #[inline(always)]
    fn offer(&self, inner: &Inner, context: Option<&Context>, take: &mut dyn FnMut(Offer<'_>) -> bool) -> Purpose {
        let Self { site, policy, key, .. } = *self;
        if inner.tuning.audit > 0.0 && fastrand::f64() < inner.tuning.audit {
            return Purpose::Audit;
        }
        let holds_copies = inner.store.is_shared();
        let rules_out = |context: &Context| {
            context.loader_call.is_some()
                || (holds_copies && context.is_inside_load())
                || context.skips_cache(inner, key, self.tags)
        };
        if (holds_copies && policy.local.is_zero()) || key.is_broken() || context.is_some_and(rules_out) {
            return Purpose::Call;
        }
        let may_use = |writer: Instance| writer.serves(|| inner.functions.of(site).name, policy.instance);
        if inner
            .local
            .probe(key)
            .read(|bucket, at| bucket.offer(at, &self.entry_type, may_use, take).then_some(()))
            .is_some()
        {
            inner.functions.of(site).count(Count::InstantHits);
            inner.sampler.saw_hit(|| key);
            inner.hot_keys.saw_hit(key, policy.hot_ttl);
        }
        Purpose::Call
    }
}

/// A local copy of an `Arc`, under a short key, with no tags and no context.
#[inline(always)]
pub(crate) fn get_arc<T>(
    target: Target<'_>,
    Reader { site, policy, typed }: Reader<'_, T>,
    key: impl FnOnce() -> Option<CompactKey>,
) -> Option<T> {
    let restore = typed.from_shortcut.filter(|_| !policy.local.is_zero() && policy.hot_ttl.is_zero())?;
    let CompactKey([first, second, third]) = key()?;
    let stamp = TypeStamp::new(typed.erased.id, policy.version);
    restore(clone_shortcut(&target.resolve(None)?.inner, site, stamp, first, second, third)?)
}

/// The key comes word by word, so that it travels in registers.
#[inline(never)]
fn clone_shortcut(
    inner: &Inner,
    site: &'static Site,
    stamp: TypeStamp,
    first: u64,
    second: u64,
    third: u64,
) -> Option<Erased> {
    let probe = inner.local.probe_compact(CompactKey([first, second, third]));
    // An in-memory cache has no copies.
    if !inner.store.is_shared() || inner.tuning.audit > 0.0 || Context::is_set() {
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
