//! Which node serves which key, and the following of Cluster's redirections.

use std::ops::RangeInclusive;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::RwLock;
use redis::{ConnectionAddr, FromRedisValue};
use tokio::sync::{Notify, watch};

use super::connect_error::ConnectError;
use super::error::parse;
use super::error::{RequestError, RequestResult};
use super::network::{CLUSTER_SLOTS, Network};
use super::node::{Node, State};
use super::request::{Answer, Operation, Priority};
use crate::base::{CoarseInstant, Tasks};

/// What a Cluster gives as the host of a node whose endpoint it does not know.
pub(super) const UNKNOWN_HOST: &str = "?";
const MAX_REDIRECTIONS: usize = 5;
/// A slot usually moves within milliseconds.
const MOVING_PAUSE: Duration = Duration::from_millis(5);

pub(crate) struct Topology {
    pub network: Arc<Network>,
    routes: RwLock<Routes>,
    /// The one server, where there is no other. Finding it takes no lock.
    pub sole_node: OnceLock<Arc<Node>>,
    /// Asks discovery to look again.
    pub is_outdated: Notify,
    /// The end of discovery's first attempt.
    pub discovered: watch::Sender<Option<Result<(), ConnectError>>>,
    tasks: Tasks,
}

#[derive(Default)]
struct Routes {
    /// Every node with a running task.
    nodes: Vec<Arc<Node>>,
    primaries: Vec<Arc<Node>>,
    /// By slot. Outside Cluster, every key is in slot 0.
    owners: Vec<Option<Arc<Node>>>,
    /// The runs of slots that have one owner, as discovery last found them.
    runs: Vec<(RangeInclusive<u16>, Arc<Node>)>,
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
        if self.network.is_cluster() { cluster_slot(hash_tag) } else { 0 }
    }

    pub fn slot_count(&self) -> usize {
        if self.network.is_cluster() { CLUSTER_SLOTS.into() } else { 1 }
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

    pub fn slots_of(&self, node: &Arc<Node>) -> Vec<RangeInclusive<u16>> {
        let routes = self.routes.read();
        routes.runs.iter().filter(|(_, owner)| Arc::ptr_eq(owner, node)).map(|(slots, _)| slots.clone()).collect()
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
        self.tasks.spawn_roaming(|host| Arc::clone(&node).run(Arc::clone(&self.network), host));
        node
    }

    /// Whether a slot has no owner, the Cluster says that it is down, or a primary `counts` as trouble.
    pub fn has_trouble(&self, counts: impl Fn(&Node) -> bool) -> bool {
        let routes = self.routes.read();
        !routes.is_complete
            || routes.primaries.iter().any(|node| counts(node))
            || CoarseInstant::now() < self.network.cluster_down_until.get()
    }

    /// Ends discovery's first attempt.
    pub fn report(&self, result: Result<(), ConnectError>) {
        self.discovered.send_if_modified(|first| first.is_none() && first.replace(result).is_none());
    }

    pub fn is_healthy(&self) -> bool {
        !self.has_trouble(|node| !node.is_up())
    }

    pub fn use_single_server(&self) {
        if let Some(seed) = self.network.connector.seeds.first() {
            self.assign(vec![(0, 0, Arc::clone(self.sole_node.get_or_init(|| self.node(seed.addr().clone()))))]);
        }
        self.report(Ok(()));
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
        let runs = runs_in(&owners);
        let mut primaries: Vec<Arc<Node>> = runs.iter().map(|(_, node)| Arc::clone(node)).collect();
        primaries.sort_by_cached_key(|node| node.address.to_string());
        primaries.dedup_by(|one, other| Arc::ptr_eq(one, other));
        for node in primaries.iter().filter(|_| self.network.is_cluster()) {
            let is_its_own = |hash_tag: &String| {
                owners[usize::from(cluster_slot(hash_tag.as_bytes()))]
                    .as_ref()
                    .is_some_and(|owner| Arc::ptr_eq(owner, node))
            };
            // The numbers below 110,000 reach every slot.
            *node.hash_tag.lock() = (0_u32..).map(|number| number.to_string()).find(is_its_own).unwrap_or_default();
        }
        let is_complete = owners.iter().all(Option::is_some);
        let replaced = std::mem::replace(
            &mut *self.routes.write(),
            Routes { nodes: primaries.clone(), primaries: primaries.clone(), owners, runs, is_complete },
        );
        for node in replaced.nodes.iter().filter(|node| !primaries.iter().any(|kept| Arc::ptr_eq(kept, node))) {
            node.retired.cancel();
        }
        if primaries.iter().any(|node| !node.is_trusted()) {
            self.network.primaries_changed.notify_one();
        }
    }

    /// Waits for the first attempt to reach every primary.
    pub async fn first_connection(&self) -> Result<(), ConnectError> {
        let discovered =
            self.discovered.subscribe().wait_for(Option::is_some).await.ok().and_then(|result| result.clone());
        let mut result = discovered.unwrap_or(Ok(()));
        for node in self.primaries() {
            if let Err(error) = first_connection(&node).await
                && !matches!(result, Err(ConnectError::Setting(_)))
            {
                result = Err(error);
            }
        }
        result
    }

    /// Queues the operation now, for the node of the keys that have `hash_tag` between their braces.
    pub fn send(
        self: &Arc<Self>,
        hash_tag: &[u8],
        mut operation: Operation,
        priority: Priority,
    ) -> impl Future<Output = RequestResult<Answer>> + use<> {
        let slot = self.slot(hash_tag);
        match &mut operation {
            Operation::Script(call) => call.slot = cluster_slot(hash_tag),
            Operation::Commands(commands) => commands.slot = Some(cluster_slot(hash_tag)),
            Operation::Get { .. } => {}
        }
        let resend = self.network.is_cluster().then(|| Box::new((Arc::clone(self), operation.clone())));
        let first = self.with_owner(slot, |node| node.submit(operation, priority));
        async move {
            match (first.ok_or(RequestError::Unavailable)?.await, resend) {
                (Err(error @ (RequestError::Redirected { .. } | RequestError::Moving)), Some(resend)) => {
                    Box::pin(resend.0.follow(slot, &resend.1, error)).await
                }
                (outcome, _) => outcome,
            }
        }
    }

    pub fn call<T: FromRedisValue>(
        self: &Arc<Self>,
        hash_tag: &[u8],
        operation: Operation,
    ) -> impl Future<Output = RequestResult<T>> + use<T> {
        self.send(hash_tag, operation, Priority::InOrder).map(|answer| parse(answer?.into_value()))
    }

    /// Sending again is safe here, because Redis has said that it did not run the request.
    async fn follow(&self, slot: u16, operation: &Operation, mut error: RequestError) -> RequestResult<Answer> {
        let deadline = CoarseInstant::now() + self.network.connector.timeout;
        for _ in 0..MAX_REDIRECTIONS {
            let owner = self.with_owner(slot, Arc::clone).ok_or(RequestError::Unavailable)?;
            let answer = match &error {
                _ if CoarseInstant::now() >= deadline => break,
                RequestError::Redirected { address, is_lasting } => {
                    let (host, port) = address.rsplit_once(':').ok_or(RequestError::BadReply)?;
                    if host == UNKNOWN_HOST {
                        self.is_outdated.notify_one();
                        break;
                    }
                    let node = self.node(self.address(&owner, host, port.parse().map_err(|_| RequestError::BadReply)?));
                    if *is_lasting {
                        self.routes.write().owners[usize::from(slot)] = Some(Arc::clone(&node));
                        self.is_outdated.notify_one();
                    }
                    node.submit_redirected(operation.clone(), Priority::InOrder, !is_lasting)
                }
                RequestError::Moving => {
                    tokio::time::sleep(MOVING_PAUSE).await;
                    owner.submit_redirected(operation.clone(), Priority::InOrder, false)
                }
                _ => return Err(error),
            };
            // A node that is new has still to connect, which can take longer than a call may.
            match tokio::time::timeout(self.network.connector.timeout, answer)
                .await
                .map_err(|_| RequestError::TimedOut)?
            {
                Ok(value) => return Ok(value),
                Err(next) => error = next,
            }
        }
        Err(if matches!(error, RequestError::Redirected { .. }) { RequestError::Moving } else { error })
    }

    /// An address that `source` gave. No host means the source's own.
    pub fn address(&self, source: &Node, host: &str, port: u16) -> ConnectionAddr {
        let host = match &source.address {
            ConnectionAddr::Tcp(own, _) | ConnectionAddr::TcpTls { host: own, .. } if host.is_empty() => own,
            _ => host,
        };
        self.network.connector.address(host, port)
    }
}

fn runs_in(owners: &[Option<Arc<Node>>]) -> Vec<(RangeInclusive<u16>, Arc<Node>)> {
    let mut runs: Vec<(RangeInclusive<u16>, Arc<Node>)> = Vec::new();
    for (slot, owner) in (0..).zip(owners).filter_map(|(slot, owner)| Some((slot, owner.as_ref()?))) {
        match runs.last_mut() {
            Some((slots, node)) if Arc::ptr_eq(node, owner) && slots.end() + 1 == slot => {
                *slots = *slots.start()..=slot
            }
            _ => runs.push((slot..=slot, Arc::clone(owner))),
        }
    }
    runs
}

fn cluster_slot(hash_tag: &[u8]) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(hash_tag) % CLUSTER_SLOTS
}

pub(super) async fn first_connection(node: &Node) -> Result<(), ConnectError> {
    match node.state.subscribe().wait_for(|state| *state != State::Starting).await.as_deref() {
        Ok(State::Down(error)) => Err(error.clone()),
        _ => Ok(()),
    }
}
