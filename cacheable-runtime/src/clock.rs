//! Two notions of time: how long ago, and in what order. Neither reads the wall clock.

use std::ops::{Add, Sub};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

/// A point on the coarse monotonic clock, in units of 2^-32 seconds. Reading it is several times
/// cheaper than `Instant::now`, and unlike a ticker thread it is right after a pause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment(u64);

impl Moment {
    pub const PAST: Self = Self(0);
    pub const NEVER: Self = Self(u64::MAX);
    /// How far behind the clock can be: one tick of the slowest kernel timer.
    pub const LAG: Duration = Duration::from_millis(10);

    #[inline]
    pub fn now() -> Self {
        Self(coarsetime::Instant::now_without_cache_update().as_ticks())
    }

    /// Zero if `earlier` is later.
    pub fn since(self, earlier: Self) -> Duration {
        let ticks = self.0.saturating_sub(earlier.0);
        Duration::from_secs(ticks >> 32) + Duration::from_nanos(((ticks & 0xffff_ffff) * 1_000_000_000) >> 32)
    }

    pub fn elapsed(self) -> Duration {
        Self::now().since(self)
    }
}

fn ticks(duration: Duration) -> u64 {
    let fraction = (u64::from(duration.subsec_nanos()) << 32) / 1_000_000_000;
    duration.as_secs().saturating_mul(1 << 32).saturating_add(fraction)
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(ticks(duration)))
    }
}

impl Sub<Duration> for Moment {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        if self == Self::NEVER { self } else { Self(self.0.saturating_sub(ticks(duration))) }
    }
}

#[derive(Default)]
pub(crate) struct AtomicMoment(AtomicU64);

impl AtomicMoment {
    #[inline]
    pub fn get(&self) -> Moment {
        Moment(self.0.load(Ordering::Acquire))
    }

    pub fn set(&self, moment: Moment) {
        self.0.store(moment.0, Ordering::Release);
    }
}

/// The clock of one cache, which a test can move forward.
#[derive(Default)]
pub(crate) struct Clock {
    skipped: AtomicU64,
}

impl Clock {
    #[inline]
    pub fn now(&self) -> Moment {
        Moment(Moment::now().0.saturating_add(self.skipped.load(Ordering::Relaxed)).min(u64::MAX - 1))
    }

    pub fn advance(&self, by: Duration) {
        self.skipped.update(Ordering::Relaxed, Ordering::Relaxed, |skipped| skipped.saturating_add(ticks(by)));
    }
}

/// A place in the order of one process's events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tick(u64);

#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Sequence(AtomicU64);

impl Sequence {
    /// At least every tick issued so far. Costs no write.
    pub fn current(&self) -> Tick {
        Tick(self.0.load(Ordering::SeqCst))
    }

    /// Greater than every tick seen so far.
    pub fn next(&self) -> Tick {
        Tick(self.0.fetch_add(1, Ordering::SeqCst) + 1)
    }
}

/// Whole milliseconds, rounded up so that a short life does not become none.
pub(crate) fn millis(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos().div_ceil(1_000_000)).unwrap_or(u64::MAX)
}

/// Lets a warning through every ten seconds.
#[derive(Default)]
pub(crate) struct Throttle(AtomicMoment);

impl Throttle {
    pub fn allows(&self) -> bool {
        let now = Moment::now();
        let is_due = self.0.get() <= now;
        if is_due {
            self.0.set(now + Duration::from_secs(10));
        }
        is_due
    }
}
