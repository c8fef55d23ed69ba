//! A database with one table, and its stream of commits. As in PostgreSQL, the stream has a commit before queries see it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use cacheable_runtime::__private::simulation::{
    Barrier, Batch, ChangeSource, ChangeStream, Dependency, DependencyId, Feed, FollowError, FollowResult, Look,
    SourceStatus, TableName, Verdict,
};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

pub const ROWS: usize = 24;

#[derive(Default)]
pub struct Database {
    state: Mutex<State>,
    /// A commit, or the end of all connections.
    news: watch::Sender<()>,
}

#[derive(Default)]
struct State {
    /// For each row, when each of its versions became visible.
    versions: [Vec<Instant>; ROWS],
    /// For each row, its last visible version that the stream has.
    streamed: [usize; ROWS],
    locked_rows: BTreeSet<usize>,
    /// Those that queries do not see yet.
    open_transactions: BTreeSet<u32>,
    last_transaction: u32,
    /// A position is a number of commits.
    log: Vec<Commit>,
    forgotten: u64,
    has_leader: bool,
    run: u64,
    connections_ended: u64,
    ddl_count: u64,
    /// The table is published while this is even.
    publication_changes: u64,
}

#[derive(Clone)]
struct Commit {
    transaction: u32,
    row: Option<usize>,
    message: Option<String>,
}

impl State {
    fn begin(&mut self) -> u32 {
        self.last_transaction += 1;
        self.last_transaction
    }

    fn is_published(&self) -> bool {
        self.publication_changes.is_multiple_of(2)
    }
}

/// What the application does.
impl Database {
    pub fn version(&self, row: usize) -> usize {
        self.state.lock().versions[row].len()
    }

    pub fn version_at(&self, row: usize, time: Instant) -> usize {
        self.state.lock().versions[row].partition_point(|visible_at| *visible_at <= time)
    }

    pub fn streamed_versions(&self) -> [usize; ROWS] {
        self.state.lock().streamed
    }

    /// Does nothing if another transaction has the row.
    pub async fn update(&self, row: usize, until_commit: Duration, until_visible: Duration) {
        let (transaction, is_streamed) = {
            let state = &mut *self.state.lock();
            if !state.locked_rows.insert(row) {
                return;
            }
            let transaction = state.begin();
            state.open_transactions.insert(transaction);
            (transaction, state.is_published())
        };
        sleep(until_commit).await;
        self.commit(Commit { transaction, row: is_streamed.then_some(row), message: None });
        sleep(until_visible).await;
        let state = &mut *self.state.lock();
        state.open_transactions.remove(&transaction);
        state.locked_rows.remove(&row);
        state.versions[row].push(Instant::now());
        if is_streamed {
            state.streamed[row] = state.versions[row].len();
        }
    }

    fn commit(&self, commit: Commit) {
        self.state.lock().log.push(commit);
        self.news.send_replace(());
    }
}

/// Faults.
impl Database {
    /// Changes every row, with no word in the stream.
    pub fn rewrite_table(&self) {
        let state = &mut *self.state.lock();
        state.versions.iter_mut().for_each(|versions| versions.push(Instant::now()));
        state.ddl_count += 1;
    }

    /// Takes the table out of the stream, or puts it back.
    pub fn toggle_publication(&self) {
        self.state.lock().publication_changes += 1;
    }

    pub fn end_connections(&self) {
        self.state.lock().connections_ended += 1;
        self.news.send_replace(());
    }

    pub fn restart(&self) {
        self.state.lock().run += 1;
        self.end_connections();
    }

    pub fn lose_stream(&self) {
        self.end_connections();
        let state = &mut *self.state.lock();
        state.forgotten = state.log.len() as u64;
    }
}

type Watched = Vec<(DependencyId, Arc<Dependency>)>;

#[derive(Clone)]
pub struct Connection {
    database: Arc<Database>,
    opened_after: u64,
    watched: Arc<Mutex<Watched>>,
}

pub struct Stream {
    connection: Connection,
    /// `None` until it has started.
    position: Option<usize>,
}

impl Connection {
    /// The answer takes time, so it can be out of date when it arrives.
    async fn ask<T>(&self, query: impl FnOnce(&mut State) -> T) -> FollowResult<T> {
        let answer = query(&mut *self.state()?);
        sleep(Duration::from_millis(fastrand::u64(..3))).await;
        Ok(answer)
    }

    fn state(&self) -> FollowResult<MutexGuard<'_, State>> {
        let state = self.database.state.lock();
        if state.connections_ended == self.opened_after { Ok(state) } else { Err(FollowError::failed("it has closed")) }
    }
}

