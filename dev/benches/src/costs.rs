//! What protection costs: misses, writes and tags, beside cache-aside that has none.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use amalgam::provider::{MessagePackSerializer, RedisBackplane, RedisDistributedCache, RedisDistributedLocker};
use cacheable_runtime::{Cache, cache_evict, cacheable};
use futures_util::{StreamExt, stream};
use redis::AsyncCommands;
use redis::aio::ConnectionLike;
use testkit::topology::{Kind, Topology};

use crate::Bench;
use crate::remote::{KEYS, cache_aside, column, run, tasks_text};
use crate::rounds::{Spread, alternate, median, table};
use crate::user::{User, load};

/// Of a user's two tags, one is shared with a hundredth of all users, and the other is its own.
const TEAMS: u64 = 100;

#[derive(Clone, Copy, PartialEq)]
enum Work {
    Misses,
    Writes,
    TaggedHits,
    TaggedMisses,
}

const CASES: [(&str, Work, &[usize]); 4] = [
    ("Cold misses", Work::Misses, &[1, 64, 512]),
    ("10% writes", Work::Writes, &[64, 512]),
    ("Hits with two tags", Work::TaggedHits, &[64]),
    ("Cold misses with two tags", Work::TaggedMisses, &[64]),
];

impl Work {
    fn is_cold(self) -> bool {
        matches!(self, Self::Misses | Self::TaggedMisses)
    }

    fn ids(self) -> fn() -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(KEYS);
        if self.is_cold() { || NEXT.fetch_add(1, Ordering::Relaxed) } else { || fastrand::u64(..KEYS) }
    }

    async fn call(self, contender: &impl Contender, id: u64) {
        match self {
            Self::Writes if fastrand::u8(..10) == 0 => contender.evict(id).await,
            Self::Misses | Self::Writes => drop(std::hint::black_box(contender.read(id).await)),
            Self::TaggedHits | Self::TaggedMisses => drop(std::hint::black_box(contender.read_tagged(id).await)),
        }
    }
}

trait Contender: Sync + 'static {
    fn read(&self, id: u64) -> impl Future<Output = User> + Send;
    fn read_tagged(&self, id: u64) -> impl Future<Output = User> + Send;
    fn evict(&self, id: u64) -> impl Future<Output = ()> + Send;
}

#[cacheable(key = "user:<id>", sync = true, cache = cache)]
async fn read(cache: &Cache, id: u64) -> User {
    load(id)
}

#[cacheable(key = "member:<id>", tags = ["user:<id>", "team:<team>"], ignore(team), sync = true, cache = cache)]
async fn read_tagged(cache: &Cache, id: u64, team: u64) -> User {
    load(id)
}

#[cache_evict(key = "user:<id>", cache = cache)]
async fn evict(cache: &Cache, id: u64) {}

impl Contender for Cache {
    fn read(&self, id: u64) -> impl Future<Output = User> + Send {
        read(self, id)
    }

    fn read_tagged(&self, id: u64) -> impl Future<Output = User> + Send {
        read_tagged(self, id, id % TEAMS)
    }

    fn evict(&self, id: u64) -> impl Future<Output = ()> + Send {
        evict(self, id)
    }
}

struct CacheAside<Connection>(Connection);

impl<Connection: ConnectionLike + Clone + Send + Sync + 'static> Contender for CacheAside<Connection> {
    fn read(&self, id: u64) -> impl Future<Output = User> + Send {
        cache_aside(self.0.clone(), id)
    }

    /// It has no tags.
    fn read_tagged(&self, id: u64) -> impl Future<Output = User> + Send {
        self.read(id)
    }

    async fn evict(&self, id: u64) {
        self.0.clone().del::<_, ()>(format!("hand:user:{id}")).await.expect("Redis");
    }
}

struct Amalgam(amalgam::Cache<User>);

impl Amalgam {
    /// With its Redis lock and backplane. Like ours here, it keeps no local copies.
    async fn connect(url: &str) -> amalgam::Result<Self> {
        let options = amalgam::EntryOptions::new(Duration::from_secs(1800)).with_skip_memory(true, true);
        let builder = amalgam::Cache::builder()
            .default_options(options)
            .distributed(Arc::new(RedisDistributedCache::connect(url).await?))
            .serializer(Arc::new(MessagePackSerializer))
            .backplane(Arc::new(RedisBackplane::connect(url).await?))
            .distributed_locker(Arc::new(RedisDistributedLocker::connect(url).await?));
        builder.try_build_ready().await.map(Self)
    }

    async fn get(&self, key: String, tags: Vec<String>, id: u64) -> User {
        let source =
            amalgam::source::factory(
                move |context| async move { Ok::<_, amalgam::FactoryError>(context.value(load(id))) },
            );
        self.0.get_or_set(key, source).tags(tags).await.expect("Redis")
    }
}

