//! Decoded values in this process, within a capacity in bytes. The near cache and the memory store both keep theirs here.
//!
//! It is our own hash table, because a hit over many keys mostly waits for memory. A short key, its expiry and the
//! pointer to its value share one 64-byte bucket, which a hit prefetches before it reads the clock or takes a lock.

mod bucket;
mod compact_key;
mod entry;
mod index;
mod s3fifo;
mod shard;
mod shard_lock;

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytesize::ByteSize;
use foldhash::fast::SeedableRandomState;

pub(crate) use self::bucket::{Bucket, Offer, ReadTime};
pub(crate) use self::compact_key::CompactKey;
use self::compact_key::Hashed;
pub(crate) use self::entry::{Entry, EntryType, Lifetime, TypeStamp};
use self::shard::Shard;
use self::shard_lock::ShardLock;
use crate::base::{AtomicInstant, Clock, CoarseInstant};
use crate::inputs::Tags;
use crate::key::Key;

/// A shard must be able to hold a large value, so a small table has fewer shards.
const MIN_SHARD_BYTES: u64 = 4 << 20;
/// Enough to keep writers apart. More would give hits more read locks to keep in the processor's cache.
const USUAL_SHARDS: u64 = 16;
/// A large table has more, since a shard is locked while its index is resized.
const LARGE_SHARD_BYTES: u64 = 16 << 20;
const MAX_SHARDS: u64 = 256;

pub(crate) struct Table {
    shards: Box<[ShardLock]>,
    shard_capacity: u64,
    hasher: SeedableRandomState,
    clock: Clock,
    /// How far a test has advanced the clock, in its ticks.
    advanced: AtomicU64,
    /// Copies of another store's entries are served until then.
    pub coherent_until: AtomicInstant,
    pub tags: Tags,
}

/// A key whose bucket is being prefetched. What a hit does before it [reads](Self::read) hides that wait.
pub(crate) struct Probe<'a> {
    table: &'a Table,
    shard: &'a ShardLock,
    key: Hashed<'a>,
}

impl Table {
    pub fn new(capacity: u64, clock: Clock, hasher: SeedableRandomState) -> Self {
        let shards = (capacity / MIN_SHARD_BYTES).min(USUAL_SHARDS).max(capacity / LARGE_SHARD_BYTES);
        let shards = 1 << shards.clamp(1, MAX_SHARDS).ilog2();
        let shard_capacity = capacity / shards;
        Self {
            shards: (0..shards).map(|_| ShardLock::new(Shard::new(shard_capacity, hasher.clone()))).collect(),
            shard_capacity,
            hasher,
            clock,
            advanced: AtomicU64::new(0),
            coherent_until: AtomicInstant::default(),
            tags: Tags::default(),
        }
    }

    /// The time by which entries expire.
    #[inline(always)]
    pub fn now(&self) -> CoarseInstant {
        self.clock.now().plus_ticks(self.advanced.load(Ordering::Relaxed))
    }

    pub fn advance(&self, time: Duration) {
        let ticks = CoarseInstant::ticks_in(time);
        self.advanced.update(Ordering::Relaxed, Ordering::Relaxed, |advanced| advanced.saturating_add(ticks));
    }

    #[inline(always)]
    fn shard(&self, key: Hashed<'_>) -> &ShardLock {
        &self.shards[key.hash as usize & (self.shards.len() - 1)]
    }

    /// The first step of a local hit.
    #[inline(always)]
    pub fn probe<'a>(&'a self, key: &'a Key) -> Probe<'a> {
        self.prefetch(Hashed::new(key, &self.hasher))
    }

    #[inline(always)]
    pub fn probe_compact(&self, key: CompactKey) -> Probe<'_> {
        self.prefetch(Hashed::whole(key, &self.hasher))
    }

    #[inline(always)]
    fn prefetch<'a>(&'a self, key: Hashed<'a>) -> Probe<'a> {
        #[cfg(test)]
        crate::base::yield_point::here();
        let shard = self.shard(key);
        shard.prefetch_hint.prefetch(key.hash);
        Probe { table: self, shard, key }
    }

    /// The entry, whether it has expired or not. `None` also for a plain copy, which keeps only its value.
    pub fn get(&self, key: &Key) -> Option<Entry> {
        let key = Hashed::new(key, &self.hasher);
        let shard = self.shard(key).read();
        let bucket = shard.get(key)?;
        bucket.note_use();
        bucket.entry().cloned()
    }

    /// Says why an entry is too large, if it is.
    pub fn check_room(&self, key: &Key, entry: &Entry) -> Result<(), String> {
        let weight = Bucket::max_weight(key.len(), entry);
        if weight <= self.shard_capacity {
            return Ok(());
        }
        let (weight, limit) = (ByteSize(weight), ByteSize(self.shard_capacity));
        Err(format!("it takes about {weight} of memory, and `local_capacity` allows one entry {limit}"))
    }

    pub fn insert(&self, key: &Key, entry: Entry) {
        self.insert_if(key, entry, || true);
    }

    /// `is_allowed` runs under the lock that [`remove`](Self::remove) takes.
    pub fn insert_if(&self, key: &Key, entry: Entry, is_allowed: impl FnOnce() -> bool) {
        let key = Hashed::new(key, &self.hasher);
        let mut shard = self.shard(key).write();
        if is_allowed() {
            shard.insert(key, entry);
        }
    }

    /// Changes an entry in place. The change must leave its weight as it is.
    pub fn update<T>(&self, key: &Key, change: impl FnOnce(&mut Entry) -> Option<T>) -> Option<T> {
        let key = Hashed::new(key, &self.hasher);
        self.shard(key).write().update(key, change)?
    }

    pub fn remove(&self, key: &Key) {
        let key = Hashed::new(key, &self.hasher);
        self.shard(key).write().remove(key);
    }

    /// Empties the table, and leaves the freeing of its values to the caller.
    #[must_use]
    pub fn take_all(&self) -> impl Sized + use<> {
        let empty = || Shard::new(self.shard_capacity, self.hasher.clone());
        self.shards.iter().map(|shard| std::mem::replace(&mut *shard.write(), empty())).collect::<Vec<_>>()
    }

    /// Entries, and their weight in bytes.
    pub fn size(&self) -> (u64, u64) {
        let sizes = self.shards.iter().map(|shard| shard.read().size());
        sizes.fold((0, 0), |sum, (entries, bytes)| (sum.0 + entries, sum.1 + bytes))
    }
}

impl Probe<'_> {
    /// Lends the key's bucket.
    #[inline(always)]
    pub fn read<T>(self, read: impl FnOnce(&Bucket, ReadTime) -> Option<T>) -> Option<T> {
        let now = self.table.now();
        // Read before the bucket: a later heartbeat could vouch for invalidations that this lookup ran ahead of.
        let are_copies_coherent = now < self.table.coherent_until.get();
        read(self.shard.read().get(self.key)?, ReadTime { now, are_copies_coherent })
    }
}
