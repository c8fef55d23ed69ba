//! Invalidations that the store has not confirmed.

use std::collections::VecDeque;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};

use foldhash::{HashMap, HashSet};
use parking_lot::RwLock;

use crate::key::Key;
use crate::store::{Removal, Store};
use crate::time::CoarseInstant;

/// Past this many, invalidations are remembered only by their slot or filter.
const CAPACITY: usize = 100_000;

/// Each is safe to deliver twice, late, or in any order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Invalidation {
    /// Adds a member to a filter.
    Admit {
        filter: String,
        member: String,
    },
    Remove(Removal, Key),
    /// Stands for admits that overflowed: the filter must let everything through.
    ResetFilter(String),
    /// Stands for removals that overflowed: all that the slot's server holds must go.
    ClearSlot(u16),
}

impl Invalidation {
    pub fn removal(&self) -> Option<(Removal, &Key)> {
        if let Self::Remove(removal, key) = self { Some((*removal, key)) } else { None }
    }
}

impl fmt::Display for Invalidation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Admit { filter, member } => write!(formatter, "admit {member:?} to {filter}"),
            Self::Remove(removal, key) => write!(formatter, "{} {key}", removal.name()),
            Self::ResetFilter(filter) => write!(formatter, "rebuild {filter}"),
            Self::ClearSlot(slot) => write!(formatter, "clear slot {slot}"),
        }
    }
}

pub(super) struct RetryQueue {
    store: Store,
    /// Spares readers the lock while the queue is empty.
    has_pending: AtomicBool,
    lists: RwLock<Lists>,
}

#[derive(Default)]
struct Lists {
    /// With a serial number, since an invalidation can fail anew while its retry is on the way.
    pending: HashMap<Invalidation, u64>,
    last_serial: u64,
    /// All removals of the writes that failed in part, with serial numbers for their order.
    group_members: HashMap<Invalidation, u64>,
    /// Stands for the members that overflowed.
    group_slots: HashSet<u16>,
    /// Repeats for writes that had no clear outcome, in order of time.
    repeats: VecDeque<(CoarseInstant, Invalidation)>,
    has_worker: bool,
}

/// An entry of the queue as it was when it was listed.
pub(super) struct Pending {
    pub invalidation: Invalidation,
    /// Its write had other removals too.
    pub is_grouped: bool,
    serial: u64,
}

impl Lists {
    fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }
}

impl RetryQueue {
    pub fn new(store: Store) -> Self {
        Self { store, has_pending: AtomicBool::new(false), lists: RwLock::default() }
    }

    /// `write` is all invalidations of the write that the `failed` ones are part of.
    pub fn push(&self, failed: &[&Invalidation], write: &[Invalidation]) {
        let mut lists = self.lists.write();
        failed.iter().for_each(|&invalidation| self.insert(&mut lists, invalidation.clone()));
        if write.iter().filter_map(Invalidation::removal).count() < 2 {
            return;
        }
        for member in write {
            let Some((_, key)) = member.removal() else { continue };
            if lists.group_members.len() < CAPACITY {
                let serial = lists.next_serial();
                lists.group_members.insert(member.clone(), serial);
            } else if !lists.group_members.contains_key(member) {
                lists.group_slots.insert(self.store.slot(key));
            }
        }
    }

    fn insert(&self, lists: &mut Lists, invalidation: Invalidation) {
        let invalidation = match invalidation {
            one if lists.pending.len() < CAPACITY || lists.pending.contains_key(&one) => one,
            Invalidation::Admit { filter, .. } => Invalidation::ResetFilter(filter),
            Invalidation::Remove(_, key) => Invalidation::ClearSlot(self.store.slot(&key)),
            summary => summary,
        };
        let serial = lists.next_serial();
        lists.pending.insert(invalidation, serial);
        self.has_pending.store(true, Ordering::SeqCst);
    }

    /// Oldest first.
    pub fn pending(&self, is_wanted: impl Fn(&Invalidation) -> bool) -> Vec<Pending> {
        let lists = self.lists.read();
        let wanted = lists.pending.iter().filter(|(invalidation, _)| is_wanted(invalidation));
        let mut pending: Vec<Pending> = wanted
            .map(|(one, &serial)| Pending {
                invalidation: one.clone(),
                is_grouped: lists.group_members.contains_key(one),
                serial,
            })
            .collect();
        drop(lists);
        pending.sort_unstable_by_key(|pending| pending.serial);
        pending
    }

