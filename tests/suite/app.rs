//! A small application: a database whose loads a test can count, hold and fail, and the usual functions.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::Arc;

use cacheable_runtime::{Cache, Loader, cache_evict, cache_put, cacheable};
use futures_util::future::join_all;
use parking_lot::Mutex;
use testkit::until;
use tokio::sync::watch;
use tokio::task::JoinHandle;

/// Ids below this start at version 1, and the rest are absent.
pub const ABSENT: u64 = 10_000_000;

#[derive(Debug, PartialEq)]
pub enum Failure {
    Down,
    Overloaded,
}

impl std::fmt::Display for Failure {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{self:?}")
    }
}

/// A row's version.
pub type Answer = Result<Option<u32>, Failure>;

#[derive(Default)]
pub struct Database(Mutex<State>);

#[derive(Default)]
struct State {
    rows: HashMap<u64, u32>,
    loads: usize,
    running: usize,
    most_running: usize,
    is_down: bool,
    /// How many more loads are to be held, and by what.
    hold: Option<(usize, watch::Receiver<()>)>,
}

/// Dropping it lets the held loads return.
pub struct Hold {
    _release: watch::Sender<()>,
}

struct Running<'a>(&'a Database);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.0.lock().running -= 1;
    }
}

impl Database {
    /// Reads the row first, so that a held load returns what may have become old.
    pub async fn select(&self, id: u64) -> Answer {
        let (answer, hold) = {
            let mut state = self.0.lock();
            state.loads += 1;
            state.running += 1;
            state.most_running = state.most_running.max(state.running);
            let hold = state.hold.as_mut().filter(|(left, _)| *left > 0).map(|(left, hold)| {
                *left -= 1;
                hold.clone()
            });
            let row = state.rows.get(&id).copied().or((id < ABSENT).then_some(1));
            (if state.is_down { Err(Failure::Down) } else { Ok(row) }, hold)
        };
        let _running = Running(self);
        match hold {
            Some(mut hold) => drop(hold.changed().await),
            None => tokio::task::yield_now().await,
        }
        answer
    }

    pub fn update(&self, id: u64, version: u32) {
        self.0.lock().rows.insert(id, version);
    }

    /// For an id from `ABSENT` on.
    pub fn delete(&self, id: u64) {
        self.0.lock().rows.remove(&id);
    }

    pub fn set_down(&self, is_down: bool) {
        self.0.lock().is_down = is_down;
    }

    #[must_use]
    pub fn hold(&self, loads: usize) -> Hold {
        let (release, hold) = watch::channel(());
        self.0.lock().hold = Some((loads, hold));
        Hold { _release: release }
    }

    pub fn loads(&self) -> usize {
        self.0.lock().loads
    }

    pub fn running(&self) -> usize {
        self.0.lock().running
    }

    pub fn most_running(&self) -> usize {
        self.0.lock().most_running
    }

    pub async fn until_loads(&self, loads: usize) {
        until("enough loads have begun", async || self.loads() >= loads).await;
    }
}

#[derive(Clone)]
pub struct App {
    pub cache: Cache,
    pub database: Arc<Database>,
}

impl Deref for App {
    type Target = Database;

    fn deref(&self) -> &Database {
        &self.database
    }
}

impl App {
    pub fn tenant(&self, name: &str) -> Self {
        Self { cache: self.cache.namespace(name), database: self.database.clone() }
    }

    pub fn shared(&self) -> Self {
        Self { cache: self.cache.shared(), database: self.database.clone() }
    }

    pub fn spawn<F: Future<Output: Send> + Send + 'static>(
        &self,
        call: impl FnOnce(Self) -> F,
    ) -> JoinHandle<F::Output> {
        tokio::spawn(call(self.clone()))
    }

    /// Starts a call, and returns once its load has read the row and is held.
    pub async fn held<F>(&self, call: impl FnOnce(Self) -> F) -> (Hold, JoinHandle<F::Output>)
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let (hold, loads) = (self.hold(1), self.loads());
        let call = self.spawn(call);
        self.until_loads(loads + 1).await;
        (hold, call)
    }

    pub fn loader<F>(&self, call: impl Fn(Self, u64) -> F + Send + Sync + 'static) -> Loader<u64>
    where
        F: Future<Output = Answer> + Send + 'static,
    {
        let app = self.clone();
        self.cache.loader("users", move |id| call(app.clone(), id)).unwrap()
    }

    /// Starts a task for each number below `count`.
    pub fn crowd<F, Call>(&self, count: u64, call: Call) -> impl Future<Output = Vec<F::Output>> + use<F, Call>
    where
        Call: Fn(Self, u64) -> F,
        F: Future<Output: Send> + Send + 'static,
    {
        let tasks: Vec<_> = (0..count).map(|number| self.spawn(|app| call(app, number))).collect();
        async { join_all(tasks).await.into_iter().map(Result::unwrap).collect() }
    }
}

#[cacheable(key = "user:<id>", sync = true, null_ttl = "5m", jitter = "1..5m", wait = "100s", cache = app.cache)]
pub async fn find(app: &App, id: u64) -> Answer {
    app.select(id).await
}

#[cacheable(key = "user:<id>", ttl = "10m", jitter = "0s", fallback = "1h", sync = true, cache = app.cache)]
pub async fn backed_up(app: &App, id: u64) -> Answer {
    app.select(id).await
}

#[cache_evict(key = "user:<id>", cache = app.cache)]
pub async fn update(app: &App, id: u64, version: u32) {
    app.update(id, version);
}

#[cache_put(key = "user:<id>", cache = app.cache)]
pub async fn save(app: &App, id: u64, version: u32) -> Result<u32, Failure> {
    app.update(id, version);
    Ok(version)
}

#[track_caller]
pub fn assert_all(answers: Vec<Answer>, expected: Option<u32>) {
    assert!(!answers.is_empty());
    answers.into_iter().for_each(|answer| assert_eq!(answer, Ok(expected)));
}
