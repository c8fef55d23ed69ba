//! Tags in this process. Entries point to their tags, so evicting one touches no entry.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use smallvec::{SmallVec, smallvec};

use super::eviction_log::{EvictionLog, LogMark};
use crate::base::sweep;
use crate::key::{Key, table_tag, tokens_in};

/// Whether each of an entry's tags has been evicted since it was captured. A row's tag and that of its table are held in
/// place, which spares a hit two waits for memory.
#[derive(Clone, Default)]
pub(crate) struct TagCells(SmallVec<[Arc<AtomicBool>; 2]>);

impl TagCells {
    #[inline]
    pub fn are_alive(&self) -> bool {
        self.first_evicted().is_none()
    }

    #[inline]
    pub fn first_evicted(&self) -> Option<usize> {
        self.0.iter().position(|evicted| evicted.load(Ordering::Acquire))
    }

    pub fn and(&self, other: &Self) -> Self {
        Self(self.0.iter().chain(&other.0).cloned().collect())
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }
}

/// Collects cells, each once.
#[derive(Default)]
pub(crate) struct CellSet {
    cells: Vec<Arc<AtomicBool>>,
    addresses: HashSet<usize>,
}

impl CellSet {
    pub fn add(&mut self, more: &TagCells) {
        self.cells.extend(more.0.iter().filter(|cell| self.addresses.insert(Arc::as_ptr(cell).addr())).cloned());
    }
}

impl From<CellSet> for TagCells {
    fn from(set: CellSet) -> Self {
        Self(set.cells.into())
    }
}

#[derive(Default)]
pub(crate) struct Tags {
    cells: Mutex<HashMap<Box<[u8]>, Weak<AtomicBool>>>,
    pub log: EvictionLog,
}

fn tables_of(tags: &[Key]) -> Vec<Key> {
    tokens_in(tags).into_iter().map(table_tag).collect()
}

impl Tags {
    /// A row's tag brings that of its whole table with it.
    pub fn capture(&self, tags: &[Key]) -> TagCells {
        if tags.is_empty() {
            return TagCells::default();
        }
        let mut cells = self.cells.lock();
        let cell = |tag: &Key| {
            cells.get(tag.as_bytes()).and_then(Weak::upgrade).unwrap_or_else(|| {
                let cell = Arc::default();
                sweep(&mut cells, |cell| cell.strong_count() > 0);
                cells.insert(tag.as_bytes().into(), Arc::downgrade(&cell));
                cell
            })
        };
        TagCells(tags.iter().chain(&tables_of(tags)).map(cell).collect())
    }

    /// Captures tags whose names have only now been learned, as if it were still at the mark, or `lag` before it.
    pub fn capture_at(&self, tags: &[Key], mark: LogMark, lag: Duration) -> TagCells {
        // In this order: an eviction is in the log before it touches a cell.
        let (cells, log) = (self.capture(tags), &self.log);
        let are_untouched =
            log.are_untouched(tags, mark, lag) && log.are_untouched(&tables_of(tags), mark, Duration::ZERO);
        if are_untouched { cells } else { TagCells(smallvec![Arc::new(AtomicBool::new(true))]) }
    }

    /// Note it in the log first.
    pub fn evict(&self, tag: &Key) {
        // The lock is held to the end, so that a second evictor cannot return before the first has marked the cell.
        let mut cells = self.cells.lock();
        if let Some(evicted) = cells.remove(tag.as_bytes()).as_ref().and_then(Weak::upgrade) {
            evicted.store(true, Ordering::Release);
        }
    }
}
