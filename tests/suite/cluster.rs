//! A Cluster's bus and its discovery.

use cacheable_runtime::{Builder, Filter};
use testkit::proxy::Proxy;
use testkit::server::Server;
use testkit::topology::Topology;
use testkit::{until, wait_for};

use crate::app::*;
use crate::filters::{create, filtered, members};
use crate::local::{near, until_local};
use crate::outage::{until_degraded, until_recovered};
use crate::settings::refusal;
use crate::stage::Stage;

run_on!([Cluster]:
    invalidations_need_no_bus,
    heartbeats_need_no_bus,
    an_admit_works_while_its_slot_moves,
    one_nodes_refusal_leaves_the_clear_of_another_pending,
    a_cluster_that_knows_no_endpoints_fails_the_build,
);
run_on!([Single, Cluster]: a_process_without_copies_sends_no_heartbeat);
run_on!([Memory]: discovery_returns_to_the_seeds);

fn calls(stage: &Stage, command: &str) -> u64 {
    stage.topology.servers.iter().map(|server| server.calls(command)).sum()
}

/// Moves the bus behind proxies.
fn proxy_the_bus(topology: &Topology) -> Vec<Proxy> {
    let proxies: Vec<_> = topology.servers.iter().map(|server| Proxy::to(server.port() + 10_000)).collect();
    for (server, proxy) in topology.servers.iter().zip(&proxies) {
        server.run::<()>(&format!("CONFIG SET cluster-announce-bus-port {}", proxy.port()));
    }
    let knows_all = |server: &Server| {
        let nodes: String = server.run("CLUSTER NODES");
        // Redis 6 does not show the change in a node's own line.
        let mut others = nodes.lines().filter(|line| !line.contains("myself"));
        others.all(|line| proxies.iter().any(|proxy| line.contains(&format!("@{}", proxy.port()))))
    };
    wait_for("the nodes to use the proxies", || topology.servers.iter().all(knows_all).then_some(()));
    proxies
}

async fn invalidations_need_no_bus(stage: Stage) {
    stage.topology.servers.iter().for_each(|server| server.run("CONFIG SET cluster-node-timeout 2000"));
    let proxies = proxy_the_bus(&stage.topology);
    stage.topology.servers.iter().for_each(|server| server.run("CONFIG SET cluster-node-timeout 600000"));
    let (reader, writer) = stage.two_apps().await;
    proxies.iter().for_each(Proxy::disconnect);
    for id in 0..20 {
        until_local(&reader, id).await;
        update(&writer, id, 2).await;
        until("the copy is gone", async || near(&reader, id).await == Ok(Some(2))).await;
    }
    // Copies were not simply switched off.
    let before = calls(&stage, "subscribe");
    until("over a second of heartbeats has passed", async || calls(&stage, "subscribe") > before + 60).await;
    until_local(&reader, 0).await;
}

async fn heartbeats_need_no_bus(stage: Stage) {
    let app = stage.app().await;
    until_local(&app, 1).await;
    let (messages, before) = (stage.topology.bus_messages(), calls(&stage, "subscribe"));
    until("some heartbeats have passed", async || calls(&stage, "subscribe") > before + 20).await;
    // A heartbeat that a busy machine has delayed costs a new subscription, and that one message to each other node.
    assert!(stage.topology.bus_messages() <= messages + 4);
}

async fn a_process_without_copies_sends_no_heartbeat(stage: Stage) {
    let (reader, writer) = stage.two_apps().await;
    let beats = || calls(&stage, "subscribe") + calls(&stage, "publish");
    until("a probe has passed on each connection, and no heartbeat", async || {
        let (before, enough) = (beats(), calls(&stage, "eval") + 4 * stage.topology.servers.len() as u64);
        until("the probes have run", async || calls(&stage, "eval") >= enough).await;
        beats() == before
    })
    .await;
    until_local(&reader, 1).await;
    update(&writer, 1, 2).await;
    until("the copy is gone", async || near(&reader, 1).await == Ok(Some(2))).await;
}

async fn an_admit_works_while_its_slot_moves(stage: Stage) {
    let (writer, reader) = stage.two_apps_with(|builder: Builder| builder.filter(Filter::bitmap("users"))).await;
    writer.cache.filter("users").unwrap().rebuild(|| members(ABSENT..ABSENT + 1)).await.unwrap();
    let shard =
        stage.keys("t:#bitmap:*").into_iter().find(|key| stage.redis::<u8>(&format!("HLEN {key}")) == 2).unwrap();
    let next_id = std::sync::atomic::AtomicU64::new(ABSENT + 1);
    stage.topology.move_slot_of(&shard, || {
        let id = next_id.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
        let create_and_read = async { filtered(&reader, create(&writer, id).await).await };
        assert_eq!(
            tokio::task::block_in_place(|| tokio::runtime::Handle::current().block_on(create_and_read)),
            Ok(Some(1))
        );
    });
    assert!(!reader.cache.filter("users").unwrap().contains(ABSENT + 50).await.unwrap());
}

async fn a_cluster_that_knows_no_endpoints_fails_the_build(stage: Stage) {
    let set = |server: &Server| server.try_run::<()>(&["CONFIG", "SET", "cluster-preferred-endpoint-type", "hostname"]);
    if stage.topology.servers.iter().try_for_each(set).is_err() {
        return assert!(stage.server().info("redis_version").starts_with("6."), "only Redis 6 lacks that setting");
    }
    let message = refusal(stage.builder()).await;
    assert!(message.contains("`cluster-announce-hostname`"), "{message}");
}

async fn discovery_returns_to_the_seeds(stage: Stage) {
    let start = || Server::with("cluster-enabled yes\ncluster-node-timeout 1000\nrepl-ping-replica-period 1");
    let (mut primary, replica) = (start(), start());
    primary.run::<()>(&format!(
        "CLUSTER ADDSLOTS {}",
        (0..16384).map(|slot| slot.to_string()).collect::<Vec<_>>().join(" ")
    ));
    replica.run::<()>(&format!("CLUSTER MEET 127.0.0.1 {}", primary.port()));
    let id: String = primary.run("CLUSTER MYID");
    wait_for("the replica to know its primary", || replica.try_run::<()>(&["CLUSTER", "REPLICATE", &id]).ok());
    wait_for("the replica to sync", || (replica.info("master_link_status") == "up").then_some(()));
    let app = stage.app_with(|builder| builder.redis_cluster([primary.url(), replica.url()])).await;
    until_recovered(&app).await;

    // It comes back blank.
    primary.process.kill();
    std::fs::remove_file(primary.path("nodes.conf")).unwrap();
    primary.restart();
    until("it has found the blank node", async || primary.calls("cluster") + primary.calls("cluster|slots") > 0).await;
    until_degraded(&app).await;
    replica.run::<()>("CLUSTER FAILOVER TAKEOVER");
    until("an entry reaches the new primary", async || {
        find(&app, fastrand::u64(..ABSENT)).await.is_ok() && replica.run::<u32>("DBSIZE") > 0
    })
    .await;
}

async fn one_nodes_refusal_leaves_the_clear_of_another_pending(mut stage: Stage) {
    let app = stage.app().await;
    stage.topology.servers[1].run::<()>("ACL SETUSER default -scan");
    stage.server_mut().process.kill();
    until_degraded(&app).await;
    assert!(app.cache.clear().await.unwrap_err().to_string().contains("SCAN"));
    assert_eq!(app.cache.stats().pending_changes, 16384 / 3);
}
