//! Finding the primary of a Sentinel set, and noticing when it changes.
//!
//! Every sentinel is asked. One that has missed a failover names the deposed primary, which goes on taking writes
//! that nobody else sees.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use redis::aio::MultiplexedConnection;
use redis::{ConnectionAddr, ConnectionInfo, Value};
use tokio::time::{sleep, timeout};

use super::dial::{Dialer, Obstacle};
use super::failure::parse;
use super::topology::Topology;

/// Bounds how long writes go to a deposed primary, once a sentinel in reach knows of the failover.
const INTERVAL: Duration = Duration::from_millis(200);

/// Whom a sentinel takes for the primary.
struct Opinion {
    address: ConnectionAddr,
    /// Grows with each failover. It is 0 if the user may not ask for it.
    epoch: u64,
}

type Answer = Result<Opinion, Obstacle>;

impl Topology {
    pub async fn follow_sentinels(self: Arc<Self>, name: String) {
        let dialer = &self.network.dialer;
        let mut latest: Vec<Option<Answer>> = dialer.seeds.iter().map(|_| None).collect();
        let numbered =
            |(index, sentinel)| Box::pin(answers(dialer, sentinel, &name).map(move |answer| (index, answer)));
        let mut arrivals = stream::select_all(dialer.seeds.iter().enumerate().map(numbered));
        let mut epoch = 0;
        while let Some((index, answer)) = arrivals.next().await {
            latest[index] = Some(answer);
            let opinions: Vec<&Opinion> = latest.iter().flatten().flatten().collect();
            let is_majority = opinions.len() > latest.len() / 2;
            if !is_majority && self.discovered.borrow().is_none() && latest.iter().any(Option::is_none) {
                continue;
            }
            match newest(&opinions) {
                // Epochs start again when the sentinels are set up anew, but a minority may just be behind.
                Some(opinion) if opinion.epoch >= epoch || is_majority => {
                    epoch = opinion.epoch;
                    self.assign(vec![(0, 0, self.node(opinion.address.clone()))]);
                    self.report(Ok(()));
                }
                _ => {
                    let obstacles = latest.iter().flatten().filter_map(|answer| answer.as_ref().err());
                    let worst = obstacles.min_by_key(|obstacle| matches!(obstacle, Obstacle::Outage(_)));
                    self.report(worst.cloned().map_or(Ok(()), Err));
                }
            }
        }
    }
}

/// Among equal epochs, the one that most sentinels share, and then the first.
fn newest<'a>(opinions: &[&'a Opinion]) -> Option<&'a Opinion> {
    let votes = |opinion: &Opinion| opinions.iter().filter(|other| other.address == opinion.address).count();
    opinions.iter().copied().rev().max_by_key(|opinion| (opinion.epoch, votes(opinion)))
}

/// One sentinel's answers, without end.
fn answers(dialer: &Dialer, sentinel: &ConnectionInfo, name: &str) -> impl Stream<Item = Answer> {
    stream::unfold((None, Duration::ZERO), move |(mut connection, pause)| async move {
        sleep(pause).await;
        let answer = timeout(dialer.connect_timeout(), ask(dialer, sentinel, &mut connection, name)).await;
        let answer = answer.unwrap_or_else(|_| Err(Obstacle::Outage("no sentinel answered".into())));
        let connection = connection.filter(|_| answer.is_ok());
        Some((answer, (connection, INTERVAL)))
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
