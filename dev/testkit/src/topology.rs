//! Each kind of place that a cache can live in.

use std::time::Duration;

use cacheable_runtime::{Builder, Cache};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::server::Server;
use crate::wait_for;

const SLOTS: usize = 16384;
const SHARDS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Kind {
    Memory,
    Single,
    Cluster,
    Sentinel,
}

pub struct Topology {
    pub kind: Kind,
    /// Of a Cluster.
    shards: usize,
    /// Those that start as primaries come first.
    pub servers: Vec<Server>,
    pub sentinels: Vec<Server>,
}

impl Topology {
    pub fn start(kind: Kind) -> Self {
        Self::start_with(kind, false, "")
    }

    /// With a replica for each primary of a Cluster or a Sentinel set.
    pub fn replicated(kind: Kind) -> Self {
        Self::start_with(kind, true, "")
    }

    pub fn start_with(kind: Kind, has_replicas: bool, config: &str) -> Self {
        let mut topology = Self { kind, shards: SHARDS, servers: Vec::new(), sentinels: Vec::new() };
        match kind {
            Kind::Memory => {}
            Kind::Single => topology.servers.push(Server::with(config)),
            Kind::Cluster => topology.start_cluster(has_replicas, config),
            Kind::Sentinel => topology.start_sentinels(has_replicas, config),
        }
        topology
    }

    /// A Cluster of this many primaries.
    pub fn cluster_of(shards: usize) -> Self {
        let mut topology = Self { kind: Kind::Cluster, shards, servers: Vec::new(), sentinels: Vec::new() };
        topology.start_cluster(false, "");
        topology
    }

