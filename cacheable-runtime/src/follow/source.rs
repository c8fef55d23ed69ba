//! What the leader needs of a database. `postgres/source.rs` is the real one, and `dev/simulation` has a small one.
//!
//! A position in the stream and a transaction's id are numbers that rise. The record holds only the low half of an id.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::dependency::{Dependency, TableName};
use super::leader::{Batch, DependencyId, Feed, FollowError, FollowResult};
use super::record::Servers;
use super::status::Barrier;

pub trait Reply<T>: Future<Output = FollowResult<T>> + Send {}

impl<T, F: Future<Output = FollowResult<T>> + Send> Reply<T> for F {}

/// An ordinary connection to the database.
pub trait ChangeSource: Sized + Send + Sync + 'static {
    type Settings: Send + Sync;
    type Stream: ChangeStream;

    fn connect(settings: &Arc<Self::Settings>) -> impl Reply<Self>;

    /// Names this run of the server. After a restart or a failover, ids and positions can be used again.
    fn run(&self) -> impl Reply<String>;

    /// Commits a message, which the stream has after every earlier commit.
    fn emit(&self, content: &str) -> impl Reply<Barrier>;

    /// `Some` while another process has the stream, with what that one waits for if it cannot start.
    fn other_leader(&self) -> impl Reply<Option<Option<String>>>;

    /// Fails if the database cannot be followed as it is now.
    fn status(&self) -> impl Reply<SourceStatus>;

    /// Also gives the oldest position that it can start from. `report` is told why this takes long.
    fn open_stream(&mut self, report: &(dyn Fn(String) + Sync)) -> impl Reply<(Self::Stream, u64)>;

    /// Fails unless this process alone has the stream, with every commit after the position.
    fn start(&self, stream: &mut Self::Stream, position: u64) -> impl Reply<()>;

    /// Has the stream report changes for these dependencies, and looks at their tables.
    fn watch(&mut self, all: Vec<(DependencyId, Arc<Dependency>)>) -> impl Reply<Look>;

    /// Higher than that of any transaction that has written so far.
    fn new_transaction_id(&self) -> impl Reply<u64>;

    /// For each table, describes an open transaction with an id below `before` that has written to it, if there is one.
    fn open_writers(&self, tables: &[&TableName], before: u64) -> impl Reply<Vec<Option<String>>>;

    /// Whether every query that starts now sees the batch's commits, also on a replica.
    fn is_visible(&self, batch: &Batch) -> impl Reply<bool>;

    /// Gives up the stream. After a clean stop it is told what the database may forget.
    fn close(self, stream: Self::Stream, acknowledged: Option<u64>) -> impl Reply<()>;
}

/// The database's commits, in order. One process at a time has it, which makes that process the leader.
pub trait ChangeStream: Send {
    /// Passes on each commit until it fails. The database may forget all up to `acknowledged`.
    fn fill(&mut self, feed: &Feed, acknowledged: &AtomicU64) -> impl Future<Output = FollowError> + Send;
}

pub struct SourceStatus {
    /// The server's run, a space, and one word for what it publishes. A position holds only while this stays the same.
    pub identity: String,
    /// The end of the stream.
    pub position: u64,
    /// What the database keeps for the follower.
    pub retained_bytes: u64,
    /// Another database of the server is in use.
    pub has_neighbours: bool,
    /// It is complete once the stream is open.
    pub servers: Servers,
}

pub struct Look {
    /// A stamp of which tables are in the stream.
    pub published: u64,
    /// One for each dependency, or none at all if nothing has changed since the last look.
    pub verdicts: Vec<Verdict>,
}

#[derive(Default)]
pub struct Verdict {
    /// It changes with any DDL that could change a query's answer, or what the stream says of it.
    pub fingerprint: u64,
    /// The fingerprint at the last look, if only maintenance has changed it.
    pub before_maintenance: Option<u64>,
    /// Why the dependency cannot be followed.
    pub refusal: Option<String>,
    /// Why it evicts more than it must.
    pub coarseness: Option<String>,
}
