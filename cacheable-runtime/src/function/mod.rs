//! What is known of one annotated function: its options, its return type and its counters.

pub(crate) mod instance;
pub(crate) mod miss_streak;
pub(crate) mod overrides;
pub(crate) mod policy;
pub(crate) mod reason;
pub(crate) mod registry;
pub(crate) mod return_type;
pub(crate) mod size_estimate;
