//! What one shard of the local tier holds: entries, and what guards their insertion.

use std::hash::{BuildHasherDefault, Hash, Hasher};

use foldhash::HashMap;
use quick_cache::unsync::{Cache, DefaultLifecycle};
use quick_cache::{Equivalent, Weighter};
use smallvec::SmallVec;

use super::Entry;
use crate::clock::{Moment, Tick};
use crate::key::Key;

const STRIPES: usize = 256;

/// What an entry costs in the table itself: its slot and index, those of the evicted keys that the
/// eviction policy remembers, and the tables' room to grow.
const SLOT_BYTES: u64 = 2 * (size_of::<(StoredKey, Entry)>() as u64 + 24);

/// A key with its hash, which picks the shard, the stripe and the bucket.
#[derive(Clone, Copy)]
pub(super) struct Hashed<'a> {
    pub hash: u64,
    pub key: &'a Key,
}

#[derive(PartialEq, Eq)]
pub(super) struct StoredKey {
    hash: u64,
    bytes: SmallVec<[u8; 24]>,
}

pub(super) struct Table {
    pub entries: Cache<StoredKey, Entry, ByteWeight, BuildHasherDefault<Prehashed>>,
    /// When a key of each stripe was last invalidated. Sharing a stripe can only cost a copy.
    invalidated: [Tick; STRIPES],
    /// Who may store each key, and until when: this tier's counterpart of the Redis lock.
    pub claims: HashMap<Key, (Tick, Moment)>,
}

impl Table {
    pub fn new(capacity: u64) -> Self {
        Self {
            entries: Cache::with(capacity, ByteWeight, BuildHasherDefault::default(), DefaultLifecycle::default()),
            invalidated: [Tick::default(); STRIPES],
            claims: HashMap::default(),
        }
    }

    pub fn insert(&mut self, key: Hashed<'_>, entry: Entry) {
        let stored = StoredKey { hash: key.hash, bytes: SmallVec::from_slice(key.key.as_bytes()) };
        self.entries.insert(stored, entry);
    }

    pub fn invalidated(&mut self, key: Hashed<'_>) -> &mut Tick {
        &mut self.invalidated[(key.hash >> 24) as usize % STRIPES]
    }

    pub fn clear(&mut self, now: Tick) {
        self.entries.clear();
        self.claims.clear();
        self.invalidated = [now; STRIPES];
    }
}

impl Hash for Hashed<'_> {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

impl Hash for StoredKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

impl Equivalent<StoredKey> for Hashed<'_> {
    #[inline]
    fn equivalent(&self, stored: &StoredKey) -> bool {
        self.key.as_bytes() == &stored.bytes[..]
    }
}

#[derive(Default)]
pub(super) struct Prehashed(u64);

impl Hasher for Prehashed {
    #[inline]
    fn write_u64(&mut self, hash: u64) {
        self.0 = hash;
    }

    fn write(&mut self, bytes: &[u8]) {
        self.0 ^= xxhash_rust::xxh3::xxh3_64(bytes);
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}

#[derive(Clone)]
pub(super) struct ByteWeight;

impl Weighter<StoredKey, Entry> for ByteWeight {
    fn weight(&self, key: &StoredKey, entry: &Entry) -> u64 {
        const TAG_BYTES: usize = 208;
        let key_bytes = if key.bytes.spilled() { key.bytes.len() + 16 } else { 0 };
        let original_bytes = entry.original.as_deref().map_or(0, |original| size_of_val(original) + 16);
        SLOT_BYTES + u64::from(entry.weight) + (key_bytes + original_bytes + entry.tags.len() * TAG_BYTES) as u64
    }
}
