//! Leaders that go, slots that are lost, and servers that fail.

use cacheable_runtime::cacheable;
use testkit::until;

use super::{BLOG, Blog, connect, database, following};
use crate::stage::{MINUTE, SECOND, Stage};

run_on!([Single]:
    another_process_takes_over_and_keeps_the_entries,
    without_a_follower_entries_are_not_served_past_max_lag,
    a_slot_that_was_dropped_or_outgrown_evicts_all,
    redis_with_old_data_is_replayed_to,
    a_flushed_or_damaged_record_starts_afresh,
    a_restart_and_a_promotion_evict_all,
    a_listed_replica_can_become_the_primary,
    a_process_of_another_database_runs_uncached,
    a_backup_is_served_while_the_database_is_down,
    creating_the_slot_holds_up_nothing,
    an_error_in_the_stream_is_left_behind,
);

impl Blog {
    /// A second entry, which no test changes.
    async fn has_kept_its_entries(&self) -> bool {
        self.is_hit(self.name(2)).await
    }

    async fn cache_both(&self) {
        self.cached(&async || (self.name(1).await, self.name(2).await)).await;
    }

    async fn until_name_is(&self, name: &str) {
        until("it has caught up", async || self.cache.caught_up().await.is_ok()).await;
        assert_eq!(self.name(1).await, name);
    }

    #[cacheable(key = "sturdy", reads = [users(id = 1)], fallback = "1h", cache = self.cache)]
    async fn sturdy(&self) -> Result<String, tokio_postgres::Error> {
        self.try_query("SELECT name FROM users WHERE id = 1").await
    }
}

async fn another_process_takes_over_and_keeps_the_entries(stage: Stage) {
    let (first, postgres) = Blog::start(&stage, BLOG).await;
    let second = Blog::of(following(&stage, &postgres), &postgres).await;
    second.cache_both().await;
    assert!(!second.cache.stats().is_follower);
    first.cache.shutdown().await.unwrap();
    postgres.sql("UPDATE users SET name = 'New' WHERE id = 1");
    second.until_name_is("New").await;
    assert!(second.cache.stats().is_follower && second.has_kept_its_entries().await);
    assert_eq!(postgres.sql("SELECT count(*) FROM pg_replication_slots"), "1");
}

async fn without_a_follower_entries_are_not_served_past_max_lag(stage: Stage) {
    let (follower, postgres) = Blog::start(&stage, BLOG).await;
    let reader = Blog::of(stage.builder().max_lag(3 * SECOND), &postgres).await;
    reader.cache_both().await;
    reader.cached(&async || reader.profile(1).await).await;
    follower.cache.shutdown().await.unwrap();
    postgres.sql("UPDATE users SET name = 'New' WHERE id = 1");
    let committed = std::time::Instant::now();
    until("both are new", async || {
        let is_past_bound = committed.elapsed() > 4 * SECOND;
        let are_new = reader.name(1).await == "New" && reader.profile(1).await.starts_with("New");
        assert!(are_new || !is_past_bound);
        are_new
    })
    .await;
    until("degraded mode spares the database", async || reader.is_hit(reader.name(1)).await).await;
    assert!(reader.cache.stats().follow_lag.unwrap() > 2 * SECOND);

    let _follower = Blog::leading(following(&stage, &postgres), &postgres).await;
    reader.until_name_is("New").await;
    assert!(reader.has_kept_its_entries().await);
}

async fn a_slot_that_was_dropped_or_outgrown_evicts_all(stage: Stage) {
    let postgres = testkit::postgres::Postgres::with(&["wal_level=logical", "max_slot_wal_keep_size=32MB"]);
    postgres.sql(BLOG);
    let reader = Blog::of(stage.builder().max_lag(10 * MINUTE), &postgres).await;
    let mut follower = Blog::leading(following(&stage, &postgres), &postgres).await;
    let slot = postgres.sql("SELECT slot_name FROM pg_replication_slots");
    let dropped = format!("SELECT pg_drop_replication_slot('{slot}')");
    let remade = format!("{dropped}; SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')");
    let outgrown =
        format!("{} CHECKPOINT", "SELECT pg_logical_emit_message(false, '', ''), pg_switch_wal();".repeat(6));
    for (round, fault) in [dropped, remade, outgrown].iter().enumerate() {
        reader.cache_both().await;
        follower.cache.shutdown().await.unwrap();
        until("the slot is free", async || postgres.sql("SELECT active FROM pg_replication_slots") == "f").await;
        postgres.sql(&format!("UPDATE users SET name = '{round}' WHERE id = 1"));
        postgres.sql(fault);
        follower = Blog::leading(following(&stage, &postgres), &postgres).await;
        reader.until_name_is(&round.to_string()).await;
        assert!(!reader.has_kept_its_entries().await, "{fault}");
    }
}

async fn redis_with_old_data_is_replayed_to(mut stage: Stage) {
    // With `INFO` the cache would see the restart, and give up all entries.
    ["ACL SETUSER default -info", "CONFIG REWRITE"].into_iter().for_each(|command| stage.server().run(command));
    let (blog, postgres) = Blog::start(&stage, BLOG).await;
    blog.cache_both().await;
    stage.server().run::<()>("SAVE");
    postgres.sql("UPDATE users SET name = 'New' WHERE id = 1");
    blog.until_name_is("New").await;
    stage.server_mut().restart();
    blog.until_name_is("New").await;
    assert!(blog.has_kept_its_entries().await);
}

