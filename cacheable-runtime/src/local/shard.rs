//! The lock around a table.

use std::ops::{Deref, DerefMut};
use std::sync::PoisonError;

use crossbeam_utils::sync::{ShardedLock, ShardedLockReadGuard, ShardedLockWriteGuard};

use super::index::Whereabouts;
use super::table::Table;

/// A reader takes one of several locks, picked by its thread, so that threads do not fight over a hot key's
/// lock. A writer takes them all. Poisoning is ignored: one value's panicking `Drop` must not fail other keys.
#[repr(align(128))]
pub(super) struct Shard {
    table: ShardedLock<Table>,
    pub whereabouts: Whereabouts,
}

/// The write lock. Its release publishes where the slots now are.
pub(super) struct Writing<'a> {
    table: ShardedLockWriteGuard<'a, Table>,
    whereabouts: &'a Whereabouts,
}

impl Shard {
    pub fn new(table: Table) -> Self {
        Self { table: ShardedLock::new(table), whereabouts: Whereabouts::default() }
    }

    #[inline(always)]
    pub fn read(&self) -> ShardedLockReadGuard<'_, Table> {
        self.table.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn write(&self) -> Writing<'_> {
        Writing { table: self.table.write().unwrap_or_else(PoisonError::into_inner), whereabouts: &self.whereabouts }
    }
}

impl Deref for Writing<'_> {
    type Target = Table;

    fn deref(&self) -> &Table {
        &self.table
    }
}

impl DerefMut for Writing<'_> {
    fn deref_mut(&mut self) -> &mut Table {
        &mut self.table
    }
}

impl Drop for Writing<'_> {
    fn drop(&mut self) {
        self.whereabouts.follow(self.table.index());
    }
}