impl Contender for Amalgam {
    fn read(&self, id: u64) -> impl Future<Output = User> + Send {
        self.get(format!("user:{id}"), Vec::new(), id)
    }

    fn read_tagged(&self, id: u64) -> impl Future<Output = User> + Send {
        self.get(format!("member:{id}"), vec![format!("user:{id}"), format!("team:{}", id % TEAMS)], id)
    }

    async fn evict(&self, id: u64) {
        self.0.remove(format!("user:{id}")).await.expect("Redis");
    }
}

/// Tasks need a contender that lives for ever.
fn leak<T>(contender: T) -> &'static T {
    Box::leak(Box::new(contender))
}

struct Arena<'a> {
    bench: &'a Bench,
    topology: Topology,
}

impl Arena<'_> {
    fn redis_seconds(&self) -> f64 {
        let seconds = |server: &testkit::server::Server| {
            ["used_cpu_user", "used_cpu_sys"].map(|field| server.info(field).parse::<f64>().expect("a number"))
        };
        self.topology.servers.iter().flat_map(seconds).sum()
    }

    /// Fills the cache if the work is warm. Gives a round, which measures calls a second and Redis's µs for each.
    fn prepare(&self, contender: &'static impl Contender, work: Work, tasks: usize) -> Box<dyn Fn() -> [f64; 2] + '_> {
        let warm_ids = stream::iter(0..if work.is_cold() { 0 } else { KEYS });
        self.bench.runtime.block_on(warm_ids.for_each_concurrent(64, |id| work.call(contender, id)));
        Box::new(move || {
            let before = self.redis_seconds();
            let round = run(self.bench, tasks, work.ids(), move |id| work.call(contender, id));
            [round.rate, (self.redis_seconds() - before) * 1e6 / round.calls as f64]
        })
    }

    fn rows(&self, cache_aside: &'static impl Contender, amalgam: Option<&'static Amalgam>) -> String {
        let builder = self.topology.builder().prefix("b");
        let ours = leak(self.bench.runtime.block_on(builder.build()).expect("a cache"));
        let mut text = String::new();
        for (name, work, tasks) in
            CASES.iter().flat_map(|&(name, work, all)| all.iter().map(move |&tasks| (name, work, tasks)))
        {
            let mut rounds = vec![self.prepare(ours, work, tasks), self.prepare(cache_aside, work, tasks)];
            rounds.extend(amalgam.map(|amalgam| self.prepare(amalgam, work, tasks)));
            let results = alternate(self.bench.rounds, &rounds.iter().map(Box::as_ref).collect::<Vec<_>>());
            let rates = column(&results, 0);
            let ratios: String =
                rates[1..].iter().map(|theirs| format!(" {} |", Spread::ratio(&rates[0], theirs))).collect();
            let times: Vec<_> = column(&results, 1).iter().map(|times| format!("{:.1}", median(times))).collect();
            text += &format!(
                "| {name}, {} | {:.1} |{ratios} {} |\n",
                tasks_text(tasks),
                median(&rates[0]) / 1e3,
                times.join(" / ")
            );
            self.topology.servers.iter().for_each(|server| server.run("FLUSHALL"));
        }
        self.bench.runtime.block_on(ours.shutdown()).expect("a shutdown");
        text
    }
}

const TIME_COLUMN: &str = "Redis's µs for each call";

pub fn on_one_server(bench: &Bench) -> String {
    let arena = Arena { bench, topology: Topology::start(Kind::Single) };
    let url = arena.topology.servers[0].url();
    let client = redis::Client::open(&*url).expect("a URL");
    let connection = bench.runtime.block_on(client.get_multiplexed_async_connection()).expect("Redis");
    let amalgam = leak(bench.runtime.block_on(Amalgam::connect(&url)).expect("Redis"));
    let note = "The body takes no time. Writes are evictions, on 10,000 keys. Cache-aside takes no lock and has no tags. \
        The last column is Redis's processor time, in the order of the columns before it.";
    let columns = ["Case", "Ours, thousand/s", "Cache-aside", "amalgam-cache", TIME_COLUMN];
    let text =
        table("Misses, writes and tags", note, &columns) + &arena.rows(leak(CacheAside(connection)), Some(amalgam));
    bench.runtime.block_on(amalgam.0.shutdown()).expect("a shutdown");
    text
}

pub fn on_cluster(bench: &Bench) -> String {
    let arena = Arena { bench, topology: Topology::start(Kind::Cluster) };
    let client = redis::cluster::ClusterClient::new([arena.topology.servers[0].url()]).expect("a URL");
    let connection = bench.runtime.block_on(client.get_async_connection()).expect("a Cluster");
    let note = "Three primaries. A command takes keys of one slot only, so few calls can share one. amalgam-cache has no \
        Cluster client.";
    let columns = ["Case", "Ours, thousand/s", "Cache-aside", TIME_COLUMN];
    table("The same on Cluster", note, &columns) + &arena.rows(leak(CacheAside(connection)), None)
}
