//! Finding the primaries of a Cluster, and noticing when they change.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use redis::Value;
use tokio::time::{sleep, timeout};

use super::connector::ConnectError;
use super::node::Node;
use super::reply::parse;
use super::topology::{Topology, first_connection};
use crate::store::types::StoreError;

const CLUSTER_INTERVAL: Duration = Duration::from_secs(2);
const CLUSTER_INTERVAL_IN_TROUBLE: Duration = Duration::from_millis(200);

pub(super) async fn follow(topology: Arc<Topology>) {
    loop {
        let result = read_slots(&topology).await;
        let is_settled = result.is_ok() && topology.is_healthy();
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

async fn read_slots(topology: &Topology) -> Result<(), ConnectError> {
    let mut sources: Vec<Arc<Node>> = topology.primaries().into_iter().filter(|node| node.is_up()).collect();
    match fastrand::choice(&sources) {
        Some(source) => sources = vec![Arc::clone(source)],
        None => sources.extend(topology.network.connector.seeds.iter().map(|seed| topology.node(seed.addr().clone()))),
    }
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
        StoreError::Refused(text) if text.contains("cluster support disabled") => {
            ConnectError::Setting("the server is not part of a Cluster: use `redis`".into())
        }
        StoreError::Refused(ref text) if text.starts_with("NOPERM") => ConnectError::Setting(error.to_string()),
        error => ConnectError::Outage(error.to_string()),
    })?;
    let range = |row: Value| {
        let mut row = row.into_sequence().ok()?.into_iter();
        let (first, last) = (parse(row.next()?).ok()?, parse(row.next()?).ok()?);
        let mut primary = row.next()?.into_sequence().ok()?.into_iter();
        let host: Option<String> = parse(primary.next()?).ok()?;
        let port = parse(primary.next()?).ok()?;
        Some((first, last, topology.node(topology.address(source, &host.unwrap_or_default(), port))))
    };
    let ranges: Vec<_> = rows.into_iter().filter_map(range).collect();
    if ranges.is_empty() { Err(ConnectError::Outage("the Cluster has no slots".into())) } else { Ok(ranges) }
}
