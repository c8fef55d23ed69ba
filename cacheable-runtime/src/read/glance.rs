//! Asking the local tier, before anything is allocated or awaited.

use std::sync::Arc;

use crate::codec::{Erased, Typed};
use crate::context::{Context, Target};
use crate::instance::Instance;
use crate::key::Key;
use crate::local::{Kind, Label, Offer, Stamp};
use crate::observe::{Count, Site};
use crate::policy::Policy;
use crate::state::State;

/// What the local tier says.
pub(super) enum Glance<T> {
    Hit(T),
    Miss { is_audited: bool },
}

/// One argument in place of five, so that all travel in registers.
struct Question<'a> {
    site: &'static Site,
    policy: &'a Policy,
    key: &'a Key,
    tags: &'a [Key],
    kind: Kind,
}

/// The whole of a local hit: no allocation, no await, and no write to memory that all keys share.
#[inline(always)]
pub(super) fn glance<T: Clone + 'static, Output>(
    target: Target<'_>,
    (site, policy, typed): (&'static Site, &Policy, &Typed<T>),
    key: &Key,
    tags: &[Key],
    join: impl Fn(Option<T>) -> Option<Output>,
) -> Glance<Output> {
    let question = Question { site, policy, key, tags, kind: Kind::new(typed.erased.id, policy.version, tags) };
    let mut output = None;
    let is_audited = offer_local(target, &question, &mut |offer| {
        output = match offer {
            Offer::Shortcut(value) => typed.from_shortcut.and_then(|restore| join(Some(restore(value.clone())?))),
            Offer::Value(value) => value.downcast_ref().cloned().and_then(|value| join(Some(value))),
            Offer::Absent => join(None),
        };
        output.is_some()
    });
    output.map_or(Glance::Miss { is_audited }, Glance::Hit)
}

/// The commonest hit, a plain copy of an `Arc`, in as few instructions as possible. All else, and a miss, is left to
/// [`glance`].
#[inline(always)]
pub(super) fn glimpse<T>(
    target: Target<'_>,
    (site, policy, typed): (&'static Site, &Policy, &Typed<T>),
    label: impl FnOnce() -> Option<Label>,
) -> Option<T> {
    let restore = typed.from_shortcut.filter(|_| !policy.local.is_zero() && policy.hot_ttl.is_zero())?;
    let (Label([first, second, third]), stamp) = (label()?, Stamp::new(typed.erased.id, policy.version));
    restore(take_shortcut(&target.resolve(None)?.state, site, stamp, first, second, third)?)
}

/// The label comes word by word, so that it travels in registers.
#[inline(never)]
fn take_shortcut(
    state: &State,
    site: &'static Site,
    stamp: Stamp,
    first: u64,
    second: u64,
    third: u64,
) -> Option<Erased> {
    let sought = state.local.seek_whole(Label([first, second, third]));
    // An in-memory cache has no plain copy.
    if state.redis.is_none() || state.tuning.audit > 0.0 || Context::is_set() {
        return None;
    }
    let count_hit = state.functions.of(site).counter(Count::InstantHits);
    let shortcut = sought.look(
        #[inline(always)]
        |slot, at| {
            let shortcut = slot.shortcut(at, stamp)?;
            count_hit();
            Some(Erased::clone(shortcut))
        },
    )?;
    state.watch.saw_hit(move || Label([first, second, third]).key());
    Some(shortcut)
}

/// Offers a fresh local value to `take`, or returns true if the call is to be audited. It is not generic, so
/// that it is compiled once, in one piece.
#[inline(never)]
fn offer_local(target: Target<'_>, question: &Question<'_>, take: &mut dyn FnMut(Offer<'_>) -> bool) -> bool {
    if Context::is_set() {
        return offer_in_context(target, question, take);
    }
    target.resolve(None).is_some_and(|cache| question.ask(&cache.state, None, take))
}

/// Apart, so that other calls do not pay for setting up its closure.
#[inline(never)]
fn offer_in_context(target: Target<'_>, question: &Question<'_>, take: &mut dyn FnMut(Offer<'_>) -> bool) -> bool {
    target.with(|cache, context| Some(question.ask(&cache.state, context, take))) == Some(true)
}

impl Question<'_> {
    #[inline(always)]
    fn ask(&self, state: &Arc<State>, context: Option<&Context>, take: &mut dyn FnMut(Offer<'_>) -> bool) -> bool {
        let Self { site, policy, key, tags, ref kind } = *self;
        if state.tuning.audit > 0.0 && fastrand::f64() < state.tuning.audit {
            return true;
        }
        let rules_out = |context: &Context| {
            context.errand.is_some() || context.needs_current(state) || context.bypasses(state, key, tags)
        };
        let is_skipped = skips_local(state, policy, key) || context.is_some_and(rules_out);
        let may_use = |writer: Instance| writer.serves(|| state.functions.of(site).name, policy.instance);
        if !is_skipped
            && state.local.seek(key).look(|slot, at| slot.offer(at, kind, may_use, take).then_some(())).is_some()
        {
            state.functions.of(site).count(Count::InstantHits);
            state.saw_hit(key, policy);
        }
        false
    }
}

#[inline(always)]
fn skips_local(state: &State, policy: &Policy, key: &Key) -> bool {
    (policy.local.is_zero() && state.redis.is_some()) || key.is_broken()
}
