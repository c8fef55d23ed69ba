//! What a derived entry is evicted for, and what it is not.

use cacheable_runtime::__private::admin::Database;
use cacheable_runtime::with_following_cache;
use cacheable_sqlx::PoolOptions;
use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt};
use sqlx::QueryBuilder;

use super::*;

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
struct Post {
    title: String,
    name: String,
}

#[cacheable(key = "post:<id>", reads = auto)]
async fn post(db: &Pool, id: i64) -> sqlx::Result<Option<Post>> {
    sqlx::query_as!(Post, "SELECT title, name FROM posts p JOIN users u ON u.id = p.author_id WHERE p.id = $1", id)
        .fetch_optional(db)
        .await
}

#[cacheable(key = "titles:<ids>", reads = auto)]
async fn titles(db: &Pool, ids: &[i64]) -> sqlx::Result<Vec<String>> {
    let mut query = QueryBuilder::new("SELECT title FROM posts WHERE id = ANY (");
    query.push_bind(ids).push(") ORDER BY id").build_query_scalar().fetch_all(db).await
}

#[tokio::test]
async fn sqlx_works_unchanged_with_its_macros_builder_options_and_migrations() {
    let stage = Stage::new("CREATE SCHEMA other; CREATE TABLE other.users AS TABLE users");
    let options = PoolOptions::new().max_connections(1).after_connect(|connection, _| {
        Box::pin(async { sqlx::raw_sql("SET search_path = public, other").execute(connection).await.map(drop) })
    });
    let db = options.connect(&stage.postgres.url()).await.unwrap();
    sqlx::migrate!("tests/auto/migrations").run(&db).await.unwrap();
    assert_eq!(stage.postgres.sql("SELECT count(*) FROM notes"), "0");
    with_following_cache(&stage.postgres.url(), async |cache| {
        for _ in 0..2 {
            assert_eq!(post(&db, 10).await.unwrap().unwrap().name, "Ada");
            assert_eq!(
                (post(&db, 30).await.unwrap(), titles(&db, &[20, 30]).await.unwrap()),
                (None, vec!["Tales".to_owned()])
            );
        }
        assert_eq!(cache.stats().loads, 3);
        let mut transaction = db.begin().await.unwrap();
        sqlx::query!("INSERT INTO posts VALUES ($1, 1, 'More')", 30).execute(&mut *transaction).await.unwrap();
        transaction.commit().await.unwrap();
        assert_eq!(post(&db, 30).await.unwrap(), Some(Post { title: "More".into(), name: "Ada".into() }));
        assert_eq!(titles(&db, &[20, 30]).await.unwrap(), ["Tales", "More"]);
    })
    .await;
    db.close().await;
    let others =
        "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()";
    until("all connections are closed", async || stage.postgres.sql(others) == "0").await;
}

#[tokio::test]
async fn a_join_follows_its_own_rows_and_columns() {
    let stage = Stage::new("");
    let app = stage.app().await;
    app.assert_evicts(BYLINE, 10, "UPDATE users SET name = 'Ava' WHERE id = 1").await;
    app.assert_spares(&stage.postgres, BYLINE, 10, "UPDATE users SET name = 'Bo' WHERE id = 2").await;
    app.assert_spares(&stage.postgres, BYLINE, 10, "UPDATE users SET last_seen = 5").await;
    app.assert_evicts(BYLINE, 10, "UPDATE posts SET author_id = 3 WHERE id = 10").await;
    app.assert_evicts(BYLINE, 10, "INSERT INTO users VALUES (3, 'Cy')").await;
    app.assert_evicts(BYLINE, 10, "TRUNCATE users").await;
    let stats = app.cache.stats();
    let of_users = stats.dependencies().into_iter().find(|(name, _)| *name == "public.users[id, name](id)");
    assert_eq!(of_users.map(|(_, counts)| counts.evictions), Some(4), "{:?}", stats.dependencies());
}

#[tokio::test]
async fn a_unique_lookup_follows_the_rows_key_and_an_absent_one_the_column() {
    const BY_SCORE: &str = "SELECT name FROM users WHERE score = $1::numeric";
    let stage = Stage::new(
        "ALTER TABLE users ADD score numeric UNIQUE; UPDATE users SET score = id + 0.0;
         CREATE COLLATION ci (provider = icu, locale = 'und-u-ks-level1', deterministic = false);
         ALTER TABLE users ADD login text COLLATE ci UNIQUE; UPDATE users SET login = name",
    );
    let app = stage.app().await;
    app.assert_evicts(BY_SCORE, 1, "UPDATE users SET name = 'Ava' WHERE id = 1").await;
    let read = async || app.by_login("ädä").await;
    for (write, expected, is_hit) in [
        ("UPDATE users SET name = 'Bo' WHERE id = 2", Some("Ava"), true),
        ("UPDATE users SET name = 'Ad' WHERE id = 1", Some("Ad"), false),
        ("UPDATE users SET login = 'x' WHERE id = 1", None, false),
        ("UPDATE users SET name = 'Bea' WHERE id = 2", None, true),
        ("UPDATE users SET login = 'ADA' WHERE id = 2", Some("Bea"), false),
    ] {
        app.cached(read).await;
        stage.postgres.sql(write);
        app.cache.caught_up().await.unwrap();
        assert_eq!((app.is_hit(read()).await, read().await.as_deref()), (is_hit, expected), "{write}");
    }
    // The lookup rests on the index.
    stage
        .postgres
        .sql("ALTER TABLE users DROP CONSTRAINT users_login_key; INSERT INTO users VALUES (3, 'Al', 0, 3, 'ada')");
    until("the second row shows", async || read().await.as_deref() == Some("Al")).await;
}

