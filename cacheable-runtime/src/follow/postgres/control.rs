//! An ordinary connection, for all that the stream does not say. It reads the catalog and writes only messages.

use std::fmt;

use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Config, NoTls, Row, Statement};

use super::address::{Address, Host, TIMEOUT};
use super::login::{LoggedIn, Purpose, log_in};
use super::{FollowError, PostgresConfig};
use crate::follow::status::Barrier;

pub(crate) const MESSAGE_PREFIX: &str = "cacheable";

/// Names one run of the server. When only a backend crashes, the start time stays, but the statistics are reset.
pub(crate) const RUN: &str = "concat_ws(' ', extract(epoch FROM pg_postmaster_start_time()),
    extract(epoch FROM pg_stat_get_bgwriter_stat_reset_time()), current_database())";

/// The same on a primary and on its replicas. A hosted service may refuse it.
pub(crate) const CLUSTER: &str = "SELECT system_identifier::text FROM pg_catalog.pg_control_system()";

pub(super) struct Control {
    client: Client,
    /// The one of the address's hosts that it has reached.
    pub host: Host,
    _tasks: JoinSet<()>,
}

pub(super) struct Slot {
    /// The server's process that streams from it.
    pub holder: Option<i32>,
    pub is_lost: bool,
    /// Zero while it is being created.
    pub confirmed: u64,
    pub retained_bytes: u64,
}

/// One that has written, and has not ended.
pub(super) struct OpenTransaction {
    pub id: u64,
    /// A prepared transaction has none.
    pub process: Option<i32>,
}

impl fmt::Display for OpenTransaction {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        // PostgreSQL's views show the low half.
        let id = self.id as u32;
        match self.process {
            Some(process) => write!(formatter, "the open transaction {id}, of process {process} in `pg_stat_activity`"),
            None => write!(formatter, "the prepared transaction {id} in `pg_prepared_xacts`"),
        }
    }
}

impl Control {
    /// Takes the first host that is a primary, or else one that answers.
    pub async fn connect(address: &Address) -> Result<Self, FollowError> {
        let mut best = Err(FollowError::refused("the URL needs a host"));
        for (tried, host) in address.hosts.iter().enumerate() {
            match log_in(address, host, Purpose::Queries).await {
                Ok(connection) if !connection.is_replica => return Self::over(connection, host).await,
                Ok(replica) => best = Ok((replica, host)),
                Err(problem) if tried == 0 || (best.is_err() && matches!(problem, FollowError::Refused(_))) => {
                    best = Err(problem)
                }
                Err(_) => {}
            }
        }
        let (replica, host) = best?;
        Self::over(replica, host).await
    }

    async fn over(connection: LoggedIn, host: &Host) -> Result<Self, FollowError> {
        let (near, far) = tokio::io::duplex(64 << 10);
        let mut tasks = JoinSet::new();
        tasks.spawn(async { drop(connection.wire.serve(far).await) });
        let (client, driver) = Config::new().user("cacheable").connect_raw(near, NoTls).await?;
        tasks.spawn(async { drop(driver.await) });
        let control = Self { client, host: host.clone(), _tasks: tasks };
        // A message reaches the stream once it is flushed here. It need not wait for a standby.
        // With many partitions, the planner would compile the catalog's queries, which costs far more than running them.
        control.run("SET synchronous_commit = local; SET jit = off").await?;
        Ok(control)
    }

    pub fn is_closed(&self) -> bool {
        self.client.is_closed()
    }

    pub async fn run(&self, statements: &str) -> Result<(), FollowError> {
        Ok(timeout(TIMEOUT, self.client.batch_execute(statements)).await??)
    }

    pub async fn rows(&self, query: &str, parameters: &[(&(dyn ToSql + Sync), Type)]) -> Result<Vec<Row>, FollowError> {
        Ok(timeout(TIMEOUT, self.client.query_typed(query, parameters)).await??)
    }

