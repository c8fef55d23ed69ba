//! The repository on SQLite, where each write says what it evicts. `followed` is the one on PostgreSQL.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use cacheable_runtime::{Cache, Policy, cache_evict, cache_put, cacheable, cacheable_batch};
use sqlx::AnyConnection;

use crate::database::{self, Database, NewProduct, Product};
use crate::repository::{Refusal, Repository, check_stock};

const MINUTE: Duration = Duration::from_secs(60);

/// For everything that reads or puts `product:<id>`.
pub const PRODUCTS: Policy = Policy::new()
    .sync(true)
    .ttl(MINUTE.saturating_mul(10))
    .jitter(MINUTE, MINUTE.saturating_mul(5))
    .fallback(MINUTE.saturating_mul(60));

#[derive(Clone)]
pub struct Catalog {
    pub database: Database,
    pub cache: Cache,
}

impl Catalog {
    #[cache_put(key = "product:<id>", policy = PRODUCTS)]
    #[cache_evict(tags = "category:<result.category>", detach = false)]
    pub async fn take(&self, transaction: &mut AnyConnection, id: i64, count: u32) -> sqlx::Result<Option<Product>> {
        database::lower_stock(transaction, id, count).await
    }
}

impl Repository for Catalog {
    #[cacheable(key = "product:<id>", policy = PRODUCTS, filter = "products")]
    async fn find(&self, id: i64) -> sqlx::Result<Option<Product>> {
        self.database.by_id(id).await
    }

    #[cacheable_batch(each = id in ids, key = "product:<id>", policy = PRODUCTS, filter = "products")]
    async fn find_many(&self, ids: &[i64]) -> sqlx::Result<HashMap<i64, Product>> {
        Ok(self.database.by_ids(ids).await?.into_iter().map(|product| (product.id, product)).collect())
    }

    #[cacheable(
        key = "category:<category>:<page>",
        tags = "category:<category>",
        sync = true,
        ttl = "5m",
        local = "10s"
    )]
    async fn list(&self, category: &str, page: u32) -> sqlx::Result<Vec<Product>> {
        self.database.by_category(category, page).await
    }

    /// The key may hold a `None` from before the product existed.
    #[cache_evict(key = "product:<result.id>", tags = "category:<new.category>", admit = "products")]
    async fn create(&self, new: &NewProduct) -> sqlx::Result<Product> {
        self.database.insert(new).await
    }

    #[cache_put(key = "product:<id>", policy = PRODUCTS)]
    #[cache_evict(tags = "category:<result.category>")]
    async fn set_price(&self, id: i64, price: u32) -> sqlx::Result<Option<Product>> {
        self.database.update_price(id, price).await
    }

    async fn order(&self, items: BTreeMap<i64, u32>) -> Result<(), Refusal> {
        let transaction = async {
            let mut transaction = self.database.begin().await?;
            for (id, count) in items {
                check_stock(id, self.take(&mut transaction, id, count).await?)?;
            }
            Ok(transaction.commit().await?)
        };
        self.cache.deferred(transaction).await
    }
}
