//! The in-process tier. It holds copies of Redis entries for `local`, and originals when there is
//! no Redis: in an in-memory cache, or for a second behind an open breaker.

mod entry;
mod flight;
mod index;
mod label;
mod queues;
mod shard;
mod slot;
mod table;
mod tags;
mod turnover;

use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use foldhash::fast::SeedableRandomState;
use parking_lot::RwLock;

pub(crate) use self::entry::{Entry, Kind, Original, Stamp};
use self::flight::Flights;
pub(crate) use self::flight::{Flight, Landing, Lane, Leader, Role, Shared};
use self::label::Hashed;
pub(crate) use self::label::Label;
pub(crate) use self::queues::{QUEUE_CAPACITY, Queues};
use self::shard::Shard;
pub(crate) use self::slot::{Occasion, Offer, Slot};
use self::table::Table;
pub(crate) use self::tags::TagCells;
use self::tags::Tags;
use crate::clock::{AtomicMoment, Clock, Moment, Sequence, Tick};
use crate::key::Key;

/// A shard must be able to hold a large value, so a small tier has fewer.
const LEAST_SHARD_BYTES: u64 = 4 << 20;
/// Enough to keep writers apart. Each shard brings its own set of read locks for hits to keep warm.
const USUAL_SHARDS: u64 = 16;
/// A large tier has more, since a shard is locked while its index is resized.
const LARGE_SHARD_BYTES: u64 = 16 << 20;
const MAX_SHARDS: u64 = 256;

pub(crate) struct Local {
    shards: Box<[Shard]>,
    shard_capacity: u64,
    /// Written while several entries are removed as one, and read to grant a claim.
    removing: RwLock<()>,
    hasher: SeedableRandomState,
    /// Copies are served until then. The subscriber's heartbeat moves it on.
    heard_until: AtomicMoment,
    tags: Tags,
    flights: Flights,
    pub clock: Clock,
    pub sequence: Sequence,
}

/// A key whose slot is on its way from memory. What a hit does before it [looks](Self::look) hides that wait.
pub(crate) struct Sought<'a> {
    local: &'a Local,
    shard: &'a Shard,
    key: Hashed<'a>,
}

/// The right to store an original. An invalidation or a put takes it away.
pub(crate) struct Claim {
    local: Arc<Local>,
    key: Key,
    token: Tick,
}

impl Local {
    pub fn new(capacity: u64) -> Self {
        let shards = (capacity / LEAST_SHARD_BYTES).min(USUAL_SHARDS).max(capacity / LARGE_SHARD_BYTES);
        let shards = 1 << shards.clamp(1, MAX_SHARDS).ilog2();
        let (shard_capacity, hasher) = (capacity / shards, SeedableRandomState::random());
        Self {
            shards: (0..shards)
                .map(|_| Shard::new(Table::new(shard_capacity, hasher.clone(), Tick::default())))
                .collect(),
            shard_capacity,
            removing: RwLock::default(),
            hasher,
            heard_until: AtomicMoment::default(),
            tags: Tags::default(),
            flights: Flights::default(),
            clock: Clock::default(),
            sequence: Sequence::default(),
        }
    }

