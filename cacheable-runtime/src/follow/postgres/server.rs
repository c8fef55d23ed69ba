//! Whether a server can be followed as it is set up.

use postgres_protocol::escape::escape_identifier;
use tokio_postgres::types::Type;

use super::address::APPLICATION_NAME;
use super::control::{Control, RUN, unsigned};
use super::vendor::Vendor;
use super::{FollowError, PostgresConfig};

pub(super) struct Server {
    pub version: i32,
    pub vendor: Option<Vendor>,
    wal_level: String,
    is_wal_unlimited: bool,
    is_replica: bool,
    standby_names: String,
    pub rights: Rights,
    has_free_slot: bool,
    pub publication: Option<Publication>,
    /// A crash can lose commits that were already read, and a promoted replica is another server.
    pub run: String,
    pub position: u64,
    /// A client is connected to another of its databases.
    pub has_neighbours: bool,
}

/// Of one role.
pub(super) struct Rights {
    pub may_replicate: bool,
    pub may_emit: bool,
}

pub(super) struct Publication {
    oid: u32,
    /// Every kind of change, and each partition under its own name.
    pub is_complete: bool,
}

/// What stands in the way of following a server, whatever is published.
pub(super) struct Obstacle {
    pub check: Check,
    pub reason: String,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Check {
    Version,
    Primary,
    WalLevel,
    Rights,
    Standbys,
    Replicas,
    Disk,
    Slots,
}

impl Check {
    pub fn name(self) -> &'static str {
        ["version", "primary", "wal_level", "rights", "standbys", "replicas", "disk", "slots"][self as usize]
    }
}

/// The columns of [`Rights`], for the role `r`.
fn rights() -> String {
    let on_rds = "SELECT FROM pg_roles WHERE rolname = 'rds_replication' AND pg_has_role(r.oid, oid, 'member')";
    format!("r.rolreplication OR r.rolsuper OR EXISTS ({on_rds}), {}", may_emit("r.oid"))
}

/// `role` is an expression in SQL.
pub(crate) fn may_emit(role: &str) -> String {
    format!(
        "(SELECT bool_and(has_function_privilege({role}, oid, 'EXECUTE')) FROM pg_proc
            WHERE proname = 'pg_logical_emit_message' AND proargtypes[2] = 'text'::regtype) IS NOT FALSE"
    )
}

impl Rights {
    pub async fn of_new_role(control: &Control) -> Result<Self, FollowError> {
        let row = control.row(&format!("SELECT {}", may_emit("'public'")), &[]).await?;
        Ok(Self { may_replicate: false, may_emit: row.try_get(0)? })
    }

    /// `None` if there is no such role.
    pub async fn of(control: &Control, role: &str) -> Result<Option<Self>, FollowError> {
        let query = format!("SELECT {} FROM pg_roles r WHERE rolname = $1", rights());
        let row = control.rows(&query, &[(&role, Type::TEXT)]).await?.pop();
        row.map(|row| Ok(Self { may_replicate: row.try_get(0)?, may_emit: row.try_get(1)? })).transpose()
    }
}

impl Server {
    pub async fn of(control: &Control, source: &PostgresConfig) -> Result<Self, FollowError> {
        // Aurora has no position until its `wal_level` is set. The other names are those of databases that nobody's
        // tenant has: the default one, and those of the hosted services.
        let query = format!(
            "
            SELECT current_setting('server_version_num')::int, {mark}, current_setting('wal_level'),
                current_setting('max_slot_wal_keep_size', true) = '-1', pg_is_in_recovery(),
                current_setting('synchronous_standby_names'), {rights},
                (SELECT count(*) FROM pg_replication_slots) < current_setting('max_replication_slots')::int, {RUN},
                CASE WHEN NOT pg_is_in_recovery() AND current_setting('wal_level') = 'logical'
                    THEN (pg_current_wal_lsn() - '0/0')::int8 END,
                EXISTS (SELECT FROM pg_stat_get_activity(NULL) a JOIN pg_database d ON d.oid = datid
                    WHERE usesysid IS NOT NULL AND NOT datistemplate AND datname NOT IN (current_database(),
                        'postgres', 'rdsadmin', 'cloudsqladmin', 'azure_maintenance', 'azure_sys', '_supabase')),
                p.oid, p.pubinsert AND p.pubupdate AND p.pubdelete AND p.pubtruncate AND NOT p.pubviaroot
            FROM pg_roles r LEFT JOIN pg_publication p ON p.pubname = $1 WHERE rolname = current_user",
            mark = Vendor::MARK,
            rights = rights()
        );
        let row = control.row(&query, &[(&source.publication, Type::TEXT)]).await?;
        let publication = row.try_get::<_, Option<u32>>(12)?.zip(row.try_get(13)?);
        Ok(Self {
            version: row.try_get(0)?,
            vendor: row.try_get::<_, Option<&str>>(1)?.and_then(Vendor::of_mark),
            wal_level: row.try_get(2)?,
            is_wal_unlimited: row.try_get::<_, Option<bool>>(3)?.unwrap_or(true),
            is_replica: row.try_get(4)?,
            standby_names: row.try_get(5)?,
            rights: Rights { may_replicate: row.try_get(6)?, may_emit: row.try_get(7)? },
            has_free_slot: row.try_get(8)?,
            run: row.try_get(9)?,
            position: unsigned(&row, 10)?,
            has_neighbours: row.try_get(11)?,
            publication: publication.map(|(oid, is_complete)| Publication { oid, is_complete }),
        })
    }

