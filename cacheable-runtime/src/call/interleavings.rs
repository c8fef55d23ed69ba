//! Explores the interleavings of the real read and write paths on an in-memory cache. `shuttle` may switch
//! tasks before each lock of the memory store or the flights, and wherever a task awaits.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use futures_util::FutureExt;
use shuttle::future::{block_on, spawn, yield_now};
use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Config, Runner};

use crate::base::yield_point::IS_EXPLORING;
use crate::call::write::Changes;
use crate::function::Site;
use crate::function::return_type::probe;
use crate::state::Target;
use crate::{Cache, Policy};

fn explore<Scenario: Future<Output = ()> + 'static>(scenario: fn(Arc<World>) -> Scenario) {
    // Never driven, so no `wait` runs out: a lost wake-up shows as a deadlock.
    let timers = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let _entered = timers.enter();
    let run = move || {
        let cache = Cache::builder().local_capacity(1 << 20).isolated();
        block_on(scenario(Arc::new(World {
            cache,
            row: AtomicU64::new(0),
            acknowledged: AtomicU64::new(0),
            loads: AtomicU64::new(0),
        })));
    };
    let mut config = Config::new();
    config.stack_size = 1 << 19;
    config.failure_persistence = shuttle::FailurePersistence::None;
    IS_EXPLORING.set(true);
    Runner::new(RandomScheduler::new_from_seed(1, 3_000), config.clone()).run(run);
    Runner::new(PctScheduler::new_from_seed(2, 3, 3_000), config).run(run);
    IS_EXPLORING.set(false);
}

struct World {
    cache: Cache,
    row: AtomicU64,
    /// The newest version whose write has returned.
    acknowledged: AtomicU64,
    loads: AtomicU64,
}

impl World {
    async fn read(self: Arc<Self>, fails: bool) {
        let oldest = self.acknowledged.load(SeqCst);
        let load = async || {
            self.loads.fetch_add(1, SeqCst);
            let version = self.row.load(SeqCst);
            yield_now().await;
            if fails { Err(()) } else { Ok(Some(version)) }
        };
        match self.cache.get_or_load("row", &Policy::new(), load).await {
            Ok(version) => assert!(version >= Some(oldest), "read {version:?} after {oldest} was acknowledged"),
            Err(()) => assert!(fails, "got another caller's error"),
        }
    }

    async fn evict(self: Arc<Self>) {
        let version = self.row.fetch_add(1, SeqCst) + 1;
        self.cache.evict("row").await.unwrap();
        self.acknowledged.fetch_max(version, SeqCst);
    }

    async fn put(self: Arc<Self>) {
        static SITE: Site = Site::new(|| "put");
        let body = pin!(async {
            yield_now().await;
            let version = self.row.fetch_add(1, SeqCst) + 1;
            yield_now().await;
            version
        });
        let put = probe::<u64>().shape().put(&const { Policy::new() }, "row".into(), &[]);
        let version = put.write(Changes::new(&SITE, Target::explicit(&self.cache)), body, |_, _| ()).await;
        self.acknowledged.fetch_max(version, SeqCst);
    }

    async fn read_twice(self: Arc<Self>) {
        self.clone().read(false).await;
        self.read(false).await;
    }
}

async fn all<const N: usize>(tasks: [shuttle::future::JoinHandle<()>; N]) {
    for task in tasks {
        task.await.unwrap();
    }
}

#[test]
fn concurrent_misses_load_once() {
    explore(|world| async move {
        all([(); 4].map(|()| spawn(world.clone().read(false)))).await;
        assert_eq!(world.loads.load(SeqCst), 1);
    });
}

#[test]
fn no_read_is_older_than_an_eviction_that_returned() {
    explore(|world| async move {
        let writer = world.clone().evict().then({
            let world = world.clone();
            |()| world.read(false)
        });
        all([spawn(world.clone().read_twice()), spawn(world.clone().read_twice()), spawn(writer)]).await;
        world.read(false).await;
    });
}

#[test]
fn racing_puts_and_evictions_leave_the_newest_value_or_none() {
    explore(|world| async move {
        all([
            spawn(world.clone().put()),
            spawn(world.clone().put()),
            spawn(world.clone().evict()),
            spawn(world.clone().read_twice()),
        ])
        .await;
        world.read(false).await;
    });
}

#[test]
fn a_failed_or_dropped_leader_strands_nobody() {
    explore(|world| async move {
        let dropped = world.clone();
        let dropped = async move { dropped.read(false).now_or_never().unwrap_or_default() };
        all([
            spawn(dropped),
            spawn(world.clone().read(true)),
            spawn(world.clone().read(false)),
            spawn(world.clone().read(false)),
        ])
        .await;
        assert!(world.loads.load(SeqCst) <= 3);
    });
}
