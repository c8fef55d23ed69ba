use std::any::TypeId;
use std::sync::Arc;

use foldhash::HashMap;

use super::*;
use crate::base::CoarseInstant;
use crate::inputs::TagCells;
use crate::key::Key;
use crate::table::shard_lock::ShardLock;
use crate::table::{EntryType, Offer, ReadTime};

struct Fixture {
    table: Shard,
    hasher: SeedableRandomState,
}

fn entry_type() -> EntryType {
    EntryType::new(TypeId::of::<u64>(), &crate::function::Policy::new(), &[])
}

/// Of every length from a compact key's to beyond an inline key's.
fn key(id: usize) -> Key {
    Key::verbatim(&format!("{}{id}", "k".repeat(id % 100)))
}

fn entry(value: u64, weight: u32) -> Entry {
    let (value, tags) = (Some(Arc::new(value) as _), TagCells::default());
    Entry {
        dependencies: None,
        value,
        shortcut: None,
        entry_type: entry_type(),
        instance: None,
        fresh_until: CoarseInstant::NEVER,
        tags,
        weight,
        lifetime: None,
    }
}

impl Fixture {
    fn new(capacity: u64) -> Self {
        let hasher = SeedableRandomState::fixed();
        Self { table: Shard::new(capacity, hasher.clone()), hasher }
    }

    fn insert(&mut self, id: usize, value: u64, weight: u32) {
        self.table.insert(Hashed::new(&key(id), &self.hasher), entry(value, weight));
    }

    fn remove(&mut self, id: usize) {
        self.table.remove(Hashed::new(&key(id), &self.hasher));
    }

    fn read(&self, id: usize) -> Option<u64> {
        let (mut found, at) = (None, ReadTime { now: CoarseInstant::PAST, are_copies_coherent: true });
        self.table.get(Hashed::new(&key(id), &self.hasher))?.offer(
            at,
            &entry_type(),
            |_| true,
            |offer| {
                if let Offer::Value(value) = offer {
                    found = value.downcast_ref().copied();
                }
                true
            },
        );
        found
    }

    fn read_or_load(&mut self, id: usize) {
        if self.read(id).is_none() {
            self.insert(id, 0, 1000);
        }
    }
}

#[test]
fn with_room_for_all_it_is_a_map_as_it_grows_and_shrinks() {
    let (mut fixture, mut model, mut random) =
        (Fixture::new(u64::MAX), HashMap::default(), fastrand::Rng::with_seed(1));
    for step in 0..60_000 {
        let (id, is_growing) = (random.usize(..600), step / 5_000 % 2 == 0);
        if random.u8(..20) < if is_growing { 18 } else { 1 } {
            fixture.insert(id, step, 10);
            model.insert(id, step);
        } else {
            fixture.remove(id);
            model.remove(&id);
        }
        let other = random.usize(..600);
        assert_eq!([fixture.read(id), fixture.read(other)], [id, other].map(|id| model.get(&id).copied()));
        assert_eq!(fixture.table.size().0, model.len() as u64);
    }
    (0..600).for_each(|id| fixture.remove(id));
    assert_eq!(fixture.table.size(), (0, 0));
}

#[test]
fn when_full_it_keeps_its_capacity_and_gives_the_last_value_or_none() {
    const CAPACITY: u32 = 50_000;
    let (mut fixture, mut model) = (Fixture::new(CAPACITY.into()), HashMap::default());
    let mut random = fastrand::Rng::with_seed(2);
    for step in 0..60_000 {
        let id = random.usize(..300);
        match random.u8(..100) {
            0 => {
                fixture.insert(id, step, CAPACITY);
                model.remove(&id);
            }
            1..10 => {
                fixture.remove(id);
                model.remove(&id);
            }
            choice @ 10..40 => {
                fixture.insert(id, step, if choice == 10 { CAPACITY / 2 } else { random.u32(..500) });
                model.insert(id, step);
                assert_eq!(fixture.read(id), Some(step));
            }
            _ => assert!(fixture.read(id).is_none_or(|value| model.get(&id) == Some(&value))),
        }
        assert!(fixture.table.size().1 <= CAPACITY.into());
    }
    (0..300).for_each(|id| fixture.remove(id));
    assert_eq!(fixture.table.size(), (0, 0));
}

#[test]
fn a_scan_leaves_the_keys_in_use_even_those_just_rewritten() {
    let mut fixture = Fixture::new(1_400_000);
    (0..500).chain(0..500).chain(1_000..3_000).for_each(|id| fixture.read_or_load(id));
    for id in 0..100 {
        fixture.remove(id);
        fixture.read_or_load(id);
    }
    (3_000..20_000).for_each(|id| fixture.read_or_load(id));
    // A few can go, to a shared ghost or the limit on reinsertions.
    assert!((0..500).filter(|&id| fixture.read(id).is_some()).count() >= 490);
}

#[test]
fn new_keys_in_use_replace_the_old() {
    let mut fixture = Fixture::new(1_400_000);
    for first in [0, 1_000, 2_000] {
        (0..12).flat_map(|_| first..first + 800).for_each(|id| fixture.read_or_load(id));
        assert!((first..first + 800).filter(|&id| fixture.read(id).is_some()).count() > 760);
    }
}

#[test]
fn the_prefetch_follows_the_buckets_as_they_move() {
    let Fixture { table, hasher } = Fixture::new(u64::MAX);
    let shard = ShardLock::new(table);
    let check = |ids: std::ops::Range<usize>| {
        let is_prefetched = |&id: &usize| {
            let (key, table) = (key(id), shard.read());
            let key = Hashed::new(&key, &hasher);
            let home = shard.prefetch_hint.of_home(key.hash);
            [home, home.wrapping_add(1)].contains(&std::ptr::from_ref(table.get(key).unwrap()).cast())
        };
        assert!(ids.clone().filter(is_prefetched).count() > ids.len() * 3 / 4, "{ids:?}");
    };
    (0..5_000).for_each(|id| shard.write().insert(Hashed::new(&key(id), &hasher), entry(0, 1)));
    check(0..5_000);
    (500..5_000).for_each(|id| shard.write().remove(Hashed::new(&key(id), &hasher)));
    check(0..500);
}
