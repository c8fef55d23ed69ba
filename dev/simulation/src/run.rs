//! One seed's run of the drill's workload.

use std::sync::Arc;
use std::time::Duration;

use cacheable_runtime::__private::simulation::{Network, Process, Return, Snapshot};
use cacheable_runtime::Cache;
use parking_lot::Mutex;
use testkit::drill::history::{Event, Record};
use testkit::drill::workload::Workload;
use testkit::drill::{LEASE, Verdict, checker};
use tokio::task::JoinSet;
use xxhash_rust::xxh3::xxh3_64;

use crate::faults::{Blow, server_count, strike};
use crate::world::{VirtualWorld, in_virtual_time};

const PROCESSES: usize = 3;
/// Few, so that a run covers many TTLs of virtual time.
const TASKS: usize = 8;
const LONGEST_EVICTION: u64 = 10;
const HISTORY_INTERVAL: Duration = Duration::from_millis(25);
/// No operation at all in this many rounds of faults means that every call hangs.
const MAX_IDLE_ROUNDS: u32 = 200;

type History = Arc<Mutex<Vec<Record>>>;

struct Run {
    random: fastrand::Rng,
    network: Network,
    servers: usize,
    world: Arc<VirtualWorld>,
    histories: Vec<History>,
    /// Data that a server may yet go back to.
    snapshot: Option<Snapshot>,
    tasks: JoinSet<()>,
}

/// Gives the checker's verdict, and a digest of the history.
pub fn simulate(seed: u64, operations: u64) -> (Verdict, u64) {
    let (histories, faults) = in_virtual_time(seed, async move || Run::new(seed).until(operations).await);
    let mut bytes = Vec::new();
    histories.iter().flatten().for_each(|record| record.write(&mut bytes));
    (Verdict { faults, ..checker::judge(&histories, &[]) }, xxh3_64(&bytes))
}

impl Run {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(!seed);
        let servers = server_count(seed);
        let network = Network::start(random.u64(..), servers);
        let world = Arc::new(VirtualWorld::starting_now());
        Self { random, network, servers, world, histories: Vec::new(), snapshot: None, tasks: JoinSet::new() }
    }

    /// Gives each process's history, and the number of faults.
    async fn until(mut self, operations: u64) -> (Vec<Vec<Record>>, usize) {
        let mut processes = Vec::new();
        for _ in 0..PROCESSES {
            processes.push(self.start_process().await);
        }
        let (mut faults, mut done, mut idle_rounds) = (0, 0, 0);
        while done < operations {
            let victim = self.random.usize(..PROCESSES);
            if strike(&mut self.random, self.servers, &processes[victim]) == Blow::Killed {
                processes[victim] = self.start_process().await;
            }
            faults += 1 + usize::from(self.maybe_go_back().await);
            tokio::time::sleep(Duration::from_millis(self.random.u64(1..1200))).await;
            while let Some(ended) = self.tasks.try_join_next() {
                ended.expect("a task without a panic");
            }
            let before = std::mem::replace(&mut done, self.operations());
            idle_rounds = if done == before { idle_rounds + 1 } else { 0 };
            assert!(idle_rounds < MAX_IDLE_ROUNDS, "every call hangs");
        }
        (self.histories.iter().map(|history| std::mem::take(&mut *history.lock())).collect(), faults)
    }

    /// Takes a snapshot of a server, or makes it go back to one that is from a moment to half a minute old.
    async fn maybe_go_back(&mut self) -> bool {
        let sleep = |millis| tokio::time::sleep(Duration::from_millis(millis));
        if self.snapshot.is_none() && self.random.u8(..24) == 0 {
            self.snapshot = Some(self.network.snapshot(self.random.usize(..self.servers)));
            sleep(self.random.u64(..600)).await;
            if self.random.u8(..3) == 0 {
                return false;
            }
        } else if self.random.u8(..12) != 0 {
            return false;
        }
        let Some(snapshot) = self.snapshot.take() else { return false };
        let how = if self.random.u8(..4) == 0 { Return::Restart } else { Return::Failover };
        let downtime = self.random.u64(400..1500);
        self.network.go_back(snapshot, how, Duration::from_millis(downtime));
        sleep(downtime).await;
        true
    }

    fn operations(&self) -> u64 {
        let is_call = |record: &&Record| !matches!(record.event, Event::Settled | Event::CutOff);
        self.histories.iter().map(|history| history.lock().iter().filter(is_call).count() as u64).sum()
    }

    async fn start_process(&mut self) -> Process {
        let process = Process::start(&self.network);
        let cache = Cache::builder().lease(LEASE).simulated(&process).await;
        let workload = Workload::new(self.world.clone(), cache, LONGEST_EVICTION);
        let history = History::default();
        self.histories.push(Arc::clone(&history));
        let keep = move |records| history.lock().extend(records);
        self.tasks.spawn(process.clone().run(workload.clone().keep_history(HISTORY_INTERVAL, keep)));
        for _ in 0..TASKS {
            self.tasks.spawn(process.clone().run(workload.clone().call_for_ever(self.random.u64(..))));
        }
        process
    }
}
