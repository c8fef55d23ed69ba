//! Random queries against random writes, through the real pool, follower and cache.
//!
//! Each step writes once in each of several schemas. A query reads one schema, so no write can hide another's missing eviction.

mod queries;
mod world;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use cacheable_runtime::{Cache, cacheable};
use cacheable_sqlx::{Pool, PoolOptions};
use fastrand::Rng;
use futures_util::future::try_join_all;
use sqlx::AssertSqlSafe;
use sqlx::postgres::PgConnectOptions;
use testkit::postgres::{FOLLOWABLE, Postgres};
use testkit::until;

use self::world::Parameters;

const WORLDS: usize = 12;
const QUERIES_IN_WORLD: usize = 4;
/// Each round has new queries and a new cache.
const STEPS_IN_ROUND: u64 = 150;

#[derive(Default)]
struct Tally {
    queries: AtomicU64,
    checks: AtomicU64,
    loads: AtomicU64,
    changed: AtomicU64,
    stale: AtomicU64,
}

struct Round<'a> {
    cache: Cache,
    db: Pool,
    tally: &'a Tally,
}

struct World {
    parameters: Parameters,
    queries: Vec<String>,
    /// Gives all their answers.
    together: String,
    answers: Vec<String>,
}

pub async fn run(writes: u64, seed: u64) -> anyhow::Result<bool> {
    let settings = ["plan_cache_mode=force_generic_plan", "jit=off", "autovacuum=off"];
    let postgres = Postgres::with(&[FOLLOWABLE, &settings].concat());
    postgres.sql(&world::schema(WORLDS));
    let options: PgConnectOptions = postgres.url().parse()?;
    let connect = |options| PoolOptions::new().max_connections(2).test_before_acquire(false).connect_with(options);
    let (owner, tally, mut random) = (connect(options.clone()).await?, Tally::default(), Rng::with_seed(seed));
    let mut written = 0;
    while written < writes && tally.stale.load(Relaxed) == 0 {
        let builder = Cache::builder().in_memory().follow(postgres.url()).max_lag(Duration::from_secs(600));
        let db = connect(options.clone().username("app").statement_cache_capacity(1000)).await?;
        let round = Round { cache: builder.default_ttl(Duration::from_secs(3600)).build().await?, db, tally: &tally };
        until("there is a follower", async || round.cache.caught_up().await.is_ok()).await;
        let mut worlds = Vec::new();
        for number in 0..WORLDS {
            worlds.push(round.world(number, &mut random).await?);
        }
        try_join_all(worlds.iter_mut().map(|world| round.check(world, "nothing"))).await?;
        for _ in 0..STEPS_IN_ROUND {
            let statements: Vec<String> = (0..WORLDS).map(|number| world::write(number, &mut random)).collect();
            sqlx::raw_sql(AssertSqlSafe(statements.join(";"))).execute(&owner).await?;
            try_join_all(worlds.iter_mut().zip(&statements).map(|(world, write)| round.check(world, write))).await?;
            written += WORLDS as u64;
        }
        anyhow::ensure!(round.cache.stats().unstorable == 0, "a query was not cached");
        round.cache.shutdown().await?;
        round.db.close().await;
        postgres.sql("VACUUM");
    }
    let [queries, checks, loads, changed, stale] =
        [&tally.queries, &tally.checks, &tally.loads, &tally.changed, &tally.stale].map(|count| count.load(Relaxed));
    println!("queries: {queries}\nwrites: {written}\nanswers checked: {checks}\nhits: {}", checks - loads);
    println!("answers that a write changed: {changed}\nstale answers: {stale}");
    Ok(stale == 0)
}

impl Round<'_> {
    async fn world(&self, number: usize, random: &mut Rng) -> anyhow::Result<World> {
        let (parameters, mut queries) = (Parameters::random(random), Vec::new());
        while queries.len() < QUERIES_IN_WORLD {
            let query = queries::random(number, random);
            match parameters.bind::<String>(&query).fetch_one(self.db.bare()).await {
                // An answer without rows seldom changes.
                Ok(answer) if answer.is_empty() && random.u8(..3) > 0 => {}
                Ok(_) => queries.push(query),
                // Not every condition will do for a full join.
                Err(sqlx::Error::Database(error)) if error.code().as_deref() == Some("0A000") => {}
                Err(error) => anyhow::bail!("{query}: {error}"),
            }
        }
        self.tally.queries.fetch_add(queries.len() as u64, Relaxed);
        Ok(World {
            parameters,
            together: format!("SELECT ARRAY[({})]", queries.join("), (")),
            queries,
            answers: Vec::new(),
        })
    }

    #[cacheable(key = "<#query>", reads = auto, ignore(parameters), cache = self.cache)]
    async fn answer(&self, query: &str, parameters: &Parameters) -> sqlx::Result<String> {
        self.tally.loads.fetch_add(1, Relaxed);
        parameters.bind(query).fetch_one(&self.db).await
    }

    async fn check(&self, world: &mut World, write: &str) -> sqlx::Result<()> {
        let truths: Vec<String> = world.parameters.bind(&world.together).fetch_one(self.db.bare()).await?;
        let changed = truths.iter().zip(&world.answers).filter(|(now, before)| now != before).count();
        self.tally.changed.fetch_add(changed as u64, Relaxed);
        for (query, truth) in world.queries.iter().zip(&truths) {
            self.tally.checks.fetch_add(1, Relaxed);
            if self.answer(query, &world.parameters).await? != *truth && self.tally.stale.fetch_add(1, Relaxed) == 0 {
                println!("stale after: {write}\nwith {:?}", world.parameters);
                cacheable_sqlx::explain_reads(self.answer(query, &world.parameters)).await.0?;
            }
        }
        world.answers = truths;
        Ok(())
    }
}
