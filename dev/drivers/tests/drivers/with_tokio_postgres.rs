use cacheable_runtime::{cache_evict, cache_put, cacheable};
use tokio_postgres::{Client, GenericClient};

use crate::stage::{SELECT, Stage, UPDATE, connect};
use crate::transactions::{Driver, Signature, Transaction};

transaction_tests!(Client);

async fn select(client: &impl GenericClient, id: i32) -> i32 {
    client.query_one(SELECT, &[&id]).await.unwrap().get(0)
}

async fn update(client: &impl GenericClient, id: i32, n: i32) -> i32 {
    client.execute(UPDATE, &[&id, &n]).await.unwrap();
    n
}

#[cacheable(key = "counter:<id>")]
async fn read(transaction: &tokio_postgres::Transaction<'_>, id: i32) -> i32 {
    select(transaction, id).await
}

#[cacheable(key = "counter:<id>")]
async fn read_any(client: &impl GenericClient, id: i32) -> i32 {
    select(client, id).await
}

#[cache_evict(key = "counter:<id>")]
async fn evict(transaction: &tokio_postgres::Transaction<'_>, id: i32, n: i32) -> i32 {
    update(transaction, id, n).await
}

#[cache_evict(key = "counter:<id>")]
async fn evict_any(client: &impl GenericClient, id: i32, n: i32) -> i32 {
    update(client, id, n).await
}

#[cache_put(key = "counter:<id>")]
async fn put(transaction: &tokio_postgres::Transaction<'_>, id: i32, n: i32) -> i32 {
    update(transaction, id, n).await
}

#[cache_put(key = "counter:<id>")]
async fn put_any(client: &impl GenericClient, id: i32, n: i32) -> i32 {
    update(client, id, n).await
}

impl Driver for Client {
    async fn connect(url: &str) -> Self {
        connect(url).await
    }

    async fn begin(&mut self) -> impl Transaction {
        self.transaction().await.unwrap()
    }
}

impl Transaction for tokio_postgres::Transaction<'_> {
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
        tokio_postgres::Transaction::commit(self).await.unwrap();
    }

    async fn roll_back(self) {
        self.rollback().await.unwrap();
    }
}

#[tokio::test]
async fn a_client_gets_hits() {
    #[cacheable(key = "counter:<id>")]
    async fn from_client(client: &Client, id: i32) -> i32 {
        select(client, id).await
    }
    let stage = Stage::start().await;
    let client = connect(&stage.postgres.url()).await;
    assert!(stage.hits(1, from_client(&client, 1)).await);
    assert!(stage.hits(1, read_any(&client, 1)).await);
}
