//! What each process of the drill or the simulation does. Rows fall into classes, each cached in its own way.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use cacheable_runtime::{Cache, cache_evict, cache_put, cacheable, cacheable_batch};
use parking_lot::Mutex;

use super::CREATED;
use super::history::{Event, Record};

pub const ROWS: u64 = 240;
const CLASSES: u64 = 8;

/// The database and the clock that all processes share.
pub trait World: Send + Sync {
    fn version(&self, row: u64) -> u64;
    /// Gives the version that this commit made.
    fn commit(&self, row: u64) -> u64;
    /// In nanoseconds.
    fn now(&self) -> u64;
}

#[derive(Clone)]
pub struct Workload {
    world: Arc<dyn World>,
    cache: Cache,
    /// How many keys the longest eviction names.
    longest_eviction: u64,
    log: Arc<Mutex<Vec<Record>>>,
}

/// Widens the gaps in which races happen.
async fn dawdle() {
    match fastrand::u8(..100) {
        0 => tokio::time::sleep(Duration::from_millis(fastrand::u64(5..40))).await,
        1..50 => tokio::time::sleep(Duration::from_millis(fastrand::u64(..3))).await,
        _ => tokio::task::yield_now().await,
    }
}

impl Workload {
    pub fn new(world: Arc<dyn World>, cache: Cache, longest_eviction: u64) -> Self {
        Self { world, cache, longest_eviction, log: Arc::default() }
    }

    /// One task's calls. It never ends.
    pub async fn call_for_ever(self, seed: u64) {
        let mut random = fastrand::Rng::with_seed(seed);
        loop {
            self.step(&mut random).await;
            tokio::task::consume_budget().await;
        }
    }

    pub fn record_panic(&self) {
        self.record(Event::Broke, 0, 0, self.world.now());
    }

    async fn select(&self, id: u64) -> u64 {
        let version = self.world.version(id);
        dawdle().await;
        version
    }

    async fn update(&self, id: u64) -> u64 {
        dawdle().await;
        let version = self.world.commit(id);
        dawdle().await;
        version
    }

    #[cacheable(key = "row:<id>", ttl = "5s", sync = true, cache = self.cache)]
    async fn synced(&self, id: u64) -> u64 {
        self.select(id).await
    }

    #[cacheable(key = "row:<id>", ttl = "5s", cache = self.cache)]
    async fn unsynced(&self, id: u64) -> u64 {
        self.select(id).await
    }

    #[cacheable_batch(each = id in ids, key = "row:<id>", ttl = "5s", sync = true, cache = self.cache)]
    async fn many(&self, ids: &[u64]) -> HashMap<u64, u64> {
        let versions = ids.iter().map(|&id| (id, self.world.version(id))).collect();
        dawdle().await;
        versions
    }

    #[cacheable(key = "row:<id>", ttl = "300ms", refresh_ahead = "100ms", fallback = "5s", background = true, cache = self.cache)]
    async fn backed_up(&self, id: u64) -> u64 {
        self.select(id).await
    }

    #[cacheable(key = "row:<id>", ttl = "5s", sync = true, local = "5s", cache = self.cache)]
    async fn local(&self, id: u64) -> u64 {
        self.select(id).await
    }

    #[cacheable(key = "row:<id>", ttl = "5s", sync = true, local = "5s", cache = self.cache)]
    async fn local_arc(&self, id: u64) -> Arc<u64> {
        Arc::new(self.select(id).await)
    }

    #[cacheable(key = "row:<id>", ttl = "5s", sync = true, tags = ["tag:<id>", "all"], cache = self.cache)]
    async fn tagged(&self, id: u64) -> u64 {
        self.select(id).await
    }

    #[cacheable(key = "row:<id>", ttl = "5s", local = "5s", tags = ["tag:<id>"], cache = self.cache)]
    async fn tagged_local(&self, id: u64) -> u64 {
        self.select(id).await
    }

    // A page is built from a card, and that from a row. Writers name only the row.
    #[cacheable(key = "row:<id>", ttl = "2s", local = "2s", tags = ["tag:<id>"], cache = self.cache)]
    async fn nested_row(&self, id: u64) -> u64 {
        self.select(id).await
    }

    #[cacheable(key = "card:<id>", ttl = "2s", sync = true, cache = self.cache)]
    async fn card(&self, id: u64) -> u64 {
        self.nested_row(id).await
    }

    #[cacheable(key = "page:<id>", ttl = "2s", tags = ["pages"], cache = self.cache)]
    async fn page(&self, id: u64) -> u64 {
        let version = self.card(id).await;
        dawdle().await;
        version
    }

    #[cacheable(key = "site:<id>", ttl = "300ms", local = "2s", fallback = "1500ms", cache = self.cache)]
    async fn site(&self, id: u64) -> u64 {
        self.page(id).await
    }

    /// The other keys put time between the commit and the eviction.
    #[cache_evict(key = ["other:<others>", "row:<id>"], cache = self.cache)]
    async fn write_among_others(&self, id: u64, others: Vec<u64>) -> u64 {
        self.update(id).await
    }

    #[cache_put(key = "row:<id>", ttl = "2s", tags = ["tag:<id>"], cache = self.cache)]
    async fn put_nested_row(&self, id: u64) -> u64 {
        self.update(id).await
    }

