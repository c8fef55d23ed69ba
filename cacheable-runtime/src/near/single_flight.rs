//! Single-flight: of the calls in this process that miss one key, one leads and the others wait for its result.
//!
//! An invalidation detaches a running load, so that the next call need not wait for a result that it cannot take. The
//! load that follows is not detached in turn. So a key that is written faster than it loads has one load at a time.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce};

use crate::base::{Clock, CoarseInstant, SeqNo};
use crate::config::Config;
use crate::inputs::{Inputs, TagCells};
use crate::key::Key;
use crate::table::EntryType;
use crate::value::Stored;

type Shard = Mutex<HashMap<(Key, Lane), Arc<Flight>>>;

/// A key can have one flight in each lane.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Lane {
    Main,
    /// For calls that have stopped waiting for the main flight, or for another process's lock.
    AfterTimeout,
    /// The read that is to become a local copy.
    Read,
}

pub(crate) struct SingleFlight {
    shards: [Shard; 16],
    hasher: foldhash::fast::RandomState,
    clock: Clock,
    max_hold: Duration,
}

pub(crate) struct Flight {
    id: (Key, Lane),
    result: SetOnce<FlightResult>,
    /// After this, the leader counts as stuck, and a new call leads a flight of its own.
    joinable_until: CoarseInstant,
    clock: Clock,
    /// The key was invalidated after the leader last turned to the store.
    is_invalidated: AtomicBool,
    /// An invalidation closes it to new calls.
    is_detachable: AtomicBool,
    replaces_detached: bool,
    new_joiners: Notify,
}

pub(crate) enum FlightResult {
    Answered(SharedAnswer),
    /// The body failed, or its result cannot be shared.
    Failed,
    /// The leader left without an answer, through no fault of the body.
    Abandoned,
    /// The read found no entry.
    NotFound,
}

/// A leader's answer, with what a joiner needs to decide whether it may take it.
pub(crate) struct SharedAnswer {
    pub value: Stored,
    pub entry_type: EntryType,
    pub instance: Option<u16>,
    /// The bodies around a joiner depend on them too.
    pub inputs: Inputs,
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
    /// A call that would accept a local copy, or that is in degraded mode, may also take it if it began before this. An
    /// invalidation that reaches this process cancels that, or kills one of the answer's tags.
    pub recent_until: CoarseInstant,
}

pub(crate) enum Role {
    Leader(Leader),
    Joiner(Arc<Flight>),
}

/// Dropping it abandons the flight, and one of the joiners leads the next.
pub(crate) struct Leader {
    flights: Arc<SingleFlight>,
    flight: Arc<Flight>,
}

impl SingleFlight {
    pub fn new(config: &Config) -> Self {
        Self { shards: Default::default(), hasher: Default::default(), clock: config.clock, max_hold: config.max_hold }
    }

    fn shard(&self, key: &Key) -> &Shard {
        #[cfg(test)]
        crate::base::yield_point::here();
        &self.shards[self.hasher.hash_one(key) as usize % self.shards.len()]
    }

    pub fn join(self: &Arc<Self>, key: &Key, lane: Lane) -> Role {
        let id = (key.clone(), lane);
        let now = self.clock.now();
        let mut flights = self.shard(key).lock();
        let listed = flights.get(&id).filter(|flight| now < flight.joinable_until);
        if let Some(flight) = listed.filter(|flight| !flight.is_detached()).cloned() {
            drop(flights);
            flight.new_joiners.notify_one();
            return Role::Joiner(flight);
        }
        let flight = Arc::new(Flight {
            id: id.clone(),
            result: SetOnce::new(),
            joinable_until: now + self.max_hold,
            clock: self.clock,
            is_invalidated: AtomicBool::new(false),
            is_detachable: AtomicBool::new(lane == Lane::Read),
            replaces_detached: listed.is_some(),
            new_joiners: Notify::new(),
        });
        flights.insert(id, Arc::clone(&flight));
        Role::Leader(Leader { flights: Arc::clone(self), flight })
    }

    /// The key's flights go on, but a call that begins from now on takes nothing that they have read so far.
    pub fn invalidate(&self, key: &Key) {
        let flights = self.shard(key).lock();
        if !flights.is_empty() {
            let mut id = (key.clone(), Lane::Main);
            for lane in [Lane::Main, Lane::AfterTimeout, Lane::Read] {
                id.1 = lane;
                if let Some(flight) = flights.get(&id) {
                    flight.is_invalidated.store(true, SeqCst);
                }
            }
        }
    }

    pub fn invalidate_all(&self) {
        for flights in &self.shards {
            flights.lock().values().for_each(|flight| flight.is_invalidated.store(true, SeqCst));
        }
    }
}

impl Flight {
    pub fn was_invalidated(&self) -> bool {
        self.is_invalidated.load(SeqCst)
    }

    fn is_detached(&self) -> bool {
        self.is_detachable.load(SeqCst) && self.was_invalidated()
    }

    /// `None` once the leader counts as stuck.
    pub async fn result(&self) -> Option<&FlightResult> {
        let left = self.joinable_until.since(self.clock.now()) + CoarseInstant::LAG;
        tokio::time::timeout(left, self.result.wait()).await.ok()
    }
}

impl Leader {
    /// Whether the key was invalidated since the last call of this. Call it before asking the store or the body.
    pub fn take_invalidation(&self) -> bool {
        self.flight.is_invalidated.swap(false, SeqCst)
    }

    /// Call it just before the body starts. `was_overtaken` if a write has already cost the call one load.
    pub fn begin_load(&self, was_overtaken: bool) {
        self.take_invalidation();
        self.flight.is_detachable.store(!was_overtaken && !self.flight.replaces_detached, SeqCst);
    }

    pub fn new_joiners(&self) -> &Notify {
        &self.flight.new_joiners
    }

    /// The flight is unlisted first, so that a joiner that cannot use the result leads the next one.
    pub fn complete(&self, mut result: FlightResult) {
        let mut flights = self.flights.shard(&self.flight.id.0).lock();
        if flights.get(&self.flight.id).is_some_and(|listed| Arc::ptr_eq(listed, &self.flight)) {
            flights.remove(&self.flight.id);
        }
        drop(flights);
        if let FlightResult::Answered(answer) = &mut result
            && self.flight.is_invalidated.load(SeqCst)
        {
            answer.validity.recent_until = CoarseInstant::PAST;
        }
        let _ = self.flight.result.set(result);
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        if !self.flight.result.initialized() {
            self.complete(FlightResult::Abandoned);
        }
    }
}
