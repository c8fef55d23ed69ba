//! An entry's place in the index. Most hits read nothing else, so it fits in one line of the processor's cache.

use std::sync::atomic::{AtomicU8, Ordering};

use smallvec::SmallVec;

use super::compact_key::{CompactKey, Hashed};
use super::s3fifo::QueuePosition;
use super::{Entry, EntryType, TypeStamp};
use crate::base::CoarseInstant;
use crate::value::Erased;

const MAX_USES: u8 = 3;

/// An entry's share of the index, of the smaller ones that the allocator still holds, and of the queues.
const PLACE_BYTES: usize = 3 * size_of::<Bucket>() + 64;
const TAG_BYTES: usize = 208;
/// A tag that the entry names itself.
const NAME_BYTES: usize = size_of::<(crate::key::Key, u64)>();
/// What the allocator adds to a block.
const BLOCK_BYTES: usize = 16;

#[repr(align(64))]
pub(crate) struct Bucket {
    pub(super) compact: CompactKey,
    content: Content,
    /// The same as the entry's.
    fresh_until: CoarseInstant,
    pub(super) position: QueuePosition,
    /// Recent hits. A hot key's count is at its limit, so its readers write nothing.
    uses: AtomicU8,
}

const _: () = assert!(size_of::<Option<Bucket>>() == 64);

enum Content {
    /// A copy with a value, a short key, and no tags, dependencies or instance.
    Plain {
        value: Erased,
        is_shortcut: bool,
        stamp: TypeStamp,
    },
    Full(Box<Full>),
}

struct Full {
    entry: Entry,
    /// The key, if it is too long to be compact.
    long_text: SmallVec<[u8; 48]>,
}

/// The time of a read.
#[derive(Clone, Copy)]
pub(crate) struct ReadTime {
    pub now: CoarseInstant,
    /// Invalidations are arriving, so copies may be served.
    pub are_copies_coherent: bool,
}

