//! The servers and processes of a drill, and what can happen to them.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use cacheable_runtime::Stats;
use fastrand::Rng;

use super::history::{self, Event, Record};
use super::witness::Witness;
use super::workload::ROWS;
use super::{LEASE, Part, Plan};
use crate::process::Process;
use crate::proxy::{Mode, Proxy};
use crate::topology::{Kind, Topology, humanly};
use crate::wait_for;
use crate::worker::{self, Order};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Fault {
    FreezeRedis,
    RestartEmpty,
    RestartWithOldData,
    OutOfMemory,
    EvictKeys,
    FlushScripts,
    KillConnections,
    Disconnect,
    Delay,
    Swallow,
    SwallowSubscriber,
    KillProcess,
    PauseProcess,
    KillPrimary,
    KillPrimaryAheadOfReplica,
    SwitchPrimary,
    Reshard,
}

impl Fault {
    pub fn possible_on(kind: Kind) -> Vec<Self> {
        use Fault::*;
        let particular: &[Self] = match kind {
            Kind::Memory => return Vec::new(),
            // Cluster nodes and sentinels give out the servers' own addresses, so only a single server has proxies.
            Kind::Single => &[RestartEmpty, RestartWithOldData, Disconnect, Delay, Swallow, SwallowSubscriber],
            Kind::Sentinel => &[KillPrimary, KillPrimaryAheadOfReplica, SwitchPrimary],
            Kind::Cluster => &[KillPrimary, KillPrimaryAheadOfReplica, SwitchPrimary, Reshard],
        };
        [&[FreezeRedis, OutOfMemory, EvictKeys, FlushScripts, KillConnections, KillProcess, PauseProcess], particular]
            .concat()
    }
}

pub struct Stage<'a> {
    plan: &'a Plan,
    folder: &'a Path,
    pub workers: Vec<Process>,
    /// One for each worker, or none.
    proxies: Vec<Proxy>,
    topology: Topology,
    histories: Vec<PathBuf>,
    witness: Witness,
    /// Of each history.
    counted_records: Vec<u64>,
    operations: u64,
}

impl<'a> Stage<'a> {
    pub fn new(plan: &'a Plan, folder: &'a Path) -> Self {
        let topology =
            if plan.faults > 0 { Topology::replicated(plan.topology) } else { Topology::start(plan.topology) };
        let count = if plan.topology == Kind::Memory { 1 } else { plan.processes.max(1) };
        let has_proxies = plan.topology == Kind::Single && plan.faults > 0;
        let proxies = (0..count).filter(|_| has_proxies).map(|_| Proxy::to(topology.servers[0].port())).collect();
        let mut stage = Self {
            plan,
            folder,
            workers: Vec::new(),
            proxies,
            witness: Witness::of(&topology.servers),
            topology,
            histories: Vec::new(),
            counted_records: Vec::new(),
            operations: 0,
        };
        stage.workers = (0..count).map(|index| stage.start_worker(index)).collect();
        stage
    }

    fn start_worker(&mut self, index: usize) -> Process {
        let mut settings = self.topology.settings();
        settings["audit"] = self.plan.audit.into();
        settings["lease"] = humanly(LEASE);
        if self.plan.faults > 0 {
            settings["redis_timeout"] = humanly(Duration::from_millis(250));
        } else if self.plan.audit > 0.0 {
            // An audit takes a write that has not evicted within a lease for a forgotten one.
            settings["lease"] = humanly(LEASE * 5);
        }
        if let Some(proxy) = self.proxies.get(index) {
            settings["redis"] = proxy.url().into();
        }
        let history = self.folder.join(format!("history-{}", self.histories.len()));
        self.histories.push(history.clone());
        let mut worker = worker::start(&settings, self.folder, true);
        let seed = self.plan.seed * 10_000 + self.histories.len() as u64;
        worker.ask::<()>(&Order::Drill(Part { seed, history }));
        worker
    }

    pub fn operations(&mut self) -> u64 {
        self.counted_records.resize(self.histories.len(), 0);
        for (path, counted) in self.histories.iter().zip(&mut self.counted_records) {
            let records = history::read_from(path, *counted);
            *counted += records.len() as u64;
            let is_call = |record: &&Record| !matches!(record.event, Event::Settled | Event::CutOff);
            self.operations += records.iter().filter(is_call).count() as u64;
        }
        self.operations
    }

    pub fn close(mut self) -> (Vec<PathBuf>, Vec<Range<u64>>) {
        self.workers.clear();
        (self.histories, self.witness.losses())
    }

