//! The servers and processes of one run, and what happens to them.

use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use cacheable_runtime::Stats;
use serde_json::Value;
use testkit::postgres::{FOLLOWABLE, Postgres};
use testkit::process::Process;
use testkit::topology::{Kind, Topology, builder, humanly};
use testkit::wait_for;
use tokio::runtime::Runtime;

use super::children;
use super::derived::Derived;
use super::pool::Pool;
use super::readers::{ARCHIVED_ROWS, BOUND, MAX_LAG, ROWS, Read, Reader, Tally, policy_showing, schema, view_showing};

const CACHES: u64 = 2;
const TASKS: u64 = 32;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// Commits are streamed, and stay invisible meanwhile.
    HoldStandby,
    KillWriter,
    KillFollower,
    /// It comes back without its latest writes.
    KillRedis,
    KillPostgres,
    DropSlot,
    FreezeFollower,
    /// Each row of another followed table is updated, in batches of one size.
    Backfill,
    /// It writes, and stays open through a change of leader and DDL on its table.
    LongTransaction,
    ReplaceView,
    ReplacePolicyFunction,
}

pub const ALL: [Fault; 11] = [
    Fault::HoldStandby,
    Fault::KillWriter,
    Fault::KillFollower,
    Fault::KillRedis,
    Fault::KillPostgres,
    Fault::DropSlot,
    Fault::FreezeFollower,
    Fault::Backfill,
    Fault::LongTransaction,
    Fault::ReplaceView,
    Fault::ReplacePolicyFunction,
];

pub struct Stage<'a> {
    pub tally: Arc<Tally>,
    writers: Vec<Process>,
    followers: Vec<Process>,
    /// Reads and loads, in the quiet time before each backfill and during it.
    pub quiet: [u64; 2],
    pub backfilling: [u64; 2],
    backfills: i64,
    last_shown: u32,
    readers: Vec<Arc<Reader>>,
    standby: Postgres,
    primary: Postgres,
    topology: Topology,
    settings: Value,
    random: fastrand::Rng,
    runtime: &'a Runtime,
}

impl<'a> Stage<'a> {
    pub fn new(kind: Kind, seed: u64, is_auto: bool, runtime: &'a Runtime) -> anyhow::Result<Self> {
        let (topology, primary) = (Topology::replicated(kind), Postgres::with(FOLLOWABLE));
        primary.sql(&schema());
        let standby = primary.replica(&["wal_retrieve_retry_interval=100ms"]);
        primary.sql("ALTER SYSTEM SET synchronous_standby_names = 'replica'");
        primary.sql("ALTER SYSTEM SET synchronous_commit = remote_apply");
        primary.sql("SELECT pg_reload_conf()");
        let mut settings = topology.settings();
        settings["redis_timeout"] = humanly(Duration::from_millis(250));
        settings["max_lag"] = humanly(MAX_LAG);

        let (tally, mut readers) = (Arc::<Tally>::default(), Vec::new());
        for number in 0..CACHES {
            let cache = runtime.block_on(builder(settings.clone()).build())?;
            let derived =
                if is_auto { Some(runtime.block_on(Derived::connect(&primary.url(), &cache, &tally))?) } else { None };
            let reader =
                Arc::new(Reader { cache, pool: Pool::new(&primary.url(), 4), derived, tally: Arc::clone(&tally) });
            runtime.spawn(Arc::clone(&reader).write_for_ever(seed * CACHES + number));
            readers.push(Arc::clone(&reader));
            for task in 0..TASKS {
                runtime.spawn(Arc::clone(&reader).read_for_ever((seed * CACHES + number) * TASKS + task));
            }
            match number {
                0 => runtime.spawn(reader.witness_for_ever()),
                _ => runtime.spawn(reader.catch_up_for_ever()),
            };
        }
        let followers = (0..2).map(|_| children::start_follower(&settings, &primary.url())).collect();
        let random = fastrand::Rng::with_seed(seed);
        let mut stage = Self {
            tally,
            writers: Vec::new(),
            followers,
            quiet: [0; 2],
            backfilling: [0; 2],
            backfills: 0,
            last_shown: 0,
            readers,
            standby,
            primary,
            topology,
            settings,
            random,
            runtime,
        };
        stage.writers = (0..2).map(|_| stage.start_writer()).collect();
        stage.wait_until_recovered();
        sleep(BOUND);
        Ok(stage)
    }

    fn start_writer(&mut self) -> Process {
        children::start(&["writer", &self.primary.url(), &self.random.u64(..).to_string()])
    }

    fn leader(&mut self) -> usize {
        wait_for("a leader", || self.followers.iter_mut().position(|follower| follower.ask::<Stats>(&()).is_follower))
    }

