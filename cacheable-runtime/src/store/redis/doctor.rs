//! Checks of the servers that an operator would otherwise make by hand.

use std::sync::Arc;

use serde::Serialize;

use super::Redis;
use super::script::script;
use crate::redis_client::{Hazard, Node, RefusalKind, RequestError, ServerInfo, State, parse};
use crate::store::remote::Server;

const CLEARING: &str = "`clear`, and recovery from a long outage";

/// Each command that the cache sends, other than those that connecting has proved, and whether the
/// core needs it or only an option does.
const COMMANDS: [(&str, &str); 3] = [
    ("the cache", "mget get set append getrange setrange unlink pttl pexpire persist hget hset hdel hgetall"),
    ("filters, caller lists and `top`", "getbit setbit strlen rename hlen hexists"),
    ("reload queues", "xadd xack xdel xautoclaim xreadgroup"),
];

/// The same for a Cluster's own commands, which no script can try.
const CLUSTER_COMMANDS: [(&str, &str); 2] = [(CLEARING, "cluster|nodes"), ("keys in a slot that moves", "asking")];

#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
#[doc(hidden)]
pub enum Severity {
    Ok,
    Warning,
    Error,
}

#[derive(Serialize)]
#[doc(hidden)]
pub struct Finding {
    pub server: String,
    pub check: &'static str,
    pub severity: Severity,
    pub detail: String,
}

type Verdict = (Severity, String);

impl Redis {
    pub async fn diagnose(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        let mut report = |server: &str, check, (severity, detail)| {
            findings.push(Finding { server: server.to_owned(), check, severity, detail })
        };
        let (primaries, network) = (self.topology.primaries(), &self.topology.network);
        if primaries.is_empty() {
            report("all", "connection", (Severity::Error, "no primary was found".to_owned()));
        }
        for warning in network.connector.warnings() {
            report("all", "settings", (Severity::Warning, warning.to_owned()));
        }
        if !primaries.is_empty() && self.topology.has_trouble(|_| false) {
            report("all", "slots", (Severity::Error, "the Cluster is down, or a slot has no known owner".to_owned()));
        }
        for node in &primaries {
            let (server, state) = (node.address.to_string(), node.state.borrow().clone());
            if let State::Down(reason) = state {
                report(&server, "connection", (Severity::Error, reason.to_string()));
                continue;
            }
            let info = Info(node.ask_apart(&redis::cmd("INFO"), network).await.and_then(parse).map(ServerInfo));
            report(&server, "version", info.version());
            report(&server, "eviction policy", info.eviction_policy());
            for risk in info.risks() {
                report(&server, "server", risk);
            }
            if let Err(refusal) = self.check_scan(node).await {
                report(&server, "clear", (Severity::Warning, format!("{refusal}; it is needed by {CLEARING}")));
            }
            if self.has_broken_bus_link(node).await {
                let detail = "a link to another node is down: waiters are woken late";
                report(&server, "bus", (Severity::Warning, detail.to_owned()));
            }
        }
        if primaries.iter().any(|node| node.is_up()) {
            if !self.is_cluster() && self.is_sharded() {
                report(
                    "all",
                    "shards",
                    (Severity::Ok, "the endpoint is sharded, so each script keeps to one slot".to_owned()),
                );
            }
            report("all", "acl", self.rights().await);
            report("all", "pub/sub", self.messages());
        }
        findings
    }

    fn messages(&self) -> Verdict {
        if self.waiters.is_subscribed() {
            return (Severity::Ok, "a message from a script came back, and every primary is heard".to_owned());
        }
        (
            Severity::Warning,
            format!("waiters will poll, and `local` copies are off: {}", self.subscription_problem.lock()),
        )
    }

    async fn has_broken_bus_link(&self, node: &Arc<Node>) -> bool {
        let nodes = || node.ask::<String>(redis::cmd("CLUSTER").arg("NODES").take());
        self.is_cluster() && nodes().await.is_ok_and(|nodes| nodes.contains(" disconnected"))
    }