    pub async fn row(&self, query: &str, parameters: &[(&(dyn ToSql + Sync), Type)]) -> Result<Row, FollowError> {
        self.rows(query, parameters).await?.pop().ok_or_else(|| FollowError::failed("PostgreSQL gave no row"))
    }

    pub async fn prepare(&self, query: &str) -> Result<Statement, FollowError> {
        Ok(timeout(TIMEOUT, self.client.prepare(query)).await??)
    }

    pub async fn prepared_row(&self, statement: &Statement) -> Result<Row, FollowError> {
        Ok(timeout(TIMEOUT, self.client.query_one(statement, &[])).await??)
    }

    pub async fn server_run(&self) -> Result<String, FollowError> {
        Ok(self.row(&format!("SELECT {RUN}"), &[]).await?.try_get(0)?)
    }

    pub async fn cluster(&self) -> Option<i64> {
        self.row(CLUSTER, &[]).await.ok()?.try_get::<_, &str>(0).ok()?.parse().ok()
    }

    pub async fn slot(&self, source: &PostgresConfig) -> Result<Option<Slot>, FollowError> {
        const QUERY: &str = "
            SELECT active_pid, wal_status IS NOT DISTINCT FROM 'lost' OR restart_lsn IS NULL,
                (confirmed_flush_lsn - '0/0')::int8,
                CASE WHEN NOT pg_is_in_recovery() AND restart_lsn IS NOT NULL THEN (pg_current_wal_lsn() - restart_lsn)::int8 END,
                plugin = 'pgoutput' AND database = current_database()
            FROM pg_replication_slots WHERE slot_name = $1";
        let Some(row) = self.rows(QUERY, &[(&source.slot, Type::TEXT)]).await?.pop() else { return Ok(None) };
        if row.try_get::<_, Option<bool>>(4)? != Some(true) {
            return Err(FollowError::Refused(format!(
                "the slot {} serves something else: choose another `slot`",
                source.slot
            )));
        }
        Ok(Some(Slot {
            holder: row.try_get(0)?,
            is_lost: row.try_get(1)?,
            confirmed: unsigned(&row, 2)?,
            retained_bytes: unsigned(&row, 3)?,
        }))
    }

    /// Commits a message. It comes through the stream after every earlier commit.
    pub async fn emit(&self, content: &str) -> Result<Barrier, FollowError> {
        // The position that the function gives can be wrong on Aurora.
        let query = format!(
            "SELECT pg_current_xact_id()::text::int8, {RUN} FROM pg_logical_emit_message(true, '{MESSAGE_PREFIX}', $1::text)"
        );
        let row = self.row(&query, &[(&content, Type::TEXT)]).await?;
        Ok(Barrier { transaction: unsigned(&row, 0)? as u32, run: row.try_get(1)? })
    }

    async fn snapshot(&self) -> Result<Snapshot, FollowError> {
        let row = self.row("SELECT pg_current_snapshot()::text", &[]).await?;
        Snapshot::parse(row.try_get(0)?).ok_or_else(|| FollowError::failed("a snapshot has an unknown form"))
    }

    /// Whether a query that starts now sees all these transactions. The stream has them a moment earlier, or much earlier
    /// if they wait for a synchronous standby.
    pub async fn sees(&self, transactions: &[u32]) -> Result<bool, FollowError> {
        let snapshot = self.snapshot().await?;
        Ok(transactions.iter().all(|&id| snapshot.sees(id)))
    }

    /// The transactions that may have written to these tables and have not ended, each with its table.
    pub async fn writers(&self, tables: &[u32]) -> Result<Vec<(u32, OpenTransaction)>, FollowError> {
        const QUERY: &str = "
            WITH locks AS MATERIALIZED (SELECT * FROM pg_locks WHERE granted)
            SELECT written.relation, own.transactionid::text::int8, own.pid
            FROM locks written JOIN locks own USING (virtualtransaction)
            WHERE written.relation = ANY ($1) AND written.mode IN ('RowExclusiveLock', 'AccessExclusiveLock')
                AND written.database = (SELECT oid FROM pg_database WHERE datname = current_database())
                AND own.locktype = 'transactionid' AND own.mode = 'ExclusiveLock'";
        let parameters = [(&tables as _, Type::OID_ARRAY)];
        let (rows, snapshot) = tokio::try_join!(self.rows(QUERY, &parameters), self.snapshot())?;
        let writer = |row: &Row| {
            let id = snapshot.widen(unsigned(row, 1)? as u32);
            Ok((row.try_get(0)?, OpenTransaction { id, process: row.try_get(2)? }))
        };
        rows.iter().map(writer).collect()
    }

