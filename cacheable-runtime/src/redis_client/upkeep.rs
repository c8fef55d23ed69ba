//! What an open connection needs now and then: a probe, a new login, and a look at its server's name.

use std::convert::Infallible;
use std::future::pending;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use redis::{ConnectionAddr, Value};
use tokio::time::sleep;

use super::dialect::Dialect;
use super::error::RequestError;
use super::error::parse;
use super::network::{Discovery, Network};
use super::node::{Link, Node};
use super::request::{Answer, Priority};
use crate::base::{CoarseInstant, Host, Throttle, token};

/// Bounds how long a server that is silent, or that refuses writes, goes unnoticed.
pub(super) const PROBE_INTERVAL: Duration = Duration::from_millis(500);
const RESOLVE_INTERVAL: Duration = Duration::from_secs(5);
/// Also the pause after a login has failed.
const LEAST_LOGIN_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Upkeep {
    pub node: Arc<Node>,
    pub network: Arc<Network>,
    pub host: Arc<Host>,
    pub peer: Option<SocketAddr>,
    pub login_valid_for: Option<Duration>,
    pub knows_dialect: bool,
}

/// Why a connection is given up.
pub(super) enum End {
    Failed(String),
    /// Its server's name has moved, and this connection goes to the new address.
    Replaced(Box<Link>),
}

impl Upkeep {
    pub async fn run(self) -> End {
        tokio::select! {
            reason = self.keep_probing() => End::Failed(reason),
            end = self.follow_name() => end,
            never = self.keep_logged_in() => match never {},
        }
    }

    /// A process that only reads would not notice that the evictions of others fail. This also follows Redis's clock.
    async fn keep_probing(&self) -> String {
        let mut knows_dialect = self.knows_dialect;
        loop {
            sleep(PROBE_INTERVAL).await;
            // Behind one endpoint, each probe tries another shard. After a failure, new connections try the same one.
            if !self.network.is_cluster() && self.network.is_sharded.load(Ordering::Relaxed) {
                *self.node.hash_tag.lock() = token();
            }
            let sent_at = CoarseInstant::now();
            let answer = match self.node.probe(&self.network).await {
                Err(error @ RequestError::Refused(_)) => return error.to_string(),
                Err(RequestError::Redirected { .. }) => {
                    self.node.submit(redis::cmd("TIME").into(), Priority::Urgent).await
                }
                answer => answer,
            };
            if let Ok(time) = answer.and_then(|answer| parse(answer.into_value())) {
                self.node.set_clock(sent_at, time);
            }
            // A Cluster's node can connect before it has a slot.
            knows_dialect = knows_dialect || self.try_dialect().await;
        }
    }

    /// False if it must be tried again.
    async fn try_dialect(&self) -> bool {
        match self.node.submit(self.node.trial_of_dialect(&self.network).into(), Priority::Urgent).await {
            Ok(Answer::Value(Value::Array(answers))) => {
                Dialect::of(&answers).map(|dialect| self.node.set_dialect(dialect)).is_some()
            }
            other => matches!(other, Err(RequestError::Refused(_))),
        }
    }

    async fn keep_logged_in(&self) -> Infallible {
        let warnings = Throttle::default();
        let mut valid_for = self.login_valid_for;
        while let Some(time) = valid_for {
            sleep(LEAST_LOGIN_INTERVAL.max(time / 2)).await;
            valid_for = self.log_in_again().await.unwrap_or_else(|reason| {
                if warnings.allows() {
                    tracing::warn!(server = %self.node.address, %reason, "the login to Redis could not be renewed");
                }
                Some(Duration::ZERO)
            });
        }
        pending().await
    }

    /// Gives the time that the new password has left.
    async fn log_in_again(&self) -> Result<Option<Duration>, String> {
        let credentials = self.network.connector.login.credentials().await.map_err(|error| error.to_string())?;
        let Some(credentials) = credentials else { return Ok(None) };
        self.node
            .submit(credentials.auth_command().into(), Priority::Urgent)
            .await
            .map_err(|error| error.to_string())?;
        Ok(credentials.valid_for)
    }

    /// The server that a name has left can go on as a primary, so nothing else would end the connection.
    async fn follow_name(&self) -> End {
        let (ConnectionAddr::Tcp(name, port) | ConnectionAddr::TcpTls { host: name, port, .. }) = &self.node.address
        else {
            return pending().await;
        };
        if self.network.discovery != Discovery::None || name.parse::<IpAddr>().is_ok() {
            return pending().await;
        }
        loop {
            sleep(RESOLVE_INTERVAL).await;
            let addresses = self.network.connector.resolve(name, *port).await.unwrap_or_default();
            if addresses.is_empty() || self.peer.is_some_and(|peer| addresses.contains(&peer)) {
                continue;
            }
            tracing::info!(server = %self.node.address, "the name has moved to another address");
            return match self.node.connect(&self.network, &self.host).await {
                Ok(link) => End::Replaced(Box::new(link)),
                Err(reason) => End::Failed(format!("the name has moved to a server that fails: {reason}")),
            };
        }
    }
}
