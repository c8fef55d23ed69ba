//! The hits that are compared. Use only what the first release had, since this is also built against that.

use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cacheable_runtime::{Cache, cacheable};
use futures_util::{StreamExt, stream};
use tokio::runtime::Runtime;

use crate::Outcome;
use crate::user::{User, load, loads};

const LOCAL_KEYS: u64 = 100_000;
const LOCAL_ROUND: Duration = Duration::from_millis(150);
const REDIS_KEYS: u64 = 10_000;
const REDIS_ROUND: Duration = Duration::from_millis(400);
const HOT_KEY: u64 = 7;

/// Gives the hits a second.
type Measure = fn(&Worker) -> f64;

pub const CASES: [(&str, Measure); 8] = [
    ("in memory, one hot key", |worker| worker.local(&worker.hot, |id| in_memory(&worker.memory, id))),
    ("local, one hot key", |worker| worker.local(&worker.hot, shared)),
    ("local, 100,000 keys", |worker| worker.local(&worker.many, shared)),
    ("local, no `Arc`", |worker| worker.local(&worker.hot, cloned)),
    ("local, with a pool argument", |worker| worker.local(&worker.hot, |id| pooled(&worker.pool, id))),
    ("Redis, 1 task", |worker| worker.redis(1)),
    ("Redis, 64 tasks", |worker| worker.redis(64)),
    ("Redis, 512 tasks", |worker| worker.redis(512)),
];

struct SomePool {
    load: fn(u64) -> User,
}

#[cacheable(key = "user:<id>", sync = true, cache = cache)]
async fn in_memory(cache: &Cache, id: u64) -> Arc<User> {
    Arc::new(load(id))
}

#[cacheable(key = "user:<id>", sync = true, local = "30m")]
async fn shared(id: u64) -> Arc<User> {
    Arc::new(load(id))
}

#[cacheable(key = "cloned:<id>", sync = true, local = "30m")]
async fn cloned(id: u64) -> User {
    load(id)
}

#[cacheable(key = "pooled:<id>", sync = true, local = "30m")]
async fn pooled(pool: &SomePool, id: u64) -> Arc<User> {
    Arc::new((pool.load)(id))
}

#[cacheable(key = "remote:<id>", sync = true)]
async fn remote(id: u64) -> User {
    load(id)
}

pub struct Worker {
    runtime: Runtime,
    memory: Cache,
    pool: SomePool,
    /// Ids, in the order in which they are asked for.
    hot: Vec<u64>,
    many: Vec<u64>,
}

impl Worker {
    /// Loads every key.
    pub fn start(url: &str, prefix: &str) -> Outcome<Self> {
        let (runtime, pool) = (Runtime::new()?, SomePool { load });
        // The measurements keep every core busy, which must not pass for an outage.
        let builder = Cache::builder().redis(url).prefix(prefix).redis_timeout(Duration::from_secs(5));
        runtime.block_on(builder.local_capacity(256 << 20).build())?.install()?;
        let memory = runtime.block_on(Cache::builder().in_memory().build())?;
        runtime.block_on(async {
            stream::iter(0..LOCAL_KEYS).for_each_concurrent(256, async |id| drop(shared(id).await)).await;
            stream::iter(0..REDIS_KEYS).for_each_concurrent(256, async |id| drop(remote(id).await)).await;
            drop((in_memory(&memory, HOT_KEY).await, cloned(HOT_KEY).await, pooled(&pool, HOT_KEY).await));
        });
        let mut random = fastrand::Rng::with_seed(1);
        let many = (0..1 << 20).map(|_| random.u64(0..LOCAL_KEYS)).collect();
        Ok(Self { runtime, memory, pool, hot: vec![HOT_KEY; 4096], many })
    }

    /// On one thread.
    fn local<Call: Future>(&self, ids: &[u64], call: impl Fn(u64) -> Call) -> f64 {
        self.rate(async |started| {
            let mut calls = 0;
            for chunk in ids.chunks(4096).cycle().take_while(|_| started.elapsed() < LOCAL_ROUND) {
                for &id in chunk {
                    black_box(call(black_box(id)).await);
                }
                calls += chunk.len();
            }
            calls
        })
    }

    fn redis(&self, tasks: usize) -> f64 {
        let task = async |started: Instant| {
            let mut calls = 0;
            while started.elapsed() < REDIS_ROUND {
                black_box(remote(fastrand::u64(0..REDIS_KEYS)).await);
                calls += 1;
            }
            calls
        };
        self.rate(async |started| {
            let mut calls = 0;
            for task in (0..tasks).map(|_| tokio::spawn(task(started))).collect::<Vec<_>>() {
                calls += task.await.expect("no panic");
            }
            calls
        })
    }

    /// `round` gives the number of its calls.
    fn rate(&self, round: impl AsyncFnOnce(Instant) -> usize) -> f64 {
        let (loads_before, started) = (loads(), Instant::now());
        let rate = self.runtime.block_on(round(started)) as f64 / started.elapsed().as_secs_f64();
        assert_eq!(loads(), loads_before, "every call is a hit");
        rate
    }
}
