//! The SQL, which SQLite and PostgreSQL both take. It knows nothing of the cache.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use sqlx::any::AnyPoolOptions;
use sqlx::pool::PoolConnection;
use sqlx::{Any, AnyConnection, AnyPool, AssertSqlSafe, FromRow, Transaction};

/// An empty database is filled with this many products.
pub const SEEDED: i64 = 10_000;

/// What `cacheable follow sql 'products(id, category)'` prints, to be run once.
const PUBLISH: &str = "DO $$ BEGIN
    IF NOT EXISTS (SELECT FROM pg_publication WHERE pubname = 'cacheable') THEN
        ALTER TABLE products REPLICA IDENTITY FULL;
        CREATE PUBLICATION cacheable FOR TABLE products;
    END IF;
END $$";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, FromRow)]
pub struct Product {
    pub id: i64,
    pub name: String,
    pub category: String,
    pub price: i64,
    pub stock: i64,
}

#[derive(Clone, Deserialize)]
pub struct NewProduct {
    pub name: String,
    pub category: String,
    pub price: u32,
    pub stock: u32,
}

#[derive(Clone)]
pub struct Database {
    pool: AnyPool,
    url: String,
    delay: Duration,
}

pub fn count_query() {
    metrics::counter!("shop_queries_total").increment(1);
}

impl Database {
    pub async fn open(url: &str) -> sqlx::Result<Self> {
        sqlx::any::install_default_drivers();
        let pool = AnyPoolOptions::new().test_before_acquire(false).connect(url).await?;
        let id = if url.starts_with("sqlite") { "INTEGER" } else { "BIGINT GENERATED ALWAYS AS IDENTITY" };
        let schema = format!(
            "CREATE TABLE IF NOT EXISTS products (id {id} PRIMARY KEY, name TEXT NOT NULL, category TEXT NOT NULL,
                 price BIGINT NOT NULL, stock BIGINT NOT NULL);
             WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {SEEDED})
             INSERT INTO products (name, category, price, stock)
             SELECT 'Product ' || n, 'aisle-' || (n / 10), 100 + n % 900, 100 FROM numbers
             WHERE NOT EXISTS (SELECT 1 FROM products)"
        );
        sqlx::raw_sql(AssertSqlSafe(schema)).execute(&pool).await?;
        let database = Self { pool, url: url.to_owned(), delay: Duration::ZERO };
        if database.postgres_url().is_some() {
            sqlx::raw_sql(PUBLISH).execute(&database.pool).await?;
        }
        Ok(database)
    }

    pub fn postgres_url(&self) -> Option<&str> {
        self.url.starts_with("postgres").then_some(&self.url)
    }

    /// Makes each read keep its connection for this long, as a busy database's would.
    pub fn slowed_by(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    pub async fn close(&self) {
        self.pool.close().await;
    }

    async fn reader(&self) -> sqlx::Result<PoolConnection<Any>> {
        count_query();
        let connection = self.pool.acquire().await?;
        if !self.delay.is_zero() {
            tokio::time::sleep(self.delay).await;
        }
        Ok(connection)
    }

    pub async fn all_ids(&self) -> sqlx::Result<Vec<i64>> {
        sqlx::query_scalar("SELECT id FROM products").fetch_all(&mut *self.reader().await?).await
    }

    pub async fn by_id(&self, id: i64) -> sqlx::Result<Option<Product>> {
        let query = sqlx::query_as("SELECT * FROM products WHERE id = $1").bind(id);
        query.fetch_optional(&mut *self.reader().await?).await
    }

    pub async fn by_ids(&self, ids: &[i64]) -> sqlx::Result<Vec<Product>> {
        let ids: Vec<String> = ids.iter().map(i64::to_string).collect();
        let query = sqlx::query_as(AssertSqlSafe(format!("SELECT * FROM products WHERE id IN ({})", ids.join(","))));
        query.persistent(false).fetch_all(&mut *self.reader().await?).await
    }

    pub async fn by_category(&self, category: &str, page: u32) -> sqlx::Result<Vec<Product>> {
        let query = sqlx::query_as("SELECT * FROM products WHERE category = $1 ORDER BY id LIMIT 20 OFFSET $2");
        let query = query.bind(category).bind(i64::from(page) * 20);
        query.fetch_all(&mut *self.reader().await?).await
    }

    pub async fn insert(&self, new: &NewProduct) -> sqlx::Result<Product> {
        let query =
            sqlx::query_as("INSERT INTO products (name, category, price, stock) VALUES ($1, $2, $3, $4) RETURNING *");
        let query = query.bind(&new.name).bind(&new.category).bind(i64::from(new.price)).bind(i64::from(new.stock));
        // SQLite commits only once every returned row has been read.
        query.fetch_all(&self.pool).await?.pop().ok_or(sqlx::Error::RowNotFound)
    }

    pub async fn begin(&self) -> sqlx::Result<Transaction<'static, Any>> {
        self.pool.begin().await
    }

    pub async fn update_price(&self, id: i64, price: u32) -> sqlx::Result<Option<Product>> {
        let query = sqlx::query_as("UPDATE products SET price = $1 WHERE id = $2 RETURNING *");
        Ok(query.bind(i64::from(price)).bind(id).fetch_all(&self.pool).await?.pop())
    }
}

/// The stock may go below zero: the caller then rolls back.
pub async fn lower_stock(transaction: &mut AnyConnection, id: i64, count: u32) -> sqlx::Result<Option<Product>> {
    let query = sqlx::query_as("UPDATE products SET stock = stock - $1 WHERE id = $2 RETURNING *");
    Ok(query.bind(i64::from(count)).bind(id).fetch_all(transaction).await?.pop())
}
