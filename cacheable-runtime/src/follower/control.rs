//! An ordinary connection, for all that the stream does not say. It reads the catalog and writes only messages.

use tokio::time::timeout;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, NoTls, Row};
use tokio_util::task::AbortOnDropHandle;

use super::address::{APPLICATION_NAME, Address, TIMEOUT};
use super::{Problem, Source};
use crate::following::Barrier;

pub(super) const MESSAGE_PREFIX: &str = "cacheable";

/// Names one run of the server. When only a backend crashes, the start time stays, but the statistics are reset.
const RUN: &str = "concat_ws(' ', extract(epoch FROM pg_postmaster_start_time()),
    extract(epoch FROM pg_stat_get_bgwriter_stat_reset_time()), current_database())";

pub(super) struct Control {
    client: Client,
    _connection: AbortOnDropHandle<Result<(), tokio_postgres::Error>>,
}

/// What decides whether a server can be followed.
pub(super) struct Server {
    pub version: i32,
    pub wal_level: String,
    pub is_wal_unlimited: bool,
    pub is_replica: bool,
    pub standby_names: String,
    pub may_replicate: bool,
    pub publication: Option<Publication>,
    /// A crash can lose commits that were already read, and a promoted replica is another server.
    pub run: String,
    pub position: u64,
}

pub(super) struct Publication {
    oid: u32,
    /// Every kind of change, and each partition under its own name.
    pub is_complete: bool,
}

pub(super) struct Slot {
    /// The server's process that streams from it.
    pub holder: Option<i32>,
    pub is_lost: bool,
    pub confirmed: u64,
    pub retained_bytes: u64,
}

impl Control {
    pub async fn connect(address: &Address) -> Result<Self, Problem> {
        let connect = async { Ok::<_, Problem>(address.config.connect_raw(address.open().await?, NoTls).await?) };
        let (client, connection) = timeout(TIMEOUT, connect).await??;
        let control = Self { client, _connection: AbortOnDropHandle::new(tokio::spawn(connection)) };
        // A message reaches the stream once it is flushed here. It need not wait for a standby.
        // With many partitions, the planner would compile the catalog's queries, which costs far more than running them.
        control.run("SET synchronous_commit = local; SET jit = off").await?;
        Ok(control)
    }

    pub async fn run(&self, statements: &str) -> Result<(), Problem> {
        Ok(timeout(TIMEOUT, self.client.batch_execute(statements)).await??)
    }

    pub async fn rows(&self, query: &str, parameters: &[(&(dyn ToSql + Sync), Type)]) -> Result<Vec<Row>, Problem> {
        Ok(timeout(TIMEOUT, self.client.query_typed(query, parameters)).await??)
    }

    async fn row(&self, query: &str, parameters: &[(&(dyn ToSql + Sync), Type)]) -> Result<Row, Problem> {
        self.rows(query, parameters).await?.pop().ok_or_else(|| Problem::failed("PostgreSQL gave no row"))
    }

    pub async fn server(&self, source: &Source) -> Result<Server, Problem> {
        let query = format!(
            "
            SELECT current_setting('server_version_num')::int, current_setting('wal_level'),
                current_setting('max_slot_wal_keep_size', true) = '-1', pg_is_in_recovery(),
                current_setting('synchronous_standby_names'),
                (SELECT bool_or(rolreplication OR rolsuper) FROM pg_roles WHERE rolname = current_user)
                    OR EXISTS (SELECT FROM pg_roles WHERE rolname = 'rds_replication' AND pg_has_role(oid, 'member')),
                {RUN},
                CASE WHEN pg_is_in_recovery() THEN 0 ELSE (pg_current_wal_lsn() - '0/0')::int8 END,
                p.oid, p.pubinsert AND p.pubupdate AND p.pubdelete AND p.pubtruncate AND NOT p.pubviaroot
            FROM (SELECT) AS one LEFT JOIN pg_publication p ON p.pubname = $1"
        );
        let row = self.row(&query, &[(&source.publication, Type::TEXT)]).await?;
        let publication = row.try_get::<_, Option<u32>>(8)?.zip(row.try_get(9)?);
        Ok(Server {
            version: row.try_get(0)?,
            wal_level: row.try_get(1)?,
            is_wal_unlimited: row.try_get(2)?,
            is_replica: row.try_get(3)?,
            standby_names: row.try_get(4)?,
            may_replicate: row.try_get(5)?,
            run: row.try_get(6)?,
            position: unsigned(&row, 7)?,
            publication: publication.map(|(oid, is_complete)| Publication { oid, is_complete }),
        })
    }

