//! DDL that gives a statement another meaning.

use super::*;

const SHOWN: &str = "SELECT name FROM shown WHERE id = $1";

impl App {
    /// Another application runs the statement, so only the follower can notice it.
    async fn assert_notices(&self, postgres: &Postgres, query: &str, ddl: &str, expected: &str) {
        assert_ne!(self.cached(async || self.copy(query, 1).await).await, expected);
        postgres.sql(ddl);
        until(ddl, async || self.copy(query, 1).await == expected).await;
    }
}

#[tokio::test]
async fn a_replaced_view_and_a_new_policy_are_analysed_again() {
    let stage = Stage::new(
        "CREATE VIEW shown AS SELECT 1::int8 AS id, 'nobody' AS name;
         CREATE ROLE app LOGIN; GRANT ALL ON users, posts, shown TO app",
    );
    let db = Pool::connect(&stage.postgres.url().replace("test@", "app@")).await.unwrap();
    let app = App::new(stage.follower(), db).await;
    let view = "CREATE OR REPLACE VIEW shown AS SELECT author_id AS id, title AS name FROM posts";
    app.assert_notices(&stage.postgres, SHOWN, view, "Notes").await;
    app.assert_evicts(SHOWN, 1, "UPDATE posts SET title = 'Odes' WHERE id = 10").await;

    let policy = "ALTER TABLE users ENABLE ROW LEVEL SECURITY;
        CREATE POLICY busy ON users USING (EXISTS (SELECT FROM posts WHERE author_id = users.id AND title = 'Epic'))";
    app.assert_notices(&stage.postgres, NAME, policy, "").await;
    app.assert_evicts(NAME, 1, "UPDATE posts SET title = 'Epic' WHERE id = 10").await;
}

#[tokio::test]
async fn ddl_through_the_pool_is_seen_by_the_next_read() {
    let stage = Stage::new("CREATE VIEW shown AS SELECT id, name FROM users");
    let app = stage.app().await;
    app.assert_evicts(SHOWN, 1, "CREATE OR REPLACE VIEW shown AS SELECT id, upper(name) AS name FROM users").await;
    app.assert_spares(&stage.postgres, SHOWN, 1, "CREATE TABLE unrelated (); CREATE INDEX ON users (name); ANALYZE")
        .await;
}

#[tokio::test]
async fn a_new_object_that_hides_an_old_one_evicts() {
    const SHOUTED: &str = "SELECT upper(title::varchar) FROM posts WHERE author_id = $1";
    let stage = Stage::new("");
    let app = stage.app().await;
    app.cached(async || app.copy(SHOUTED, 1).await).await;
    stage.postgres.sql("CREATE FUNCTION upper(varchar) RETURNS text LANGUAGE sql RETURN 'mine'");
    until("the function is noticed", async || {
        !app.is_hit(app.copy(SHOUTED, 1)).await && stage.logged("calls upper") == 1
    })
    .await;

    // The role's own schema comes first in the search path.
    app.cached(async || app.text(NAME, 1).await).await;
    stage.postgres.sql("CREATE SCHEMA test; CREATE TABLE test.users AS SELECT 1::int8 AS id, 'Twin' AS name");
    stage.assert_refused(&app, async || app.text(NAME, 1).await, "a new table hides public.users").await;
}

#[tokio::test]
async fn a_changed_text_search_evicts_and_a_cast_to_json_is_refused() {
    const WORDS: &str = "SELECT to_tsvector('words', title)::text FROM posts WHERE author_id = $1";
    const JSON: &str = "SELECT to_json(ROW(name)::label)::text FROM users WHERE id = $1";
    let stage = Stage::new("CREATE TEXT SEARCH CONFIGURATION words (COPY = english); CREATE TYPE label AS (name text)");
    let app = stage.app().await;
    let mapping = "ALTER TEXT SEARCH CONFIGURATION words ALTER MAPPING FOR asciiword WITH simple";
    app.assert_notices(&stage.postgres, WORDS, mapping, "'notes':1").await;

    app.cached(async || app.text(JSON, 1).await).await;
    stage.postgres.sql(
        "CREATE FUNCTION counted(label) RETURNS json LANGUAGE sql RETURN (SELECT to_json(count(*)) FROM posts);
         CREATE CAST (label AS json) WITH FUNCTION counted",
    );
    stage.assert_refused(&app, async || app.text(JSON, 1).await, "trusts = [counted]").await;
}

#[tokio::test]
async fn an_entry_does_not_outlive_a_deploy_with_another_search_path() {
    let stage = Stage::new(
        "CREATE SCHEMA v2; CREATE TABLE v2.users (id int8 PRIMARY KEY, name text); INSERT INTO v2.users VALUES (1, 'Ava');
         ALTER PUBLICATION cacheable ADD TABLE v2.users; ALTER ROLE test SET search_path = v1, public",
    );
    let App { cache: _follower, db, .. } = {
        let old = stage.app().await;
        assert_eq!(old.cached(async || old.text(NAME, 1).await).await, "Ada");
        old
    };
    db.close().await;
    drop(db);
    stage.postgres.sql("ALTER ROLE test SET search_path = v2, public");
    let new = App::new(stage.reader(), Pool::connect(&stage.postgres.url()).await.unwrap()).await;
    assert_eq!(new.text(NAME, 1).await, "Ava");
    assert_eq!(new.cached(async || new.text(NAME, 1).await).await, "Ava");
}

#[tokio::test]
async fn calls_before_a_migration_do_not_use_up_the_analyses() {
    let stage = Stage::new("");
    let app = stage.app().await;
    for _ in 0..300 {
        shown(&app).await.unwrap_err();
    }
    stage.postgres.sql("CREATE VIEW shown AS SELECT id, name FROM users");
    assert_eq!(app.cached(async || shown(&app).await.unwrap()).await, "Ada");
}

#[cacheable(key = "shown", reads = auto, cache = app.cache, ignore(app))]
async fn shown(app: &App) -> sqlx::Result<String> {
    app.loads.fetch_add(1, SeqCst);
    sqlx::query_scalar(SHOWN).bind(1_i64).fetch_one(&app.db).await
}
