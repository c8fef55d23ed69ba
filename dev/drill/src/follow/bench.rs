//! How soon the follower evicts, how much it can take, and what it saves.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Context;
use cacheable_runtime::{Cache, Stats, cache_evict, cacheable};
use testkit::postgres::{FOLLOWABLE, Postgres};
use testkit::process::Process;
use testkit::topology::{Kind, Topology};
use testkit::trace::zipf;
use testkit::until;

use super::children::start_follower;
use super::pool::Pool;

const COMMITS: u32 = 10_000;
const COMMITS_A_SECOND: u32 = 1000;
const PGBENCH_SECONDS: &str = "20";
const ARTICLES: usize = 2000;
const REQUESTS: usize = 100_000;

const SCHEMA: &str = "
    CREATE TABLE users AS SELECT n::int8 AS id, 0 AS edits FROM generate_series(0, 199) AS n;
    CREATE TABLE articles AS SELECT n::int8 AS id, n::int8 % 200 AS author_id, 0 AS edits FROM generate_series(0, 1999) AS n;
    ALTER TABLE users ADD PRIMARY KEY (id); ALTER TABLE articles ADD PRIMARY KEY (id);
    ALTER TABLE pgbench_history REPLICA IDENTITY FULL;
    CREATE PUBLICATION cacheable FOR ALL TABLES";

/// 200 tables, of which the last 10 have 500 partitions each.
const MANY_TABLES: &str = "
    SELECT format('CREATE TABLE many_%s (a int, b int, c int, d int, e int, PRIMARY KEY (a, b, c, d, e)) %s', n,
        CASE WHEN n >= 190 THEN 'PARTITION BY LIST (a)' END) FROM generate_series(0, 199) AS n \\gexec
    SELECT format('CREATE TABLE many_%s_%s PARTITION OF many_%1$s FOR VALUES IN (%2$s)', n, part)
        FROM generate_series(190, 199) AS n, generate_series(1, 500) AS part \\gexec
    VACUUM ANALYZE; CHECKPOINT;";
const REQUESTS_KEY: &str = "t:#board:{dependencies}";

struct Bench {
    cache: Cache,
    pool: Pool,
    queries: AtomicU64,
}

impl Bench {
    #[cacheable(
        key = "balance:<id>",
        reads = [pgbench_accounts(aid = id), pgbench_tellers(tid = id), pgbench_branches(bid = id), pgbench_history],
        cache = self.cache
    )]
    async fn balance(&self, id: i64) -> Vec<i64> {
        self.select(&format!("SELECT abalance::int8 FROM pgbench_accounts WHERE aid = {id}")).await
    }

    #[cacheable(key = "followed:<id>", reads = [articles(id = id), users(id = result[0])], cache = self.cache)]
    async fn followed_article(&self, id: i64) -> Vec<i64> {
        self.join(id).await
    }

    /// The key cannot name the author, so all articles share a tag.
    #[cacheable(key = "article:<id>", tags = "authors", cache = self.cache)]
    async fn article(&self, id: i64) -> Vec<i64> {
        self.join(id).await
    }

    #[cache_evict(key = "article:<id>", cache = self.cache)]
    async fn edit_article(&self, id: i64) -> anyhow::Result<()> {
        Ok(self.pool.rows(&format!("UPDATE articles SET edits = edits + 1 WHERE id = {id}")).await.map(drop)?)
    }

    #[cache_evict(tags = "authors", cache = self.cache)]
    async fn edit_user(&self, id: i64) -> anyhow::Result<()> {
        Ok(self.pool.rows(&format!("UPDATE users SET edits = edits + 1 WHERE id = {id}")).await.map(drop)?)
    }

    async fn join(&self, id: i64) -> Vec<i64> {
        let from = format!("FROM articles a JOIN users u ON u.id = author_id WHERE a.id = {id}");
        self.select(&format!("SELECT unnest(ARRAY[u.id, u.edits, a.edits]) {from}")).await
    }

    async fn select(&self, query: &str) -> Vec<i64> {
        self.queries.fetch_add(1, Relaxed);
        self.pool.numbers(query).await.expect("a database that runs")
    }
}

