//! Bodies that must not be cached, and `trusts`.

use cacheable_sqlx::PoolOptions;
use sqlx::{Executor, PgPool};
use tokio::sync::{Barrier, OnceCell, RwLock};

use super::*;

const COUNT: &str = "SELECT post_count($1)::text";

impl App {
    #[cacheable(key = "silent", reads = auto, cache = self.cache)]
    async fn silent(&self) -> usize {
        self.loads.fetch_add(1, SeqCst)
    }

    #[cacheable(key = "spawns:<id>", reads = auto, cache = self.cache)]
    async fn spawns_for_two(&self, id: i64) -> String {
        if id == 2 {
            tokio::spawn(async {}).await.unwrap();
        }
        self.select(NAME, id).await
    }

    /// The task has ended when it is awaited, so it wakes nobody.
    #[cacheable(key = "overlaps", reads = auto, cache = self.cache)]
    async fn overlaps(&self) -> String {
        let app = self.clone();
        let title = tokio::spawn(async move { app.select("SELECT title FROM posts WHERE id = $1", 10).await });
        let mut name = self.select(NAME, 1).await;
        while !title.is_finished() {
            name = self.select(NAME, 1).await;
        }
        format!("{} by {name}", title.await.unwrap())
    }

    #[cacheable(key = "greets:<id>", reads = auto, ignore(greeting), cache = self.cache)]
    async fn greets_one(&self, id: i64, greeting: &RwLock<&str>) -> String {
        let name = self.select(NAME, id).await;
        if id == 1 { format!("{} {name}", greeting.read().await) } else { name }
    }

    #[cacheable(key = "connects", reads = auto, ignore(db, url), cache = self.cache)]
    async fn connects(&self, db: &OnceCell<Pool>, url: &str) -> String {
        self.loads.fetch_add(1, SeqCst);
        let db = db.get_or_try_init(|| Pool::connect(url)).await.unwrap();
        sqlx::query_scalar(NAME).bind(1_i64).fetch_one(db).await.unwrap()
    }

    #[cacheable(key = "bare", reads = auto, cache = self.cache)]
    async fn uses(&self, bare: &PgPool) -> String {
        bare.execute("SELECT 1").await.unwrap();
        self.select(NAME, 1).await
    }

    #[cacheable(key = "trusting:<id>", reads = [auto, posts(author_id = id)], trusts = [post_count, now, waits], cache = self.cache)]
    async fn trusting(&self, id: i64) -> String {
        tokio::spawn(async {}).await.unwrap();
        self.select("SELECT name || post_count(id) FROM users WHERE id = $1 AND now() > '2000-01-01'", id).await
    }

    #[cacheable(key = "draw", reads = auto, sync = true, trusts = [waits], ignore(gate), cache = self.cache)]
    async fn draw(&self, gate: &Barrier) -> String {
        tokio::task::yield_now().await;
        gate.wait().await;
        self.select("SELECT random()::text || $1", 1).await
    }
}

#[tokio::test]
async fn a_body_that_got_data_in_another_way_is_not_cached() {
    let stage = Stage::new("");
    let app = stage.app().await;
    stage.assert_refused(&app, async || app.silent().await, "ran no statement").await;

    app.cached(async || app.spawns_for_two(1).await).await;
    let other = App::new(stage.reader(), app.db.clone()).await;
    assert!(other.is_hit(other.spawns_for_two(1)).await);
    stage.assert_refused(&app, async || app.spawns_for_two(2).await, "awaits something other than its pool").await;
    assert!(!app.is_hit(app.spawns_for_two(1)).await, "it stays uncached");
    until("its entries are evicted for others", async || !other.is_hit(other.spawns_for_two(1)).await).await;

    let bare = app.db.bare().clone();
    for _ in 0..3 {
        assert!(!app.is_hit(app.uses(&bare)).await);
    }
    assert_eq!(stage.logged("awaits something other than its pool"), 2);
}

#[tokio::test]
async fn a_task_that_has_ended_before_it_is_awaited_is_noticed() {
    let stage = Stage::new("");
    let app = stage.app().await;
    app.cached(async || app.text(NAME, 1).await).await;
    assert_eq!(app.overlaps().await, "Notes by Ada");
    app.run("UPDATE posts SET title = 'Letters'").await;
    assert_eq!(app.overlaps().await, "Letters by Ada");
    stage.assert_refused(&app, async || app.overlaps().await, "awaits something other than its pool").await;
}

#[tokio::test]
async fn a_lock_that_was_free_is_noticed_and_evicts_nothing() {
    let stage = Stage::new("");
    let (app, greeting) = (stage.app().await, RwLock::new("Hello"));
    app.cached(async || app.greets_one(2, &greeting).await).await;
    assert_eq!(app.greets_one(1, &greeting).await, "Hello Ada");
    *greeting.write().await = "Welcome";
    assert_eq!(app.greets_one(1, &greeting).await, "Welcome Ada");
    assert!(app.is_hit(app.greets_one(2, &greeting)).await);
}

