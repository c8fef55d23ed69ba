//! Backfills, open transactions, many dependencies and many databases.

use cacheable_runtime::cacheable;
use testkit::until;

use super::{BLOG, Blog, connect, database, doctor, following};
use crate::stage::Stage;

run_on!([Single]:
    a_follower_that_falls_behind_gives_the_table_a_new_token,
    an_open_transaction_on_a_published_table_stops_nothing,
    a_transaction_that_holds_up_the_slot_is_named_and_causes_no_storm,
    a_poll_is_small_and_the_limit_is_a_clear_refusal,
    no_key_of_the_follower_lasts_for_ever,
    tenants_are_not_cached_beside_another_database,
);

async fn a_follower_that_falls_behind_gives_the_table_a_new_token(stage: Stage) {
    let primary = database(BLOG);
    let replica = primary.replica(&[]);
    let blog = Blog::leading(following(&stage, &primary).replicas([replica.url()]), &primary).await;
    blog.cached(&async || (blog.name(60_000).await, blog.titles(&[10]).await)).await;
    replica.sql("SELECT pg_wal_replay_pause()");
    until("it pauses", async || replica.sql("SELECT pg_get_wal_replay_pause_state()") == "paused").await;
    for batch in 1..=20 {
        primary.sql(&format!("INSERT INTO users SELECT generate_series(0, 2999) + {batch} * 3000, 'Many'"));
    }
    replica.sql("SELECT pg_wal_replay_resume()");
    until("it has caught up", async || blog.name(60_000).await == "Many").await;
    let evictions = blog.cache.stats().evictions;
    assert!(evictions < 20_000 && blog.is_hit(blog.titles(&[10])).await, "{evictions}");
}

async fn an_open_transaction_on_a_published_table_stops_nothing(stage: Stage) {
    let (first, postgres) = Blog::start(
        &stage,
        &format!(
            "{BLOG}; {}",
            super::rows::EVENTS.replace("CREATE PUBLICATION cacheable FOR", "ALTER PUBLICATION cacheable ADD")
        ),
    )
    .await;
    first.cached(&async || first.events("a").await).await;
    let writer = connect(&postgres.url()).await.unwrap();
    writer.batch_execute("BEGIN; UPDATE users SET name = 'Late'; INSERT INTO events VALUES (3, 1, 'a')").await.unwrap();
    first.cache.shutdown().await.unwrap();
    let blog = Blog::leading(following(&stage, &postgres), &postgres).await;
    postgres.sql("CREATE TABLE later (LIKE events); ALTER TABLE events ATTACH PARTITION later FOR VALUES IN (3)");
    blog.heartbeat().await;
    let both = async || format!("{}: {}", blog.name(1).await, blog.events("a").await);
    until("both are cached", async || blog.is_hit(both()).await && blog.cache.stats().hits > 1).await;
    assert_eq!(both().await, "Ada: 1 1 2 2");
    writer.batch_execute("COMMIT").await.unwrap();
    blog.cache.caught_up().await.unwrap();
    assert_eq!(both().await, "Late: 1 1 2 2 3 1");
}

async fn a_transaction_that_holds_up_the_slot_is_named_and_causes_no_storm(stage: Stage) {
    let postgres = database(BLOG);
    let writer = connect(&postgres.url()).await.unwrap();
    writer.batch_execute("BEGIN; UPDATE users SET name = 'Late'").await.unwrap();
    let process: i32 = writer.query_one("SELECT pg_backend_pid()", &[]).await.unwrap().get(0);
    let named = format!("of process {process} in `pg_stat_activity`");
    let _creator = Blog::of(following(&stage, &postgres), &postgres).await;
    until("the log names it", async || stage.logged(&named) == 1).await;
    let _standby = Blog::of(following(&stage, &postgres), &postgres).await;
    until("the standby's log names it", async || stage.logged(&named) == 2).await;
    let connections = "SELECT array_agg(pid ORDER BY pid) FROM pg_stat_activity WHERE application_name = 'cacheable'";
    let before = postgres.sql(connections);
    assert!(doctor(following(&stage, &postgres)).await.contains(&named));
    until("both have kept their connections", async || postgres.sql(connections) == before).await;
}

async fn a_poll_is_small_and_the_limit_is_a_clear_refusal(stage: Stage) {
    let (blog, postgres) = Blog::start(&stage, BLOG).await;
    blog.cached(&async || blog.name(1).await).await;
    let mut command = vec!["HSET".to_owned(), "t:#board:{dependencies}".to_owned(), String::new(), "new".to_owned()];
    for number in 1..1000 {
        let name = format!(r#"{{"table":{{"name":"users"}},"columns":[["c{number}","integer"]]}}"#);
        command.extend([name, "0 other".to_owned()]);
    }
    stage.server().try_run::<()>(&command).unwrap();
    until("all have answers", async || stage.redis::<usize>("STRLEN t:#follow:{0}") > 100_000).await;
    blog.assert_refused(&stage, async || blog.titles(&[10]).await, "can follow 1,000 dependencies").await;
    assert!(doctor(following(&stage, &postgres)).await.contains("has 1,000 dependencies"));

    blog.heartbeat().await;
    let traffic = || {
        ["total_net_input_bytes", "total_net_output_bytes"]
            .map(|field| stage.server().info(field).parse::<u64>().unwrap())
    };
    let before: u64 = traffic().iter().sum();
    for _ in 0..10 {
        blog.cache.caught_up().await.unwrap();
    }
    let bytes = traffic().iter().sum::<u64>() - before;
    assert!(bytes < 500_000, "{bytes}");
}

impl Blog {
    #[cacheable(key = "lasting", reads = [users(id = 1)], ttl = "never", cache = self.cache)]
    async fn lasting(&self) -> String {
        self.query("SELECT 1").await
    }
}

async fn no_key_of_the_follower_lasts_for_ever(stage: Stage) {
    let (blog, _postgres) = Blog::start(&stage, BLOG).await;
    blog.cached(&async || blog.lasting().await).await;
    for pattern in ["*%row:*", "*#follow*", "*#board*"] {
        let keys = stage.keys(pattern);
        assert!(!keys.is_empty() && keys.iter().all(|key| stage.redis::<i64>(&format!("PTTL {key}")) > 0), "{keys:?}");
    }
}

async fn tenants_are_not_cached_beside_another_database(stage: Stage) {
    let (blog, postgres) = Blog::start(&stage, BLOG).await;
    postgres.sql("CREATE DATABASE acme");
    let client = connect(&postgres.url().replace("/postgres", "/acme")).await.unwrap();
    client.batch_execute(BLOG).await.unwrap();
    blog.heartbeat().await;
    let acme = Blog { cache: blog.cache.namespace("acme"), client: std::sync::Arc::new(client.into()), ..blog.clone() };
    acme.assert_refused(&stage, async || acme.name(1).await, "another database in use").await;

    let sure = Blog::of(following(&stage, &postgres).tenants_share_database(true), &postgres).await;
    let tenant = Blog { cache: sure.cache.namespace("a"), ..sure };
    tenant.assert_follows(&postgres, async || tenant.name(1).await, "UPDATE users SET name = 'A'").await;
}
