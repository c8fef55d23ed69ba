//! What is known of one pool: its server, how its connections are set up, and which of its functions can write.

use std::borrow::Cow;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::RwLock;
use postgres_protocol::escape::escape_literal;

use super::analyses::Analyses;
use super::probe::Prober;
use super::{Link, Session};
use crate::base::CoarseInstant;
use crate::follow::FollowStatus;
use crate::follow::postgres::{CLUSTER, RUN, may_emit};
use crate::follow::status::derived::Server;
use crate::follow::status::set_up;
use crate::inputs::UnfollowedServer;
use crate::state::derivation::Obstacle;

/// The settings that can change what a statement means, or its answer.
const SETTINGS: [&str; 10] = [
    "search_path",
    "row_security",
    "TimeZone",
    "DateStyle",
    "IntervalStyle",
    "extra_float_digits",
    "bytea_output",
    "default_text_search_config",
    "standard_conforming_strings",
    "transform_null_equals",
];
/// A function can be made volatile later.
const FUNCTIONS_TTL: Duration = Duration::from_secs(60);
const MAX_FUNCTIONS: usize = 10_000;

/// Only in a transaction's first statement are the two times the same, and only with the simple protocol.
pub(super) const IS_OUTSIDE_TRANSACTION: &str = "statement_timestamp() = now()";

static STATE: LazyLock<String> = LazyLock::new(|| {
    let settings = SETTINGS.map(|name| format!("current_setting('{name}')")).join(", ");
    format!(
        "SELECT {RUN}, pg_is_in_recovery(), NOT ({IS_OUTSIDE_TRANSACTION}), pg_my_temp_schema() <> 0, current_user, {settings}"
    )
});

/// One pool of a driver. Clones share everything.
#[derive(Clone)]
pub struct Database(pub(super) Arc<Shared>);

pub(super) struct Shared {
    /// The role and the settings of its first connection, and the name that they have together.
    set_up: OnceLock<(Vec<String>, Arc<str>)>,
    /// Its role may not commit a message.
    pub lacks_barrier: AtomicBool,
    /// The one that it saw last.
    pub server: RwLock<Server>,
    /// By name: whether it is a volatile function of the user's. The time is that of the oldest answer.
    writers: RwLock<(HashMap<String, bool>, CoarseInstant)>,
    pub analyses: Analyses,
}

struct State {
    server: Server,
    is_in_transaction: bool,
    has_temporary_schema: bool,
    set_up: Vec<String>,
}

impl State {
    async fn of(link: &mut impl Link) -> Option<Self> {
        let row: Vec<String> = link.rows(&STATE, &[]).await.ok()?.pop()?.into_iter().collect::<Option<_>>()?;
        let ([run, is_replica, is_in_transaction, has_temporary_schema], set_up) = row.split_first_chunk()?;
        Some(Self {
            server: Server { run: run.clone(), is_replica: is_replica == "t", cluster: None },
            is_in_transaction: is_in_transaction == "t",
            has_temporary_schema: has_temporary_schema == "t",
            set_up: set_up.to_vec(),
        })
    }
}

/// Asks the server whether a condition in SQL is true. False if it gives no answer.
pub(super) async fn holds(link: &mut impl Link, condition: &str) -> bool {
    link.rows(&format!("SELECT 1 WHERE {condition}"), &[]).await.is_ok_and(|rows| !rows.is_empty())
}

impl Database {
    /// The cache opens one connection of its own while it analyses statements. `url` gives the pool's server and login, in any
    /// form that `Builder::follow` takes. It is called for each connection, so a password can change.
    pub fn new(url: impl Fn() -> String + Send + Sync + 'static) -> Self {
        let (set_up, lacks_barrier, server, writers) = Default::default();
        Self(Arc::new(Shared { set_up, lacks_barrier, server, writers, analyses: Analyses::new(Box::new(url)) }))
    }

    /// Call it for each new connection, once the application has set that up.
    pub async fn connected(&self, link: &mut impl Link) {
        let Some(State { server, set_up, .. }) = State::of(link).await else { return };
        self.first_set_up(&set_up);
        let lacks_barrier = holds(link, &format!("NOT ({})", may_emit("current_user"))).await;
        if !self.0.lacks_barrier.swap(lacks_barrier, Relaxed) && lacks_barrier {
            tracing::warn!(
                "commits wait longer than they must: give the pool's role EXECUTE on `pg_logical_emit_message`"
            );
        }
        self.note_server(link, server).await;
    }

    async fn note_server(&self, link: &mut impl Link, server: Server) {
        if self.0.server.read().run != server.run {
            let cluster = link.rows(CLUSTER, &[]).await.ok().and_then(|mut rows| rows.pop()?.pop()??.parse().ok());
            *self.0.server.write() = Server { cluster, ..server };
        }
    }

    /// For a connection that is being lent. Unless it `waits`, its commits are like those of another application.
    pub fn session(&self, waits: bool) -> Session {
        Session::new(self.clone(), waits)
    }

