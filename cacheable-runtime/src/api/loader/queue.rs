//! The worker's side of `queue = "name"`.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use serde::de::DeserializeOwned;

use super::{IfFresh, Loader, Runner};
use crate::base::trace;
use crate::config::Mode;
use crate::state::{Cache, Components};
use crate::store::reload_message;

/// A blocking read would need a connection of its own, so workers poll.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

impl<A: DeserializeOwned + Send + 'static> Loader<A> {
    /// Makes this process a worker for the functions whose `queue` has this loader's name.
    ///
    /// Each posted reload goes to one worker. If that one has not finished it after a lease, another
    /// takes it over. One worker serves all namespaces: each reload runs in the one that posted it.
    ///
    /// A loader that was made in a namespace would get other tenants' reloads, so it logs an error and serves none.
    pub fn serve_queue(&self) {
        if self.cache.namespace.is_some() {
            return tracing::error!(loader = &*self.runner.name, "a queue's loader must be made outside any namespace");
        }
        let runner = self.runner.clone();
        self.cache.inner.tasks.repeat_at_home(&self.cache.inner, move |inner| {
            let runner = runner.clone();
            async move {
                if runner.handle_round(&inner).await == 0 {
                    let _ =
                        tokio::time::timeout(POLL_INTERVAL, inner.store.queue_signal(&runner.name).notified()).await;
                }
                Some(Duration::ZERO)
            }
        });
    }
}

impl<A: DeserializeOwned> Runner<A> {
    /// Handles one round of messages, and says how many there were.
    async fn handle_round(&self, inner: &Arc<Components>) -> usize {
        // The reloads are left to processes that can store them.
        if inner.switch.mode() == Mode::EvictOnly {
            return 0;
        }
        let taken =
            inner.store.take_reloads(&self.name, self.concurrency, inner.config.queue_visibility_timeout()).await;
        let handle = taken.unwrap_or_default().into_iter().map(|reload| async move {
            self.reload(inner, &reload.argument).await;
            // Even after a failure: the key cools down, and then the next caller posts it again.
            let _ = inner.store.finish_reload(&self.name, &reload.id).await;
        });
        join_all(handle).await.len()
    }

    async fn reload(&self, inner: &Arc<Components>, argument: &[u8]) {
        match reload_message::decode(argument) {
            Ok((namespace, argument)) => {
                self.call_and_log(&Cache::within(inner, namespace), argument, IfFresh::Skip).await
            }
            Err(error) => {
                let error = trace::shown(inner.config.logs_keys, &error).to_string();
                tracing::warn!(loader = &*self.name, ?error, "a queued argument is not of the loader's type")
            }
        }
    }
}
