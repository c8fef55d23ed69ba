//! The bytes in front of every stored value. `docs/internals/format.md` describes them, and `layout.lua` gives the scripts their
//! offsets.

use std::time::Duration;

use smallvec::SmallVec;

use crate::value::{Checks, Encoding, Written};

/// An entry has format 1 unless it needs what format 2 adds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Format {
    One = 1,
    Two = 2,
}

/// These share a byte with the encoding.
const COMPRESSED: u8 = 0x10;
const ENCRYPTED: u8 = 0x20;
const DEPENDENCIES: u8 = 0x40;
const PROVISIONAL: u8 = 0x80;
/// The header's length without tag tokens.
pub(crate) const FIXED_BYTES: usize = 36;
/// Where the two times start. They end the fixed bytes.
pub(crate) const TIMES_OFFSET: usize = 24;

/// The tokens of some tags. A header has them sorted.
pub(crate) type TagTokens = SmallVec<[u64; 2]>;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Header {
    pub format: Format,
    pub encoding: Encoding,
    pub is_compressed: bool,
    pub is_encrypted: bool,
    /// The payload starts with them.
    pub has_dependencies: bool,
    /// It may lack a write that has been announced, so its life is short and must stay so.
    pub is_provisional: bool,
    pub is_absent: bool,
    pub version: u32,
    pub fingerprint: u64,
    pub write_id: u64,
    /// When its lock was granted, in milliseconds on Redis's clock.
    pub written_at: u64,
    /// Milliseconds on Redis's clock. Zero for never.
    pub expires_at: u64,
    pub tag_tokens: TagTokens,
}

impl Header {
    pub fn written(&self) -> Written {
        Written {
            encoding: self.encoding,
            fingerprint: self.fingerprint,
            checks: self.checks(),
            is_absent: self.is_absent,
        }
    }

    pub fn checks(&self) -> Option<Checks> {
        let checks = (self.write_id >> 16) as u32;
        match self.write_id >> 48 {
            Checks::WITHOUT_INSTANCE => Some(Checks { field_names: checks, instance: 0 }),
            Checks::WITH_INSTANCE => Some(Checks { field_names: checks >> 16, instance: checks as u16 }),
            _ => None,
        }
    }

    /// The header, and the payload after it.
    pub fn encode(&self, payload: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(FIXED_BYTES + 2 + self.tag_tokens.len() * 8 + payload.len());
        let flags = (u8::from(self.is_compressed) * COMPRESSED)
            | (u8::from(self.is_encrypted) * ENCRYPTED)
            | (u8::from(self.has_dependencies) * DEPENDENCIES)
            | (u8::from(self.is_provisional) * PROVISIONAL);
        let tags = if self.format == Format::One { self.tag_tokens.len() as u8 } else { 0 };
        bytes.extend([self.format as u8, self.encoding as u8 | flags, u8::from(self.is_absent), tags]);
        bytes.extend(self.version.to_be_bytes());
        bytes.extend(self.fingerprint.to_be_bytes());
        bytes.extend(self.write_id.to_be_bytes());
        bytes.extend(&self.written_at.to_be_bytes()[2..]);
        bytes.extend(&self.expires_at.to_be_bytes()[2..]);
        if self.format == Format::Two {
            bytes.extend((self.tag_tokens.len() as u16).to_be_bytes());
        }
        bytes.extend(self.tag_tokens.iter().flat_map(|token| token.to_be_bytes()));
        bytes.extend_from_slice(payload);
        bytes
    }

    /// The header and the payload after it.
    #[inline(always)]
    pub fn decode(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (fixed, rest) = bytes.split_first_chunk::<FIXED_BYTES>()?;
        let [format, encoding, is_absent @ 0..=1, tags, ..] = *fixed else { return None };
        let (format, tags, rest) = match (format, tags) {
            (1, _) => (Format::One, usize::from(tags), rest),
            (2, 0) => {
                rest.split_first_chunk().map(|(tags, rest)| (Format::Two, u16::from_be_bytes(*tags).into(), rest))?
            }
            _ => return None,
        };
        let (tokens, payload) = rest.split_at_checked(tags * 8)?;
        let header = Self {
            format,
            encoding: Encoding::from_id(encoding & !(COMPRESSED | ENCRYPTED | DEPENDENCIES | PROVISIONAL))?,
            is_compressed: encoding & COMPRESSED != 0,
            is_encrypted: encoding & ENCRYPTED != 0,
            has_dependencies: encoding & DEPENDENCIES != 0,
            is_provisional: encoding & PROVISIONAL != 0,
            is_absent: is_absent == 1,
            version: number(&fixed[4..8]) as u32,
            fingerprint: number(&fixed[8..16]),
            write_id: number(&fixed[16..24]),
            written_at: number(&fixed[24..30]),
            expires_at: number(&fixed[30..36]),
            tag_tokens: tokens.chunks(8).map(number).collect(),
        };
        (payload.is_empty() != header.has_payload()).then_some((header, payload))
    }

    /// An absence is encrypted too, so that nobody can make one up.
    #[inline(always)]
    fn has_payload(&self) -> bool {
        !self.is_absent || self.is_encrypted || self.has_dependencies
    }

    /// A quick look, before the header is decoded.
    #[inline(always)]
    pub fn has_dependencies_in(bytes: &[u8]) -> bool {
        bytes.get(1).is_some_and(|flags| flags & DEPENDENCIES != 0)
    }

    /// Zero if the bytes are too short to be an entry.
    pub fn write_id_of(bytes: &[u8]) -> u64 {
        bytes.get(16..24).map_or(0, number)
    }

    /// In an entry that is encoded.
    pub fn set_times(entry: &mut [u8], written_at: u64, expires_at: u64) {
        if let Some((written, expires)) = entry.get_mut(TIMES_OFFSET..FIXED_BYTES).map(|times| times.split_at_mut(6)) {
            written.copy_from_slice(&written_at.to_be_bytes()[2..]);
            expires.copy_from_slice(&expires_at.to_be_bytes()[2..]);
        }
    }

    pub fn ttl(&self) -> Duration {
        Duration::from_millis(self.expires_at.saturating_sub(self.written_at))
    }
}

#[inline]
pub(super) fn number(bytes: &[u8]) -> u64 {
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
                format: if random.bool() { Format::One } else { Format::Two },
                encoding: Encoding::from_id(random.u8(1..=3)).unwrap(),
                is_compressed: random.bool(),
                is_encrypted: random.bool(),
                has_dependencies: random.bool(),
                is_provisional: random.bool(),
                is_absent: random.bool(),
                version: random.u32(..),
                fingerprint: random.u64(..),
                write_id: random.u64(..),
                written_at: random.u64(..1 << 48),
                expires_at: random.u64(..1 << 48),
                tag_tokens: (0..random.usize(..=32)).map(|_| random.u64(..)).collect(),
            };
            let payload: &[u8] = if header.has_payload() { b"value" } else { b"" };
            let mut bytes = header.encode(payload);
            assert_eq!(Header::decode(&bytes), Some((header.clone(), payload)));

            let cut = random.usize(..bytes.len() - payload.len());
            assert_eq!(Header::decode(&bytes[..cut]), None);
            bytes[cut] ^= random.u8(1..);
            assert_ne!(Header::decode(&bytes).map(|(header, _)| header), Some(header));
        }
    }
}
