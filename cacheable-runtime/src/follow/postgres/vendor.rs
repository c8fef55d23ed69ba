//! The hosted services, each of which has its own way to change what `ALTER SYSTEM` changes elsewhere.

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Vendor {
    Aurora,
    Rds,
    CloudSql,
    Azure,
    Neon,
    Supabase,
}

impl Vendor {
    /// Gives the name of what only that service has: a function or a role.
    pub const MARK: &str = "coalesce((SELECT min(proname::text) FROM pg_proc WHERE proname = 'aurora_version'),
        (SELECT min(rolname::text) FROM pg_roles
            WHERE rolname IN ('rds_superuser', 'cloudsqlsuperuser', 'azure_pg_admin', 'neon_superuser', 'supabase_admin')))";

    pub fn of_mark(mark: &str) -> Option<Self> {
        Some(match mark {
            "aurora_version" => Self::Aurora,
            "rds_superuser" => Self::Rds,
            "cloudsqlsuperuser" => Self::CloudSql,
            "azure_pg_admin" => Self::Azure,
            "neon_superuser" => Self::Neon,
            "supabase_admin" => Self::Supabase,
            _ => return None,
        })
    }

    pub fn wal_level_remedy(self) -> &'static str {
        match self {
            Self::Aurora => {
                "set `rds.logical_replication` to 1 in Aurora's cluster parameter group, and reboot the writer"
            }
            Self::Rds => "set `rds.logical_replication` to 1 in the RDS parameter group, and reboot the instance",
            Self::CloudSql => "turn on the Cloud SQL flag `cloudsql.logical_decoding`, which restarts the instance",
            Self::Azure => "set it in Azure's server parameters, and restart the server",
            Self::Neon => "enable logical replication in the settings of the Neon project",
            Self::Supabase => "Supabase has it by default, so ask its support",
        }
    }

    pub fn wal_limit_remedy(self) -> &'static str {
        match self {
            Self::Aurora => "set it in Aurora's cluster parameter group, or set `allow_unlimited_wal`",
            Self::Rds => "set it in the RDS parameter group, or set `allow_unlimited_wal`",
            Self::CloudSql => "set it as a Cloud SQL flag where that is offered, or set `allow_unlimited_wal`",
            Self::Azure => "Azure does not let you change it, so set `allow_unlimited_wal`, and alert on the storage",
            Self::Neon => "Neon manages it, so set `allow_unlimited_wal`",
            Self::Supabase => "set it with `supabase postgres-config update`, or set `allow_unlimited_wal`",
        }
    }

    /// What lets a role replicate. `Err` says what to do where no statement does.
    pub fn replication_grant(vendor: Option<Self>, version: i32, role: &str) -> Result<String, &'static str> {
        match vendor {
            Some(Self::Aurora | Self::Rds) => Ok(format!("GRANT rds_replication TO {role};")),
            Some(Self::Neon) => Err("create the follower's role in Neon's console, which lets it replicate"),
            Some(Self::Supabase) if version < 170_000 => Err("before 17, Supabase lets only `postgres` replicate"),
            _ => Ok(format!("ALTER ROLE {role} REPLICATION;")),
        }
    }
}
