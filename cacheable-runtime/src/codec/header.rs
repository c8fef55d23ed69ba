//! The bytes in front of every stored value. `docs/format.md` describes them, and the scripts
//! `store.lua` and `set_life.lua` write the two times.

use std::time::Duration;

use smallvec::SmallVec;

use super::Codec;

const FORMAT: u8 = 1;

/// The header's length without tag tokens.
pub(crate) const FIXED_BYTES: usize = 36;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Header {
    pub codec: Codec,
    pub is_absent: bool,
    pub version: u32,
    pub fingerprint: u64,
    pub write_id: u64,
    /// Milliseconds on Redis's clock.
    pub written_at: u64,
    /// Milliseconds on Redis's clock. Zero for never.
    pub expires_at: u64,
    pub tag_tokens: SmallVec<[u64; 2]>,
}

impl Header {
    pub fn encode(&self) -> Vec<u8> {
        let codec = match self.codec {
            Codec::MessagePack => 1,
            Codec::Json => 2,
        };
        let mut bytes = Vec::with_capacity(256);
        bytes.extend([FORMAT, codec, u8::from(self.is_absent), self.tag_tokens.len() as u8]);
        bytes.extend(self.version.to_be_bytes());
        bytes.extend(self.fingerprint.to_be_bytes());
        bytes.extend(self.write_id.to_be_bytes());
        bytes.extend(&self.written_at.to_be_bytes()[2..]);
        bytes.extend(&self.expires_at.to_be_bytes()[2..]);
        bytes.extend(self.tag_tokens.iter().flat_map(|token| token.to_be_bytes()));
        bytes
    }

    /// The header and the payload after it.
    pub fn decode(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (fixed, rest) = bytes.split_first_chunk::<FIXED_BYTES>()?;
        let [FORMAT, codec @ 1..=2, is_absent @ 0..=1, tags, ..] = *fixed else { return None };
        let (tokens, payload) = rest.split_at_checked(usize::from(tags) * 8)?;
        let header = Self {
            codec: if codec == 1 { Codec::MessagePack } else { Codec::Json },
            is_absent: is_absent == 1,
            version: number(&fixed[4..8]) as u32,
            fingerprint: number(&fixed[8..16]),
            write_id: number(&fixed[16..24]),
            written_at: number(&fixed[24..30]),
            expires_at: number(&fixed[30..36]),
            tag_tokens: tokens.chunks(8).map(number).collect(),
        };
        (payload.is_empty() == header.is_absent).then_some((header, payload))
    }

    pub fn lifetime(&self) -> Duration {
        Duration::from_millis(self.expires_at.saturating_sub(self.written_at))
    }
}

#[inline]
fn number(bytes: &[u8]) -> u64 {
    let mut padded = [0; 8];
    padded[8 - bytes.len()..].copy_from_slice(bytes);
    u64::from_be_bytes(padded)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_header_reads_back_and_no_damage_panics() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..5_000 {
            let header = Header {
                codec: if random.bool() { Codec::Json } else { Codec::MessagePack },
                is_absent: random.bool(),
                version: random.u32(..),
                fingerprint: random.u64(..),
                write_id: random.u64(..),
                written_at: random.u64(..1 << 48),
                expires_at: random.u64(..1 << 48),
                tag_tokens: (0..random.usize(..=32)).map(|_| random.u64(..)).collect(),
            };
            let payload: &[u8] = if header.is_absent { b"" } else { b"value" };
            let mut bytes = [&header.encode(), payload].concat();
            assert_eq!(Header::decode(&bytes), Some((header.clone(), payload)));

            let cut = random.usize(..bytes.len() - payload.len());
            assert_eq!(Header::decode(&bytes[..cut]), None);
            bytes[cut] ^= random.u8(1..);
            assert_ne!(Header::decode(&bytes).map(|(header, _)| header), Some(header));
        }
    }
}
