//! Slots by hash, in one array with linear probing. A general table reads a list of control bytes first, which
//! is one more wait for memory on each hit.

use std::sync::atomic::{AtomicUsize, Ordering};

use branches::prefetch_read_data;
use foldhash::fast::SeedableRandomState;

use super::slot::Slot;

const LEAST_SLOTS: usize = 8;
const NEAREST_CACHE: i32 = 0;

pub(super) struct Index {
    /// At most two thirds are taken, and none is free between a slot's home and its place.
    slots: Box<[Option<Slot>]>,
    len: usize,
    hasher: SeedableRandomState,
}

/// Where an index keeps its slots, for those who lack its lock. If it is out of date, a prefetch is wasted.
#[derive(Default)]
pub(super) struct Whereabouts {
    address: AtomicUsize,
    slots: AtomicUsize,
}

impl Whereabouts {
    pub fn follow(&self, index: &Index) {
        self.address.store(index.slots.as_ptr().addr(), Ordering::Relaxed);
        self.slots.store(index.slots.len(), Ordering::Relaxed);
    }

    /// Has the processor start to fetch the first two slots of a search, where most end.
    #[inline(always)]
    pub fn prefetch(&self, hash: u64) {
        let home = self.of_home(hash);
        prefetch_read_data::<_, NEAREST_CACHE>(home);
        prefetch_read_data::<_, NEAREST_CACHE>(home.wrapping_add(1));
    }

    #[inline(always)]
    pub fn of_home(&self, hash: u64) -> *const Option<Slot> {
        let first: *const Option<Slot> = std::ptr::without_provenance(self.address.load(Ordering::Relaxed));
        first.wrapping_add(home(hash, self.slots.load(Ordering::Relaxed)))
    }
}

impl Index {
    pub fn new(hasher: SeedableRandomState) -> Self {
        Self { slots: free_slots(0), len: 0, hasher }
    }

    pub fn hasher(&self) -> &SeedableRandomState {
        &self.hasher
    }

    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    fn home(&self, hash: u64) -> usize {
        home(hash, self.slots.len())
    }

    #[inline(always)]
    fn after(&self, place: usize) -> usize {
        if place + 1 == self.slots.len() { 0 } else { place + 1 }
    }

    /// The slot with its place, which holds until the next insertion or removal.
    #[inline(always)]
    pub fn find(&self, hash: u64, is_wanted: impl Fn(&Slot) -> bool) -> Option<(usize, &Slot)> {
        let mut place = self.home(hash);
        loop {
            let slot = self.slots.get(place)?.as_ref()?;
            if is_wanted(slot) {
                return Some((place, slot));
            }
            place = self.after(place);
        }
    }

    pub fn find_mut(&mut self, hash: u64, is_wanted: impl Fn(&Slot) -> bool) -> Option<(usize, &mut Slot)> {
        let (place, _) = self.find(hash, is_wanted)?;
        Some((place, self.slots[place].as_mut()?))
    }

    /// The index must not hold the slot's key.
    pub fn insert(&mut self, slot: Slot) {
        self.len += 1;
        self.fit();
        self.put(slot);
    }

    pub fn remove(&mut self, mut gap: usize) -> Option<Slot> {
        let removed = self.slots.get_mut(gap)?.take()?;
        let mut place = self.after(gap);
        while let Some(slot) = &self.slots[place] {
            let behind = |earlier: usize| (place + self.slots.len() - earlier) % self.slots.len();
            if behind(self.home(slot.label.hash(&self.hasher))) >= behind(gap) {
                self.slots.swap(gap, place);
                gap = place;
            }
            place = self.after(place);
        }
        self.len -= 1;
        self.fit();
        Some(removed)
    }

    fn put(&mut self, slot: Slot) {
        let mut place = self.home(slot.label.hash(&self.hasher));
        while self.slots[place].is_some() {
            place = self.after(place);
        }
        self.slots[place] = Some(slot);
    }

    /// It shrinks too, or many small values would leave their slots behind when a few large ones replace them.
    fn fit(&mut self) {
        if !(self.len * 3 / 2 + 1..=self.len * 5 / 2 + LEAST_SLOTS).contains(&self.slots.len()) {
            let old = std::mem::replace(&mut self.slots, free_slots(self.len * 2));
            old.into_iter().flatten().for_each(|slot| self.put(slot));
        }
    }
}

#[inline(always)]
fn home(hash: u64, slots: usize) -> usize {
    ((u128::from(hash) * slots as u128) >> 64) as usize
}

fn free_slots(count: usize) -> Box<[Option<Slot>]> {
    (0..count.max(LEAST_SLOTS)).map(|_| None).collect()
}
