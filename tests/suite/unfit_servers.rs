//! Servers that answer reads, but must not be trusted.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::SeqCst};

use testkit::server::{Port, Server};
use testkit::{until, wait_for};

use crate::app::*;
use crate::local::{near, until_local};
use crate::outage::{until_degraded, until_recovered};
use crate::stage::Stage;

run_on!([Single, Cluster]: a_server_that_wants_replicas_opens_every_breaker);
run_on!([Single]:
    a_server_that_cannot_save_opens_every_breaker,
    a_replica_that_is_cut_off_opens_every_breaker,
    a_name_that_moves_is_followed,
    a_sentinel_that_names_a_writable_replica_is_not_believed,
    a_full_server_is_not_taken_for_missing_rights,
    a_full_server_is_not_taken_to_refuse_scan,
    a_process_without_copies_moves_its_subscription_too,
);

/// The reader only ever hits, so none of its own requests would be refused.
async fn assert_no_old_value_lasts(stage: &Stage, refuse_writes: impl Fn(&Server), allow_writes: impl Fn(&Server)) {
    let (reader, writer) = stage.two_apps().await;
    until_local(&reader, 1).await;
    refuse_writes(stage.owner("t:{user:1}"));
    update(&writer, 1, 2).await;
    until("the new value is read", async || near(&reader, 1).await == Ok(Some(2))).await;
    until_degraded(&reader).await;
    stage.topology.servers.iter().for_each(allow_writes);
    until_recovered(&writer).await;
    until_recovered(&reader).await;
    assert_eq!(find(&reader, 1).await, Ok(Some(2)));
}

async fn a_server_that_wants_replicas_opens_every_breaker(stage: Stage) {
    let wanting = |count| move |server: &Server| server.run(&format!("CONFIG SET min-replicas-to-write {count}"));
    if stage.server().info("redis_version").starts_with("6.") {
        // Its scripts write all the same.
        stage.topology.servers.iter().for_each(wanting(1));
        return stage.app().await.cache.evict("user:1").await.unwrap();
    }
    assert_no_old_value_lasts(&stage, wanting(1), wanting(0)).await;
    assert!(stage.logged("NOREPLICAS") > 0, "{}", stage.log());
}

async fn a_server_that_cannot_save_opens_every_breaker(stage: Stage) {
    let fail_to_save = |server: &Server| {
        // No file can take a folder's place.
        std::fs::create_dir(server.path("dump.rdb")).unwrap();
        server.try_run::<()>(&["CONFIG", "SET", "save", "3600 1"]).unwrap();
        server.run::<()>("BGSAVE");
        wait_for("the save to fail", || (server.info("rdb_last_bgsave_status") == "err").then_some(()));
    };
    assert_no_old_value_lasts(&stage, fail_to_save, |server| server.run("CONFIG SET stop-writes-on-bgsave-error no"))
        .await;
    assert!(stage.logged("MISCONF") > 0, "{}", stage.log());
}

async fn a_replica_that_is_cut_off_opens_every_breaker(stage: Stage) {
    let nobody = Port::free();
    let demote = |server: &Server| server.run(&format!("REPLICAOF 127.0.0.1 {}", nobody.number));
    assert_no_old_value_lasts(&stage, demote, |server| server.run("REPLICAOF NO ONE")).await;
}

/// Also gives the port that the name stands for.
async fn app_behind_a_name(stage: &Stage) -> (App, Arc<AtomicU16>) {
    let port = Arc::new(AtomicU16::new(stage.server().port()));
    let record = port.clone();
    let resolver = move |_: &str| vec![SocketAddr::from(([127, 0, 0, 1], record.load(SeqCst)))];
    (stage.app_with(|builder| builder.redis("redis://primary.test").resolver(resolver)).await, port)
}

async fn a_name_that_moves_is_followed(stage: Stage) {
    let (successor, (reader, port)) = (Server::start(), app_behind_a_name(&stage).await);
    until_local(&reader, 1).await;
    port.store(successor.port(), SeqCst);
    update(&stage.app_with(|builder| builder.redis(successor.url())).await, 1, 2).await;
    until("the new value is read", async || {
        assert_all(reader.crowd(20, async |app, id| find(&app, 10 + id).await).await, Some(1));
        near(&reader, 1).await == Ok(Some(2))
    })
    .await;
    // The new server is empty, so the loads that follow are limited. But no call has failed.
    let stats = reader.cache.stats();
    assert_eq!((stats.outages, stats.redis_errors), (0, 0));
}

async fn a_sentinel_that_names_a_writable_replica_is_not_believed(stage: Stage) {
    let replica = Server::with(&format!("replicaof 127.0.0.1 {}\nreplica-read-only no", stage.server().port()));
    wait_for("the replica to sync", || (replica.info("master_link_status") == "up").then_some(()));
    let sentinel = Server::sentinel(&format!("sentinel monitor main 127.0.0.1 {} 9", replica.port()));
    let app = stage.app_with(|builder| builder.redis_sentinel([sentinel.url()], "main")).await;
    assert!(app.cache.evict("user:1").await.is_err());
    assert!(stage.logged("the sentinels name a replica") > 0, "{}", stage.log());
}

async fn a_full_server_is_not_taken_for_missing_rights(stage: Stage) {
    let (app, mut operator) = (stage.app().await, stage.server().connect().unwrap());
    let mut run = |command: &str| {
        redis::Cmd::new().arg(command.split(' ').collect::<Vec<_>>()).query::<redis::Value>(&mut operator).unwrap()
    };
    run("CONFIG SET maxclients 2");
    run("CLIENT KILL TYPE pubsub");
    until("it has been turned away three times", async || {
        let info: redis::InfoDict = redis::from_redis_value(run("INFO stats")).unwrap();
        info.get::<u32>("rejected_connections") >= Some(3)
    })
    .await;
    run("CONFIG SET maxclients 100");
    until_recovered(&app).await;
    assert_eq!(stage.logged("refuse"), 0, "{}", stage.log());
}

async fn a_full_server_is_not_taken_to_refuse_scan(stage: Stage) {
    let (app, mut operator) = (stage.app().await, stage.server().connect().unwrap());
    // The scan fails, and the connection that would find out why is turned away.
    for command in ["ACL SETUSER default -scan", "CONFIG SET maxclients 3"] {
        redis::Cmd::new().arg(command.split(' ').collect::<Vec<_>>()).exec(&mut operator).unwrap();
    }
    assert_eq!(app.cache.clear().await.unwrap_err().kind(), cacheable_runtime::ErrorKind::Unavailable);
    assert_eq!(app.cache.stats().pending_changes, 1);
}

async fn a_process_without_copies_moves_its_subscription_too(stage: Stage) {
    let (successor, (_app, port)) = (Server::start(), app_behind_a_name(&stage).await);
    port.store(successor.port(), SeqCst);
    until("it has subscribed there", async || successor.info("pubsub_channels") == "2").await;
}
