//! Servers that run every command, and can still give an old value.

use cacheable_runtime::{Builder, Settings};
use testkit::gateway::{Gateway, Rules};
use testkit::proxy::{Mode, Proxy};
use testkit::server::Server;
use testkit::{until, wait_for};

use crate::app::*;
use crate::settings::refusal;
use crate::stage::Stage;

run_on!([Single]:
    each_is_refused_with_its_cause,
    each_works_once_it_is_allowed,
    one_that_is_reached_after_the_build_is_not_used,
    a_server_that_shows_no_hazard_is_used,
);

const UPSTASH: &str = "redis_version:6.2.6\r\nupstash_version:1.12.0\r\n";

/// Answers to `INFO`, each with a part of the cause and of the remedy.
const UNSAFE: [(&str, &str, &str); 4] = [
    (UPSTASH, "Upstash", "another service"),
    ("garnet_version:1.0.61\r\nredis_version:7.2.5\r\n", "Garnet", "--lua-transaction-mode"),
    ("redis_version:6.3.4\r\nrole:active-replica\r\n", "several primaries", "active-replica no"),
    ("redis_version:6.0.20\r\nrole:master\r\n", "6.0.20 is older than 6.2", "upgrade"),
];

fn writable_replica(stage: &Stage) -> Server {
    let replica = Server::with(&format!("replicaof 127.0.0.1 {}\nreplica-read-only no", stage.server().port()));
    wait_for("the replica to sync", || (replica.info("master_link_status") == "up").then_some(()));
    replica
}

async fn assert_caches(stage: &Stage, adjust: impl FnOnce(Builder) -> Builder, id: u64) {
    let app = stage.app_with(adjust).await;
    assert_all(vec![find(&app, id).await, find(&app, id).await], Some(1));
    assert_eq!((app.cache.stats().hits, app.cache.stats().is_degraded), (1, false), "{}", stage.log());
}

async fn each_is_refused_with_its_cause(stage: Stage) {
    let assert_refused = async |url: String, cause, remedy| {
        let message = refusal(stage.builder().redis(url)).await;
        assert!([cause, remedy, "`allow_unsafe_server`"].iter().all(|part| message.contains(part)), "{message}");
    };
    for (info, cause, remedy) in UNSAFE {
        let gateway = Gateway::to(stage.server().port(), Rules::Info(info));
        assert_refused(gateway.url(), cause, remedy).await;
    }
    let replica = writable_replica(&stage);
    assert_refused(replica.url(), "a replica that takes writes", "its primary").await;
}

async fn each_works_once_it_is_allowed(stage: Stage) {
    for (id, (info, ..)) in (0..).zip(UNSAFE) {
        let gateway = Gateway::to(stage.server().port(), Rules::Info(info));
        assert_caches(&stage, |builder| builder.redis(gateway.url()).allow_unsafe_server(true), id).await;
    }
    let replica = writable_replica(&stage);
    let settings: Settings = serde_json::from_str(r#"{"allow_unsafe_server": true}"#).unwrap();
    assert_caches(&stage, |builder| builder.redis(replica.url()).settings(&settings).unwrap(), 9).await;
}

async fn one_that_is_reached_after_the_build_is_not_used(stage: Stage) {
    let proxy = Proxy::to(stage.server().port());
    let gateway = Gateway::to(proxy.port(), Rules::Info(UPSTASH));
    proxy.disconnect();
    let app = stage.app_with(|builder| builder.redis(gateway.url())).await;
    proxy.set(Mode::Pass);
    until("it has reached the server", async || stage.logged("Upstash") + stage.logged("Redis is back") > 0).await;
    assert_eq!((find(&app, 1).await, app.cache.stats().is_degraded), (Ok(Some(1)), true));
    assert!(stage.keys("t:{user:*").is_empty() && stage.logged("`allow_unsafe_server`") > 0, "{}", stage.log());
}

async fn a_server_that_shows_no_hazard_is_used(stage: Stage) {
    let rules = [
        Rules::Info("redis_version:6.2.0\r\nrole:master\r\n"),
        Rules::Info("redis_version:10.0.0\r\n"),
        Rules::Info("redis_version:4.0.0\r\nkvrocks_version:2.14.0\r\n"),
        Rules::Info("redis_version:unstable\r\n"),
        Rules::Info(""),
        // It closes the connection on `INFO`.
        Rules::Twemproxy { hashes_tags: true },
    ];
    for (id, rules) in (0..).zip(rules) {
        let gateway = Gateway::to(stage.server().port(), rules);
        assert_caches(&stage, |builder| builder.redis(gateway.url()), id).await;
    }
    stage.server().run::<()>("ACL SETUSER default -info");
    assert_caches(&stage, |builder| builder, 9).await;
}
