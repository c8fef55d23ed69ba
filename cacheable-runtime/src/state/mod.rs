//! What a call works on: a cache's components, what the call inherits, and the plan that follows from both.

pub(crate) mod cache;
pub(crate) mod context;
#[cfg_attr(not(feature = "postgres"), allow(dead_code))]
pub(crate) mod derivation;
#[cfg_attr(not(feature = "postgres"), allow(dead_code))]
pub(crate) mod open_transaction;
pub(crate) mod plan;
pub(crate) mod target;
pub(crate) mod transaction;

pub(crate) use self::cache::{Cache, Components, Parts};
pub(crate) use self::context::{Body, Context, InvalidationsByCache, LoaderCall, Postponed};
pub(crate) use self::derivation::Derivation;
pub(crate) use self::open_transaction::OpenTransaction;
pub(crate) use self::plan::{Call, Plan, Purpose, Surroundings};
pub(crate) use self::target::{INSTALLED, Target};
pub(crate) use self::transaction::TransactionState;
