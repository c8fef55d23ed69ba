//! The reads, and what they are checked against. A witness notes which versions the database shows, and each note becomes
//! the least that a read may give once the promised time has passed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use cacheable_runtime::{Cache, cacheable};
use parking_lot::{Mutex, RwLock};
use tokio::time::sleep;
use tokio_postgres::Error;

use super::derived::Derived;
use super::pool::Pool;

pub const ROWS: i64 = 500;
pub const GROUPS: i64 = 100;
pub const MAX_LAG: Duration = Duration::from_secs(2);
pub const BOUND: Duration = MAX_LAG.saturating_add(Duration::from_secs(1));
const WITNESS_INTERVAL: Duration = Duration::from_millis(50);
const KINDS: u8 = 4;
pub const ARCHIVED_ROWS: i64 = 200_000;

/// Link `n` points to item `n`. The two views each show a number that only DDL raises, the second through a policy.
pub fn schema() -> String {
    format!(
        "CREATE TABLE items (id int8 PRIMARY KEY, family int8 NOT NULL, version int8 NOT NULL);
         CREATE UNIQUE INDEX by_family ON items (family, id);
         ALTER TABLE items REPLICA IDENTITY USING INDEX by_family;
         CREATE TABLE links (id int8 PRIMARY KEY, item int8);
         INSERT INTO items SELECT n, n % {GROUPS}, 0 FROM generate_series(0, {ROWS} - 1) AS n;
         INSERT INTO links SELECT id, id FROM items;
         CREATE TABLE archive AS SELECT generate_series(1, {ARCHIVED_ROWS})::int8 AS id, 0::int8 AS version;
         ALTER TABLE archive ADD PRIMARY KEY (id);
         CREATE TABLE steps AS SELECT generate_series(0, 999)::int8 AS n;
         {};
         ALTER TABLE steps ENABLE ROW LEVEL SECURITY; CREATE POLICY shown ON steps USING (n <= (SELECT last_step()));
         CREATE ROLE guest; GRANT SELECT ON steps TO guest;
         CREATE VIEW by_policy AS SELECT max(n) FROM steps; ALTER VIEW by_policy OWNER TO guest;
         CREATE PUBLICATION cacheable FOR TABLE items, links, archive, steps",
        [view_showing(0), policy_showing(0)].join(";")
    )
}

pub fn view_showing(number: u32) -> String {
    format!("CREATE OR REPLACE VIEW by_view AS SELECT {number}::int8 AS n FROM steps LIMIT 1")
}

pub fn policy_showing(number: u32) -> String {
    format!("CREATE OR REPLACE FUNCTION last_step() RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN {number}; END'")
}

#[derive(Default)]
pub struct Tally {
    pub reads: AtomicU64,
    pub loads: AtomicU64,
    pub failed_reads: AtomicU64,
    pub barriers: AtomicU64,
    pub violations: AtomicU64,
    pub examples: Mutex<Vec<String>>,
    /// By id, and then for each view: the version that the database showed longer ago than the bound.
    least: RwLock<Arc<Vec<i64>>>,
}

impl Tally {
    pub fn row_updates(&self) -> i64 {
        self.least.read().iter().take(ROWS as usize).sum()
    }

    pub fn reads_and_loads(&self) -> [u64; 2] {
        [&self.reads, &self.loads].map(|count| count.load(Relaxed))
    }
}

#[derive(Clone, Copy)]
pub enum Read {
    Item(i64),
    Copy(i64),
    Link(i64),
    Family(i64),
    View(&'static str),
    Archived(i64),
}

pub struct Reader {
    pub cache: Cache,
    pub pool: Pool,
    /// With `--auto`, it takes the place of the functions here.
    pub derived: Option<Derived>,
    pub tally: Arc<Tally>,
}

impl Reader {
    #[cacheable(key = "item:<id>", reads = [items(id = id)], sync = true, cache = self.cache)]
    async fn item(&self, id: i64) -> Result<i64, Error> {
        self.select(&format!("SELECT version FROM items WHERE id = {id}")).await
    }

    #[cacheable(key = "copy:<id>", reads = [items(id = id)], local = "1h", cache = self.cache)]
    async fn copy(&self, id: i64) -> Result<i64, Error> {
        self.item(id).await
    }

    #[cacheable(key = "family:<family>", reads = [items(family = family)], cache = self.cache)]
    async fn family(&self, family: i64) -> Result<i64, Error> {
        self.select(&format!("SELECT sum(version)::int8 FROM items WHERE family = {family}")).await
    }

    #[cacheable(key = "link:<id>", reads = [links(id = id), items(id = result.0)], cache = self.cache)]
    async fn link(&self, id: i64) -> Result<(i64, i64), Error> {
        Ok((
            id,
            self.select(&format!("SELECT version FROM links JOIN items ON items.id = item WHERE links.id = {id}"))
                .await?,
        ))
    }

