//! One seed's run of the controls: tenants that read from a lagging replica and leave their scope, transactions, modes that
//! change, and locks.

mod ledger;
mod workload;

use std::sync::Arc;
use std::time::Duration;

use cacheable_runtime::__private::simulation::{Network, Process};
use cacheable_runtime::Cache;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

pub use self::ledger::Findings;
use self::ledger::{Ledger, REPLICA_LAG};
use self::workload::Workload;
use crate::faults::{Blow, server_count, strike};
use crate::world::in_virtual_time;

const PROCESSES: usize = 3;
const TASKS: usize = 6;
const LEASE: Duration = Duration::from_millis(600);
const MAX_HOLD: Duration = Duration::from_secs(3);

struct Run {
    random: fastrand::Rng,
    network: Network,
    replica_lag: Duration,
    ledger: Arc<Mutex<Ledger>>,
    tasks: JoinSet<()>,
}

pub fn simulate(seed: u64, operations: u64) -> Findings {
    simulate_with(seed, operations, REPLICA_LAG)
}

/// `replica_lag` is what the caches are told.
fn simulate_with(seed: u64, operations: u64, replica_lag: Duration) -> Findings {
    in_virtual_time(seed, async move || {
        let mut random = fastrand::Rng::with_seed(!seed);
        let network = Network::start(random.u64(..), server_count(seed));
        let run = Run { random, network, replica_lag, ledger: Arc::default(), tasks: JoinSet::new() };
        run.until(operations, server_count(seed)).await
    })
}

impl Run {
    async fn until(mut self, operations: u64, servers: usize) -> Findings {
        let mut processes = Vec::new();
        for _ in 0..PROCESSES {
            processes.push(self.start_process().await);
        }
        while self.ledger.lock().findings.operations < operations {
            let victim = self.random.usize(..PROCESSES);
            let (process, workload) = &processes[victim];
            match strike(&mut self.random, servers, process) {
                Blow::CutOff(time) => workload.note_outage(Instant::now() + time),
                Blow::Hindered => {}
                Blow::Killed => processes[victim] = self.start_process().await,
            }
            self.ledger.lock().findings.faults += 1;
            sleep(Duration::from_millis(self.random.u64(1..1200))).await;
            while let Some(ended) = self.tasks.try_join_next() {
                ended.expect("a task without a panic");
            }
        }
        std::mem::take(&mut self.ledger.lock().findings)
    }

    async fn start_process(&mut self) -> (Process, Arc<Workload>) {
        let process = Process::start(&self.network);
        let cache =
            Cache::builder().lease(LEASE).max_hold(MAX_HOLD).replica_lag(self.replica_lag).simulated(&process).await;
        let workload = Arc::new(Workload::new(cache, Arc::clone(&self.ledger)));
        for _ in 0..TASKS {
            self.tasks.spawn(process.clone().run(Arc::clone(&workload).call_for_ever(self.random.u64(..))));
        }
        self.tasks.spawn(process.clone().run(Arc::clone(&workload).lock_for_ever(self.random.u64(..))));
        (process, workload)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_seed_has_a_violation() {
        for seed in 1..=4 {
            let findings = simulate(seed, 15_000);
            assert_eq!(findings.violations, [""; 0], "seed {seed}");
            let Findings { hits, uncached_reads, locks, .. } = findings;
            assert!(hits > 3000 && uncached_reads > 100 && locks > 20, "seed {seed}: {findings:?}");
        }
    }

    #[test]
    fn without_the_setting_a_replica_leaves_stale_entries() {
        assert!(simulate_with(1, 15_000, Duration::ZERO).violations.iter().any(|text| text.contains("stale")));
    }
}
