//! The test helpers for `reads`. They are a program of their own, since one of them sees every function in it.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use cacheable_runtime::{cacheable, check_all_reads, with_following_cache};
use sqlx::testing::{TestArgs, TestFn};
use sqlx::{ConnectOptions, PgPool};
use testkit::postgres::{FOLLOWABLE, Postgres};
use testkit::process::Process;

const SCHEMA: &str = "CREATE TABLE users (id int8 PRIMARY KEY, name text); INSERT INTO users VALUES (1, 'Ada')";

#[cacheable(key = "name:<id>", reads = [users(id = id)], ignore(pool))]
async fn name(pool: &PgPool, id: i64) -> sqlx::Result<String> {
    sqlx::query_scalar("SELECT name FROM users WHERE id = $1").bind(id).fetch_one(pool).await
}

#[allow(dead_code, reason = "they are checked though nothing calls them")]
mod never_called {
    use super::cacheable;

    #[derive(Clone, serde::Serialize, serde::Deserialize)]
    pub struct Id(String);

    pub struct Repository<Row, Failure>(Row, Failure);

    impl<Row: Send + Sync, Failure: Send + Sync> Repository<Row, Failure> {
        #[cacheable(key = "a", reads = [users(id = id.0), users(name = "a")], ignore(id))]
        async fn newtype<'a>(&'a self, id: &'a Id) -> Result<u8, Failure> {
            Ok(id.0.len() as u8)
        }

        #[cacheable(key = "b", reads = [users(id in result.iter().map(|id| &id.0))])]
        async fn of_result(&self) -> Result<Option<Vec<Id>>, Failure> {
            Ok(None)
        }

        #[cacheable(key = "c", reads = [users[bio](id = pair.0), users(nmae = pair.0)], ignore(pair))]
        async fn generic(&self, pair: (i64, &Row)) -> i64 {
            pair.0
        }
    }

    pub struct Generic<Name, Ids>(Name, Ids);

    impl<Name: std::ops::Deref<Target = str>, Ids: std::ops::Deref<Target = [i64]>> Generic<Name, Ids> {
        #[cacheable(key = "e", reads = [users(name = &*name), users(id in ids)], ignore(name, ids))]
        async fn still_compiles(name: Name, ids: &Ids) {}
    }

    #[cacheable(key = "d", reads = [userz])]
    pub async fn no_table() {}
}

#[tokio::test]
async fn one_call_finds_the_mistakes_of_functions_that_nothing_calls() {
    let postgres = Postgres::start();
    postgres.sql(SCHEMA);
    let message = check_all_reads(&postgres.url()).await.unwrap_err().to_string();
    let mistakes = [
        "newtype declares users, but the column id is bigint, but the function gives Text",
        "of_result declares users, but the column id is bigint, but the function gives Text",
        "generic declares users, but there is no column bio",
        "generic declares users, but there is no column nmae",
        "no_table declares userz, but there is no such table",
    ];
    assert!(message.lines().count() == 5 && mistakes.iter().all(|mistake| message.contains(mistake)), "{message}");
}

#[tokio::test]
#[should_panic = "no_table reads userz: there is no such table"]
async fn the_helper_fails_if_a_function_ran_uncached() {
    let postgres = Postgres::with(FOLLOWABLE);
    postgres.sql(SCHEMA);
    with_following_cache(&postgres.url(), async |_| never_called::no_table().await).await;
}

/// sqlx reads its URL from the environment, so the tests run in a process of their own.
#[test]
fn the_helper_works_in_twenty_parallel_sqlx_tests() {
    let postgres = Postgres::with(&["wal_level=logical", "max_connections=200"]);
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    command.args(["--ignored", "twenty_sqlx_tests"]).env("DATABASE_URL", postgres.url());
    assert!(Process::spawn(&mut command).succeeded());
    let left =
        "SELECT (SELECT count(*) FROM pg_replication_slots), count(*) FROM pg_database WHERE datname LIKE '_sqlx%'";
    assert_eq!(postgres.sql(left), "0|0");
}

/// It runs them as `#[sqlx::test]` does.
#[test]
#[ignore = "the test above runs it"]
fn twenty_sqlx_tests() {
    static NAMES: LazyLock<Vec<String>> = LazyLock::new(|| (0..20).map(|number| format!("test_{number}")).collect());
    static PASSED: AtomicUsize = AtomicUsize::new(0);
    async fn test(pool: PgPool) {
        sqlx::raw_sql(SCHEMA).execute(&pool).await.unwrap();
        with_following_cache(pool.connect_options().to_url_lossy().as_str(), async |cache| {
            assert_eq!([name(&pool, 1).await.unwrap(), name(&pool, 1).await.unwrap()], ["Ada"; 2]);
            sqlx::raw_sql("UPDATE users SET name = 'New'").execute(&pool).await.unwrap();
            cache.caught_up().await.unwrap();
            assert_eq!((name(&pool, 1).await.unwrap().as_str(), cache.stats().hits), ("New", 1));
        })
        .await;
        PASSED.fetch_add(1, SeqCst);
    }
    std::thread::scope(|scope| {
        for name in &*NAMES {
            scope.spawn(|| (test as fn(_) -> _).run_test(TestArgs::new(name)));
        }
    });
    assert_eq!(PASSED.load(SeqCst), 20);
}