#[tokio::test]
async fn too_many_rows_fall_back_to_the_whole_table() {
    const BY_AUTHOR: &str =
        "SELECT count(u.name)::text FROM posts p JOIN users u ON u.id = p.id WHERE p.author_id = $1";
    let stage = Stage::new("INSERT INTO posts SELECT n, 7, '' FROM generate_series(100, 500) AS n");
    let app = stage.app().await;
    app.assert_evicts(BY_AUTHOR, 7, "INSERT INTO users VALUES (500, 'Last')").await;
    let ids: Vec<i64> = (100..=501).collect();
    let read = async || app.cache.scope(titles(&app.db, &ids)).await.unwrap().len();
    until("it is cached", async || read().await == 401 && app.cache.stats().function("titles").hits > 0).await;
    app.run("INSERT INTO posts VALUES (501, 1, '')").await;
    assert_eq!(read().await, 402);
}

#[tokio::test]
async fn each_kind_of_value_has_the_tag_that_the_stream_gives() {
    let stage = Stage::new(
        "CREATE EXTENSION citext; CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE DOMAIN small AS int2;
         CREATE TABLE kinds (id int8 PRIMARY KEY, d date, b bool, u uuid, m mood, c char(4), i citext, s small, note text);
         INSERT INTO kinds VALUES (1, '2024-02-29', true, 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', 'glad', 'é:', 'Ab', -3, '');
         CREATE TABLE twins AS TABLE kinds; ALTER TABLE twins REPLICA IDENTITY FULL;
         ALTER TABLE kinds REPLICA IDENTITY FULL; ALTER PUBLICATION cacheable ADD TABLE kinds, twins",
    );
    let app = stage.app().await;
    let constants = [
        ("d", "'2024-02-29'"),
        ("b", "true"),
        ("u", "'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'"),
        ("m", "'glad'"),
        ("c", "'é: '"),
        ("i", "'aB'"),
        ("s", "-3"),
    ];
    for (column, constant) in constants {
        let joined = format!("SELECT t.note FROM kinds k JOIN twins t USING ({column}) WHERE k.id = $1");
        for query in [format!("SELECT note FROM twins WHERE {column} = {constant}"), joined] {
            let (_, explanation) = cacheable_sqlx::explain_reads(app.text(&query, 1)).await;
            assert!(
                explanation.contains(&format!("note]({column}): rows"))
                    || explanation.contains(&format!("{column}]({column}): rows")),
                "{explanation}"
            );
            app.assert_evicts(&query, 1, "UPDATE twins SET note = note || '.'").await;
        }
    }
}

#[tokio::test]
async fn another_process_takes_the_hit_and_its_local_copy_goes_with_the_row() {
    let stage = Stage::new("");
    let app = stage.app().await;
    app.cached(async || app.copy(BYLINE, 10).await).await;
    let other = App::new(stage.reader(), Pool::connect(&stage.postgres.url()).await.unwrap()).await;
    until("it has a copy", async || {
        other.copy(BYLINE, 10).await == "Notes by Ada" && other.cache.stats().function("copy").local_hits > 0
    })
    .await;
    assert_eq!(other.loads.load(SeqCst), 0);
    // It has no `follow`, so its own pool sends the barrier.
    other.run("UPDATE users SET name = 'Ava' WHERE id = 1").await;
    assert_eq!(
        (other.copy(BYLINE, 10).await, app.copy(BYLINE, 10).await),
        ("Notes by Ava".into(), "Notes by Ava".into())
    );
}

#[tokio::test]
async fn a_row_that_changes_during_the_load_is_not_stored() {
    let stage = Stage::new("");
    let app = stage.app().await;
    app.cached(async || app.text(BYLINE, 20).await).await;
    let overtake = || drop(stage.postgres.sql("UPDATE users SET name = 'Ava' WHERE id = 1"));
    assert_eq!(app.overtaken(&overtake).await, "Notes by Ada");
    assert_eq!(app.overtaken(&|| ()).await, "Notes by Ava");
    assert_eq!(app.cache.stats().dependencies().iter().map(|(_, counts)| counts.refused_stores).sum::<u64>(), 1);
}

#[tokio::test]
async fn nested_calls_pass_on_what_they_read() {
    let stage = Stage::new("");
    let app = stage.app().await;
    for (write, expected) in [
        ("UPDATE users SET name = 'Ava' WHERE id = 1", "Ava; Notes; Bob; 0"),
        ("UPDATE posts SET title = 'Odes' WHERE id = 10", "Ava; Odes; Bob; 0"),
        ("UPDATE users SET name = 'Bo' WHERE id = 2", "Ava; Odes; Bo; 0"),
    ] {
        app.cached(async || app.page().await).await;
        app.run(write).await;
        assert_eq!(app.page().await, expected);
    }
    // The outer function turns the inner one's error into a value.
    for _ in 0..3 {
        assert_eq!(app.name_or_nobody(3).await, "nobody");
    }
    app.run("INSERT INTO users VALUES (3, 'Cy')").await;
    assert_eq!(app.name_or_nobody(3).await, "Cy");
}

#[tokio::test(flavor = "multi_thread")]
async fn combinators_timeouts_and_long_streams_raise_no_false_alarm() {
    let stage = Stage::new("");
    let app = stage.app().await;
    app.cached(async || app.busy(0).await).await;
    let tasks = (1..=40).map(|round| {
        tokio::spawn({
            let app = app.clone();
            async move { app.busy(round).await }
        })
    });
    assert!(join_all(tasks).await.into_iter().all(|count| count.unwrap() == 5040));
    assert_eq!((app.cache.stats().unstorable, app.is_hit(app.busy(0)).await), (0, true));
}

#[tokio::test]
async fn an_unpublished_table_is_uncached_until_the_printed_sql_has_run() {
    const NOTE: &str = "SELECT note FROM notes WHERE post = $1";
    let stage = Stage::new(
        "CREATE TABLE notes (id int8 PRIMARY KEY, post int8, note text); INSERT INTO notes VALUES (1, 10, 'a')",
    );
    let app = stage.app().await;
    stage
        .assert_refused(
            &app,
            async || app.text(NOTE, 10).await,
            "public.notes[note, post](post): notes is not in the publication: see `cacheable follow sql`\"\n",
        )
        .await;
    let (builder, database) = Database::take_from(stage.follower()).unwrap();
    let migration = database.migration(&builder.build().await.unwrap(), None, Vec::new()).await.unwrap();
    assert_eq!((migration.has_refusals, stage.postgres.script(&migration.lines.join("\n"))), (false, String::new()));
    app.assert_evicts(NOTE, 10, "UPDATE notes SET note = 'b'").await;
}

impl App {
    #[cacheable(key = "login:<login>", reads = auto, cache = self.cache)]
    async fn by_login(&self, login: &str) -> Option<String> {
        self.loads.fetch_add(1, SeqCst);
        let query = sqlx::query_scalar("SELECT name FROM users WHERE $1 = login ORDER BY name").bind(login);
        query.fetch_optional(&self.db).await.unwrap()
    }

    #[cacheable(key = "overtaken", reads = auto, trusts = [waits], ignore(meanwhile), cache = self.cache)]
    async fn overtaken(&self, meanwhile: &(dyn Fn() + Sync)) -> String {
        let byline = self.select(BYLINE, 10).await;
        meanwhile();
        self.cache.caught_up().await.unwrap();
        byline
    }

    /// Of a function that derives, one with no `reads`, one that declares them for another pool, and a declared hit.
    #[cacheable(key = "page", reads = auto, cache = self.cache)]
    async fn page(&self) -> String {
        format!(
            "{}; {}; {}; {}",
            self.text(NAME, 1).await,
            self.plain(10).await,
            self.declared(2).await,
            self.zero().await
        )
    }

    #[cacheable(key = "plain:<id>", cache = self.cache)]
    async fn plain(&self, id: i64) -> String {
        self.select("SELECT title FROM posts WHERE id = $1", id).await
    }

    #[cacheable(key = "declared:<id>", reads = [users(id = id)], cache = self.cache)]
    async fn declared(&self, id: i64) -> String {
        sqlx::query_scalar(NAME).bind(id).fetch_one(self.db.bare()).await.unwrap()
    }

    #[cacheable(key = "zero", reads = [users(id = 0)], cache = self.cache)]
    async fn zero(&self) -> u8 {
        0
    }

    #[cacheable(key = "or nobody:<id>", cache = self.cache)]
    async fn name_or_nobody(&self, id: i64) -> String {
        self.required_name(id).await.unwrap_or_else(|_| "nobody".to_owned())
    }

    #[cacheable(key = "required:<id>", reads = auto, cache = self.cache)]
    async fn required_name(&self, id: i64) -> sqlx::Result<String> {
        sqlx::query_scalar(NAME).bind(id).fetch_one(&self.db).await
    }

    #[cacheable(key = "busy:<round>", reads = auto, cache = self.cache)]
    async fn busy(&self, round: u32) -> usize {
        let many = join_all((0..40).map(|_| self.select(NAME, 1)));
        let rows = sqlx::query("SELECT n FROM users, generate_series(1, 5000) AS n WHERE id = 1").fetch(&self.db);
        let long = tokio::time::timeout(testkit::PATIENCE, rows.map(|row| row.map(drop)).try_collect::<Vec<()>>());
        let (many, long, _) = tokio::join!(many, long, self.text(NAME, i64::from(round % 3)));
        many.len() + long.unwrap().unwrap().len()
    }
}
