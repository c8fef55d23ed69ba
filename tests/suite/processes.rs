//! What holds across operating system processes.

use std::time::{Duration, Instant};

use cacheable_runtime::Stats;
use clap::Parser;
use tempfile::TempDir;
use testkit::drill::{self, Plan};
use testkit::file_db::FileDb;
use testkit::process::Process;
use testkit::topology::humanly;
use testkit::wait_for;
use testkit::worker::{self, Order};

use crate::app::App;
use crate::stage::{MINUTE, SECOND, Stage};

run_on!([Single, Cluster, Sentinel]:
    four_processes_of_250_tasks_load_once,
    a_body_of_five_leases_loads_once,
    a_killed_loader_is_replaced_within_a_lease,
);
run_on!([Single, Cluster]:
    overlapping_batches_load_each_id_once,
    four_processes_warm_each_key_once,
    a_queued_reload_survives_its_worker,
);
run_on!([Single]:
    a_schedule_runs_once_an_interval_also_after_a_kill,
    a_refresh_point_is_one_load_also_after_a_kill,
    a_paused_process_serves_no_old_local_copy,
);

/// Long enough that a busy machine does not let a lock lapse.
const LEASE: Duration = Duration::from_millis(1500);

pub struct Fleet {
    pub workers: Vec<Process>,
    database: FileDb,
    _folder: TempDir,
}

impl Fleet {
    pub fn start(stage: &Stage, size: usize, lease: Duration) -> Self {
        let (folder, mut settings) = (TempDir::new().unwrap(), stage.topology.settings());
        settings["lease"] = humanly(lease);
        let workers = (0..size).map(|_| worker::start(&settings, folder.path(), false)).collect();
        Self { workers, database: FileDb::open(folder.path()), _folder: folder }
    }

    /// Gives each worker its order, and only then collects the answers.
    pub fn all<T: serde::de::DeserializeOwned>(&mut self, order: impl Fn(usize) -> Order) -> Vec<T> {
        self.workers.iter_mut().enumerate().for_each(|(index, worker)| worker.send(&order(index)));
        self.workers.iter_mut().map(Process::receive).collect()
    }

    fn loads(&self) -> u64 {
        self.database.version(FileDb::LOADS)
    }

    fn wait_for_loads(&self, loads: u64) {
        wait_for("more loads", || (self.loads() >= loads).then_some(()));
    }
}

async fn four_processes_of_250_tasks_load_once(stage: Stage) {
    let mut fleet = Fleet::start(&stage, 4, 30 * SECOND);
    assert_eq!(fleet.all::<Vec<u64>>(|_| Order::Stampede { tasks: 250, body: SECOND / 5 }), [[0]; 4]);
    assert_eq!(fleet.loads(), 1);
}

async fn a_body_of_five_leases_loads_once(stage: Stage) {
    let mut fleet = Fleet::start(&stage, 3, LEASE);
    assert_eq!(fleet.all::<Vec<u64>>(|_| Order::Stampede { tasks: 10, body: 5 * LEASE }), [[0]; 3]);
    assert_eq!(fleet.loads(), 1);
}

async fn a_killed_loader_is_replaced_within_a_lease(stage: Stage) {
    let mut fleet = Fleet::start(&stage, 2, LEASE);
    fleet.workers[0].send(&Order::Stampede { tasks: 1, body: 10 * MINUTE });
    fleet.wait_for_loads(1);
    fleet.workers[1].send(&Order::Stampede { tasks: 10, body: Duration::ZERO });
    fleet.workers[0].kill();
    assert!(
        stage.keys("t:{*").iter().all(|lock| stage.redis::<i64>(&format!("PTTL {lock}")) <= LEASE.as_millis() as i64)
    );
    assert_eq!(fleet.workers[1].receive::<Vec<u64>>(), [0]);
    // It took the lock over, and did not merely run out of patience.
    assert_eq!((fleet.loads(), fleet.workers[1].ask::<Stats>(&Order::Stats).unlocked_loads), (2, 0));
    assert_eq!(stage.keys("t:{*"), ["t:{user:1}"]);
}

async fn overlapping_batches_load_each_id_once(stage: Stage) {
    let mut fleet = Fleet::start(&stage, 4, 30 * SECOND);
    for round in 0..5 {
        let sizes = fleet.all::<usize>(|index| {
            let first = round * 1000 + index as u64 * 50;
            let mut ids: Vec<u64> = (first..first + 200).collect();
            fastrand::Rng::with_seed(first).shuffle(&mut ids);
            Order::Batch(ids)
        });
        assert_eq!((sizes, fleet.loads()), (vec![200; 4], 350 * (round + 1)));
    }
}

async fn four_processes_warm_each_key_once(stage: Stage) {
    let mut fleet = Fleet::start(&stage, 4, 30 * SECOND);
    for expected in [10_000, 0] {
        assert_eq!(fleet.all::<u64>(|_| Order::Warm(10_000)).iter().sum::<u64>(), expected);
        assert_eq!(fleet.loads(), 10_000);
    }
}