    /// Closes the cache's own connection.
    pub async fn close(&self) {
        self.0.analyses.analyst.close().await;
    }

    /// Asks the connection itself, since a function, a hook or a pooler can have changed it unseen. Gives its server.
    pub(super) async fn check<L: Link>(&self, prober: &mut Prober<'_, L>) -> Result<Server, Obstacle> {
        const TEMPORARY: &str = "SELECT 1 FROM pg_class WHERE relnamespace = pg_my_temp_schema() LIMIT 1";
        let state = State::of(prober.link).await.ok_or(Obstacle::Passing)?;
        let names = ["role"].into_iter().chain(SETTINGS);
        let mut pairs = names.zip(self.first_set_up(&state.set_up)).zip(&state.set_up);
        if let Some(((name, _), _)) = pairs.find(|((_, first), own)| first != own) {
            return Err(Obstacle::Lasting(format!(
                "its connection has another `{name}` than the pool's first one had"
            )));
        } else if state.is_in_transaction && !prober.is_in_transaction {
            return Err(Obstacle::lasting(
                "its connection came from the pool in a transaction, after a `BEGIN` as text",
            ));
        } else if state.has_temporary_schema && !prober.rows(TEMPORARY, &[]).await.is_some_and(|rows| rows.is_empty()) {
            return Err(Obstacle::lasting("its connection has a temporary table, which can hide another"));
        }
        let known = self.0.server.read();
        let cluster = known.cluster.filter(|_| known.run == state.server.run || known.is_replica);
        Ok(Server { cluster, ..state.server })
    }

    /// For a body that declares its `reads`. The server that the pool saw last answers for all connections, which spares a query.
    pub(super) async fn why_not_read<L: Link>(
        &self,
        following: &FollowStatus,
        prober: &mut Prober<'_, L>,
    ) -> Option<UnfollowedServer> {
        // `replica_lag` is the user's word that the replica is one of the followed server.
        let why_not =
            || following.why_not_read(&self.0.server.read()).filter(|why| *why != UnfollowedServer::UnknownReplica);
        // Behind a pooler, a restart makes no new connection. A query that fails would end a transaction.
        if why_not().is_some()
            && !prober.is_in_transaction
            && let Some(state) = Box::pin(State::of(prober.link)).await
        {
            Box::pin(self.note_server(prober.link, state.server)).await;
        }
        why_not()
    }

    fn first_set_up(&self, of_connection: &[String]) -> &[String] {
        &self.0.set_up.get_or_init(|| (of_connection.to_vec(), set_up::register(of_connection))).0
    }

    pub(super) fn set_up_name(&self) -> &str {
        self.0.set_up.get().map_or("", |(_, name)| name)
    }

    /// Makes another connection like those of the pool, until its transaction ends.
    pub(super) fn set_up_sql(&self) -> String {
        let pairs =
            ["role"].into_iter().chain(SETTINGS).zip(self.0.set_up.get().into_iter().flat_map(|(values, _)| values));
        let calls: Vec<String> =
            pairs.map(|(name, value)| format!("set_config('{name}', {}, true)", escape_literal(value))).collect();
        format!("SELECT {}", calls.join(", "))
    }

    /// Whether one of these functions can write. `None` if the catalog must be asked.
    pub(super) fn has_writer(&self, calls: &[Cow<'_, str>]) -> Option<bool> {
        if calls.is_empty() {
            return Some(false);
        }
        let (writers, since) = &*self.0.writers.read();
        let answer = calls.iter().try_fold(false, |has_writer, name| Some(has_writer | writers.get(&**name)?));
        answer.filter(|_| since.elapsed() < FUNCTIONS_TTL)
    }

    /// In doubt, they can.
    pub(super) async fn ask_for_writer<L: Link>(&self, prober: &mut Prober<'_, L>, calls: &[Cow<'_, str>]) -> bool {
        let names: Vec<String> = calls.iter().map(|name| escape_literal(name)).collect();
        let query = format!(
            "SELECT proname FROM pg_proc WHERE oid >= 16384 AND provolatile = 'v' AND proname = ANY (ARRAY[{}]::name[])",
            names.join(",")
        );
        let Some(rows) = prober.rows(&query, &[]).await else { return true };
        let (writers, since) = &mut *self.0.writers.write();
        if since.elapsed() >= FUNCTIONS_TTL || writers.len() >= MAX_FUNCTIONS {
            (*writers, *since) = (HashMap::default(), CoarseInstant::now());
        }
        // PostgreSQL cuts a long name.
        let is_writer = |name: &str| rows.iter().flatten().flatten().any(|found| found == name || name.len() > 63);
        writers.extend(calls.iter().map(|name| (name.to_string(), is_writer(name))));
        !rows.is_empty()
    }

    pub(super) fn forget_writers(&self) {
        self.0.writers.write().0.clear();
    }
}

crate::base::debug!(Database);
