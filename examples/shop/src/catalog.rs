//! The repository. All that the shop says about caching its products is in these attributes.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use cacheable_runtime::{Cache, Policy, cache_evict, cache_put, cacheable, cacheable_batch};
use sqlx::AnyConnection;

use crate::database::{self, Database, NewProduct, Product};

const MINUTE: Duration = Duration::from_secs(60);

/// For everything that reads or puts `product:<id>`.
const PRODUCTS: Policy = Policy::new()
    .sync(true)
    .ttl(MINUTE.saturating_mul(10))
    .jitter(MINUTE, MINUTE.saturating_mul(5))
    .fallback(MINUTE.saturating_mul(60));

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("there is no product {0}")]
    Unknown(i64),
    #[error("product {0} is out of stock")]
    OutOfStock(i64),
    #[error(transparent)]
    Database(#[from] sqlx::Error),
}

#[derive(Clone)]
pub struct Catalog {
    pub database: Database,
    pub cache: Cache,
}

impl Catalog {
    #[cacheable(key = "product:<id>", policy = PRODUCTS, filter = "products")]
    pub async fn find(&self, id: i64) -> sqlx::Result<Option<Product>> {
        self.database.by_id(id).await
    }

    #[cacheable_batch(each = id in ids, key = "product:<id>", policy = PRODUCTS, filter = "products")]
    pub async fn find_many(&self, ids: &[i64]) -> sqlx::Result<HashMap<i64, Product>> {
        Ok(self.database.by_ids(ids).await?.into_iter().map(|product| (product.id, product)).collect())
    }

    #[cacheable(
        key = "category:<category>:<page>",
        tags = "category:<category>",
        sync = true,
        ttl = "5m",
        local = "10s"
    )]
    pub async fn list(&self, category: &str, page: u32) -> sqlx::Result<Vec<Product>> {
        self.database.by_category(category, page).await
    }

    /// The key may hold a `None` from before the product existed.
    #[cache_evict(key = "product:<result.id>", tags = "category:<new.category>", admit = "products")]
    pub async fn create(&self, new: &NewProduct) -> sqlx::Result<Product> {
        self.database.insert(new).await
    }

    #[cache_put(key = "product:<id>", policy = PRODUCTS)]
    #[cache_evict(tags = "category:<result.category>")]
    pub async fn set_price(&self, id: i64, price: u32) -> sqlx::Result<Option<Product>> {
        self.database.update_price(id, price).await
    }

    #[cache_put(key = "product:<id>", policy = PRODUCTS)]
    #[cache_evict(tags = "category:<result.category>")]
    pub async fn take(&self, transaction: &mut AnyConnection, id: i64, count: u32) -> sqlx::Result<Option<Product>> {
        database::lower_stock(transaction, id, count).await
    }

    /// Takes all of the items or none. Rows are locked in the order of their ids, so orders cannot deadlock.
    pub async fn order(&self, items: BTreeMap<i64, u32>) -> Result<(), Refusal> {
        let transaction = async {
            let mut transaction = self.database.begin().await?;
            for (id, count) in items {
                if self.take(&mut transaction, id, count).await?.ok_or(Refusal::Unknown(id))?.stock < 0 {
                    return Err(Refusal::OutOfStock(id));
                }
            }
            Ok(transaction.commit().await?)
        };
        self.cache.deferred(transaction).await
    }
}