    #[inline(always)]
    fn locate<'a>(&self, key: &'a Key) -> (&Shard, Hashed<'a>) {
        self.place(Hashed::new(key, &self.hasher))
    }

    #[inline(always)]
    fn place<'a>(&self, key: Hashed<'a>) -> (&Shard, Hashed<'a>) {
        #[cfg(test)]
        crate::interleavings::switch_point();
        (&self.shards[key.hash as usize & (self.shards.len() - 1)], key)
    }

    /// The first step of a hit.
    #[inline(always)]
    pub fn seek<'a>(&'a self, key: &'a Key) -> Sought<'a> {
        self.prefetch(Hashed::new(key, &self.hasher))
    }

    #[inline(always)]
    pub fn seek_whole(&self, label: Label) -> Sought<'_> {
        self.prefetch(Hashed::whole(label, &self.hasher))
    }

    #[inline(always)]
    fn prefetch<'a>(&'a self, key: Hashed<'a>) -> Sought<'a> {
        let (shard, key) = self.place(key);
        shard.whereabouts.prefetch(key.hash);
        Sought { local: self, shard, key }
    }

    /// An original that is fresh, due for a refresh or a backup.
    pub fn original(&self, key: &Key) -> Option<Entry> {
        let (table, key) = self.locate(key);
        let table = table.read();
        let slot = table.get(key)?;
        slot.note_use();
        let entry = slot.entry()?;
        (self.clock.now() < entry.original.as_ref()?.kept_until && entry.tags.are_alive()).then(|| entry.clone())
    }

    /// Says why the entry is too large, if it is.
    pub fn check_room(&self, key: &Key, entry: &Entry) -> Result<(), String> {
        let weight = Slot::most_weight(key.len(), entry);
        if weight <= self.shard_capacity {
            return Ok(());
        }
        let (weight, limit) = (ByteSize(weight), ByteSize(self.shard_capacity));
        Err(format!("it takes about {weight} of memory, and `local_capacity` allows one entry {limit}"))
    }

    /// Lets no load begin during `remove`, since it could refill a removed entry from one that is still to go.
    pub fn remove_together(&self, remove: impl FnOnce()) {
        let _removing = self.removing.write();
        remove();
    }

    /// Keeps a copy, unless its key was invalidated after `read_at`.
    pub fn keep_copy(&self, key: &Key, read_at: Tick, entry: Entry) {
        let (table, key) = self.locate(key);
        let mut table = table.write();
        if *table.invalidated(key) <= read_at {
            table.insert(key, entry);
        }
    }

    /// A loader's claim, which yields to one that stands.
    pub fn claim(self: &Arc<Self>, key: &Key, hold: Duration) -> Option<Claim> {
        let (shard, _) = self.locate(key);
        let _not_removing = self.removing.read();
        let mut table = shard.write();
        let is_taken = table.claims.get(key).is_some_and(|&(_, until)| Moment::now() < until);
        (!is_taken).then(|| self.grant(&mut table, key, hold))
    }

    /// A put's claim, which replaces any other.
    pub fn seize(self: &Arc<Self>, key: &Key, hold: Duration) -> Claim {
        let (shard, _) = self.locate(key);
        let _not_removing = self.removing.read();
        self.grant(&mut shard.write(), key, hold)
    }

    fn grant(self: &Arc<Self>, table: &mut Table, key: &Key, hold: Duration) -> Claim {
        let token = self.sequence.next();
        table.claims.insert(key.clone(), (token, Moment::now() + hold));
        Claim { local: Arc::clone(self), key: key.clone(), token }
    }

    /// Leaves no way for a later call to get what the key holds now, except its backup if that is kept.
    pub fn invalidate(&self, key: &Key, keep_backup: bool) {
        // In this order: a flight that starts in between must not find the old entry.
        self.remove(key, keep_backup);
        self.flights.detach(key);
    }

    fn remove(&self, key: &Key, keep_backup: bool) {
        let (table, hashed) = self.locate(key);
        let mut table = table.write();
        *table.invalidated(hashed) = self.sequence.next();
        table.claims.remove(key);
        let Some(mut entry) = table.remove(hashed) else { return };
        if keep_backup && let Some(original) = entry.original.as_mut().filter(|original| !original.fallback.is_zero()) {
            (entry.fresh_until, original.expires_at, original.resting_until) =
                (Moment::PAST, Moment::PAST, Moment::PAST);
            table.insert(hashed, entry);
        }
    }

    /// Changes an original in place. `change` may also be shown a copy.
    pub fn update<T>(&self, key: &Key, change: impl FnOnce(&mut Entry) -> Option<T>) -> Option<T> {
        let (table, key) = self.locate(key);
        table.write().update(key, change)?
    }

    pub fn clear(&self) {
        for shard in &self.shards {
            let mut table = shard.write();
            let empty = table.emptied(self.sequence.next());
            let old = std::mem::replace(&mut *table, empty);
            // Freeing the values takes long, and readers need not wait for it.
            drop((table, old));
        }
        self.flights.detach_all();
    }

    pub fn capture_tags(&self, tags: &[Key]) -> TagCells {
        self.tags.capture(tags)
    }

    pub fn evict_tag(&self, tag: &Key) {
        self.tags.evict(tag);
    }

    pub fn set_heard_until(&self, until: Moment) {
        self.heard_until.set(until);
    }

    /// Entries, and their weight in bytes.
    pub fn size(&self) -> (u64, u64) {
        let sizes = self.shards.iter().map(|shard| shard.read().size());
        sizes.fold((0, 0), |sum, (entries, bytes)| (sum.0 + entries, sum.1 + bytes))
    }
}

impl Sought<'_> {
    /// Lends the key's slot, for a hit.
    #[inline(always)]
    pub fn look<T>(self, read: impl FnOnce(&Slot, Occasion) -> Option<T>) -> Option<T> {
        // The heartbeat is read first: a later one could vouch for invalidations that this lookup ran ahead of.
        let (now, heard_until) = (self.local.clock.now(), self.local.heard_until.get());
        read(self.shard.read().get(self.key)?, Occasion { now, is_heard: now < heard_until })
    }
}

impl Claim {
    /// Stores the entry, or with `None` removes the old one. False if the claim was lost.
    pub fn store(self, entry: Option<Entry>) -> bool {
        let (table, key) = self.local.locate(&self.key);
        let mut table = table.write();
        if !self.stands(&table) {
            return false;
        }
        match entry {
            Some(entry) => table.insert(key, entry),
            None => drop(table.remove(key)),
        }
        true
    }

    /// A put's store, after which no call may join a load that began before it.
    pub fn replace(self, entry: Option<Entry>) -> bool {
        let (local, key) = (Arc::clone(&self.local), self.key.clone());
        let is_stored = self.store(entry);
        local.flights.detach(&key);
        is_stored
    }

    fn stands(&self, table: &Table) -> bool {
        table.claims.get(&self.key).is_some_and(|&(token, _)| token == self.token)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut table = self.local.locate(&self.key).0.write();
        if self.stands(&table) {
            table.claims.remove(&self.key);
        }
    }
}
