//! Changes that Redis is still to hear of. Until it has, this process does not ask it about them.

use std::collections::VecDeque;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};

use foldhash::HashMap;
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
    /// Repeats of changes whose writes had no clear outcome, in order of time.
    repeats: VecDeque<(Moment, Change)>,
    has_replayer: bool,
}

impl Backlog {
    pub fn owe(&self, redis: &Redis, change: Change) {
        let mut state = self.state.write();
        let change = match change {
            change if state.owed.len() < CAPACITY || state.owed.contains_key(&change) => change,
            Change::Admit { filter, .. } => Change::DistrustFilter(filter),
            Change::Remove(_, key) => Change::ClearSlot(redis.slot(&key)),
            summary => summary,
        };
        state.serial += 1;
        let serial = state.serial;
        state.owed.insert(change, serial);
        self.has_debts.store(true, Ordering::SeqCst);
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
