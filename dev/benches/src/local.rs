//! Hits in the process's own memory.

use std::hint::black_box;
use std::sync::{Arc, Barrier, LazyLock};
use std::time::{Duration, Instant};

use cacheable_runtime::{Cache, Monitor, cacheable};
use cached::{cached, concurrent_cached};
use futures_util::{StreamExt, stream};
use testkit::postgres::{FOLLOWABLE, Postgres};
use testkit::trace::zipf;
use testkit::until;

use crate::chart::Bar;
use crate::rounds::{Spread, alternate, row, table};
use crate::user::{User, load, loads};
use crate::{Bench, builder};

const KEYS: usize = 100_000;
const ROUND: Duration = Duration::from_millis(150);
const PEERS: [&str; 3] = ["moka", "cached by_key", "cached sharded"];

static NAMES: LazyLock<Vec<String>> = LazyLock::new(|| (0..KEYS).map(|id| format!("customer-{id:08}")).collect());

#[cacheable(key = "user:<id>", sync = true, local = "30m")]
async fn ours(id: u64) -> Arc<User> {
    Arc::new(load(id))
}

#[cacheable(key = "name:<name>", sync = true, local = "30m")]
async fn ours_by_name(name: &str) -> Arc<User> {
    Arc::new(load(name.len() as u64))
}

#[cacheable(key = "user:<id>", sync = true, local = "30m", cache = cache)]
async fn ours_in(cache: &Cache, id: u64) -> Arc<User> {
    Arc::new(load(id))
}

#[cacheable(key = "row:<id>", sync = true, local = "30m", reads = users(id = id), cache = cache)]
async fn followed_in(cache: &Cache, id: i64) -> Arc<User> {
    Arc::new(load(id.cast_unsigned()))
}

#[cached(max_size = 200_000, ttl_secs = 1800, sync_writes = "by_key")]
async fn by_key(id: u64) -> Arc<User> {
    Arc::new(load(id))
}

#[cached(max_size = 200_000, ttl_secs = 1800, sync_writes = "by_key", key = "String", convert = { name.to_owned() })]
async fn by_key_by_name(name: &str) -> Arc<User> {
    Arc::new(load(name.len() as u64))
}

#[concurrent_cached(max_size = 200_000, ttl_secs = 1800)]
async fn sharded(id: u64) -> Arc<User> {
    Arc::new(load(id))
}

#[concurrent_cached(max_size = 200_000, ttl_secs = 1800, key = "String", convert = { name.to_owned() })]
async fn sharded_by_name(name: &str) -> Arc<User> {
    Arc::new(load(name.len() as u64))
}

fn moka<K: std::hash::Hash + Eq + Send + Sync + 'static>() -> moka::future::Cache<K, Arc<User>> {
    moka::future::Cache::builder().max_capacity(200_000).time_to_live(Duration::from_secs(1800)).build()
}

/// Gives a measurement of hits a second, after loading every key.
fn contender<Call: Future<Output = Arc<User>>>(
    bench: &Bench,
    call: impl Fn(u32) -> Call + Sync,
) -> impl Fn(&[u32], usize) -> f64 {
    bench.runtime.block_on(stream::iter(0..KEYS as u32).for_each_concurrent(256, async |id| drop(call(id).await)));
    move |keys, threads| {
        let (start, loads_before) = (Barrier::new(threads), loads());
        let hit = async |thread: usize| {
            start.wait();
            let (started, mut calls) = (Instant::now(), 0);
            for chunk in keys.chunks(4096).cycle().skip(thread * 100).take_while(|_| started.elapsed() < ROUND) {
                for &id in chunk {
                    black_box(call(black_box(id)).await);
                }
                calls += chunk.len();
            }
            calls as f64 / started.elapsed().as_secs_f64()
        };
        let rate = std::thread::scope(|scope| {
            let (runtime, hit) = (&bench.runtime, &hit);
            let threads: Vec<_> =
                (0..threads).map(|thread| scope.spawn(move || runtime.block_on(hit(thread)))).collect();
            threads.into_iter().map(|thread| thread.join().expect("no panic")).sum()
        });
        assert_eq!(loads(), loads_before, "every call is a hit");
        rate
    }
}

type Contender<'a> = &'a dyn Fn(&[u32], usize) -> f64;

