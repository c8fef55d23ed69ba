//! Two notions of time: how long ago, and in what order. Neither reads the wall clock.

use std::ops::{Add, Sub};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

/// A point on a [`Clock`], in ticks of 2^-32 seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CoarseInstant(u64);

impl CoarseInstant {
    pub const PAST: Self = Self(0);
    pub const NEVER: Self = Self(u64::MAX);
    /// How far behind the clock can be: one tick of the slowest kernel timer.
    pub const LAG: Duration = Duration::from_millis(if cfg!(windows) { 16 } else { 10 });

    /// The time on [`Clock::Coarse`].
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

    pub fn ticks_in(duration: Duration) -> u64 {
        let fraction = (u64::from(duration.subsec_nanos()) << 32) / 1_000_000_000;
        duration.as_secs().saturating_mul(1 << 32).saturating_add(fraction)
    }

    /// It stays before [`NEVER`](Self::NEVER).
    #[inline]
    pub fn plus_ticks(self, ticks: u64) -> Self {
        Self(self.0.saturating_add(ticks).min(u64::MAX - 1))
    }
}

impl Add<Duration> for CoarseInstant {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(Self::ticks_in(duration)))
    }
}

impl Sub<Duration> for CoarseInstant {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        if self == Self::NEVER { self } else { Self(self.0.saturating_sub(Self::ticks_in(duration))) }
    }
}

#[derive(Default)]
pub(crate) struct AtomicInstant(AtomicU64);

impl AtomicInstant {
    #[inline]
    pub fn get(&self) -> CoarseInstant {
        CoarseInstant(self.0.load(Ordering::Acquire))
    }

    pub fn set(&self, moment: CoarseInstant) {
        self.0.store(moment.0, Ordering::Release);
    }

    pub fn raise(&self, moment: CoarseInstant) {
        self.0.fetch_max(moment.0, Ordering::AcqRel);
    }
}

/// Where a cache gets the time.
#[derive(Clone, Copy)]
pub(crate) enum Clock {
    /// The system's coarse monotonic clock. It is several times cheaper to read than `Instant::now`, and unlike a ticker
    /// thread it is right after a pause.
    Coarse,
    /// Tokio's clock, which a test can pause and advance.
    Tokio { origin: tokio::time::Instant },
}

impl Clock {
    pub fn tokio() -> Self {
        Self::Tokio { origin: tokio::time::Instant::now() }
    }

    #[inline(always)]
    pub fn now(&self) -> CoarseInstant {
        match self {
            Self::Coarse => CoarseInstant::now(),
            Self::Tokio { origin } => tokio_now(*origin),
        }
    }
}

#[cold]
fn tokio_now(origin: tokio::time::Instant) -> CoarseInstant {
    // Well after `PAST`, since another runtime's clock can be behind the origin.
    const AT_ORIGIN: CoarseInstant = CoarseInstant(1 << 56);
    let now = tokio::time::Instant::now();
    AT_ORIGIN + (now - origin) - (origin - now)
}

/// A place in the order of one process's events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SeqNo(pub u64);

#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Sequence(AtomicU64);

impl Sequence {
    /// At least every number issued so far. Costs no write.
    pub fn current(&self) -> SeqNo {
        SeqNo(self.0.load(Ordering::SeqCst))
    }

    /// Greater than every number seen so far.
    pub fn next(&self) -> SeqNo {
        SeqNo(self.0.fetch_add(1, Ordering::SeqCst) + 1)
    }
}

/// Whole milliseconds, rounded up so that a short TTL does not become none.
pub(crate) fn millis(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos().div_ceil(1_000_000)).unwrap_or(u64::MAX)
}

/// Pauses between attempts. Each is up to twice the last, and random, so that processes do not try in step.
pub(crate) struct Backoff {
    next: Duration,
    least: Duration,
    longest: Duration,
}

impl Backoff {
    pub fn new(least: Duration, longest: Duration) -> Self {
        Self { next: least, least, longest }
    }

    pub fn next_pause(&mut self) -> Duration {
        let later = (self.next * 2).max(Duration::from_millis(25)).min(self.longest);
        std::mem::replace(&mut self.next, later).mul_f32(0.5 + fastrand::f32() / 2.0)
    }

    pub fn reset(&mut self) {
        self.next = self.least;
    }
}

/// Lets a warning through every ten seconds.
#[derive(Default)]
pub(crate) struct Throttle(AtomicInstant);

impl Throttle {
    pub fn allows(&self) -> bool {
        let now = CoarseInstant::now();
        let is_due = self.0.get() <= now;
        if is_due {
            self.0.set(now + Duration::from_secs(10));
        }
        is_due
    }
}
