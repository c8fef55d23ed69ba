//! What this process holds of a shared store: local copies, the entries of degraded mode, and loads under way. Every
//! invalidation passes through here, from this process or from another.

mod fates;
pub(crate) mod single_flight;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use self::fates::Fates;
use crate::base::error::BoxError;
use crate::base::time::{AtomicInstant, CoarseInstant, SeqNo, Sequence};
use crate::config::Config;
use crate::entry::EntrySpec;
use crate::inputs::read_set::Dependencies;
use crate::inputs::tags::TagCells;
use crate::key::Key;
use crate::near::single_flight::SingleFlight;
use crate::store::{HEARTBEAT_TTL, Listener, MemoryStore, Removal, Store};
use crate::table::{Entry, Table};
use crate::value::Stored;

/// Heartbeats go on for this long after the start, and after the last copy has expired.
const HEARTBEAT_GRACE: Duration = Duration::from_secs(5);
const STRIPES: usize = 4096;

pub(crate) struct NearCache {
    table: Arc<Table>,
    degraded: Arc<MemoryStore>,
    /// The same, behind the storage interface.
    pub degraded_store: Store,
    /// When a key or tag of each stripe was last invalidated. Sharing a stripe can only cost a copy.
    invalidated_at: Box<[AtomicU64]>,
    cleared_at: AtomicU64,
    /// No copy is fresh after this.
    has_copies_until: AtomicInstant,
    /// Every invalidation from before this has arrived.
    heard_at: AtomicInstant,
    /// Orders this process's reads, loads and invalidations.
    pub sequence: Sequence,
    pub flights: Arc<SingleFlight>,
    pub fates: Fates,
}

/// What must still hold for a value to be kept as a copy.
#[derive(Clone, Copy)]
pub(crate) struct CopyGuard<'a> {
    /// The value was current then, so the key must not have been invalidated since.
    pub current_at: SeqNo,
    /// Captured before that.
    pub tags: &'a TagCells,
    pub dependencies: Option<&'a Arc<Dependencies>>,
}

impl NearCache {
    pub fn new(table: Arc<Table>, config: &Config) -> Self {
        let degraded = Arc::new(MemoryStore::degraded(Arc::clone(&table), config));
        let has_copies_until = AtomicInstant::default();
        has_copies_until.raise(table.now());
        Self {
            has_copies_until,
            heard_at: AtomicInstant::default(),
            degraded_store: Store::Memory(Arc::clone(&degraded)),
            degraded,
            table,
            invalidated_at: (0..STRIPES).map(|_| AtomicU64::new(0)).collect(),
            cleared_at: AtomicU64::new(0),
            sequence: Sequence::default(),
            fates: Fates::new(),
            flights: Arc::new(SingleFlight::new(config)),
        }
    }

    /// Whether a heartbeat has proved that no invalidation is missing.
    pub fn is_coherent(&self) -> bool {
        self.table.now() < self.table.coherent_until.get()
    }

    /// Whether every invalidation that is this old has arrived.
    pub fn has_heard_within(&self, time: Duration) -> bool {
        let heard_at = self.heard_at.get();
        heard_at != CoarseInstant::PAST && self.table.now() + CoarseInstant::LAG < heard_at + time
    }

    /// Captures tags whose names have only now been learned, as if it were still `read_at`.
    pub fn capture_since(&self, tags: &[Key], read_at: SeqNo) -> TagCells {
        // In this order: an invalidation marks its stripe before it touches a cell.
        let cells = self.table.capture_tags(tags);
        let are_untouched = tags.iter().all(|tag| self.is_untouched(tag, read_at));
        if are_untouched { cells } else { TagCells::dead() }
    }

    /// False if the key or tag may have been invalidated since.
    pub fn is_untouched(&self, name: &Key, since: SeqNo) -> bool {
        let is_before = |event: &AtomicU64| SeqNo(event.load(Ordering::SeqCst)) <= since;
        is_before(self.stripe(&name.split_hidden().1)) && is_before(&self.cleared_at)
    }

    /// Keeps a copy until `fresh_until`, or for the entry's `local` time if that is shorter.
    pub fn keep_copy(
        &self,
        spec: &EntrySpec,
        value: &Stored,
        fresh_until: CoarseInstant,
        guard: CopyGuard<'_>,
    ) -> Result<(), BoxError> {
        let fresh_until = fresh_until.min(self.table.now() + spec.policy.local - CoarseInstant::LAG);
        let copy =
            Entry { fresh_until, tags: guard.tags.clone(), ..spec.local_copy(value, guard.dependencies.cloned())? };
        self.table.check_room(&spec.key, &copy)?;
        self.has_copies_until.raise(fresh_until);
        self.table.insert_if(&spec.key, copy, || self.is_untouched(&spec.key, guard.current_at));
        Ok(())
    }

    /// Leaves no way for a later call to get what this process holds for the key or tag.
    ///
    /// Call it after the store has acted, so that it also voids the copies of reads that ran ahead of that.
    pub fn invalidate(&self, key: &Key, removal: Removal) {
        self.stripe(key).fetch_max(self.sequence.next().0, Ordering::SeqCst);
        // In this order: a flight that starts in between must not find the old entry.
        self.degraded.remove(key, if removal == Removal::Expire { Removal::Evict } else { removal });
        if !removal.is_of_tag() {
            self.flights.invalidate(key);
            self.fates.note_evicted(key, self.table.now());
        }
    }

    pub fn clear(&self) {
        self.cleared_at.fetch_max(self.sequence.next().0, Ordering::SeqCst);
        self.table.tag_log().note_gap(self.table.now());
        self.degraded.clear();
        self.flights.invalidate_all();
    }

    fn stripe(&self, key: &Key) -> &AtomicU64 {
        &self.invalidated_at[(self.table.hash(key) >> 8) as usize % STRIPES]
    }
}

impl Listener for NearCache {
    fn removed(&self, key: &Key, removal: Removal) {
        self.invalidate(key, removal);
    }

    fn own_removal_returned(&self, key: &Key, removal: Removal) {
        if removal.is_of_tag() {
            removal.tags(key).for_each(|tag| self.table.tag_log().note(&tag, self.table.now()));
        }
    }

    fn cleared(&self) {
        self.clear();
    }

    fn has_copies(&self) -> bool {
        self.table.now() < self.has_copies_until.get() + HEARTBEAT_GRACE
    }

    fn coherent_until(&self, until: CoarseInstant) {
        self.table.coherent_until.set(until);
        self.heard_at.raise(until - HEARTBEAT_TTL);
    }
}