    pub fn strike(&mut self, fault: Fault) {
        let span = Duration::from_millis(self.random.u64(300..1500));
        match fault {
            Fault::HoldStandby => {
                self.standby.sql("SELECT pg_wal_replay_pause()");
                sleep(span);
                self.standby.sql("SELECT pg_wal_replay_resume()");
            }
            Fault::KillWriter => {
                // It dies between its commit and the answer.
                self.standby.sql("SELECT pg_wal_replay_pause()");
                sleep(span / 4);
                self.writers = (0..2).map(|_| self.start_writer()).collect();
                self.standby.sql("SELECT pg_wal_replay_resume()");
            }
            Fault::KillFollower => {
                // Sometimes there is none for longer than the bound.
                self.followers.clear();
                sleep(span * 3);
                self.followers =
                    (0..2).map(|_| children::start_follower(&self.settings, &self.primary.url())).collect();
            }
            Fault::KillRedis => self.kill_redis(span * 3),
            Fault::KillPostgres => {
                self.primary.crash();
                sleep(span);
                self.primary.restart();
            }
            Fault::DropSlot => {
                let leader = self.leader();
                self.followers.iter_mut().for_each(Process::freeze);
                self.followers[leader].kill();
                sleep(span);
                let drop = "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots;
                    SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots";
                wait_for("the slot to be free", || self.primary.try_sql(drop).ok());
                self.followers.iter_mut().for_each(Process::thaw);
                self.followers[leader] = children::start_follower(&self.settings, &self.primary.url());
            }
            Fault::FreezeFollower => {
                let leader = self.leader();
                self.followers[leader].freeze();
                sleep(span * 4);
                self.followers[leader].thaw();
            }
            Fault::Backfill => self.backfill(),
            Fault::LongTransaction => self.long_transaction(span),
            Fault::ReplaceView | Fault::ReplacePolicyFunction => {
                self.last_shown += 1;
                let showing = if matches!(fault, Fault::ReplaceView) { view_showing } else { policy_showing };
                self.primary.sql(&showing(self.last_shown));
                // Before the next fault can evict it for another reason.
                sleep(BOUND);
            }
        }
        self.wait_until_recovered();
        sleep(Duration::from_millis(self.random.u64(1000..2000)));
    }

    fn backfill(&mut self) {
        let samples: Vec<i64> = (0..50).map(|_| self.random.i64(1..=ARCHIVED_ROWS)).collect();
        let read_samples = |least: i64| {
            for (reader, &id) in self.readers.iter().flat_map(|reader| samples.iter().map(move |id| (reader, id))) {
                let version = wait_for("the database", || self.runtime.block_on(reader.read(Read::Archived(id))).ok());
                reader.judge(version, least, || format!("after a backfill: archived row {id}"));
            }
        };
        read_samples(0);
        // The cache refills after the last fault.
        sleep(BOUND);
        let before_quiet = self.tally.reads_and_loads();
        sleep(BOUND);
        let before = self.tally.reads_and_loads();
        let size = [5000, 100, 1000, 20_000][self.backfills as usize % 4];
        let batch =
            |start| format!("UPDATE archive SET version = version + 1 WHERE id > {start} AND id <= {start} + {size};");
        let errors = self.primary.script(&(0..ARCHIVED_ROWS).step_by(size).map(batch).collect::<String>());
        assert_eq!(errors, "");
        self.wait_until_recovered();
        let after = self.tally.reads_and_loads();
        read_samples(self.backfills + 1);
        self.backfills += 1;
        for count in 0..2 {
            self.quiet[count] += before[count] - before_quiet[count];
            self.backfilling[count] += after[count] - before[count];
        }
    }

    fn long_transaction(&mut self, span: Duration) {
        let writer = Pool::new(&self.primary.url(), 1);
        let run = |statement: &str| drop(self.runtime.block_on(writer.rows(statement)).expect("a database that runs"));
        run("BEGIN");
        run(&format!("UPDATE items SET version = version + 1 WHERE id = {}", self.random.i64(0..ROWS)));
        run("UPDATE links SET item = item");
        // This gives the table a new token, and takes no lock on it.
        self.primary
            .sql(&format!("CREATE OR REPLACE VIEW of_items AS SELECT {} AS n FROM items", self.random.i32(0..)));
        self.followers = (0..2).map(|_| children::start_follower(&self.settings, &self.primary.url())).collect();
        sleep(BOUND + span);
        run("COMMIT");
    }

    /// The writes of the last `lost` are gone afterwards.
    fn kill_redis(&mut self, lost: Duration) {
        let primaries = self.topology.primaries();
        let victim = primaries[self.random.usize(..primaries.len())];
        if self.topology.kind == Kind::Single {
            self.topology.servers[victim].run::<()>("SAVE");
            sleep(lost);
            return self.topology.servers[victim].restart();
        }
        let replica = self.topology.replica_of(victim);
        // With a password that its primary does not know, it cannot connect again.
        self.topology.servers[replica].run::<()>("CONFIG SET masterauth wrong");
        self.topology.servers[replica].run::<()>("CLIENT KILL TYPE master");
        sleep(lost);
        self.topology.servers[victim].process.kill();
        wait_for("a failover", || (self.topology.primaries().len() == primaries.len()).then_some(()));
        self.topology.servers[replica].run::<()>("CONFIG SET masterauth ");
        self.topology.servers[replica].run::<()>("CONFIG REWRITE");
        self.wait_until_recovered();
        self.topology.servers[victim].restart();
        self.topology.wait_until_settled();
    }

    fn wait_until_recovered(&self) {
        for reader in &self.readers {
            wait_for("the follower to catch up", || self.runtime.block_on(reader.cache.caught_up()).ok());
        }
    }

    /// Goes on reading until an entry that the last fault left stale would show.
    pub fn finish(mut self) -> Arc<Tally> {
        self.writers.clear();
        sleep(BOUND + Duration::from_secs(1));
        self.tally
    }
}
