//! Watching a cache: its stats and metrics, its traffic, and audits of its answers.

pub(crate) mod audit;
#[cfg(feature = "metrics")]
pub(crate) mod export;
pub(crate) mod hot_keys;
pub(crate) mod monitor;
pub(crate) mod stats;
