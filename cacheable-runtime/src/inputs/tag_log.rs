//! When this process last heard of each tag's eviction. A tag that comes from a load's result cannot be captured before the
//! load, so it is looked up here afterwards.

use std::sync::OnceLock;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use crate::base::time::CoarseInstant;
use crate::key::Key;

/// The log has the latest tags: at least this many, and at most twice as many. It then fills a table of 2^17 places.
const GENERATION: usize = 100_000;

/// It takes no memory, and notes nothing, until the first [`mark`](Self::mark).
#[derive(Default)]
pub(crate) struct TagLog(OnceLock<Mutex<Log>>);

/// A point in the log.
#[derive(Clone, Copy, Default)]
pub(crate) struct LogMark {
    order: u64,
    at: CoarseInstant,
}

#[derive(Default)]
struct Log {
    last_order: u64,
    /// By the hash of the tag.
    newer: HashMap<u64, LogMark>,
    older: HashMap<u64, LogMark>,
    /// The last event in `older`.
    end_of_older: LogMark,
    /// Evictions before this may have been missed.
    gap: LogMark,
}

impl Log {
    fn next(&mut self, at: CoarseInstant) -> LogMark {
        self.last_order += 1;
        LogMark { order: self.last_order, at }
    }

    fn note(&mut self, tag: &Key, now: CoarseInstant) {
        let event = self.next(now);
        self.newer.insert(xxh3_64(tag.as_bytes()), event);
        if self.newer.len() >= GENERATION {
            std::mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
            let forgotten = std::mem::replace(&mut self.end_of_older, event);
            self.gap = std::cmp::max_by_key(forgotten, self.gap, |event| event.order);
        }
    }

    fn last_of(&self, tag: &Key) -> Option<LogMark> {
        let hash = xxh3_64(tag.as_bytes());
        self.newer.get(&hash).or(self.older.get(&hash)).copied()
    }
}

impl TagLog {
    pub fn mark(&self, now: CoarseInstant) -> LogMark {
        let gap = LogMark { order: 0, at: now };
        let log = self.0.get_or_init(|| Mutex::new(Log { gap, ..Log::default() }));
        LogMark { order: log.lock().last_order, at: now }
    }

    pub fn note(&self, tag: &Key, now: CoarseInstant) {
        if let Some(mut log) = self.0.get().map(Mutex::lock) {
            log.note(tag, now);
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
        tags.iter().all(|tag| is_earlier(log.gap) && log.last_of(tag).is_none_or(is_earlier))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_tags_cost_nothing_until_the_log_has_forgotten_some() {
        let (log, now) = (TagLog::default(), CoarseInstant::now());
        let tags = |range: std::ops::Range<usize>| range.map(|n| Key::verbatim(&n.to_string())).collect::<Vec<_>>();
        let mark = log.mark(now);
        tags(50..150_000).iter().for_each(|tag| log.note(tag, now));
        assert!(log.are_untouched(&tags(0..50), mark, Duration::ZERO));
        assert!(!log.are_untouched(&tags(0..51), mark, Duration::ZERO));
        tags(150_000..210_000).iter().for_each(|tag| log.note(tag, now));
        assert!(!log.are_untouched(&tags(0..51), mark, Duration::ZERO));
    }
}
