//! Reloading chosen keys on a timer, in one process each time.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, stream};
use tokio::time::{Instant, timeout};

use super::{IfFresh, Loader};
use crate::config::Mode;
use crate::function::LONGEST;
use crate::state::Cache;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);

impl<A: Send + 'static> Loader<A> {
    /// Reloads the entries of these arguments now and every `interval`, whether they are fresh, or Redis has
    /// dropped them. Readers get the old value meanwhile, and also if a reload fails.
    ///
    /// Processes that register the same loader's schedules in the same order take turns: each round runs in one.
    pub fn reload_every<Arguments>(&self, interval: Duration, arguments: impl Fn() -> Arguments + Send + Sync + 'static)
    where
        Arguments: Future<Output: IntoIterator<Item = A, IntoIter: Send> + Send> + Send,
    {
        let job = format!("schedule:{}:{}", self.runner.name, self.schedules.fetch_add(1, Ordering::Relaxed));
        let job: Arc<str> = self.cache.qualify_name(&job).into();
        let (namespace, is_shared) = (self.cache.namespace.clone(), self.cache.is_shared);
        let (runner, arguments, interval) =
            (self.runner.clone(), Arc::new(arguments), interval.clamp(SHORTEST_INTERVAL, LONGEST));
        self.cache.inner.tasks.repeat_at_home(&self.cache.inner, move |inner| {
            let (job, runner, arguments) = (Arc::clone(&job), runner.clone(), Arc::clone(&arguments));
            let cache = Cache { inner: Arc::clone(&inner), namespace: namespace.clone(), is_shared };
            async move {
                // The round is left to a process that can store it.
                if inner.switch.mode() == Mode::EvictOnly {
                    return Some(inner.config.job_poll_interval());
                }
                let started = Instant::now();
                let lease = match inner.store.try_lead(&job).await.unwrap_or(Err(inner.config.job_poll_interval())) {
                    Ok(lease) => lease,
                    Err(pause) => return Some(pause.min(interval).min(inner.config.max_hold)),
                };
                let listing = AssertUnwindSafe(async { arguments().await }).catch_unwind();
                match timeout(inner.config.max_hold, listing).await {
                    Ok(Ok(arguments)) => {
                        let reload = |argument| runner.call_and_log(&cache, argument, IfFresh::Reload);
                        let round = stream::iter(arguments).for_each_concurrent(runner.concurrency, reload).boxed();
                        if lease.guard(round).await.is_none() {
                            tracing::warn!(
                                loader = &*runner.name,
                                "a schedule lost its lock, so its round ended early"
                            );
                        }
                    }
                    Ok(Err(_)) => tracing::error!(loader = &*runner.name, "a schedule's list of arguments panicked"),
                    Err(_) => tracing::warn!(loader = &*runner.name, "a schedule's list took longer than `max_hold`"),
                }
                let until_next = interval.saturating_sub(started.elapsed());
                lease.cool_down(until_next);
                Some(until_next)
            }
        });
    }
}
