//! The invalidations that the store has confirmed lately. A server that goes back in time has lost some of them.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;

use super::Invalidation;
use crate::base::{Clock, CoarseInstant, millis};

/// Past this many, the oldest are forgotten. A loss that reaches back to them then costs the whole cache.
const CAPACITY: usize = 100_000;

/// A position is a time on this process's clock, in milliseconds.
pub(crate) struct Journal {
    lists: Mutex<Lists>,
    clock: Clock,
    started: u64,
    hold_time: u64,
}

#[derive(Default)]
struct Lists {
    /// Oldest first.
    confirmed: VecDeque<(u64, Invalidation)>,
    /// The holds among them, which are needed for as long as they last.
    holds: VecDeque<(u64, Invalidation)>,
    /// Nothing up to this position can be replayed.
    forgotten: u64,
}

impl Journal {
    pub fn new(clock: Clock, hold_time: Duration) -> Self {
        Self { lists: Mutex::default(), clock, started: position_on(clock), hold_time: millis(hold_time) }
    }

    pub fn position(&self) -> u64 {
        position_on(self.clock)
    }

    pub(super) fn note(&self, invalidation: Invalidation) {
        let mut lists = self.lists.lock();
        if matches!(invalidation, Invalidation::Hold(..)) {
            if lists.holds.len() == CAPACITY {
                lists.holds.pop_front();
            }
            lists.holds.push_back((self.position(), invalidation.clone()));
        }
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
        drop_until(&mut lists.confirmed, position);
        drop_until(&mut lists.holds, self.position().saturating_sub(self.hold_time));
    }

    /// The holds that have yet to end.
    pub fn holds(&self) -> Vec<Invalidation> {
        self.lists.lock().holds.iter().map(|(_, hold)| hold.clone()).collect()
    }

    /// What was confirmed from this position on, or else since the start. Also says whether that is all of it.
    pub fn since(&self, position: Option<u64>) -> (Vec<Invalidation>, bool) {
        let (lists, position) = (self.lists.lock(), position.unwrap_or(self.started));
        let later = lists.confirmed.iter().filter(|(at, _)| *at >= position);
        (later.map(|(_, invalidation)| invalidation.clone()).collect(), lists.forgotten < position)
    }
}

fn drop_until(list: &mut VecDeque<(u64, Invalidation)>, position: u64) {
    list.drain(..list.partition_point(|(at, _)| *at <= position));
    if list.is_empty() {
        list.shrink_to_fit();
    }
}

fn position_on(clock: Clock) -> u64 {
    millis(clock.now().since(CoarseInstant::PAST))
}
