//! A decoded value in this process.

use std::any::TypeId;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64;

use crate::base::CoarseInstant;
use crate::function::{Instance, Policy};
use crate::inputs::{Dependencies, TagCells};
use crate::key::{Key, is_row_tag};
use crate::value::{Erased, Stored};

/// What a reader and an entry must agree on, beside the key.
#[derive(Clone, Copy, Debug)]
pub(crate) struct EntryType {
    type_id: TypeId,
    stamp: TypeStamp,
    has_tags: bool,
    /// Of the set of tags. `None` for a reader whose key decides its rows, and that has not made their tags.
    digest: Option<u64>,
    /// With the follower's tokens in place of the tags of rows.
    digest_without_rows: u64,
}

impl EntryType {
    #[inline(always)]
    pub fn new(type_id: TypeId, policy: &Policy, tags: &[Key]) -> Self {
        let declared = || &tags[..tags.iter().take_while(|tag| !is_row_tag(tag)).count()];
        Self {
            type_id,
            stamp: TypeStamp::new(type_id, policy.version),
            has_tags: !tags.is_empty() || policy.has_result_tags(),
            digest: Some(digest_of(tags).wrapping_add(policy.result_tags)),
            digest_without_rows: if policy.has_reads() { digest_of(declared()).wrapping_add(policy.tokens) } else { 0 },
        }
    }

    /// `tokens` is a policy's.
    #[inline(always)]
    pub fn without_rows(type_id: TypeId, version: u32, declared: &[Key], tokens: u64) -> Self {
        let digest_without_rows = digest_of(declared).wrapping_add(tokens);
        Self { type_id, stamp: TypeStamp::new(type_id, version), has_tags: true, digest: None, digest_without_rows }
    }

    /// Whether this reader may use an entry of that type.
    #[inline(always)]
    pub fn accepts(&self, entry: &Self) -> bool {
        (self.type_id, self.stamp, self.has_tags) == (entry.type_id, entry.stamp, entry.has_tags)
            && match self.digest {
                Some(_) => self.digest == entry.digest,
                None => self.digest_without_rows == entry.digest_without_rows,
            }
    }

    /// Whether [`without_rows`](Self::without_rows) with no declared tags accepts it, apart from the downcast.
    #[inline(always)]
    pub(super) fn is_of(&self, stamp: TypeStamp, tokens: u64) -> bool {
        (self.stamp, self.digest_without_rows) == (stamp, tokens)
    }

    /// An entry in a namespace has a hidden tag.
    pub fn in_namespace(self) -> Self {
        Self { has_tags: true, ..self }
    }

    /// `None` with tags.
    #[inline(always)]
    pub(super) fn stamp(&self) -> Option<TypeStamp> {
        (!self.has_tags).then_some(self.stamp)
    }
}

#[inline(always)]
fn digest_of(tags: &[Key]) -> u64 {
    match tags {
        [] => 0,
        [tag] => hash(tag),
        [one, other] if one != other => hash(one).wrapping_add(hash(other)),
        _ => sum_of_distinct_hashes(tags),
    }
}

#[inline(always)]
fn hash(tag: &Key) -> u64 {
    xxh3_64(tag.as_bytes())
}

/// A caller's list can give any number of tags, and their limit is checked only later.
fn sum_of_distinct_hashes(tags: &[Key]) -> u64 {
    let mut hashes: SmallVec<[u64; 16]> = tags.iter().map(hash).collect();
    hashes.sort_unstable();
    hashes.dedup();
    hashes.into_iter().fold(0, u64::wrapping_add)
}

/// An [`EntryType`] without tags, small enough for a bucket. One type's versions never share a stamp. Two types rarely do,
/// and the value's downcast still tells them apart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct TypeStamp(u32);

impl TypeStamp {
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
    pub entry_type: EntryType,
    /// Of the function that stored it.
    pub instance: Option<Instance>,
    /// A plain hit until then.
    pub fresh_until: CoarseInstant,
    /// Its own, and those of its dependencies.
    pub tags: TagCells,
    pub dependencies: Option<Arc<Dependencies>>,
    pub weight: u32,
    /// `None` for a copy of another store's entry, which may be served only while invalidations are arriving.
    pub lifetime: Option<Box<Lifetime>>,
}

/// The times of an entry in the memory store.
#[derive(Clone)]
pub(crate) struct Lifetime {
    pub write_id: u64,
    pub written_at: CoarseInstant,
    /// After `fresh_until` it is due for a refresh, and after this it is a backup.
    pub expires_at: CoarseInstant,
    /// How long it lasts as a backup.
    pub backup_ttl: Duration,
    pub backup_until: CoarseInstant,
    pub is_provisional: bool,
}

impl Entry {
    /// Moves the expiry of an entry in the memory store, with its refresh point and its backup.
    pub fn set_expiry(&mut self, expires_at: CoarseInstant) {
        if let Some(lifetime) = &mut self.lifetime {
            self.fresh_until = expires_at - lifetime.expires_at.since(self.fresh_until);
            lifetime.expires_at = expires_at;
            lifetime.backup_until = expires_at + lifetime.backup_ttl;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(ids: impl IntoIterator<Item = u32>) -> Option<u64> {
        let tags: Vec<Key> = ids.into_iter().map(|id| Key::verbatim(&format!("user:{id}"))).collect();
        EntryType::new(TypeId::of::<u8>(), &Policy::new(), &tags).digest
    }

    #[test]
    fn only_the_set_of_tags_counts() {
        assert_eq!(
            [of([1, 1]), of([2, 1]), of([1, 2, 1]), of([3, 2, 1, 2])],
            [of([1]), of([1, 2]), of([1, 2]), of(1..4)]
        );
        assert!(of([]) != of([1]) && of([1]) != of([1, 2]) && of([1, 2]) != of(1..4));
    }

    /// Comparing each tag with every other would take hours.
    #[test]
    fn half_a_million_tags_do_not_hang() {
        let (sender, types) = std::sync::mpsc::channel();
        std::thread::spawn(move || sender.send((of(0..500_000), of((0..500_000).rev().chain(0..9)))));
        let (one, other) = types.recv_timeout(Duration::from_secs(60)).expect("it hangs");
        assert_eq!(one, other);
    }
}
