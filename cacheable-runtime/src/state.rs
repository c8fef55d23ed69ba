//! What a cache is made of. The paths work on it, and `handle` gives it its public methods.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use foldhash::HashSet;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::backlog::Backlog;
use crate::clock::Moment;
use crate::codec::Codec;
use crate::error::Error;
use crate::filter::Filters;
use crate::key::Key;
use crate::local::{Local, Queues};
use crate::observe::{CallerLists, Functions, Tally, Watch};
use crate::redis::{Attempt, Listener, Lock, LockRequest, Redis};
use crate::tasks::Tasks;

/// Bounds the tasks of `background = true`. A reload that finds none free is left to a later call.
const MAX_BACKGROUND_RELOADS: usize = 1024;

pub(crate) type EvictionHook = Arc<dyn Fn(&Key, &Error) + Send + Sync>;

/// A handle to a cache. Clones are cheap and share everything.
///
/// Its tasks run on the Tokio runtime that built it, and end on [`shutdown`](Self::shutdown) or with
/// the last handle.
#[derive(Clone)]
pub struct Cache {
    pub(crate) state: Arc<State>,
}

#[derive(Clone)]
pub(crate) struct Tuning {
    pub default_ttl: Duration,
    pub lease: Duration,
    pub max_hold: Duration,
    pub max_unlocked_loads: usize,
    pub local_capacity: u64,
    pub codec: Codec,
    pub audit: f64,
    pub hot_rate: u32,
    pub on_failed_eviction: Option<EvictionHook>,
}

/// Aligned, so that counting references to it does not slow down its readers.
#[repr(align(128))]
pub(crate) struct State {
    pub tuning: Tuning,
    pub local: Arc<Local>,
    /// `None` in an in-memory cache.
    pub redis: Option<Arc<Redis>>,
    pub backlog: Backlog,
    pub failed_evictions: AtomicU64,
    pub filters: Filters,
    pub functions: Functions,
    pub watch: Watch,
    /// Sampled hits of functions with a `hot_ttl`: the key, and that time.
    pub hot_candidates: Mutex<Tally<(String, Duration)>>,
    pub callers: CallerLists,
    pub queues: Queues,
    pub unlocked_loads: Arc<Semaphore>,
    /// When one of those slots was last taken.
    pub last_unlocked_load: Mutex<Instant>,
    pub background_reloads: Arc<Semaphore>,
    /// Keys whose audit found a difference that a write may yet explain.
    pub suspects: Mutex<HashSet<Key>>,
    pub tasks: Tasks,
}

/// The answer to a bid for work that one process does for all.
pub(crate) enum Job {
    /// Held for as long as the lock is. An in-memory cache has no rivals, and no lock.
    Ours(Option<Lock>),
    AskAgainIn(Duration),
}

impl State {
    pub fn new(tuning: Tuning, redis: Option<Arc<Redis>>, filters: Filters, watch: Watch, tasks: Tasks) -> Self {
        Self {
            local: Arc::new(Local::new(tuning.local_capacity)),
            unlocked_loads: Arc::new(Semaphore::new(tuning.max_unlocked_loads)),
            last_unlocked_load: Mutex::new(Instant::now()),
            background_reloads: Arc::new(Semaphore::new(MAX_BACKGROUND_RELOADS)),
            backlog: Backlog::default(),
            failed_evictions: AtomicU64::new(0),
            functions: Functions::default(),
            callers: CallerLists::default(),
            hot_candidates: Mutex::default(),
            queues: Queues::default(),
            suspects: Mutex::default(),
            tuning,
            redis,
            filters,
            watch,
            tasks,
        }
    }

    pub async fn bid_for(&self, job: &str) -> Job {
        let Some(redis) = &self.redis else { return Job::Ours(None) };
        let request = LockRequest { respects_rest: true, ..LockRequest::default() };
        match redis.lock(&Key::verbatim(&format!("%job:{job}")), request, Duration::MAX).await {
            Ok(Attempt::Granted(lock)) => Job::Ours(Some(lock)),
            Ok(Attempt::Resting(left)) => Job::AskAgainIn(left + Duration::from_millis(1)),
            _ => Job::AskAgainIn(self.tuning.lease / 6),
        }
    }
}

impl Listener for Local {
    fn evicted(&self, key: &Key) {
        self.invalidate(key, false);
    }

    fn tag_evicted(&self, tag: &Key) {
        self.evict_tag(tag);
    }

    fn cleared(&self) {
        self.clear();
    }

    fn heard_until(&self, until: Moment) {
        self.set_heard_until(until);
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.tasks.stop();
    }
}

/// Calls one of the application's hooks, whose panic must not cost the cache a task or a change.
pub(crate) fn call_hook(hook: impl FnOnce()) {
    if catch_unwind(AssertUnwindSafe(hook)).is_err() {
        tracing::error!("a hook of the cache panicked");
    }
}
