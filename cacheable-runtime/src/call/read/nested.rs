//! What a call inside another body does before it reads: it makes that body depend on its key and tags.

use std::sync::Arc;

use super::request::Request;
use crate::function::{Coverage, Reason};
use crate::inputs::{Dependencies, Gap, Inputs};
use crate::invalidation::Invalidation;
use crate::key::HiddenTag;
use crate::state::Purpose;
use crate::store::{Removal, StoreResult, TTL_UNDER_HOLD, TagState};

/// It does so even if the call skips the cache, since the writer of its rows names only its key. An error is the store's.
pub(super) async fn depend_on_entry(request: &mut Request) -> StoreResult<()> {
    if let Some(gap) = gap_in(request) {
        request.report(&Inputs::of_gap(gap));
        return Ok(());
    }
    let (inner, spec) = (request.inner(), &request.spec);
    if request.plan.purpose == Purpose::Force {
        // Replacing the entry later would void the body around this call, along with the others that used the old one.
        let expiry = Invalidation::Remove(Removal::Expire, spec.key.clone());
        let _ = inner.invalidator.deliver(vec![expiry]).await;
    }
    let names: Vec<_> = spec.tags.iter().cloned().chain([HiddenTag::Used.of(&spec.key)]).collect();
    let cells = inner.local.tags.capture(&names);
    let (state, result) = match inner.store.take_tokens(&names).await {
        Ok(state) => (state, Ok(())),
        Err(error) => (TagState { tokens: names.iter().map(|_| 0).collect(), is_on_hold: false }, Err(error)),
    };
    let mut inputs = Inputs {
        dependencies: Some(Arc::new(Dependencies {
            tags: names.into_iter().zip(state.tokens).collect(),
            followed: request.followed.to_vec(),
            cells,
        })),
        short_ttl: state.is_on_hold.then_some(TTL_UNDER_HOLD),
        gap: result.is_err().then_some(Gap::NoTokens),
    };
    if result.is_ok() {
        inputs.shorten(inner.lag_left(&inner.store, spec).await);
    }
    request.report(&inputs);
    // The call may take only answers that were current after the tokens were taken.
    request.began = inner.near.sequence().current();
    result
}

/// What no token could make up for.
fn gap_in(Request { plan, spec, context, .. }: &Request) -> Option<Gap> {
    if context.deferred.is_some() {
        return Some(Gap::Transaction);
    }
    match plan.bypass? {
        Reason::BrokenKey => Some(Gap::BrokenKey),
        Reason::Transaction | Reason::AssumedTransaction => Some(Gap::Transaction),
        _ if spec.policy.coverage == Coverage::Unfollowed => Some(Gap::Unfollowed),
        // Only a load that holds the lock learns the tokens of its result's tags.
        _ if spec.policy.has_result_tags() => Some(Gap::Overtaken),
        _ => None,
    }
}
