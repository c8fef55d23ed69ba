//! Tags that come from the result.

use std::collections::HashMap;

use cacheable_runtime::{cache_evict, cache_put, cacheable, cacheable_batch};
use serde::{Deserialize, Serialize};
use testkit::until;

use crate::app::*;
use crate::outage::until_degraded;
use crate::stage::{MINUTE, SECOND, Stage};

run_on!([Memory, Single, Cluster, Sentinel]:
    the_first_load_is_stored_and_its_tag_evicts_it,
    a_load_that_its_tags_eviction_overtook_is_not_stored,
    each_item_of_a_list_gives_a_tag,
);
run_on!([Memory, Single]:
    a_batch_and_a_put_share_the_entries,
    a_namespace_has_its_own,
    too_many_are_not_stored,
    an_audit_sees_through_them,
    a_load_soon_after_the_eviction_may_have_read_a_replica,
);
run_on!([Single]:
    a_local_hit_takes_no_round_trip_and_hears_of_the_tag,
    an_eviction_that_leaves_no_trace_but_its_message_is_seen,
    without_messages_nothing_is_stored,
    behind_one_endpoint_with_shards_nothing_is_stored,
    an_undelivered_eviction_holds_in_its_process,
);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Post {
    author: u64,
    /// Of the author's row.
    version: u32,
}

/// Post 100 is by user 1, and so on.
async fn select(app: &App, id: u64) -> Result<Option<Post>, Failure> {
    Ok(app.select(id / 100).await?.map(|version| Post { author: id / 100, version }))
}

#[cacheable(key = "post:<id>", tags = ["posts", "by:<result.author>"], sync = true, fallback = "1h", cache = app.cache)]
async fn post(app: &App, id: u64) -> Result<Option<Post>, Failure> {
    select(app, id).await
}

#[cacheable(key = "post:<id>", tags = ["posts", "by:<result.author>"], local = "1h", cache = app.cache)]
async fn near_post(app: &App, id: u64) -> Result<Option<Post>, Failure> {
    select(app, id).await
}

#[cacheable_batch(each = id in ids, key = "post:<id>", tags = ["posts", "by:<result.author>"], cache = app.cache)]
async fn posts(app: &App, ids: &[u64]) -> HashMap<u64, Post> {
    let mut posts = HashMap::new();
    for &id in ids {
        posts.extend(select(app, id).await.unwrap().map(|post| (id, post)));
    }
    posts
}

#[cache_put(key = "post:<id>", tags = ["posts", "by:<result.author>"], cache = app.cache)]
async fn publish(app: &App, id: u64) -> Post {
    select(app, id).await.unwrap().unwrap()
}

#[cacheable(key = "feed:<name>:<authors>", tags = ["by:<result[].author>", "in:<name>:<result[].author>"], cache = app.cache)]
async fn feed(app: &App, name: String, authors: u64) -> Vec<Post> {
    drop(name);
    let version = app.select(authors).await.unwrap().unwrap();
    (1..=authors).chain(1..=authors).map(|author| Post { author, version }).collect()
}

#[cache_evict(tags = "by:<result[].author>", cache = app.cache)]
async fn rename_all(app: &App, author: u64, version: u32) -> Vec<Post> {
    app.update(author, version);
    vec![Post { author: 999, version }, Post { author, version }]
}

async fn version(app: &App, id: u64) -> u32 {
    post(app, id).await.unwrap().unwrap().version
}

async fn the_first_load_is_stored_and_its_tag_evicts_it(stage: Stage) {
    let (app, other) = stage.two_apps().await;
    for round in 1..=5 {
        let loads = app.loads();
        assert_eq!([version(&app, 100).await, version(&other, 100).await], [round; 2]);
        assert_eq!(app.loads(), loads + 1);
        rename_all(if round % 2 == 0 { &app } else { &other }, 1, round + 1).await;
    }
    version(&app, 200).await;
    assert_eq!(post(&app, ABSENT * 100).await, Ok(None));
    rename_all(&other, 1, 9).await;
    app.set_down(true);
    assert_eq!((version(&app, 200).await, post(&app, ABSENT * 100).await), (1, Ok(None)));
    assert_eq!(post(&app, 100).await, Err(Failure::Down), "the backup has gone too");
    assert_eq!(app.cache.stats().unreadable, 0);
}

async fn a_load_that_its_tags_eviction_overtook_is_not_stored(stage: Stage) {
    let (app, other) = stage.two_apps().await;
    for (author, writer) in [(1, &other), (2, &app)] {
        let (hold, load) = app.held(async move |app| version(&app, author * 100).await).await;
        app.update(author, 2);
        writer.cache.evict_tag(cacheable_runtime::key!("by:<author>")).await.unwrap();
        // Another entry brings the tag back.
        version(&other, author * 100 + 1).await;
        drop(hold);
        assert_eq!([load.await.unwrap(), version(&other, author * 100).await], [1, 2]);
    }
    let (hold, put) = app.held(async |app| publish(&app, 300).await).await;
    rename_all(&other, 3, 2).await;
    drop(hold);
    assert_eq!([put.await.unwrap().version, version(&other, 300).await], [1, 2]);
}

