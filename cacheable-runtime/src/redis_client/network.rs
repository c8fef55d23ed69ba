//! What all nodes of one cache have in common.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use tokio::sync::Notify;

use super::connector::Connector;
use super::request::Name;
use crate::base::AtomicInstant;

pub(crate) const CLUSTER_SLOTS: u16 = 16384;

/// How the primaries are found.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Discovery {
    /// The settings name one endpoint.
    None,
    Cluster,
    Sentinel,
}

pub(crate) struct Network {
    pub connector: Connector,
    pub discovery: Discovery,
    /// Two keys can be on different servers, in a Cluster or behind one endpoint.
    pub is_sharded: AtomicBool,
    /// The start of the names of the keys that test a connection.
    pub probe_prefix: String,
    /// The arguments that a grouped script gets: a list for each of some equal ranges of slots.
    pub group_arguments: Vec<Vec<String>>,
    /// Of all nodes together. It rises before a new connection is used.
    pub connections: AtomicU32,
    /// There is a new connection, or a node has become a primary.
    pub primaries_changed: Notify,
    pub errors: AtomicU64,
    pub outages: AtomicU64,
    /// A Cluster that is down still answers, so no breaker shows it. It counts as down until then.
    pub cluster_down_until: AtomicInstant,
}

impl Network {
    pub fn is_cluster(&self) -> bool {
        self.discovery == Discovery::Cluster
    }

    pub fn probe_key(&self, hash_tag: &str, suffix: &str) -> Name {
        Name::from_vec(format!("{}{{{hash_tag}}}{suffix}", self.probe_prefix).into_bytes())
    }
}

/// Which of `count` equal ranges a slot is in.
pub(crate) fn range_of(slot: u16, count: usize) -> usize {
    usize::from(slot) * count / usize::from(CLUSTER_SLOTS)
}
