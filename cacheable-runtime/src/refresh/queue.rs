//! The worker's side of `queue = "name"`.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use serde::de::DeserializeOwned;

use super::{Loader, Runner};
use crate::state::State;

/// A blocking read would need a connection of its own, so workers poll.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

impl<A: DeserializeOwned + Send + 'static> Loader<A> {
    /// Makes this process a worker for the functions whose `queue` has this loader's name.
    ///
    /// Each posted reload goes to one worker. If that one has not finished it after a lease, another
    /// takes it over.
    pub fn serve_queue(&self) {
        let runner = self.runner.clone();
        self.cache.state.tasks.repeat(&self.cache.state, move |state| {
            let runner = runner.clone();
            async move {
                if runner.work_off(&state).await == 0 {
                    let _ =
                        tokio::time::timeout(POLL_INTERVAL, state.queues.named(&runner.name).posted.notified()).await;
                }
                Some(Duration::ZERO)
            }
        });
    }
}

impl<A: DeserializeOwned> Runner<A> {
    /// Handles one round of messages, and says how many there were.
    async fn work_off(&self, state: &Arc<State>) -> usize {
        let Some(redis) = &state.redis else {
            let arguments = state.queues.named(&self.name).take(self.concurrency);
            return join_all(arguments.iter().map(|argument| self.reload(state, argument))).await.len();
        };
        let messages = redis.take(&self.name, self.concurrency, state.tuning.lease).await.unwrap_or_default();
        let handle = messages.into_iter().map(|message| async move {
            self.reload(state, &message.argument).await;
            // Even after a failure: the key rests, and then the next caller posts it again.
            let _ = redis.acknowledge(&self.name, &message.id).await;
        });
        join_all(handle).await.len()
    }

    async fn reload(&self, state: &Arc<State>, argument: &[u8]) {
        match serde_json::from_slice(argument) {
            Ok(argument) => self.call_and_log(state, argument, false).await,
            Err(error) => {
                tracing::warn!(loader = &*self.name, error = ?error.to_string(), "a queued argument is not of the loader's type")
            }
        }
    }
}
