use cacheable_runtime::{cache_evict, cache_put, cacheable};
use diesel::pg::Pg;
use diesel::sql_types::Integer;
use diesel_async::pooled_connection::{AsyncDieselConnectionManager, bb8, deadpool};
use diesel_async::{
    AnsiTransactionManager, AsyncConnection, AsyncConnectionCore, AsyncPgConnection, RunQueryDsl, TransactionManager,
};

use crate::stage::{SELECT, Stage, UPDATE};
use crate::transactions::{Driver, Signature, Transaction};

transaction_tests!(AsyncPgConnection);

#[derive(diesel::QueryableByName)]
struct Counter {
    #[diesel(sql_type = Integer)]
    n: i32,
}

async fn select(connection: &mut impl AsyncConnectionCore<Backend = Pg>, id: i32) -> i32 {
    diesel::sql_query(SELECT).bind::<Integer, _>(id).get_result::<Counter>(connection).await.unwrap().n
}

async fn update(connection: &mut impl AsyncConnectionCore<Backend = Pg>, id: i32, n: i32) -> i32 {
    diesel::sql_query(UPDATE).bind::<Integer, _>(id).bind::<Integer, _>(n).execute(connection).await.unwrap();
    n
}

#[cacheable(key = "counter:<id>")]
async fn read(connection: &mut AsyncPgConnection, id: i32) -> i32 {
    select(connection, id).await
}

#[cacheable(key = "counter:<id>")]
async fn read_any(connection: &mut impl AsyncConnection<Backend = Pg>, id: i32) -> i32 {
    select(connection, id).await
}

#[cache_evict(key = "counter:<id>")]
async fn evict(connection: &mut AsyncPgConnection, id: i32, n: i32) -> i32 {
    update(connection, id, n).await
}

#[cache_evict(key = "counter:<id>")]
async fn evict_any(connection: &mut impl AsyncConnection<Backend = Pg>, id: i32, n: i32) -> i32 {
    update(connection, id, n).await
}

#[cache_put(key = "counter:<id>")]
async fn put(connection: &mut AsyncPgConnection, id: i32, n: i32) -> i32 {
    update(connection, id, n).await
}

#[cache_put(key = "counter:<id>")]
async fn put_any(connection: &mut impl AsyncConnection<Backend = Pg>, id: i32, n: i32) -> i32 {
    update(connection, id, n).await
}

impl Driver for AsyncPgConnection {
    async fn connect(url: &str) -> Self {
        Self::establish(url).await.unwrap()
    }

    async fn begin(&mut self) -> impl Transaction {
        AnsiTransactionManager::begin_transaction(self).await.unwrap();
        self
    }
}

impl Transaction for &mut AsyncPgConnection {
    async fn update(&mut self, id: i32, n: i32) {
        update(*self, id, n).await;
    }

    async fn read(&mut self, signature: Signature, id: i32) -> i32 {
        match signature {
            Signature::Concrete => read(self, id).await,
            Signature::Generic => read_any(*self, id).await,
        }
    }

    async fn evict(&mut self, signature: Signature, id: i32, n: i32) {
        match signature {
            Signature::Concrete => evict(self, id, n).await,
            Signature::Generic => evict_any(*self, id, n).await,
        };
    }

    async fn put(&mut self, signature: Signature, id: i32, n: i32) {
        match signature {
            Signature::Concrete => put(self, id, n).await,
            Signature::Generic => put_any(*self, id, n).await,
        };
    }

    async fn commit(self) {
        AnsiTransactionManager::commit_transaction(self).await.unwrap();
    }

    async fn roll_back(self) {
        AnsiTransactionManager::rollback_transaction(self).await.unwrap();
    }
}

#[tokio::test]
async fn a_pool_and_an_idle_connection_get_hits() {
    #[cacheable(key = "counter:<id>")]
    async fn from_pool(pool: &deadpool::Pool<AsyncPgConnection>, id: i32) -> i32 {
        select(&mut pool.get().await.unwrap(), id).await
    }
    #[cacheable(key = "counter:<id>")]
    async fn from_deadpool(mut connection: deadpool::Object<AsyncPgConnection>, id: i32) -> i32 {
        select(&mut connection, id).await
    }
    #[cacheable(key = "counter:<id>")]
    async fn from_bb8(connection: &mut bb8::PooledConnection<'_, AsyncPgConnection>, id: i32) -> i32 {
        select(connection, id).await
    }
    #[cacheable(key = "counter:<id>")]
    async fn from_shared(mut connection: &AsyncPgConnection, id: i32) -> i32 {
        select(&mut connection, id).await
    }
    let stage = Stage::start().await;
    let manager = || AsyncDieselConnectionManager::<AsyncPgConnection>::new(stage.postgres.url());
    let pool = deadpool::Pool::builder(manager()).build().unwrap();
    assert!(stage.hits(1, from_pool(&pool, 1)).await);
    assert!(stage.hits(1, from_deadpool(pool.get().await.unwrap(), 1)).await);

    let pool = bb8::Pool::builder().build(manager()).await.unwrap();
    let mut connection = pool.get().await.unwrap();
    let transaction = connection
        .transaction(async |connection| diesel::QueryResult::Ok(stage.hits(1, from_bb8(connection, 1)).await));
    assert!(!transaction.await.unwrap());
    assert!(stage.hits(1, from_bb8(&mut connection, 1)).await);
    assert!(stage.hits(1, read(&mut connection, 1)).await);
    assert!(stage.hits(1, read_any(&mut connection, 1)).await);
    assert!(!stage.hits(1, from_shared(&connection, 1)).await, "only a `&mut` can be asked");
}
