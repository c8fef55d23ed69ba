//! Hits and misses in Redis, with no local copies.

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use cacheable_runtime::cacheable;
use cached::{AsyncRedisCache, RedisCacheError, concurrent_cached};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use redis::AsyncCommands;
use redis::aio::{ConnectionLike, MultiplexedConnection};

use crate::chart::Bar;
use crate::rounds::{Spread, alternate, median, row, table};
use crate::user::{User, load, loads};
use crate::{Bench, trace};

/// Drawn uniformly, so that two tasks seldom want the same one.
pub const KEYS: u64 = 10_000;
const ROUND: Duration = Duration::from_millis(400);
const PEERS: [&str; 2] = ["cached", "multiplexed GET"];

static URL: OnceLock<String> = OnceLock::new();
static CONNECTION: OnceLock<MultiplexedConnection> = OnceLock::new();

#[cacheable(key = "user:<id>", sync = true)]
async fn ours(id: u64) -> User {
    load(id)
}

#[concurrent_cached(
    ty = "AsyncRedisCache<u64, User>",
    create = r#"{
        let builder = AsyncRedisCache::builder("user").ttl(Duration::from_secs(1800));
        builder.connection_string(URL.wait()).build().await.expect("a connection")
    }"#
)]
async fn try_cached(id: u64) -> Result<User, RedisCacheError> {
    Ok(load(id))
}

async fn cached(id: u64) -> User {
    try_cached(id).await.expect("Redis")
}

/// Cache-aside as one would write it, with no protection.
pub async fn cache_aside(mut connection: impl ConnectionLike + Send + Sync, id: u64) -> User {
    let key = format!("hand:user:{id}");
    if let Some(bytes) = connection.get::<_, Option<Vec<u8>>>(&key).await.expect("Redis") {
        return rmp_serde::from_slice(&bytes).expect("a user");
    }
    let user = load(id);
    connection.set_ex::<_, _, ()>(key, rmp_serde::to_vec_named(&user).expect("bytes"), 1800).await.expect("Redis");
    user
}

fn by_hand(id: u64) -> impl Future<Output = User> {
    cache_aside(CONNECTION.wait().clone(), id)
}

fn connect(bench: &Bench) {
    let client = redis::Client::open(URL.get_or_init(|| bench.server.url()).as_str()).expect("a URL");
    CONNECTION.get_or_init(|| bench.runtime.block_on(client.get_multiplexed_async_connection()).expect("Redis"));
}

pub struct Round {
    pub calls: usize,
    /// Calls a second.
    pub rate: f64,
    p99: Duration,
}

pub fn run<Call>(
    bench: &Bench,
    tasks: usize,
    id: fn() -> u64,
    call: impl Fn(u64) -> Call + Clone + Send + 'static,
) -> Round
where
    Call: Future + Send,
{
    let started = Instant::now();
    let task = |_| {
        let call = call.clone();
        bench.runtime.spawn(async move {
            let (mut times, mut now) = (Vec::new(), Instant::now());
            while now - started < ROUND {
                black_box(call(id()).await);
                let before = std::mem::replace(&mut now, Instant::now());
                times.push(now - before);
            }
            times
        })
    };
    let times = bench.runtime.block_on(join_all((0..tasks).map(task)));
    let elapsed = started.elapsed().as_secs_f64();
    let mut times: Vec<Duration> = times.into_iter().flat_map(|times| times.expect("no panic")).collect();
    times.sort_unstable();
    Round { calls: times.len(), rate: times.len() as f64 / elapsed, p99: times[times.len() * 99 / 100] }
}

pub fn column(results: &[Vec<[f64; 2]>], index: usize) -> Vec<Vec<f64>> {
    results.iter().map(|rounds| rounds.iter().map(|round| round[index]).collect()).collect()
}

pub fn tasks_text(tasks: usize) -> String {
    format!("{tasks} task{}", if tasks == 1 { "" } else { "s" })
}

pub fn hits(bench: &Bench, bars: &mut Vec<Bar>) -> String {
    connect(bench);
    let fill = async |id| drop(tokio::join!(ours(id), cached(id), by_hand(id)));
    bench.runtime.block_on(stream::iter(0..KEYS).for_each_concurrent(64, fill));
    let note = "A value of about 200 bytes, with keys drawn evenly from 10,000.";
    let mut text = table("Redis hits", note, &[&["Case", "Ours, thousand/s"], &PEERS[..]].concat());
    let mut tails = format!("\n| p99, ms | Ours | {} |\n|---|--:|--:|--:|\n", PEERS.join(" | "));
    let (id, loads_before): (fn() -> u64, _) = (|| fastrand::u64(..KEYS), loads());
    let rate_and_tail = |round: Round| [round.rate, round.p99.as_secs_f64() * 1e3];
    for tasks in [1, 64, 512] {
        let results = alternate(
            bench.rounds,
            &[
                &|| rate_and_tail(run(bench, tasks, id, ours)),
                &|| rate_and_tail(run(bench, tasks, id, cached)),
                &|| rate_and_tail(run(bench, tasks, id, by_hand)),
            ],
        );
        let (case, rates) = (tasks_text(tasks), column(&results, 0));
        text += &row(&case, &rates, 1e3);
        let times: String = column(&results, 1).iter().map(|times| format!(" {:.2} |", median(times))).collect();
        tails += &format!("| {case} |{times}\n");
        let bar = |(peer, theirs): (&str, &Vec<f64>)| Bar::new("Redis", &case, peer, Spread::ratio(&rates[0], theirs));
        bars.extend(PEERS.into_iter().zip(&rates[1..]).map(bar));
    }
    assert_eq!(loads(), loads_before, "every call is a hit");
    text + &tails
}

pub fn misses(bench: &Bench) -> String {
    static NEXT: AtomicU64 = AtomicU64::new(KEYS);
    connect(bench);
    let (id, tiers): (fn() -> u64, _) = (|| NEXT.fetch_add(1, Ordering::Relaxed), trace::multi_tier(bench));
    let multi_tier = move |id| trace::through_tiers(Arc::clone(&tiers), id);
    let note = "Every key is new, and the body takes no time. Only ours takes a lock.";
    let mut text = table("Cold misses", note, &["Case", "Ours, thousand/s", "cached", "multi-tier-cache"]);
    for tasks in [1, 64, 512] {
        let results = alternate(
            bench.rounds,
            &[&|| run(bench, tasks, id, ours).rate, &|| run(bench, tasks, id, cached).rate, &|| {
                run(bench, tasks, id, multi_tier.clone()).rate
            }],
        );
        text += &row(&tasks_text(tasks), &results, 1e3);
        bench.server.run::<()>("FLUSHALL");
    }
    text
}
