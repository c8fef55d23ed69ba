//! Finding the primary of a Sentinel set, and noticing when it changes.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use redis::aio::MultiplexedConnection;
use redis::{ConnectionInfo, Value};
use tokio::time::sleep;

use super::connect_error::ConnectError;
use super::connector::{Connection, Connector};
use super::error::parse;
use super::sentinel_quorum::{PrimaryReport, SentinelQuorum};
use super::topology::Topology;
use crate::base::{CoarseInstant, Throttle};

/// Bounds how long writes go to a deposed primary, once a sentinel in reach knows of the failover.
const INTERVAL: Duration = Duration::from_millis(200);

type Answer = Result<PrimaryReport, ConnectError>;

pub(super) async fn follow(topology: Arc<Topology>, name: String) {
    let (connector, count) = (&topology.network.connector, topology.network.connector.seeds.len());
    let numbered = |(index, sentinel)| Box::pin(answers(connector, sentinel, &name).map(move |answer| (index, answer)));
    let mut arrivals = stream::select_all(connector.seeds.iter().enumerate().map(numbered));
    let (mut quorum, mut has_reported) = (SentinelQuorum::of(count), vec![false; count]);
    let mut error = ConnectError::Outage("no sentinel answered".into());
    while let Some((index, answer)) = arrivals.next().await {
        if let (Err(found), ConnectError::Outage(_)) = (&answer, &error) {
            error = found.clone();
        }
        quorum.record(index, answer.ok(), CoarseInstant::now());
        has_reported[index] = true;
        // The first to answer may be behind.
        if topology.discovered.borrow().is_some() || quorum.agreed().is_some() || !has_reported.contains(&false) {
            topology.report(use_choice_of(&topology, &quorum).ok_or_else(|| error.clone()));
        }
    }
}

fn use_choice_of(topology: &Topology, quorum: &SentinelQuorum) -> Option<()> {
    let current = topology.primaries().pop();
    let current = current.as_ref().map(|node| (&node.address, !node.is_down()));
    let address = quorum.choose(current)?;
    topology.assign(vec![(0, 0, topology.node(address.clone()))]);
    Some(())
}

/// One sentinel's answers, without end.
fn answers(connector: &Connector, sentinel: &ConnectionInfo, name: &str) -> impl Stream<Item = Answer> {
    stream::unfold((None, Duration::ZERO, Throttle::default()), move |(mut connection, pause, warnings)| async move {
        sleep(pause).await;
        let answer = ask(connector, sentinel, &mut connection, name).await;
        if let Err(reason) = &answer {
            connection = None;
            if warnings.allows() {
                tracing::warn!(server = %sentinel.addr(), %reason, "a sentinel names no primary");
            }
        }
        Some((answer, (connection, INTERVAL, warnings)))
    })
}

async fn ask(
    connector: &Connector,
    sentinel: &ConnectionInfo,
    connection: &mut Option<Connection>,
    name: &str,
) -> Answer {
    let connection = match connection {
        Some(connection) => connection,
        None => connection.insert(connector.connect_sentinel(sentinel).await?),
    };
    let mut commands = connection.commands.clone();
    connection.drive(connector.in_time(read_primary(connector, &mut commands, name))).await
}

async fn read_primary(connector: &Connector, connection: &mut MultiplexedConnection, name: &str) -> Answer {
    // These details have the new epoch but the old address until a failover has ended. Asked for afterwards, the
    // address is no older than the epoch.
    let mut details: HashMap<String, Value> =
        redis::cmd("SENTINEL").arg("MASTER").arg(name).query_async(connection).await.unwrap_or_default();
    let epoch = details.remove("config-epoch").and_then(|epoch| parse(epoch).ok()).unwrap_or(0);
    let primary: Option<(String, u16)> =
        redis::cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(name).query_async(connection).await?;
    let (host, port) =
        primary.ok_or_else(|| ConnectError::Setting(format!("the sentinel knows no primary named {name:?}")))?;
    Ok(PrimaryReport { address: connector.address(&host, port), epoch })
}