pub async fn run() -> anyhow::Result<()> {
    // It flushes its commits, as a real one does.
    let (topology, postgres) = (Topology::start(Kind::Single), Postgres::with(&[FOLLOWABLE, &["fsync=on"]].concat()));
    pgbench(&postgres, &["-i", "-q", "-s", "10"])?;
    postgres.sql(SCHEMA);
    postgres.sql("CHECKPOINT");
    println!("PostgreSQL {}", postgres.sql("SHOW server_version"));
    let mut follower = start_follower(&topology.settings(), &postgres.url());
    until("it follows", async || follower.ask::<Stats>(&()).is_follower).await;
    let cache = topology.builder().follow(postgres.url()).build().await?;
    let bench = Arc::new(Bench { cache, pool: Pool::new(&postgres.url(), 8), queries: AtomicU64::new(0) });
    until("it is followed", async || !bench.balance(1).await.is_empty() && bench.cache.stats().hits > 0).await;

    postgres.script(MANY_TABLES);
    for count in [10, 1000] {
        follow_in_all(count, &bench, &topology).await?;
        println!("with {count} dependencies:");
        heartbeat(&postgres).await?;
        delay(&bench, &topology).await?;
    }
    follow_in_all(10, &bench, &topology).await?;
    keeping_up(&bench, &postgres, &mut follower).await?;
    queries_saved(&bench).await?;
    memory(&bench, &postgres, &follower).await
}

