//! Ways in: ACL users and Unix sockets.

use cacheable_runtime::{Builder, Caller, Filter, Monitor};
use testkit::server::Server;
use testkit::topology::Kind;
use testkit::until;

use crate::app::*;
use crate::filters::{create, filtered, members};
use crate::loaders::queued;
use crate::local::{near, until_local};
use crate::stage::{MINUTE, Stage};
use crate::tags::tagged;

run_on!([Single, Cluster, Sentinel]: the_documented_acl_is_enough);
run_on!([Single]: a_user_without_channels_polls_with_one_warning, databases_stay_apart);
run_on!([Memory]: a_unix_socket_works);

/// Creates the user of `docs/reference/operations.md`, for the prefix `t`.
fn create_user(stage: &Stage, adjust: impl Fn(String) -> String) {
    let manual = include_str!("../../docs/reference/operations.md");
    let block = manual.split("```").find_map(|block| block.strip_prefix("text\nACL SETUSER")).unwrap();
    let command = format!("ACL SETUSER {}", block.split_whitespace().collect::<Vec<_>>().join(" "));
    let cluster_only = if stage.topology.kind == Kind::Cluster { " +cluster|slots +cluster|nodes +asking" } else { "" };
    for server in &stage.topology.servers {
        server.run::<()>(&(adjust(command.replace("shop:", "t:")) + cluster_only));
    }
}

fn as_user(builder: Builder) -> Builder {
    builder.credentials("shop", "secret")
}

async fn the_documented_acl_is_enough(stage: Stage) {
    create_user(&stage, |command| command);
    let filters = |builder: Builder| builder.filter(Filter::bloom("users", 100, 0.01)).filter(Filter::bitmap("ids"));
    let (app, other) = stage.two_apps_with(|builder| filters(as_user(builder)).monitor(Monitor::new())).await;
    let cache = &app.cache;
    let (hold, call) = app.held(async |app| find(&app, 1).await).await;
    let waiter = other.spawn(async |app| find(&app, 1).await);
    crate::locks::until_awaited(&stage).await;
    drop(hold);
    assert_all(vec![call.await.unwrap(), waiter.await.unwrap(), tagged(&app, 2).await], Some(1));
    until_local(&app, 3).await;
    save(&other, 1, 2).await.unwrap();
    for name in ["users", "ids"] {
        cache.filter(name).unwrap().rebuild(|| members(0..10)).await.unwrap();
    }
    cache.filter("ids").unwrap().remove(1).await.unwrap();
    assert_eq!(filtered(&app, create(&app, 50).await).await, Ok(Some(1)));
    queued(&app, 4).await.unwrap();
    update(&app, 5, 2).await;
    app.update(4, 2);
    cache.expire("user:4").await.unwrap();
    app.loader(async |app, id| queued(&app, id).await).serve_queue();
    until("the queue has reloaded it", async || queued(&app, 4).await == Ok(Some(2))).await;
    assert!(cache.set_ttl("user:1", MINUTE).await.unwrap());
    cache.callers().block(&Caller::named("eve"), MINUTE).await.unwrap();
    cache.evict_tag("users").await.unwrap();
    cache.clear().await.unwrap();
    cache.shutdown().await.unwrap();
    for server in &stage.topology.servers {
        assert_eq!(server.run::<Vec<redis::Value>>("ACL LOG"), []);
    }
}

async fn a_user_without_channels_polls_with_one_warning(stage: Stage) {
    create_user(&stage, |command| command.replace("&t:*", ""));
    let (holder, waiter) = (stage.app().await, stage.app_with(as_user).await);
    let (hold, _call) = holder.held(async |app| find(&app, 1).await).await;
    let waiting = waiter.spawn(async |app| find(&app, 1).await);
    until("it waits", async || stage.server().calls("append") == 1).await;
    drop(hold);
    assert_eq!((waiting.await.unwrap(), holder.loads()), (Ok(Some(1)), 1));
    assert_eq!(near(&waiter, 2).await, Ok(Some(1)));
    update(&holder, 2, 2).await;
    assert_eq!(near(&waiter, 2).await, Ok(Some(2)));
    update(&waiter, 1, 2).await;
    assert_eq!(find(&holder, 1).await, Ok(Some(2)));
    assert_eq!((stage.logged("WARN"), stage.logged("waiters will poll")), (1, 1), "{}", stage.log());
}

async fn databases_stay_apart(stage: Stage) {
    let url = format!("{}/3", stage.server().url());
    assert_all(
        vec![find(&stage.app().await, 1).await, find(&stage.app_with(|builder| builder.redis(url)).await, 1).await],
        Some(1),
    );
    assert_eq!(stage.database.loads(), 2);
}

pub async fn assert_caches(app: App) {
    assert_all(vec![find(&app, 1).await, find(&app, 1).await], Some(1));
    assert_eq!((app.loads(), app.cache.stats().local_hits), (1, 0));
    crate::outage::until_recovered(&app).await;
}

async fn a_unix_socket_works(stage: Stage) {
    let server = Server::with("unixsocket redis.sock\nrequirepass secret");
    let url = format!("unix://{}?pass=secret", server.path("redis.sock").display());
    assert_caches(stage.app_with(|builder| builder.redis(url)).await).await;
}
