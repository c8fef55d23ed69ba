//! The builder's settings that a running cache needs, and the delays that follow from them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::oneshot;

use crate::base::{Clock, Error};
use crate::format::Envelope;
use crate::function::Overrides;
use crate::key::Key;
use crate::value::Codec;

pub(crate) type EvictionHook = Arc<dyn Fn(&Key, &Error) + Send + Sync>;

pub(crate) type Task = BoxFuture<'static, ()>;
pub(crate) type TaskHook = Arc<dyn Fn(Task) -> Task + Send + Sync>;

/// What a cache does, for [`Cache::set_mode`](crate::Cache::set_mode).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// It caches.
    #[default]
    Normal,
    /// Reads run their bodies, within the load limits, and store nothing. Puts evict. Evictions and admits go on, so the
    /// entries are still right when the mode ends.
    EvictOnly,
}

#[derive(Clone)]
pub(crate) struct Config {
    /// At the start.
    pub mode: Mode,
    pub default_ttl: Duration,
    /// How long a lock outlives its process.
    pub lease: Duration,
    pub max_hold: Duration,
    pub redis_timeout: Duration,
    pub outage_ttl: Duration,
    /// Zero if loads read no replica.
    pub replica_lag: Duration,
    pub max_lag: Duration,
    pub tenants_share_database: bool,
    /// How long the first calls of a function wait for the follower to take up its `reads`.
    pub first_wait: Duration,
    pub max_unlocked_loads: usize,
    pub local_capacity: u64,
    pub codec: Codec,
    /// `None` if values are neither compressed nor encrypted.
    pub envelope: Option<Arc<Envelope>>,
    pub audit: f64,
    pub hot_rate: u32,
    /// With the ends of functions' paths. A later one wins.
    pub overrides: Vec<(String, Overrides)>,
    pub logs_keys: bool,
    pub on_failed_eviction: Option<EvictionHook>,
    pub wrap_tasks: Option<TaskHook>,
    pub clock: Clock,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            mode: Mode::Normal,
            default_ttl: Duration::from_secs(30 * 60),
            lease: Duration::from_secs(3),
            max_hold: Duration::from_secs(60),
            redis_timeout: Duration::from_millis(250),
            outage_ttl: Duration::from_secs(1),
            replica_lag: Duration::ZERO,
            max_lag: Duration::from_secs(5),
            tenants_share_database: false,
            first_wait: Duration::from_secs(1),
            max_unlocked_loads: 32,
            local_capacity: 64 << 20,
            codec: Codec::default(),
            envelope: None,
            audit: 0.0,
            hot_rate: 100,
            overrides: Vec::new(),
            logs_keys: false,
            on_failed_eviction: None,
            wrap_tasks: None,
            clock: Clock::Coarse,
        }
    }
}

/// `Builder::lease` lists these for users.
impl Config {
    /// A write that failed may still commit, so its eviction is repeated after this time.
    pub fn repeat_eviction_delay(&self) -> Duration {
        self.lease
    }

    /// How long a transaction's eviction keeps new entries short-lived: until the latest commit has reached every replica.
    pub fn hold_time(&self) -> Duration {
        self.max_hold + self.replica_lag
    }

    /// How long an audit waits for the eviction of a write that has committed.
    pub fn audit_delay(&self) -> Duration {
        self.lease
    }

    /// After this time, another worker takes over a queued reload.
    pub fn queue_visibility_timeout(&self) -> Duration {
        self.lease
    }

    /// How often a filter with a source is checked.
    pub fn filter_poll_interval(&self) -> Duration {
        self.lease
    }

    /// How often a process asks for a job that another one leads.
    pub fn job_poll_interval(&self) -> Duration {
        self.lease / 6
    }
}

impl Config {
    /// For work that runs a body, and is to leave the present task. `None` if the hook drops the work.
    pub fn wrap_task<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> BoxFuture<'static, Option<T>> {
        let Some(wrap) = &self.wrap_tasks else { return Box::pin(work.map(Some)) };
        let (sender, mut output) = oneshot::channel();
        let task = wrap(Box::pin(work.map(|output| drop(sender.send(output)))));
        Box::pin(task.map(move |()| output.try_recv().ok()))
    }
}

/// Calls one of the application's hooks, whose panic must not cost the cache a task or an invalidation.
pub(crate) fn call_hook(hook: impl FnOnce()) {
    if catch_unwind(AssertUnwindSafe(hook)).is_err() {
        tracing::error!("a hook of the cache panicked");
    }
}
