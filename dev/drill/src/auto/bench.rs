//! What `reads = auto` and its pool cost. The cases of one table take turns, so that noise hits them alike.

use std::time::{Duration, Instant};

use anyhow::Context;
use bytesize::ByteSize;
use cacheable_runtime::{Cache, cacheable};
use cacheable_sqlx::Pool;
use futures_util::future::try_join_all;
use sqlx::{AssertSqlSafe, PgExecutor, PgPool};
use testkit::postgres::{FOLLOWABLE, Postgres};
use testkit::topology::{Kind, Topology};
use testkit::until;

const CALLS: i64 = 5000;
const POOLS: usize = 9;
const LOCAL_HITS_AT_ONCE: u32 = 200;
const SCHEMA: &str = "
    CREATE TABLE users AS SELECT n::int8 AS id, 'User ' || n AS name FROM generate_series(0, 9999) AS n;
    CREATE TABLE posts AS SELECT id, id AS author_id, 'Title' AS title FROM users;
    CREATE TABLE visits (id int8 PRIMARY KEY);
    ALTER TABLE users ADD PRIMARY KEY (id); ALTER TABLE posts ADD PRIMARY KEY (id);
    CREATE PUBLICATION cacheable FOR ALL TABLES; ANALYZE";

async fn user(db: impl PgExecutor<'_>, id: i64) -> (i64, String) {
    sqlx::query_as("SELECT id, name FROM users WHERE id = $1")
        .bind(id)
        .fetch_one(db)
        .await
        .expect("a database that runs")
}

async fn byline(db: &Pool, id: i64) -> (i64, String) {
    let query =
        sqlx::query_as("SELECT u.id, title || name FROM posts p JOIN users u ON u.id = author_id WHERE p.id = $1");
    query.bind(id).fetch_one(db).await.expect("a database that runs")
}

async fn page(db: &Pool, from: i64) -> Vec<(i64, String)> {
    let query = sqlx::query_as("SELECT id, name FROM users WHERE id >= $1 ORDER BY id LIMIT 1000");
    query.bind(from).fetch_all(db).await.expect("a database that runs")
}

#[cacheable(key = "declared page:<from>", reads = [users])]
async fn declared_page(db: &Pool, from: i64) -> Vec<(i64, String)> {
    page(db, from).await
}

#[cacheable(key = "derived page:<from>", reads = auto)]
async fn derived_page(db: &Pool, from: i64) -> Vec<(i64, String)> {
    page(db, from).await
}

#[cacheable(key = "declared user:<id>", reads = [users(id = id)])]
async fn declared_user(db: &Pool, id: i64) -> (i64, String) {
    user(db, id).await
}

#[cacheable(key = "derived user:<id>", reads = auto)]
async fn derived_user(db: &Pool, id: i64) -> (i64, String) {
    user(db, id).await
}

#[cacheable(key = "declared byline:<id>", reads = [posts(id = id), users(id = result.0)])]
async fn declared_byline(db: &Pool, id: i64) -> (i64, String) {
    byline(db, id).await
}

#[cacheable(key = "derived byline:<id>", reads = auto)]
async fn derived_byline(db: &Pool, id: i64) -> (i64, String) {
    byline(db, id).await
}

#[cacheable(key = "declared copy:<id>", reads = [users(id = id)], local = "1h")]
async fn declared_copy(db: &Pool, id: i64) -> (i64, String) {
    user(db, id).await
}

#[cacheable(key = "derived copy:<id>", reads = auto, local = "1h")]
async fn derived_copy(db: &Pool, id: i64) -> (i64, String) {
    user(db, id).await
}

#[cacheable(key = "pasted:<id>", reads = auto)]
async fn pasted(db: &Pool, id: u32) -> sqlx::Result<Option<String>> {
    sqlx::query_scalar(AssertSqlSafe(format!("SELECT name FROM users WHERE id = {id}"))).fetch_optional(db).await
}

async fn start(settings: &[&str]) -> anyhow::Result<(Postgres, Topology, Cache, Pool)> {
    let (postgres, topology) = (Postgres::with(&[FOLLOWABLE, settings].concat()), Topology::start(Kind::Single));
    postgres.sql(SCHEMA);
    let cache = topology.builder().follow(postgres.url()).build().await?;
    cache.install()?;
    until("there is a follower", async || cache.caught_up().await.is_ok()).await;
    let db = Pool::connect(&postgres.url()).await?;
    Ok((postgres, topology, cache, db))
}

