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
//! [`cacheable`] lists the options, and [`Builder`] the settings. The repository's `docs/` folder is the manual. There,
//! `promises.md` says what holds across processes, and where that ends.
//!
//! | Feature | Adds |
//! |---|---|
//! | `tls` | `rediss://` URLs, through rustls |
//! | `compression` | `Builder::compress_above`, with LZ4 |
//! | `encryption` | `Builder::encryption_keys`, with XChaCha20-Poly1305 |
//! | `metrics` | counters and latencies through the `metrics` crate |
//! | `postgres` | `Builder::follow`, which evicts for `reads`, and the module `driver`, for `reads = auto`; it includes `tls` and `uuid` |
//! | `uuid` | a `Uuid` as a value in `reads` |
//! | `tower` | `NamespaceLayer`, which scopes each request to its tenant, and `GuardLayer`, which enforces the block and allow lists |
//! | `sqlx`, `diesel-async` | hits for a function that takes the driver's connection, which is asked whether it is in a transaction |

#![warn(missing_docs)]

// Each folder imports only from those below it, which `tests/layers.rs` checks.

// What users call.
mod api;
// What a database's driver calls.
#[cfg(feature = "postgres")]
pub mod driver;
// What a statement reads.
#[cfg(feature = "postgres")]
mod analysis;
// What generated code calls.
mod macro_support;
// One read or write, from start to end.
mod call;
// A cache's components, and what a call inherits.
mod state;
// Stats, the monitor and audits.
mod observe;
// Following a database.
#[allow(missing_docs, reason = "only the simulation sees its types")]
mod follow;
// The mode and the lists of callers.
mod control;
// Delivering evictions, and repeating them.
mod invalidation;
// Filters of the ids that exist.
mod filter;
// How many bodies run at once.
mod limiter;
// What this process holds of a shared store.
mod near;
// Where entries are kept.
mod store;
// What a reader and an entry must agree on.
mod entry;
// The hash table in memory.
mod table;
// The settings of a running cache.
mod config;
// An entry's bytes in Redis.
mod format;
// What a value was made from.
mod inputs;
// One function's options and counters.
mod function;
// Keys and tags.
mod key;
// Encoding values, and checking them.
mod value;
// Connections to Redis, and routing.
mod redis_client;
// Errors, time and tasks.
mod base;

/// Evicts keys or tags after an async function has run.
///
/// Takes `key` (one template or a list), `tags`, `condition`, `admit`, `detach`, `shared`, `cache` and `crate`. In a
/// template, `<result.id>` names the returned value, and a list also stands for each of its items.
///
/// If the body fails, panics or is dropped, its write may still happen, so the key is expired at once and
/// again a lease later. A write that needs `<result>` runs in a task with copies of its arguments, so that it finishes
/// even if its caller hangs up. `detach = false` turns that off.
///
/// ```
/// #[cacheable_runtime::cache_evict(key = "user:<id>", tags = ["users"])]
/// async fn delete(id: u64) -> std::io::Result<()> {
///     Ok(()) // the delete
/// }
/// ```
pub use cacheable_macros::cache_evict;
/// Always runs an async function, and stores what it returns.
///
/// Takes `key`, `admit`, `detach`, `shared`, `condition`, `unless`, `cache`, `crate`, and the options of [`cacheable`] that
/// describe an entry. Give it the same `version` and `tags` as the reader, best through a shared `policy`.
///
/// Of two puts that race, neither can know whose row is newer, so the key ends up evicted.
///
/// ```
/// #[cacheable_runtime::cache_put(key = "user:<id>", ttl = "10m")]
/// async fn rename(id: u64, name: String) -> std::io::Result<String> {
///     Ok(name) // the update, which returns the new value
/// }
/// ```
pub use cacheable_macros::cache_put;
/// Caches what an async function returns.
///
/// The function returns `T`, `Option<T>`, or a `Result` of either. `T` is
/// `Serialize + DeserializeOwned + Clone + Send + Sync + 'static`. An `Err` is never stored.
///
/// ```
/// #[cacheable_runtime::cacheable(key = "user:<id>", ttl = "10m", sync = true)]
/// async fn name(id: u64) -> std::io::Result<Option<String>> {
///     Ok(Some(format!("user {id}"))) // the query
/// }
/// ```
///
#[doc = include_str!("options.md")]
#[doc = ""]
pub use cacheable_macros::cacheable;
/// Caches, id by id, the map that an async function returns for a list of ids.
///
/// Takes `each = id in ids`, and the options of [`cacheable`] except `background` and `soft_timeout`. The body runs once, with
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
/// Builds a key from a template and the variables in scope.
///
/// With a renamed dependency, write `key!("user:<id>", crate = path)`.
///
/// ```
/// let name = "a:b";
/// assert_eq!(cacheable_runtime::key!("user:<name>").as_str(), "user:a%3Ab");
/// ```
pub use cacheable_macros::key;
/// For [`Builder::redis_config`].
pub use deadpool_redis;

