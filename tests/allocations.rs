//! It replaces the allocator, so it is a program of its own.

use std::sync::Arc;
use std::time::Duration;

use cacheable_runtime::{Cache, cacheable};
use futures_util::FutureExt;
use testkit::postgres::{FOLLOWABLE, Postgres};
use testkit::server::Server;
use testkit::until;

#[tokio::test]
async fn local_hits_with_reads_or_in_a_namespace_allocate_nothing() {
    #[cacheable(key = "row:<id>", reads = users(id = id), local = "1h", cache = cache)]
    async fn followed(cache: &Cache, id: i64) -> Arc<i64> {
        tokio::task::yield_now().await;
        Arc::new(id)
    }
    #[cacheable(key = "plain:<id>", local = "1h", cache = cache)]
    async fn plain(cache: &Cache, id: i64) -> Arc<i64> {
        tokio::task::yield_now().await;
        Arc::new(id)
    }
    let (server, postgres) = (Server::start(), Postgres::with(FOLLOWABLE));
    postgres.sql("CREATE TABLE users (id int8 PRIMARY KEY); CREATE PUBLICATION cacheable FOR TABLE users");
    let builder = Cache::builder().redis(server.url()).redis_timeout(Duration::from_secs(20)).follow(postgres.url());
    let cache = builder.build().await.unwrap();
    let is_free = |read: &dyn Fn() -> Option<Arc<i64>>| {
        let mut hit = None;
        allocation_counter::measure(|| hit = read()).count_total == 0 && hit == Some(Arc::new(1))
    };
    for cache in [None, Some("acme")].into_iter().map(|name| name.map_or(cache.clone(), |name| cache.namespace(name))) {
        until("both hits allocate nothing", async || {
            tokio::join!(followed(&cache, 1), plain(&cache, 1));
            is_free(&|| followed(&cache, 1).now_or_never()) && is_free(&|| plain(&cache, 1).now_or_never())
        })
        .await;
    }
}