/// Each workload's name, and the contenders' rates in it.
fn compare<const N: usize>(bench: &Bench, contenders: [Contender<'_>; N]) -> Vec<(String, Vec<Vec<f64>>)> {
    let mut results = Vec::new();
    for (workload, keys) in [("one hot key", vec![7; 4096]), ("Zipf", zipf(KEYS, 1 << 20, 1))] {
        for (threads, name) in [(1, "1 thread"), (2, "2 threads")] {
            let runs = contenders.map(|contender| (contender, &keys)).map(|(run, keys)| move || run(keys, threads));
            let rates = alternate(bench.rounds, &runs.each_ref().map(|run| run as &dyn Fn() -> f64));
            results.push((format!("{workload}, {name}"), rates));
        }
    }
    results
}

pub fn hits(bench: &Bench, bars: &mut Vec<Bar>) -> String {
    let note = "An `Arc<User>` through the attribute, with `sync = true`, counters on and Redis connected. Zipf is over \
                100,000 keys.";
    let mut text = table("Local hits", note, &[&["Case", "Ours, million/s"], &PEERS[..]].concat());
    let (numbers, names, name) = (moka::<u64>(), moka::<String>(), |id: u32| NAMES[id as usize].as_str());
    let by_number: [Contender<'_>; 4] = [
        &contender(bench, |id| ours(id.into())),
        &contender(bench, |id| numbers.get_with(id.into(), async move { Arc::new(load(id.into())) })),
        &contender(bench, |id| by_key(id.into())),
        &contender(bench, |id| sharded(id.into())),
    ];
    for (case, rates) in compare(bench, by_number) {
        text += &row(&format!("integer, {case}"), &rates, 1e6);
        let bar = |(peer, theirs): (&str, &Vec<f64>)| Bar::new("Local", &case, peer, Spread::ratio(&rates[0], theirs));
        bars.extend(PEERS.into_iter().zip(&rates[1..]).map(bar));
    }
    let by_name: [Contender<'_>; 4] = [
        &contender(bench, |id| ours_by_name(name(id))),
        &contender(bench, |id| names.get_with_by_ref(name(id), async move { Arc::new(load(id.into())) })),
        &contender(bench, |id| by_key_by_name(name(id))),
        &contender(bench, |id| sharded_by_name(name(id))),
    ];
    text.extend(compare(bench, by_name).iter().map(|(case, rates)| row(&format!("string, {case}"), rates, 1e6)));
    assert_eq!(bench.cache.stats().outages, 0);
    text
}

pub fn cost_of_monitor(bench: &Bench) -> String {
    let builder = builder(&bench.server.url(), "monitor").local_capacity(256 << 20);
    let [watched, plain] = [builder.clone().monitor(Monitor::new()), builder]
        .map(|builder| bench.runtime.block_on(builder.build()).expect("a cache"));
    let contenders: [Contender<'_>; 2] =
        [&contender(bench, |id| ours_in(&watched, id.into())), &contender(bench, |id| ours_in(&plain, id.into()))];
    let mut text = table(
        "The monitor's cost",
        "Local hits with integer keys, while hot keys are sampled.",
        &["Case", "With it, million/s", "Against without"],
    );
    text.extend(compare(bench, contenders).iter().map(|(case, rates)| row(case, rates, 1e6)));
    text
}

pub fn cost_of_reads(bench: &Bench) -> String {
    let postgres = Postgres::with(FOLLOWABLE);
    postgres.sql("CREATE TABLE users (id int8 PRIMARY KEY); CREATE PUBLICATION cacheable FOR TABLE users");
    let builder = builder(&bench.server.url(), "reads").local_capacity(512 << 20).follow(postgres.url());
    let cache = bench.runtime.block_on(builder.build()).expect("a cache");
    bench.runtime.block_on(until("it is followed", async || {
        followed_in(&cache, -1).await;
        cache.stats().local_hits > 0
    }));
    let contenders: [Contender<'_>; 2] =
        [&contender(bench, |id| followed_in(&cache, id.into())), &contender(bench, |id| ours_in(&cache, id.into()))];
    let note = "Local hits with integer keys, of a function that reads one row.";
    let mut text = table("The cost of `reads`", note, &["Case", "With it, million/s", "Against without"]);
    text.extend(compare(bench, contenders).iter().map(|(case, rates)| row(case, rates, 1e6)));
    bench.runtime.block_on(cache.shutdown()).expect("a shutdown");
    text
}
