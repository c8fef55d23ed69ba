//! Removing several keys or tags as one.
//!
//! One entry may be loaded from another. If the outer one went first, a reader could refill it from the old inner one.
//! Nobody knows which is which, so it takes two passes. The first removes each and raises a fence that keeps it empty.
//! The second lowers the fences, and voids the loads that began in between.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use crate::key::Key;
use crate::redis::{Failure, Fence, Outcome, Redis, Removal, together};

/// Requests that go to Redis together.
pub(super) const CHUNK: usize = 1000;
/// A fence outlasts a writer that dies by this long, plus a share for each key of a large group.
const FENCE_LIFE: Duration = Duration::from_secs(1);
const FENCE_LIFE_PER_KEY: Duration = Duration::from_millis(1);
const MAX_ATTEMPTS: u32 = 3;

/// Gives an outcome for each removal.
pub(super) async fn remove_together(redis: &Arc<Redis>, removals: &[(Removal, &Key)]) -> Vec<Outcome<()>> {
    if let [(removal, key)] = removals {
        return vec![redis.remove(key, *removal).await];
    }
    let mut life = FENCE_LIFE + FENCE_LIFE_PER_KEY.saturating_mul(u32::try_from(removals.len()).unwrap_or(u32::MAX));
    let mut attempts = 0;
    loop {
        let fence = Fence::new(life);
        let raised = in_chunks(removals, |&(removal, key)| redis.raise(&fence, key, removal)).await;
        let fenced: Vec<_> = removals.iter().zip(&raised).filter(|(_, raised)| raised.is_ok()).collect();
        let lowered = in_chunks(&fenced, |&(&(removal, key), _)| redis.lower(&fence, key, removal)).await;
        attempts += 1;
        if lowered.contains(&Ok(false)) && raised.iter().all(Result::is_ok) && lowered.iter().all(Result::is_ok) {
            if attempts < MAX_ATTEMPTS {
                life = life.saturating_mul(4);
                continue;
            }
            tracing::warn!(
                "the fences of an eviction kept lapsing, so an entry that was built from another may be old"
            );
        }
        let mut lowered = lowered.into_iter();
        return raised
            .into_iter()
            .map(|raised| raised.and_then(|_| lowered.next().unwrap_or(Ok(true))).map(drop))
            .collect();
    }
}

/// Sends a request for each item. After a time-out the rest fail unsent, since one is enough for a caller to lose.
pub(super) async fn in_chunks<'a, Item, T: Clone, Request: Future<Output = Outcome<T>>>(
    items: &'a [Item],
    send: impl Fn(&'a Item) -> Request,
) -> Vec<Outcome<T>> {
    let mut outcomes = Vec::with_capacity(items.len());
    for chunk in items.chunks(CHUNK) {
        let answers = together(async { join_all(chunk.iter().map(&send).collect::<Vec<_>>()).await }).await;
        let has_timed_out = answers.iter().any(|answer| matches!(answer, Err(Failure::TimedOut)));
        outcomes.extend(answers);
        if has_timed_out {
            break;
        }
    }
    outcomes.resize(items.len(), Err(Failure::TimedOut));
    outcomes
}
