//! One attribute gives an async function a Redis cache that protects its database from ids that exist
//! nowhere, from a hot key expiring under load, and from mass expiry or Redis failing.
//!
//! ```
//! use cacheable_runtime::{Cache, cache_evict, cacheable};
//!
//! struct Users;
//!
//! impl Users {
//!     #[cacheable(key = "user:<id>", sync = true, null_ttl = "5m", jitter = "1..5m")]
//!     async fn name(&self, id: u64) -> std::io::Result<Option<String>> {
//!         Ok(Some(format!("user {id}"))) // the query
//!     }
//!
//!     #[cache_evict(key = "user:<id>")]
//!     async fn rename(&self, id: u64, name: &str) -> std::io::Result<()> {
//!         Ok(()) // the update
//!     }
//! }
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let cache = Cache::builder().in_memory().build().await?; // or .redis("redis://127.0.0.1")
//! cache.install()?;
//!
//! Users.name(1).await?;
//! Users.name(1).await?;
//! assert_eq!(cache.stats().loads, 1);
//! # Ok(())
//! # }
//! ```
//!
//! The repository's `docs/` folder is the manual: `options.md` lists every option, and `promises.md` says
//! what holds across processes, and where that ends.
//!
//! | Feature | Adds |
//! |---|---|
//! | `tls` | `rediss://` URLs, through rustls |
//! | `metrics` | counters and latencies through the `metrics` crate |
//! | `tower` | `GuardLayer`, which enforces the block and allow lists |

#![warn(missing_docs)]

mod backlog;
mod clock;
mod codec;
mod context;
mod error;
mod filter;
mod handle;
mod instance;
#[cfg(test)]
mod interleavings;
mod key;
mod local;
mod observe;
mod policy;
mod read;
mod redis;
mod refresh;
mod rules;
mod shape;
mod state;
mod subject;
mod tasks;
mod type_names;
mod write;

/// Takes `key` (one template or a list), `tags`, `condition`, `admit`, `detach`, `ignore`, `cache` and `crate`. In a
/// template, `<result.id>` names the returned value, and a list also stands for each of its items.
///
/// If the body fails, panics or is dropped, its write may still happen, so the key is expired at once and
/// again a lease later.
pub use cacheable_macros::cache_evict;
/// Takes `key`, `admit`, `detach`, `ignore`, `condition`, `unless`, `cache`, `crate`, and the options of [`cacheable`] that
/// describe an entry. Give it the same `version` and `tags` as the reader, best through a shared `policy`.
///
/// Of two puts that race, neither can know whose row is newer, so the key ends up evicted.
pub use cacheable_macros::cache_put;
/// An `Err` is never stored. A value is `Serialize + DeserializeOwned + Clone + Send + Sync + 'static`.
///
/// | Option | Meaning |
/// |---|---|
/// | `key = "user:<id>"` | required: `<arg>`, `<arg.field>`, `<arg.method()>`, `<self.field>`, `<T::CONST>`, `<#hashed>` |
/// | `ignore(trace_id)` | arguments that cannot change the answer |
/// | `ttl = "10m"` | also `"never"`, a `Duration`, or a closure from `&Value` to `Duration` |
/// | `jitter = "1..5m"` | a random addition to the life; also `"10%"` |
/// | `null_ttl = "5m"` | the life of a `None` |
/// | `sync = true`, `wait = "3s"` | wait for another process's load, and for how long |
/// | `fallback = "5d"` | a backup outlives the value by this much |
/// | `refresh_ahead = "1m"` | a hit this close to expiry starts one reload |
/// | `background = true`, `queue = "users"` | reload in a task, or in any worker process |
/// | `local = "30s"` | also keep the value in this process |
/// | `hot_ttl = "1h"` | the longest life while the key is hot |
/// | `filter = "users"` | answer `None` if the filter lacks the id |
/// | `tags = ["users"]` | groups for `evict_tag` |
/// | `condition = id > 0`, `unless = \|user\| user.is_guest` | skip the cache, or only the store |
/// | `lossy = true` | store a value even if it reads back as another |
/// | `version = 2` | entries of another version are misses |
/// | `policy = USERS` | a constant [`Policy`] that other options override |
/// | `max_loads = 16`, `on_overload = \|e\| Err(e.into())` | limit bodies, and shed calls that wait too long |
/// | `cache = self.cache`, `crate = path` | an explicit cache; a renamed dependency |
pub use cacheable_macros::cacheable;
/// Takes `each = id in ids`, and the options of [`cacheable`] except `background`. The body runs once, with
/// the missing ids only. Those that it leaves out are stored as absent.
///
/// ```
/// # use std::collections::HashMap;
/// # use cacheable_runtime::cacheable_batch;
/// #[cacheable_batch(each = id in ids, key = "user:<id>", sync = true)]
/// async fn names(ids: &[u64]) -> std::io::Result<HashMap<u64, String>> {
///     Ok(ids.iter().map(|&id| (id, format!("user {id}"))).collect())
/// }
/// ```
pub use cacheable_macros::cacheable_batch;
/// With a renamed dependency, write `key!("user:<id>", crate = path)`.
///
/// ```
/// let name = "a:b";
/// assert_eq!(cacheable_runtime::key!("user:<name>").as_str(), "user:a%3Ab");
/// ```
pub use cacheable_macros::key;
/// For [`Builder::redis_config`].
pub use deadpool_redis;

pub use crate::codec::Codec;
pub use crate::error::{Error, ErrorKind, Overloaded};
pub use crate::filter::{Filter, FilterStatus};
#[cfg(feature = "tower")]
pub use crate::handle::guard::{Guard, GuardLayer};
pub use crate::handle::{Builder, Callers, FilterHandle, Settings};
pub use crate::key::Key;
pub use crate::observe::{Alarm, Caller, Counts, Listing, Monitor, Ranked, Stats, Traffic};
pub use crate::policy::Policy;
pub use crate::refresh::{Loader, Progress, WarmUp};
pub use crate::state::Cache;

/// What generated code and `cacheable-cli` call. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use crate::context::Target;
    pub use crate::handle::admin;
    pub use crate::key::{KeyBuilder, advice, argument, part};
    pub use crate::observe::{Site, name_of};
    pub use crate::policy::Policy;
    pub use crate::read::{Begun, Looked};
    pub use crate::rules::keep;
    pub use crate::shape::probe;
    pub use crate::write::Changes;

    /// The name of a closure's type, which holds the type arguments of the function around it.
    pub fn instance_of<Closure>(_: Closure) -> &'static str {
        std::any::type_name::<Closure>()
    }

    pub const fn millis(millis: u64) -> std::time::Duration {
        std::time::Duration::from_millis(millis)
    }
}
