//! Removing several keys or tags as one.
//!
//! One entry may be loaded from another. If the outer one went first, a reader could refill it from the old inner one.
//! Nobody knows which is which, so it takes two passes. The first removes each and raises a fence that keeps it empty.
//! The second lowers the fences, and voids the loads that began in between.

use std::time::Duration;

use futures_util::future::join_all;

use crate::key::Key;
use crate::store::{Fence, Removal, Store, StoreError, StoreResult, pipelined};

/// Requests that are sent together.
pub(super) const CHUNK: usize = 1000;
/// If the writer dies, a fence lapses after this time, plus a share for each key.
const FENCE_TTL: Duration = Duration::from_secs(1);
const FENCE_TTL_PER_KEY: Duration = Duration::from_millis(1);
const MAX_ATTEMPTS: u32 = 3;

/// Gives a result for each removal.
pub(super) async fn remove_together(store: &Store, removals: &[(Removal, &Key)]) -> Vec<StoreResult<()>> {
    if let [(removal, key)] = removals {
        return vec![store.remove(key, *removal).await];
    }
    let mut ttl = FENCE_TTL + FENCE_TTL_PER_KEY.saturating_mul(u32::try_from(removals.len()).unwrap_or(u32::MAX));
    for _ in 0..MAX_ATTEMPTS {
        let results = remove_behind_fences(store, removals, &Fence::new(ttl)).await;
        // After an error, the retry queue takes over the whole group.
        if !results.contains(&Ok(false)) || results.iter().any(Result::is_err) {
            return results.into_iter().map(|result| result.map(drop)).collect();
        }
        ttl = ttl.saturating_mul(4);
    }
    tracing::warn!("the fences of an eviction kept lapsing, so an entry that was built from another may be stale");
    vec![Ok(()); removals.len()]
}

/// Says for each removal whether its fence stood to the end.
async fn remove_behind_fences(store: &Store, removals: &[(Removal, &Key)], fence: &Fence) -> Vec<StoreResult<bool>> {
    let raised = in_chunks(removals, |&(removal, key)| store.raise_fence(fence, key, removal)).await;
    let fenced: Vec<_> =
        removals.iter().zip(&raised).filter(|(_, raised)| raised.is_ok()).map(|(one, _)| *one).collect();
    let mut lowered = in_chunks(&fenced, |&(removal, key)| store.lower_fence(fence, key, removal)).await.into_iter();
    raised.into_iter().map(|raised| raised.and_then(|()| lowered.next().unwrap_or(Ok(true)))).collect()
}

/// Sends a request for each item. After a time-out the rest fail unsent, so that the caller does not wait again.
pub(super) async fn in_chunks<'a, Item, T: Clone, Request: Future<Output = StoreResult<T>>>(
    items: &'a [Item],
    send: impl Fn(&'a Item) -> Request,
) -> Vec<StoreResult<T>> {
    let mut results = Vec::with_capacity(items.len());
    for chunk in items.chunks(CHUNK) {
        let answers = pipelined(async { join_all(chunk.iter().map(&send).collect::<Vec<_>>()).await }).await;
        let has_timed_out = answers.iter().any(|answer| matches!(answer, Err(StoreError::TimedOut)));
        results.extend(answers);
        if has_timed_out {
            break;
        }
    }
    results.resize(items.len(), Err(StoreError::TimedOut));
    results
}
