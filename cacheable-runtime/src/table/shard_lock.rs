//! The lock around a shard.

use std::ops::{Deref, DerefMut};
use std::sync::PoisonError;

use crossbeam_utils::sync::{ShardedLock, ShardedLockReadGuard, ShardedLockWriteGuard};

use super::index::PrefetchHint;
use super::shard::Shard;

/// A reader takes one of several locks, picked by its thread, so that threads do not fight over a hot key's
/// lock. A writer takes them all. Poisoning is ignored: one value's panicking `Drop` must not fail other keys.
#[repr(align(128))]
pub(super) struct ShardLock {
    shard: ShardedLock<Shard>,
    pub prefetch_hint: PrefetchHint,
}

/// The write lock. Its release publishes where the buckets now are.
pub(super) struct WriteGuard<'a> {
    shard: ShardedLockWriteGuard<'a, Shard>,
    prefetch_hint: &'a PrefetchHint,
}

impl ShardLock {
    pub fn new(shard: Shard) -> Self {
        Self { shard: ShardedLock::new(shard), prefetch_hint: PrefetchHint::default() }
    }

    #[inline(always)]
    pub fn read(&self) -> ShardedLockReadGuard<'_, Shard> {
        self.shard.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn write(&self) -> WriteGuard<'_> {
        WriteGuard {
            shard: self.shard.write().unwrap_or_else(PoisonError::into_inner),
            prefetch_hint: &self.prefetch_hint,
        }
    }
}

impl Deref for WriteGuard<'_> {
    type Target = Shard;

    fn deref(&self) -> &Shard {
        &self.shard
    }
}

impl DerefMut for WriteGuard<'_> {
    fn deref_mut(&mut self) -> &mut Shard {
        &mut self.shard
    }
}

impl Drop for WriteGuard<'_> {
    fn drop(&mut self) {
        self.prefetch_hint.follow(self.shard.index());
    }
}
