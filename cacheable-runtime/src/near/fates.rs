//! What last happened to each key, as far as this process knows. Redis shows only that an entry is gone, and not why.
//!
//! It only explains misses. Keys share its places, and one that has lost its place counts as cold.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64;

use crate::base::{CoarseInstant, millis};
use crate::function::Reason;
use crate::key::Key;

const PLACES: usize = 1 << 14;
/// A word is a part of the key's hash, this flag, and a time in milliseconds.
const EVICTED: u64 = 1 << 43;
const TIME: u64 = EVICTED - 1;
const HASH: u64 = !(EVICTED | TIME);

pub(crate) struct Fates(Box<[AtomicU64]>);

impl Fates {
    pub fn new() -> Self {
        Self((0..PLACES).map(|_| AtomicU64::new(0)).collect())
    }

    fn place(&self, key: &Key) -> (&AtomicU64, u64) {
        let hash = xxh3_64(key.as_bytes());
        (&self.0[hash as usize % PLACES], hash & HASH)
    }

    fn note(&self, key: &Key, flag: u64, time: CoarseInstant) {
        let (place, hash) = self.place(key);
        place.store(hash | flag | millis(time.since(CoarseInstant::PAST)).min(TIME), Ordering::Relaxed);
    }

    pub fn note_stored(&self, key: &Key, expires_at: CoarseInstant) {
        self.note(key, 0, expires_at);
    }

    pub fn note_evicted(&self, key: &Key, now: CoarseInstant) {
        self.note(key, EVICTED, now);
    }

    /// After a whole `ttl`, the entry would be gone without the eviction too.
    pub fn why_absent(&self, key: &Key, now: CoarseInstant, ttl: Duration) -> Reason {
        let (place, hash) = self.place(key);
        let word = place.load(Ordering::Relaxed);
        let time = CoarseInstant::PAST + Duration::from_millis(word & TIME);
        match (word != 0 && word & HASH == hash, word & EVICTED != 0) {
            (false, _) => Reason::Cold,
            (true, true) if now.since(time) < ttl => Reason::KeyEvicted,
            (true, false) if now < time => Reason::Dropped,
            (true, _) => Reason::Expired,
        }
    }
}