    pub async fn slot(&self, source: &Source) -> Result<Option<Slot>, Problem> {
        const QUERY: &str = "
            SELECT active_pid, wal_status IS NOT DISTINCT FROM 'lost' OR restart_lsn IS NULL,
                (confirmed_flush_lsn - '0/0')::int8,
                CASE WHEN NOT pg_is_in_recovery() THEN (pg_current_wal_lsn() - restart_lsn)::int8 END,
                plugin = 'pgoutput' AND database = current_database()
            FROM pg_replication_slots WHERE slot_name = $1";
        let Some(row) = self.rows(QUERY, &[(&source.slot, Type::TEXT)]).await?.pop() else { return Ok(None) };
        if row.try_get::<_, Option<bool>>(4)? != Some(true) {
            return Err(Problem::Refused(format!(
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

    /// Commits a message, and gives its position. It comes through the stream after every earlier commit.
    pub async fn emit(&self, content: &str) -> Result<Barrier, Problem> {
        let query =
            format!("SELECT (pg_logical_emit_message(true, '{MESSAGE_PREFIX}', $1::text) - '0/0')::int8, {RUN}");
        let row = self.row(&query, &[(&content, Type::TEXT)]).await?;
        Ok(Barrier { position: unsigned(&row, 0)?, run: row.try_get(1)? })
    }

    /// Whether a query that starts now sees all these transactions. The stream has them a moment earlier, or much earlier
    /// if they wait for a synchronous standby.
    pub async fn sees(&self, transactions: &[u32]) -> Result<bool, Problem> {
        let row = self.row("SELECT pg_current_snapshot()::text", &[]).await?;
        let snapshot =
            Snapshot::parse(row.try_get(0)?).ok_or_else(|| Problem::failed("a snapshot has an unknown form"))?;
        Ok(transactions.iter().all(|&id| snapshot.sees(id)))
    }

    /// For a listed replica. After a failover it can be the primary itself, whose run is `primary_run`.
    pub async fn has_replayed(&self, position: u64, primary_run: &str) -> Result<bool, Problem> {
        let query = format!("SELECT (pg_last_wal_replay_lsn() - '0/0')::int8, pg_is_in_recovery(), {RUN}");
        let row = self.row(&query, &[]).await?;
        if row.try_get::<_, bool>(1)? {
            Ok(unsigned(&row, 0)? >= position)
        } else if row.try_get::<_, &str>(2)? == primary_run {
            Ok(true)
        } else {
            Err(Problem::Refused("one of the `replicas` is no replica".to_owned()))
        }
    }
}

/// Earlier releases leave a table's changes out of the stream if it is published during a transaction that writes to it.
fn loses_changes(version: i32) -> bool {
    matches!(version, 150_000..150_013 | 160_000..160_009 | 170_000..170_005)
}

/// Zero for a null.
fn unsigned(row: &Row, column: usize) -> Result<u64, Problem> {
    Ok(row.try_get::<_, Option<i64>>(column)?.and_then(|number| number.try_into().ok()).unwrap_or(0))
}

impl Server {
    /// What stands in the way of following it, whatever is published. Each reason comes with the name of its check.
    pub fn obstacles(&self, source: &Source, has_slot: bool) -> Vec<(&'static str, &'static str)> {
        // With a wildcard, writers would wait for the follower while the follower waits for them.
        let is_own = |name: &str| name == "*" || name.eq_ignore_ascii_case(APPLICATION_NAME);
        let could_be_synchronous = self.standby_names.split([' ', ',', '(', ')', '"', '\t']).any(is_own);
        let checks = [
            ("version", self.version < 150_000, "it needs PostgreSQL 15 or later"),
            (
                "version",
                loses_changes(self.version),
                "this release of PostgreSQL can leave changes out of its stream: update it to 15.13, 16.9, 17.5 or later",
            ),
            ("primary", self.is_replica, "the server is a replica: give the primary, and list this one in `replicas`"),
            ("wal_level", self.wal_level != "logical", "`wal_level` is not `logical`: set it, and restart the server"),
            ("rights", !self.may_replicate, "the user needs the REPLICATION attribute"),
            (
                "standbys",
                could_be_synchronous,
                "`synchronous_standby_names` would make the follower a synchronous standby: name your standbys there, \
                 without `*` or `cacheable`",
            ),
            (
                "disk",
                self.is_wal_unlimited && !source.allows_unlimited_wal && !has_slot,
                "`max_slot_wal_keep_size` is unlimited, so a stopped follower could fill the disk: set it, or set \
                 `allow_unlimited_wal`",
            ),
        ];
        checks.into_iter().filter(|(_, fails, _)| *fails).map(|(check, _, reason)| (check, reason)).collect()
    }

    pub fn require_fit(&self, source: &Source, has_slot: bool) -> Result<(), Problem> {
        match self.obstacles(source, has_slot).first() {
            // A name can lead to a replica for a moment during a failover.
            Some(("primary", reason)) => Err(Problem::failed(reason)),
            Some((_, reason)) => Err(Problem::Refused((*reason).to_owned())),
            None => Ok(()),
        }
    }

    /// Names this run of the server with its publication. A position in the stream holds only while that stays the same.
    pub fn identity(&self, source: &Source) -> Result<String, Problem> {
        let fault = match &self.publication {
            Some(Publication { oid, is_complete: true }) => return Ok(format!("{} {oid}", self.run)),
            Some(_) => "must publish all four kinds of change, without `publish_via_partition_root`",
            None => "does not exist",
        };
        Err(Problem::Refused(format!("the publication {} {fault}: see `cacheable follow sql`", source.publication)))
    }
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
    fn sees(&self, low_bits: u32) -> bool {
        let distance = low_bits.wrapping_sub(self.next as u32).cast_signed();
        distance < 0 && !self.running.contains(&self.next.wrapping_add_signed(distance.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::{Snapshot, loses_changes};

    #[test]
    fn only_releases_before_the_fix_lose_changes() {
        assert_eq!([150_005, 150_012, 160_000, 160_008, 170_004].map(loses_changes), [true; 5]);
        assert_eq!([150_013, 160_009, 170_005, 180_000].map(loses_changes), [false; 4]);
    }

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
