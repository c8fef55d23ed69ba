//! One shard of the table: entries within a capacity.

use foldhash::fast::SeedableRandomState;

use super::Entry;
use super::bucket::Bucket;
use super::compact_key::Hashed;
use super::index::Index;
use super::s3fifo::{Member, Queue, S3Fifo};

/// Bounds the search for an entry that nobody reads, during which the shard is locked.
const MAX_REINSERTIONS: usize = 256;

pub(super) struct Shard {
    index: Index,
    /// Has a position for each bucket of the index, and no other.
    eviction_order: S3Fifo,
    capacity: u64,
}

impl Shard {
    pub fn new(capacity: u64, hasher: SeedableRandomState) -> Self {
        Self { index: Index::new(hasher), eviction_order: S3Fifo::default(), capacity }
    }

    pub fn index(&self) -> &Index {
        &self.index
    }

    /// Entries, and their weight in bytes.
    pub fn size(&self) -> (u64, u64) {
        (self.index.len() as u64, self.eviction_order.weight())
    }

    #[inline(always)]
    pub fn get(&self, key: Hashed<'_>) -> Option<&Bucket> {
        self.index.find(key.hash, |bucket| bucket.holds(key)).map(|(_, bucket)| bucket)
    }

    /// The change must leave the entry's weight as it is.
    pub fn update<T>(&mut self, key: Hashed<'_>, change: impl FnOnce(&mut Entry) -> T) -> Option<T> {
        self.index.find_mut(key.hash, |bucket| bucket.holds(key))?.1.change(change)
    }

    /// An entry that outweighs the whole shard only removes the key's old one.
    pub fn insert(&mut self, key: Hashed<'_>, entry: Entry) {
        let uses = self.take(key).map_or(0, |mut old| *old.uses());
        let (mut bucket, weight) = Bucket::new(key, entry);
        let Some(room) = self.capacity.checked_sub(weight) else { return };
        let queue = self.eviction_order.queue_for(key.hash);
        let mut reinsertions = MAX_REINSERTIONS;
        while self.eviction_order.weight() > room && self.evict_one(&mut reinsertions).is_some() {}
        *bucket.uses() = uses;
        bucket.position = self.eviction_order.join(queue, Member { hash: key.hash, weight });
        self.index.insert(bucket);
    }

    pub fn remove(&mut self, key: Hashed<'_>) {
        self.take(key);
    }

    fn take(&mut self, key: Hashed<'_>) -> Option<Bucket> {
        let (place, _) = self.index.find(key.hash, |bucket| bucket.holds(key))?;
        let mut bucket = self.index.remove(place)?;
        self.eviction_order.leave(bucket.position);
        // A key that was in use goes straight to the main queue with its next value.
        if bucket.position.queue() == Queue::Main || *bucket.uses() > 0 {
            self.eviction_order.remember(key.hash);
        }
        Some(bucket)
    }

    /// Evicts the oldest entry, or if it was read, sends it to the back of the main queue.
    fn evict_one(&mut self, reinsertions: &mut usize) -> Option<()> {
        let (position, member) = self.eviction_order.oldest(self.capacity)?;
        let (place, bucket) = self.index.find_mut(member.hash, |bucket| bucket.position == position)?;
        self.eviction_order.leave(position);
        if *bucket.uses() > 0 && *reinsertions > 0 {
            *reinsertions -= 1;
            *bucket.uses() = if position.queue() == Queue::Main { *bucket.uses() - 1 } else { 0 };
            bucket.position = self.eviction_order.join(Queue::Main, member);
        } else {
            if position.queue() == Queue::Small {
                self.eviction_order.remember(member.hash);
            }
            self.index.remove(place);
        }
        Some(())
    }
}

#[cfg(test)]
mod tests;
