//! `deferred` around real PostgreSQL transactions, in memory, on one Redis and on a Cluster.

use futures_util::FutureExt;
use shop::catalog::Catalog;
use shop::database::Database;
use shop::repository::Repository;
use testkit::postgres::Postgres;
use testkit::topology::{Kind, Topology};
use tokio::sync::oneshot;

/// Reads as another request would: in a task of its own, outside any transaction.
async fn stock(catalog: &Catalog, id: i64) -> i64 {
    let (cache, catalog) = (catalog.cache.clone(), catalog.clone());
    tokio::spawn(cache.scope(async move { catalog.find(id).await.unwrap().unwrap().stock })).await.unwrap()
}

async fn a_reader_between_update_and_commit(catalog: &Catalog) {
    let listed = async || catalog.list("aisle-0", 0).await.unwrap()[0].stock;
    assert_eq!(listed().await, 100);
    let transaction = async {
        let mut transaction = catalog.database.begin().await.unwrap();
        catalog.take(&mut transaction, 1, 30).await.unwrap();
        assert_eq!(stock(catalog, 1).await, 100);
        transaction.commit().await.unwrap();
    };
    catalog.cache.deferred(transaction).await;
    assert_eq!((stock(catalog, 1).await, listed().await), (70, 70));
}

async fn a_rollback_after_a_put(catalog: &Catalog) {
    let rolled_back = async |id| {
        let mut transaction = catalog.database.begin().await.unwrap();
        catalog.take(&mut transaction, id, 30).await.unwrap();
        transaction.rollback().await.unwrap();
    };
    catalog.cache.deferred(rolled_back(2)).await;
    assert_eq!(stock(catalog, 2).await, 100);

    rolled_back(3).await;
    assert_eq!(stock(catalog, 3).await, 100, "without `deferred`, a put in a transaction only evicts");
}

async fn a_request_dropped_after_its_commit(catalog: &Catalog) {
    assert_eq!(stock(catalog, 4).await, 100);
    let (committed, has_committed) = oneshot::channel();
    let transaction = catalog.cache.deferred(async {
        let mut transaction = catalog.database.begin().await.unwrap();
        catalog.take(&mut transaction, 4, 30).await.unwrap();
        transaction.commit().await.unwrap();
        committed.send(()).unwrap();
        std::future::pending::<()>().await;
    });
    drop(futures_util::future::select(transaction.boxed_local(), has_committed).await);
    assert_eq!(stock(catalog, 4).await, 70);
}

#[tokio::test(flavor = "multi_thread")]
async fn transactions_leave_the_cache_right() {
    for kind in [Kind::Memory, Kind::Single, Kind::Cluster] {
        let (postgres, topology) = (Postgres::start(), Topology::start(kind));
        let cache = topology.builder().build().await.unwrap();
        let catalog = Catalog { database: Database::open(&postgres.url()).await.unwrap(), cache: cache.clone() };
        cache.scope(a_reader_between_update_and_commit(&catalog)).await;
        cache.scope(a_rollback_after_a_put(&catalog)).await;
        cache.scope(a_request_dropped_after_its_commit(&catalog)).await;
    }
}
