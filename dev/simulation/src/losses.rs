//! One seed's run of a server that goes back in time, under rows that are seldom written and long cached.
//!
//! In the other workloads every process soon evicts every row again, which would hide a lost eviction.

use std::sync::Arc;
use std::time::Duration;

use cacheable_runtime::__private::simulation::{Network, Process, Return};
use cacheable_runtime::{Cache, cache_evict, cacheable};
use parking_lot::Mutex;
use testkit::drill::workload::World;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::controls::Findings;
use crate::faults::{Blow, server_count, strike};
use crate::world::{VirtualWorld, in_virtual_time};

const PROCESSES: usize = 3;
const ROWS: u64 = 60;
const WRITES: u64 = 20;
/// Longer than the downtime and the wait for replays together.
const READING_TIME: Duration = Duration::from_secs(8);

#[derive(Clone)]
struct Application {
    process: Process,
    cache: Cache,
    world: Arc<VirtualWorld>,
}

/// Repeats the loss until there have been this many operations.
pub fn simulate(seed: u64, operations: u64) -> Findings {
    let mut random = fastrand::Rng::with_seed(seed);
    let findings = Arc::new(Mutex::new(Findings::default()));
    while findings.lock().operations < operations {
        let (seed, findings) = (random.u64(..), Arc::clone(&findings));
        in_virtual_time(seed, async move || lose_writes(server_count(seed), findings).await);
    }
    std::mem::take(&mut findings.lock())
}

async fn lose_writes(servers: usize, findings: Arc<Mutex<Findings>>) {
    let mut random = fastrand::Rng::new();
    let (network, world) = (Network::start(random.u64(..), servers), Arc::new(VirtualWorld::starting_now()));
    let mut applications = Vec::new();
    for _ in 0..PROCESSES {
        applications.push(Application::start(&network, &world).await);
    }
    for id in 0..ROWS {
        applications[random.usize(..PROCESSES)].page(id).await;
    }

    // The writes take either less or more time than a process can replay.
    let snapshot = network.snapshot(random.usize(..servers));
    let longest_pause = if random.u8(..4) == 0 { 2000 } else { 40 };
    for _ in 0..WRITES {
        applications[random.usize(..PROCESSES)].update(random.u64(..ROWS)).await;
        sleep(Duration::from_millis(random.u64(..longest_pause))).await;
    }
    let how = if random.u8(..4) == 0 { Return::Restart } else { Return::Failover };
    let downtime = Duration::from_millis(random.u64(400..1500));
    network.go_back(snapshot, how, downtime);

    let mut readers = JoinSet::new();
    for application in &applications {
        readers.spawn(application.clone().read_for_ever(Arc::clone(&findings)));
    }
    // This makes one process replay late, or never.
    sleep(downtime.mul_f64(random.f64())).await;
    if strike(&mut random, servers, &applications[0].process) == Blow::Killed {
        readers.spawn(Application::start(&network, &world).await.read_for_ever(Arc::clone(&findings)));
    }
    sleep(READING_TIME).await;
    while let Some(ended) = readers.try_join_next() {
        ended.expect("a task without a panic");
    }
    let findings = &mut *findings.lock();
    findings.faults += 2;
    findings.operations += ROWS + WRITES;
}

impl Application {
    async fn start(network: &Network, world: &Arc<VirtualWorld>) -> Self {
        let process = Process::start(network);
        Self { cache: Cache::builder().simulated(&process).await, process, world: Arc::clone(world) }
    }

    #[cacheable(key = "row:<id>", ttl = "1h", sync = true, cache = self.cache)]
    async fn row(&self, id: u64) -> u64 {
        self.world.version(id)
    }

    #[cacheable(key = "page:<id>", ttl = "1h", local = "1h", cache = self.cache)]
    async fn page(&self, id: u64) -> u64 {
        self.row(id).await
    }

    #[cache_evict(key = "row:<id>", cache = self.cache)]
    async fn update(&self, id: u64) {
        self.world.commit(id);
    }

    /// Every write has returned by now, so only the last version is right. A local copy may lag, so `page` starts later.
    async fn read_for_ever(self, findings: Arc<Mutex<Findings>>) {
        let started = tokio::time::Instant::now();
        let read = async {
            loop {
                let id = fastrand::u64(..ROWS);
                let is_nested = fastrand::bool() && started.elapsed() > Duration::from_secs(1);
                let version = if is_nested { self.page(id).await } else { self.row(id).await };
                let last = self.world.version(id);
                findings.lock().operations += 1;
                if version != last {
                    findings.lock().violations.push(format!("after a loss, row {id} gave {version} and not {last}"));
                }
                sleep(Duration::from_millis(fastrand::u64(1..40))).await;
            }
        };
        self.process.clone().run(read).await;
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_seed_has_a_violation() {
        assert_eq!(super::simulate(1, 15_000).violations, [""; 0]);
    }
}