    #[cacheable(key = "new:<number>", ttl = "5s", null_ttl = "5s", filter = "rows", cache = self.cache)]
    async fn created(&self, number: u64) -> Option<u64> {
        (number <= self.select(CREATED).await).then_some(1)
    }

    #[cache_evict(key = "row:<id>", cache = self.cache)]
    async fn write_and_evict(&self, id: u64) -> u64 {
        self.update(id).await
    }

    #[cache_evict(tags = ["tag:<id>"], cache = self.cache)]
    async fn write_and_evict_tag(&self, id: u64) -> u64 {
        self.update(id).await
    }

    #[cache_put(key = "row:<id>", ttl = "5s", cache = self.cache)]
    async fn put(&self, id: u64) -> u64 {
        self.update(id).await
    }

    /// Inside a transaction, the statement comes well before the commit.
    #[cache_put(key = "row:<id>", ttl = "5s", cache = self.cache)]
    async fn put_uncommitted(&self, id: u64) -> u64 {
        u64::MAX
    }

    #[cache_evict(key = "new:<result>", admit = "rows", cache = self.cache)]
    async fn create(&self) -> u64 {
        self.update(CREATED).await
    }

    fn record(&self, event: Event, row: u64, version: u64, start: u64) {
        self.log.lock().push(Record { event, row: row as u32, version, start, end: self.world.now() });
    }

    fn record_write(&self, row: u64, version: u64, start: u64) {
        let is_delivered = self.cache.stats().pending_changes == 0;
        self.record(if is_delivered { Event::Write } else { Event::OwedWrite }, row, version, start);
    }

    async fn read(&self, id: u64, random: &mut fastrand::Rng) {
        let start = self.world.now();
        let (event, version) = match id % CLASSES {
            0 if random.u8(..8) == 0 => {
                let ids: Vec<u64> = (0..6).map(|_| random.u64(..ROWS / CLASSES) * CLASSES).collect();
                let versions = self.many(&ids).await;
                for id in ids {
                    self.record(
                        if versions.contains_key(&id) { Event::Read } else { Event::Broke },
                        id,
                        versions.get(&id).copied().unwrap_or(0),
                        start,
                    );
                }
                return;
            }
            0 => (Event::Read, self.synced(id).await),
            1 => (Event::Read, self.unsynced(id).await),
            2 => (Event::Read, self.backed_up(id).await),
            3 if id / CLASSES % 2 == 1 => (Event::LocalRead, *self.local_arc(id).await),
            3 => (Event::LocalRead, self.local(id).await),
            4 => (Event::Read, self.tagged(id).await),
            5 => (Event::LocalRead, self.tagged_local(id).await),
            _ => match random.u8(..5) {
                0 => (Event::LocalRead, self.nested_row(id).await),
                4 => (Event::LocalRead, self.site(id).await),
                1 => (Event::Read, self.card(id).await),
                _ => (Event::Read, self.page(id).await),
            },
        };
        self.record(if version == u64::MAX { Event::Broke } else { event }, id, version, start);
    }

    async fn write(&self, id: u64, random: &mut fastrand::Rng) {
        let start = self.world.now();
        let version = match (id % CLASSES, random.u8(..4)) {
            (6, 0) if random.u8(..6) == 0 => self.write_among_others(id, (0..self.longest_eviction).collect()).await,
            (6, 2) => self.put_nested_row(id).await,
            (7, _) => self.write_and_evict_tag(id).await,
            (4 | 5, 0..3) => self.write_and_evict_tag(id).await,
            (0..4, 0) => self.put(id).await,
            (_, 1) => {
                let transaction = async {
                    self.put_uncommitted(id).await;
                    self.update(id).await
                };
                self.cache.deferred(transaction).await
            }
            _ => self.write_and_evict(id).await,
        };
        self.record_write(id, version, start);
    }

    async fn step(&self, random: &mut fastrand::Rng) {
        // A few rows are hot, for races. The rest are written seldom, so that a lost eviction has time to show.
        let id = if random.bool() { random.u64(..2 * CLASSES) } else { random.u64(..ROWS) };
        let start = self.world.now();
        match random.u16(..1000) {
            0 => self.record_write(CREATED + self.create().await, 1, start),
            1..20 => {
                let number = (self.world.version(CREATED) + 2).saturating_sub(random.u64(..8));
                self.record(Event::Read, CREATED + number, self.created(number).await.unwrap_or(0), start);
            }
            20..50 if id < 2 * CLASSES || random.u8(..8) == 0 => self.write(id, random).await,
            _ => self.read(id, random).await,
        }
    }

    /// Hands the log over together with the cache's state, so that no read is kept without it. It never ends.
    pub async fn keep_history(self, interval: Duration, mut keep: impl FnMut(Vec<Record>)) {
        let (mut looked_at, mut outages, mut was_degraded) = (0, 0, false);
        loop {
            let mut calls = std::mem::take(&mut *self.log.lock());
            let start = self.world.now();
            let stats = self.cache.stats();
            let state = |event, start| Record { event, row: 0, version: 0, start, end: self.world.now() };
            let mut records = Vec::new();
            if stats.is_degraded || was_degraded || stats.outages != outages {
                records.push(state(Event::CutOff, looked_at));
            }
            if stats.pending_changes == 0 {
                records.push(state(Event::Settled, start));
            }
            (looked_at, outages, was_degraded) = (start, stats.outages, stats.is_degraded);
            records.append(&mut calls);
            keep(records);
            tokio::time::sleep(interval).await;
        }
    }
}
