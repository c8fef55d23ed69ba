//! Holding changes back until a transaction has ended.

use futures_util::future::join_all;

use crate::context::{Context, Postponed};

/// If the future is dropped or panics, its commit may be on the way.
struct Pending(Postponed);

impl Drop for Pending {
    fn drop(&mut self) {
        for (cache, changes) in self.0.close() {
            cache.state.deliver_in_doubt(changes);
        }
    }
}

pub(crate) async fn deferred<F: Future>(future: F) -> F::Output {
    let context = Context::current();
    if context.deferred.as_ref().is_some_and(Postponed::is_open) {
        return future.await;
    }
    let pending = Pending(Postponed::new());
    let output = Context { deferred: Some(pending.0.clone()), ..context }.around(future).await;
    // A failure is queued, counted and given to the hook. The transaction's own outcome stands.
    join_all(pending.0.close().into_iter().map(|(cache, changes)| async move { cache.state.deliver(changes).await }))
        .await;
    output
}