fn pgbench(postgres: &Postgres, arguments: &[&str]) -> anyhow::Result<String> {
    let output = postgres.client("pgbench").args(arguments).output()?;
    anyhow::ensure!(output.status.success(), "pgbench: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

/// Asks for dependencies on the many tables, as other programs would, until there are `count` in all.
async fn follow_in_all(count: usize, bench: &Bench, topology: &Topology) -> anyhow::Result<()> {
    let (redis, own) = (&topology.servers[0], 4);
    for number in 0..1000 - own {
        let (table, column) = (number % 200, ["a", "b", "c", "d", "e"][number / 200]);
        let name = format!(r#"{{"table":{{"name":"many_{table}"}},"columns":[["{column}","integer"]]}}"#);
        let command = if number + own < count {
            &["HSET", REQUESTS_KEY, &name, "0 other"][..]
        } else {
            &["HDEL", REQUESTS_KEY, &name]
        };
        redis.try_run::<()>(command)?;
    }
    redis.try_run::<()>(&["HSET", REQUESTS_KEY, "", &count.to_string()])?;
    until("all are followed", async || redis.run::<String>("GET t:#follow:{0}").matches("hashed").count() == count)
        .await;
    // A new table is read once more.
    tokio::time::sleep(Duration::from_secs(3)).await;
    until("it has caught up", async || bench.cache.caught_up().await.is_ok()).await;
    Ok(())
}

/// The time that the follower's processes in the database spend on a processor, with one heartbeat a second.
async fn heartbeat(postgres: &Postgres) -> anyhow::Result<()> {
    const BEATS: u32 = 20;
    let processes = postgres.sql("SELECT pid FROM pg_stat_activity WHERE application_name = 'cacheable'");
    let busy = || -> anyhow::Result<Duration> {
        let of_process = |id| {
            let text = std::fs::read_to_string(format!("/proc/{id}/schedstat"))?;
            Ok(Duration::from_nanos(text.split(' ').next().unwrap_or_default().parse()?))
        };
        processes.lines().map(of_process).sum()
    };
    let before = busy()?;
    tokio::time::sleep(Duration::from_secs(BEATS.into())).await;
    println!("  a heartbeat costs the database {:.1?}", (busy()? - before) / BEATS);
    Ok(())
}

/// From the commit's return to the eviction's message. Each commit changes a row of its own, so it has one message.
async fn delay(bench: &Bench, topology: &Topology) -> anyhow::Result<()> {
    let mut connection = topology.servers[0].connect()?;
    let listener = std::thread::spawn(move || {
        let mut messages = connection.as_pubsub();
        messages.subscribe("t:#events:0")?;
        let mut heard = Vec::new();
        while heard.len() < COMMITS as usize {
            heard.extend(messages.get_message()?.get_payload_bytes().starts_with(b"t").then(Instant::now));
        }
        anyhow::Ok(heard)
    });
    until("it listens", async || topology.servers[0].run::<(String, u8)>("PUBSUB NUMSUB t:#events:0").1 == 3).await;
    let (started, mut committed) = (Instant::now(), Vec::new());
    for id in 1..=COMMITS {
        tokio::time::sleep_until((started + Duration::from_secs(id.into()) / COMMITS_A_SECOND).into()).await;
        bench.pool.rows(&format!("UPDATE pgbench_accounts SET abalance = 1 WHERE aid = {id}")).await?;
        committed.push(Instant::now());
    }
    let rate = f64::from(COMMITS) / started.elapsed().as_secs_f64();
    let heard = listener.join().ok().context("the listener panicked")??;
    let mut delays: Vec<Duration> =
        heard.iter().zip(committed).map(|(heard, at)| heard.saturating_duration_since(at)).collect();
    delays.sort_unstable();
    let [median, p99, worst] = [delays.len() / 2, delays.len() * 99 / 100, delays.len() - 1].map(|rank| delays[rank]);
    println!("  commit to eviction at {rate:.0} commits/s: median {median:.1?}, p99 {p99:.1?}, worst {worst:.1?}");

    let mut waits = Vec::new();
    for _ in 0..200 {
        let started = Instant::now();
        bench.cache.caught_up().await?;
        waits.push(started.elapsed());
    }
    waits.sort_unstable();
    println!("  caught_up: median {:.1?}, p99 {:.1?}", waits[100], waits[197]);
    Ok(())
}

async fn keeping_up(bench: &Bench, postgres: &Postgres, follower: &mut Process) -> anyhow::Result<()> {
    let evictions = follower.ask::<Stats>(&()).evictions;
    let (report, worst_lag) = std::thread::scope(|scope| {
        let writing = scope.spawn(|| pgbench(postgres, &["-n", "-M", "prepared", "-c", "8", "-T", PGBENCH_SECONDS]));
        let mut worst_lag = None;
        while !writing.is_finished() {
            worst_lag = worst_lag.max(bench.cache.stats().follow_lag);
            std::thread::sleep(Duration::from_millis(20));
        }
        (writing.join().expect("no panic"), worst_lag.unwrap_or_default())
    });
    let ended = Instant::now();
    bench.cache.caught_up().await?;
    let rate = report?.lines().find_map(|line| line.strip_prefix("tps = ")?.split('.').next()?.parse::<u64>().ok());
    println!(
        "pgbench at {} transactions/s: {} evictions, worst lag {worst_lag:.2?}, caught up {:.1?} after its end",
        rate.context("pgbench gave no rate")?,
        follower.ask::<Stats>(&()).evictions - evictions,
        ended.elapsed()
    );
    Ok(())
}

/// One request in a hundred is an edit: of an article or of a user, in turn. Both functions get every read.
async fn queries_saved(bench: &Bench) -> anyhow::Result<()> {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut by_hand, mut followed) = (0, 0);
    for (number, id) in zipf(ARTICLES as _, REQUESTS, 1).into_iter().map(i64::from).enumerate() {
        match number % 200 {
            0 => bench.edit_article(random.i64(0..ARTICLES as i64)).await?,
            100 => bench.edit_user(random.i64(0..200)).await?,
            _ => {
                let expected = bench.article(id).await;
                by_hand += bench.queries.swap(0, Relaxed);
                anyhow::ensure!(bench.followed_article(id).await == expected, "the two differ for article {id}");
                followed += bench.queries.swap(0, Relaxed);
                continue;
            }
        }
        bench.cache.caught_up().await?;
        bench.queries.store(0, Relaxed);
    }
    println!("queries for {REQUESTS} requests: {by_hand} with hand-written evictions, {followed} with `reads`");
    Ok(())
}

async fn memory(bench: &Bench, postgres: &Postgres, follower: &Process) -> anyhow::Result<()> {
    let peak = || {
        let status = std::fs::read_to_string(format!("/proc/{}/status", follower.id())).unwrap_or_default();
        status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:"))
            .map_or("unknown".to_owned(), |peak| peak.trim().to_owned())
    };
    let before = peak();
    postgres.sql("UPDATE pgbench_accounts SET abalance = 7");
    let committed = Instant::now();
    until("it has caught up", async || bench.cache.caught_up().await.is_ok()).await;
    anyhow::ensure!(bench.balance(1).await == [7], "the entry is stale");
    println!(
        "a million rows: followed in {:.1?}, peak memory {before} before and {} after",
        committed.elapsed(),
        peak()
    );
    Ok(())
}
