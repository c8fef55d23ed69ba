//! A sqlx pool for PostgreSQL, with which a cached function declares nothing and a write evicts nothing by hand.
//!
//! ```no_run
//! use cacheable_runtime::{Cache, cacheable};
//! use cacheable_sqlx::Pool;
//!
//! #[cacheable(key = "title:<slug>", reads = auto)]
//! async fn title(db: &Pool, slug: &str) -> sqlx::Result<Option<String>> {
//!     sqlx::query_scalar("SELECT title FROM articles WHERE slug = $1").bind(slug).fetch_optional(db).await
//! }
//!
//! # async fn run(redis_url: &str, url: &str) -> Result<(), Box<dyn std::error::Error>> {
//! Cache::builder().redis(redis_url).follow(url).build().await?.install()?;
//! let db = Pool::connect(url).await?; // in place of `sqlx::PgPool`
//!
//! let mut transaction = db.begin().await?; // cached calls now skip the cache
//! sqlx::query("UPDATE articles SET title = 'New' WHERE slug = 'a'").execute(&mut *transaction).await?;
//! transaction.commit().await?; // returns once the entries are evicted
//! assert_eq!(title(&db, "a").await?.as_deref(), Some("New"));
//! # Ok(())
//! # }
//! ```
//!
//! | In place of | Write |
//! |---|---|
//! | `PgPool` | [`Pool`] |
//! | `PgPoolOptions` | [`PoolOptions`] |
//! | `&mut PgConnection` | `&mut` [`Connection`] |
//! | `PoolConnection<Postgres>` | [`PoolConnection`] |
//! | `Transaction<'_, Postgres>` | [`Transaction<'_>`](Transaction) |
//!
//! Queries stay as they are. `docs/guide/auto.md` in the repository says what is cached, and what is not.

#![warn(missing_docs)]

mod address;
mod connection;
mod link;
mod options;
mod pool;
mod request;
mod transaction;

pub use cacheable_runtime::explain_reads;

pub use crate::connection::{Connection, PoolConnection};
pub use crate::options::PoolOptions;
pub use crate::pool::Pool;
pub use crate::transaction::Transaction;
