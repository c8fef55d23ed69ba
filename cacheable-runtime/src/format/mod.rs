//! An entry's bytes in Redis. `docs/internals/format.md` describes them, and every later release must open them.

#[cfg(feature = "compression")]
mod compression;
mod dependency_list;
mod envelope;
mod header;
#[cfg(feature = "encryption")]
mod keyring;

pub(crate) use self::dependency_list::DependencyList;
pub(crate) use self::envelope::Envelope;
pub(crate) use self::header::{FIXED_BYTES, Format, Header, TIMES_OFFSET, TagTokens};
#[cfg(feature = "encryption")]
pub(crate) use self::keyring::Keyring;
