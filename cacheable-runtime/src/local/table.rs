//! What one shard of the local tier holds: entries within a capacity, and what guards their insertion.

use foldhash::HashMap;
use foldhash::fast::SeedableRandomState;

use super::Entry;
use super::index::Index;
use super::label::Hashed;
use super::slot::Slot;
use super::turnover::{Member, Queue, Turnover};
use crate::clock::{Moment, Tick};
use crate::key::Key;

const STRIPES: usize = 256;
/// Bounds the search for an entry that nobody reads, during which the shard is locked.
const MAX_REPRIEVES: usize = 256;

pub(super) struct Table {
    index: Index,
    /// Has a ticket for each slot of the index, and no other.
    turnover: Turnover,
    capacity: u64,
    /// When a key of each stripe was last invalidated. Sharing a stripe can only cost a copy.
    invalidated: Box<[Tick; STRIPES]>,
    /// Who may store each key, and until when: this tier's counterpart of the Redis lock.
    pub claims: HashMap<Key, (Tick, Moment)>,
}

impl Table {
    /// A table in which every key was invalidated at `now`.
    pub fn new(capacity: u64, hasher: SeedableRandomState, now: Tick) -> Self {
        Self {
            index: Index::new(hasher),
            turnover: Turnover::default(),
            capacity,
            invalidated: Box::new([now; STRIPES]),
            claims: HashMap::default(),
        }
    }

    /// A table of the same capacity, in which every key was invalidated at `now`.
    pub fn emptied(&self, now: Tick) -> Self {
        Self::new(self.capacity, self.index.hasher().clone(), now)
    }

    pub fn index(&self) -> &Index {
        &self.index
    }

    /// Entries, and their weight in bytes.
    pub fn size(&self) -> (u64, u64) {
        (self.index.len() as u64, self.turnover.weight())
    }

    #[inline(always)]
    pub fn get(&self, key: Hashed<'_>) -> Option<&Slot> {
        self.index.find(key.hash, |slot| slot.holds(key)).map(|(_, slot)| slot)
    }

    /// The change must leave the entry's weight as it is.
    pub fn update<T>(&mut self, key: Hashed<'_>, change: impl FnOnce(&mut Entry) -> T) -> Option<T> {
        self.index.find_mut(key.hash, |slot| slot.holds(key))?.1.change(change)
    }

    /// An entry that outweighs the whole table only removes the key's old one.
    pub fn insert(&mut self, key: Hashed<'_>, entry: Entry) {
        let uses = self.take(key).map_or(0, |mut old| *old.uses());
        let (mut slot, weight) = Slot::new(key, entry);
        let Some(room) = self.capacity.checked_sub(weight) else { return };
        let queue = self.turnover.queue_for(key.hash);
        let mut reprieves = MAX_REPRIEVES;
        while self.turnover.weight() > room && self.turn(&mut reprieves).is_some() {}
        *slot.uses() = uses;
        slot.ticket = self.turnover.join(queue, Member { hash: key.hash, weight });
        self.index.insert(slot);
    }

    /// Gives back the entry, unless it was a plain copy.
    pub fn remove(&mut self, key: Hashed<'_>) -> Option<Entry> {
        self.take(key)?.into_entry()
    }

    fn take(&mut self, key: Hashed<'_>) -> Option<Slot> {
        let (place, _) = self.index.find(key.hash, |slot| slot.holds(key))?;
        let mut slot = self.index.remove(place)?;
        self.turnover.leave(slot.ticket);
        // A key that has proved itself need not do so again for its next value.
        if slot.ticket.queue() == Queue::Main || *slot.uses() > 0 {
            self.turnover.remember(key.hash);
        }
        Some(slot)
    }

    /// Evicts the oldest entry, or if it was read, sends it to the back of the main queue.
    fn turn(&mut self, reprieves: &mut usize) -> Option<()> {
        let (ticket, member) = self.turnover.oldest(self.capacity)?;
        let (place, slot) = self.index.find_mut(member.hash, |slot| slot.ticket == ticket)?;
        self.turnover.leave(ticket);
        if *slot.uses() > 0 && *reprieves > 0 {
            *reprieves -= 1;
            *slot.uses() = if ticket.queue() == Queue::Main { *slot.uses() - 1 } else { 0 };
            slot.ticket = self.turnover.join(Queue::Main, member);
        } else {
            if ticket.queue() == Queue::Trial {
                self.turnover.remember(member.hash);
            }
            self.index.remove(place);
        }
        Some(())
    }

    pub fn invalidated(&mut self, key: Hashed<'_>) -> &mut Tick {
        &mut self.invalidated[(key.hash >> 8) as usize % STRIPES]
    }
}

#[cfg(test)]
mod tests;
