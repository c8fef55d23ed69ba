//! `replica_lag`.

use std::time::Duration;

use cacheable_runtime::{Builder, Cache, cacheable, key};
use testkit::postgres::Postgres;
use testkit::{until, wait_for};

use crate::app::*;
use crate::local::near;
use crate::stage::{MINUTE, SECOND, Stage};
use crate::tags::tagged;

run_on!([Memory, Single, Cluster, Sentinel]: a_load_soon_after_any_kind_of_write_ends_with_the_lag);
run_on!([Memory, Single]:
    a_load_that_outlasts_the_lag_is_neither_stored_nor_shared,
    a_load_is_not_built_from_an_entry_that_may_lag,
    an_audit_does_not_blame_a_put_for_the_replica,
);
run_on!([Single]: the_mark_is_in_redis_and_caps_only_loads, a_real_replica_with_delayed_apply);

const LAG: Duration = Duration::from_millis(500);

fn lagging(lag: Duration) -> impl Fn(Builder) -> Builder {
    move |builder| builder.replica_lag(lag)
}

/// The row changes only after the first read, as it would on a replica.
async fn a_load_soon_after_any_kind_of_write_ends_with_the_lag(stage: Stage) {
    let (reader, writer) = stage.two_apps_with(lagging(4 * LAG)).await;
    writer.cache.evict("user:1").await.unwrap();
    writer.cache.expire("user:2").await.unwrap();
    writer.cache.evict_all(["user:3", "user:4"]).await.unwrap();
    writer.cache.evict_tag("own:5").await.unwrap();
    writer.tenant("a").cache.clear().await.unwrap();
    writer.cache.evict(key!("user:<ABSENT>")).await.unwrap();
    let read_all = async || {
        let tenant = reader.tenant("a");
        let (a, b, c, d, e, f) = tokio::join!(
            find(&reader, 1),
            backed_up(&reader, 2),
            near(&reader, 3),
            tagged(&reader, 5),
            find(&tenant, 6),
            find(&reader, ABSENT)
        );
        [a, b, c, d, e, f]
    };
    assert!(read_all().await.iter().all(Result::is_ok));
    (1..=6).chain([ABSENT]).for_each(|id| reader.update(id, 2));
    until("all are new", async || read_all().await.iter().all(|row| *row == Ok(Some(2)))).await;

    writer.cache.clear().await.unwrap();
    find(&reader, 7).await.unwrap();
    reader.update(7, 2);
    until("the load after a clear is gone", async || find(&reader, 7).await == Ok(Some(2))).await;
}

async fn the_mark_is_in_redis_and_caps_only_loads(stage: Stage) {
    let (reader, writer) = stage.two_apps_with(lagging(MINUTE)).await;
    save(&writer, 1, 2).await.unwrap();
    update(&writer, 2, 2).await;
    writer.cache.shutdown().await.unwrap();
    let seconds = |id: u64| stage.redis::<i64>(&format!("TTL t:{{user:{id}}}"));
    assert!(seconds(1) > 1000);
    stage.redis::<()>("UNLINK t:{user:1}");
    for id in 1..=3 {
        backed_up(&reader, id).await.unwrap();
    }
    assert!((1..=60).contains(&seconds(1)) && (1..=60).contains(&seconds(2)) && seconds(3) > 500);
    assert_eq!(stage.keys("*:backup"), ["t:{user:3}:backup"]);

    // A later write does not lengthen what an earlier one allows.
    let earlier = stage.app_with(lagging(MINUTE / 2)).await;
    update(&earlier, 4, 2).await;
    update(&reader, 4, 3).await;
    find(&reader, 4).await.unwrap();
    assert!((1..=30).contains(&seconds(4)));
}

async fn a_load_that_outlasts_the_lag_is_neither_stored_nor_shared(stage: Stage) {
    let app = stage.app_with(lagging(2 * SECOND)).await;
    app.cache.evict("user:1").await.unwrap();
    let (hold, slow) = app.held(async |app| find(&app, 1).await).await;
    app.update(1, 2);
    match stage.is_in_memory() {
        true => app.cache.advance(2 * SECOND).unwrap(),
        false => until("the lag is over", async || stage.keys("t:#lag:*").is_empty()).await,
    }
    let mut late = Box::pin(find(&app, 1));
    assert!(tokio::time::timeout(SECOND / 10, &mut late).await.is_err(), "it follows the slow load");
    drop(hold);
    assert_eq!((slow.await.unwrap(), late.await), (Ok(Some(1)), Ok(Some(2))));
}

#[cacheable(key = "page:<id>", cache = app.cache)]
async fn page(app: &App, id: u64) -> Answer {
    find(app, id).await
}

async fn a_load_is_not_built_from_an_entry_that_may_lag(stage: Stage) {
    let app = stage.app_with(lagging(MINUTE)).await;
    app.cache.evict("user:1").await.unwrap();
    find(&app, 1).await.unwrap();
    app.update(1, 2);
    assert_eq!((find(&app, 1).await, page(&app, 1).await), (Ok(Some(1)), Ok(Some(2))));
}

async fn an_audit_does_not_blame_a_put_for_the_replica(stage: Stage) {
    let app = stage.app_with(|builder| builder.replica_lag(MINUTE).audit(1.0)).await;
    save(&app, 1, 2).await.unwrap();
    app.update(1, 1);
    assert_eq!((find(&app, 1).await, app.cache.stats().audits), (Ok(Some(2)), 0));
}

#[cacheable(key = "price", ttl = "1h", ignore(replica), cache = cache)]
async fn price(cache: &Cache, replica: &Postgres) -> String {
    replica.sql("SELECT price FROM products")
}

async fn a_real_replica_with_delayed_apply(stage: Stage) {
    let primary = Postgres::start();
    primary.sql("CREATE TABLE products AS SELECT 1 AS price");
    let replica = primary.replica(&["recovery_min_apply_delay=1s"]);
    let (reader, writer) = stage.two_apps_with(lagging(8 * SECOND)).await;
    let unprotected = stage.app_with(|builder| builder.prefix("unprotected")).await;

    // The pause only keeps a slow machine from missing the delay.
    replica.sql("SELECT pg_wal_replay_pause()");
    primary.sql("UPDATE products SET price = 2");
    for app in [&writer, &unprotected] {
        app.cache.evict("price").await.unwrap();
    }
    writer.cache.shutdown().await.unwrap();
    assert_eq!([price(&reader.cache, &replica).await, price(&unprotected.cache, &replica).await], ["1"; 2]);
    replica.sql("SELECT pg_wal_replay_resume()");
    wait_for("the replica to catch up", || (replica.sql("SELECT price FROM products") == "2").then_some(()));

    until("the mark is gone", async || stage.keys("t:#lag:*").is_empty()).await;
    assert_eq!([price(&reader.cache, &replica).await, price(&unprotected.cache, &replica).await], ["2", "1"]);
    assert!(stage.redis::<i64>("TTL t:{price}") > 3000);
}
