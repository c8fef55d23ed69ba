//! One seed's run: its processes, and the faults that strike them.

use std::sync::Arc;
use std::time::Duration;

use cacheable_runtime::__private::simulation::{Network, Process};
use cacheable_runtime::Cache;
use parking_lot::Mutex;
use testkit::drill::history::{Event, Record};
use testkit::drill::workload::Workload;
use testkit::drill::{LEASE, Verdict, checker};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;
use xxhash_rust::xxh3::xxh3_64;

use crate::world::VirtualWorld;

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
    tasks: JoinSet<()>,
}

/// Gives the checker's verdict, and a digest of the history.
pub fn simulate(seed: u64, operations: u64) -> (Verdict, u64) {
    // A new thread, so that nothing thread-local is left from another seed.
    let thread = std::thread::spawn(move || {
        fastrand::seed(seed);
        virtual_runtime().block_on(async { Run::new(seed).until(operations).await })
    });
    let (histories, faults) = thread.join().expect("a run without a panic");
    let mut bytes = Vec::new();
    histories.iter().flatten().for_each(|record| record.write(&mut bytes));
    (Verdict { faults, ..checker::judge(&histories, &[]) }, xxh3_64(&bytes))
}

fn virtual_runtime() -> Runtime {
    Builder::new_current_thread().enable_time().start_paused(true).build().expect("a runtime")
}

impl Run {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(!seed);
        let servers = if seed.is_multiple_of(4) { 1 } else { 3 };
        let network = Network::start(random.u64(..), servers);
        let world = Arc::new(VirtualWorld::starting_now());
        Self { random, network, servers, world, histories: Vec::new(), tasks: JoinSet::new() }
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
            self.strike(&mut processes[victim]).await;
            faults += 1;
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

    async fn strike(&mut self, process: &mut Process) {
        let server = self.random.usize(..self.servers);
        // Either shorter or longer than the time-out, the lease and the life of a heartbeat.
        let longest = if self.random.bool() { 200 } else { 1500 };
        let time = Duration::from_millis(self.random.u64(1..longest));
        match self.random.u8(..8) {
            0 | 1 => process.cut(server, time),
            2 => {
                (0..self.servers).for_each(|server| process.cut(server, time));
                process.drop_messages();
            }
            3 => process.slow_down(server, time),
            4 => process.drop_replies(server, time),
            5 => process.drop_messages(),
            6 => process.pause(time),
            _ => {
                process.kill();
                *process = self.start_process().await;
            }
        }
    }
}