    /// Says what the creation of a slot by this process waits for, if it waits.
    pub async fn why_slot_waits(&self, process: i32) -> Result<Option<String>, FollowError> {
        const QUERY: &str = "
            WITH locks AS MATERIALIZED (SELECT * FROM pg_locks WHERE locktype = 'transactionid')
            SELECT transactionid::text::int8, held.pid FROM locks awaited JOIN locks held USING (transactionid)
            WHERE awaited.pid = $1 AND NOT awaited.granted AND held.granted";
        let Some(row) = self.rows(QUERY, &[(&process, Type::INT4)]).await?.pop() else { return Ok(None) };
        let blocker = OpenTransaction { id: unsigned(&row, 0)?, process: row.try_get(1)? };
        Ok(Some(format!("PostgreSQL creates the slot only after the end of {blocker}")))
    }

    /// For a listed replica. After a failover it can be the primary itself, whose run is `primary_run`.
    pub async fn has_replayed(&self, position: u64, primary_run: &str) -> Result<bool, FollowError> {
        let query = format!("SELECT (pg_last_wal_replay_lsn() - '0/0')::int8, pg_is_in_recovery(), {RUN}");
        let row = self.row(&query, &[]).await?;
        if row.try_get::<_, bool>(1)? {
            Ok(unsigned(&row, 0)? >= position)
        } else if row.try_get::<_, &str>(2)? == primary_run {
            Ok(true)
        } else {
            Err(FollowError::Refused("one of the `replicas` is no replica".to_owned()))
        }
    }
}

/// Zero for a null.
pub(super) fn unsigned(row: &Row, column: usize) -> Result<u64, FollowError> {
    Ok(row.try_get::<_, Option<i64>>(column)?.and_then(|number| number.try_into().ok()).unwrap_or(0))
}

struct Snapshot {
    /// No transaction from this one on has ended.
    next: u64,
    running: Vec<u64>,
}

impl Snapshot {
    fn parse(text: &str) -> Option<Self> {
        let (next, running) = text.split_once(':')?.1.split_once(':')?;
        let running = running.split_terminator(',').map(|id| id.parse().ok()).collect::<Option<_>>()?;
        Some(Self { next: next.parse().ok()?, running })
    }

    /// The stream gives only an id's low 32 bits. The nearest id with those is the one.
    fn widen(&self, low_bits: u32) -> u64 {
        self.next.wrapping_add_signed(low_bits.wrapping_sub(self.next as u32).cast_signed().into())
    }

    fn sees(&self, low_bits: u32) -> bool {
        let id = self.widen(low_bits);
        id < self.next && !self.running.contains(&id)
    }
}

#[cfg(test)]
mod tests {
    use super::Snapshot;

    #[test]
    fn a_transaction_is_seen_only_below_the_next_and_outside_the_list() {
        let sees = |text: &str, ids: [u32; 3]| ids.map(|id| Snapshot::parse(text).unwrap().sees(id));
        assert_eq!(sees("800:800:", [799, 800, 801]), [true, false, false]);
        assert_eq!(sees("800:802:800", [799, 800, 801]), [true, false, true]);
        // Across the wraparound of 32 bits.
        assert_eq!(sees("4294967294:4294967300:4294967294", [u32::MAX - 1, u32::MAX, 3]), [false, true, true]);
        assert_eq!(sees("4294967295:4294967295:", [u32::MAX - 1, u32::MAX, 3]), [true, false, false]);
    }
}
