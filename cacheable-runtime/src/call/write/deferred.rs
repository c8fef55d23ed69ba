//! Holding invalidations back until a transaction has ended.

use futures_util::future::join_all;

use crate::base::Error;
use crate::invalidation::Invalidation;
use crate::state::{Cache, Context, InvalidationsByCache, OpenTransaction, Postponed};

/// If the future is dropped or panics, its commit may be on the way.
struct Transaction(Postponed);

impl Drop for Transaction {
    fn drop(&mut self) {
        for (cache, list) in self.0.close() {
            cache.inner.invalidator.deliver_in_doubt(list);
        }
    }
}

/// What the reads in a transaction do.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ReadsInTransaction {
    RunBodies,
    /// Of entries that the transaction has not evicted.
    TakeHits,
}

pub(crate) async fn deferred<F: Future>(reads: ReadsInTransaction, future: F) -> F::Output {
    let context = Context::current();
    let (serves_hits, is_in_outer_transaction) = (reads == ReadsInTransaction::TakeHits, context.is_in_transaction);
    if context.deferred.as_ref().is_some_and(Postponed::is_open) {
        return Context { serves_hits: serves_hits && context.serves_hits, ..context }.around(future).await;
    }
    let transaction = Transaction(if serves_hits { Postponed::indexed() } else { Postponed::new() });
    let output = Context { deferred: Some(transaction.0.clone()), serves_hits, ..context }.around(future).await;
    deliver_all(transaction.0.close(), is_in_outer_transaction).await;
    output
}

/// Delivers the invalidations, or inside `deferred` leaves them for its end.
pub(crate) async fn deliver_or_defer(cache: &Cache, mut list: Vec<Invalidation>) -> Result<(), Error> {
    let context = Context::current();
    if let Some(deferred) = &context.deferred {
        deferred.take_over(cache, &mut list);
    }
    deliver(cache, list, context.is_in_transaction).await
}

/// A failure is retried, counted and given to the hook. It is no error of the caller's.
pub(super) async fn deliver_all(groups: InvalidationsByCache, is_in_transaction: bool) {
    join_all(groups.into_iter().map(|(cache, list)| async move { deliver(&cache, list, is_in_transaction).await }))
        .await;
}

async fn deliver(cache: &Cache, list: Vec<Invalidation>, is_in_transaction: bool) -> Result<(), Error> {
    let invalidator = &cache.inner.invalidator;
    // The write may be no part of the transaction, so it evicts now too.
    OpenTransaction::repeat_after_commit(cache, &list);
    if is_in_transaction { invalidator.deliver_uncommitted(list).await } else { invalidator.deliver(list).await }
}
