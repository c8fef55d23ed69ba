//! axum drops a handler whose client has hung up.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::routing::post;
use cacheable_runtime::{Cache, cache_evict, cacheable};
use sqlx::PgPool;
use testkit::until;
use tokio::sync::Notify;

use crate::stage::{SELECT, Stage};
use crate::web::{send, serve};

#[derive(Clone)]
struct Counters {
    pool: PgPool,
    cache: Cache,
    has_committed: Arc<Notify>,
    may_return: Arc<Notify>,
    handler_is_gone: Arc<Notify>,
}

impl Counters {
    #[cacheable(key = "counter:<id>", null_ttl = "30m", cache = self.cache)]
    async fn find(&self, id: i32) -> Option<i32> {
        sqlx::query_scalar(SELECT).bind(id).fetch_optional(&self.pool).await.unwrap()
    }

    #[cache_evict(key = "counter:<result>", cache = self.cache)]
    async fn create(&self) -> i32 {
        let insert = sqlx::query_scalar("INSERT INTO counters VALUES (100, 7) RETURNING id");
        let id = insert.fetch_one(&self.pool).await.unwrap();
        self.has_committed.notify_one();
        self.may_return.notified().await;
        id
    }
}

struct NotifyOnDrop(Arc<Notify>);

impl Drop for NotifyOnDrop {
    fn drop(&mut self) {
        self.0.notify_one();
    }
}

async fn create(State(counters): State<Counters>) -> String {
    let _guard = NotifyOnDrop(counters.handler_is_gone.clone());
    counters.create().await.to_string()
}

#[tokio::test]
async fn a_client_that_hangs_up_after_the_commit_leaves_no_old_value() {
    let stage = Stage::start().await;
    let counters = Counters {
        pool: PgPool::connect(&stage.postgres.url()).await.unwrap(),
        cache: stage.cache.clone(),
        has_committed: Arc::default(),
        may_return: Arc::default(),
        handler_is_gone: Arc::default(),
    };
    let server = serve(Router::new().route("/", post(create)).with_state(counters.clone())).await;
    assert_eq!(counters.find(100).await, None);

    let client = send(server, "POST", "a").await;
    counters.has_committed.notified().await;
    drop(client);
    counters.handler_is_gone.notified().await;
    counters.may_return.notify_one();

    assert_eq!(stage.cache.stats().lost_evictions, 0);
    until("the new row is served", async || counters.find(100).await == Some(7)).await;
}
