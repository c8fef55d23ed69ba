//! The lock around a table.

use std::sync::PoisonError;

use crossbeam_utils::sync::{ShardedLock, ShardedLockReadGuard, ShardedLockWriteGuard};

use super::table::Table;

/// A reader takes one of several locks, picked by its thread, so that threads do not fight over a hot key's
/// lock. A writer takes them all. Poisoning is ignored: one value's panicking `Drop` must not fail other keys.
#[repr(align(128))]
pub(super) struct Shard(ShardedLock<Table>);

impl Shard {
    pub fn new(table: Table) -> Self {
        Self(ShardedLock::new(table))
    }

    #[inline(always)]
    pub fn read(&self) -> ShardedLockReadGuard<'_, Table> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn write(&self) -> ShardedLockWriteGuard<'_, Table> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}
