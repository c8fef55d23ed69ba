//! Tags in this process. Entries point to their tags, so evicting one touches no entry.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;

use super::eviction_log::{EvictionLog, LogMark};
use crate::base::sweep;
use crate::key::{Key, table_tag, tokens_in};

/// Whether each of an entry's tags has been evicted since it was captured. The pointer is thin, since most
/// entries have none.
#[derive(Clone, Default)]
pub(crate) struct TagCells(Option<Arc<Vec<Arc<AtomicBool>>>>);

impl TagCells {
    #[inline]
    pub fn are_alive(&self) -> bool {
        self.0.as_ref().is_none_or(|cells| cells.iter().all(|evicted| !evicted.load(Ordering::Acquire)))
    }

    pub fn first_evicted(&self) -> Option<usize> {
        self.0.as_ref()?.iter().position(|evicted| evicted.load(Ordering::Acquire))
    }

    pub fn and(&self, other: &Self) -> Self {
        match (&self.0, &other.0) {
            (Some(own), Some(other)) => Self(Some(Arc::new([&own[..], other].concat()))),
            (own, other) => Self(own.clone().or_else(|| other.clone())),
        }
    }

    pub fn len(&self) -> usize {
        self.0.as_ref().map_or(0, |cells| cells.len())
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
        let more = more.0.iter().flat_map(|cells| cells.iter());
        self.cells.extend(more.filter(|cell| self.addresses.insert(Arc::as_ptr(cell).addr())).cloned());
    }
}

impl From<CellSet> for TagCells {
    fn from(set: CellSet) -> Self {
        Self((!set.cells.is_empty()).then(|| Arc::new(set.cells)))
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
        TagCells(Some(Arc::new(tags.iter().chain(&tables_of(tags)).map(cell).collect())))
    }

    /// Captures tags whose names have only now been learned, as if it were still at the mark, or `lag` before it.
    pub fn capture_at(&self, tags: &[Key], mark: LogMark, lag: Duration) -> TagCells {
        // In this order: an eviction is in the log before it touches a cell.
        let (cells, log) = (self.capture(tags), &self.log);
        let are_untouched =
            log.are_untouched(tags, mark, lag) && log.are_untouched(&tables_of(tags), mark, Duration::ZERO);
        if are_untouched { cells } else { TagCells(Some(Arc::new(vec![Arc::new(AtomicBool::new(true))]))) }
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
