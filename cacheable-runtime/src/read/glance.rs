//! Asking the local tier, before anything is allocated or awaited.

use std::sync::Arc;

use crate::codec::Typed;
use crate::context::Target;
use crate::key::Key;
use crate::local::{Entry, Kind};
use crate::observe::{Count, Site};
use crate::policy::Policy;
use crate::state::State;

/// What the local tier says.
pub(super) enum Glance<T> {
    Hit(T),
    Miss { is_audited: bool },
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
    let (kind, mut output) = (Kind::new(typed.erased.id, policy.version, tags), None);
    let is_audited = offer_local(target, site, policy, key, &kind, &mut |entry| {
        output = match &entry.value {
            Some(value) => {
                let value =
                    entry.shortcut.as_ref().and_then(typed.take_shortcut).or_else(|| value.downcast_ref().cloned());
                value.and_then(|value| join(Some(value)))
            }
            None => join(None),
        };
        output.is_some()
    });
    output.map_or(Glance::Miss { is_audited }, Glance::Hit)
}

/// Offers a fresh local entry to `take`, or returns true if the call is to be audited. It is not generic, so
/// that it is compiled once, in one piece.
#[inline(never)]
fn offer_local(
    target: Target<'_>,
    site: &'static Site,
    policy: &Policy,
    key: &Key,
    kind: &Kind,
    take: &mut dyn FnMut(&Entry) -> bool,
) -> bool {
    let audit = target.with(
        #[inline(always)]
        |cache, context| {
            let state: &Arc<State> = &cache.state;
            if state.tuning.audit > 0.0 && fastrand::f64() < state.tuning.audit {
                return Some(());
            }
            let skips_local = (policy.local.is_zero() && state.redis.is_some())
                || key.is_broken()
                || context.is_some_and(|context| context.errand.is_some() || context.bypasses(state, key));
            if !skips_local && state.local.hit(key, kind, &mut *take) {
                state.functions.of(site).count(Count::InstantHits);
                state.saw_hit(key, policy);
            }
            None
        },
    );
    audit.is_some()
}
