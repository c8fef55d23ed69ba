//! Limits on the bodies that run at once: a function's `max_loads`, and the cache's `max_unlocked_loads`.

mod pool;

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout_at};

use self::pool::{Permit, PermitPool, Ticket};
use crate::base::{Clock, CoarseInstant};
use crate::config::Config;
use crate::function::Site;

/// Bounds the tasks of `background = true`. A reload that finds none free is left to a later call.
const MAX_BACKGROUND_RELOADS: usize = 1024;

pub(crate) struct LoadLimiter {
    /// By the address of the function's [`Site`].
    by_function: Mutex<HashMap<usize, Arc<PermitPool>>>,
    /// For bodies that run because waiting or the store failed.
    unlocked: Arc<PermitPool>,
    last_unlocked_start: Mutex<Instant>,
    background: Arc<Semaphore>,
    clock: Clock,
}

/// A body that asks for room.
#[derive(Clone, Copy)]
pub(crate) struct Demand<'a> {
    /// The function whose `max_loads` applies.
    pub function: Option<&'static Site>,
    pub is_unlocked: bool,
    pub when_full: WhenFull,
    /// If no unlocked load starts for this long, those that run count as hanging.
    pub hang_time: Duration,
    /// When its call began.
    pub began_at: CoarseInstant,
    /// Signals that a new caller waits for its result.
    pub new_joiners: Option<&'a Notify>,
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
    pub unlocked: Option<Permit>,
    pub function: Option<Permit>,
    /// The call was queued, so the entry may have been stored meanwhile.
    pub has_waited: bool,
}

pub(crate) struct GaveUp;

impl LoadLimiter {
    pub fn new(config: &Config) -> Self {
        Self {
            by_function: Mutex::default(),
            unlocked: PermitPool::new(config.max_unlocked_loads, config.clock),
            last_unlocked_start: Mutex::new(Instant::now()),
            background: Arc::new(Semaphore::new(MAX_BACKGROUND_RELOADS)),
            clock: config.clock,
        }
    }

    pub async fn acquire(&self, demand: Demand<'_>) -> Result<LimiterPermits, GaveUp> {
        let mut permits = LimiterPermits::default();
        // The function's own comes first, so that its queue holds none of the permits that all functions share.
        if let Some(pool) = demand.function.and_then(|site| self.pool_of(site)) {
            permits.function = demand.take(&pool, pending(), &mut permits.has_waited).await?;
        }
        if demand.is_unlocked {
            permits.unlocked = demand
                .take(&self.unlocked, self.unlocked_loads_hang(demand.hang_time), &mut permits.has_waited)
                .await?;
            if permits.unlocked.is_some() {
                *self.last_unlocked_start.lock() = Instant::now();
            }
        }
        Ok(permits)
    }

    pub fn try_acquire_background(&self) -> Option<OwnedSemaphorePermit> {
        Arc::clone(&self.background).try_acquire_owned().ok()
    }

    /// The calls that wait for a permit.
    pub fn queue_length(&self) -> usize {
        self.unlocked.queue_length() + self.by_function.lock().values().map(|pool| pool.queue_length()).sum::<usize>()
    }

    fn pool_of(&self, site: &'static Site) -> Option<Arc<PermitPool>> {
        let limit = site.load_limit()?;
        let mut by_function = self.by_function.lock();
        let pool = by_function.entry(std::ptr::from_ref(site).addr());
        Some(Arc::clone(pool.or_insert_with(|| PermitPool::new(limit, self.clock))))
    }

    /// Ends once no unlocked load has started for that time. Those that run then hang, perhaps on a call in another
    /// task that is queued behind them.
    async fn unlocked_loads_hang(&self, time: Duration) {
        loop {
            let idle_for = self.last_unlocked_start.lock().elapsed();
            let Some(left) = time.checked_sub(idle_for) else { return };
            sleep(left + Duration::from_millis(1)).await;
        }
    }
}

impl Demand<'_> {
    /// `None` lets the body run without a permit.
    async fn take(
        &self,
        pool: &Arc<PermitPool>,
        holders_hang: impl Future<Output = ()>,
        has_waited: &mut bool,
    ) -> Result<Option<Permit>, GaveUp> {
        let permit = match pool.take(self.began_at, matches!(self.when_full, WhenFull::GiveUpAt(_))) {
            Ok(permit) => return Ok(Some(permit)),
            Err(ticket) => self.wait_with(ticket),
        };
        *has_waited = true;
        match self.when_full {
            WhenFull::GiveUp => Err(GaveUp),
            WhenFull::GiveUpAt(deadline) => timeout_at(deadline, permit).await.unwrap_or(None).map(Some).ok_or(GaveUp),
            WhenFull::GoAheadAt(deadline) => Ok(timeout_at(deadline, permit).await.unwrap_or(None)),
            WhenFull::Wait => Ok(tokio::select! { biased; permit = permit => permit, () = holders_hang => None }),
        }
    }

    /// A key that callers keep asking for must not stay at the bottom of a queue that stands.
    async fn wait_with(&self, mut ticket: Ticket) -> Option<Permit> {
        let Some(new_joiners) = self.new_joiners else { return ticket.granted().await };
        loop {
            tokio::select! {
                biased;
                permit = ticket.granted() => return permit,
                () = new_joiners.notified() => ticket.renew(),
            }
        }
    }
}
