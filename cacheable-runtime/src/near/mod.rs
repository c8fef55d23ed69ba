//! What this process holds of a shared store: local copies, the entries of degraded mode, and loads under way. Every
//! invalidation passes through here, from this process or from another.

mod fates;
pub(crate) mod single_flight;

use std::sync::Arc;
use std::time::Duration;

use self::fates::Fates;
pub(crate) use self::single_flight::{Flight, FlightResult, Lane, Leader, Role, SharedAnswer, Validity};
use crate::base::{AtomicInstant, BoxError, CoarseInstant, SeqNo, Sequence};
use crate::config::Config;
use crate::entry::EntrySpec;
use crate::inputs::{Dependencies, LogMark, TagCells};
use crate::key::Key;
use crate::near::single_flight::SingleFlight;
use crate::store::{HEARTBEAT_TTL, Listener, MemoryStore, Removal, Store};
use crate::table::{Entry, Table};
use crate::value::Stored;

/// Heartbeats go on for this long after the start, and after the last copy has expired.
const HEARTBEAT_GRACE: Duration = Duration::from_secs(5);

pub(crate) struct NearCache {
    table: Arc<Table>,
    degraded: Arc<MemoryStore>,
    /// The same, behind the storage interface.
    pub degraded_store: Store,
    /// No copy is fresh after this.
    has_copies_until: AtomicInstant,
    /// Every invalidation from before this has arrived.
    heard_at: AtomicInstant,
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

    /// Orders this process's reads, loads and invalidations.
    #[inline]
    pub fn sequence(&self) -> &Sequence {
        &self.table.tags.log.sequence
    }

    /// False if one of the keys or tags may have been invalidated since.
    pub fn are_untouched<'a>(&self, names: impl IntoIterator<Item = &'a Key>, since: SeqNo) -> bool {
        self.table.tags.log.are_untouched(names, LogMark { order: since, ..LogMark::default() }, Duration::ZERO)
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
        self.table.insert_if(&spec.key, copy, || self.are_untouched([&spec.key], guard.current_at));
        Ok(())
    }

    /// Leaves no way for a later call to get what this process holds for the key or tag.
    ///
    /// Call it after the store has acted, so that it also voids the copies of reads that ran ahead of that.
    pub fn invalidate(&self, key: &Key, removal: Removal) {
        // In this order: a flight that starts in between must not find the old entry.
        self.degraded.remove(key, if removal == Removal::Expire { Removal::Evict } else { removal });
        if !removal.is_of_tag() {
            self.flights.invalidate(key);
            self.fates.note_evicted(key, self.table.now());
        }
    }

    pub fn clear(&self) {
        self.table.tags.log.note_gap(self.table.now());
        self.degraded.clear();
        self.flights.invalidate_all();
    }
}

impl Listener for NearCache {
    fn removed(&self, key: &Key, removal: Removal) {
        self.invalidate(key, removal);
    }

    fn own_removal_returned(&self, key: &Key, removal: Removal) {
        if removal.is_of_tag() {
            self.table.tags.log.note(key, self.table.now());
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
