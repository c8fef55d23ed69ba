use std::collections::BTreeMap;

use cacheable_runtime::{cache_evict, cache_put, cacheable, cacheable_batch};
use sqlx::pool::PoolConnection;
use sqlx::{Acquire, PgConnection, PgExecutor, PgPool, PgTransaction, Postgres};

use crate::stage::{SELECT, Stage, UPDATE};
use crate::transactions::{Driver, Signature, Transaction};

transaction_tests!(PgPool);

async fn select(executor: impl PgExecutor<'_>, id: i32) -> i32 {
    sqlx::query_scalar(SELECT).bind(id).fetch_one(executor).await.unwrap()
}

async fn update(executor: impl PgExecutor<'_>, id: i32, n: i32) -> i32 {
    sqlx::query(UPDATE).bind(id).bind(n).execute(executor).await.unwrap();
    n
}

#[cacheable(key = "counter:<id>")]
async fn read(transaction: &mut PgTransaction<'_>, id: i32) -> i32 {
    select(&mut **transaction, id).await
}

#[cacheable(key = "counter:<id>")]
async fn read_any(executor: impl PgExecutor<'_>, id: i32) -> i32 {
    select(executor, id).await
}

#[cache_evict(key = "counter:<id>")]
async fn evict(transaction: &mut PgTransaction<'_>, id: i32, n: i32) -> i32 {
    update(&mut **transaction, id, n).await
}

#[cache_evict(key = "counter:<id>")]
async fn evict_any(executor: impl PgExecutor<'_>, id: i32, n: i32) -> i32 {
    update(executor, id, n).await
}

#[cache_put(key = "counter:<id>")]
async fn put(transaction: &mut PgTransaction<'_>, id: i32, n: i32) -> i32 {
    update(&mut **transaction, id, n).await
}

#[cache_put(key = "counter:<id>")]
async fn put_any(executor: impl PgExecutor<'_>, id: i32, n: i32) -> i32 {
    update(executor, id, n).await
}

impl Driver for PgPool {
    async fn connect(url: &str) -> Self {
        PgPool::connect(url).await.unwrap()
    }

    async fn begin(&mut self) -> impl Transaction {
        PgPool::begin(self).await.unwrap()
    }
}

impl Transaction for PgTransaction<'_> {
    async fn update(&mut self, id: i32, n: i32) {
        update(&mut **self, id, n).await;
    }

    async fn read(&mut self, signature: Signature, id: i32) -> i32 {
        match signature {
            Signature::Concrete => read(self, id).await,
            Signature::Generic => read_any(&mut **self, id).await,
        }
    }

    async fn evict(&mut self, signature: Signature, id: i32, n: i32) {
        match signature {
            Signature::Concrete => evict(self, id, n).await,
            Signature::Generic => evict_any(&mut **self, id, n).await,
        };
    }

    async fn put(&mut self, signature: Signature, id: i32, n: i32) {
        match signature {
            Signature::Concrete => put(self, id, n).await,
            Signature::Generic => put_any(&mut **self, id, n).await,
        };
    }

    async fn commit(self) {
        PgTransaction::commit(self).await.unwrap();
    }

    async fn roll_back(self) {
        self.rollback().await.unwrap();
    }
}

#[tokio::test]
async fn a_pool_and_an_idle_connection_get_hits() {
    #[cacheable(key = "counter:<id>")]
    async fn from_pool(pool: &PgPool, id: i32) -> i32 {
        select(pool, id).await
    }
    #[cacheable(key = "counter:<id>")]
    async fn from_connection(connection: &mut PgConnection, id: i32) -> i32 {
        select(connection, id).await
    }
    #[cacheable(key = "counter:<id>")]
    async fn from_pooled(mut connection: PoolConnection<Postgres>, id: i32) -> i32 {
        select(&mut *connection, id).await
    }
    let stage = Stage::start().await;
    let pool = PgPool::connect(&stage.postgres.url()).await.unwrap();
    let mut connection = pool.acquire().await.unwrap();
    assert!(stage.hits(1, from_pool(&pool, 1)).await);
    assert!(stage.hits(1, read_any(&pool, 1)).await);
    assert!(stage.hits(1, from_connection(&mut connection, 1)).await);
    assert!(!stage.hits(1, read_any(&mut *connection, 1)).await, "behind `impl`, it cannot be asked");

    let mut transaction = connection.begin().await.unwrap();
    assert!(!stage.hits(1, from_connection(&mut transaction, 1)).await);
    transaction.commit().await.unwrap();
    assert!(stage.hits(1, from_pooled(connection, 1)).await);
}

#[tokio::test]
async fn a_transaction_is_found_in_any_signature() {
    type Handle<'a> = PgTransaction<'a>;
    struct Repo<'a, Db>(&'a mut Db);
    impl Repo<'_, Handle<'_>> {
        #[cacheable(key = "counter:<id>")]
        async fn read(&mut self, id: i32) -> i32 {
            select(&mut **self.0, id).await
        }
    }
    #[cacheable(key = "counter:<id>", ignore(handle))]
    async fn ignored(handle: &mut Handle<'_>, id: i32) -> i32 {
        select(&mut **handle, id).await
    }
    #[cacheable(key = "counter:<id>", local = "1h")]
    async fn optional(transaction: Option<&mut PgTransaction<'_>>, pool: &PgPool, id: i32) -> i32 {
        match transaction {
            Some(transaction) => select(&mut **transaction, id).await,
            None => select(pool, id).await,
        }
    }
    #[cacheable_batch(each = id in ids, key = "counter:<id>")]
    async fn batch(connection: &mut PgConnection, ids: &[i32]) -> BTreeMap<i32, i32> {
        let query = sqlx::query_as("SELECT id, n FROM counters WHERE id = ANY($1)").bind(ids);
        query.fetch_all(connection).await.unwrap().into_iter().collect()
    }
    let stage = Stage::start().await;
    let pool = PgPool::connect(&stage.postgres.url()).await.unwrap();
    let mut transaction = pool.begin().await.unwrap();
    assert!(!stage.hits(1, Repo(&mut transaction).read(1)).await);
    assert!(!stage.hits(1, ignored(&mut transaction, 1)).await);
    assert!(!stage.hits(1, async { batch(&mut transaction, &[1]).await[&1] }).await);
    assert!(stage.hits(1, optional(None, &pool, 1)).await);
    assert!(!stage.hits(1, optional(Some(&mut transaction), &pool, 1)).await);
}
