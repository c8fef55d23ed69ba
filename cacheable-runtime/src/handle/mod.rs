//! What users call. These are thin: the work is in the paths.

#[doc(hidden)]
pub mod admin;
mod builder;
mod cache;
mod callers;
mod filter;
#[cfg(feature = "tower")]
pub mod guard;
mod settings;

pub use self::builder::Builder;
pub use self::callers::Callers;
pub use self::filter::FilterHandle;
pub use self::settings::Settings;