/// Prints the median times of two calls, each made once with every id.
async fn compare<T>(case: &str, repeats: u32, one: impl AsyncFn(i64) -> T, other: impl AsyncFn(i64) -> T) {
    let mut times: [Vec<Duration>; 2] = Default::default();
    for id in 0..CALLS {
        for side in if id % 2 == 0 { [0, 1] } else { [1, 0] } {
            let started = Instant::now();
            for _ in 0..repeats {
                std::hint::black_box(if side == 0 { one(id).await } else { other(id).await });
            }
            times[side].push(started.elapsed());
        }
    }
    times.iter_mut().for_each(|all| all.sort_unstable());
    let micros = |share: usize| {
        times.each_ref().map(|all| all[all.len() * share / 100].as_secs_f64() * 1e6 / f64::from(repeats))
    };
    let ([first, second], [first_tail, second_tail]) = (micros(50), micros(99));
    println!("| {case} | {first:.2} | {second:.2} | {:.2} | {first_tail:.2} | {second_tail:.2} |", second / first);
}

fn header(one: &str, other: &str) {
    println!("\n| Median µs | {one} | {other} | Ratio | p99, {one} | p99, {other} |\n|---|--:|--:|--:|--:|--:|");
}

pub async fn run() -> anyhow::Result<()> {
    // It flushes its commits, as a real one does.
    let (postgres, _topology, cache, db) = start(&["fsync=on"]).await?;
    let (db, plain) = (&db, &PgPool::connect(&postgres.url()).await?);
    for id in 9000..9100 {
        tokio::join!(declared_user(db, id), derived_user(db, id), declared_byline(db, id), derived_byline(db, id));
    }
    header("sqlx", "wrapped");
    // Where the system runs a server's process matters more than the wrapper. So each side has several, or both have the same.
    let url = postgres.url();
    let plain_pools = try_join_all((0..POOLS).map(|_| PgPool::connect(&url))).await?;
    let pools = try_join_all((0..POOLS).map(|_| Pool::connect(&url))).await?;
    let on_plain = async |id| user(&plain_pools[id as usize % POOLS], id).await;
    compare("a query on the pool", 1, on_plain, async |id| user(&pools[id as usize % POOLS], id).await).await;
    let held = tokio::sync::Mutex::new(db.acquire().await?);
    let on_plain = async |id| user(held.lock().await.bare(), id).await;
    compare("a query on a connection", 1, on_plain, async |id| user(&mut **held.lock().await, id).await).await;
    let insert = |id: i64| sqlx::query("INSERT INTO visits VALUES ($1)").bind(id);
    let committed = async |id| insert(id).execute(plain).await.expect("a new row");
    compare("a write, with the wait", 1, committed, async |id| {
        insert(CALLS + id).execute(db).await.expect("a new row")
    })
    .await;

    header("declared", "auto");
    for case in ["a miss", "a hit in Redis"] {
        compare(case, 1, async |id| declared_user(db, id).await, async |id| derived_user(db, id).await).await;
        let case = format!("{case}, with a join");
        compare(&case, 1, async |id| declared_byline(db, id).await, async |id| derived_byline(db, id).await).await;
    }
    compare(
        "a local hit",
        LOCAL_HITS_AT_ONCE,
        async |_| declared_copy(db, 1).await,
        async |_| derived_copy(db, 1).await,
    )
    .await;
    let case = "a miss, with 1,000 rows";
    compare(case, 1, async |id| declared_page(db, id).await, async |id| derived_page(db, id).await).await;
    let stats = cache.stats();
    anyhow::ensure!(stats.unstorable == 0, "some results were not stored");
    let hits =
        ["declared_user", "derived_user", "declared_byline", "derived_byline"].map(|name| stats.function(name).hits);
    anyhow::ensure!(hits == [CALLS as u64; 4], "not every hit was one: {hits:?}");
    Ok(())
}

pub async fn statements(count: u32) -> anyhow::Result<bool> {
    let (postgres, _topology, _cache, db) = start(&["logging_collector=on", "log_min_messages=warning"]).await?;
    println!("| Statements | The process's memory | The server's log |\n|--:|--:|--:|");
    let mut sizes = Vec::new();
    for id in 1..=count {
        pasted(&db, id).await?;
        if id % (count / 5).max(1) == 0 {
            let memory = memory_stats::memory_stats().context("no size of this process")?.physical_mem as u64;
            let log: u64 = postgres.sql("SELECT sum(size) FROM pg_ls_logdir()").parse()?;
            println!("| {id} | {} | {} |", ByteSize(memory), ByteSize(log));
            sizes.push([memory, log]);
        }
    }
    let (first, last) = sizes.first().zip(sizes.last()).context("no statement has run")?;
    Ok(first.iter().zip(last).all(|(first, last)| *last < first + first / 5))
}
