//! A trace through two tiers, of which the local one holds 10,000 entries.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cacheable_runtime::{Builder, Cache, Monitor, cacheable};
use futures_util::future::join_all;
use multi_tier_cache::{CacheManager, CacheStrategy, InvalidationConfig, L1Cache, L2Cache, MokaCacheConfig};
use testkit::trace::zipf;

use crate::rounds::{Spread, alternate, median, table};
use crate::user::{User, load, loads};
use crate::{Bench, builder};

const LOCAL_ENTRIES: u64 = 10_000;
const TASKS: usize = 64;
const HOUR: Duration = Duration::from_secs(3600);

#[cacheable(key = "row:<id>", sync = true, ttl = "1h", local = "1h", cache = cache)]
async fn ours(cache: &Cache, id: u64) -> User {
    load(id)
}

/// With its invalidation on, as ours is.
pub fn multi_tier(bench: &Bench) -> Arc<CacheManager> {
    let config = MokaCacheConfig { max_capacity: LOCAL_ENTRIES, time_to_live: HOUR, time_to_idle: HOUR };
    let url = bench.server.url();
    let manager = bench.runtime.block_on(async {
        let (local, remote) = (L1Cache::new(config)?, L2Cache::with_url(&url).await?);
        CacheManager::new_with_invalidation(local.into(), remote.into(), &url, InvalidationConfig::default()).await
    });
    Arc::new(manager.expect("a cache"))
}

pub async fn through_tiers(tiers: Arc<CacheManager>, id: u64) -> User {
    let key = format!("tiers:row:{id}");
    tiers.get_or_compute_typed(&key, CacheStrategy::Custom(HOUR), async || Ok(load(id))).await.expect("Redis")
}

/// Calls a second, from a cold start. The tasks take the trace's calls in turn.
fn replay<Call>(bench: &Bench, keys: &Arc<[i32]>, call: impl Fn(u64) -> Call + Clone + Send + 'static) -> f64
where
    Call: Future<Output = User> + Send,
{
    bench.server.run::<()>("FLUSHALL");
    let (started, next) = (Instant::now(), Arc::new(std::sync::atomic::AtomicUsize::new(0)));
    let task = |_| {
        let (keys, next, call) = (Arc::clone(keys), Arc::clone(&next), call.clone());
        bench.runtime.spawn(async move {
            while let Some(&key) = keys.get(next.fetch_add(1, std::sync::atomic::Ordering::Relaxed)) {
                std::hint::black_box(call(key.cast_unsigned().into()).await);
                // A server's tasks end with their requests, and so give the others a turn.
                tokio::task::consume_budget().await;
            }
        })
    };
    bench.runtime.block_on(join_all((0..TASKS).map(task))).into_iter().for_each(|task| task.expect("no panic"));
    keys.len() as f64 / started.elapsed().as_secs_f64()
}

fn replay_ours(bench: &Bench, keys: &Arc<[i32]>, builder: Builder) -> (f64, Cache) {
    let cache = bench.runtime.block_on(builder.build()).expect("a cache");
    let shared = cache.clone();
    let call = move |id| {
        let cache = shared.clone();
        async move { ours(&cache, id).await }
    };
    (replay(bench, keys, call), cache)
}

/// The keys that Redis has read, in scripts too.
fn lookups(bench: &Bench) -> u64 {
    ["keyspace_hits", "keyspace_misses"]
        .map(|field| bench.server.info(field).parse::<u64>().expect("a number"))
        .iter()
        .sum()
}

pub fn measure(bench: &Bench, trace: Option<(&Path, Vec<i32>)>) -> String {
    let (name, keys): (String, Arc<[i32]>) = match trace {
        Some((path, keys)) => (format!("`{}`", path.file_name().unwrap_or_default().display()), keys.into()),
        None => ("A Zipf trace".into(), zipf(100_000, 2_000_000, 1).into_iter().map(u32::cast_signed).collect()),
    };
    let builder = builder(&bench.server.url(), "trace");
    let entry_bytes = replay_ours(bench, &Arc::from([1]), builder.clone()).1.stats().local_bytes;
    let builder = builder.local_capacity(entry_bytes * LOCAL_ENTRIES);
    let run_ours = || {
        let before = lookups(bench);
        let (rate, cache) = replay_ours(bench, &keys, builder.clone());
        let stats = cache.stats();
        assert!(stats.local_entries <= LOCAL_ENTRIES);
        [rate, (lookups(bench) - before) as f64, stats.loads as f64]
    };
    let run_theirs = || {
        let (tiers, reads, loaded) = (multi_tier(bench), bench.server.calls("get"), loads());
        let rate = replay(bench, &keys, move |id| through_tiers(Arc::clone(&tiers), id));
        [rate, (bench.server.calls("get") - reads) as f64, (loads() - loaded) as f64]
    };
    let results = alternate(bench.rounds.min(3), &[&run_ours, &run_theirs]);
    let column =
        |contender: usize, index: usize| results[contender].iter().map(|round| round[index]).collect::<Vec<_>>();
    let note =
        format!("{name}: {} calls from {TASKS} tasks, from cold, with room for 10,000 local entries.", keys.len());
    let mut text = table("A trace through both tiers", &note, &["", "Thousand calls/s", "Redis reads", "Loads"]);
    for (contender, name) in ["ours", "multi-tier-cache"].into_iter().enumerate() {
        let [rate, reads, loads] = [0, 1, 2].map(|index| median(&column(contender, index)));
        text += &format!("| {name} | {:.0} | {reads} | {loads} |\n", rate / 1e3);
    }
    text += &format!("\nThe ratio of {} rounds is {}.", results[0].len(), Spread::ratio(&column(0, 0), &column(1, 0)));
    text + &hot_keys(bench, &keys, builder)
}

/// How the monitor's report compares with exact counts.
fn hot_keys(bench: &Bench, keys: &Arc<[i32]>, builder: Builder) -> String {
    let reported = replay_ours(bench, keys, builder.monitor(Monitor::new().window(HOUR))).1.traffic().hot_keys;
    let mut counts = std::collections::HashMap::<String, u64>::new();
    keys.iter().for_each(|key| *counts.entry(format!("row:{}", key.cast_unsigned())).or_default() += 1);
    let mut highest: Vec<u64> = counts.values().copied().collect();
    highest.sort_unstable_by(|one, other| other.cmp(one));
    let tenth = highest[highest.len().min(10) - 1];
    let among =
        |share: f64| reported.iter().take(10).filter(|key| counts[&key.name] as f64 >= tenth as f64 * share).count();
    format!(
        " Of the monitor's ten hottest keys, {} are among the true ten, and {} are among them or within 5% of the \
         tenth's count.\n",
        among(1.0),
        among(0.95)
    )
}
