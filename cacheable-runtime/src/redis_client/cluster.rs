//! Finding the primaries of a Cluster, and noticing when they change.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use redis::Value;
use tokio::time::{sleep, timeout};

use super::connect_error::ConnectError;
use super::error::parse;
use super::error::{Refusal, RefusalKind, RequestError};
use super::node::Node;
use super::topology::{Topology, UNKNOWN_HOST, first_connection};

const CLUSTER_INTERVAL: Duration = Duration::from_secs(2);
const CLUSTER_INTERVAL_IN_TROUBLE: Duration = Duration::from_millis(200);
/// In trouble, the seeds are asked once in this many rounds. A known primary can answer, and yet have left the Cluster.
const SEEDS_EVERY: u32 = 5;

pub(super) async fn follow(topology: Arc<Topology>) {
    let mut rounds_in_trouble = 0_u32;
    loop {
        let mut sources: Vec<Arc<Node>> = topology.primaries().into_iter().filter(|node| node.is_up()).collect();
        match fastrand::choice(&sources) {
            Some(source) if !(rounds_in_trouble + 1).is_multiple_of(SEEDS_EVERY) => sources = vec![Arc::clone(source)],
            _ => {
                sources =
                    topology.network.connector.seeds.iter().map(|seed| topology.node(seed.addr().clone())).collect()
            }
        }
        let result = read_slots(&topology, &sources).await;
        let is_settled = result.is_ok() && topology.is_healthy();
        rounds_in_trouble = if is_settled { 0 } else { (rounds_in_trouble + 1) % SEEDS_EVERY };
        topology.report(result);
        sleep(CLUSTER_INTERVAL_IN_TROUBLE).await;
        if is_settled {
            let trouble = async {
                while topology.is_healthy() {
                    sleep(CLUSTER_INTERVAL_IN_TROUBLE).await;
                }
            };
            tokio::select! {
                () = topology.is_outdated.notified() => {}
                _ = timeout(CLUSTER_INTERVAL, trouble) => {}
            }
        }
    }
}

async fn read_slots(topology: &Topology, sources: &[Arc<Node>]) -> Result<(), ConnectError> {
    let mut answers: FuturesUnordered<_> = sources.iter().map(|source| ask_for_slots(topology, source)).collect();
    let mut error = ConnectError::Outage("no node answered".into());
    while let Some(answer) = answers.next().await {
        match answer {
            Ok(ranges) => {
                topology.assign(ranges);
                return Ok(());
            }
            Err(found) if matches!(error, ConnectError::Outage(_)) => error = found,
            Err(_) => {}
        }
    }
    Err(error)
}

async fn ask_for_slots(topology: &Topology, source: &Arc<Node>) -> Result<Vec<(u16, u16, Arc<Node>)>, ConnectError> {
    first_connection(source).await?;
    let question = redis::cmd("CLUSTER").arg("SLOTS").take();
    let rows: Vec<Value> = source.ask(question).await.map_err(|error| match error {
        RequestError::Refused(Refusal { kind: RefusalKind::NoCluster, .. }) => {
            ConnectError::Setting("the server is not part of a Cluster: use `redis`".into())
        }
        RequestError::Refused(Refusal { kind: RefusalKind::NoPermission, .. }) => {
            ConnectError::Setting(error.to_string())
        }
        error => ConnectError::Outage(error.to_string()),
    })?;
    let range = |row: Value| {
        let mut row = row.into_sequence().ok()?.into_iter();
        let (first, last) = (parse(row.next()?).ok()?, parse(row.next()?).ok()?);
        let mut primary = row.next()?.into_sequence().ok()?.into_iter();
        let host: Option<String> = parse(primary.next()?).ok()?;
        Some((first, last, host.unwrap_or_default(), parse(primary.next()?).ok()?))
    };
    let (unknown, known): (Vec<_>, Vec<_>) =
        rows.into_iter().filter_map(range).partition(|(_, _, host, _)| host == UNKNOWN_HOST);
    match (known.is_empty(), unknown.is_empty()) {
        (true, true) => Err(ConnectError::Outage("the Cluster has no slots".into())),
        (true, false) => Err(ConnectError::Setting(
            "the Cluster knows no endpoint for its nodes: set `cluster-announce-hostname` on each".into(),
        )),
        _ => {
            let with_node = |(first, last, host, port): (_, _, String, _)| {
                (first, last, topology.node(topology.address(source, &host, port)))
            };
            Ok(known.into_iter().map(with_node).collect())
        }
    }
}
