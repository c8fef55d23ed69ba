//! The storage interface. The read and write paths are written against it, and do not know which store they have.
//!
//! It has four parts, each with its rules, which `conformance` tests: `entries`, `health`, `filters` and `coordination`.

mod check_in;
#[cfg(test)]
mod conformance;
mod coordination;
mod entries;
mod filter_layout;
mod filters;
mod health;
mod heartbeat;
mod held_locks;
mod lease;
mod marks;
mod memory;
pub(crate) mod redis;
pub(crate) mod reload_message;
mod remote;
#[cfg(any(test, feature = "simulation"))]
#[cfg_attr(not(feature = "simulation"), allow(dead_code))]
pub mod simulated;
mod token;
mod types;
mod waiters;

use std::sync::Arc;

pub(crate) use self::check_in::{CheckIn, CheckInPurpose, Primary, Receipt, Trust};
pub use self::filter_layout::FilterStatus;
pub(crate) use self::filter_layout::{Layout, Members};
pub(crate) use self::heartbeat::TTL as HEARTBEAT_TTL;
pub(crate) use self::lease::Lease;
pub(crate) use self::memory::MemoryStore;
use self::redis::Redis;
#[cfg(any(test, feature = "simulation"))]
use self::simulated::Simulated;
pub(crate) use self::token::is_claim;
pub(crate) use self::types::{
    Clearing, EntryId, Field, FilterRef, Flaw, Found, Health, Listener, LockAttempt, LockRequest, Membership, Part,
    QueuedReload, RecordCopy, RecordPart, Removal, Saved, Seen, SharedMap, StoreError, StoreResult, TTL_UNDER_HOLD,
    TagState, TtlChange, Writer,
};
pub(crate) use self::waiters::Waiter;
pub(crate) use crate::redis_client::pipelined::pipelined;

/// It is an enum and not a trait object, so that a hit boxes no future.
#[derive(Clone)]
pub(crate) enum Store {
    Redis(Arc<Redis>),
    Memory(Arc<MemoryStore>),
    #[cfg(any(test, feature = "simulation"))]
    Simulated(Arc<Simulated>),
}

/// The lock on a key. Dropping it frees the lock. It is boxed, since each future that passes it on would hold a copy.
pub(crate) enum Lock {
    Redis(Box<remote::Lock<Redis>>),
    Memory(Box<memory::Lock>),
    #[cfg(any(test, feature = "simulation"))]
    Simulated(Box<remote::Lock<Simulated>>),
}

/// Runs the same code for each kind of store, or other code for the one in `memory`.
macro_rules! dispatch {
    ($self:ident, $store:ident => $code:expr) => {
        dispatch!($self, $store => $code, memory => $code)
    };
    ($self:ident, $store:ident => $remote:expr, memory => $memory:expr) => {
        match $self {
            Self::Redis($store) => $remote,
            #[cfg(any(test, feature = "simulation"))]
            Self::Simulated($store) => $remote,
            #[allow(unused_variables)]
            Self::Memory($store) => $memory,
        }
    };
}
use dispatch;

/// The same for what is not simulated. A simulated process keeps that in its own memory.
macro_rules! dispatch_unsimulated {
    ($self:ident, $store:ident => $redis:expr, memory => $memory:expr) => {
        match $self {
            Self::Redis($store) => $redis,
            Self::Memory($store) => $memory,
            #[cfg(any(test, feature = "simulation"))]
            Self::Simulated(simulated) => {
                let $store = &simulated.memory;
                $memory
            }
        }
    };
}
use dispatch_unsimulated;
