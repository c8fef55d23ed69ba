//! How the local tier knows a key: in three words that are quick to hash and compare.

use std::hash::{BuildHasher, Hasher};

use foldhash::quality::SeedableRandomState;

use crate::key::Key;

const LABEL_BYTES: usize = 23;
const LONG_KEY_MARK: u64 = u64::MAX;

/// A short key itself, with its length in the last byte, or else a long key's hash.
#[derive(Clone, Copy)]
pub(super) struct Label([u64; 3]);

/// A key with its hash, which picks the stripe and the slot.
#[derive(Clone, Copy)]
pub(super) struct Hashed<'a> {
    pub hash: u64,
    pub label: Label,
    pub key: &'a Key,
}

/// Whether the key fits in its label.
#[inline(always)]
pub(crate) fn is_short(key: &Key) -> bool {
    key.len() <= LABEL_BYTES
}

impl Label {
    #[inline(always)]
    pub fn hash(self, hasher: &SeedableRandomState) -> u64 {
        let mut hasher = hasher.build_hasher();
        self.0.into_iter().for_each(|word| hasher.write_u64(word));
        hasher.finish()
    }

    /// Eight bits that pick a shard. They are ready before the hash, so the shard is found meanwhile.
    #[inline(always)]
    pub fn spread(self) -> usize {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        let product = u128::from(self.0.into_iter().fold(0, u64::wrapping_add)) * u128::from(GOLDEN_RATIO);
        // One round leaves patterns in keys that differ in digits only.
        ((product as u64 ^ (product >> 64) as u64).wrapping_mul(GOLDEN_RATIO) >> 56) as usize
    }
}

impl PartialEq for Label {
    /// Word by word, since a wider load would wait for the writing of the key.
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        self.0.into_iter().zip(other.0).fold(0, |bits, (one, other)| bits | (one ^ other)) == 0
    }
}

impl<'a> Hashed<'a> {
    #[inline(always)]
    pub fn new(key: &'a Key, hasher: &SeedableRandomState) -> Self {
        let label = Label(match key.len() {
            length @ ..=LABEL_BYTES => [key.word(0), key.word(1), key.word(2) | (length as u64) << 56],
            _ => [hasher.hash_one(key.as_bytes()), 0, LONG_KEY_MARK],
        });
        Self { hash: label.hash(hasher), label, key }
    }

    /// No other key has this label.
    #[inline(always)]
    pub fn is_whole(self) -> bool {
        is_short(self.key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbered_keys_fill_the_shards_evenly_wherever_their_digits_stand() {
        let hasher = SeedableRandomState::fixed();
        for (prefix, step) in (0..=18).flat_map(|prefix| [1, 16, 1000].map(|step| (prefix, step))) {
            let mut shards = [0; 16];
            for id in 0..8_000 {
                let key = Key::verbatim(&format!("{}{}", "p".repeat(prefix), id * step));
                shards[Hashed::new(&key, &hasher).label.spread() % 16] += 1;
            }
            assert!(shards.iter().all(|keys| (410..590).contains(keys)), "{prefix} bytes, step {step}: {shards:?}");
        }
    }
}
