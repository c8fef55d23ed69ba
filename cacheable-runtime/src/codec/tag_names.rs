//! The names of an entry's result tags, in front of its value. `docs/format.md` has the bytes.

use crate::key::Key;

/// There are at most 255 names, of at most 1 KiB.
pub(crate) fn encode(digest: u64, names: &[Key], value: &[u8]) -> Vec<u8> {
    let mut bytes = digest.to_be_bytes().to_vec();
    bytes.push(names.len() as u8);
    for name in names {
        bytes.extend((name.len() as u16).to_be_bytes());
        bytes.extend(name.as_bytes());
    }
    bytes.extend(value);
    bytes
}

/// The digest, the names and the value.
pub(crate) fn decode(bytes: &[u8]) -> Option<(u64, Vec<&str>, &[u8])> {
    let (digest, rest) = bytes.split_first_chunk()?;
    let (&count, mut rest) = rest.split_first()?;
    let mut names = Vec::new();
    for _ in 0..count {
        let (length, after) = rest.split_first_chunk()?;
        let (name, after) = after.split_at_checked(u16::from_be_bytes(*length).into())?;
        names.push(str::from_utf8(name).ok()?);
        rest = after;
    }
    Some((u64::from_be_bytes(*digest), names, rest))
}