#[cfg(feature = "tower")]
pub use crate::api::caught_up_layer::{CaughtUp, CaughtUpLayer};
#[cfg(feature = "tower")]
pub use crate::api::guard::{Guard, GuardLayer};
pub use crate::api::loader::{Loader, Progress, WarmUp};
#[cfg(feature = "tower")]
pub use crate::api::namespace_layer::{NamespaceLayer, Namespaced, NamespacedBody};
pub use crate::api::{Builder, Callers, EntryHandle, FilterHandle, LockGuard, Settings, deferred, deferred_with_hits};
#[cfg(feature = "postgres")]
pub use crate::api::{check_all_reads, check_reads, explain_reads, with_following_cache};
pub use crate::base::error::{Error, ErrorKind, Overloaded};
pub use crate::config::Mode;
pub use crate::control::callers::{Caller, Listing};
pub use crate::filter::Filter;
pub use crate::follow::status::DependencyCounts;
pub use crate::function::overrides::Overrides;
pub use crate::function::policy::Policy;
pub use crate::key::Key;
pub use crate::observe::monitor::{Alarm, Monitor, Ranked, Traffic};
pub use crate::observe::stats::{Counts, Stats};
pub use crate::state::cache::Cache;
pub use crate::store::FilterStatus;
pub use crate::store::redis::Credentials;
pub use crate::value::Codec;

/// What generated code and `cacheable-cli` call. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use inventory;

    pub use crate::api::admin;
    pub use crate::call::write::Changes;
    pub use crate::entry::call_options::keep;
    pub use crate::follow::dependency::{Declaration, Read};
    pub use crate::function::policy::Policy;
    pub use crate::function::registry::{Site, name_of};
    pub use crate::function::return_type::probe;
    pub use crate::key::column::{column, item, kind, kind_of, no_argument};
    pub use crate::key::{KeyBuilder, part};
    pub use crate::macro_support::arguments::{CopyIntoTask, Opaque, argument, moves_into_task};
    pub use crate::macro_support::{LocalResult, LookupResult, Reads};
    pub use crate::state::target::Target;
    pub use crate::state::transaction::{TransactionState, inspect};
    #[cfg(feature = "simulation")]
    pub mod simulation {
        pub use crate::follow::dependency::{Dependency, TableName};
        pub use crate::follow::leader::{Batch, DependencyId, Feed, FollowError, FollowResult};
        pub use crate::follow::source::{ChangeSource, ChangeStream, Look, SourceStatus, Verdict};
        pub use crate::follow::status::Barrier;
        pub use crate::store::simulated::{Network, Process, Return, Snapshot};
    }

    /// The name of a closure's type, which holds the type arguments of the function around it.
    pub fn instance_of<Closure>(_: Closure) -> &'static str {
        std::any::type_name::<Closure>()
    }

    pub const fn millis(millis: u64) -> std::time::Duration {
        std::time::Duration::from_millis(millis)
    }
}
