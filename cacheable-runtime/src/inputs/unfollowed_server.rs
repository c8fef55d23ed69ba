//! Why an eviction could come before a pool's server has the change, or not at all.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(not(feature = "postgres"), expect(dead_code, reason = "only a driver can tell"))]
pub(crate) enum UnfollowedServer {
    NoFollower,
    OtherDatabase,
    CopyOrRestarted,
    UnlistedReplica,
    /// Its lag is set, but it may be the replica of another server.
    UnknownReplica,
}

impl UnfollowedServer {
    pub fn reason(self) -> &'static str {
        match self {
            Self::NoFollower => "no follower has been heard of",
            Self::OtherDatabase => "its pool is for another database than the one that is followed",
            Self::CopyOrRestarted => {
                "its pool's server is not the one that is followed: it is a copy, or it has just restarted"
            }
            Self::UnlistedReplica => {
                "its pool is on a replica that the follower does not wait for: list it in `replicas`, or set `replica_lag`"
            }
            Self::UnknownReplica => {
                "its pool is on a replica of an unknown server: list it in `replicas`, or give the roles of the pool and \
                 the follower EXECUTE on `pg_control_system`"
            }
        }
    }
}
