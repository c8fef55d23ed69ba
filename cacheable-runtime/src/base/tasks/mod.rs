//! The one owner of a cache's background tasks.
//!
//! The runtime that built a cache can be idle, blocked or gone while callers on other runtimes still use the cache. So a
//! cache with a Redis has a thread of its own, for the work that keeps it connected and evicting.

mod roaming;

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;
use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, dispatcher};

pub(crate) use self::roaming::{Host, Place};

/// How long a shutdown waits for cancelled tasks on the application's runtimes, which may never run again.
const APPLICATION_JOIN_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub(crate) struct Tasks {
    /// The runtime that built the cache.
    home: Option<Handle>,
    /// The runtime of the cache's own thread. Without such a thread, it is `home`.
    own: Option<Handle>,
    stop: CancellationToken,
    background: TaskTracker,
    application: TaskTracker,
    drained: TaskTracker,
    writes: TaskTracker,
}

impl Tasks {
    /// Runs everything on the present runtime.
    pub fn new() -> Self {
        Self {
            home: Handle::try_current().ok(),
            own: Handle::try_current().ok(),
            stop: CancellationToken::new(),
            background: TaskTracker::new(),
            application: TaskTracker::new(),
            drained: TaskTracker::new(),
            writes: TaskTracker::new(),
        }
    }

    /// The thread ends when the cache stops.
    pub fn with_own_thread() -> std::io::Result<Self> {
        let tasks = Self::new();
        let (stop, background) = (tasks.stop.clone(), tasks.background.clone());
        let subscriber = Some(dispatcher::get_default(Dispatch::clone)).filter(|found| !found.is::<NoSubscriber>());
        // The runtime is made on its thread, since Tokio does not allow dropping one here if the thread fails to start.
        let (sender, handle) = std::sync::mpsc::channel();
        std::thread::Builder::new().name("cacheable".into()).spawn(move || {
            let _subscriber = subscriber.as_ref().map(dispatcher::set_default);
            match tokio::runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    let _ = sender.send(Ok(runtime.handle().clone()));
                    runtime.block_on(stop.cancelled());
                    // A roaming task can still be running elsewhere, and would take the end of its helpers and timers here
                    // for an outage.
                    background.close();
                    runtime.block_on(background.wait());
                    runtime.shutdown_background();
                }
                Err(error) => drop(sender.send(Err(error))),
            }
        })?;
        Ok(Self { own: Some(handle.recv().map_err(std::io::Error::other)??), ..tasks })
    }

    /// Runs work that is cancelled when the cache stops.
    pub fn spawn_background(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.spawn(&self.background, self.own.as_ref(), work);
    }

    /// The same for work that every call waits for. It runs on the runtime that built the cache while that responds.
    pub fn spawn_roaming<Work: Future<Output = ()> + Send + 'static>(&self, work: impl FnOnce(Arc<Host>) -> Work) {
        if let (Some(home), Some(own)) = (&self.home, &self.own) {
            self.spawn_background(roaming::start(home, own, work));
        }
    }

    /// Runs a caller's body after its call has returned, on the caller's runtime, which its resources may need.
    pub fn spawn_reload(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.spawn(&self.application, Handle::try_current().ok().as_ref().or(self.home.as_ref()), work);
    }

    /// Runs a short request to the store, which a shutdown waits for.
    pub fn spawn_drained(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.spawn(&self.drained, self.own.as_ref(), work);
    }

    fn spawn(&self, tracker: &TaskTracker, runtime: Option<&Handle>, work: impl Future<Output = ()> + Send + 'static) {
        if let Some(runtime) = runtime {
            tracker.spawn_on(self.stop.clone().run_until_cancelled_owned(work), runtime);
        }
    }

    /// Calls `step` on the target, pausing for as long as it says, until it says `None` or the target is gone.
    pub fn repeat<T, Step>(&self, target: &Arc<T>, step: impl FnMut(Arc<T>) -> Step + Send + 'static)
    where
        T: Send + Sync + 'static,
        Step: Future<Output = Option<Duration>> + Send + 'static,
    {
        self.spawn_background(repeat(Arc::downgrade(target), step));
    }

    /// The same for a step that calls the application's code. It runs on the runtime that built the cache.
    pub fn repeat_at_home<T, Step>(&self, target: &Arc<T>, step: impl FnMut(Arc<T>) -> Step + Send + 'static)
    where
        T: Send + Sync + 'static,
        Step: Future<Output = Option<Duration>> + Send + 'static,
    {
        self.spawn(&self.application, self.home.as_ref(), repeat(Arc::downgrade(target), step));
    }

    /// Has a shutdown wait for a detached write. Nothing cancels it, since it is the application's own work.
    pub fn track_write<F: Future>(&self, write: F) -> impl Future<Output = F::Output> + use<F> {
        self.writes.track_future(write)
    }

    /// Gives the number of detached writes that are still running.
    pub async fn finish_writes(&self, limit: Duration) -> usize {
        self.writes.close();
        if !self.writes.is_empty() {
            let _ = timeout(limit, self.writes.wait()).await;
        }
        self.writes.len()
    }

    pub async fn drain(&self, limit: Duration) {
        self.drained.close();
        if !self.drained.is_empty() {
            let _ = timeout(limit, self.drained.wait()).await;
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

    pub async fn stopped(&self) {
        self.stop.cancelled().await;
    }

    pub async fn join(&self) {
        self.background.close();
        self.background.wait().await;
        self.application.close();
        if !self.application.is_empty() {
            let _ = timeout(APPLICATION_JOIN_TIMEOUT, self.application.wait()).await;
        }
    }
}

async fn repeat<T, Step: Future<Output = Option<Duration>>>(target: Weak<T>, mut step: impl FnMut(Arc<T>) -> Step) {
    while let Some(target) = target.upgrade()
        && let Some(pause) = step(target).await
    {
        tokio::time::sleep(pause).await;
    }
}

/// Waits for a secret from the application's code. That runs in a task, so that a panic in it costs only this attempt.
pub(crate) async fn ask_provider<T: Send + 'static>(
    answer: impl Future<Output = Result<T, crate::base::error::BoxError>> + Send + 'static,
) -> Result<T, String> {
    const LIMIT: Duration = Duration::from_secs(10);
    match timeout(LIMIT, tokio_util::task::AbortOnDropHandle::new(tokio::spawn(answer))).await {
        Ok(Ok(Ok(secret))) => Ok(secret),
        Ok(Ok(Err(error))) => Err(format!("failed: {}", error.to_string().escape_debug())),
        Ok(Err(_)) => Err("panicked".to_owned()),
        Err(_) => Err(format!("gave no answer within {LIMIT:?}")),
    }
}

/// Looks again after each `notify_waiters`. Callers wake in a fixed order, which `watch` lacks and the simulation needs.
pub(crate) async fn until(news: &tokio::sync::Notify, is_done: impl Fn() -> bool) {
    while let (next, false) = (news.notified(), is_done()) {
        next.await;
    }
}
