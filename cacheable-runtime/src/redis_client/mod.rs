//! A Redis client that knows nothing of the cache: routing, pipelining, and a circuit breaker for each server.
//!
//! The `redis` crate logs in and subscribes. Its Cluster and Sentinel clients are not used, because they have no circuit
//! breaker for each shard, and follow one sentinel without comparing epochs.

mod cluster;
mod commands;
mod connect_error;
mod connector;
mod credentials;
mod dialect;
mod dispatcher;
mod error;
pub(crate) mod fetched;
mod location;
mod network;
mod node;
mod packer;
mod pipeline;
pub(crate) mod pipelined;
mod probe;
mod reads;
mod request;
mod request_queue;
mod resp;
mod script;
mod sentinel;
mod sentinel_quorum;
mod server_info;
mod socket;
#[cfg(feature = "tls")]
mod tls;
mod topology;
mod upkeep;
mod wire;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

pub(crate) use self::commands::Commands;
pub(crate) use self::connect_error::{ConnectError, is_crowded};
pub(crate) use self::connector::{Access, Connector};
pub use self::credentials::Credentials;
pub(crate) use self::credentials::Secret;
pub(crate) use self::dialect::Dialect;
pub(crate) use self::error::{Refusal, RefusalKind, RequestError, parse};
pub(crate) use self::fetched::{Fetched, Read};
pub(crate) use self::location::Location;
pub(crate) use self::network::range_of;
use self::network::{Discovery, Network};
pub(crate) use self::node::{Node, State};
pub(crate) use self::pipelined::{pipelined, together};
pub(crate) use self::request::{Name, Operation, Priority};
pub(crate) use self::script::{Script, ScriptCall};
pub(crate) use self::server_info::{Hazard, ServerInfo};
pub(crate) use self::topology::Topology;
use crate::base::{AtomicInstant, Error, Tasks};

/// Finds the primaries, and waits for the first attempt to reach each.
pub(crate) async fn connect(
    location: &Location,
    connector: Connector,
    probe_prefix: String,
    group_arguments: Vec<Vec<String>>,
    tasks: &Tasks,
) -> Result<Arc<Topology>, Error> {
    let discovery = match location {
        Location::Url(_) | Location::Pool(_) => Discovery::None,
        Location::Cluster(_) => Discovery::Cluster,
        Location::Sentinel(..) => Discovery::Sentinel,
    };
    let network = Network {
        connector,
        discovery,
        is_sharded: AtomicBool::new(discovery == Discovery::Cluster),
        probe_prefix,
        group_arguments,
        connections: AtomicU32::new(0),
        primaries_changed: Default::default(),
        errors: AtomicU64::new(0),
        outages: AtomicU64::new(0),
        cluster_down_until: AtomicInstant::default(),
    };
    let topology = Arc::new(Topology::new(network, tasks.clone()));
    match location {
        Location::Url(_) | Location::Pool(_) => topology.use_single_server(),
        Location::Cluster(_) => tasks.spawn_background(cluster::follow(Arc::clone(&topology))),
        Location::Sentinel(_, name) => {
            tasks.spawn_background(sentinel::follow(Arc::clone(&topology), name.trim().to_owned()))
        }
    }
    match topology.first_connection().await {
        Ok(()) => {}
        Err(ConnectError::Setting(problem)) => return Err(Error::setting(location.setting(), problem)),
        Err(ConnectError::Outage(reason)) => tracing::warn!(%reason, "Redis is unreachable; the cache starts degraded"),
    }
    Ok(topology)
}
