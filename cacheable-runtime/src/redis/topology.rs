//! Which node serves which key, and the following of Cluster's redirections.
//!
//! The client crate's Cluster connection is not used: it has no breaker for each shard, and it sends a
//! request again for many seconds after the caller has given up.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::RwLock;
use redis::{Cmd, ConnectionAddr, FromRedisValue, Value};
use tokio::sync::{Notify, watch};

use super::batch::Operation;
use super::dial::Obstacle;
use super::failure::{Failure, Outcome, parse};
use super::names;
use super::node::{Network, Node, State};
use crate::clock::Moment;
use crate::tasks::Tasks;

const MAX_REDIRECTIONS: usize = 5;
/// A slot usually moves within milliseconds.
const MOVING_PAUSE: Duration = Duration::from_millis(5);

pub(super) struct Topology {
    pub network: Arc<Network>,
    routes: RwLock<Routes>,
    /// The one server, where there is no other. Finding it takes no lock.
    pub sole_node: OnceLock<Arc<Node>>,
    /// Asks discovery to look again.
    pub is_outdated: Notify,
    /// The end of discovery's first attempt.
    pub discovered: watch::Sender<Option<Result<(), Obstacle>>>,
    tasks: Tasks,
}

#[derive(Default)]
struct Routes {
    /// Every node with a running task.
    nodes: Vec<Arc<Node>>,
    primaries: Vec<Arc<Node>>,
    /// By slot. Outside Cluster, every key is in slot 0.
    owners: Vec<Option<Arc<Node>>>,
    /// Every slot has an owner.
    is_complete: bool,
}

impl Topology {
    pub fn new(network: Network, tasks: Tasks) -> Self {
        Self {
            network: Arc::new(network),
            routes: RwLock::default(),
            sole_node: OnceLock::new(),
            is_outdated: Notify::new(),
            discovered: watch::Sender::new(None),
            tasks,
        }
    }

    pub fn slot(&self, hash_tag: &[u8]) -> u16 {
        if self.network.is_cluster { names::slot(hash_tag) } else { 0 }
    }

    pub fn slot_count(&self) -> usize {
        if self.network.is_cluster { names::SLOTS } else { 1 }
    }

    pub fn with_owner<T>(&self, slot: u16, act: impl FnOnce(&Arc<Node>) -> T) -> Option<T> {
        match self.sole_node.get() {
            Some(node) => Some(act(node)),
            None => self.routes.read().owners.get(usize::from(slot))?.as_ref().map(act),
        }
    }

    pub fn primaries(&self) -> Vec<Arc<Node>> {
        self.routes.read().primaries.clone()
    }

    /// The node at this address, started if it is new.
    pub fn node(&self, address: ConnectionAddr) -> Arc<Node> {
        let mut routes = self.routes.write();
        if let Some(node) = routes.nodes.iter().find(|node| node.address == address) {
            return Arc::clone(node);
        }
        let node = Arc::new(Node::new(address));
        routes.nodes.push(Arc::clone(&node));
        drop(routes);
        self.tasks.service(Arc::clone(&node).run(Arc::clone(&self.network)));
        node
    }

    /// Whether a slot has no owner, the Cluster says that it is down, or a primary `counts` as trouble.
    pub fn has_trouble(&self, counts: impl Fn(&Node) -> bool) -> bool {
        let routes = self.routes.read();
        !routes.is_complete
            || routes.primaries.iter().any(|node| counts(node))
            || Moment::now() < self.network.cluster_down_until.get()
    }

    /// Gives each range of slots its owner, and retires the nodes that own none. Other slots keep theirs: a node that
    /// has heard half of a failover lists them under nobody.
    pub fn assign(&self, ranges: Vec<(u16, u16, Arc<Node>)>) {
        // A redirection can have put back a node that was being retired.
        let if_alive = |owner: &Option<Arc<Node>>| owner.clone().filter(|node| !node.retired.is_cancelled());
        let mut owners: Vec<Option<Arc<Node>>> = self.routes.read().owners.iter().map(if_alive).collect();
        owners.resize(self.slot_count(), None);
        for (first, last, node) in ranges {
            owners.get_mut(usize::from(first)..=usize::from(last)).unwrap_or_default().fill(Some(node));
        }
        let mut primaries: Vec<Arc<Node>> = Vec::new();
        for node in owners.iter().flatten() {
            if !primaries.iter().rev().any(|known| Arc::ptr_eq(known, node)) {
                primaries.push(Arc::clone(node));
            }
        }
        primaries.sort_by_cached_key(|node| node.address.to_string());
        let is_complete = owners.iter().all(Option::is_some);
        let replaced = std::mem::replace(
            &mut *self.routes.write(),
            Routes { nodes: primaries.clone(), primaries: primaries.clone(), owners, is_complete },
        );
        for node in replaced.nodes.iter().filter(|node| !primaries.iter().any(|kept| Arc::ptr_eq(kept, node))) {
            node.retired.cancel();
        }
    }

