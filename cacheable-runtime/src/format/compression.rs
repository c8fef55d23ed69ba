//! An LZ4 block, behind the length and a checksum of what it holds. LZ4 itself would decode many damaged blocks.

use xxhash_rust::xxh3::xxh3_64;

use crate::base::BoxError;
use crate::value::{Limit, MAX_VALUE_BYTES};

const DAMAGED: &str = "its compressed bytes are damaged";
/// LZ4 cannot shrink anything more than this many times.
const MAX_RATIO: usize = 255;

/// `None` if it would be no smaller.
pub(super) fn compress(plain: &[u8]) -> Option<Vec<u8>> {
    let length = u32::try_from(plain.len()).ok()?.to_be_bytes();
    let packed = [&length[..], &xxh3_64(plain).to_be_bytes(), &lz4_flex::block::compress(plain)].concat();
    (packed.len() < plain.len()).then_some(packed)
}

pub(super) fn decompress(packed: &[u8]) -> Result<Vec<u8>, BoxError> {
    let (length, rest) = packed.split_first_chunk().ok_or(DAMAGED)?;
    let (checksum, block) = rest.split_first_chunk().ok_or(DAMAGED)?;
    let length = u32::from_be_bytes(*length) as usize;
    if length > MAX_VALUE_BYTES {
        return Err(Limit::Size.into());
    } else if length > block.len().saturating_mul(MAX_RATIO) {
        return Err(DAMAGED.into());
    }
    let mut plain = vec![0; length];
    let is_whole = lz4_flex::block::decompress_into(block, &mut plain).is_ok_and(|written| written == length);
    if is_whole && xxh3_64(&plain) == u64::from_be_bytes(*checksum) { Ok(plain) } else { Err(DAMAGED.into()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_value_reads_back_and_a_larger_one_is_refused() {
        let largest = vec![0; MAX_VALUE_BYTES];
        assert!(decompress(&compress(&largest).unwrap()).unwrap() == largest);
        let bomb = compress(&vec![0; MAX_VALUE_BYTES + 1]).unwrap();
        assert_eq!(decompress(&bomb).unwrap_err().to_string(), "it is over 16 MiB");
    }

    #[test]
    fn no_damage_gives_other_bytes() {
        let mut random = fastrand::Rng::with_seed(5);
        let plain: Vec<u8> = (0..2000).map(|_| random.u8(..3)).collect();
        let packed = compress(&plain).unwrap();
        for at in 0..packed.len() {
            let mut damaged = packed.clone();
            damaged[at] ^= random.u8(1..);
            assert!(decompress(&damaged).ok().is_none_or(|bytes| bytes == plain));
            assert!(decompress(&packed[..at]).is_err());
        }
    }
}
