//! What one process does.

use std::sync::Arc;
use std::time::Duration;

use cacheable_runtime::__private::admin;
use cacheable_runtime::{Cache, Mode, cache_evict, cacheable, key};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::MAX_HOLD;
use super::ledger::{Ledger, REPLICA_LAG, Row};

const TENANTS: u8 = 3;
const ROWS: u8 = 4;
/// How far a local copy, or a value of degraded mode, may be behind.
const COPY_LAG: Duration = Duration::from_secs(1);
/// How long the old value may outlast a commit that came after its eviction.
const COMMIT_LAG: Duration = Duration::from_secs(1);
/// Servers count in whole milliseconds.
const ROUNDING: Duration = Duration::from_millis(2);

/// The tenant, the version, and the call whose body read it.
type Answer = (u8, usize, u64);

/// Stands for a database's.
struct Transaction;

pub struct Workload {
    cache: Cache,
    ledger: Arc<Mutex<Ledger>>,
    outage_ends: Mutex<Option<Instant>>,
}

/// Every tenant uses the same keys.
impl Workload {
    #[cacheable(key = "row:<row.1>", ttl = "20s", tags = "own:<row.1>", sync = true, ignore(call))]
    async fn row(&self, row: Row, call: u64) -> Answer {
        self.select(row, call).await
    }

    #[cacheable(key = "copy:<row.1>", ttl = "20s", tags = "own:<row.1>", local = "20s", ignore(call))]
    async fn copy(&self, row: Row, call: u64) -> Answer {
        self.select(row, call).await
    }

    #[cacheable(key = "page:<row.1>", ttl = "20s", hot_ttl = "1m", ignore(call))]
    async fn page(&self, row: Row, call: u64) -> Answer {
        self.row(row, call).await
    }

    #[cache_evict(key = ["row:<id>", "copy:<id>"])]
    async fn update_in(&self, _transaction: &Transaction, id: u8) {}

    async fn select(&self, row: Row, call: u64) -> Answer {
        let version = self.ledger.lock().read_replica(row);
        let longest = if fastrand::u8(..) < 8 { 500 } else { 10 };
        sleep(Duration::from_millis(fastrand::u64(..longest))).await;
        (row.0, version, call)
    }
}

impl Workload {
    pub fn new(cache: Cache, ledger: Arc<Mutex<Ledger>>) -> Self {
        // As an application does with its first request.
        drop(cache.namespace(1));
        Self { cache, ledger, outage_ends: Mutex::default() }
    }

    pub fn note_outage(&self, ends: Instant) {
        let mut latest = self.outage_ends.lock();
        *latest = Some(ends).max(*latest);
    }

    /// Tenant 0 has the rows that all share.
    fn cache_of(&self, tenant: u8) -> Cache {
        if tenant == 0 { self.cache.shared() } else { self.cache.namespace(tenant) }
    }

    pub async fn call_for_ever(self: Arc<Self>, seed: u64) {
        let mut random = fastrand::Rng::with_seed(seed);
        loop {
            let row = (random.u8(..TENANTS), random.u8(..ROWS));
            let mode = if random.u8(..6) == 0 { Mode::EvictOnly } else { Mode::Normal };
            match random.u16(..1000) {
                0..3 => self.cache.set_mode(mode),
                3 => drop(admin::set_fleet_mode(&self.cache, mode).await),
                4..20 => self.write(row, &mut random).await,
                20 if random.u8(..4) == 0 => self.write_in_transaction(row, &mut random).await,
                // The tenant's call has left its scope, as a spawned task does.
                21..60 => self.cache.scope(self.read(row, &mut random)).await,
                _ => self.cache_of(row.0).scope(self.read(row, &mut random)).await,
            }
            self.ledger.lock().findings.operations += 1;
            sleep(Duration::from_millis(random.u64(1..20))).await;
        }
    }

    async fn write(&self, row: Row, random: &mut fastrand::Rng) {
        let (own, id) = (self.cache_of(row.0), row.1);
        let cache = match random.u8(..3) {
            0 => self.cache.clone(),
            // Any tenant may change a shared row.
            1 if row.0 == 0 => self.cache_of(random.u8(1..TENANTS)),
            _ => own.clone(),
        };
        let version = self.ledger.lock().commit(row);
        let evicted = match random.u8(..8) {
            0 if row.0 != 0 => own.clear().await,
            0..4 => cache.evict_tag(key!("own:<id>")).await,
            _ => cache.evict_all([key!("row:<id>"), key!("copy:<id>")]).await,
        };
        if evicted.is_ok() {
            self.ledger.lock().note_eviction(row, version, Instant::now());
        }
    }

    async fn write_in_transaction(&self, row: Row, random: &mut fastrand::Rng) {
        let began = Instant::now();
        self.cache_of(row.0).scope(self.update_in(&Transaction, row.1)).await;
        let is_delivered = self.cache.stats().pending_changes == 0;
        sleep(MAX_HOLD.mul_f64(random.f64())).await;
        let mut ledger = self.ledger.lock();
        if is_delivered && began.elapsed() < MAX_HOLD {
            let version = ledger.commit(row);
            ledger.note_eviction(row, version, Instant::now() + COMMIT_LAG);
        }
    }

    async fn read(&self, row: Row, random: &mut fastrand::Rng) {
        let (began, call, kind) = (Instant::now(), random.u64(..), random.u8(..100));
        let must_run_body = kind == 0 || self.cache.mode() == Mode::EvictOnly;
        let (tenant, version, loaded_by) = match kind {
            0 => self.cache.refreshing(self.row(row, call)).await,
            1..40 => self.row(row, call).await,
            40..70 => self.page(row, call).await,
            _ => self.copy(row, call).await,
        };
        let may_be_degraded = self.outage_ends.lock().is_some_and(|ends| began < ends + COPY_LAG);
        let allowance = REPLICA_LAG + ROUNDING + if kind >= 70 || may_be_degraded { COPY_LAG } else { Duration::ZERO };

        let mut ledger = self.ledger.lock();
        ledger.check_read(row, version, began, allowance);
        ledger.findings.hits += u64::from(loaded_by != call);
        ledger.findings.uncached_reads += u64::from(must_run_body);
        if tenant != row.0 {
            ledger.violate(format!("tenant {} got a row of tenant {tenant}", row.0));
        } else if must_run_body && loaded_by != call {
            ledger.violate(format!("a read of {row:?} did not run its body"));
        }
    }

    /// A holder keeps its guard whether it is told or not.
    pub async fn lock_for_ever(self: Arc<Self>, seed: u64) {
        let mut random = fastrand::Rng::with_seed(seed);
        loop {
            let tenant = random.u8(..2);
            let cache = self.cache_of(tenant);
            let guard = match random.bool() {
                true => cache.try_lock("row:0").await.ok().flatten(),
                false => timeout(Duration::from_secs(2), cache.lock("row:0")).await.ok().and_then(Result::ok),
            };
            if let Some(guard) = guard.map(Arc::new) {
                self.ledger.lock().check_lock(tenant, &guard);
                let longest = if random.u8(..4) == 0 { 2000 } else { 50 };
                sleep(Duration::from_millis(random.u64(..longest))).await;
            }
            sleep(Duration::from_millis(random.u64(1..50))).await;
        }
    }
}
