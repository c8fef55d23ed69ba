use std::any::TypeId;
use std::sync::Arc;

use super::*;
use crate::local::shard::Shard;
use crate::local::{Kind, Occasion, Offer, TagCells};

struct Subject {
    table: Table,
    hasher: SeedableRandomState,
}

fn kind() -> Kind {
    Kind::new(TypeId::of::<u64>(), 0, &[])
}

/// Of every length from a label's to beyond an inline key's.
fn key(id: usize) -> Key {
    Key::verbatim(&format!("{}{id}", "k".repeat(id % 100)))
}

fn entry(value: u64, weight: u32) -> Entry {
    let (value, tags) = (Some(Arc::new(value) as _), TagCells::default());
    Entry {
        value,
        shortcut: None,
        kind: kind(),
        instance: None,
        fresh_until: Moment::NEVER,
        tags,
        weight,
        original: None,
    }
}

impl Subject {
    fn new(capacity: u64) -> Self {
        let hasher = SeedableRandomState::fixed();
        Self { table: Table::new(capacity, hasher.clone(), Tick::default()), hasher }
    }

    fn insert(&mut self, id: usize, value: u64, weight: u32) {
        self.table.insert(Hashed::new(&key(id), &self.hasher), entry(value, weight));
    }

    fn remove(&mut self, id: usize) {
        self.table.remove(Hashed::new(&key(id), &self.hasher));
    }

    fn read(&self, id: usize) -> Option<u64> {
        let (mut found, at) = (None, Occasion { now: Moment::PAST, is_heard: true });
        self.table.get(Hashed::new(&key(id), &self.hasher))?.offer(
            at,
            &kind(),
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
    let (mut subject, mut model, mut random) =
        (Subject::new(u64::MAX), HashMap::default(), fastrand::Rng::with_seed(1));
    for step in 0..60_000 {
        let (id, is_growing) = (random.usize(..600), step / 5_000 % 2 == 0);
        if random.u8(..20) < if is_growing { 18 } else { 1 } {
            subject.insert(id, step, 10);
            model.insert(id, step);
        } else {
            subject.remove(id);
            model.remove(&id);
        }
        let other = random.usize(..600);
        assert_eq!([subject.read(id), subject.read(other)], [id, other].map(|id| model.get(&id).copied()));
        assert_eq!(subject.table.size().0, model.len() as u64);
    }
    (0..600).for_each(|id| subject.remove(id));
    assert_eq!(subject.table.size(), (0, 0));
}

#[test]
fn when_full_it_keeps_its_capacity_and_gives_the_last_value_or_none() {
    const CAPACITY: u32 = 50_000;
    let (mut subject, mut model) = (Subject::new(CAPACITY.into()), HashMap::default());
    let mut random = fastrand::Rng::with_seed(2);
    for step in 0..60_000 {
        let id = random.usize(..300);
        match random.u8(..100) {
            0 => {
                subject.insert(id, step, CAPACITY);
                model.remove(&id);
            }
            1..10 => {
                subject.remove(id);
                model.remove(&id);
            }
            choice @ 10..40 => {
                subject.insert(id, step, if choice == 10 { CAPACITY / 2 } else { random.u32(..500) });
                model.insert(id, step);
                assert_eq!(subject.read(id), Some(step));
            }
            _ => assert!(subject.read(id).is_none_or(|value| model.get(&id) == Some(&value))),
        }
        assert!(subject.table.size().1 <= CAPACITY.into());
    }
    (0..300).for_each(|id| subject.remove(id));
    assert_eq!(subject.table.size(), (0, 0));
}

#[test]
fn a_scan_leaves_the_keys_in_use_even_those_just_rewritten() {
    let mut subject = Subject::new(1_400_000);
    (0..500).chain(0..500).chain(1_000..3_000).for_each(|id| subject.read_or_load(id));
    for id in 0..100 {
        subject.remove(id);
        subject.read_or_load(id);
    }
    (3_000..20_000).for_each(|id| subject.read_or_load(id));
    // A few can go, to a shared ghost or the limit on reprieves.
    assert!((0..500).filter(|&id| subject.read(id).is_some()).count() >= 490);
}

#[test]
fn new_keys_in_use_replace_the_old() {
    let mut subject = Subject::new(1_400_000);
    for first in [0, 1_000, 2_000] {
        (0..12).flat_map(|_| first..first + 800).for_each(|id| subject.read_or_load(id));
        assert!((first..first + 800).filter(|&id| subject.read(id).is_some()).count() > 760);
    }
}

#[test]
fn the_prefetch_follows_the_slots_as_they_move() {
    let Subject { table, hasher } = Subject::new(u64::MAX);
    let shard = Shard::new(table);
    let check = |ids: std::ops::Range<usize>| {
        let is_prefetched = |&id: &usize| {
            let (key, table) = (key(id), shard.read());
            let key = Hashed::new(&key, &hasher);
            let home = shard.whereabouts.of_home(key.hash);
            [home, home.wrapping_add(1)].contains(&std::ptr::from_ref(table.get(key).unwrap()).cast())
        };
        assert!(ids.clone().filter(is_prefetched).count() > ids.len() * 3 / 4, "{ids:?}");
    };
    (0..5_000).for_each(|id| shard.write().insert(Hashed::new(&key(id), &hasher), entry(0, 1)));
    check(0..5_000);
    (500..5_000).for_each(|id| drop(shard.write().remove(Hashed::new(&key(id), &hasher))));
    check(0..500);
}
