//! Invalidations that the store has not confirmed.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};

use foldhash::HashMap;
use parking_lot::RwLock;
use xxhash_rust::xxh3::xxh3_64;

use crate::base::CoarseInstant;
use crate::key::{Key, plain_name};
use crate::store::{Removal, Store};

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
    /// Lets a member through the filter of every namespace, for as long as one of them can lack it.
    AdmitEverywhere {
        filter: String,
        member: String,
    },
    Remove(Removal, Key),
    /// The same for a write that is yet to commit. What is loaded meanwhile is short-lived.
    Hold(Removal, Key),
    /// Stands for admits that overflowed: the filter must let everything through.
    ResetFilter(String),
    /// Stands for removals that overflowed: all that the slot's server holds must go.
    ClearSlot(u16),
}

impl Invalidation {
    pub fn removal(&self) -> Option<(Removal, &Key)> {
        if let Self::Remove(removal, key) | Self::Hold(removal, key) = self { Some((*removal, key)) } else { None }
    }

    /// For a write in a transaction.
    pub fn uncommitted(self) -> Self {
        if let Self::Remove(removal, key) = self { Self::Hold(removal, key) } else { self }
    }
}

impl fmt::Display for Invalidation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Admit { filter, member } => write!(formatter, "admit {member:?} to {filter}"),
            Self::AdmitEverywhere { filter, member } => {
                write!(formatter, "admit {member:?} to {filter} in all namespaces")
            }
            Self::Remove(removal, key) | Self::Hold(removal, key) => write!(formatter, "{} {key}", removal.name()),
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
    /// How many pending removals name each key or tag, by its hash.
    names: HashMap<u64, usize>,
    /// Repeats for writes that had no clear outcome, in order of time.
    repeats: VecDeque<(CoarseInstant, Invalidation)>,
    has_worker: bool,
}

/// An entry of the queue as it was when it was listed.
pub(super) struct Pending {
    pub invalidation: Invalidation,
    serial: u64,
}

fn hash_of(name: &Key) -> u64 {
    xxh3_64(name.as_bytes())
}

impl RetryQueue {
    pub fn new(store: Store) -> Self {
        Self { store, has_pending: AtomicBool::new(false), lists: RwLock::default() }
    }

    pub fn push(&self, failed: &[&Invalidation]) {
        let lists = &mut *self.lists.write();
        for &invalidation in failed {
            let invalidation = match invalidation.clone() {
                one if lists.pending.len() < CAPACITY || lists.pending.contains_key(&one) => one,
                Invalidation::Admit { filter, .. } => Invalidation::ResetFilter(filter),
                Invalidation::Remove(_, key) | Invalidation::Hold(_, key) => {
                    Invalidation::ClearSlot(self.store.slot(&key))
                }
                Invalidation::AdmitEverywhere { .. } if lists.pending.len() >= 2 * CAPACITY => continue,
                other => other,
            };
            let name = invalidation.removal().map(|(_, key)| hash_of(key));
            lists.last_serial += 1;
            if lists.pending.insert(invalidation, lists.last_serial).is_none()
                && let Some(name) = name
            {
                *lists.names.entry(name).or_default() += 1;
            }
        }
        self.has_pending.store(true, Ordering::SeqCst);
    }

    /// Oldest first.
    pub fn pending(&self, is_wanted: impl Fn(&Invalidation) -> bool) -> Vec<Pending> {
        let lists = self.lists.read();
        let wanted = lists.pending.iter().filter(|(invalidation, _)| is_wanted(invalidation));
        let mut pending: Vec<Pending> =
            wanted.map(|(one, &serial)| Pending { invalidation: one.clone(), serial }).collect();
        drop(lists);
        pending.sort_unstable_by_key(|pending| pending.serial);
        pending
    }

    /// Takes it off the queue, unless it has failed again since it was listed.
    pub fn acknowledge(&self, delivered: &Pending) {
        let mut lists = self.lists.write();
        if lists.pending.get(&delivered.invalidation) == Some(&delivered.serial) {
            lists.pending.remove(&delivered.invalidation);
            if let Some((_, key)) = delivered.invalidation.removal()
                && let Entry::Occupied(mut count) = lists.names.entry(hash_of(key))
            {
                *count.get_mut() -= 1;
                if *count.get() == 0 {
                    count.remove();
                }
            }
        }
        if lists.pending.is_empty() {
            lists.pending.shrink_to_fit();
            lists.names.shrink_to_fit();
            self.has_pending.store(false, Ordering::SeqCst);
        }
    }

    pub fn len(&self) -> usize {
        self.lists.read().pending.len()
    }

    #[inline]
    pub fn has_pending(&self) -> bool {
        self.has_pending.load(Ordering::SeqCst)
    }

    /// Whether a pending removal may reach any of these keys or tags.
    #[inline]
    pub fn has_removal_of<'a>(&self, mut names: impl Iterator<Item = &'a Key>) -> bool {
        self.has_pending() && {
            let lists = self.lists.read();
            names.any(|name| {
                let (_, subject) = name.split_hidden();
                lists.names.contains_key(&hash_of(&subject))
                    || lists.pending.contains_key(&Invalidation::ClearSlot(self.store.slot(&subject)))
            })
        }
    }

    pub fn has_admit(&self, filter: &str, member: &str) -> bool {
        self.has_pending() && {
            let pending = &self.lists.read().pending;
            let everywhere =
                Invalidation::AdmitEverywhere { filter: plain_name(filter).to_owned(), member: member.to_owned() };
            pending.contains_key(&Invalidation::ResetFilter(filter.to_owned()))
                || pending.contains_key(&everywhere)
                || pending.contains_key(&Invalidation::Admit { filter: filter.to_owned(), member: member.to_owned() })
        }
    }

    /// When the list is full, it gives back its oldest to be delivered early.
    pub fn repeat_at(&self, due: CoarseInstant, invalidation: Invalidation) -> Option<Invalidation> {
        let repeats = &mut self.lists.write().repeats;
        repeats.insert(repeats.partition_point(|(earlier, _)| *earlier <= due), (due, invalidation));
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