async fn a_flushed_or_damaged_record_starts_afresh(stage: Stage) {
    let (blog, postgres) = Blog::start(&stage, BLOG).await;
    let faults = [
        "FLUSHALL",
        "SET t:#follow:{0} garbage",
        "HSET t:#board:{dependencies} [] 0",
        "UNLINK t:#board:{dependencies}",
    ];
    for (round, fault) in faults.iter().enumerate() {
        blog.cache_both().await;
        stage.server().run::<()>(fault);
        postgres.sql(&format!("UPDATE users SET name = '{round}' WHERE id = 1"));
        blog.until_name_is(&round.to_string()).await;
    }
    blog.cache_both().await;
}

async fn a_restart_and_a_promotion_evict_all(stage: Stage) {
    let mut primary = database(BLOG);
    let replica = primary.replica(&[]);
    let blog = Blog::leading(following(&stage, &primary), &primary).await;
    blog.cache_both().await;
    primary.stop();
    primary.restart();
    blog.until_name_is("Ada").await;
    assert!(!blog.has_kept_its_entries().await);

    // Only a backend crashes, so the server's start time stays.
    blog.cache_both().await;
    assert!(primary.try_sql("COPY (SELECT) TO PROGRAM 'kill -9 $PPID'").is_err());
    until("all is evicted", async || blog.cache.caught_up().await.is_ok() && !blog.has_kept_its_entries().await).await;

    // The replica never gets a commit that the cache has seen.
    replica.sql("ALTER SYSTEM SET primary_conninfo = ''");
    replica.sql("SELECT pg_reload_conf()");
    until("it is cut off", async || replica.sql("SELECT count(*) FROM pg_stat_wal_receiver") == "0").await;
    primary.sql("UPDATE users SET name = 'Lost' WHERE id = 1");
    blog.until_name_is("Lost").await;
    blog.cache_both().await;
    blog.cache.shutdown().await.unwrap();
    primary.crash();
    replica.sql("SELECT pg_promote()");
    Blog::leading(following(&stage, &replica), &replica).await.until_name_is("Ada").await;
}

async fn a_listed_replica_can_become_the_primary(stage: Stage) {
    let primary = database(BLOG);
    let replica = primary.replica(&[]);
    replica.sql("SELECT pg_promote()");
    let blog = Blog::leading(following(&stage, &replica).replicas([replica.url()]), &replica).await;
    blog.assert_follows(&replica, async || blog.name(1).await, "UPDATE users SET name = 'New'").await;
    blog.cache.shutdown().await.unwrap();

    let _misled = Blog::of(following(&stage, &replica).replicas([primary.url()]), &replica).await;
    until("the old primary is refused", async || stage.logged("is no replica") > 0).await;
}

async fn a_process_of_another_database_runs_uncached(stage: Stage) {
    let others = database(&BLOG.replace("Ada", "Eve"));
    let (blog, _postgres) = Blog::start(&stage, BLOG).await;
    blog.cache_both().await;
    let other = Blog::of(following(&stage, &others), &others).await;
    assert_eq!(other.name(1).await, "Eve");
    until("it says why", async || stage.logged("this prefix follows another database") > 0).await;
    others.sql("UPDATE users SET name = 'New'");
    assert_eq!([other.name(1).await, blog.name(1).await], ["New", "Ada"]);
}

async fn a_backup_is_served_while_the_database_is_down(stage: Stage) {
    let mut postgres = database(BLOG);
    let blog = Blog::leading(following(&stage, &postgres).max_lag(3 * SECOND), &postgres).await;
    until("it has a backup", async || blog.sturdy().await.is_ok() && !stage.keys("*:backup").is_empty()).await;
    postgres.crash();
    until("the entry is not trusted", async || !blog.is_hit(blog.sturdy()).await).await;
    assert_eq!(blog.sturdy().await.unwrap(), "Ada");
}

async fn creating_the_slot_holds_up_nothing(stage: Stage) {
    let postgres = database(BLOG);
    let writer = connect(&postgres.url()).await.unwrap();
    writer.batch_execute("BEGIN; UPDATE users SET name = 'Late'").await.unwrap();
    let blog = Blog::of(following(&stage, &postgres), &postgres).await;
    blog.assert_refused(&stage, async || blog.name(1).await, "so it runs uncached").await;
    writer.batch_execute("COMMIT").await.unwrap();
    assert_eq!(blog.cached(&async || blog.name(1).await).await, "Late");
}

/// On 15, each replay of that write fails again. On 18, the stream leaves it out.
async fn an_error_in_the_stream_is_left_behind(stage: Stage) {
    let (blog, postgres) = Blog::start(&stage, BLOG).await;
    let statement = "ALTER PUBLICATION cacheable RENAME TO other; UPDATE users SET name = 'Unseen';
        ALTER PUBLICATION other RENAME TO cacheable";
    blog.assert_notices(&postgres, async || blog.name(1).await, statement).await;
    blog.assert_follows(&postgres, async || blog.name(1).await, "UPDATE users SET name = 'Seen'").await;
}
