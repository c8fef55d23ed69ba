//! What a local hit needs of the view, in words that it can read without a lock.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use foldhash::quality::FixedState;

use super::FollowStatus;
use super::view::View;
use crate::base::{AtomicInstant, CoarseInstant};

#[derive(Default)]
pub(super) struct Summary {
    current_until: AtomicInstant,
    connections: AtomicU32,
    generation: AtomicU64,
}

impl FollowStatus {
    /// Call it after each change of the view, before its lock is freed.
    pub(super) fn summarize(&self, view: &View) {
        let Summary { current_until, connections, generation } = &self.summary;
        let has_neighbours = view.record.as_ref().map(|record| record.has_neighbours);
        generation.store(FixedState::default().hash_one((view.answers_taken, has_neighbours)), Ordering::SeqCst);
        let until = view.complete_at + self.config.max_lag - CoarseInstant::LAG;
        // A reader goes the other way, so the new connections come with the new time, and that with its tokens.
        current_until.set(if self.is_current(view) { until } else { CoarseInstant::PAST });
        connections.store(view.connections, Ordering::SeqCst);
    }

    /// A number that looks random, and changes whenever a function's tokens may have.
    #[inline]
    pub fn generation(&self) -> u64 {
        self.summary.generation.load(Ordering::SeqCst)
    }

    /// `None` unless entries may be used.
    #[inline]
    pub fn current_generation(&self, now: CoarseInstant) -> Option<u64> {
        let is_current = self.summary.connections.load(Ordering::SeqCst) == self.store.connections()
            && now < self.summary.current_until.get();
        is_current.then(|| self.generation())
    }
}