    /// Takes it off the queue, unless it has failed again since it was listed.
    pub fn acknowledge(&self, delivered: &Pending) {
        let mut lists = self.lists.write();
        if lists.pending.get(&delivered.invalidation) == Some(&delivered.serial) {
            lists.pending.remove(&delivered.invalidation);
        }
        if lists.pending.is_empty() {
            lists.pending.shrink_to_fit();
            self.has_pending.store(false, Ordering::SeqCst);
        }
    }

    pub fn len(&self) -> usize {
        self.lists.read().pending.len()
    }

    /// The delivered removals of a write that failed in part count too. Another process may have refilled those entries
    /// from one that is still there.
    #[inline]
    pub fn has_removal_of(&self, key: &Key, tags: &[Key]) -> bool {
        self.has_pending.load(Ordering::SeqCst) && {
            let lists = self.lists.read();
            let is_listed =
                |one: Invalidation| lists.pending.contains_key(&one) || lists.group_members.contains_key(&one);
            let has = |removals: &[Removal], key: &Key| {
                let slot = self.store.slot(key);
                is_listed(Invalidation::ClearSlot(slot))
                    || lists.group_slots.contains(&slot)
                    || removals.iter().any(|&removal| is_listed(Invalidation::Remove(removal, key.clone())))
            };
            has(&[Removal::Evict, Removal::Expire], key) || tags.iter().any(|tag| has(&[Removal::Tag], tag))
        }
    }

    pub fn has_admit(&self, filter: &str, member: &str) -> bool {
        self.has_pending.load(Ordering::SeqCst) && {
            let pending = &self.lists.read().pending;
            pending.contains_key(&Invalidation::ResetFilter(filter.to_owned()))
                || pending.contains_key(&Invalidation::Admit { filter: filter.to_owned(), member: member.to_owned() })
        }
    }

    /// Oldest first.
    pub fn group_members(&self) -> Vec<Invalidation> {
        let mut members: Vec<_> =
            self.lists.read().group_members.iter().map(|(one, &serial)| (serial, one.clone())).collect();
        members.sort_unstable_by_key(|(serial, _)| *serial);
        members.into_iter().map(|(_, member)| member).collect()
    }

    /// Forgets the members once none of them is pending. `cleared` are slots that have just been cleared.
    pub fn forget_delivered_groups(&self, cleared: &HashSet<u16>) {
        let mut lists = self.lists.write();
        let is_awaited =
            |one: &Invalidation| matches!(one, Invalidation::ClearSlot(_)) || lists.group_members.contains_key(one);
        if lists.group_members.is_empty() || lists.pending.keys().any(is_awaited) {
            return;
        }
        lists.group_members = HashMap::default();
        for &slot in std::mem::take(&mut lists.group_slots).difference(cleared) {
            self.insert(&mut lists, Invalidation::ClearSlot(slot));
        }
    }

    /// When the list is full, it gives back its oldest to be delivered early.
    pub fn repeat_at(&self, due: CoarseInstant, invalidation: Invalidation) -> Option<Invalidation> {
        let repeats = &mut self.lists.write().repeats;
        repeats.push_back((due, invalidation));
        if repeats.len() > CAPACITY { repeats.pop_front().map(|(_, oldest)| oldest) } else { None }
    }

    pub fn take_repeats(&self, until: CoarseInstant) -> Vec<Invalidation> {
        let repeats = &mut self.lists.write().repeats;
        let due = repeats.iter().take_while(|(due, _)| *due <= until).count();
        repeats.drain(..due).map(|(_, invalidation)| invalidation).collect()
    }

    /// True if the caller is to start the task that retries.
    pub fn try_start_worker(&self) -> bool {
        !std::mem::replace(&mut self.lists.write().has_worker, true)
    }

    /// True if nothing is left, and that task is to end.
    pub fn stop_worker_if_idle(&self) -> bool {
        let mut lists = self.lists.write();
        lists.has_worker = !(lists.pending.is_empty() && lists.repeats.is_empty());
        !lists.has_worker
    }
}
