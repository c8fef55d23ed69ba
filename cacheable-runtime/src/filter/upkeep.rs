//! Filters that rebuild themselves from a source, in one process at a time.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use tokio::time::timeout;

use super::LiveFilter;
use crate::error::BoxError;
use crate::state::{Job, State};

type Members = BoxStream<'static, Result<String, BoxError>>;

/// Spares the database a source that keeps failing.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(10);

impl State {
    pub(crate) fn keep_filters(self: &Arc<Self>) {
        for filter in self.filters.known.values().filter(|filter| filter.spec.source.is_some()) {
            let filter = Arc::clone(filter);
            self.tasks.repeat(self, move |state| {
                let filter = Arc::clone(&filter);
                async move { Some(filter.keep_up(&state).await) }
            });
        }
    }
}

impl LiveFilter {
    fn interval(&self) -> Duration {
        self.spec.rebuild_every.unwrap_or(self.spec.max_age / 2)
    }

    async fn needs_rebuild(&self, state: &State) -> bool {
        let status = self.status(state.redis.as_deref()).await;
        status.is_ok_and(|status| !status.is_ready || status.age >= self.interval() || status.fullness() > 1.0)
    }

    /// Rebuilds if need be, and says when to look again.
    async fn keep_up(&self, state: &State) -> Duration {
        let pause = state.tuning.lease.min(self.interval() / 4);
        if let Some(source) = &self.spec.source
            && self.needs_rebuild(state).await
            && let Job::Ours(lock) = state.bid_for(&format!("filter:{}", self.name())).await
            // Another process may have finished between the look and the lock.
            && self.needs_rebuild(state).await
        {
            let open = || unless_silent(source(), state.tuning.max_hold);
            match AssertUnwindSafe(self.rebuild(state.redis.as_deref(), open)).catch_unwind().await {
                Ok(Ok(members)) => {
                    tracing::info!(filter = self.name(), members, "the filter was rebuilt");
                    return pause;
                }
                Ok(Err(error)) => tracing::warn!(error = &error as &dyn std::error::Error, "a filter's rebuild failed"),
                Err(_) => tracing::error!(filter = self.name(), "the filter's source panicked"),
            }
            let rest = PAUSE_AFTER_FAILURE.min(self.interval());
            lock.into_iter().for_each(|lock| lock.rest(rest));
            return rest;
        }
        pause
    }
}

/// Fails a source that hangs, which would keep every other process from rebuilding.
fn unless_silent(members: Members, patience: Duration) -> Members {
    let next = move |mut members: Members| async move {
        let member = timeout(patience, members.next()).await;
        Some((member.unwrap_or_else(|_| Some(Err("it gave no member for `max_hold`".into())))?, members))
    };
    stream::unfold(members, next).boxed()
}
