//! Transactions, and reading one's own writes, with no `deferred` and no `caught_up`.

use std::time::Instant;

use cacheable_runtime::{cache_evict, cache_put};
use cacheable_sqlx::{Connection, Transaction};
use futures_util::StreamExt;
use sqlx::{Executor, PgExecutor};

use super::*;

const RENAME: &str = "UPDATE users SET name = 'Ava' WHERE id = 1";

impl App {
    #[cacheable(key = "on:<id>", reads = auto, cache = self.cache)]
    async fn name_on(&self, connection: &mut Connection, id: i64) -> String {
        self.loads.fetch_add(1, SeqCst);
        sqlx::query_scalar(NAME).bind(id).fetch_one(connection).await.unwrap()
    }

    #[cacheable(key = "on:<id>", reads = auto, cache = self.cache)]
    async fn name_on_any(&self, executor: impl PgExecutor<'_>, id: i64) -> String {
        sqlx::query_scalar(NAME).bind(id).fetch_one(executor).await.unwrap()
    }

    #[cacheable(key = "by key:<id>", local = "1h", cache = self.cache)]
    async fn name_by_key(&self, id: i64) -> String {
        self.select(NAME, id).await
    }

    #[cache_evict(key = "by key:<id>", cache = self.cache)]
    async fn rename(&self, transaction: &mut Transaction<'_>, id: i64, name: &str) {
        sqlx::query("UPDATE users SET name = $2 WHERE id = $1")
            .bind(id)
            .bind(name)
            .execute(&mut **transaction)
            .await
            .unwrap();
    }

    #[cache_put(key = "by key:<id>", cache = self.cache)]
    async fn put_name(&self, executor: impl PgExecutor<'_>, id: i64, name: &str) -> String {
        let query = sqlx::query_scalar("UPDATE users SET name = $2 WHERE id = $1 RETURNING name");
        query.bind(id).bind(name).fetch_one(executor).await.unwrap()
    }

    #[cacheable(key = "declared name:<id>", reads = [users(id = id)], local = "1h", cache = self.cache)]
    async fn declared_name(&self, id: i64) -> String {
        self.select(NAME, id).await
    }

    #[cacheable(key = "snapshot:<id>", reads = auto, cache = self.cache)]
    async fn byline_in_snapshot(&self, id: i64) -> String {
        self.loads.fetch_add(1, SeqCst);
        let mut transaction = self.db.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ").await.unwrap();
        let byline = sqlx::query_scalar(BYLINE).bind(id).fetch_one(&mut *transaction).await.unwrap();
        transaction.commit().await.unwrap();
        byline
    }

    async fn in_other_task<F: Future<Output: Send + 'static> + Send + 'static>(
        &self,
        act: impl FnOnce(Self) -> F,
    ) -> F::Output {
        tokio::spawn(act(self.clone())).await.unwrap()
    }
}

