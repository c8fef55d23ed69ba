//! Reading one's own write, also while the follower cannot help.

use std::convert::Infallible;
use std::time::Duration;

use cacheable_runtime::{CaughtUpLayer, cacheable};
use futures_util::FutureExt;
use testkit::until;
use tower::{Layer, ServiceExt, service_fn};

use super::{BLOG, Blog, connect, database, following};
use crate::stage::{MINUTE, SECOND, Stage};

run_on!([Single]:
    without_redis_it_returns_at_once_and_the_write_is_seen,
    without_a_follower_it_returns_at_once_and_the_write_is_seen,
    the_layer_lets_a_writer_read_its_write,
    an_audit_waits_for_a_follower_that_is_behind,
    a_new_token_honours_replica_lag,
);

impl Blog {
    #[cacheable(key = "unrelated", local = "1h", cache = self.cache)]
    pub async fn unrelated(&self) -> String {
        self.query("SELECT 1").await
    }

    #[cacheable(key = "outer:<id>", local = "1h", cache = self.cache)]
    async fn outer(&self, id: i64) -> String {
        self.name(id).await
    }

    /// Writes as often as it reads, with no time for anything to expire.
    async fn assert_sees_each_write_at_once(&self) {
        for round in ["a", "b", "c"] {
            self.query(&format!("UPDATE users SET name = '{round}'")).await;
            assert!(self.cache.caught_up().now_or_never().expect("no wait").is_err());
            assert_eq!([self.name(1).await, self.outer(1).await], [round; 2]);
            assert!(self.profile(1).await.starts_with(round));
            assert!(self.is_hit(self.name(1)).await, "degraded mode spares the database");
        }
    }

    async fn cache_all(&self) {
        self.cached(&async || (self.name(1).await, self.outer(1).await, self.profile(1).await, self.unrelated().await))
            .await;
    }
}

async fn without_redis_it_returns_at_once_and_the_write_is_seen(mut stage: Stage) {
    let postgres = database(BLOG);
    let blog = Blog::leading(following(&stage, &postgres).outage_ttl(10 * MINUTE), &postgres).await;
    blog.cache_all().await;
    stage.server_mut().process.kill();
    until("it knows", async || {
        blog.cache.caught_up().await.is_err_and(|error| error.to_string().contains("Redis is down"))
    })
    .await;
    until("its follower has stopped evicting", async || !blog.cache.stats().is_follower).await;
    blog.unrelated().await;
    blog.assert_sees_each_write_at_once().await;
    assert!(blog.is_hit(blog.unrelated()).await);
}

async fn without_a_follower_it_returns_at_once_and_the_write_is_seen(stage: Stage) {
    let (follower, postgres) = Blog::start(&stage, BLOG).await;
    let blog = Blog::of(stage.builder().max_lag(10 * MINUTE).outage_ttl(10 * MINUTE), &postgres).await;
    blog.cache_all().await;
    blog.cached(&async || blog.name(9).await).await;
    follower.cache.shutdown().await.unwrap();
    assert!(blog.cache.caught_up().await.is_err());
    blog.assert_sees_each_write_at_once().await;

    let _follower = Blog::leading(following(&stage, &postgres), &postgres).await;
    until("it has caught up", async || blog.cache.caught_up().await.is_ok()).await;
    assert!(blog.is_hit(blog.name(9)).await && blog.outer(1).await == "c");
}

async fn the_layer_lets_a_writer_read_its_write(stage: Stage) {
    let primary = database(BLOG);
    let replica = primary.replica(&[]);
    let blog = Blog::leading(following(&stage, &primary).replicas([replica.url()]), &primary).await;
    let send = async |method: &str, timeout: Duration, query: &'static str| {
        let own = blog.clone();
        let handler = service_fn(move |_: http::Request<()>| {
            let own = own.clone();
            async move { Ok::<_, Infallible>(own.query(query).await) }
        });
        let request = http::Request::builder().method(method).body(()).unwrap();
        CaughtUpLayer::new(&blog.cache).timeout(timeout).layer(handler).oneshot(request).await.unwrap();
    };
    blog.cache_all().await;
    send("POST", MINUTE, "UPDATE users SET name = 'A'").await;
    assert_eq!(blog.outer(1).await, "A");

    // The follower now waits for the replica.
    blog.cache_all().await;
    replica.sql("SELECT pg_wal_replay_pause()");
    until("it pauses", async || replica.sql("SELECT pg_get_wal_replay_pause_state()") == "paused").await;
    send("GET", MINUTE, "UPDATE users SET name = 'B'").await;
    assert_eq!(blog.outer(1).await, "A");
    send("DELETE", SECOND / 50, "UPDATE users SET name = 'C'").await;
    assert_eq!([blog.outer(1).await, blog.name(1).await], ["C"; 2]);
}

async fn an_audit_waits_for_a_follower_that_is_behind(stage: Stage) {
    let (follower, postgres) = Blog::start(&stage, BLOG).await;
    let blog = Blog::of(stage.builder().max_lag(10 * MINUTE).lease(SECOND / 20).audit(1.0), &postgres).await;
    follower.cached(&async || follower.name(1).await).await;
    until("it audits", async || blog.name(1).await == "Ada" && blog.cache.stats().audits > 0).await;
    follower.cache.shutdown().await.unwrap();
    connect(&postgres.url()).await.unwrap().batch_execute("UPDATE users SET name = 'New'").await.unwrap();
    until("many leases have passed", async || {
        blog.name(1).await == "New" && blog.cache.stats().follow_lag > Some(2 * SECOND)
    })
    .await;
    let _follower = Blog::leading(following(&stage, &postgres), &postgres).await;
    blog.heartbeat().await;
    assert_eq!((blog.name(1).await.as_str(), blog.cache.stats().audit_mismatches), ("New", 0));
}

async fn a_new_token_honours_replica_lag(stage: Stage) {
    let postgres = database(BLOG);
    let blog = Blog::leading(following(&stage, &postgres).replica_lag(2 * SECOND), &postgres).await;
    let has_long_life = async || {
        blog.name(1).await;
        stage.redis::<i64>("PTTL t:{name:1}") > 2000
    };
    until("the first token is old", &has_long_life).await;
    postgres.sql("TRUNCATE users CASCADE");
    let truncated = std::time::Instant::now();
    blog.cache.caught_up().await.unwrap();
    assert!(!has_long_life().await || truncated.elapsed() > SECOND);
    until("the second token is old", &has_long_life).await;
}
