//! The connection on which statements are analysed. It is open only while there are some.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, MutexGuard};
use tokio::time::{Instant, sleep, timeout};

use crate::analysis::{Analysis, Given, TESTED_VERSIONS, Tree};
use crate::follow::leader::{FollowError, FollowResult};
use crate::follow::postgres::{RUN, TreeConnection};
use crate::follow::status::derived::Server;

const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// After connecting has failed, and after the server has proved unfit.
const RETRY_PAUSE: Duration = Duration::from_secs(2);
const UNFIT_PAUSE: Duration = Duration::from_secs(300);
/// A connection that has been idle can be dead.
const BEGIN_TIMEOUT: Duration = Duration::from_millis(500);
/// Parsing waits behind DDL.
const BEGIN: &str = "BEGIN READ ONLY; SET LOCAL lock_timeout = '1s'; SET LOCAL jit = off";
const WITHHELD: &str = "the server or a pooler withholds the trees of `debug_print_rewritten`: declare `reads` instead";

pub(super) struct Analyst {
    url: Box<dyn Fn() -> String + Send + Sync>,
    desk: Arc<Mutex<Desk>>,
}

#[derive(Default)]
pub(super) struct Desk {
    /// It is taken out while in use, so a cancelled analysis closes it.
    connection: Option<TreeConnection>,
    /// How many analyses there have been.
    uses: u64,
    /// Why there is no connection, and when to try again.
    failure: Option<(String, Instant)>,
}

/// What a statement is analysed with.
pub(super) struct Question<'a> {
    pub text: &'a str,
    pub type_ids: &'a [u32],
    pub given: Given<'a>,
    /// Makes a connection like those of the pool.
    pub set_up: &'a str,
}

pub(super) struct Answer {
    /// An error is the reason not to cache the statement.
    pub analysis: Result<Analysis, String>,
    pub server: Server,
}

/// The one turn at the connection, which is in a transaction.
pub(super) struct Turn<'a> {
    desk: MutexGuard<'a, Desk>,
    connection: TreeConnection,
    shared: &'a Arc<Mutex<Desk>>,
}

impl Analyst {
    pub fn new(url: Box<dyn Fn() -> String + Send + Sync>) -> Self {
        Self { url, desk: Arc::default() }
    }

    pub async fn close(&self) {
        self.desk.lock().await.connection = None;
    }

    pub async fn queue(&self) -> MutexGuard<'_, Desk> {
        self.desk.lock().await
    }

    /// An error says why nothing can be analysed now.
    pub async fn begin<'a>(&'a self, mut desk: MutexGuard<'a, Desk>) -> Result<Turn<'a>, String> {
        if let Some(mut connection) = desk.connection.take()
            && let Ok(Ok(_)) = timeout(BEGIN_TIMEOUT, connection.value(BEGIN)).await
        {
            return Ok(Turn { desk, connection, shared: &self.desk });
        }
        if let Some((reason, _)) = desk.failure.as_ref().filter(|(_, until)| Instant::now() < *until) {
            return Err(reason.clone());
        }
        // Set first, since the caller may not wait for the end.
        desk.failure =
            Some(("the connection for analyses did not open in time".to_owned(), Instant::now() + RETRY_PAUSE * 2));
        let (reason, pause) = match self.connect().await {
            Ok(Ok(connection)) => {
                desk.failure = None;
                return Ok(Turn { desk, connection, shared: &self.desk });
            }
            Ok(Err(unfit)) => (unfit, UNFIT_PAUSE),
            Err(problem) => (format!("the connection for analyses did not open: {problem}"), RETRY_PAUSE),
        };
        desk.failure = Some((reason.clone(), Instant::now() + pause));
        Err(reason)
    }

    /// The inner error says why the server is unfit.
    async fn connect(&self) -> FollowResult<Result<TreeConnection, String>> {
        let mut connection = TreeConnection::open(&(self.url)()).await?;
        let version =
            connection.value(&format!("{BEGIN}; SHOW server_version_num")).await?.parse().unwrap_or(0_u32) / 10_000;
        if !TESTED_VERSIONS.contains(&version) {
            return Ok(Err(format!(
                "the analysis is not tested on PostgreSQL {version}: declare `reads`, or update this library"
            )));
        }
        Ok(match connection.tree("SELECT 1", &[]).await {
            Ok(Some(tree)) if tree.replace('\n', " ").contains("[ 1 0 0 0 ") => Ok(connection),
            Ok(Some(_)) => Err("the analysis is not tested on this server's kind of processor".to_owned()),
            Ok(None) | Err(FollowError::Refused(_)) => Err(WITHHELD.to_owned()),
            Err(problem) => return Err(problem),
        })
    }
}

impl Turn<'_> {
    /// An error can quote the statement.
    pub async fn analyse(mut self, question: Question<'_>) -> FollowResult<Answer> {
        let answer = self.ask(question).await;
        if self.connection.value("ROLLBACK").await.is_ok() {
            self.desk.connection = Some(self.connection);
            self.desk.uses += 1;
            let (desk, uses) = (Arc::downgrade(self.shared), self.desk.uses);
            tokio::spawn(async move {
                sleep(IDLE_TIMEOUT).await;
                if let Some(desk) = desk.upgrade()
                    && let Ok(mut desk) = desk.try_lock()
                    && desk.uses == uses
                {
                    desk.connection = None;
                }
            });
        }
        answer
    }

    async fn ask(&mut self, Question { text, type_ids, given, set_up }: Question<'_>) -> FollowResult<Answer> {
        let server = format!("{set_up}; SELECT json_build_object('run', {RUN}, 'is_replica', pg_is_in_recovery())");
        let server: Server = serde_json::from_str(&self.connection.value(&server).await?).unwrap_or_default();
        let tree = self.connection.tree(text, type_ids).await?;
        let analysis = match tree.as_deref().ok_or_else(|| WITHHELD.to_owned()).and_then(Tree::parse) {
            Ok(tree) => {
                // The parser's locks are still held, so the catalog is as the tree has it.
                let query = format!("SET LOCAL search_path = pg_catalog; {}", tree.catalog_query());
                tree.analyse(&self.connection.value(&query).await?, given)
            }
            Err(reason) => Err(reason),
        };
        Ok(Answer { analysis, server })
    }
}
