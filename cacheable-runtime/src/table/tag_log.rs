//! When this process last heard of each tag's eviction. A tag that comes from a load's result cannot be captured before the
//! load, so it is looked up here afterwards.

use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use crate::key::Key;
use crate::time::CoarseInstant;

/// Tags share them, which can only cost a store.
const STRIPES: usize = 1 << 15;

/// It takes no memory, and notes nothing, until the first [`mark`](Self::mark).
#[derive(Default)]
pub(crate) struct TagLog(OnceLock<Mutex<Log>>);

/// A point in the log.
#[derive(Clone, Copy, Default)]
pub(crate) struct LogMark {
    order: u64,
    at: CoarseInstant,
}

struct Log {
    last_order: u64,
    stripes: Box<[LogMark]>,
    /// Evictions before this may have been missed.
    gap: LogMark,
}

impl Log {
    fn next(&mut self, at: CoarseInstant) -> LogMark {
        self.last_order += 1;
        LogMark { order: self.last_order, at }
    }
}

fn stripe(tag: &Key) -> usize {
    xxh3_64(tag.as_bytes()) as usize % STRIPES
}

impl TagLog {
    pub fn mark(&self, now: CoarseInstant) -> LogMark {
        let gap = LogMark { order: 0, at: now };
        let log = self
            .0
            .get_or_init(|| Mutex::new(Log { last_order: 0, stripes: vec![LogMark::default(); STRIPES].into(), gap }));
        LogMark { order: log.lock().last_order, at: now }
    }

    pub fn note(&self, tag: &Key, now: CoarseInstant) {
        if let Some(mut log) = self.0.get().map(Mutex::lock) {
            log.stripes[stripe(tag)] = log.next(now);
        }
    }

    pub fn note_gap(&self, now: CoarseInstant) {
        if let Some(mut log) = self.0.get().map(Mutex::lock) {
            log.gap = log.next(now);
        }
    }

    /// Whether none of the tags was evicted after the mark, or within `lag` before it.
    pub fn are_untouched(&self, tags: &[Key], mark: LogMark, lag: Duration) -> bool {
        let is_earlier = |event: LogMark| {
            let is_within_lag =
                !lag.is_zero() && event.at != CoarseInstant::PAST && mark.at < event.at + lag + CoarseInstant::LAG;
            event.order <= mark.order && !is_within_lag
        };
        let Some(log) = self.0.get().map(Mutex::lock) else { return false };
        tags.iter().all(|tag| is_earlier(log.gap) && is_earlier(log.stripes[stripe(tag)]))
    }
}
