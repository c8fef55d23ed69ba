//! What is known of one annotated function: its options, its return type and its counters.

#[cfg_attr(not(feature = "postgres"), allow(dead_code))]
pub(crate) mod deriving;
pub(crate) mod instance;
pub(crate) mod miss_streak;
pub(crate) mod overrides;
pub(crate) mod policy;
pub(crate) mod reason;
pub(crate) mod registry;
pub(crate) mod return_type;
pub(crate) mod size_estimate;

pub(crate) use self::instance::Instance;
pub(crate) use self::overrides::Overrides;
pub(crate) use self::policy::{Coverage, LONGEST, Policy, Ttls};
pub(crate) use self::reason::Reason;
pub(crate) use self::registry::{Count, Function, Registry, Site, Warning, is_named};
pub(crate) use self::return_type::{FallibleForm, Form, RequiredForm, ResultOption, Shape};
pub(crate) use self::size_estimate::SizeEstimate;
