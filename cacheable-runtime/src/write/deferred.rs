//! Holding changes back until a transaction has ended.

use std::sync::Arc;

use futures_util::future::join_all;

use crate::backlog::Change;
use crate::context::{Context, Postponed};
use crate::state::Cache;

/// If the future is dropped or panics, its commit may be on the way.
struct Pending(Postponed);

impl Pending {
    fn take_by_cache(&self) -> Vec<(Cache, Vec<Change>)> {
        let mut groups: Vec<(Cache, Vec<Change>)> = Vec::new();
        for (cache, change) in self.0.lock().drain(..) {
            match groups.iter_mut().find(|(known, _)| Arc::ptr_eq(&known.state, &cache.state)) {
                Some((_, changes)) => changes.push(change),
                None => groups.push((cache, vec![change])),
            }
        }
        groups
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        for (cache, changes) in self.take_by_cache() {
            cache.state.deliver_in_doubt(changes);
        }
    }
}

pub(crate) async fn deferred<F: Future>(future: F) -> F::Output {
    let context = Context::current();
    if context.deferred.is_some() {
        return future.await;
    }
    let pending = Pending(Arc::default());
    let output = Context { deferred: Some(Arc::clone(&pending.0)), ..context }.around(future).await;
    // A failure is queued, counted and given to the hook. The transaction's own outcome stands.
    join_all(
        pending.take_by_cache().into_iter().map(|(cache, changes)| async move { cache.state.deliver(changes).await }),
    )
    .await;
    output
}
