//! A key in three machine words, which are quick to hash and compare.

use std::hash::{BuildHasher, Hasher};

use foldhash::fast::SeedableRandomState;

use crate::key::{Direct, Key, KeyBuilder};

const TEXT_BYTES: usize = 23;
const HEAD_BYTES: usize = 15;
const MAX_DIGITS: usize = 20;
const NUMBERED_MARK: u8 = 0x80;
const LONG_MARK: u8 = 0xff;

/// One text always has one compact key, in the first of these forms that fits. The last byte tells them apart.
///
/// - A number and the head before it, as of `user:42`. A hit can make this one without writing any digits.
/// - The text and its length.
/// - The text's hash.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CompactKey(pub [u64; 3]);

/// A compact key with its hash, which picks the shard and the bucket.
#[derive(Clone, Copy)]
pub(super) struct Hashed<'a> {
    pub hash: u64,
    pub compact: CompactKey,
    /// The key's text, if other keys can have the same compact form.
    pub long_text: Option<&'a [u8]>,
}

impl CompactKey {
    /// `None` if the text has a compact key of another form, or one with a longer number.
    #[inline(always)]
    pub fn numbered(head: &str, number: u64) -> Option<Self> {
        let head = head.as_bytes();
        if head.len() > HEAD_BYTES || head.last().is_some_and(u8::is_ascii_digit) {
            return None;
        }
        let mut padded = [0; 16];
        padded[..head.len()].copy_from_slice(head);
        Some(Self::of_head(u128::from_le_bytes(padded), number))
    }

    #[inline(always)]
    fn of_head(head: u128, number: u64) -> Self {
        Self([number, head as u64, (head >> 64) as u64 | u64::from(NUMBERED_MARK) << 56])
    }

    /// `None` if the key is too long for a compact key to hold its text.
    #[inline(always)]
    pub fn whole(key: &Key) -> Option<Self> {
        if key.len() > HEAD_BYTES + MAX_DIGITS {
            return None;
        }
        if let Some((head_bytes @ ..=HEAD_BYTES, number)) = key.trailing_number() {
            let text = u128::from(key.word(0)) | u128::from(key.word(1)) << 64;
            return Some(Self::of_head(text & !(u128::MAX << (head_bytes * 8)), number));
        }
        (key.len() <= TEXT_BYTES).then(|| Self([key.word(0), key.word(1), key.word(2) | (key.len() as u64) << 56]))
    }

    /// The key that [`whole`](Self::whole) or [`numbered`](Self::numbered) made this from.
    #[cold]
    pub fn key(self) -> Key {
        let (words, mut key) = (self.0.map(u64::to_le_bytes), KeyBuilder::new());
        let (bytes, mark) = (&words.as_flattened()[..TEXT_BYTES], words[2][7]);
        let text = if mark == NUMBERED_MARK { &bytes[8..] } else { bytes };
        key.literal(str::from_utf8(text).unwrap_or_default().trim_end_matches('\0'));
        if mark == NUMBERED_MARK {
            self.0[0].write_to(&mut key);
        }
        key.finish()
    }

    #[inline(always)]
    pub(super) fn hash(self, hasher: &SeedableRandomState) -> u64 {
        let mut hasher = hasher.build_hasher();
        self.0.into_iter().for_each(|word| hasher.write_u64(word));
        hasher.finish()
    }
}

impl PartialEq for CompactKey {
    /// Word by word, since a wider load would wait for the writing of the key.
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        self.0.into_iter().zip(other.0).fold(0, |bits, (one, other)| bits | (one ^ other)) == 0
    }
}

impl<'a> Hashed<'a> {
    #[inline(always)]
    pub fn new(key: &'a Key, hasher: &SeedableRandomState) -> Self {
        let (compact, long_text) = match CompactKey::whole(key) {
            Some(compact) => (compact, None),
            None => {
                (CompactKey([hasher.hash_one(key.as_bytes()), 0, u64::from(LONG_MARK) << 56]), Some(key.as_bytes()))
            }
        };
        Self { hash: compact.hash(hasher), compact, long_text }
    }

    #[inline(always)]
    pub fn whole(compact: CompactKey, hasher: &SeedableRandomState) -> Self {
        Self { hash: compact.hash(hasher), compact, long_text: None }
    }
}

#[cfg(test)]
mod tests;
