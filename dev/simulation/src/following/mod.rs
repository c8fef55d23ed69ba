//! One seed's run of following: nobody evicts, entries last an hour, and the database, Redis and the processes all fail.

mod database;

use std::sync::Arc;
use std::time::Duration;

use cacheable_runtime::__private::simulation::{Network, Process, Return};
use cacheable_runtime::{Cache, cacheable};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use self::database::{Connection, Database, ROWS};
use crate::controls::Findings;
use crate::faults::{Blow, server_count, strike};
use crate::world::in_virtual_time;

/// The last one has no connection to the database.
const PROCESSES: usize = 3;
const TASKS: usize = 4;
const MAX_LAG: Duration = Duration::from_secs(2);
/// `MAX_LAG`, and a second for a local copy.
const BOUND: Duration = Duration::from_secs(3);

struct Run {
    network: Network,
    database: Arc<Database>,
    findings: Arc<Mutex<Findings>>,
    tasks: JoinSet<()>,
}

struct Application {
    cache: Cache,
    database: Arc<Database>,
    findings: Arc<Mutex<Findings>>,
    /// What was visible before the last `caught_up` of this process.
    floors: Mutex<[usize; ROWS]>,
}

pub fn simulate(seed: u64, operations: u64) -> Findings {
    in_virtual_time(seed, async move || {
        let (network, servers) = (Network::start(fastrand::u64(..), server_count(seed)), server_count(seed));
        let run = Run { network, database: Arc::default(), findings: Arc::default(), tasks: JoinSet::new() };
        run.until(operations, servers).await
    })
}

fn up_to(millis: u64) -> Duration {
    Duration::from_millis(fastrand::u64(..=millis))
}

impl Run {
    async fn until(mut self, operations: u64, servers: usize) -> Findings {
        let mut processes = Vec::new();
        for place in 0..PROCESSES {
            processes.push(self.start_process(place).await);
        }
        for _ in 0..TASKS {
            self.tasks.spawn(write_for_ever(Arc::clone(&self.database)));
        }
        while self.findings.lock().operations < operations {
            let victim = fastrand::usize(..PROCESSES);
            match fastrand::u8(..16) {
                0 => self.database.rewrite_table(),
                1 => self.database.end_connections(),
                2 => self.database.restart(),
                3 => self.database.lose_stream(),
                4 => {
                    self.database.toggle_publication();
                    sleep(up_to(1000)).await;
                    self.database.toggle_publication();
                }
                5 => {
                    let snapshot = self.network.snapshot(fastrand::usize(..servers));
                    // What follows is then evicted only by new tokens, which the server forgets.
                    let is_stream_lost = fastrand::bool();
                    if is_stream_lost {
                        self.database.end_connections();
                        sleep(up_to(100)).await;
                        self.database.lose_stream();
                    }
                    sleep(up_to(if is_stream_lost { 600 } else { 2000 })).await;
                    let how = if fastrand::u8(..4) == 0 { Return::Restart } else { Return::Failover };
                    self.network.go_back(snapshot, how, Duration::from_millis(400) + up_to(1000));
                }
                _ if strike(&mut fastrand::Rng::new(), servers, &processes[victim]) == Blow::Killed => {
                    processes[victim] = self.start_process(victim).await;
                }
                _ => {}
            }
            self.findings.lock().faults += 1;
            sleep(up_to(5000)).await;
            while let Some(ended) = self.tasks.try_join_next() {
                ended.expect("a task without a panic");
            }
        }
        std::mem::take(&mut self.findings.lock())
    }

    async fn start_process(&mut self, place: usize) -> Process {
        let process = Process::start(&self.network);
        let cache = Cache::builder().max_lag(MAX_LAG).simulated(&process).await;
        let (database, findings) = (Arc::clone(&self.database), Arc::clone(&self.findings));
        if place + 1 < PROCESSES {
            cache.start_follower::<Connection>(Arc::clone(&database));
        }
        let application = Arc::new(Application { cache, database, findings, floors: Mutex::default() });
        for _ in 0..TASKS {
            self.tasks.spawn(process.clone().run(Arc::clone(&application).read_for_ever()));
        }
        process
    }
}

/// Rows are written so seldom that a missed eviction outlasts the bound.
async fn write_for_ever(database: Arc<Database>) {
    loop {
        let until_commit = up_to(if fastrand::u8(..4) == 0 { 4000 } else { 5 });
        database.update(fastrand::usize(..ROWS), until_commit, up_to(if fastrand::bool() { 100 } else { 1 })).await;
        sleep(up_to(600)).await;
    }
}

/// Each gives a version, and the call whose body read it.
impl Application {
    #[cacheable(key = "row:<id>", ttl = "1h", sync = true, reads = [items(id = id)], cache = self.cache, ignore(call))]
    async fn row(&self, id: usize, call: u64) -> (usize, u64) {
        self.select(id, call).await
    }

    #[cacheable(key = "copy:<id>", ttl = "1h", local = "1h", reads = [items(id = id)], cache = self.cache, ignore(call))]
    async fn copy(&self, id: usize, call: u64) -> (usize, u64) {
        self.select(id, call).await
    }

    #[cacheable(key = "scan:<id>", ttl = "1h", reads = [items], cache = self.cache, ignore(call))]
    async fn scan(&self, id: usize, call: u64) -> (usize, u64) {
        self.select(id, call).await
    }

    #[cacheable(key = "page:<id>", ttl = "1h", local = "1h", cache = self.cache, ignore(call))]
    async fn page(&self, id: usize, call: u64) -> (usize, u64) {
        self.row(id, call).await
    }

    async fn select(&self, id: usize, call: u64) -> (usize, u64) {
        let version = self.database.version(id);
        sleep(up_to(if fastrand::u8(..) < 4 { 500 } else { 5 })).await;
        (version, call)
    }

    async fn read_for_ever(self: Arc<Self>) {
        loop {
            if fastrand::u8(..128) == 0 {
                let visible = self.database.streamed_versions();
                let _ = self.cache.caught_up().await;
                self.floors.lock().iter_mut().zip(visible).for_each(|(floor, version)| *floor = version.max(*floor));
            }
            let (id, call) = (fastrand::usize(..ROWS), fastrand::u64(..));
            let (after_bound, after_wait) =
                (self.database.version_at(id, Instant::now() - BOUND), self.floors.lock()[id]);
            let (function, (version, loaded_by)) = match fastrand::u8(..8) {
                0 => ("scan", self.scan(id, call).await),
                1 | 2 => ("copy", self.copy(id, call).await),
                3 | 4 => ("page", self.page(id, call).await),
                _ => ("row", self.row(id, call).await),
            };
            self.note(
                loaded_by != call,
                [("the bound", after_bound), ("caught_up", after_wait)],
                (function, id, version),
            );
            sleep(up_to(20) + Duration::from_millis(1)).await;
        }
    }

    fn note(&self, is_hit: bool, floors: [(&str, usize); 2], (function, id, version): (&str, usize, usize)) {
        let findings = &mut *self.findings.lock();
        findings.operations += 1;
        findings.hits += u64::from(is_hit);
        for (promise, floor) in floors.into_iter().filter(|(_, floor)| version < *floor) {
            findings.violations.push(format!("after {promise}, {function}({id}) gave {version} and not {floor}"));
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_seed_has_a_violation_and_a_seed_fixes_the_run() {
        let runs = [1, 4, 4].map(|seed| super::simulate(seed, 15_000));
        for findings in &runs {
            assert!(findings.violations.is_empty() && findings.hits > 5000, "{findings:?}");
        }
        assert_eq!(runs[1].hits, runs[2].hits);
    }
}
