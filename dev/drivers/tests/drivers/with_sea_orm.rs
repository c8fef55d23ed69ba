use cacheable_runtime::{cache_evict, cache_put, cacheable};
use sea_orm::{
    ConnectionTrait, Database, DatabaseConnection, DatabaseExecutor, DatabaseTransaction, DbBackend, Statement,
    TransactionTrait,
};

use crate::stage::{SELECT, Stage, UPDATE};
use crate::transactions::{Driver, Signature, Transaction};

transaction_tests!(DatabaseConnection);

async fn select(database: &impl ConnectionTrait, id: i32) -> i32 {
    let statement = Statement::from_sql_and_values(DbBackend::Postgres, SELECT, [id.into()]);
    database.query_one_raw(statement).await.unwrap().unwrap().try_get_by_index(0).unwrap()
}

async fn update(database: &impl ConnectionTrait, id: i32, n: i32) -> i32 {
    let statement = Statement::from_sql_and_values(DbBackend::Postgres, UPDATE, [id.into(), n.into()]);
    database.execute_raw(statement).await.unwrap();
    n
}

#[cacheable(key = "counter:<id>")]
async fn read(transaction: &DatabaseTransaction, id: i32) -> i32 {
    select(transaction, id).await
}

#[cacheable(key = "counter:<id>")]
async fn read_any<C: ConnectionTrait>(database: &C, id: i32) -> i32 {
    select(database, id).await
}

#[cache_evict(key = "counter:<id>")]
async fn evict(transaction: &DatabaseTransaction, id: i32, n: i32) -> i32 {
    update(transaction, id, n).await
}

#[cache_evict(key = "counter:<id>")]
async fn evict_any<C: ConnectionTrait>(database: &C, id: i32, n: i32) -> i32 {
    update(database, id, n).await
}

#[cache_put(key = "counter:<id>")]
async fn put(transaction: &DatabaseTransaction, id: i32, n: i32) -> i32 {
    update(transaction, id, n).await
}

#[cache_put(key = "counter:<id>")]
async fn put_any<C: ConnectionTrait>(database: &C, id: i32, n: i32) -> i32 {
    update(database, id, n).await
}

impl Driver for DatabaseConnection {
    async fn connect(url: &str) -> Self {
        Database::connect(url).await.unwrap()
    }

    async fn begin(&mut self) -> impl Transaction {
        TransactionTrait::begin(self).await.unwrap()
    }
}

impl Transaction for DatabaseTransaction {
    async fn update(&mut self, id: i32, n: i32) {
        update(self, id, n).await;
    }

    async fn read(&mut self, signature: Signature, id: i32) -> i32 {
        match signature {
            Signature::Concrete => read(self, id).await,
            Signature::Generic => read_any(self, id).await,
        }
    }

    async fn evict(&mut self, signature: Signature, id: i32, n: i32) {
        match signature {
            Signature::Concrete => evict(self, id, n).await,
            Signature::Generic => evict_any(self, id, n).await,
        };
    }

    async fn put(&mut self, signature: Signature, id: i32, n: i32) {
        match signature {
            Signature::Concrete => put(self, id, n).await,
            Signature::Generic => put_any(self, id, n).await,
        };
    }

    async fn commit(self) {
        DatabaseTransaction::commit(self).await.unwrap();
    }

    async fn roll_back(self) {
        self.rollback().await.unwrap();
    }
}

#[tokio::test]
async fn a_pool_gets_hits() {
    #[cacheable(key = "counter:<id>")]
    async fn from_pool(database: &DatabaseConnection, id: i32) -> i32 {
        select(database, id).await
    }
    let stage = Stage::start().await;
    let database = Database::connect(stage.postgres.url()).await.unwrap();
    assert!(stage.hits(1, from_pool(&database, 1)).await);
    assert!(stage.hits(1, read_any(&database, 1)).await);
    assert!(!stage.hits(1, read_any(&DatabaseExecutor::from(&database), 1)).await, "it may be either");
}
