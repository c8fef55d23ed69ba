//! A tour of the cache. It needs no server, and uses Redis if `REDIS_URL` is set.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::error::Error;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use cacheable_runtime::{Cache, Filter, cache_evict, cacheable};
use futures_util::future::join_all;
use futures_util::stream;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

#[derive(Clone, Debug, Serialize, Deserialize)]
struct User {
    id: u64,
    name: String,
}

/// Stands in for a slow database.
struct UserRepo {
    rows: Mutex<BTreeMap<u64, &'static str>>,
    queries: AtomicU32,
}

impl UserRepo {
    #[cacheable(key = "user:<id>", sync = true, null_ttl = "5m", jitter = "1..5m")]
    async fn find(&self, id: u64) -> Result<Option<User>, Infallible> {
        self.query(id).await
    }

    #[cacheable(key = "user:<id>", sync = true, filter = "users")]
    async fn find_filtered(&self, id: u64) -> Result<Option<User>, Infallible> {
        self.query(id).await
    }

    #[cache_evict(key = "user:<id>")]
    async fn rename(&self, id: u64, name: &'static str) {
        self.rows.lock().await.insert(id, name);
    }

    async fn query(&self, id: u64) -> Result<Option<User>, Infallible> {
        self.queries.fetch_add(1, Ordering::Relaxed);
        tokio::time::sleep(Duration::from_millis(50)).await;
        Ok(self.rows.lock().await.get(&id).map(|&name| User { id, name: name.to_owned() }))
    }

    fn report(&self, step: &str, user: Option<User>) {
        let name = user.map_or("None".to_owned(), |user| user.name);
        println!("{step:<40} {name:<8} queries: {}", self.queries.swap(0, Ordering::Relaxed));
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let builder = match std::env::var("REDIS_URL") {
        Ok(url) if !url.is_empty() => Cache::builder().redis(url),
        _ => Cache::builder().in_memory(),
    };
    let cache = builder.prefix("quickstart").filter(Filter::bloom("users", 1_000, 0.001)).build().await?;
    cache.install()?;
    // An earlier run may have left its entries in Redis.
    cache.clear().await?;

    let users = UserRepo { rows: Mutex::new([(1, "Ada"), (2, "Grace")].into()), queries: AtomicU32::new(0) };
    users.report("a miss", users.find(1).await?);
    users.report("a hit", users.find(1).await?);

    let stampede = join_all((0..1_000).map(|_| users.find(2))).await;
    users.report("1,000 calls at once on a cold key", stampede[999].clone()?);

    users.report("an id that does not exist", users.find(404).await?);
    users.report("the same id: the None was stored", users.find(404).await?);

    let ids: Vec<u64> = users.rows.lock().await.keys().copied().collect();
    cache.filter("users")?.rebuild(|| stream::iter(ids.into_iter().map(Ok::<_, Infallible>))).await?;
    users.report("an id that the filter rules out", users.find_filtered(405).await?);

    users.rename(1, "Lovelace").await;
    users.report("after a write evicted the key", users.find(1).await?);

    cache.shutdown().await?;
    Ok(())
}
