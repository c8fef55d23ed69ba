//! The repository on PostgreSQL. Each read says which rows it reads, and no write says anything.

use std::collections::{BTreeMap, HashMap};

use cacheable_runtime::{Cache, cacheable, cacheable_batch};

use crate::catalog::PRODUCTS;
use crate::database::{self, Database, NewProduct, Product};
use crate::repository::{Refusal, Repository, check_stock};

#[derive(Clone)]
pub struct FollowedCatalog {
    pub database: Database,
    pub cache: Cache,
}

impl FollowedCatalog {
    /// Lets a customer see their own write at once. If the follower is behind, readers soon stop using the cache anyway.
    async fn settled<T>(&self, written: T) -> T {
        if let Err(error) = self.cache.caught_up().await {
            tracing::warn!(%error, "a write may not show at once");
        }
        written
    }
}

impl Repository for FollowedCatalog {
    #[cacheable(key = "product:<id>", reads = [products(id = id)], policy = PRODUCTS, filter = "products")]
    async fn find(&self, id: i64) -> sqlx::Result<Option<Product>> {
        self.database.by_id(id).await
    }

    #[cacheable_batch(each = id in ids, key = "product:<id>", reads = [products(id = id)], policy = PRODUCTS, filter = "products")]
    async fn find_many(&self, ids: &[i64]) -> sqlx::Result<HashMap<i64, Product>> {
        Ok(self.database.by_ids(ids).await?.into_iter().map(|product| (product.id, product)).collect())
    }

    #[cacheable(key = "category:<category>:<page>", reads = [products(category = category)], sync = true, local = "10s")]
    async fn list(&self, category: &str, page: u32) -> sqlx::Result<Vec<Product>> {
        self.database.by_category(category, page).await
    }

    async fn create(&self, new: &NewProduct) -> sqlx::Result<Product> {
        Ok(self.settled(self.database.insert(new).await?).await)
    }

    async fn set_price(&self, id: i64, price: u32) -> sqlx::Result<Option<Product>> {
        Ok(self.settled(self.database.update_price(id, price).await?).await)
    }

    async fn order(&self, items: BTreeMap<i64, u32>) -> Result<(), Refusal> {
        let mut transaction = self.database.begin().await?;
        for (id, count) in items {
            check_stock(id, database::lower_stock(&mut transaction, id, count).await?)?;
        }
        transaction.commit().await?;
        self.settled(Ok(())).await
    }
}
