//! Flights: of the calls in this process that miss one key, one leads and the rest follow.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::SetOnce;

use super::{Kind, Local, TagCells};
use crate::clock::{Moment, Tick};
use crate::codec::Stored;
use crate::key::Key;

type Shard = Mutex<HashMap<(Key, Lane), Arc<Flight>>>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Lane {
    Main,
    /// For calls that have given up on the main flight, or on another process's lock.
    Overdue,
}

#[derive(Default)]
pub(super) struct Flights {
    shards: [Shard; 16],
    hasher: foldhash::fast::RandomState,
}

pub(crate) struct Flight {
    landing: SetOnce<Landing>,
    /// After this, a new call leads a flight of its own.
    joinable_until: Moment,
}

pub(crate) enum Landing {
    Shared(Shared),
    Failed,
    /// The leader left without an answer, through no fault of the body.
    Abandoned,
}

/// A leader's answer, and who may take it.
pub(crate) struct Shared {
    pub value: Stored,
    pub kind: Kind,
    pub instance: Option<u16>,
    /// It was built from a backup, so no body around a taker may store it.
    pub is_from_backup: bool,
    /// It was current at this tick, so any call that began earlier may take it.
    pub current_at: Tick,
    /// A call without Redis may also take it if it began before this. Such a call hears of evictions only
    /// from this process, and those detach the flight or kill a tag.
    pub stands_in_until: Moment,
    pub tags: TagCells,
}

pub(crate) enum Role {
    Lead(Leader),
    Follow(Arc<Flight>),
}

/// Dropping it hands the flight on.
pub(crate) struct Leader {
    local: Arc<Local>,
    id: (Key, Lane),
    flight: Arc<Flight>,
}

impl Local {
    pub fn join_flight(self: &Arc<Self>, key: &Key, lane: Lane, max_hold: Duration) -> Role {
        let (id, now) = ((key.clone(), lane), Moment::now());
        let mut flights = self.flights.shard(key).lock();
        if let Some(flight) = flights.get(&id).filter(|flight| now < flight.joinable_until) {
            return Role::Follow(Arc::clone(flight));
        }
        let flight = Arc::new(Flight { landing: SetOnce::new(), joinable_until: now + max_hold });
        flights.insert(id.clone(), Arc::clone(&flight));
        Role::Lead(Leader { local: Arc::clone(self), id, flight })
    }
}

impl Flights {
    fn shard(&self, key: &Key) -> &Shard {
        #[cfg(test)]
        crate::interleavings::switch_point();
        &self.shards[self.hasher.hash_one(key) as usize % self.shards.len()]
    }

    /// The key's flights go on for those who have joined, but nobody else can join them.
    pub fn detach(&self, key: &Key) {
        let mut flights = self.shard(key).lock();
        if !flights.is_empty() {
            for lane in [Lane::Main, Lane::Overdue] {
                flights.remove(&(key.clone(), lane));
            }
        }
    }

    pub fn detach_all(&self) {
        self.shards.iter().for_each(|flights| flights.lock().clear());
    }
}

impl Flight {
    /// `None` once the flight has lasted too long to wait for.
    pub async fn landing(&self) -> Option<&Landing> {
        let left = self.joinable_until.since(Moment::now()) + Moment::LAG;
        tokio::time::timeout(left, self.landing.wait()).await.ok()
    }
}

impl Leader {
    pub fn land(self, landing: Landing) {
        self.leave(landing);
    }

    /// Unlisted first, so that a follower who cannot use the answer leads the next flight.
    fn leave(&self, landing: Landing) {
        let mut flights = self.local.flights.shard(&self.id.0).lock();
        if flights.get(&self.id).is_some_and(|listed| Arc::ptr_eq(listed, &self.flight)) {
            flights.remove(&self.id);
        }
        drop(flights);
        let _ = self.flight.landing.set(landing);
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        if !self.flight.landing.initialized() {
            self.leave(Landing::Abandoned);
        }
    }
}