    pub fn obstacles(&self, source: &PostgresConfig, has_slot: bool) -> Vec<Obstacle> {
        let mut all = Vec::new();
        let mut add = |check, reason: &str| all.push(Obstacle { check, reason: reason.to_owned() });
        if self.version < 150_000 {
            add(Check::Version, "it needs PostgreSQL 15 or later");
        } else if loses_changes(self.version) {
            add(
                Check::Version,
                "this release of PostgreSQL can leave changes out of its stream: update it to 15.13, 16.9, 17.5 or later",
            );
        }
        if self.is_replica {
            add(Check::Primary, "the server is a replica: give the primary, and list this one in `replicas`");
        }
        if self.wal_level != "logical" {
            let remedy = self.vendor.map_or("set it, and restart the server", Vendor::wal_level_remedy);
            add(Check::WalLevel, &format!("`wal_level` is not `logical`: {remedy}"));
        }
        if !self.rights.may_replicate {
            let grant = Vendor::replication_grant(self.vendor, self.version, &escape_identifier(&source.primary.user));
            add(
                Check::Rights,
                &format!("the user needs the REPLICATION right: {}", grant.as_deref().unwrap_or_else(|how| how)),
            );
        }
        if !self.rights.may_emit {
            add(Check::Rights, "the user needs EXECUTE on `pg_logical_emit_message`, for the heartbeat");
        }
        // With a wildcard, writers would wait for the follower while the follower waits for them.
        let is_own = |name: &str| name == "*" || name.eq_ignore_ascii_case(APPLICATION_NAME);
        if self.standby_names.split([' ', ',', '(', ')', '"', '\t']).any(is_own) {
            add(
                Check::Standbys,
                "`synchronous_standby_names` would make the follower a synchronous standby: name your standbys there, \
                 without `*` or `cacheable`",
            );
        }
        if self.vendor == Some(Vendor::Aurora) && !source.replicas.is_empty() {
            add(
                Check::Replicas,
                "Aurora's readers do not say how far they are: set `replica_lag` in place of `replicas`",
            );
        }
        if self.is_wal_unlimited && !source.allows_unlimited_wal && !has_slot {
            let remedy = self.vendor.map_or("set it, or set `allow_unlimited_wal`", Vendor::wal_limit_remedy);
            add(
                Check::Disk,
                &format!("`max_slot_wal_keep_size` is unlimited, so a stopped follower could fill the disk: {remedy}"),
            );
        }
        if !self.has_free_slot && !has_slot {
            add(Check::Slots, "all replication slots are in use: raise `max_replication_slots`, or drop a slot");
        }
        all
    }

    pub fn require_fit(&self, source: &PostgresConfig, has_slot: bool) -> Result<(), FollowError> {
        match self.obstacles(source, has_slot).into_iter().next() {
            // A name can lead to a replica for a moment during a failover.
            Some(Obstacle { check: Check::Primary, reason }) => Err(FollowError::Failed(reason)),
            Some(Obstacle { reason, .. }) => Err(FollowError::Refused(reason)),
            None => Ok(()),
        }
    }

    /// Names this run of the server with its publication. A position in the stream holds only while that stays the same.
    pub fn identity(&self, source: &PostgresConfig) -> Result<String, FollowError> {
        let fault = match &self.publication {
            Some(Publication { oid, is_complete: true }) => return Ok(format!("{} {oid}", self.run)),
            Some(_) => "must publish all four kinds of change, without `publish_via_partition_root`",
            None => "does not exist",
        };
        Err(FollowError::Refused(format!("the publication {} {fault}: see `cacheable follow sql`", source.publication)))
    }
}

/// Earlier releases leave a table's changes out of the stream if it is published during a transaction that writes to it.
fn loses_changes(version: i32) -> bool {
    matches!(version, 150_000..150_013 | 160_000..160_009 | 170_000..170_005)
}

#[cfg(test)]
mod tests {
    use super::loses_changes;

    #[test]
    fn only_releases_before_the_fix_lose_changes() {
        assert_eq!([150_005, 150_012, 160_000, 160_008, 170_004].map(loses_changes), [true; 5]);
        assert_eq!([150_013, 160_009, 170_005, 180_000].map(loses_changes), [false; 4]);
    }
}