impl ChangeSource for Connection {
    type Settings = Database;
    type Stream = Stream;

    async fn connect(database: &Arc<Database>) -> FollowResult<Self> {
        let opened_after = database.state.lock().connections_ended;
        Ok(Self { database: Arc::clone(database), opened_after, watched: Arc::default() })
    }

    async fn run(&self) -> FollowResult<String> {
        self.ask(|state| state.run.to_string()).await
    }

    async fn emit(&self, content: &str) -> FollowResult<Barrier> {
        let transaction = self.state()?.begin();
        self.database.commit(Commit { transaction, row: None, message: Some(content.to_owned()) });
        Ok(Barrier { transaction, run: self.run().await? })
    }

    async fn other_leader(&self) -> FollowResult<Option<Option<String>>> {
        self.ask(|state| state.has_leader.then_some(None)).await
    }

    async fn status(&self) -> FollowResult<SourceStatus> {
        self.ask(|State { run, log, .. }| SourceStatus {
            servers: Default::default(),
            identity: format!("{run} table"),
            position: log.len() as u64,
            retained_bytes: 0,
            has_neighbours: false,
        })
        .await
    }

    async fn open_stream(&mut self, _: &(dyn Fn(String) + Sync)) -> FollowResult<(Stream, u64)> {
        Ok((Stream { connection: self.clone(), position: None }, self.ask(|state| state.forgotten).await?))
    }

    async fn start(&self, stream: &mut Stream, position: u64) -> FollowResult<()> {
        let mut state = self.state()?;
        if state.has_leader || position < state.forgotten {
            return Err(FollowError::failed("the stream is taken, or has moved on"));
        }
        (state.has_leader, stream.position) = (true, Some(position as usize));
        Ok(())
    }

    async fn watch(&mut self, all: Watched) -> FollowResult<Look> {
        let count = all.len();
        *self.watched.lock() = all;
        self.ask(|state| {
            let verdict = |_| Verdict {
                fingerprint: state.ddl_count + state.publication_changes,
                refusal: (!state.is_published()).then(|| "it is not published".to_owned()),
                ..Verdict::default()
            };
            Look { published: state.publication_changes, verdicts: (0..count).map(verdict).collect() }
        })
        .await
    }

    async fn new_transaction_id(&self) -> FollowResult<u64> {
        self.ask(|state| state.begin().into()).await
    }

    async fn open_writers(&self, tables: &[&TableName], before: u64) -> FollowResult<Vec<Option<String>>> {
        let oldest = self.ask(|state| state.open_transactions.first().copied()).await?;
        Ok(vec![oldest.filter(|&id| u64::from(id) < before).map(|id| id.to_string()); tables.len()])
    }

    async fn is_visible(&self, batch: &Batch) -> FollowResult<bool> {
        self.ask(|state| !batch.transactions.iter().any(|id| state.open_transactions.contains(id))).await
    }

    async fn close(self, _: Stream, _: Option<u64>) -> FollowResult<()> {
        Ok(())
    }
}

impl Stream {
    fn next_batch(&mut self, acknowledged: u64) -> FollowResult<Option<Batch>> {
        let mut state = self.connection.state()?;
        state.forgotten = state.forgotten.max(acknowledged);
        let position = self.position.get_or_insert_default();
        let Some(Commit { transaction, row, message }) = state.log.get(*position).cloned() else { return Ok(None) };
        *position += 1;
        let mut batch = Batch::default();
        (batch.transactions, batch.end) = (vec![transaction], *position as u64);
        batch.messages.extend(message.map(String::into_bytes));
        for (row, (id, dependency)) in row.iter().cycle().zip(&*self.connection.watched.lock()) {
            let values = dependency.columns.iter().map(|_| Some(row.to_string())).collect();
            batch.add_change(*id, || Some([Some(values), None]));
        }
        Ok(Some(batch))
    }
}

impl ChangeStream for Stream {
    async fn fill(&mut self, feed: &Feed, acknowledged: &AtomicU64) -> FollowError {
        let mut news = self.connection.database.news.subscribe();
        loop {
            match self.next_batch(acknowledged.load(Ordering::Relaxed)) {
                Ok(Some(batch)) => feed.push(batch).await,
                Ok(None) => drop(news.changed().await),
                Err(problem) => return problem,
            }
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.position.is_some() {
            self.connection.database.state.lock().has_leader = false;
        }
    }
}
