//! What a driver needs of the follower: dependencies that no function has declared, and whether its server is followed.

use std::sync::{Arc, Weak};

use parking_lot::RwLock;

use super::FollowStatus;
use super::view::{Goal, View};
use crate::follow::dependency::Dependency;
use crate::follow::record::{Record, Servers, State};
use crate::inputs::UnfollowedServer;

/// Each dependency adds an eviction to each change of its table. Past this many on one table, new ones read all columns.
const MAX_WITH_OWN_COLUMNS: usize = 24;
/// Past this many, new ones are the whole table.
const MAX_WITH_OWN_ROWS: usize = 48;

/// A function can name its cache, so a pool cannot know which caches its writes concern.
static POLLING_CACHES: RwLock<Vec<Weak<FollowStatus>>> = RwLock::new(Vec::new());

/// A dependency that has been asked for.
#[derive(Clone, Copy)]
pub(crate) struct Ticket {
    pub place: usize,
    /// The table has too many dependencies, so this one has lost its conditions.
    pub is_widened: bool,
}

/// The follower's last word on a dependency.
pub(crate) enum Standing {
    Followed {
        token: u64,
        fingerprint: u64,
    },
    /// With the reason.
    Unfollowed(String),
    Undecided,
}

/// The server behind a driver's connection.
#[derive(Clone, Default, serde::Deserialize)]
pub(crate) struct Server {
    pub run: String,
    pub is_replica: bool,
    #[serde(skip)]
    pub cluster: Option<i64>,
}

impl Server {
    /// Whether it holds the followed database, perhaps as a replica, or after a failover that the record does not show yet.
    fn is_in_cluster_of(&self, record: &Record) -> bool {
        let database = |run: &str| run.splitn(3, ' ').nth(2).map(str::to_owned);
        let clusters = self.cluster.zip(record.servers.cluster);
        database(&self.run) == database(record.run()) && clusters.is_none_or(|(own, followed)| own == followed)
    }
}

impl FollowStatus {
    pub fn ask_derived(&self, dependency: &Dependency, function: &'static str) -> Ticket {
        let (known, wanted) = {
            let view = self.view.read();
            let wanted =
                if view.places.contains_key(dependency) { None } else { Some(within_limits(&view, dependency)) };
            (view.places.get(wanted.as_ref().unwrap_or(dependency)).copied(), wanted)
        };
        let wanted = wanted.as_ref().unwrap_or(dependency);
        let place = known.unwrap_or_else(|| self.view.write().ask(wanted.clone(), function, self.config.clock.now()));
        Ticket { place, is_widened: wanted.columns.len() < dependency.columns.len() }
    }

    pub fn standing(&self, place: usize) -> Standing {
        let view = self.view.read();
        let asked = &view.asked[place];
        match (asked.last_token().zip(asked.fingerprint), &asked.state) {
            (Some((token, fingerprint)), _) => Standing::Followed { token, fingerprint },
            (None, None | Some(State::Starting)) if !self.is_over_limit(&view, asked) => Standing::Undecided,
            _ => self.why_without_token(&view, asked).map_or(Standing::Undecided, Standing::Unfollowed),
        }
    }

    pub fn why_not_read(&self, server: &Server) -> Option<UnfollowedServer> {
        let view = self.view.read();
        let Some(record) = &view.last_record else { return Some(UnfollowedServer::NoFollower) };
        let is_listed = server.is_replica && record.servers.replicas.contains(&Servers::stamp(&server.run));
        if server.run == record.run() || is_listed {
            None
        } else if !server.is_in_cluster_of(record) {
            Some(UnfollowedServer::OtherDatabase)
        } else if !server.is_replica {
            Some(UnfollowedServer::CopyOrRestarted)
        } else if self.config.replica_lag.is_zero() {
            Some(UnfollowedServer::UnlistedReplica)
        } else if server.cluster.is_none() || record.servers.cluster.is_none() {
            Some(UnfollowedServer::UnknownReplica)
        } else {
            None
        }
    }

    /// The caches that a commit on this server may concern. `current` counts even before it has heard of a follower.
    pub fn concerned_by(server: &Server, current: Option<&Arc<Self>>) -> Vec<Arc<Self>> {
        let is_current = |one: &Arc<Self>| current.is_some_and(|current| Arc::ptr_eq(current, one));
        current.into_iter().for_each(Self::start_polling);
        let is_concerned = |one: &Arc<Self>| {
            let follows = one.view.read().last_record.as_ref().map(|record| server.is_in_cluster_of(record));
            !one.tasks.is_stopped() && follows.unwrap_or_else(|| is_current(one))
        };
        POLLING_CACHES.read().iter().filter_map(Weak::upgrade).filter(is_concerned).collect()
    }

    pub(super) fn join_polling_caches(self: &Arc<Self>) {
        let mut all = POLLING_CACHES.write();
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(self));
    }

    /// Keeps this process from its entries until a heartbeat from after this call has passed. That also covers DDL.
    pub fn skip_entries_until_next_beat(&self) {
        let (view, goal) = (&mut *self.view.write(), Goal { moment: self.config.clock.now(), barrier: None });
        view.promised = Some(goal.clone().and(view.promised.take()));
        self.owe(view, goal);
    }
}

fn within_limits(view: &View, dependency: &Dependency) -> Dependency {
    let mut wanted = dependency.clone();
    let count = view.asked.iter().filter(|asked| asked.dependency.table == dependency.table).count();
    if count >= MAX_WITH_OWN_COLUMNS {
        wanted.selected.clear();
    }
    if count >= MAX_WITH_OWN_ROWS && !view.places.contains_key(&wanted) {
        wanted.columns.clear();
    }
    wanted
}