#[tokio::test]
async fn a_task_without_a_budget_is_cached() {
    let stage = Stage::new("");
    let app = stage.app().await;
    assert_eq!(app.cached(async || tokio::task::unconstrained(app.text(NAME, 1)).await).await, "Ada");
}

#[tokio::test]
async fn a_function_is_refused_unless_it_is_trusted() {
    let stage = Stage::new(
        "CREATE FUNCTION post_count(author int8) RETURNS int8 IMMUTABLE LANGUAGE plpgsql
         AS 'BEGIN RETURN (SELECT count(*) FROM posts WHERE author_id = author); END'",
    );
    let app = stage.app().await;
    stage.assert_refused(&app, async || app.text(COUNT, 1).await, "write `trusts = [post_count]`").await;
    for (write, expected) in
        [("INSERT INTO posts VALUES (11, 1, '')", "Ada2"), ("UPDATE users SET name = 'Ava'", "Ava2")]
    {
        app.cached(async || app.trusting(1).await).await;
        app.run(write).await;
        assert_eq!(app.trusting(1).await, expected);
    }
    app.cached(async || app.trusting(1).await).await;
    stage.postgres.sql("CREATE OR REPLACE FUNCTION post_count(author int8) RETURNS int8 LANGUAGE sql RETURN 7");
    until("the new function counts", async || app.trusting(1).await == "Ava7").await;
}

#[tokio::test]
async fn a_refused_result_is_not_shared_and_its_function_stops_taking_locks() {
    let stage = Stage::new("");
    let app = stage.app().await;
    let alone = Barrier::new(1);
    let (one, other) = tokio::join!(app.draw(&alone), app.draw(&alone));
    assert_ne!(one, other);
    // Under `sync`, only bodies that take no lock can meet.
    until("it rests", async || {
        app.draw(&alone).await;
        app.cache.stats().reasons_of("draw").contains_key("not_followed")
    })
    .await;
    let both = Barrier::new(2);
    let (one, other) = tokio::join!(app.draw(&both), app.draw(&both));
    assert_ne!(one, other);
}

#[tokio::test]
async fn a_failed_statement_leaves_no_entry() {
    const SHARE: &str = "SELECT (10 / (id - 1))::text FROM users WHERE id = $1";
    let stage = Stage::new("");
    let app = stage.app().await;
    app.cached(async || app.text(SHARE, 2).await).await;
    assert!(app.text(SHARE, 1).await.contains("22012") && !app.is_hit(app.text(SHARE, 1)).await);
}

#[tokio::test]
async fn a_connection_that_is_not_like_the_others_derives_nothing() {
    let stage = Stage::new("CREATE ROLE guest; GRANT SELECT ON users TO guest");
    let db = PoolOptions::new().max_connections(1).connect(&stage.postgres.url()).await.unwrap();
    let app = App::new(stage.follower(), db).await;
    let cases = [
        ("SET ROLE guest", "another `role`", "RESET ROLE"),
        ("SELECT set_config('search_path', 'a, public', false)", "another `search_path`", "RESET search_path"),
        ("CREATE TEMP TABLE users AS SELECT 1::int8 AS id, 'Temp' AS name", "a temporary table", "DISCARD TEMP"),
        ("BEGIN", "after a `BEGIN` as text", "ROLLBACK"),
    ];
    for (id, (change, reason, undo)) in (1..).zip(cases) {
        app.run(change).await;
        stage.assert_refused(&app, async || app.text(NAME, id).await, reason).await;
        app.run(undo).await;
        app.cached(async || app.text(NAME, id).await).await;
    }
}

#[tokio::test]
async fn values_in_the_text_cost_a_bounded_number_of_analyses() {
    let stage = Stage::new("");
    let app = stage.app().await;
    app.cached(async || app.copy(NAME, 1).await).await;
    let mut id = 0;
    until("it has had its share", async || {
        id += 1;
        app.text(&format!("SELECT name FROM users WHERE id = {id}"), 0).await;
        stage.logged("too many different statements") == 1
    })
    .await;
    assert!((256..400).contains(&id), "{id}");
    app.cached(async || app.copy(BYLINE, 10).await).await;
}

#[tokio::test]
async fn a_body_may_connect_its_pool() {
    let stage = Stage::new("");
    let (app, db, url) = (stage.app().await, OnceCell::new(), stage.postgres.url());
    assert_eq!(app.cached(async || app.connects(&db, &url).await).await, "Ada");
}
