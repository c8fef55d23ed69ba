//! `reads = auto` on a real PostgreSQL and a real Redis. `POSTGRES_BIN` chooses the version.

mod ddl;
mod following;
mod guards;
mod rules;
mod servers;
mod transactions;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use cacheable_runtime::{Builder, Cache, cacheable};
use cacheable_sqlx::Pool;
use sqlx::AssertSqlSafe;
use tempfile::NamedTempFile;
use testkit::postgres::{FOLLOWABLE, Postgres};
use testkit::server::Server;
use testkit::until;
use tracing::subscriber::DefaultGuard;

const BLOG: &str = "
    CREATE TABLE users (id int8 PRIMARY KEY, name text NOT NULL, last_seen int8);
    CREATE TABLE posts (id int8 PRIMARY KEY, author_id int8 NOT NULL, title text NOT NULL);
    CREATE INDEX ON posts (author_id);
    INSERT INTO users VALUES (1, 'Ada'), (2, 'Bob');
    INSERT INTO posts VALUES (10, 1, 'Notes'), (20, 2, 'Tales');
    ALTER TABLE users REPLICA IDENTITY FULL; ALTER TABLE posts REPLICA IDENTITY FULL;
    CREATE PUBLICATION cacheable FOR TABLE users, posts;";
const NAME: &str = "SELECT name FROM users WHERE id = $1";
const BYLINE: &str = "SELECT title || ' by ' || name FROM posts p JOIN users u ON u.id = p.author_id WHERE p.id = $1";

struct Stage {
    postgres: Postgres,
    redis: Server,
    log: NamedTempFile,
    _subscriber: DefaultGuard,
}

/// One instance of an application. Its cache is neither installed nor in scope.
#[derive(Clone)]
struct App {
    cache: Cache,
    db: Pool,
    loads: Arc<AtomicUsize>,
}

impl Stage {
    fn new(more: &str) -> Self {
        let (postgres, log) = (Postgres::with(FOLLOWABLE), NamedTempFile::new().unwrap());
        postgres.sql(&format!("{BLOG} {more}"));
        let subscriber = tracing_subscriber::fmt().with_writer(Arc::new(log.reopen().unwrap())).finish();
        Self { postgres, redis: Server::start(), log, _subscriber: tracing::subscriber::set_default(subscriber) }
    }

    /// `max_lag` is so long that only an eviction can make a test see a new row.
    fn reader(&self) -> Builder {
        Cache::builder()
            .redis(self.redis.url())
            .redis_timeout(Duration::from_secs(20))
            .max_lag(Duration::from_secs(600))
    }

    fn follower(&self) -> Builder {
        self.reader().follow(self.postgres.url())
    }

    async fn app(&self) -> App {
        App::new(self.follower(), Pool::connect(&self.postgres.url()).await.unwrap()).await
    }

    fn logged(&self, text: &str) -> usize {
        std::fs::read_to_string(self.log.path()).unwrap().matches(text).count()
    }

    /// The function runs its body each time, and the log says why, once.
    async fn assert_refused<T>(&self, app: &App, read: impl AsyncFn() -> T, reason: &str) {
        until(reason, async || !app.is_hit(read()).await && self.logged(reason) > 0).await;
        for _ in 0..3 {
            assert!(!app.is_hit(read()).await, "{reason}");
        }
        assert_eq!(self.logged(reason), 1, "{reason}");
    }
}

impl App {
    async fn new(builder: Builder, db: Pool) -> Self {
        let cache = builder.build().await.unwrap();
        until("there is a follower", async || cache.caught_up().await.is_ok()).await;
        Self { cache, db, loads: Arc::default() }
    }

    #[cacheable(key = "text:<#query>:<id>", reads = auto, cache = self.cache)]
    async fn text(&self, query: &str, id: i64) -> String {
        self.select(query, id).await
    }

    #[cacheable(key = "copy:<#query>:<id>", reads = auto, local = "1h", cache = self.cache)]
    async fn copy(&self, query: &str, id: i64) -> String {
        self.select(query, id).await
    }

    /// The rows, or the error's code.
    async fn select(&self, query: &str, id: i64) -> String {
        self.loads.fetch_add(1, SeqCst);
        match sqlx::query_scalar::<_, String>(AssertSqlSafe(query)).bind(id).fetch_all(&self.db).await {
            Ok(rows) => rows.join(", "),
            Err(error) => format!("{:?}", error.as_database_error().map(|error| error.code())),
        }
    }

    async fn run(&self, statements: &str) {
        sqlx::raw_sql(AssertSqlSafe(statements)).execute(&self.db).await.unwrap();
    }

    async fn is_hit<T>(&self, read: impl Future<Output = T>) -> bool {
        let loads = self.loads.load(SeqCst);
        read.await;
        self.loads.load(SeqCst) == loads
    }

    /// Waits until the entry is in the store, and not just one of degraded mode. Gives its answer.
    async fn cached<T>(&self, read: impl AsyncFn() -> T) -> T {
        until("it is cached", async || {
            let local_hits = self.cache.stats().local_hits;
            self.cache.caught_up().await.is_ok()
                && self.is_hit(read()).await
                && (self.cache.stats().local_hits == local_hits || !self.is_degraded().await)
        })
        .await;
        read().await
    }

    async fn is_degraded(&self) -> bool {
        let behind = || self.cache.stats().reasons().get("follower_behind").copied();
        let before = behind();
        self.nothing(fastrand::u64(..)).await;
        behind() != before
    }

    #[cacheable(key = "nothing:<id>", reads = [users], cache = self.cache)]
    async fn nothing(&self, id: u64) -> u64 {
        id
    }

    /// The write goes through the pool, and the next read sees it.
    async fn assert_evicts(&self, query: &str, id: i64, write: &str) {
        let before = self.cached(async || self.text(query, id).await).await;
        self.run(write).await;
        let (after, truth) = (self.text(query, id).await, self.select(query, id).await);
        assert!(after == truth && after != before, "{write}: {before:?}, then {after:?} for {truth:?}");
    }

    async fn assert_spares(&self, postgres: &Postgres, query: &str, id: i64, write: &str) {
        self.cached(async || self.text(query, id).await).await;
        postgres.sql(write);
        self.cache.caught_up().await.unwrap();
        assert!(self.is_hit(self.text(query, id)).await, "{write}");
    }
}
