//! The stream runs ahead of what a query sees.

use std::time::Instant;

use cacheable_runtime::deferred;
use testkit::postgres::Postgres;
use testkit::until;

use super::{BLOG, Blog, connect, database, following};
use crate::settings::refusal;
use crate::stage::{SECOND, Stage};

run_on!([Single]:
    a_commit_that_waits_for_a_standby_is_evicted_only_once_it_is_visible,
    a_listed_replica_is_waited_for,
    a_row_from_an_old_snapshot_is_not_stored_inside_deferred,
    it_never_becomes_a_synchronous_standby,
);

fn name_standbys(postgres: &Postgres, names: &str) {
    postgres.sql(&format!("ALTER SYSTEM SET synchronous_standby_names = '{names}'"));
    postgres.sql("SELECT pg_reload_conf()");
}

async fn until_true(postgres: &Postgres, query: &str) {
    until(query, async || postgres.sql(query) == "t").await;
}

/// Once the stream has sent every commit so far, a reader refills whatever the follower might evict too early.
async fn keep_reading(postgres: &Postgres, read: impl AsyncFn() -> String, expected: &str) {
    let end = postgres.sql("SELECT pg_current_wal_flush_lsn()");
    until_true(
        postgres,
        &format!("SELECT sent_lsn >= '{end}' FROM pg_stat_replication WHERE application_name = 'cacheable'"),
    )
    .await;
    let started = Instant::now();
    until("the follower has had time", async || {
        assert_eq!(read().await, expected);
        started.elapsed() > SECOND / 2
    })
    .await;
}

async fn a_commit_that_waits_for_a_standby_is_evicted_only_once_it_is_visible(stage: Stage) {
    let (blog, postgres) = Blog::start(&stage, BLOG).await;
    let name = async || blog.name(1).await;
    blog.cached(&name).await;
    name_standbys(&postgres, "absent");
    until_true(
        &postgres,
        "SELECT sync_priority = 0 AND current_setting('synchronous_standby_names') <> '' FROM pg_stat_replication",
    )
    .await;
    // The checkpointer is what puts the setting into effect.
    postgres.sql("CHECKPOINT");
    let writer = connect(&postgres.url()).await.unwrap();
    let write =
        tokio::spawn(async move { writer.batch_execute("UPDATE users SET name = 'Held' WHERE id = 1").await.unwrap() });
    until_true(&postgres, "SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'").await;
    // A later commit is visible first.
    postgres.sql("SET synchronous_commit = local; UPDATE users SET name = 'Later' WHERE id = 2");
    keep_reading(&postgres, &name, "Ada").await;

    name_standbys(&postgres, "");
    write.await.unwrap();
    blog.cache.caught_up().await.unwrap();
    assert_eq!(name().await, "Held");
}

async fn a_listed_replica_is_waited_for(stage: Stage) {
    let primary = database(BLOG);
    let replica = primary.replica(&[]);
    let blog = Blog::leading(following(&stage, &primary).replicas([replica.url()]), &replica).await;
    let name = async || blog.name(1).await;
    blog.cached(&name).await;
    replica.sql("SELECT pg_wal_replay_pause()");
    until_true(&replica, "SELECT pg_get_wal_replay_pause_state() = 'paused'").await;
    primary.sql("UPDATE users SET name = 'New'");
    keep_reading(&primary, &name, "Ada").await;
    replica.sql("SELECT pg_wal_replay_resume()");
    blog.cache.caught_up().await.unwrap();
    assert_eq!(name().await, "New");
}

async fn a_row_from_an_old_snapshot_is_not_stored_inside_deferred(stage: Stage) {
    let (blog, postgres) = Blog::start(&stage, BLOG).await;
    blog.cached(&async || blog.name(1).await).await;
    deferred(async {
        blog.query("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").await;
        postgres.sql("UPDATE users SET name = 'New'");
        blog.cache.caught_up().await.unwrap();
        assert_eq!(blog.name(1).await, "Ada");
        blog.query("COMMIT").await;
    })
    .await;
    assert_eq!(blog.name(1).await, "New");
}

async fn it_never_becomes_a_synchronous_standby(stage: Stage) {
    let (blog, postgres) = Blog::start(&stage, BLOG).await;
    for names in ["*", "ANY 1 (one, \"Cacheable\")"] {
        name_standbys(&postgres, names);
        until_true(&postgres, "SELECT count(*) = 0 FROM pg_stat_replication").await;
        assert!(refusal(following(&stage, &postgres)).await.contains("a synchronous standby"));
        name_standbys(&postgres, "");
        until_true(&postgres, "SELECT count(*) = 1 FROM pg_stat_replication").await;
    }
    blog.assert_follows(&postgres, async || blog.name(1).await, "UPDATE users SET name = 'A'").await;
}