    async fn rights(&self) -> Verdict {
        for (index, (user, commands)) in COMMANDS.into_iter().enumerate() {
            let call = script!("rights").call(&[self.topology.network.probe_key("a", "")]);
            let call = call.arg(commands.split(' ').collect::<Vec<_>>());
            let severity = if index == 0 { Severity::Error } else { Severity::Warning };
            match self.call::<Vec<String>>(b"a", call.into()).await {
                Ok(denied) if denied.is_empty() => {}
                Ok(denied) => return (severity, format!("denied, and needed by {user}: {}", denied.join(", "))),
                Err(failure) => return (Severity::Error, failure.to_string()),
            }
        }
        for node in self.topology.primaries().iter().filter(|_| self.is_cluster()) {
            for (user, right) in CLUSTER_COMMANDS {
                let command = redis::Cmd::new().arg(right.split('|').collect::<Vec<_>>()).take();
                if matches!(node.ask::<()>(command).await, Err(RequestError::Refused(refusal)) if refusal.kind == RefusalKind::NoPermission)
                {
                    return (Severity::Warning, format!("denied on {}, and needed by {user}: {right}", node.address));
                }
            }
        }
        (Severity::Ok, "the user may run what the cache sends".to_owned())
    }
}

/// A server's answer to `INFO`.
struct Info(Result<ServerInfo, RequestError>);

impl Info {
    fn field(&self, name: &str) -> Option<&str> {
        self.0.as_ref().ok()?.field(name)
    }

    fn hazards(&self) -> impl Iterator<Item = Hazard> {
        self.0.iter().flat_map(ServerInfo::hazards)
    }

    fn unknown(&self) -> Verdict {
        match &self.0 {
            Ok(_) => (Severity::Warning, "unknown: the server does not say".to_owned()),
            Err(RequestError::Refused(refusal)) if refusal.kind == RefusalKind::NoPermission => (
                Severity::Warning,
                "unknown: the user may not run INFO, so a new process cannot see a restore".to_owned(),
            ),
            Err(error) => (Severity::Warning, format!("unknown: INFO failed: {error}")),
        }
    }

    fn version(&self) -> Verdict {
        if let Some(hazard) = self.hazards().find(|hazard| matches!(hazard, Hazard::OldVersion(_))) {
            return verdict_on(hazard);
        }
        match (self.0.as_ref().ok().and_then(ServerInfo::product), self.field("redis_version")) {
            (Some((product, version)), _) => (Severity::Ok, format!("{product} {version}")),
            (None, Some(version)) => (Severity::Ok, version.to_owned()),
            (None, None) => self.unknown(),
        }
    }

    fn eviction_policy(&self) -> Verdict {
        match (self.field("maxmemory_policy"), self.field("maxmemory")) {
            (None, _) => self.unknown(),
            (_, Some("0")) => (Severity::Warning, "no `maxmemory`: Redis can grow until its host kills it".to_owned()),
            (Some("noeviction"), _) => {
                (Severity::Warning, "noeviction: once full, Redis caches nothing new; prefer volatile-lru".to_owned())
            }
            (Some(policy), _) if policy.starts_with("allkeys") => {
                (Severity::Warning, format!("{policy} can evict filters and caller lists; prefer volatile-lru"))
            }
            (Some("volatile-ttl"), _) => {
                (Severity::Warning, "volatile-ttl evicts locks first; prefer volatile-lru".to_owned())
            }
            (Some(policy), _) => (Severity::Ok, policy.to_owned()),
        }
    }

    /// What no command of the cache's own would show.
    fn risks(&self) -> impl Iterator<Item = Verdict> {
        let number = |name| self.field(name)?.parse::<u64>().ok();
        let is_nearly_full =
            number("connected_clients").zip(number("maxclients")).is_some_and(|(now, most)| now >= most - most / 10);
        let crowded = "it is near `maxclients`: a process that must reconnect may not get in";
        let hazards = self.hazards().filter(|hazard| !matches!(hazard, Hazard::OldVersion(_)));
        hazards.map(verdict_on).chain(is_nearly_full.then(|| (Severity::Warning, crowded.to_owned())))
    }
}

fn verdict_on(hazard: Hazard) -> Verdict {
    let severity = match hazard {
        Hazard::OldVersion(_) | Hazard::WritableReplica => Severity::Error,
        // A team can have good reason to accept these.
        Hazard::ActiveReplica | Hazard::Upstash | Hazard::Garnet => Severity::Warning,
    };
    (severity, format!("{hazard}. A cache refuses this server unless it has `allow_unsafe_server`"))
}
