//! The one owner of a cache's background tasks.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

#[derive(Clone)]
pub(crate) struct Tasks {
    /// The one that built the cache. A caller's own may end before the work does.
    runtime: Option<Handle>,
    stop: CancellationToken,
    background: TaskTracker,
    drained: TaskTracker,
    writes: TaskTracker,
}

impl Tasks {
    pub fn new() -> Self {
        Self {
            runtime: Handle::try_current().ok(),
            stop: CancellationToken::new(),
            background: TaskTracker::new(),
            drained: TaskTracker::new(),
            writes: TaskTracker::new(),
        }
    }

    /// Runs work that is cancelled when the cache stops.
    pub fn spawn_background(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.spawn(&self.background, self.runtime.as_ref(), work);
    }

    /// Runs a caller's body after its call has returned, on the caller's runtime, which its resources may need.
    pub fn spawn_reload(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.spawn(&self.background, Handle::try_current().ok().as_ref().or(self.runtime.as_ref()), work);
    }

    /// Runs a short request to the store, which a shutdown waits for.
    pub fn spawn_drained(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.spawn(&self.drained, self.runtime.as_ref(), work);
    }

    fn spawn(&self, tracker: &TaskTracker, runtime: Option<&Handle>, work: impl Future<Output = ()> + Send + 'static) {
        if let Some(runtime) = runtime {
            tracker.spawn_on(self.stop.clone().run_until_cancelled_owned(work), runtime);
        }
    }

    /// Calls `step` on the target, pausing for as long as it says, until it says `None` or the target is gone.
    pub fn repeat<T, Step>(&self, target: &Arc<T>, mut step: impl FnMut(Arc<T>) -> Step + Send + 'static)
    where
        T: Send + Sync + 'static,
        Step: Future<Output = Option<Duration>> + Send,
    {
        let target = Arc::downgrade(target);
        self.spawn_background(async move {
            while let Some(target) = target.upgrade()
                && let Some(pause) = step(target).await
            {
                tokio::time::sleep(pause).await;
            }
        });
    }

    /// Has a shutdown wait for a detached write. Nothing cancels it, since it is the application's own work.
    pub fn track_write<F: Future>(&self, write: F) -> impl Future<Output = F::Output> + use<F> {
        self.writes.track_future(write)
    }

    /// Gives the number of detached writes that are still running.
    pub async fn finish_writes(&self, timeout: Duration) -> usize {
        self.writes.close();
        if !self.writes.is_empty() {
            let _ = tokio::time::timeout(timeout, self.writes.wait()).await;
        }
        self.writes.len()
    }

    pub async fn drain(&self, timeout: Duration) {
        self.drained.close();
        if !self.drained.is_empty() {
            let _ = tokio::time::timeout(timeout, self.drained.wait()).await;
        }
    }

    pub fn stop(&self) {
        self.stop.cancel();
    }

    pub fn stop_on_drop(&self) -> DropGuard {
        self.stop.clone().drop_guard()
    }

    pub fn is_stopped(&self) -> bool {
        self.stop.is_cancelled()
    }

    pub async fn join(&self) {
        self.background.close();
        self.background.wait().await;
    }
}
