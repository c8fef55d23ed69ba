//! How `reads = auto` has gone for one function in this process.

use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use crate::base::{AtomicInstant, CoarseInstant};

/// After this many refused loads in a row, calls stop taking locks.
const LONG_STREAK: u8 = 8;
/// One call then tries again after this long.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const MAX_REASONS: usize = 8;
/// Each analysis puts a tree in the server's log. A function may have this many at once, and then one in each interval.
const ANALYSES_AT_ONCE: u32 = 256;
const ANALYSIS_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Deriving {
    /// Its body has got data in some other way. That is not noticed in every load, so it is never cached again.
    is_stopped: AtomicBool,
    refused_in_a_row: AtomicU8,
    retry_at: AtomicInstant,
    /// Those that have been logged.
    reasons: Mutex<Vec<String>>,
    /// When the analyses so far will have been paid for.
    analyses_paid_at: AtomicInstant,
}

impl Deriving {
    /// Whether a call should run its body without the cache.
    pub fn is_resting(&self, now: CoarseInstant) -> bool {
        if self.refused_in_a_row.load(Relaxed) < LONG_STREAK {
            return self.is_stopped();
        }
        let is_retry = self.retry_at.get() <= now;
        if is_retry {
            self.retry_at.set(now + RETRY_INTERVAL);
        }
        !is_retry || self.is_stopped()
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped.load(Relaxed)
    }

    /// True the first time.
    pub fn stop(&self) -> bool {
        !self.is_stopped.swap(true, Relaxed)
    }

    /// For a hit, or a load that could be stored.
    #[inline]
    pub fn end_streak(&self) {
        if self.refused_in_a_row.load(Relaxed) != 0 {
            self.refused_in_a_row.store(0, Relaxed);
        }
    }

    /// True if the reason is yet to be logged.
    pub fn note_refusal(&self, reason: &str) -> bool {
        let mut reasons = self.reasons.lock();
        self.refused_in_a_row.store(self.refused_in_a_row.load(Relaxed).saturating_add(1), Relaxed);
        let is_news = reasons.len() < MAX_REASONS && !reasons.iter().any(|known| known == reason);
        reasons.extend(is_news.then(|| reason.to_owned()));
        is_news
    }

    pub fn reasons(&self) -> Vec<String> {
        self.reasons.lock().clone()
    }

    /// False if it has had its share.
    pub fn may_analyse(&self, now: CoarseInstant) -> bool {
        self.analyses_paid_at.get().since(now) < ANALYSIS_INTERVAL * ANALYSES_AT_ONCE
    }

    pub fn count_analysis(&self, now: CoarseInstant) {
        self.analyses_paid_at.set(now.max(self.analyses_paid_at.get()) + ANALYSIS_INTERVAL);
    }
}
