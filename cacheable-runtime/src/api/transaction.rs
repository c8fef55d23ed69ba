//! Transactions.

use crate::call::write::deferred::{self as path, ReadsInTransaction};

/// Runs a transaction. Inside it reads bypass the cache, puts become evictions, and evictions and admits
/// wait for its end, however it ends. Commit inside the future.
///
/// It nests, it holds for every cache that the future uses, and it does not reach spawned tasks.
///
/// ```
/// # async fn rename(id: u64) {}
/// # async fn commit() {}
/// # async fn run() {
/// let transaction = async {
///     rename(1).await; // has `#[cache_evict]`
///     commit().await;
/// };
/// cacheable_runtime::deferred(transaction).await; // evicts now
/// # }
/// ```
pub fn deferred<F: Future>(future: F) -> impl Future<Output = F::Output> + use<F> {
    path::deferred(ReadsInTransaction::RunBodies, Box::pin(future))
}

/// As [`deferred`], but a read takes a hit if the transaction has not evicted the entry's key or one of its tags. Any other
/// read runs its body at once, and nothing is stored.
///
/// A hit is no part of the transaction's snapshot, and locks no row. Inside [`deferred`], no read takes a hit.
pub fn deferred_with_hits<F: Future>(future: F) -> impl Future<Output = F::Output> + use<F> {
    path::deferred(ReadsInTransaction::TakeHits, Box::pin(future))
}
