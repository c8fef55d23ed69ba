//! An application process that does what a test tells it to.

use std::collections::HashMap;
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use cacheable_runtime::{Cache, Caller, Filter, Monitor, cacheable, cacheable_batch};
use futures_util::future::join_all;
use futures_util::stream;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::file_db::FileDb;
use crate::process::Process;
use crate::{drill, topology};

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Answers with the distinct values that the tasks got.
    Stampede {
        tasks: usize,
        body: Duration,
    },
    /// Answers with the number of ids in the map.
    Batch(Vec<u64>),
    /// Warms ids up from 0, and answers with how many this process loaded.
    Warm(u64),
    /// Reloads row 1 at this interval.
    Schedule(Duration),
    ReadScheduled,
    ReadRefreshing,
    /// Serves the reload queue, with bodies that take this long.
    ServeQueue(Duration),
    ReadQueued,
    ReadLocal,
    Listing(String),
    Stats,
    Drill(drill::Part),
}

/// The worker of this build.
pub fn program() -> PathBuf {
    let mut folder = std::env::current_exe().expect("this program's path");
    folder.pop();
    if folder.ends_with("deps") {
        folder.pop();
    }
    folder.join("worker")
}

/// Starts a worker, and waits until its cache is built. With `has_filter` it keeps a filter from a source.
pub fn start(settings: &Value, folder: &Path, has_filter: bool) -> Process {
    let mut process = Process::converse(&mut Command::new(program()));
    process.ask::<()>(&(settings, folder, has_filter));
    process
}

/// Every body counts itself, and returns the version of its row.
#[derive(Clone)]
struct Rows {
    database: Arc<FileDb>,
    body: Duration,
}

type Answer = Result<Option<u64>, Infallible>;

impl Rows {
    async fn query(&self, id: u64) -> Answer {
        let version = self.database.version(id.min(2));
        self.database.commit(FileDb::LOADS);
        tokio::time::sleep(self.body).await;
        Ok(Some(version))
    }

    #[cacheable(key = "user:<id>", sync = true, null_ttl = "5m", jitter = "1..5m")]
    async fn find(&self, id: u64) -> Answer {
        self.query(id).await
    }

    #[cacheable_batch(each = id in ids, key = "user:<id>", sync = true, wait = "50s")]
    async fn find_many(&self, ids: &[u64]) -> Result<HashMap<u64, u64>, Infallible> {
        let loads = join_all(ids.iter().map(|&id| self.query(id))).await;
        Ok(ids.iter().copied().zip(loads.into_iter().flatten().flatten()).collect())
    }

    #[cacheable(key = "scheduled:<id>", ttl = "never")]
    async fn scheduled(&self, id: u64) -> Answer {
        self.query(id).await
    }

    #[cacheable(key = "refreshing:<id>", ttl = "1h", jitter = "0s", refresh_ahead = "10m", background = true)]
    async fn refreshing(&self, id: u64) -> Answer {
        self.query(id).await
    }

    #[cacheable(key = "queued:<id>", fallback = "1h", queue = "rows")]
    async fn queued(&self, id: u64) -> Answer {
        self.query(id).await
    }

    #[cacheable(key = "local:<id>", local = "1h")]
    async fn local(&self, id: u64) -> Answer {
        self.query(id).await
    }
}

/// The worker's `main`.
pub async fn serve() {
    let read_line = || tokio::task::block_in_place(|| std::io::stdin().lines().next().and_then(Result::ok));
    let Some(line) = read_line() else { return };
    let (settings, folder, has_filter): (Value, PathBuf, bool) =
        serde_json::from_str(&line).expect("a worker's set-up");
    let database = Arc::new(FileDb::open(&folder));
    let mut builder = topology::builder(settings).monitor(Monitor::new());
    if has_filter {
        let database = Arc::clone(&database);
        let members = move || {
            database.commit(drill::REBUILDS);
            stream::iter((0..=database.version(drill::CREATED)).map(Ok::<_, Infallible>))
        };
        builder = builder.filter(Filter::bloom("rows", 100_000, 0.001).max_age(drill::LONGEST_LIFE).source(members));
    }
    let cache = builder.build().await.expect("a cache");
    cache.install().expect("the first cache");
    println!("null");
    while let Some(line) = read_line() {
        let order = serde_json::from_str(&line).expect("an order");
        println!("{}", obey(order, &cache, Rows { database: Arc::clone(&database), body: Duration::ZERO }).await);
    }
}

async fn obey(order: Order, cache: &Cache, rows: Rows) -> Value {
    match order {
        Order::Stampede { tasks, body } => {
            let rows = Rows { body, ..rows };
            let calls = vec![rows; tasks].into_iter().map(|rows| tokio::spawn(async move { rows.find(1).await }));
            let mut values: Vec<_> =
                join_all(calls).await.into_iter().map(|call| call.expect("no panic").ok()).collect();
            values.dedup();
            json!(values)
        }
        Order::Batch(ids) => {
            json!(Rows { body: Duration::from_millis(20), ..rows }.find_many(&ids).await.map_or(0, |map| map.len()))
        }
        Order::Warm(count) => {
            let loader = cache.loader("rows", call(rows, async |rows, id| rows.find(id).await)).expect("a loader");
            json!(loader.concurrency(64).warm(0..count).await.progress.loaded)
        }
        Order::Schedule(interval) => {
            let loader = cache.loader("rows", call(rows, async |rows, id| rows.scheduled(id).await)).expect("a loader");
            loader.reload_every(interval, || async { [1] });
            Value::Null
        }
        Order::ServeQueue(body) => {
            cache
                .loader("rows", call(Rows { body, ..rows }, async |rows, id| rows.queued(id).await))
                .expect("a loader")
                .serve_queue();
            Value::Null
        }
        Order::ReadScheduled => json!(rows.scheduled(1).await.ok()),
        Order::ReadRefreshing => json!(rows.refreshing(1).await.ok()),
        Order::ReadQueued => json!(rows.queued(1).await.ok()),
        Order::ReadLocal => json!(rows.local(1).await.ok()),
        Order::Listing(caller) => json!(cache.callers().listing(&caller.parse::<Caller>().expect("a caller"))),
        Order::Stats => json!(cache.stats()),
        Order::Drill(part) => {
            part.play(cache.clone(), rows.database);
            Value::Null
        }
    }
}

fn call<Call>(rows: Rows, function: impl Fn(Rows, u64) -> Call) -> impl Fn(u64) -> Call {
    move |id| function(rows.clone(), id)
}
