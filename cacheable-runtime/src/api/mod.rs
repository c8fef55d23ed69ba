//! What users call. These are thin: the work is in the paths.

#[doc(hidden)]
pub mod admin;
mod builder;
mod cache;
mod callers;
#[cfg(feature = "tower")]
pub mod caught_up_layer;
#[cfg(feature = "postgres")]
mod check_reads;
mod entry;
mod explain;
mod filter;
#[cfg(feature = "tower")]
pub mod guard;
pub(crate) mod loader;
mod lock;
#[cfg(feature = "tower")]
pub mod namespace_layer;
mod reporting;
mod setting_values;
mod settings;
mod transaction;

pub use self::builder::Builder;
pub use self::callers::Callers;
#[cfg(feature = "postgres")]
pub use self::check_reads::{check_all_reads, check_reads, explain_reads, with_following_cache};
pub use self::entry::EntryHandle;
pub use self::filter::FilterHandle;
pub use self::lock::LockGuard;
pub use self::settings::Settings;
pub use self::transaction::{deferred, deferred_with_hits};
