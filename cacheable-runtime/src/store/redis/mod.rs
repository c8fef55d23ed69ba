//! The Redis store: the cache's commands. `client` has the connections that carry them.

mod check_in;
mod clear;
mod doctor;
mod entries;
mod filters;
mod fleet_mode;
mod key_names;
mod lock;
mod marks;
mod pubsub;
mod queue;
mod record;
mod script;
mod shared_map;
mod tag_search;
mod tags;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::{FutureExt, TryFutureExt};
use parking_lot::Mutex;
use redis::{FromRedisValue, Value};

pub use self::doctor::{Finding, Severity};
use self::key_names::{KeyNames, RANGES};
use super::held_locks::HeldLocks;
use super::types::{Health, Reply, StoreError};
use super::waiters::{QueueSignals, Waiters};
use crate::base::{Error, Tasks, millis, token};
use crate::config::Config;
use crate::key::Key;
pub use crate::redis_client::Credentials;
pub(crate) use crate::redis_client::{Access, Location, Secret};
use crate::redis_client::{Commands, Connector, Dialect, Operation, Priority, Topology};

pub(crate) struct Redis {
    topology: Arc<Topology>,
    names: KeyNames,
    /// Tells this cache's own messages from those of others: 16 hex digits.
    origin: String,
    /// Where evictions are announced, for each of some equal ranges of slots.
    range_channels: Vec<String>,
    held_locks: HeldLocks,
    replica_lag: Duration,
    /// The latest that any primary's register has given.
    void_until: AtomicU64,
    pub(super) waiters: Arc<Waiters>,
    pub(super) queue_signals: QueueSignals,
    /// Why the last subscription ended.
    subscription_problem: Mutex<String>,
    tasks: Tasks,
}

impl Redis {
    /// Fails only if the settings are wrong. If Redis is unreachable, it goes on trying in the background.
    pub async fn connect(
        location: &Location,
        access: Access,
        prefix: &str,
        config: &Config,
        tasks: &Tasks,
    ) -> Result<Arc<Self>, Error> {
        let connector = Connector::new(location, access, config.redis_timeout)?;
        let names = KeyNames::new(prefix, connector.database());
        let origin = token();
        let range_channels: Vec<String> = match location {
            Location::Cluster(_) => (0..RANGES).map(|range| names.range_events(range)).collect(),
            _ => vec![names.events.clone()],
        };
        // `group.lua` names them.
        let arguments =
            |range_channel| vec![names.events.clone(), range_channel, origin.clone(), millis(config.lease).to_string()];
        let group_arguments = range_channels.iter().cloned().map(arguments).collect();
        let redis = Arc::new(Self {
            topology: crate::redis_client::connect(location, connector, names.probe_prefix(), group_arguments, tasks)
                .await?,
            names,
            origin,
            range_channels,
            held_locks: HeldLocks::new(config, tasks.clone()),
            replica_lag: config.replica_lag,
            void_until: AtomicU64::new(0),
            waiters: Arc::default(),
            queue_signals: QueueSignals::default(),
            subscription_problem: Mutex::default(),
            tasks: tasks.clone(),
        });
        tasks.spawn_background(Arc::clone(&redis).renew_locks());
        Ok(redis)
    }

    pub fn prefix(&self) -> &str {
        &self.names.prefix
    }

    fn is_cluster(&self) -> bool {
        self.topology.network.is_cluster()
    }

    /// Whether one endpoint stands for several servers.
    pub(super) fn hides_shards(&self) -> bool {
        !self.is_cluster() && self.topology.network.is_sharded.load(Ordering::Relaxed)
    }

    pub(super) fn slot(&self, key: &Key) -> u16 {
        self.topology.slot(key.as_bytes())
    }

    pub(super) fn slot_count(&self) -> usize {
        self.topology.slot_count()
    }

    pub(super) fn is_reachable(&self, slot: u16) -> bool {
        self.topology.with_owner(slot, |node| node.is_up()).unwrap_or(false)
    }

    pub(super) fn is_any_reachable(&self) -> bool {
        self.topology.primaries().iter().any(|node| node.is_up())
    }

    /// Whether any part of Redis is known to be away. A new primary that has yet to connect is not.
    pub(super) fn has_outage(&self) -> bool {
        self.topology.has_trouble(|node| node.is_down() || node.is_in_doubt())
    }

    pub(super) fn health(&self) -> Health {
        let network = &self.topology.network;
        Health {
            is_degraded: self.topology.has_trouble(|node| !(node.is_up() && node.is_trusted())),
            is_subscribed: self.waiters.is_subscribed(),
            errors: network.errors.load(Ordering::Relaxed),
            outages: network.outages.load(Ordering::Relaxed),
        }
    }

    fn dialect(&self, key: &Key) -> Dialect {
        self.topology.with_owner(self.slot(key), |node| node.dialect()).unwrap_or(Dialect::ScriptsOnly)
    }

    /// Queues `N` commands for the key's node.
    fn send<const N: usize>(&self, key: &Key, commands: Commands) -> impl Reply<[Value; N]> + use<N> {
        self.topology.send(key.as_bytes(), commands.into(), Priority::InOrder).map(|answer| {
            match answer?.into_value() {
                Value::Array(answers) => answers.try_into().map_err(|_| StoreError::BadReply),
                _ => Err(StoreError::BadReply),
            }
        })
    }

    /// Queues a command for the node of the keys that have `hash_tag` between their braces.
    fn call<T: FromRedisValue>(&self, hash_tag: &[u8], operation: Operation) -> impl Reply<T> + use<T> {
        self.topology.call(hash_tag, operation).err_into()
    }
}
