//! The Redis tier: the only code that names the `redis` crate.

mod batch;
mod board;
mod clear;
mod departure;
mod dial;
mod discovery;
mod doctor;
mod entries;
mod failure;
mod filters;
mod gather;
mod line;
mod lock;
mod names;
mod node;
mod panel;
mod queue;
mod script;
mod sentinels;
mod subscriber;
mod topology;
mod watchdog;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use redis::{Cmd, FromRedisValue};

pub(crate) use self::board::{Board, Note};
pub(crate) use self::dial::{Access, Location};
use self::dial::{Dialer, Obstacle};
pub use self::doctor::{Finding, Severity};
pub(crate) use self::entries::{Fence, Removal, TagTokens};
pub(crate) use self::failure::{Failure, Outcome};
pub(crate) use self::filters::SharedFilter;
pub(crate) use self::gather::together;
pub(crate) use self::lock::{Attempt, Lock, LockRequest};
use self::names::Names;
pub(crate) use self::names::Part;
use self::node::{Network, Node};
use self::subscriber::Subscription;
pub(crate) use self::subscriber::{Listener, Wake};
use self::topology::Topology;
use self::watchdog::Watchdog;
use crate::clock::{AtomicMoment, Moment};
use crate::error::Error;
use crate::key::Key;
use crate::tasks::Tasks;

pub(crate) struct RedisSettings<'a> {
    pub location: &'a Location,
    pub access: Access,
    pub prefix: &'a str,
    pub timeout: Duration,
    pub lease: Duration,
}

pub(crate) struct Redis {
    topology: Arc<Topology>,
    names: Names,
    /// Tells this cache's own messages from those of others: 16 hex digits.
    pub origin: String,
    pub timeout: Duration,
    lease: Duration,
    watchdog: Watchdog,
    subscription: Subscription,
    tasks: Tasks,
}

/// The state of the connections.
pub(crate) struct Health {
    pub is_degraded: bool,
    pub is_any_up: bool,
    pub errors: u64,
    pub outages: u64,
}

/// 64 bits that no seed of the application's can repeat in another process.
pub(crate) fn nonce() -> u64 {
    use std::hash::BuildHasher;
    std::hash::RandomState::new().hash_one(())
}

fn token() -> String {
    format!("{:016x}", nonce())
}

impl Redis {
    /// Fails on what only other settings can mend. After an outage it goes on trying by itself.
    pub async fn connect(settings: RedisSettings<'_>, tasks: &Tasks) -> Result<Arc<Self>, Error> {
        let dialer = Dialer::new(settings.location, settings.access, settings.timeout)?;
        let names = Names::new(settings.prefix, dialer.database());
        let network = Network {
            dialer,
            is_cluster: matches!(settings.location, Location::Cluster(_)),
            probe_keys: ["a", "b"].map(|name| names.own("probe", name, "")),
            errors: AtomicU64::new(0),
            outages: AtomicU64::new(0),
            cluster_down_until: AtomicMoment::default(),
        };
        let topology = Arc::new(Topology::new(network, tasks.clone()));
        match settings.location {
            Location::Url(_) | Location::Pool(_) => topology.use_single_server(),
            Location::Cluster(_) => tasks.service(Arc::clone(&topology).follow_cluster()),
            Location::Sentinel(_, name) => {
                tasks.service(Arc::clone(&topology).follow_sentinels(name.trim().to_owned()))
            }
        }
        match topology.first_contact().await {
            Ok(()) => {}
            Err(Obstacle::Setting(problem)) => return Err(Error::setting(settings.location.setting(), problem)),
            Err(Obstacle::Outage(reason)) => tracing::warn!(%reason, "Redis is unreachable; the cache starts degraded"),
        }
        let redis = Arc::new(Self {
            topology,
            names,
            origin: token(),
            timeout: settings.timeout,
            lease: settings.lease,
            watchdog: Watchdog::default(),
            subscription: Subscription::default(),
            tasks: tasks.clone(),
        });
        tasks.service(Arc::clone(&redis).renew_locks());
        Ok(redis)
    }

    pub fn prefix(&self) -> &str {
        &self.names.prefix
    }

    pub fn is_cluster(&self) -> bool {
        self.topology.network.is_cluster
    }

    pub fn slot(&self, key: &Key) -> u16 {
        self.topology.slot(key.as_bytes())
    }

    pub fn slots(&self) -> impl Iterator<Item = u16> + use<> {
        (0..).take(self.topology.slot_count())
    }

    /// Whether the breaker in front of this slot is closed.
    pub fn is_reachable(&self, slot: u16) -> bool {
        self.topology.with_owner(slot, |node| node.is_up()).unwrap_or(false)
    }

    /// Whether any part of Redis is known to be away. A new primary that has yet to connect is not.
    pub fn has_outage(&self) -> bool {
        self.topology.has_trouble(Node::is_down)
    }

    /// When the clock of the key's node reaches `millis`, or a little before.
    pub fn moment_of(&self, key: &Key, millis: u64) -> Moment {
        self.topology.with_owner(self.slot(key), |node| node.moment_of(millis)).unwrap_or(Moment::PAST)
    }

    pub fn health(&self) -> Health {
        let (primaries, network) = (self.topology.primaries(), &self.topology.network);
        Health {
            is_degraded: !self.topology.is_healthy(),
            is_any_up: primaries.iter().any(|node| node.is_up()),
            errors: network.errors.load(Ordering::Relaxed),
            outages: network.outages.load(Ordering::Relaxed),
        }
    }

    /// Queues a command for the node of the keys that have `hash_tag` between their braces.
    fn call<T: FromRedisValue>(&self, hash_tag: &[u8], command: Cmd) -> impl Future<Output = Outcome<T>> + use<T> {
        self.topology.call(self.topology.slot(hash_tag), command)
    }
}
