//! Finding the primary of a Sentinel set, and noticing when it changes.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use redis::aio::MultiplexedConnection;
use redis::{ConnectionInfo, Value};
use tokio::time::{sleep, timeout};

use super::dial::{Dialer, Obstacle};
use super::failure::parse;
use super::panel::{Opinion, Panel};
use super::topology::Topology;
use crate::clock::{Moment, Throttle};

/// Bounds how long writes go to a deposed primary, once a sentinel in reach knows of the failover.
const INTERVAL: Duration = Duration::from_millis(200);

type Answer = Result<Opinion, Obstacle>;

impl Topology {
    pub async fn follow_sentinels(self: Arc<Self>, name: String) {
        let (dialer, count) = (&self.network.dialer, self.network.dialer.seeds.len());
        let numbered =
            |(index, sentinel)| Box::pin(answers(dialer, sentinel, &name).map(move |answer| (index, answer)));
        let mut arrivals = stream::select_all(dialer.seeds.iter().enumerate().map(numbered));
        let (mut panel, mut has_reported) = (Panel::of(count), vec![false; count]);
        let mut obstacle = Obstacle::Outage("no sentinel answered".into());
        while let Some((index, answer)) = arrivals.next().await {
            if let (Err(found), Obstacle::Outage(_)) = (&answer, &obstacle) {
                obstacle = found.clone();
            }
            panel.hear(index, answer.ok(), Moment::now());
            has_reported[index] = true;
            // The first to answer may be behind.
            if self.discovered.borrow().is_some() || panel.agreed().is_some() || !has_reported.contains(&false) {
                self.report(self.use_choice_of(&panel).ok_or_else(|| obstacle.clone()));
            }
        }
    }

    fn use_choice_of(&self, panel: &Panel) -> Option<()> {
        let current = self.primaries().pop();
        let current = current.as_ref().map(|node| (&node.address, !node.is_down()));
        let address = panel.choose(current)?;
        self.assign(vec![(0, 0, self.node(address.clone()))]);
        Some(())
    }
}

/// One sentinel's answers, without end.
fn answers(dialer: &Dialer, sentinel: &ConnectionInfo, name: &str) -> impl Stream<Item = Answer> {
    stream::unfold((None, Duration::ZERO, Throttle::default()), move |(mut connection, pause, warnings)| async move {
        sleep(pause).await;
        let answer = timeout(dialer.connect_timeout(), ask(dialer, sentinel, &mut connection, name)).await;
        let answer = answer.unwrap_or_else(|_| Err(Obstacle::Outage("the sentinel did not answer".into())));
        if let Err(Obstacle::Outage(reason) | Obstacle::Setting(reason)) = &answer {
            connection = None;
            if warnings.allows() {
                tracing::warn!(server = %sentinel.addr(), %reason, "a sentinel names no primary");
            }
        }
        Some((answer, (connection, INTERVAL, warnings)))
    })
}

async fn ask(
    dialer: &Dialer,
    sentinel: &ConnectionInfo,
    connection: &mut Option<MultiplexedConnection>,
    name: &str,
) -> Answer {
    let connection = match connection {
        Some(connection) => connection,
        None => {
            // The URL's database is the primary's. A sentinel has none.
            let sentinel = sentinel.clone().set_redis_settings(sentinel.redis_settings().clone().set_db(0));
            connection.insert(dialer.connect(&dialer.client(sentinel)?).await?)
        }
    };
    // These details have the new epoch but the old address until a failover has ended. Asked for afterwards, the
    // address is no older than the epoch.
    let mut details: HashMap<String, Value> =
        redis::cmd("SENTINEL").arg("MASTER").arg(name).query_async(connection).await.unwrap_or_default();
    let epoch = details.remove("config-epoch").and_then(|epoch| parse(epoch).ok()).unwrap_or(0);
    let primary: Option<(String, u16)> =
        redis::cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(name).query_async(connection).await?;
    let (host, port) =
        primary.ok_or_else(|| Obstacle::Setting(format!("the sentinel knows no primary named {name:?}")))?;
    Ok(Opinion { address: dialer.address(&host, port), epoch })
}
