//! When this process last heard of the eviction of each key and tag. It answers for a read or a load that was under way.

use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use crate::base::{CoarseInstant, SeqNo, Sequence};
use crate::key::Key;

/// The log has the latest names: at least this many, and at most twice as many.
const SHORT_GENERATION: usize = 3500;
/// For tags from a result, whose body may take long. It fills a table of 2^17 places.
const LONG_GENERATION: usize = 100_000;

#[derive(Default)]
pub(crate) struct EvictionLog {
    /// Orders this process's reads, loads and evictions.
    pub sequence: Sequence,
    log: Mutex<Log>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct LogMark {
    pub order: SeqNo,
    pub at: CoarseInstant,
}

#[derive(Default)]
struct Log {
    /// By the hash of the name.
    newer: HashMap<u64, LogMark>,
    older: HashMap<u64, LogMark>,
    /// The last event in `older`.
    end_of_older: LogMark,
    /// Evictions before this may have been missed.
    gap: LogMark,
    is_long: bool,
}

impl EvictionLog {
    /// For a body whose result has tags.
    pub fn mark(&self, at: CoarseInstant) -> LogMark {
        self.log.lock().is_long = true;
        LogMark { order: self.sequence.current(), at }
    }

    pub fn note(&self, name: &Key, at: CoarseInstant) {
        let log = &mut *self.log.lock();
        let event = LogMark { order: self.sequence.next(), at };
        log.newer.insert(xxh3_64(name.as_bytes()), event);
        if log.newer.len() >= if log.is_long { LONG_GENERATION } else { SHORT_GENERATION } {
            std::mem::swap(&mut log.newer, &mut log.older);
            log.newer.clear();
            let forgotten = std::mem::replace(&mut log.end_of_older, event);
            log.gap = std::cmp::max_by_key(forgotten, log.gap, |event| event.order);
        }
    }

    pub fn note_gap(&self, at: CoarseInstant) {
        let mut log = self.log.lock();
        log.gap = LogMark { order: self.sequence.next(), at };
    }

    /// Whether none of the keys or tags was evicted after the mark, or within `lag` before it.
    pub fn are_untouched<'a>(&self, names: impl IntoIterator<Item = &'a Key>, mark: LogMark, lag: Duration) -> bool {
        let is_earlier = |event: &LogMark| {
            let is_within_lag =
                !lag.is_zero() && event.at != CoarseInstant::PAST && mark.at < event.at + lag + CoarseInstant::LAG;
            event.order <= mark.order && !is_within_lag
        };
        let log = self.log.lock();
        names.into_iter().all(|name| {
            let hash = xxh3_64(name.split_hidden().1.as_bytes());
            is_earlier(&log.gap) && log.newer.get(&hash).or(log.older.get(&hash)).is_none_or(is_earlier)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_tags_cost_nothing_until_the_log_has_forgotten_some() {
        let (log, now) = (EvictionLog::default(), CoarseInstant::now());
        let tags = |range: std::ops::Range<usize>| range.map(|n| Key::verbatim(&n.to_string())).collect::<Vec<_>>();
        let mark = log.mark(now);
        tags(50..150_000).iter().for_each(|tag| log.note(tag, now));
        assert!(log.are_untouched(&tags(0..50), mark, Duration::ZERO));
        assert!(!log.are_untouched(&tags(0..51), mark, Duration::ZERO));
        tags(150_000..210_000).iter().for_each(|tag| log.note(tag, now));
        assert!(!log.are_untouched(&tags(0..51), mark, Duration::ZERO));
    }
}