    pub fn strike(&mut self, fault: Fault, random: &mut Rng) {
        let primaries = self.topology.primaries();
        let (victim, worker) = (primaries[random.usize(..primaries.len())], random.usize(..self.workers.len()));
        let span = Duration::from_millis(random.u64(300..1400));
        let server = &mut self.topology.servers[victim];
        match fault {
            Fault::FreezeRedis => {
                server.process.freeze();
                // Beside replicas, a longer freeze would be a failover.
                sleep(if self.topology.kind == Kind::Single { span } else { span.min(Duration::from_millis(500)) });
                server.process.thaw();
            }
            Fault::RestartEmpty => {
                server.process.kill();
                server.forget_saved_data();
                sleep(span);
                server.restart();
            }
            Fault::RestartWithOldData => {
                server.run::<()>("SAVE");
                sleep(span / 10);
                server.process.kill();
                sleep(span);
                server.restart();
            }
            Fault::OutOfMemory => {
                server.run::<()>("CONFIG SET maxmemory 1");
                sleep(span);
                server.run::<()>("CONFIG SET maxmemory 0");
            }
            Fault::EvictKeys => {
                server.run::<()>("CONFIG SET maxmemory-policy allkeys-random");
                for _ in 0..5 {
                    let used: u64 = server.info("used_memory").parse().unwrap_or(0);
                    server.run::<()>(&format!(
                        "CONFIG SET maxmemory {}",
                        used.saturating_sub(random.u64(20_000..200_000)).max(1)
                    ));
                    sleep(span / 5);
                }
                server.run::<()>("CONFIG SET maxmemory 0");
                server.run::<()>("CONFIG SET maxmemory-policy noeviction");
            }
            Fault::FlushScripts => server.run("SCRIPT FLUSH"),
            Fault::KillConnections => {
                server.run(if random.bool() { "CLIENT KILL TYPE normal" } else { "CLIENT KILL TYPE pubsub" })
            }
            Fault::Disconnect => self.through_proxy(worker, Mode::Refuse, span),
            Fault::Delay => self.through_proxy(worker, Mode::Delay(Duration::from_millis(random.u64(20..400))), span),
            Fault::Swallow => self.through_proxy(worker, Mode::Swallow, span * 2),
            Fault::SwallowSubscriber => self.through_proxy(worker, Mode::SwallowSubscribers, span * 2),
            Fault::KillProcess => {
                self.workers[worker].kill();
                self.workers[worker] = self.start_worker(worker);
            }
            Fault::PauseProcess => {
                self.workers[worker].freeze();
                sleep(LEASE + span);
                self.workers[worker].thaw();
            }
            Fault::KillPrimary => self.kill_primary(victim),
            Fault::KillPrimaryAheadOfReplica => {
                let replica = self.topology.replica_of(victim);
                // With a password that its primary does not know, it cannot connect again.
                self.topology.servers[replica].run::<()>("CONFIG SET masterauth wrong");
                self.topology.servers[replica].run::<()>("CLIENT KILL TYPE master");
                sleep(span);
                self.kill_primary(victim);
                self.topology.servers[replica].run::<()>("CONFIG SET masterauth ");
                // A sentinel saves the settings of the replica that it promotes.
                self.topology.servers[replica].run::<()>("CONFIG REWRITE");
            }
            Fault::SwitchPrimary => self.switch_primary(&primaries),
            Fault::Reshard => {
                for _ in 0..6 {
                    let row = if random.bool() { random.u64(..12) } else { random.u64(..ROWS) };
                    let key = format!("t:{{{}:{row}}}", if row % 6 > 3 && random.bool() { "tag" } else { "row" });
                    self.topology.move_slot_of(&key, || sleep(span / 20));
                }
            }
        }
        self.topology.wait_until_settled();
        self.wait_until_recovered();
        sleep(Duration::from_millis(random.u64(200..700)));
    }

    fn through_proxy(&self, worker: usize, mode: Mode, span: Duration) {
        let proxy = &self.proxies[worker];
        if mode == Mode::Refuse {
            proxy.disconnect()
        } else {
            proxy.set(mode)
        }
        sleep(span);
        proxy.set(Mode::Pass);
    }

    /// Brings it back once its replica has taken over.
    fn kill_primary(&mut self, victim: usize) {
        let count = self.topology.primaries().len();
        self.topology.servers[victim].process.kill();
        wait_for("a failover", || (self.topology.primaries().len() == count).then_some(()));
        self.wait_until_recovered();
        self.topology.servers[victim].restart();
    }

    /// A failover on request, in which the old primary lives on.
    fn switch_primary(&self, primaries: &[usize]) {
        let topology = &self.topology;
        let replica = (0..topology.servers.len()).find(|index| !primaries.contains(index)).expect("a replica");
        let ask = || match topology.kind {
            Kind::Sentinel => topology.sentinels[0].try_run::<()>(&["SENTINEL", "FAILOVER", "main"]).ok(),
            _ => topology.servers[replica].try_run::<()>(&["CLUSTER", "FAILOVER"]).ok(),
        };
        let mut asked_at: Option<Instant> = None;
        wait_for("the switch", || {
            if topology.primaries().contains(&replica) {
                return Some(());
            }
            // A Cluster gives up after 5 s, as when it refuses to vote on one shard twice in a row.
            if asked_at.is_none_or(|asked_at| asked_at.elapsed() > Duration::from_secs(6)) {
                asked_at = ask().map(|()| Instant::now());
            }
            None
        });
    }

    fn wait_until_recovered(&mut self) {
        for worker in &mut self.workers {
            wait_for("a process to recover", || {
                let stats: Stats = worker.ask(&Order::Stats);
                (!stats.is_degraded && stats.is_subscribed && stats.pending_changes == 0).then_some(())
            });
        }
    }
}
