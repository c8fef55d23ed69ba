//! The repository on PostgreSQL. No write says what it evicts, and each returns once the cache shows it.

use std::collections::{BTreeMap, HashMap};

use cacheable_runtime::{cacheable, cacheable_batch};
use cacheable_sqlx::Pool;

use crate::catalog::PRODUCTS;
use crate::database::{NewProduct, Product, count_query};
use crate::repository::{Refusal, Repository, check_stock};

#[derive(Clone)]
pub struct FollowedCatalog {
    pub db: Pool,
}

impl Repository for FollowedCatalog {
    #[cacheable(key = "category:<category>:<page>", reads = auto, sync = true, local = "10s")]
    async fn list(&self, category: &str, page: u32) -> sqlx::Result<Vec<Product>> {
        count_query();
        let query = sqlx::query_as("SELECT * FROM products WHERE category = $1 ORDER BY id LIMIT 20 OFFSET $2");
        query.bind(category).bind(i64::from(page) * 20).fetch_all(&self.db).await
    }

    /// A filter and a batch must be told which column has the id, so these two declare their `reads`.
    #[cacheable(key = "product:<id>", reads = [products(id = id)], policy = PRODUCTS, filter = "products")]
    async fn find(&self, id: i64) -> sqlx::Result<Option<Product>> {
        count_query();
        sqlx::query_as("SELECT * FROM products WHERE id = $1").bind(id).fetch_optional(&self.db).await
    }

    #[cacheable_batch(each = id in ids, key = "product:<id>", reads = [products(id = id)], policy = PRODUCTS, filter = "products")]
    async fn find_many(&self, ids: &[i64]) -> sqlx::Result<HashMap<i64, Product>> {
        count_query();
        let found: Vec<Product> =
            sqlx::query_as("SELECT * FROM products WHERE id = ANY ($1)").bind(ids).fetch_all(&self.db).await?;
        Ok(found.into_iter().map(|product| (product.id, product)).collect())
    }

    async fn create(&self, new: &NewProduct) -> sqlx::Result<Product> {
        let query =
            sqlx::query_as("INSERT INTO products (name, category, price, stock) VALUES ($1, $2, $3, $4) RETURNING *");
        query
            .bind(&new.name)
            .bind(&new.category)
            .bind(i64::from(new.price))
            .bind(i64::from(new.stock))
            .fetch_one(&self.db)
            .await
    }

    async fn set_price(&self, id: i64, price: u32) -> sqlx::Result<Option<Product>> {
        let query = sqlx::query_as("UPDATE products SET price = $1 WHERE id = $2 RETURNING *");
        query.bind(i64::from(price)).bind(id).fetch_optional(&self.db).await
    }

    async fn order(&self, items: BTreeMap<i64, u32>) -> Result<(), Refusal> {
        let mut transaction = self.db.begin().await?;
        for (id, count) in items {
            let query = sqlx::query_as("UPDATE products SET stock = stock - $1 WHERE id = $2 RETURNING *");
            check_stock(id, query.bind(i64::from(count)).bind(id).fetch_optional(&mut *transaction).await?)?;
        }
        Ok(transaction.commit().await?)
    }
}