    fn start_cluster(&mut self, has_replicas: bool, config: &str) {
        // Without replicas, a long time-out keeps a busy machine from taking the Cluster down.
        let timeout = if has_replicas { 1500 } else { 15_000 };
        let config = format!(
            "cluster-enabled yes\ncluster-node-timeout {timeout}\ncluster-require-full-coverage no\n\
             cluster-replica-validity-factor 0\ncluster-allow-replica-migration no\nrepl-ping-replica-period 1\n{config}"
        );
        self.servers = (0..self.shards * (1 + usize::from(has_replicas))).map(|_| Server::with(&config)).collect();
        for (index, server) in self.servers.iter().enumerate() {
            server.run::<()>(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
            if index < self.shards {
                let slots: Vec<String> = (index * SLOTS / self.shards..(index + 1) * SLOTS / self.shards)
                    .map(|slot| slot.to_string())
                    .collect();
                server.run::<()>(&format!("CLUSTER ADDSLOTS {}", slots.join(" ")));
            }
            for other in &self.servers[..index] {
                server.run::<()>(&format!("CLUSTER MEET 127.0.0.1 {}", other.port()));
            }
        }
        for (replica, primary) in self.servers[self.shards..].iter().zip(&self.servers) {
            let id: String = primary.run("CLUSTER MYID");
            wait_for("a replica to know its primary", || replica.try_run::<()>(&["CLUSTER", "REPLICATE", &id]).ok());
        }
        self.wait_until_settled();
    }

    fn start_sentinels(&mut self, has_replica: bool, config: &str) {
        self.servers.push(Server::with(config));
        let port = self.servers[0].port();
        if has_replica {
            self.servers.push(Server::with(&format!("replicaof 127.0.0.1 {port}\n{config}")));
            wait_for("the replica to sync", || (self.servers[1].info("master_link_status") == "up").then_some(()));
        }
        let down_after = if has_replica { 1000 } else { 60_000 };
        let config = format!(
            "sentinel monitor main 127.0.0.1 {port} 2\nsentinel down-after-milliseconds main {down_after}\nsentinel failover-timeout main 2000"
        );
        self.sentinels = (0..3).map(|_| Server::sentinel(&config)).collect();
        if has_replica {
            self.wait_until_settled();
        }
    }

    /// Waits until all servers agree on their roles, and every replica has synced.
    pub fn wait_until_settled(&self) {
        let is_settled = || {
            let primaries = self.primaries();
            let replicas = self.servers.len() - primaries.len();
            let are_synced =
                self.servers.iter().filter(|server| server.info("master_link_status") == "up").count() == replicas;
            let knows_cluster = |server: &Server| {
                let [info, nodes] =
                    ["INFO", "NODES"].map(|what| server.try_run::<String>(&["CLUSTER", what]).unwrap_or_default());
                info.contains("cluster_state:ok")
                    && info.contains("cluster_slots_ok:16384")
                    && nodes.matches("slave").count() == replicas
                    && !["fail", "handshake"].iter().any(|flag| nodes.contains(flag))
            };
            let knows_set = |sentinel: &Server| {
                let status = sentinel.info("master0");
                let port = self.servers[primaries[0]].port();
                status.contains("status=ok") && status.contains(&format!(":{port},slaves={replicas},sentinels=3"))
            };
            are_synced
                && match self.kind {
                    Kind::Cluster => primaries.len() == self.shards && self.servers.iter().all(knows_cluster),
                    Kind::Sentinel => primaries.len() == 1 && self.sentinels.iter().all(knows_set),
                    Kind::Single | Kind::Memory => true,
                }
        };
        wait_for("the servers to agree", || is_settled().then_some(()));
    }

    /// How many published messages a Cluster's nodes have sent to each other.
    pub fn bus_messages(&self) -> u64 {
        let sent = |server: &Server| {
            let info: redis::InfoDict =
                redis::cmd("CLUSTER").arg("INFO").query(&mut server.connect().expect("a node")).expect("a node");
            info.get::<u64>("cluster_stats_messages_publish_sent").unwrap_or(0)
        };
        self.servers.iter().map(sent).sum()
    }

    /// Indices into `servers`.
    pub fn primaries(&self) -> Vec<usize> {
        (0..self.servers.len()).filter(|&index| self.servers[index].info("role") == "master").collect()
    }

    pub fn replica_of(&self, primary: usize) -> usize {
        let port = self.servers[primary].port().to_string();
        wait_for("a replica", || self.servers.iter().position(|server| server.info("master_port") == port))
    }

    /// The primary that holds a Redis key.
    pub fn owner(&self, key: &str) -> usize {
        let holds = |&index: &usize| self.servers[index].try_run::<u8>(&["EXISTS", key]).is_ok();
        wait_for("a key's owner", || self.primaries().into_iter().find(holds))
    }

    /// Moves a key's slot to the next primary, key by key, as `redis-cli --cluster reshard` does.
    pub fn move_slot_of(&self, key: &str, between_steps: impl Fn()) {
        let (primaries, owner) = (self.primaries(), self.owner(key));
        let next = primaries.iter().copied().find(|&index| index > owner).unwrap_or(primaries[0]);
        let (from, to) = (&self.servers[owner], &self.servers[next]);
        let slot: u16 = from.run(&format!("CLUSTER KEYSLOT {key}"));
        let [from_id, to_id]: [String; 2] = [from, to].map(|server| server.run("CLUSTER MYID"));
        to.run::<()>(&format!("CLUSTER SETSLOT {slot} IMPORTING {from_id}"));
        from.run::<()>(&format!("CLUSTER SETSLOT {slot} MIGRATING {to_id}"));
        loop {
            between_steps();
            let Some(name) = from.run::<Vec<String>>(&format!("CLUSTER GETKEYSINSLOT {slot} 1")).pop() else { break };
            from.run::<()>(&format!("MIGRATE 127.0.0.1 {} {name} 0 5000 REPLACE", to.port()));
        }
        for server in [to, from].into_iter().chain(primaries.iter().map(|&index| &self.servers[index])) {
            server.run::<()>(&format!("CLUSTER SETSLOT {slot} NODE {to_id}"));
        }
    }

    /// In the form of `cacheable_runtime::Settings`. The time-out is long, so that a busy machine is no outage.
    pub fn settings(&self) -> Value {
        let urls = |servers: &[Server]| servers.iter().map(Server::url).collect::<Vec<_>>();
        let mut settings = match self.kind {
            Kind::Memory => json!({ "in_memory": true }),
            Kind::Single => json!({ "redis": self.servers[0].url() }),
            Kind::Cluster => json!({ "redis_cluster": urls(&self.servers) }),
            Kind::Sentinel => json!({ "redis_sentinel": urls(&self.sentinels), "sentinel_name": "main" }),
        };
        settings["prefix"] = "t".into();
        settings["redis_timeout"] = humanly(Duration::from_secs(20));
        settings
    }

    pub fn builder(&self) -> Builder {
        builder(self.settings())
    }
}

pub fn builder(settings: Value) -> Builder {
    Cache::builder().settings(&serde_json::from_value(settings).expect("valid settings")).expect("valid settings")
}

pub fn humanly(time: Duration) -> Value {
    format!("{}ms", time.as_millis()).into()
}