async fn a_queued_reload_survives_its_worker(stage: Stage) {
    let (mut fleet, operator) = (Fleet::start(&stage, 3, LEASE), stage.app().await);
    fleet.workers[0].ask::<u64>(&Order::ReadQueued);
    fleet.database.commit(1);
    operator.cache.expire("queued:1").await.unwrap();
    for _ in 0..5 {
        assert_eq!(fleet.all::<u64>(|_| Order::ReadQueued), [0; 3]);
    }
    assert_eq!((stage.redis("XLEN t:#queue:{rows}"), fleet.loads()), (1, 1));
    fleet.workers[1].ask::<()>(&Order::ServeQueue(10 * MINUTE));
    fleet.wait_for_loads(2);
    fleet.workers[1].kill();
    fleet.workers[2].ask::<()>(&Order::ServeQueue(Duration::ZERO));
    wait_for("the queue to empty", || (stage.redis::<u8>("XLEN t:#queue:{rows}") == 0).then_some(()));
    assert_eq!((fleet.workers[0].ask(&Order::ReadQueued), fleet.loads()), (1, 3));
}

async fn a_schedule_runs_once_an_interval_also_after_a_kill(stage: Stage) {
    const INTERVAL: Duration = Duration::from_millis(400);
    let (mut fleet, started) = (Fleet::start(&stage, 3, LEASE), Instant::now());
    fleet.all::<()>(|_| Order::Schedule(INTERVAL));
    let is_stored = || stage.has_entry("scheduled:1").then_some(());
    wait_for("the first round", is_stored);
    while let Some(_killed) = {
        let (version, loads) = (fleet.database.commit(1), fleet.loads());
        wait_for("three rounds", || {
            let versions = fleet.all::<u64>(|_| Order::ReadScheduled);
            (fleet.loads() >= loads + 3 && versions.iter().all(|&read| read == version)).then_some(())
        });
        assert!(fleet.all::<Stats>(|_| Order::Stats).iter().all(|stats| stats.shared_hits == 0), "no reader waits");
        assert!(u128::from(fleet.loads()) <= 1 + started.elapsed().as_millis() / (INTERVAL.as_millis() - 10));
        (fleet.workers.len() > 1).then(|| fleet.workers.remove(0))
    } {}
    stage.flush();
    wait_for("the dropped key to be restored", is_stored);
}

async fn a_refresh_point_is_one_load_also_after_a_kill(stage: Stage) {
    let (mut fleet, app) = (Fleet::start(&stage, 3, 30 * SECOND), stage.app().await);
    fleet.all::<u64>(|_| Order::ReadRefreshing);
    for round in 1..=4 {
        let (version, loads) = (fleet.database.commit(1), fleet.loads());
        let misses =
            |fleet: &mut Fleet| fleet.all::<Stats>(|_| Order::Stats).iter().map(|stats| stats.misses).sum::<u64>();
        let misses_before = misses(&mut fleet);
        stage.age(&app, "refreshing:1", 55 * MINUTE);
        wait_for("the reload", || {
            fleet.all::<u64>(|_| Order::ReadRefreshing).iter().all(|&read| read == version).then_some(())
        });
        assert_eq!((fleet.loads(), misses(&mut fleet)), (loads + 1, misses_before));
        if round == 2 {
            fleet.workers.remove(0);
        }
    }
}

async fn a_paused_process_serves_no_old_local_copy(stage: Stage) {
    let (mut fleet, App { cache, .. }) = (Fleet::start(&stage, 1, LEASE), stage.app().await);
    let worker = &mut fleet.workers[0];
    wait_for("a local hit", || {
        worker.ask::<u64>(&Order::ReadLocal);
        (worker.ask::<Stats>(&Order::Stats).local_hits > 0).then_some(())
    });
    worker.freeze();
    // The message is lost, so only the heartbeat's age can save the worker.
    stage.server().run::<()>("CLIENT KILL TYPE pubsub");
    fleet.database.commit(1);
    cache.evict("local:1").await.unwrap();
    worker.send(&Order::ReadLocal);
    tokio::time::sleep(SECOND + SECOND / 10).await;
    worker.thaw();
    assert_eq!(worker.receive::<u64>(), 1);
}

#[track_caller]
fn assert_clean(arguments: &str) -> drill::Verdict {
    let verdict = drill::run(&Plan::parse_from(["drill"].into_iter().chain(arguments.split(' '))));
    assert!(verdict.is_clean() && verdict.writes > 100 && verdict.hit_rate > 0.3, "{verdict}");
    verdict
}

/// One after another, since each keeps the machine busy.
#[test]
fn readers_evictors_and_putters_race_without_an_old_read() {
    for topology in ["memory", "single", "cluster", "sentinel"] {
        assert_clean(&format!("--topology {topology} --faults 0 --operations 60000"));
    }
    assert!(assert_clean("--faults 0 --operations 40000 --audit 0.1").audits > 1000);
    assert_eq!(assert_clean("--faults 13").faults, 13);
}
