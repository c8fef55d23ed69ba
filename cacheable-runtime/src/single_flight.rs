//! Single-flight: of the calls in this process that miss one key, one leads and the others wait for its result.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::SetOnce;

use crate::codec::Stored;
use crate::key::Key;
use crate::table::{EntryType, TagCells};
use crate::time::{Clock, CoarseInstant, SeqNo};
use crate::tuning::Tuning;

type Shard = Mutex<HashMap<(Key, Lane), Arc<Flight>>>;

/// A key can have one flight in each lane.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Lane {
    Main,
    /// For calls that have stopped waiting for the main flight, or for another process's lock.
    AfterTimeout,
}

pub(crate) struct SingleFlight {
    shards: [Shard; 16],
    hasher: foldhash::fast::RandomState,
    clock: Clock,
    max_hold: Duration,
}

pub(crate) struct Flight {
    result: SetOnce<FlightResult>,
    /// After this, the leader counts as stuck, and a new call leads a flight of its own.
    joinable_until: CoarseInstant,
    clock: Clock,
}

pub(crate) enum FlightResult {
    Answered(SharedAnswer),
    /// The body failed, or its result cannot be shared.
    Failed,
    /// The leader left without an answer, through no fault of the body.
    Abandoned,
}

/// A leader's answer, with what a follower needs to decide whether it may take it.
pub(crate) struct SharedAnswer {
    pub value: Stored,
    pub entry_type: EntryType,
    pub instance: Option<u16>,
    /// It was built from a backup, so no body around a follower may store it.
    pub is_from_backup: bool,
    pub validity: Validity,
    pub tags: TagCells,
}

impl From<SharedAnswer> for FlightResult {
    fn from(answer: SharedAnswer) -> Self {
        Self::Answered(answer)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Validity {
    /// The answer was current at this point, so any call that began earlier may take it.
    pub current_at: SeqNo,
    /// A call in degraded mode may also take it if it began before this. Such a call hears of evictions only from this
    /// process, and those detach the flight or kill one of its tags.
    pub degraded_until: CoarseInstant,
}

pub(crate) enum Role {
    Leader(Leader),
    Follower(Arc<Flight>),
}

/// Dropping it abandons the flight, and one of the followers leads the next.
pub(crate) struct Leader {
    flights: Arc<SingleFlight>,
    id: (Key, Lane),
    flight: Arc<Flight>,
}

impl SingleFlight {
    pub fn new(tuning: &Tuning) -> Self {
        Self { shards: Default::default(), hasher: Default::default(), clock: tuning.clock, max_hold: tuning.max_hold }
    }

    fn shard(&self, key: &Key) -> &Shard {
        #[cfg(test)]
        crate::switch_point::here();
        &self.shards[self.hasher.hash_one(key) as usize % self.shards.len()]
    }

    pub fn join(self: &Arc<Self>, key: &Key, lane: Lane) -> Role {
        let id = (key.clone(), lane);
        let now = self.clock.now();
        let mut flights = self.shard(key).lock();
        if let Some(flight) = flights.get(&id).filter(|flight| now < flight.joinable_until) {
            return Role::Follower(Arc::clone(flight));
        }
        let flight =
            Arc::new(Flight { result: SetOnce::new(), joinable_until: now + self.max_hold, clock: self.clock });
        flights.insert(id.clone(), Arc::clone(&flight));
        Role::Leader(Leader { flights: Arc::clone(self), id, flight })
    }

    /// The key's flights go on for the calls that have joined them, but no other call can join.
    pub fn detach(&self, key: &Key) {
        let mut flights = self.shard(key).lock();
        if !flights.is_empty() {
            for lane in [Lane::Main, Lane::AfterTimeout] {
                flights.remove(&(key.clone(), lane));
            }
        }
    }

    pub fn detach_all(&self) {
        self.shards.iter().for_each(|flights| flights.lock().clear());
    }
}

impl Flight {
    /// `None` once the leader counts as stuck.
    pub async fn result(&self) -> Option<&FlightResult> {
        let left = self.joinable_until.since(self.clock.now()) + CoarseInstant::LAG;
        tokio::time::timeout(left, self.result.wait()).await.ok()
    }
}

impl Leader {
    pub fn complete(self, result: FlightResult) {
        self.leave(result);
    }

    /// The flight is unlisted first, so that a follower that cannot use the result leads the next one.
    fn leave(&self, result: FlightResult) {
        let mut flights = self.flights.shard(&self.id.0).lock();
        if flights.get(&self.id).is_some_and(|listed| Arc::ptr_eq(listed, &self.flight)) {
            flights.remove(&self.id);
        }
        drop(flights);
        let _ = self.flight.result.set(result);
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        if !self.flight.result.initialized() {
            self.leave(FlightResult::Abandoned);
        }
    }
}