async fn each_item_of_a_list_gives_a_tag(stage: Stage) {
    let app = stage.app().await;
    for (tag, loads) in [("by:4", 1), ("in:b:2", 1), ("by:3", 2), ("in:a:1", 3)] {
        feed(&app, "a".into(), 3).await;
        app.cache.evict_tag(tag).await.unwrap();
        feed(&app, "a".into(), 3).await;
        assert_eq!(app.loads(), loads, "{tag}");
    }
}

async fn a_batch_and_a_put_share_the_entries(stage: Stage) {
    let app = stage.app().await;
    publish(&app, 100).await;
    assert_eq!((posts(&app, &[100, 200]).await.len(), version(&app, 200).await, app.loads()), (2, 1, 2));
    rename_all(&app, 1, 2).await;
    assert_eq!((posts(&app, &[100, 200]).await[&100].version, app.loads()), (2, 3));
}

async fn a_namespace_has_its_own(stage: Stage) {
    let root = stage.app().await;
    let (a, b) = (root.tenant("a"), root.tenant("b"));
    assert_eq!([version(&a, 100).await, version(&b, 100).await], [1, 1]);
    rename_all(&b, 1, 2).await;
    assert_eq!([version(&a, 100).await, version(&b, 100).await], [1, 2]);
    rename_all(&root, 1, 3).await;
    assert_eq!([version(&a, 100).await, version(&b, 100).await], [3, 3]);
}

async fn too_many_are_not_stored(stage: Stage) {
    let app = stage.app().await;
    for authors in [127, 127, 128, 128] {
        feed(&app, "a".into(), authors).await;
    }
    assert_eq!((app.loads(), app.cache.stats().unstorable), (3, 2));
}

async fn an_audit_sees_through_them(stage: Stage) {
    let app = stage.app_with(|builder| builder.audit(1.0).lease(2 * SECOND)).await;
    until("it is stored", async || version(&app, 100).await == 1 && app.cache.stats().audits > 0).await;
    app.update(1, 2);
    version(&app, 100).await;
    until("the audit finds it", async || app.cache.stats().audit_mismatches == 1).await;
}

async fn a_load_soon_after_the_eviction_may_have_read_a_replica(stage: Stage) {
    let app = stage.app_with(|builder| builder.replica_lag(MINUTE)).await;
    app.cache.evict_tag("by:1").await.unwrap();
    version(&app, 100).await;
    app.update(1, 2);
    assert_eq!(version(&app, 100).await, 2);
}

async fn a_local_hit_takes_no_round_trip_and_hears_of_the_tag(stage: Stage) {
    let (loader, reader) = stage.two_apps().await;
    for app in [&loader, &reader] {
        until("a copy is served", async || near_post(app, 100).await.is_ok() && app.cache.stats().local_hits > 0).await;
    }
    let reads = stage.server().calls("mget");
    assert!(near_post(&reader, 100).await.is_ok() && stage.server().calls("mget") == reads);
    rename_all(&loader, 1, 2).await;
    assert_eq!(near_post(&loader, 100).await.unwrap().unwrap().version, 2);
    until("the other copy is gone", async || near_post(&reader, 100).await.unwrap().unwrap().version == 2).await;
}

/// An eviction of a tag that does not exist leaves no trace but its message.
async fn an_eviction_that_leaves_no_trace_but_its_message_is_seen(stage: Stage) {
    let app = stage.app().await;
    let (hold, load) = app.held(async |app| version(&app, 100).await).await;
    app.update(1, 2);
    stage.redis::<()>("PUBLISH t:#events:0 t0123456789abcdefby:1");
    drop(hold);
    assert_eq!([load.await.unwrap(), version(&app, 100).await], [1, 2]);
}

async fn without_messages_nothing_is_stored(stage: Stage) {
    let app = stage.app().await;
    let (hold, load) = app.held(async |app| version(&app, 100).await).await;
    stage.server().run::<()>("ACL SETUSER default resetchannels");
    until("the subscription has ended", async || !app.cache.stats().is_subscribed).await;
    drop(hold);
    assert_eq!([load.await.unwrap(), version(&app, 100).await, version(&app, 100).await], [1; 3]);
    assert_eq!((app.loads(), stage.logged("with tags from its result was not stored")), (3, 1));
}

async fn behind_one_endpoint_with_shards_nothing_is_stored(stage: Stage) {
    let gateway = testkit::gateway::Gateway::to(stage.server().port(), testkit::gateway::Rules::Enterprise);
    let app = stage.app_with(|builder| builder.redis(gateway.url())).await;
    assert_eq!([version(&app, 100).await, version(&app, 100).await], [1; 2]);
    assert_eq!((app.loads(), stage.logged("its shards are behind one endpoint")), (2, 1));
}

async fn an_undelivered_eviction_holds_in_its_process(stage: Stage) {
    let (app, proxy) = stage.proxied_app(|builder| builder.outage_ttl(MINUTE)).await;
    version(&app, 100).await;
    proxy.disconnect();
    until_degraded(&app).await;
    version(&app, 100).await;
    rename_all(&app, 1, 2).await;
    assert_eq!(version(&app, 100).await, 2);
    proxy.set(testkit::proxy::Mode::Pass);
    until("it has recovered", async || {
        assert_eq!(version(&app, 100).await, 2);
        app.cache.stats().pending_changes == 0
    })
    .await;
}
