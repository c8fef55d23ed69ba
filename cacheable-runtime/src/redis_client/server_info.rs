//! A server's answer to `INFO`, and the hazards in it that no command of the cache would show.

/// These give a `redis_version` too, but it says little about what they can do.
const PRODUCTS: [&str; 5] = ["valkey", "kvrocks", "dragonfly", "garnet", "upstash"];
const OLDEST_VERSION: (u32, u32) = (6, 2);

/// It is empty if the server does not say.
#[derive(Default)]
pub(crate) struct ServerInfo(pub String);

/// Why a server that runs every command is still unsafe. The message gives the cause and the remedy.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Hazard {
    #[error("version {0} is older than 6.2: upgrade the server")]
    OldVersion(String),
    #[error("it is a replica that takes writes, and no other server gets them: connect to its primary")]
    WritableReplica,
    #[error("it is one of several primaries, so an old value can come back from another: use `active-replica no`")]
    ActiveReplica,
    #[error("Upstash may read from a replica that is behind, and then gives an old value: use another service")]
    Upstash,
    /// Neither `INFO` nor `CONFIG GET` shows that mode.
    #[error(
        "Garnet's scripts are atomic only with `--lua-transaction-mode`, and it does not say whether it has that: check \
         that it is started with this flag"
    )]
    Garnet,
}

impl ServerInfo {
    pub fn field(&self, name: &str) -> Option<&str> {
        self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
    }

    /// Its name and version, unless it is Redis itself.
    pub fn product(&self) -> Option<(&'static str, &str)> {
        PRODUCTS.into_iter().find_map(|product| Some((product, self.field(&format!("{product}_version"))?)))
    }

    /// The server must have taken a write just before, or be a Cluster's node.
    pub fn hazards(&self) -> impl Iterator<Item = Hazard> {
        let role = self.field("role");
        // A primary that was demoted after that write is only an outage, and a Cluster's replica redirects writes.
        let is_writable_replica = role == Some("slave")
            && self.field("slave_read_only") != Some("1")
            && self.field("cluster_enabled") != Some("1");
        let hazards = [
            self.old_version().map(|version| Hazard::OldVersion(version.escape_debug().to_string())),
            is_writable_replica.then_some(Hazard::WritableReplica),
            (role == Some("active-replica")).then_some(Hazard::ActiveReplica),
            self.field("upstash_version").map(|_| Hazard::Upstash),
            self.field("garnet_version").map(|_| Hazard::Garnet),
        ];
        hazards.into_iter().flatten()
    }

    fn old_version(&self) -> Option<&str> {
        let version = self.field("redis_version")?;
        let mut numbers = version.split('.').map(|number| number.parse::<u32>().ok());
        let is_old = (numbers.next()??, numbers.next()??) < OLDEST_VERSION && self.product().is_none();
        is_old.then_some(version)
    }
}
