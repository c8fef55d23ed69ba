//! Where a member lies in Redis. All of this is part of the stored format, and the scripts `bloom.lua`
//! and `bitmap.lua` hold its other half.
//!
//! The number of shards is fixed, and each shard states its own size. So a filter can grow, and
//! processes that were configured with different sizes still see each other's adds.

use std::collections::BTreeMap;
use std::f64::consts::LN_2;
use std::time::Duration;

use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64;

pub(super) const SHARDS: usize = 64;
/// Redis stalls for about a millisecond for each MiB that it allocates.
const MAX_SHARD_BITS: u64 = 8 * (4 << 20);
const HEADER_BYTES: usize = 32;
const BLOOM_PIECE_BYTES: usize = 256 << 10;
const RUN_BYTES: usize = 32;
const RUNS_PER_CALL: usize = 1000;

#[derive(Clone, Copy)]
pub(crate) enum Layout {
    Bloom { capacity: u64, rate: f64 },
    Bitmap,
}

/// The codes of a filter's members, sorted and each once.
pub(crate) struct Members {
    pub by_shard: Vec<Vec<u64>>,
}

impl Members {
    pub fn new() -> Self {
        Self { by_shard: vec![Vec::new(); SHARDS] }
    }

    pub(super) fn count(&self) -> usize {
        self.by_shard.iter().map(Vec::len).sum()
    }
}

/// Whether a filter is ready, and how full it is.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct FilterStatus {
    /// False if any part is unbuilt, lost or too old. Such a part lets every id through.
    pub is_ready: bool,
    /// The time since the oldest part was built.
    pub age: Duration,
    /// The members at the last build, and about as many as were added since.
    pub members: u64,
    /// How many members a Bloom filter holds at its false positive rate. Zero for other kinds.
    pub capacity: u64,
}

impl FilterStatus {
    /// Members over capacity. Above 1, false positives exceed the rate that was asked for.
    pub fn fullness(&self) -> f64 {
        if self.capacity == 0 { 0.0 } else { self.members as f64 / self.capacity as f64 }
    }
}

/// What one call stages: pieces, each with its offset or field.
type Upload = Vec<(String, Vec<u8>)>;

impl Layout {
    pub fn problem(self) -> Option<&'static str> {
        match self {
            Self::Bloom { capacity: 0, .. } => Some("the capacity must be above zero"),
            Self::Bloom { rate, .. } if !(1e-9..1.0).contains(&rate) => {
                Some("the false positive rate must be from 1e-9 to below 1, like 0.01")
            }
            Self::Bloom { capacity, rate } if shard_bits(capacity, rate) > MAX_SHARD_BITS => {
                Some("this capacity and rate need more than the limit of 256 MiB")
            }
            _ => None,
        }
    }

    /// A Bloom filter that has outgrown its capacity gets room for twice its members.
    pub fn grown_for(self, members: usize) -> Self {
        match self {
            Self::Bloom { capacity, rate } if members as u64 > capacity => {
                Self::Bloom { capacity: 2 * members as u64, rate }
            }
            unchanged => unchanged,
        }
    }

    pub fn capacity(self) -> u64 {
        if let Self::Bloom { capacity, .. } = self { capacity } else { 0 }
    }

    /// The 64 bits that stand for a member: its hash, or in a bitmap the id itself.
    pub fn code(self, member: &str) -> Option<u64> {
        match self {
            Self::Bloom { .. } => Some(xxh3_64(member.as_bytes())),
            Self::Bitmap => member.parse().ok().or_else(|| member.parse().ok().map(i64::cast_unsigned)),
        }
    }

    pub fn shard(self, code: u64) -> usize {
        match self {
            Self::Bloom { .. } => (code >> 58) as usize,
            // Hashed, since generated ids often step by a power of two.
            Self::Bitmap => (xxh3_64(&(code >> 8).to_be_bytes()) >> 58) as usize,
        }
    }

    /// The member as the scripts take it, in numbers that Lua's doubles hold exactly or never compute with.
    pub fn address(self, code: u64) -> String {
        let (first, second) = match self {
            Self::Bloom { .. } => start_and_step(code),
            Self::Bitmap => (code >> 8, code & 255),
        };
        format!("{first}:{second}")
    }

    /// A whole shard, header first.
    pub fn uploads(self, codes: &[u64]) -> Vec<Upload> {
        match self {
            Self::Bloom { capacity, rate } => {
                let (bits, hashes) =
                    (shard_bits(capacity, rate).min(MAX_SHARD_BITS), (-rate.log2()).round().max(1.0) as u64);
                let mut bytes = header(hashes, bits, codes.len(), capacity);
                bytes.resize(HEADER_BYTES + bits as usize / 8, 0);
                for (start, step) in codes.iter().copied().map(start_and_step) {
                    for index in 0..hashes {
                        set_bit(&mut bytes[HEADER_BYTES..], (start + index * step + (index.pow(3) - index) / 6) % bits);
                    }
                }
                let pieces = bytes.chunks(BLOOM_PIECE_BYTES).enumerate();
                pieces.map(|(index, piece)| vec![((index * BLOOM_PIECE_BYTES).to_string(), piece.to_vec())]).collect()
            }
            Self::Bitmap => {
                let mut runs = BTreeMap::new();
                for code in codes {
                    set_bit(runs.entry(code >> 8).or_insert([0; RUN_BYTES]), code & 255);
                }
                let mut pieces = vec![("header".to_owned(), header(0, 0, codes.len(), 0))];
                pieces.extend(runs.into_iter().map(|(run, bytes)| (run.to_string(), bytes.to_vec())));
                pieces.chunks(RUNS_PER_CALL).map(<[_]>::to_vec).collect()
            }
        }
    }
}

fn start_and_step(code: u64) -> (u64, u64) {
    (code & 0xffff_ffff, (code >> 32) & 0x3ff_ffff)
}

/// Sized for a shard that drew more than its share of the members.
fn shard_bits(capacity: u64, rate: f64) -> u64 {
    let share = capacity as f64 / SHARDS as f64;
    let bits = (share + share.sqrt()) * -rate.ln() / (LN_2 * LN_2);
    (bits as u64).clamp(64, u64::MAX / 2).next_multiple_of(8)
}

/// Counts from the most significant bit, as Redis does.
fn set_bit(bytes: &mut [u8], bit: u64) {
    bytes[bit as usize / 8] |= 128 >> (bit % 8);
}

/// The two times stay zero until the swap.
fn header(hashes: u64, bits: u64, members: usize, capacity: u64) -> Vec<u8> {
    let mut bytes = b"F1".to_vec();
    for (number, width) in [(hashes, 2), (bits, 4), (0, 6), (0, 6), (members as u64, 6), (capacity, 6)] {
        bytes.extend(&number.to_be_bytes()[8 - width..]);
    }
    bytes
}
