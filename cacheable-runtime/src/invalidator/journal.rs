//! The invalidations that the store has confirmed lately. A server that goes back in time has lost some of them.

use std::collections::VecDeque;

use parking_lot::Mutex;

use super::Invalidation;
use crate::time::{Clock, CoarseInstant, millis};

/// Past this many, the oldest are forgotten. A loss that reaches back to them then costs the whole cache.
const CAPACITY: usize = 100_000;

/// A position is a time on this process's clock, in milliseconds.
pub(crate) struct Journal {
    lists: Mutex<Lists>,
    clock: Clock,
    started: u64,
}

#[derive(Default)]
struct Lists {
    /// Oldest first.
    confirmed: VecDeque<(u64, Invalidation)>,
    /// Nothing up to this position can be replayed.
    forgotten: u64,
}

impl Journal {
    pub fn new(clock: Clock) -> Self {
        Self { lists: Mutex::default(), clock, started: position_on(clock) }
    }

    pub fn position(&self) -> u64 {
        position_on(self.clock)
    }

    pub(super) fn note(&self, invalidation: Invalidation) {
        let mut lists = self.lists.lock();
        lists.confirmed.push_back((self.position(), invalidation));
        if lists.confirmed.len() > CAPACITY
            && let Some((position, _)) = lists.confirmed.pop_front()
        {
            lists.forgotten = lists.forgotten.max(position);
        }
    }

    /// For a clear, which is too large to replay.
    pub(super) fn note_unrepeatable(&self) {
        self.lists.lock().forgotten = self.position();
    }

    pub fn forget_until(&self, position: u64) {
        let mut lists = self.lists.lock();
        lists.forgotten = lists.forgotten.max(position);
        let count = lists.confirmed.partition_point(|(at, _)| *at <= position);
        lists.confirmed.drain(..count);
        if lists.confirmed.is_empty() {
            lists.confirmed.shrink_to_fit();
        }
    }

    /// What was confirmed from this position on, or else since the start. Also says whether that is all of it.
    pub fn since(&self, position: Option<u64>) -> (Vec<Invalidation>, bool) {
        let (lists, position) = (self.lists.lock(), position.unwrap_or(self.started));
        let later = lists.confirmed.iter().filter(|(at, _)| *at >= position);
        (later.map(|(_, invalidation)| invalidation.clone()).collect(), lists.forgotten < position)
    }
}

fn position_on(clock: Clock) -> u64 {
    millis(clock.now().since(CoarseInstant::PAST))
}
