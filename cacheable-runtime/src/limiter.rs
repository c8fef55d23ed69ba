//! Limits on the bodies that run at once: a function's `max_loads`, and the cache's `max_unlocked_loads`.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout_at};

use crate::metrics::Site;
use crate::tuning::Tuning;

/// Bounds the tasks of `background = true`. A reload that finds none free is left to a later call.
const MAX_BACKGROUND_RELOADS: usize = 1024;

pub(crate) struct LoadLimiter {
    /// By the address of the function's [`Site`].
    by_function: Mutex<HashMap<usize, Arc<Semaphore>>>,
    /// For bodies that run because waiting or the store failed.
    unlocked: Arc<Semaphore>,
    last_unlocked_start: Mutex<Instant>,
    background: Arc<Semaphore>,
    max_hold: Duration,
}

/// Which permits a body needs.
#[derive(Clone, Copy)]
pub(crate) struct Needs {
    pub function: Option<&'static Site>,
    pub unlocked: bool,
}

/// What a call does while no permit is free.
#[derive(Clone, Copy)]
pub(crate) enum WhenFull {
    /// It has a stale value to answer with.
    GiveUp,
    /// It has an `on_overload`.
    GiveUpAt(Instant),
    /// It is inside a body that holds a permit. Two such bodies could each want the other's, and wait for ever.
    GoAheadAt(Instant),
    Wait,
}

#[derive(Default)]
pub(crate) struct LimiterPermits {
    pub unlocked: Option<OwnedSemaphorePermit>,
    pub function: Option<OwnedSemaphorePermit>,
}

pub(crate) struct GaveUp;

impl LoadLimiter {
    pub fn new(tuning: &Tuning) -> Self {
        Self {
            by_function: Mutex::default(),
            unlocked: Arc::new(Semaphore::new(tuning.max_unlocked_loads)),
            last_unlocked_start: Mutex::new(Instant::now()),
            background: Arc::new(Semaphore::new(MAX_BACKGROUND_RELOADS)),
            max_hold: tuning.max_hold,
        }
    }

    pub async fn acquire(&self, needs: Needs, when_full: WhenFull) -> Result<LimiterPermits, GaveUp> {
        let mut permits = LimiterPermits::default();
        // The function's own comes first, so that its queue holds none of the permits that all functions share.
        if let Some(limit) = needs.function.and_then(|site| self.limit_of(site)) {
            permits.function = acquire(limit, when_full, pending()).await?;
        }
        if needs.unlocked {
            permits.unlocked = acquire(Arc::clone(&self.unlocked), when_full, self.unlocked_loads_hang()).await?;
            if permits.unlocked.is_some() {
                *self.last_unlocked_start.lock() = Instant::now();
            }
        }
        Ok(permits)
    }

    pub fn try_acquire_background(&self) -> Option<OwnedSemaphorePermit> {
        Arc::clone(&self.background).try_acquire_owned().ok()
    }

    fn limit_of(&self, site: &'static Site) -> Option<Arc<Semaphore>> {
        let limit = site.load_limit()?;
        let mut by_function = self.by_function.lock();
        Some(Arc::clone(
            by_function.entry(std::ptr::from_ref(site).addr()).or_insert_with(|| Arc::new(Semaphore::new(limit))),
        ))
    }

    /// Ends once no unlocked load has started for `max_hold`. Those that run then hang, perhaps on a call in another
    /// task that is queued behind them.
    async fn unlocked_loads_hang(&self) {
        loop {
            let idle_for = self.last_unlocked_start.lock().elapsed();
            let Some(left) = self.max_hold.checked_sub(idle_for) else { return };
            sleep(left + Duration::from_millis(1)).await;
        }
    }
}

/// `None` lets the body run without a permit.
async fn acquire(
    limit: Arc<Semaphore>,
    when_full: WhenFull,
    holders_hang: impl Future<Output = ()>,
) -> Result<Option<OwnedSemaphorePermit>, GaveUp> {
    if let Ok(permit) = Arc::clone(&limit).try_acquire_owned() {
        return Ok(Some(permit));
    }
    let permit = async { limit.acquire_owned().await.ok() };
    match when_full {
        WhenFull::GiveUp => Err(GaveUp),
        WhenFull::GiveUpAt(deadline) => timeout_at(deadline, permit).await.map_err(|_| GaveUp),
        WhenFull::GoAheadAt(deadline) => Ok(timeout_at(deadline, permit).await.unwrap_or(None)),
        WhenFull::Wait => Ok(tokio::select! { biased; permit = permit => permit, () = holders_hang => None }),
    }
}
