//! Following a real PostgreSQL. `POSTGRES_BIN` chooses its version.

mod catalog;
mod catching_up;
mod connecting;
mod failures;
mod finer;
mod limits;
mod nesting;
mod rows;
mod set_up;
mod upgrades;
mod visibility;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use cacheable_runtime::__private::admin::{Database, Item};
use cacheable_runtime::{Builder, Cache, cacheable, deferred};
use testkit::postgres::{FOLLOWABLE, Postgres};
use testkit::until;
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

use crate::stage::{MINUTE, Stage};

const BLOG: &str = "
    CREATE TABLE users (id int8 PRIMARY KEY, name text);
    CREATE TABLE posts (id int8 PRIMARY KEY, author_id int8 NOT NULL REFERENCES users ON DELETE CASCADE, title text);
    CREATE UNIQUE INDEX by_author ON posts (id, author_id);
    ALTER TABLE posts REPLICA IDENTITY USING INDEX by_author;
    CREATE TABLE countries (code text PRIMARY KEY);
    INSERT INTO users VALUES (1, 'Ada'), (2, 'Bob');
    INSERT INTO posts VALUES (10, 1, 'Notes'), (20, 2, 'Tales');
    CREATE PUBLICATION cacheable FOR TABLE users, posts, countries";

/// An application whose bodies run real queries.
#[derive(Clone)]
pub struct Blog {
    cache: Cache,
    url: String,
    client: Arc<tokio::sync::Mutex<Client>>,
    loads: Arc<AtomicUsize>,
}

fn database(schema: &str) -> Postgres {
    let postgres = Postgres::with(FOLLOWABLE);
    postgres.sql(schema);
    postgres
}

/// `max_lag` is so long that only an eviction can make a test see a new row.
fn following(stage: &Stage, postgres: &Postgres) -> Builder {
    stage.builder().follow(postgres.url()).max_lag(10 * MINUTE)
}

/// All that `doctor` says of the database, with a line for each finding.
async fn doctor(builder: Builder) -> String {
    let (builder, database) = Database::take_from(builder).unwrap();
    let findings = database.diagnose(&builder.build().await.unwrap()).await;
    findings.iter().map(|finding| serde_json::to_string(finding).unwrap() + "\n").collect()
}

/// What `follow sql` prints for tables, each with a column that it is read by.
async fn migration(builder: Builder, role: Option<&str>, tables: &[(&str, &str)]) -> Vec<String> {
    let (builder, database) = Database::take_from(builder).unwrap();
    let item = |&(table, column): &(&str, &str)| Item {
        table: table.into(),
        compared: vec![column.into()],
        ..Item::default()
    };
    database.migration(&builder.build().await.unwrap(), role, tables.iter().map(item).collect()).await.unwrap().lines
}

async fn connect(url: &str) -> Result<Client, tokio_postgres::Error> {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

impl Blog {
    async fn start(stage: &Stage, schema: &str) -> (Self, Postgres) {
        let postgres = database(schema);
        (Self::leading(following(stage, &postgres), &postgres).await, postgres)
    }

    async fn leading(builder: Builder, read_from: &Postgres) -> Self {
        let blog = Self::of(builder, read_from).await;
        until("it follows", async || blog.cache.stats().is_follower).await;
        blog
    }

    async fn of(builder: Builder, read_from: &Postgres) -> Self {
        let client = Arc::new(connect(&read_from.url()).await.unwrap().into());
        Self { cache: builder.build().await.unwrap(), url: read_from.url(), client, loads: Arc::default() }
    }

    /// All values of all rows.
    async fn try_query(&self, query: &str) -> Result<String, tokio_postgres::Error> {
        self.loads.fetch_add(1, SeqCst);
        let mut client = self.client.lock().await;
        if client.is_closed() {
            *client = connect(&self.url).await?;
        }
        let mut values = Vec::new();
        for message in client.simple_query(query).await? {
            if let SimpleQueryMessage::Row(row) = message {
                values.extend((0..row.len()).map(|column| row.get(column).unwrap_or("null").to_owned()));
            }
        }
        Ok(values.join(" "))
    }

    async fn query(&self, query: &str) -> String {
        self.try_query(query).await.unwrap_or_else(|error| format!("{:?}", error.code()))
    }

    fn loads(&self) -> usize {
        self.loads.load(SeqCst)
    }

    async fn is_hit<T>(&self, read: impl Future<Output = T>) -> bool {
        let loads = self.loads();
        read.await;
        self.loads() == loads
    }

    /// Waits until the follower vouches for the function's entry, and gives its answer.
    async fn cached<T>(&self, read: &impl AsyncFn() -> T) -> T {
        until("it is cached", async || {
            self.cache.caught_up().await.is_ok()
                && self.is_hit(async { (read().await, self.cache.caught_up().await) }).await
        })
        .await;
        read().await
    }

    /// The statement changes the answer, and `caught_up` is enough to see that.
    async fn assert_follows(&self, postgres: &Postgres, read: impl AsyncFn() -> String, statement: &str) {
        let before = self.cached(&read).await;
        postgres.sql(statement);
        self.cache.caught_up().await.unwrap();
        let (after, truth) = (read().await, deferred(read()).await);
        assert!(after == truth && after != before, "{statement}: {before:?}, then {after:?} for {truth:?}");
    }

    /// The statement changes the answer, which the follower learns from the catalog.
    async fn assert_notices(&self, postgres: &Postgres, read: impl AsyncFn() -> String, statement: &str) {
        let before = self.cached(&read).await;
        postgres.sql(statement);
        let truth = deferred(read()).await;
        assert_ne!(before, truth, "{statement}");
        until(statement, async || read().await == truth).await;
    }

    /// Waits until the follower has looked at the catalog after this call.
    async fn heartbeat(&self) {
        let called = std::time::Instant::now();
        until("a heartbeat", async || self.cache.stats().follow_lag.is_some_and(|lag| lag < called.elapsed())).await;
    }

    /// The function runs its body each time, and the log says why.
    async fn assert_refused(&self, stage: &Stage, read: impl AsyncFn() -> String, reason: &str) {
        until(reason, async || !self.is_hit(read()).await && stage.log().contains(reason)).await;
        assert!(!self.is_hit(read()).await && !self.is_hit(read()).await, "{reason}");
    }
}

impl Blog {
    #[cacheable(key = "name:<id>", reads = [users(id = id)], cache = self.cache)]
    async fn name(&self, id: i64) -> String {
        self.query(&format!("SELECT name FROM users WHERE id = {id}")).await
    }

    #[cacheable(key = "profile:<id>", reads = [users(id = id), posts(author_id = id), countries], local = "1h", cache = self.cache)]
    async fn profile(&self, id: i64) -> String {
        let rest = format!("ARRAY(SELECT title FROM posts WHERE author_id = {id} ORDER BY id), ARRAY(TABLE countries)");
        self.query(&format!("SELECT (SELECT name FROM users WHERE id = {id}), {rest}")).await
    }
}