    #[cacheable(key = "view:<view>", reads = [steps], cache = self.cache)]
    async fn view(&self, view: &str) -> Result<i64, Error> {
        self.select(&format!("TABLE {view}")).await
    }

    /// The tally leaves it out, so that the share of hits is that of the other tables.
    #[cacheable(key = "archived:<id>", reads = [archive(id = id)], cache = self.cache)]
    async fn archived(&self, id: i64) -> Result<i64, Error> {
        Ok(self.pool.numbers(&format!("SELECT version FROM archive WHERE id = {id}")).await?[0])
    }

    async fn select(&self, query: &str) -> Result<i64, Error> {
        self.tally.loads.fetch_add(1, Relaxed);
        Ok(self.pool.numbers(query).await?[0])
    }

    pub async fn read(&self, read: Read) -> anyhow::Result<i64> {
        if let Some(derived) = &self.derived {
            return Ok(derived.read(read).await?);
        }
        Ok(match read {
            Read::Item(id) => self.item(id).await?,
            Read::Copy(id) => self.copy(id).await?,
            Read::Link(id) => self.link(id).await?.1,
            Read::Family(family) => self.family(family).await?,
            Read::View(view) => self.view(view).await?,
            Read::Archived(id) => self.archived(id).await?,
        })
    }

    async fn check(&self, kind: u8, id: i64, versions: &[i64], promise: &str) {
        let family = id % GROUPS;
        let (read, least) = match kind {
            _ if id >= ROWS => (Read::View(if id == ROWS { "by_view" } else { "by_policy" }), versions[id as usize]),
            0 => (Read::Item(id), versions[id as usize]),
            1 => (Read::Copy(id), versions[id as usize]),
            2 => (Read::Link(id), versions[id as usize]),
            _ => (Read::Family(family), versions[family as usize..ROWS as usize].iter().step_by(GROUPS as usize).sum()),
        };
        let answer = self.read(read).await;
        let Ok(version) = answer else {
            self.tally.failed_reads.fetch_add(1, Relaxed);
            return sleep(WITNESS_INTERVAL).await;
        };
        self.tally.reads.fetch_add(1, Relaxed);
        self.judge(version, least, || format!("{promise}: read {kind} of {id}"));
    }

    pub fn judge(&self, version: i64, least: i64, read: impl FnOnce() -> String) {
        if version < least && self.tally.violations.fetch_add(1, Relaxed) < 10 {
            self.tally.examples.lock().push(format!("{} gave {version}, and not {least}", read()));
        }
    }

    async fn versions(&self) -> Option<Arc<Vec<i64>>> {
        let query = "(SELECT version FROM items ORDER BY id) UNION ALL TABLE by_view UNION ALL TABLE by_policy";
        self.pool.numbers(query).await.ok().map(Arc::new)
    }

    pub async fn read_for_ever(self: Arc<Self>, seed: u64) {
        let mut random = fastrand::Rng::with_seed(seed);
        loop {
            let least = Arc::clone(&self.tally.least.read());
            if !least.is_empty() {
                self.check(random.u8(..KINDS), random.i64(0..ROWS + 2), &least, "past the bound").await;
            }
            sleep(Duration::from_millis(1)).await;
        }
    }

    /// After `caught_up`, there is no time to pass, even if it has failed. It does not cover DDL.
    pub async fn catch_up_for_ever(self: Arc<Self>) {
        let mut earlier: Arc<Vec<i64>> = Arc::default();
        loop {
            if let Some(versions) = self.versions().await {
                let _ = self.cache.caught_up().await;
                for (id, _) in (0..ROWS).zip(versions.iter().zip(&*earlier)).filter(|(_, (new, old))| new != old) {
                    self.check(fastrand::u8(..KINDS), id, &versions, "after caught_up").await;
                    self.tally.barriers.fetch_add(1, Relaxed);
                }
                earlier = versions;
            }
            sleep(WITNESS_INTERVAL).await;
        }
    }

    /// A write through the pool is seen at once, whatever has become of the follower.
    pub async fn write_for_ever(self: Arc<Self>, seed: u64) {
        let (Some(derived), mut random) = (&self.derived, fastrand::Rng::with_seed(seed)) else { return };
        loop {
            let (id, mut versions) = (random.i64(0..ROWS), vec![0; ROWS as usize]);
            if let Ok(version) = derived.raise(id).await {
                versions[id as usize] = version;
                self.check(random.u8(..KINDS), id, &versions, "after its own write").await;
                self.tally.barriers.fetch_add(1, Relaxed);
            }
            sleep(WITNESS_INTERVAL).await;
        }
    }

    pub async fn witness_for_ever(self: Arc<Self>) {
        loop {
            if let Some(versions) = self.versions().await {
                let tally = Arc::clone(&self.tally);
                tokio::spawn(async move {
                    sleep(BOUND).await;
                    *tally.least.write() = versions;
                });
            }
            sleep(WITNESS_INTERVAL).await;
        }
    }
}
