//! The names of an entry's result tags, in front of its value. `docs/format.md` has the bytes.

use std::borrow::Cow;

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

/// The value behind the names.
pub(crate) fn value_in(payload: Cow<'_, [u8]>) -> Result<Cow<'_, [u8]>, &'static str> {
    let value = match payload {
        Cow::Borrowed(bytes) => decode(bytes).map(|(.., value)| value.into()),
        Cow::Owned(bytes) => decode(&bytes).map(|(.., value)| value.to_vec().into()),
    };
    value.ok_or("the names of its tags are damaged")
}
