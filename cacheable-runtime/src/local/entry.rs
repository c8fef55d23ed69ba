//! A decoded value in this process.

use std::any::TypeId;
use std::hash::BuildHasher;
use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64;

use super::TagCells;
use crate::clock::Moment;
use crate::codec::{Erased, Stored};
use crate::instance::Instance;
use crate::key::Key;

/// What a reader and an entry must agree on, beside the key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Kind {
    type_id: TypeId,
    stamp: Stamp,
    has_tags: bool,
    /// Of the set of tags.
    digest: u64,
}

impl Kind {
    #[inline(always)]
    pub fn new(type_id: TypeId, version: u32, tags: &[Key]) -> Self {
        let is_first = |&(index, tag): &(usize, &Key)| !tags[..index].contains(tag);
        let hashes = tags.iter().enumerate().filter(is_first).map(|(_, tag)| xxh3_64(tag.as_bytes()));
        Self {
            type_id,
            stamp: Stamp::new(type_id, version),
            has_tags: !tags.is_empty(),
            digest: hashes.fold(0, u64::wrapping_add),
        }
    }

    /// `None` with tags.
    #[inline(always)]
    pub(super) fn stamp(&self) -> Option<Stamp> {
        (!self.has_tags).then_some(self.stamp)
    }
}

/// A [`Kind`] without tags, small enough for a slot. One type's versions never share a stamp. Two types rarely do,
/// and the value's downcast still tells them apart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Stamp(u32);

impl Stamp {
    /// A constant, once inlined.
    #[inline(always)]
    pub fn new(type_id: TypeId, version: u32) -> Self {
        Self(foldhash::fast::FixedState::with_seed(0).hash_one(type_id) as u32 ^ version)
    }
}

#[derive(Clone)]
pub(crate) struct Entry {
    pub value: Stored,
    /// The value itself, if that is an `Arc`.
    pub shortcut: Option<Erased>,
    pub kind: Kind,
    /// Of the function that stored it.
    pub instance: Option<Instance>,
    /// A plain hit until then.
    pub fresh_until: Moment,
    pub tags: TagCells,
    pub weight: u32,
    /// `None` for a copy of a Redis entry, which is good only while invalidations are heard.
    pub original: Option<Box<Original>>,
}

/// The rest of the life of an entry that exists nowhere else.
#[derive(Clone)]
pub(crate) struct Original {
    pub write_id: u64,
    pub written_at: Moment,
    /// After `fresh_until` it is due for a refresh, and after this it is a backup.
    pub expires_at: Moment,
    /// How long it lasts as a backup.
    pub fallback: Duration,
    pub kept_until: Moment,
    /// No reload starts before then, because one has failed or is queued.
    pub resting_until: Moment,
}

impl Entry {
    /// Moves the expiry of an original, with its refresh point and its backup.
    pub fn set_expiry(&mut self, expires_at: Moment) {
        if let Some(original) = &mut self.original {
            self.fresh_until = expires_at - original.expires_at.since(self.fresh_until);
            original.expires_at = expires_at;
            original.kept_until = expires_at + original.fallback;
        }
    }
}
