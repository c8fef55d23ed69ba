//! What a call works on: a cache's components, what the call inherits, and the plan that follows from both.

pub(crate) mod cache;
pub(crate) mod context;
pub(crate) mod plan;
pub(crate) mod target;
pub(crate) mod transaction;