/// A transaction where no argument shows it.
struct Unit(Transaction<'static>, Cache);

impl Unit {
    #[cacheable(key = "unit:<id>", reads = auto, cache = self.1)]
    async fn name(&mut self, id: i64) -> String {
        sqlx::query_scalar(NAME).bind(id).fetch_one(&mut *self.0).await.unwrap()
    }

    #[cacheable(key = "by key:<id>", local = "1h", cache = self.1)]
    async fn name_by_key(&mut self, id: i64) -> String {
        sqlx::query_scalar(NAME).bind(id).fetch_one(&mut *self.0).await.unwrap()
    }
}

#[tokio::test]
async fn calls_in_a_transaction_skip_the_cache_and_store_nothing() {
    let stage = Stage::new("");
    let app = stage.app().await;
    app.cached(async || app.name_on(&mut app.db.acquire().await.unwrap(), 1).await).await;
    app.cached(async || app.copy(NAME, 1).await).await;

    let mut transaction = app.db.begin().await.unwrap();
    transaction.execute(RENAME).await.unwrap();
    assert!(!app.is_hit(app.copy(NAME, 1)).await, "its task has a transaction");
    assert!(app.in_other_task(async |app| app.is_hit(app.copy(NAME, 1)).await).await);
    // Each of these tasks has it before its first use.
    let mut transaction =
        app.in_other_task(async |app| (assert_eq!(app.name_on(&mut transaction, 1).await, "Ava"), transaction).1).await;
    let transaction = app
        .in_other_task(async |app| (assert_eq!(app.name_on_any(&mut *transaction, 1).await, "Ava"), transaction).1)
        .await;
    let mut unit = Unit(transaction, app.cache.clone());
    let mut unit = app.in_other_task(async |_| (assert_eq!(unit.name(1).await, "Ava"), unit).1).await;
    drop(app.in_other_task(async |_| (assert_eq!(unit.name_by_key(1).await, "Ava"), unit).1).await);
    assert_eq!(app.name_by_key(1).await, "Ada");
    assert_eq!(stage.logged("a transaction that began before it"), 1);
    assert_eq!((app.is_hit(app.copy(NAME, 1)).await, app.name_on_any(&app.db, 1).await), (true, "Ada".to_owned()));

    let mut connection = app.db.acquire().await.unwrap();
    connection.execute("begin; update users set name = 'Ava'").await.unwrap();
    assert_eq!(app.name_on(&mut connection, 1).await, "Ava");
    connection.execute("savepoint a; rollback to a; commit").await.unwrap();
    assert_eq!(app.copy(NAME, 1).await, "Ava");
}

#[tokio::test]
async fn a_load_may_have_a_transaction_of_its_own() {
    let stage = Stage::new("");
    let app = stage.app().await;
    assert_eq!(app.cached(async || app.byline_in_snapshot(10).await).await, "Notes by Ada");
    app.run(RENAME).await;
    assert_eq!(app.byline_in_snapshot(10).await, "Notes by Ava");
}

#[tokio::test]
async fn an_eviction_in_a_transaction_is_repeated_by_its_commit() {
    let stage = Stage::new("");
    // No follower is needed for this.
    let db = Pool::connect(&stage.postgres.url()).await.unwrap();
    let app = App { cache: stage.reader().build().await.unwrap(), db, loads: Arc::default() };
    let read_elsewhere = async || app.in_other_task(async |app| app.name_by_key(1).await).await;

    let mut transaction = app.db.begin().await.unwrap();
    let mut savepoint = transaction.begin().await.unwrap();
    app.rename(&mut savepoint, 1, "Ava").await;
    savepoint.commit().await.unwrap();
    assert_eq!(read_elsewhere().await, "Ada");
    transaction.commit().await.unwrap();
    assert_eq!(read_elsewhere().await, "Ava");

    let mut transaction = app.db.begin().await.unwrap();
    app.put_name(&mut *transaction, 1, "Never").await;
    assert_eq!(read_elsewhere().await, "Ava");
    transaction.rollback().await.unwrap();
    assert_eq!((app.name_by_key(1).await.as_str(), app.cache.stats().held_evictions), ("Ava", 0));

    let mut connection = app.db.acquire().await.unwrap();
    connection.execute("START TRANSACTION").await.unwrap();
    app.put_name(&mut *connection, 1, "Amy").await;
    assert_eq!(read_elsewhere().await, "Ava");
    connection.execute("END").await.unwrap();
    assert_eq!(app.name_by_key(1).await, "Amy");
}

#[tokio::test]
async fn every_kind_of_write_is_seen_by_the_next_read() {
    let stage = Stage::new(
        "CREATE FUNCTION mark() RETURNS int LANGUAGE sql AS $$UPDATE users SET name = name || 'f' RETURNING 1$$;
         CREATE PROCEDURE \"Mark\"() LANGUAGE sql AS $$UPDATE users SET name = name || 'p'$$",
    );
    let app = stage.app().await;
    let writes = [
        "/* first */ UPDATE users SET name = name || 'u'",
        "WITH done AS (UPDATE users SET name = name || 'w' RETURNING 1) TABLE done",
        "SELECT public.MARK ()",
        "CALL \"Mark\"()",
        "BEGIN; UPDATE users SET name = name || 't'; COMMIT",
        "SELECT 1; DO $$BEGIN PERFORM mark(); END$$",
    ];
    for write in writes.iter().cycle().take(60) {
        let before = app.cached(async || (app.copy(NAME, 1).await, app.declared_name(1).await)).await;
        app.run(write).await;
        let after = (app.copy(NAME, 1).await, app.declared_name(1).await);
        assert!(after.0 == after.1 && after.0.len() == before.0.len() + 1, "{write}: {before:?}, then {after:?}");
    }
    // A stream that is dropped after its row cannot wait.
    let mut rows =
        sqlx::query_scalar::<_, String>("UPDATE users SET name = 'Zoe' WHERE id = 1 RETURNING name").fetch(&app.db);
    rows.next().await.unwrap().unwrap();
    drop(rows);
    assert_eq!(app.copy(NAME, 1).await, "Zoe");
}

#[tokio::test]
async fn a_write_neither_hangs_nor_fails_for_a_follower_that_is_stuck() {
    let stage = Stage::new("");
    let replica = stage.postgres.replica(&[]);
    let db = Pool::connect(&stage.postgres.url()).await.unwrap();
    let app = App::new(stage.follower().replicas([replica.url()]), db).await;
    app.cached(async || (app.copy(NAME, 1).await, app.copy(NAME, 2).await)).await;
    replica.sql("SELECT pg_wal_replay_pause()");
    until("it is paused", async || replica.sql("SELECT pg_get_wal_replay_pause_state()") == "paused").await;

    // A bulk job's write costs the process none of its entries.
    app.db.without_waiting().execute("UPDATE users SET name = 'Bo' WHERE id = 2").await.unwrap();
    assert!(app.is_hit(app.copy(NAME, 1)).await);
    let started = Instant::now();
    app.run(RENAME).await;
    assert!(started.elapsed() < testkit::PATIENCE / 4);
    assert_eq!(app.copy(NAME, 1).await, "Ava");
    replica.sql("SELECT pg_wal_replay_resume()");
    assert_eq!(app.cached(async || app.copy(NAME, 2).await).await, "Bo");
}

#[tokio::test]
async fn a_text_that_leaves_no_transaction_open_does_not_hide_later_writes() {
    let stage = Stage::new("");
    let app = stage.app().await;
    let mut connection = app.db.acquire().await.unwrap();
    let cut_short = "BEGIN; CREATE TABLE a (b int, c int, atomic int); UPDATE users SET name = 'Ava'; COMMIT";
    for (text, name) in [("BEGIN; nonsense", "Ada"), (cut_short, "Ava")] {
        app.cached(async || app.copy(NAME, 1).await).await;
        assert_eq!(connection.execute(text).await.is_ok(), text == cut_short);
        assert_eq!(app.copy(NAME, 1).await, name);
        app.cached(async || app.copy(NAME, 1).await).await;
    }
}

#[tokio::test]
async fn the_pools_own_statements_leave_a_transaction_as_it_is() {
    let stage = Stage::new("CREATE ROLE app LOGIN; GRANT ALL ON users TO app");
    let app = stage.app().await;
    let mut transaction = app.db.begin().await.unwrap();
    transaction.execute("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; SELECT count(*) FROM users").await.unwrap();
    transaction.commit().await.unwrap();

    stage.postgres.sql("UPDATE pg_proc SET proacl = '{test=X/test}' WHERE proname = 'pg_logical_emit_message'");
    let limited = Pool::connect(&stage.postgres.url().replace("test@", "app@")).await.unwrap();
    assert_eq!(stage.logged("give the pool's role EXECUTE"), 1);
    for db in [&app.db, &limited] {
        let mut connection = db.acquire().await.unwrap();
        connection.bare().execute("BEGIN; SET LOCAL synchronous_commit = remote_write").await.unwrap();
        connection.execute(RENAME).await.unwrap();
        let setting: String = sqlx::query_scalar("SHOW synchronous_commit").fetch_one(&mut *connection).await.unwrap();
        assert_eq!(setting, "remote_write");
        connection.execute("COMMIT").await.unwrap();
    }
}
