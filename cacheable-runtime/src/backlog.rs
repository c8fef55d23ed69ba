//! Changes that Redis is still to hear of. Until it has, this process does not ask it about them.

use std::collections::VecDeque;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};

use foldhash::{HashMap, HashSet};
use parking_lot::RwLock;

use crate::clock::Moment;
use crate::key::Key;
use crate::redis::{Redis, Removal};

/// Past this many, changes are remembered only by their slot or filter.
const CAPACITY: usize = 100_000;

/// Every change is safe to deliver twice, late, or in any order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Change {
    Admit {
        filter: String,
        member: String,
    },
    Remove(Removal, Key),
    /// Stands for admits that overflowed: the filter must let everything through.
    DistrustFilter(String),
    /// Stands for removals that overflowed: all that the slot's node holds must go.
    ClearSlot(u16),
}

impl Change {
    pub fn removal(&self) -> Option<(Removal, &Key)> {
        if let Self::Remove(removal, key) = self { Some((*removal, key)) } else { None }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Admit { filter, member } => write!(formatter, "admit {member:?} to {filter}"),
            Self::Remove(Removal::Evict, key) => write!(formatter, "evict {key}"),
            Self::Remove(Removal::Expire, key) => write!(formatter, "expire {key}"),
            Self::Remove(Removal::Tag, key) => write!(formatter, "evict tag {key}"),
            Self::DistrustFilter(filter) => write!(formatter, "rebuild {filter}"),
            Self::ClearSlot(slot) => write!(formatter, "clear slot {slot}"),
        }
    }
}

#[derive(Default)]
pub(crate) struct Backlog {
    /// Spares readers the lock while nothing is owed.
    has_debts: AtomicBool,
    state: RwLock<State>,
}

#[derive(Default)]
struct State {
    /// With a serial number, since a change may be owed anew while its replay is on the way.
    owed: HashMap<Change, u64>,
    serial: u64,
    /// All removals of the writes that are owed in part. Until that part is delivered, a reader can build the others
    /// from it, so they are removed again with it.
    grouped: HashSet<Change>,
    /// Stands for those that overflowed.
    grouped_slots: HashSet<u16>,
    /// Repeats of changes whose writes had no clear outcome, in order of time.
    repeats: VecDeque<(Moment, Change)>,
    has_replayer: bool,
}

impl State {
    fn owe(&mut self, redis: &Redis, change: Change) {
        let change = match change {
            change if self.owed.len() < CAPACITY || self.owed.contains_key(&change) => change,
            Change::Admit { filter, .. } => Change::DistrustFilter(filter),
            Change::Remove(_, key) => Change::ClearSlot(redis.slot(&key)),
            summary => summary,
        };
        self.serial += 1;
        self.owed.insert(change, self.serial);
    }
}

impl Backlog {
    /// `group` is all changes of the write that the `failed` ones are part of.
    pub fn owe(&self, redis: &Redis, failed: &[&Change], group: &[Change]) {
        let mut state = self.state.write();
        failed.iter().for_each(|&change| state.owe(redis, change.clone()));
        self.has_debts.store(true, Ordering::SeqCst);
        if group.iter().filter_map(Change::removal).nth(1).is_none() {
            return;
        }
        for change in group {
            let Some((_, key)) = change.removal() else { continue };
            if state.grouped.len() < CAPACITY {
                state.grouped.insert(change.clone());
            } else if !state.grouped.contains(change) {
                state.grouped_slots.insert(redis.slot(key));
            }
        }
    }

    pub fn is_grouped(&self, change: &Change) -> bool {
        self.state.read().grouped.contains(change)
    }

    pub fn grouped(&self) -> Vec<Change> {
        self.state.read().grouped.iter().cloned().collect()
    }

    /// Forgets the groups once none of them is owed anything. `cleared` are slots that have just been cleared.
    pub fn release_groups(&self, redis: &Redis, cleared: &HashSet<u16>) {
        let mut state = self.state.write();
        let is_awaited = |change: &Change| matches!(change, Change::ClearSlot(_)) || state.grouped.contains(change);
        if state.grouped.is_empty() || state.owed.keys().any(is_awaited) {
            return;
        }
        state.grouped = HashSet::default();
        for slot in std::mem::take(&mut state.grouped_slots).into_iter().filter(|slot| !cleared.contains(slot)) {
            state.owe(redis, Change::ClearSlot(slot));
            self.has_debts.store(true, Ordering::SeqCst);
        }
    }

    /// When the list is full, its oldest is given back to be delivered early.
    pub fn repeat_at(&self, due: Moment, change: Change) -> Option<Change> {
        let mut state = self.state.write();
        state.repeats.push_back((due, change));
        if state.repeats.len() > CAPACITY { state.repeats.pop_front().map(|(_, change)| change) } else { None }
    }

    pub fn take_repeats(&self, until: Moment) -> Vec<Change> {
        let mut state = self.state.write();
        let due = state.repeats.iter().take_while(|(due, _)| *due <= until).count();
        state.repeats.drain(..due).map(|(_, change)| change).collect()
    }

    #[inline]
    pub fn blocks(&self, redis: &Redis, key: &Key, tags: &[Key]) -> bool {
        self.has_debts.load(Ordering::SeqCst) && {
            let owed = &self.state.read().owed;
            let is_owed = |removals: &[Removal], key: &Key| {
                owed.contains_key(&Change::ClearSlot(redis.slot(key)))
                    || removals.iter().any(|&removal| owed.contains_key(&Change::Remove(removal, key.clone())))
            };
            is_owed(&[Removal::Evict, Removal::Expire], key) || tags.iter().any(|tag| is_owed(&[Removal::Tag], tag))
        }
    }

    pub fn owes_admit(&self, filter: &str, member: &str) -> bool {
        self.has_debts.load(Ordering::SeqCst) && {
            let owed = &self.state.read().owed;
            owed.contains_key(&Change::DistrustFilter(filter.to_owned()))
                || owed.contains_key(&Change::Admit { filter: filter.to_owned(), member: member.to_owned() })
        }
    }

    pub fn debts(&self, is_wanted: impl Fn(&Change) -> bool) -> Vec<(Change, u64)> {
        let state = self.state.read();
        state
            .owed
            .iter()
            .filter(|(change, _)| is_wanted(change))
            .map(|(change, serial)| (change.clone(), *serial))
            .collect()
    }

    pub fn settle(&self, change: &Change, serial: u64) {
        let mut state = self.state.write();
        if state.owed.get(change) == Some(&serial) {
            state.owed.remove(change);
        }
        if state.owed.is_empty() {
            state.owed.shrink_to_fit();
            self.has_debts.store(false, Ordering::SeqCst);
        }
    }

    pub fn len(&self) -> usize {
        self.state.read().owed.len()
    }

    /// True if the caller is to start the task that replays.
    pub fn hire_replayer(&self) -> bool {
        !std::mem::replace(&mut self.state.write().has_replayer, true)
    }

    /// True if nothing is left, and the task that replays is to end.
    pub fn dismiss_replayer(&self) -> bool {
        let mut state = self.state.write();
        state.has_replayer = !(state.owed.is_empty() && state.repeats.is_empty());
        !state.has_replayer
    }
}
