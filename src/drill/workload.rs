//! What each process of the drill does. Rows fall into classes, each cached in its own way.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use cacheable_runtime::{Cache, cache_evict, cache_put, cacheable, cacheable_batch};
use parking_lot::Mutex;

use super::history::{Event, Record, now};
use super::{CREATED, Part};
use crate::file_db::FileDb;

pub const ROWS: u64 = 240;
const CLASSES: u64 = 8;
const TASKS: u64 = 24;

#[derive(Clone)]
struct Rows {
    database: Arc<FileDb>,
    cache: Cache,
    log: Arc<Mutex<Vec<u8>>>,
}

/// Widens the gaps in which races happen.
async fn dawdle() {
    match fastrand::u8(..100) {
        0 => tokio::time::sleep(Duration::from_millis(fastrand::u64(5..40))).await,
        1..50 => tokio::time::sleep(Duration::from_millis(fastrand::u64(..3))).await,
        _ => tokio::task::yield_now().await,
    }
}

impl Rows {
    async fn select(&self, id: u64) -> u64 {
        let version = self.database.version(id);
        dawdle().await;
        version
    }

    async fn update(&self, id: u64) -> u64 {
        dawdle().await;
        let version = self.database.commit(id);
        dawdle().await;
        version
    }

    #[cacheable(key = "row:<id>", ttl = "5s", sync = true)]
    async fn synced(&self, id: u64) -> u64 {
        self.select(id).await
    }

    #[cacheable(key = "row:<id>", ttl = "5s")]
    async fn unsynced(&self, id: u64) -> u64 {
        self.select(id).await
    }

    #[cacheable_batch(each = id in ids, key = "row:<id>", ttl = "5s", sync = true)]
    async fn many(&self, ids: &[u64]) -> HashMap<u64, u64> {
        let versions = ids.iter().map(|&id| (id, self.database.version(id))).collect();
        dawdle().await;
        versions
    }

    #[cacheable(key = "row:<id>", ttl = "300ms", refresh_ahead = "100ms", fallback = "5s", background = true)]
    async fn backed_up(&self, id: u64) -> u64 {
        self.select(id).await
    }

    #[cacheable(key = "row:<id>", ttl = "5s", sync = true, local = "5s")]
    async fn local(&self, id: u64) -> u64 {
        self.select(id).await
    }

    #[cacheable(key = "row:<id>", ttl = "5s", sync = true, local = "5s")]
    async fn local_arc(&self, id: u64) -> Arc<u64> {
        Arc::new(self.select(id).await)
    }

    #[cacheable(key = "row:<id>", ttl = "5s", sync = true, tags = ["tag:<id>", "all"])]
    async fn tagged(&self, id: u64) -> u64 {
        self.select(id).await
    }

    #[cacheable(key = "row:<id>", ttl = "5s", local = "5s", tags = ["tag:<id>"])]
    async fn tagged_local(&self, id: u64) -> u64 {
        self.select(id).await
    }

    // A page is built from a card, and that from a row. Together they live no longer than any other entry.
    #[cacheable(key = "row:<id>", ttl = "2s", local = "2s", tags = ["tag:<id>"])]
    async fn nested_row(&self, id: u64) -> u64 {
        self.select(id).await
    }

    #[cacheable(key = "card:<id>", ttl = "2s", sync = true, tags = ["card:<id>"])]
    async fn card(&self, id: u64) -> u64 {
        self.nested_row(id).await
    }

    #[cacheable(key = "page:<id>", ttl = "2s", tags = ["page:<id>"])]
    async fn page(&self, id: u64) -> u64 {
        self.card(id).await
    }

    #[cache_evict(key = ["page:<id>", "card:<id>", "row:<id>"])]
    async fn write_outer_first(&self, id: u64) -> u64 {
        self.update(id).await
    }

    #[cache_evict(key = ["row:<id>", "card:<id>", "page:<id>"])]
    async fn write_inner_first(&self, id: u64) -> u64 {
        self.update(id).await
    }

    #[cache_evict(tags = ["page:<id>", "card:<id>", "tag:<id>"])]
    async fn write_nested_tags(&self, id: u64) -> u64 {
        self.update(id).await
    }

    /// The other keys put time between the eviction of the outer entries and that of the inner one.
    #[cache_evict(key = ["page:<id>", "card:<id>", "other:<others>", "row:<id>"])]
    async fn write_among_others(&self, id: u64, others: Vec<u64>) -> u64 {
        self.update(id).await
    }