    /// Waits for the first attempt to reach every primary.
    pub async fn first_contact(&self) -> Result<(), Obstacle> {
        let discovered =
            self.discovered.subscribe().wait_for(Option::is_some).await.ok().and_then(|result| result.clone());
        let mut result = discovered.unwrap_or(Ok(()));
        for node in self.primaries() {
            if let Err(obstacle) = first_contact(&node).await
                && !matches!(result, Err(Obstacle::Setting(_)))
            {
                result = Err(obstacle);
            }
        }
        result
    }

    /// Queues the operation now, ahead of any made later.
    pub fn send(self: &Arc<Self>, slot: u16, operation: Operation) -> impl Future<Output = Outcome<Value>> + use<> {
        let resend = self.network.is_cluster.then(|| Box::new((Arc::clone(self), operation.clone())));
        let first = self.with_owner(slot, |node| node.submit(operation, false));
        async move {
            match (first.ok_or(Failure::CutOff)?.await, resend) {
                (Err(failure @ (Failure::Redirected { .. } | Failure::Moving)), Some(resend)) => {
                    Box::pin(resend.0.follow(slot, &resend.1, failure)).await
                }
                (outcome, _) => outcome,
            }
        }
    }

    pub fn call<T: FromRedisValue>(
        self: &Arc<Self>,
        slot: u16,
        command: Cmd,
    ) -> impl Future<Output = Outcome<T>> + use<T> {
        let answer = self.send(slot, Operation::Command(command));
        async { parse(answer.await?) }
    }

    /// Sending again is safe here, because Redis has said that it did not run the request.
    async fn follow(&self, slot: u16, operation: &Operation, mut failure: Failure) -> Outcome<Value> {
        let deadline = Moment::now() + self.network.dialer.timeout;
        for _ in 0..MAX_REDIRECTIONS {
            let owner = self.with_owner(slot, Arc::clone).ok_or(Failure::CutOff)?;
            let answer = match &failure {
                _ if Moment::now() >= deadline => break,
                Failure::Redirected { address, is_lasting } => {
                    let (host, port) = address.rsplit_once(':').ok_or(Failure::Garbled)?;
                    let node = self.node(self.address(&owner, host, port.parse().map_err(|_| Failure::Garbled)?));
                    if *is_lasting {
                        self.routes.write().owners[usize::from(slot)] = Some(Arc::clone(&node));
                        self.is_outdated.notify_one();
                    }
                    node.submit(operation.clone(), !is_lasting)
                }
                Failure::Moving => {
                    tokio::time::sleep(MOVING_PAUSE).await;
                    owner.submit(operation.clone(), false)
                }
                _ => return Err(failure),
            };
            // A node that is new has still to connect, which can take longer than a call may.
            match tokio::time::timeout(self.network.dialer.timeout, answer).await.map_err(|_| Failure::TimedOut)? {
                Ok(value) => return Ok(value),
                Err(next) => failure = next,
            }
        }
        Err(if matches!(failure, Failure::Redirected { .. }) { Failure::Moving } else { failure })
    }

    /// An address that `informant` gave. No host means the informant's own.
    pub fn address(&self, informant: &Node, host: &str, port: u16) -> ConnectionAddr {
        let host = match &informant.address {
            ConnectionAddr::Tcp(own, _) | ConnectionAddr::TcpTls { host: own, .. } if host.is_empty() => own,
            _ => host,
        };
        self.network.dialer.address(host, port)
    }
}

pub(super) async fn first_contact(node: &Node) -> Result<(), Obstacle> {
    match node.state.subscribe().wait_for(|state| *state != State::Starting).await.as_deref() {
        Ok(State::Down(obstacle)) => Err(obstacle.clone()),
        _ => Ok(()),
    }
}
