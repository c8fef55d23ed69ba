//! A filter's members in memory.

use std::time::Duration;

use fastbloom::BloomFilter;
use foldhash::HashMap;
use parking_lot::RwLock;

use crate::base::{CoarseInstant, Error};
use crate::store::filter_layout::{FilterStatus, Layout, Members};
use crate::store::types::Membership;

#[derive(Default)]
pub(crate) struct MemoryFilter(RwLock<State>);

#[derive(Default)]
struct State {
    live: Option<Generation>,
    rebuilds: usize,
    /// A rebuild from before a reset may lack what the reset stands for.
    resets: u64,
    /// The changes since the oldest rebuild under way began.
    journal: HashMap<u64, bool>,
}

struct Generation {
    set: Set,
    built_at: CoarseInstant,
    members: u64,
    capacity: u64,
}

enum Set {
    Bloom(BloomFilter),
    /// By the id's upper bits, a bit for each of 64 ids.
    Words(HashMap<u64, u64>),
}

/// Keeps the journal open.
struct Rebuild<'a>(&'a MemoryFilter);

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

    pub fn change(&self, code: u64, change: Membership) {
        let is_present = change == Membership::Add;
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

    pub fn reset(&self) {
        let mut state = self.0.write();
        state.live = None;
        state.resets += 1;
    }

    pub async fn rebuild(
        &self,
        layout: Layout,
        members: impl Future<Output = Result<Members, Error>>,
    ) -> Result<Option<u64>, Error> {
        self.0.write().rebuilds += 1;
        let rebuild = Rebuild(self);
        let resets = self.0.read().resets;
        let members = members.await?;
        let is_kept = rebuild.finish(layout.grown_for(members.count()), &members.by_shard, resets);
        Ok(is_kept.then_some(members.count() as u64))
    }
}

impl Rebuild<'_> {
    fn finish(self, layout: Layout, shards: &[Vec<u64>], resets: u64) -> bool {
        let set = match layout {
            Layout::Bloom { capacity, rate } => {
                Set::Bloom(BloomFilter::with_false_pos(rate).expected_items(capacity as usize))
            }
            Layout::Bitmap => Set::Words(HashMap::default()),
        };
        let mut next = Generation { set, built_at: CoarseInstant::now(), members: 0, capacity: layout.capacity() };
        shards.iter().flatten().for_each(|&code| next.change(code, true));
        next.members = shards.iter().map(|shard| shard.len() as u64).sum();
        let mut state = self.0.0.write();
        state.journal.iter().for_each(|(&code, &is_present)| next.change(code, is_present));
        let is_kept = state.resets == resets;
        if is_kept {
            state.live = Some(next);
        }
        is_kept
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
