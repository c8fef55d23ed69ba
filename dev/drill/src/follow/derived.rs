//! The readers' functions with `reads = auto`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use cacheable_runtime::{Cache, cacheable};
use cacheable_sqlx::{Pool, PoolOptions};
use sqlx::{AssertSqlSafe, Result};

use super::readers::{Read, Tally};

pub struct Derived {
    cache: Cache,
    db: Pool,
    tally: Arc<Tally>,
}

impl Derived {
    pub async fn connect(url: &str, cache: &Cache, tally: &Arc<Tally>) -> Result<Self> {
        let db = PoolOptions::new().acquire_timeout(Duration::from_secs(1)).connect(url).await?;
        Ok(Self { cache: cache.clone(), db, tally: Arc::clone(tally) })
    }

    pub async fn read(&self, read: Read) -> Result<i64> {
        match read {
            Read::Item(id) => self.item(id).await,
            Read::Copy(id) => self.copy(id).await,
            Read::Link(id) => self.link(id).await,
            Read::Family(family) => self.family(family).await,
            Read::View(view) => self.view(view).await,
            Read::Archived(id) => self.archived(id).await,
        }
    }

    /// Gives the row's new version.
    pub async fn raise(&self, id: i64) -> Result<i64> {
        let update = sqlx::query_scalar("UPDATE items SET version = version + 1 WHERE id = $1 RETURNING version");
        update.bind(id).fetch_one(&self.db).await
    }

    #[cacheable(key = "item:<id>", reads = auto, sync = true, cache = self.cache)]
    async fn item(&self, id: i64) -> Result<i64> {
        self.select("SELECT version FROM items WHERE id = $1", id).await
    }

    #[cacheable(key = "copy:<id>", reads = auto, local = "1h", cache = self.cache)]
    async fn copy(&self, id: i64) -> Result<i64> {
        self.item(id).await
    }

    #[cacheable(key = "family:<family>", reads = auto, cache = self.cache)]
    async fn family(&self, family: i64) -> Result<i64> {
        self.select("SELECT sum(version)::int8 FROM items WHERE family = $1", family).await
    }

    #[cacheable(key = "link:<id>", reads = auto, cache = self.cache)]
    async fn link(&self, id: i64) -> Result<i64> {
        self.select("SELECT version FROM links JOIN items ON items.id = item WHERE links.id = $1", id).await
    }

    #[cacheable(key = "view:<view>", reads = auto, trusts = [last_step], cache = self.cache)]
    async fn view(&self, view: &str) -> Result<i64> {
        self.select(&format!("TABLE {view}"), 0).await
    }

    #[cacheable(key = "archived:<id>", reads = auto, cache = self.cache)]
    async fn archived(&self, id: i64) -> Result<i64> {
        sqlx::query_scalar("SELECT version FROM archive WHERE id = $1").bind(id).fetch_one(&self.db).await
    }

    async fn select(&self, query: &str, value: i64) -> Result<i64> {
        self.tally.loads.fetch_add(1, Relaxed);
        sqlx::query_scalar(AssertSqlSafe(query)).bind(value).fetch_one(&self.db).await
    }
}