    #[cacheable(key = "new:<number>", ttl = "5s", null_ttl = "5s", filter = "rows")]
    async fn created(&self, number: u64) -> Option<u64> {
        (number <= self.select(CREATED).await).then_some(1)
    }

    #[cache_evict(key = "row:<id>")]
    async fn write_and_evict(&self, id: u64) -> u64 {
        self.update(id).await
    }

    #[cache_evict(tags = ["tag:<id>"])]
    async fn write_and_evict_tag(&self, id: u64) -> u64 {
        self.update(id).await
    }

    #[cache_put(key = "row:<id>", ttl = "5s")]
    async fn put(&self, id: u64) -> u64 {
        self.update(id).await
    }

    /// Inside a transaction, the statement comes well before the commit.
    #[cache_put(key = "row:<id>", ttl = "5s")]
    async fn put_uncommitted(&self, id: u64) -> u64 {
        u64::MAX
    }

    #[cache_evict(key = "new:<result>", admit = "rows")]
    async fn create(&self) -> u64 {
        self.update(CREATED).await
    }

    fn record(&self, event: Event, row: u64, version: u64, start: u64) {
        Record { event, row: row as u32, version, start, end: now() }.write(&mut self.log.lock());
    }

    fn record_write(&self, row: u64, version: u64, start: u64) {
        let is_delivered = self.cache.stats().pending_changes == 0;
        self.record(if is_delivered { Event::Write } else { Event::OwedWrite }, row, version, start);
    }

    async fn read(&self, id: u64, random: &mut fastrand::Rng) {
        let start = now();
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
            _ => match random.u8(..4) {
                0 => (Event::LocalRead, self.nested_row(id).await),
                1 => (Event::Read, self.card(id).await),
                _ => (Event::Read, self.page(id).await),
            },
        };
        self.record(if version == u64::MAX { Event::Broke } else { event }, id, version, start);
    }

    async fn write(&self, id: u64, random: &mut fastrand::Rng) {
        let start = now();
        let version = match (id % CLASSES, random.u8(..4)) {
            (6, 0) if random.u8(..6) == 0 => self.write_among_others(id, (0..1000).collect()).await,
            (6, 0..2) => self.write_outer_first(id).await,
            (6, _) => self.write_inner_first(id).await,
            (7, _) => self.write_nested_tags(id).await,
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
        let start = now();
        match random.u16(..1000) {
            0 => self.record_write(CREATED + self.create().await, 1, start),
            1..20 => {
                let number = (self.database.version(CREATED) + 2).saturating_sub(random.u64(..8));
                self.record(Event::Read, CREATED + number, self.created(number).await.unwrap_or(0), start);
            }
            20..50 if id < 2 * CLASSES || random.u8(..8) == 0 => self.write(id, random).await,
            _ => self.read(id, random).await,
        }
    }

    /// Writes the log out together with the cache's state, so that no read is on file without it.
    async fn keep_history(self, mut file: File) {
        let (mut looked_at, mut outages, mut was_degraded) = (0, 0, false);
        loop {
            let mut bytes = std::mem::take(&mut *self.log.lock());
            let start = now();
            let stats = self.cache.stats();
            let mut states = Vec::new();
            if stats.is_degraded || was_degraded || stats.outages != outages {
                Record { event: Event::CutOff, row: 0, version: 0, start: looked_at, end: now() }.write(&mut states);
            }
            if stats.pending_changes == 0 {
                Record { event: Event::Settled, row: 0, version: 0, start, end: now() }.write(&mut states);
            }
            (looked_at, outages, was_degraded) = (start, stats.outages, stats.is_degraded);
            states.append(&mut bytes);
            file.write_all(&states).expect("a writable history");
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }
}

/// Starts the tasks, which run until the process is killed.
pub fn play(part: Part, cache: Cache, database: Arc<FileDb>) {
    let rows = Rows { database, cache, log: Arc::default() };
    let log = Arc::clone(&rows.log);
    std::panic::set_hook(Box::new(move |panic| {
        eprintln!("{panic}");
        Record { event: Event::Broke, row: 0, version: 0, start: now(), end: now() }.write(&mut log.lock());
    }));
    tokio::spawn(rows.clone().keep_history(File::create(part.history).expect("a history file")));
    for task in 0..TASKS {
        let (rows, mut random) = (rows.clone(), fastrand::Rng::with_seed(part.seed * TASKS + task));
        tokio::spawn(async move {
            loop {
                rows.step(&mut random).await;
                tokio::task::consume_budget().await;
            }
        });
    }
}
