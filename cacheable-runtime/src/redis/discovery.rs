//! Finding the primaries of a Cluster, and noticing when they change.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use redis::Value;
use tokio::time::{sleep, timeout};

use super::dial::Obstacle;
use super::failure::{Failure, parse};
use super::node::Node;
use super::topology::{Topology, first_contact};

const CLUSTER_INTERVAL: Duration = Duration::from_secs(2);
const CLUSTER_INTERVAL_IN_TROUBLE: Duration = Duration::from_millis(200);

impl Topology {
    pub fn report(&self, result: Result<(), Obstacle>) {
        self.discovered.send_if_modified(|first| first.is_none() && first.replace(result).is_none());
    }

    pub fn is_healthy(&self) -> bool {
        !self.has_trouble(|node| !node.is_up())
    }

    pub fn use_single_server(&self) {
        if let Some(seed) = self.network.dialer.seeds.first() {
            self.assign(vec![(0, 0, Arc::clone(self.sole_node.get_or_init(|| self.node(seed.addr().clone()))))]);
        }
        self.report(Ok(()));
    }

    pub async fn follow_cluster(self: Arc<Self>) {
        loop {
            let result = self.read_slots().await;
            let is_settled = result.is_ok() && self.is_healthy();
            self.report(result);
            sleep(CLUSTER_INTERVAL_IN_TROUBLE).await;
            if is_settled {
                let trouble = async {
                    while self.is_healthy() {
                        sleep(CLUSTER_INTERVAL_IN_TROUBLE).await;
                    }
                };
                tokio::select! {
                    () = self.is_outdated.notified() => {}
                    _ = timeout(CLUSTER_INTERVAL, trouble) => {}
                }
            }
        }
    }

    async fn read_slots(&self) -> Result<(), Obstacle> {
        let mut informants: Vec<Arc<Node>> = self.primaries().into_iter().filter(|node| node.is_up()).collect();
        match fastrand::choice(&informants) {
            Some(informant) => informants = vec![Arc::clone(informant)],
            None => informants.extend(self.network.dialer.seeds.iter().map(|seed| self.node(seed.addr().clone()))),
        }
        let mut answers: FuturesUnordered<_> =
            informants.iter().map(|informant| self.ask_for_slots(informant)).collect();
        let mut obstacle = Obstacle::Outage("no node answered".into());
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(ranges) => {
                    self.assign(ranges);
                    return Ok(());
                }
                Err(found) if matches!(obstacle, Obstacle::Outage(_)) => obstacle = found,
                Err(_) => {}
            }
        }
        Err(obstacle)
    }

    async fn ask_for_slots(&self, informant: &Arc<Node>) -> Result<Vec<(u16, u16, Arc<Node>)>, Obstacle> {
        first_contact(informant).await?;
        let question = redis::cmd("CLUSTER").arg("SLOTS").take();
        let rows: Vec<Value> = informant.ask(question).await.map_err(|failure| match failure {
            Failure::Refused(text) if text.contains("cluster support disabled") => {
                Obstacle::Setting("the server is not part of a Cluster: use `redis`".into())
            }
            Failure::Refused(ref text) if text.starts_with("NOPERM") => Obstacle::Setting(failure.to_string()),
            failure => Obstacle::Outage(failure.to_string()),
        })?;
        let range = |row: Value| {
            let mut row = row.into_sequence().ok()?.into_iter();
            let (first, last) = (parse(row.next()?).ok()?, parse(row.next()?).ok()?);
            let mut primary = row.next()?.into_sequence().ok()?.into_iter();
            let host: Option<String> = parse(primary.next()?).ok()?;
            let port = parse(primary.next()?).ok()?;
            Some((first, last, self.node(self.address(informant, &host.unwrap_or_default(), port))))
        };
        let ranges: Vec<_> = rows.into_iter().filter_map(range).collect();
        if ranges.is_empty() { Err(Obstacle::Outage("the Cluster has no slots".into())) } else { Ok(ranges) }
    }
}