/// A fresh entry's value.
#[derive(Clone, Copy)]
pub(crate) enum Offer<'a> {
    Absent,
    Value(&'a Erased),
    /// The value is this `Arc`.
    Shortcut(&'a Erased),
}

impl Bucket {
    /// With its weight in bytes.
    pub(super) fn new(hashed: Hashed<'_>, entry: Entry) -> (Self, u64) {
        let Hashed { compact, long_text, .. } = hashed;
        let (fresh_until, value_bytes) = (entry.fresh_until, u64::from(entry.weight));
        let content = match (entry.entry_type.stamp(), entry) {
            (
                Some(stamp),
                Entry { value: Some(value), shortcut, lifetime: None, instance: None, dependencies: None, .. },
            ) if long_text.is_none() => {
                Content::Plain { is_shortcut: shortcut.is_some(), value: shortcut.unwrap_or(value), stamp }
            }
            (_, entry) => Content::Full(Box::new(Full { entry, long_text: long_text.unwrap_or_default().into() })),
        };
        let bucket = Self { compact, content, fresh_until, position: QueuePosition::default(), uses: AtomicU8::new(0) };
        let own_bytes = PLACE_BYTES + bucket.full().map_or(0, Full::bytes);
        (bucket, value_bytes + own_bytes as u64)
    }

    /// No less than the weight that [`new`](Self::new) would give.
    pub(super) fn max_weight(key_bytes: usize, entry: &Entry) -> u64 {
        u64::from(entry.weight) + (PLACE_BYTES + Full::bytes_of(entry, key_bytes + BLOCK_BYTES)) as u64
    }

    #[inline(always)]
    pub(super) fn holds(&self, key: Hashed<'_>) -> bool {
        self.compact == key.compact
            && key.long_text.is_none_or(|text| self.full().is_some_and(|full| *full.long_text == *text))
    }

    #[inline(always)]
    fn full(&self) -> Option<&Full> {
        if let Content::Full(full) = &self.content { Some(full) } else { None }
    }

    /// `None` for a plain copy, as in the next one.
    pub(super) fn entry(&self) -> Option<&Entry> {
        self.full().map(|full| &full.entry)
    }

    pub(super) fn change<T>(&mut self, change: impl FnOnce(&mut Entry) -> T) -> Option<T> {
        let Content::Full(full) = &mut self.content else { return None };
        let result = change(&mut full.entry);
        self.fresh_until = full.entry.fresh_until;
        Some(result)
    }

    /// Offers the value to `take` if it is fresh. True if that took it, which it must do only for its own type.
    /// `may_use` is asked about an entry that has an instance or dependencies.
    #[inline(always)]
    pub fn offer(
        &self,
        at: ReadTime,
        entry_type: &EntryType,
        may_use: impl Fn(&Entry) -> bool,
        mut take: impl FnMut(Offer<'_>) -> bool,
    ) -> bool {
        self.use_if_fresh(at)
            && match &self.content {
                Content::Plain { value, is_shortcut, stamp } => {
                    entry_type.stamp() == Some(*stamp)
                        && take(if *is_shortcut { Offer::Shortcut(value) } else { Offer::Value(value) })
                }
                Content::Full(full) => {
                    let Entry { value, shortcut, tags, instance, dependencies, .. } = &full.entry;
                    entry_type.accepts(&full.entry.entry_type)
                        && tags.are_alive()
                        && ((instance.is_none() && dependencies.is_none()) || may_use(&full.entry))
                        && (shortcut.as_ref().is_some_and(|shortcut| take(Offer::Shortcut(shortcut)))
                            || take(value.as_ref().map_or(Offer::Absent, Offer::Value)))
                }
            }
    }

    /// The value of a plain copy, if it is fresh and an `Arc`.
    #[inline(always)]
    pub fn shortcut(&self, at: ReadTime, wanted: TypeStamp) -> Option<&Erased> {
        let Content::Plain { value, is_shortcut: true, stamp } = &self.content else { return None };
        (*stamp == wanted && self.use_if_fresh(at)).then_some(value)
    }

    /// The same for a copy that has only the tags of its rows.
    #[inline(always)]
    pub fn followed_shortcut(&self, at: ReadTime, wanted: TypeStamp, tokens: u64) -> Option<&Erased> {
        let Entry { shortcut, entry_type, tags, instance: None, dependencies: None, .. } = self.entry()? else {
            return None;
        };
        shortcut.as_ref().filter(|_| entry_type.is_of(wanted, tokens) && tags.are_alive() && self.use_if_fresh(at))
    }

    #[inline(always)]
    fn use_if_fresh(&self, at: ReadTime) -> bool {
        let is_fresh = at.now < self.fresh_until
            && (at.are_copies_coherent || self.entry().is_some_and(|entry| entry.lifetime.is_some()));
        if is_fresh {
            self.note_use();
        }
        is_fresh
    }

    #[inline(always)]
    pub(super) fn note_use(&self) {
        let uses = self.uses.load(Ordering::Relaxed);
        if uses < MAX_USES {
            self.uses.store(uses + 1, Ordering::Relaxed);
        }
    }

    pub(super) fn uses(&mut self) -> &mut u8 {
        self.uses.get_mut()
    }
}

impl Full {
    fn bytes(&self) -> usize {
        let key_bytes = if self.long_text.spilled() { self.long_text.len() + BLOCK_BYTES } else { 0 };
        Self::bytes_of(&self.entry, key_bytes)
    }

    fn bytes_of(entry: &Entry, key_bytes: usize) -> usize {
        let lifetime_bytes = entry.lifetime.as_deref().map_or(0, |lifetime| size_of_val(lifetime) + BLOCK_BYTES);
        let names = entry.dependencies.as_ref().map_or(0, |dependencies| dependencies.tags.len());
        let tag_bytes = entry.tags.len() * TAG_BYTES + names * NAME_BYTES;
        size_of::<Self>() + BLOCK_BYTES + key_bytes + lifetime_bytes + tag_bytes
    }
}
