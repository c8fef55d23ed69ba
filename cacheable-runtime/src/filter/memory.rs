//! A filter's members in a cache without Redis.

use std::time::Duration;

use fastbloom::BloomFilter;
use foldhash::HashMap;
use parking_lot::RwLock;

use super::FilterStatus;
use super::layout::Layout;
use crate::clock::Moment;

#[derive(Default)]
pub(super) struct MemoryFilter(RwLock<State>);

#[derive(Default)]
struct State {
    live: Option<Generation>,
    rebuilds: usize,
    /// The changes since the oldest rebuild under way began.
    journal: HashMap<u64, bool>,
}

struct Generation {
    set: Set,
    built_at: Moment,
    members: u64,
    capacity: u64,
}

enum Set {
    Bloom(BloomFilter),
    /// By the id's upper bits, a bit for each of 64 ids.
    Words(HashMap<u64, u64>),
}

/// Keeps the journal open.
pub(super) struct Rebuild<'a>(&'a MemoryFilter);

impl Generation {
    fn contains(&self, code: u64) -> bool {
        match &self.set {
            Set::Bloom(bloom) => bloom.contains(&code),
            Set::Words(words) => words.get(&(code >> 6)).is_some_and(|word| word >> (code & 63) & 1 == 1),
        }
    }

    fn change(&mut self, code: u64, is_present: bool) {
        if self.contains(code) == is_present {
            return;
        }
        match &mut self.set {
            Set::Bloom(bloom) => drop(bloom.insert(&code)),
            Set::Words(words) => {
                let word = words.entry(code >> 6).or_default();
                *word ^= 1 << (code & 63);
                if *word == 0 {
                    words.remove(&(code >> 6));
                }
            }
        }
        self.members = self.members.saturating_add_signed(if is_present { 1 } else { -1 });
    }
}

impl MemoryFilter {
    pub fn may_contain(&self, code: u64, max_age: Duration) -> bool {
        self.0.read().live.as_ref().is_none_or(|live| live.built_at.elapsed() >= max_age || live.contains(code))
    }

    pub fn change(&self, code: u64, is_present: bool) {
        let mut state = self.0.write();
        if let Some(live) = &mut state.live {
            live.change(code, is_present);
        }
        if state.rebuilds > 0 {
            state.journal.insert(code, is_present);
        }
    }

    pub fn status(&self, max_age: Duration) -> FilterStatus {
        let status = |live: &Generation| {
            let age = live.built_at.elapsed();
            FilterStatus { is_ready: age < max_age, age, members: live.members, capacity: live.capacity }
        };
        self.0.read().live.as_ref().map(status).unwrap_or_default()
    }

    pub fn begin_rebuild(&self) -> Rebuild<'_> {
        self.0.write().rebuilds += 1;
        Rebuild(self)
    }
}

impl Rebuild<'_> {
    pub fn finish(self, layout: Layout, shards: &[Vec<u64>]) {
        let set = match layout {
            Layout::Bloom { capacity, rate } => {
                Set::Bloom(BloomFilter::with_false_pos(rate).expected_items(capacity as usize))
            }
            Layout::Bitmap => Set::Words(HashMap::default()),
        };
        let mut next = Generation { set, built_at: Moment::now(), members: 0, capacity: layout.capacity() };
        shards.iter().flatten().for_each(|&code| next.change(code, true));
        next.members = shards.iter().map(|shard| shard.len() as u64).sum();
        let mut state = self.0.0.write();
        state.journal.iter().for_each(|(&code, &is_present)| next.change(code, is_present));
        state.live = Some(next);
    }
}

impl Drop for Rebuild<'_> {
    fn drop(&mut self) {
        let mut state = self.0.0.write();
        state.rebuilds -= 1;
        if state.rebuilds == 0 {
            state.journal = HashMap::default();
        }
    }
}
