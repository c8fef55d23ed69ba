//! Cached functions that call cached functions.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use cacheable_runtime::{Cache, Overrides, cache_evict, cache_put, cacheable, cacheable_batch, key};
use testkit::proxy::Mode;
use testkit::until;

use crate::app::*;
use crate::modes::find_all;
use crate::stage::{MINUTE, Stage};

run_on!([Memory, Single, Cluster]:
    no_entry_that_one_write_names_stays_stale,
    stacked_writes_act_as_one,
    a_key_and_a_tag_may_have_one_name,
    a_value_built_from_a_backup_is_not_stored,
    an_inner_entry_still_hits,
    a_write_need_name_only_the_inner_entry,
    the_outer_copies_and_backup_go_too,
    an_outer_load_that_an_inner_eviction_overtook_is_not_stored,
    an_entry_can_have_ten_thousand_dependencies,
);
run_on!([Memory, Single]:
    an_inner_call_counts_however_it_is_answered,
    a_put_depends_on_what_it_used_but_not_on_itself,
    refreshing_stores_both_and_evicts_the_other_outer_entries,
    a_call_in_a_carried_task_is_nested,
    nothing_is_built_on_another_cache,
    an_inner_replica_lag_shortens_the_outer_entry,
);
run_on!([Single]:
    a_load_takes_no_local_copy,
    an_outer_hit_takes_two_round_trips_and_a_local_one_none,
    the_tokens_last_as_long_as_the_outer_entry,
    without_redis_an_own_eviction_still_reaches_the_outer_entry,
);
run_on!([Cluster]: an_outer_entry_waits_for_the_slow_shard_of_an_inner_one, a_replay_evicts_the_outer_entry_again);

#[cacheable(key = "price", tags = "prices", local = "1h", cache = app.cache)]
async fn price(app: &App) -> Answer {
    app.select(1).await
}

#[cacheable(key = "offer", tags = "offers", sync = true, cache = app.cache)]
async fn offer(app: &App) -> Answer {
    price(app).await
}

#[cacheable(key = "page", tags = "pages", cache = app.cache)]
async fn page(app: &App) -> Answer {
    offer(app).await
}

#[cache_evict(key = ["price", "offer", "page"], cache = app.cache)]
async fn inner_first(app: &App, version: u32) {
    app.update(1, version);
}

#[cache_evict(key = ["page", "offer", "price"], cache = app.cache)]
async fn outer_first(app: &App, version: u32) {
    app.update(1, version);
}

#[cache_evict(tags = ["pages", "offers", "prices"], cache = app.cache)]
async fn by_tags(app: &App, version: u32) {
    app.update(1, version);
}

#[cache_evict(key = "page", tags = ["prices", "offers"], cache = app.cache)]
async fn mixed(app: &App, version: u32) {
    app.update(1, version);
}

/// Makes the writes while both caches read the page without pause.
async fn assert_never_stale(stage: &Stage, writes: u32, write: impl AsyncFn(&App, u32)) {
    let ((reader, writer), is_done) = (stage.two_apps().await, Arc::new(AtomicBool::new(false)));
    let readers = [&reader, &writer].map(|app| {
        let is_done = Arc::clone(&is_done);
        app.spawn(async move |app| {
            while !is_done.load(SeqCst) {
                page(&app).await.unwrap();
                tokio::task::yield_now().await;
            }
        })
    });
    for version in 2..2 + writes {
        write(&writer, version).await;
        assert_eq!(page(&reader).await, Ok(Some(version)));
    }
    is_done.store(true, SeqCst);
    futures_util::future::try_join_all(readers).await.unwrap();
}

async fn no_entry_that_one_write_names_stays_stale(stage: Stage) {
    assert_never_stale(&stage, 80, async |app, version| match version % 4 {
        0 => inner_first(app, version).await,
        1 => outer_first(app, version).await,
        2 => by_tags(app, version).await,
        _ => mixed(app, version).await,
    })
    .await;
}

async fn stacked_writes_act_as_one(stage: Stage) {
    #[cache_evict(key = "page", cache = app.cache)]
    #[cache_evict(key = "offer", cache = app.cache)]
    #[cache_put(key = "price", tags = "prices", cache = app.cache)]
    async fn write(app: &App, version: u32) -> u32 {
        app.update(1, version);
        version
    }
    assert_never_stale(&stage, 40, async |app, version| assert_eq!(write(app, version).await, version)).await;

    #[cache_put(key = "page", unless = |_| true, cache = app.cache)]
    #[cache_evict(key = ["offer", "price"], cache = app.cache)]
    async fn put_nothing(app: &App, version: u32) {
        app.update(1, version);
    }
    assert_never_stale(&stage, 40, put_nothing).await;
}

async fn a_key_and_a_tag_may_have_one_name(stage: Stage) {
    #[cache_evict(key = "price", tags = "price", cache = app.cache)]
    async fn write(app: &App) {}
    write(&stage.app().await).await;
    assert_eq!((stage.log(), stage.keys("*").len()), (String::new(), 0));
}

async fn an_inner_entry_still_hits(stage: Stage) {
    let app = stage.app().await;
    page(&app).await.unwrap();
    app.cache.evict_all(["page", "offer"]).await.unwrap();
    assert_eq!((page(&app).await, page(&app).await, app.loads()), (Ok(Some(1)), Ok(Some(1)), 1));
    assert_eq!(app.cache.stats().function("page").hits, 1);
}

async fn a_load_takes_no_local_copy(stage: Stage) {
    let ((reader, proxy), writer) = (stage.proxied_app(|builder| builder).await, stage.app().await);
    until("a copy is served", async || price(&reader).await.is_ok() && reader.cache.stats().local_hits > 0).await;
    proxy.set(Mode::SwallowSubscribers);
    inner_first(&writer, 2).await;
    assert_eq!((page(&reader).await, page(&writer).await), (Ok(Some(2)), Ok(Some(2))));
}

async fn a_value_built_from_a_backup_is_not_stored(stage: Stage) {
    #[cacheable(key = "profile", cache = app.cache)]
    async fn profile(app: &App) -> Answer {
        backed_up(app, 1).await
    }
    let app = stage.app().await;
    profile(&app).await.unwrap();
    app.update(1, 2);
    for key in ["user:1", "profile"] {
        app.cache.expire(key).await.unwrap();
    }
    app.set_down(true);
    assert_eq!(profile(&app).await, Ok(Some(1)));
    app.set_down(false);
    until("the outer entry follows the inner one", async || profile(&app).await == Ok(Some(2))).await;
}

async fn a_write_need_name_only_the_inner_entry(stage: Stage) {
    #[cache_put(key = "price", tags = "prices", cache = app.cache)]
    async fn put(app: &App, version: u32) -> u32 {
        app.update(1, version);
        version
    }
    assert_never_stale(&stage, 80, async |app, version| {
        app.update(1, version);
        match version % 4 {
            0 => app.cache.evict("price").await.unwrap(),
            1 => app.cache.evict_tag("prices").await.unwrap(),
            2 => app.cache.expire("price").await.unwrap(),
            _ => assert_eq!(put(app, version).await, version),
        }
    })
    .await;
}

#[cacheable(key = "site", local = "1h", fallback = "1h", cache = app.cache)]
async fn site(app: &App) -> Answer {
    page(app).await
}

async fn until_site_is_local(app: &App) {
    let local_hits = || app.cache.stats().function("site").local_hits;
    let before = local_hits();
    until("a copy is served", async || site(app).await.is_ok() && local_hits() > before).await;
}

async fn the_outer_copies_and_backup_go_too(stage: Stage) {
    // One has its copy from its load, and the other from a hit.
    let ((loader, reader), writer) = (stage.two_apps().await, stage.app().await);
    let writer = if stage.is_in_memory() { loader.clone() } else { writer };
    for version in 2..=3 {
        until_site_is_local(&loader).await;
        until_site_is_local(&reader).await;
        writer.update(1, version);
        if version == 2 { writer.cache.evict("price").await } else { writer.cache.evict_tag("prices").await }.unwrap();
        for app in [&loader, &reader] {
            until("the copy is gone", async || site(app).await == Ok(Some(version))).await;
        }
    }
    reader.cache.expire("site").await.unwrap();
    reader.cache.evict("price").await.unwrap();
    reader.set_down(true);
    assert_eq!(site(&reader).await, Err(Failure::Down));
}

async fn an_outer_load_that_an_inner_eviction_overtook_is_not_stored(stage: Stage) {
    #[cacheable(key = "slow", local = "1h", cache = app.cache)]
    async fn slow(app: &App) -> Answer {
        let price = price(app).await;
        app.select(0).await.and(price)
    }
    let (app, writer) = stage.two_apps().await;
    price(&app).await.unwrap();
    let (hold, load) = app.held(async |app| slow(&app).await).await;
    writer.update(1, 2);
    writer.cache.evict("price").await.unwrap();
    let later = app.spawn(async |app| slow(&app).await);
    drop(hold);
    assert_eq!(
        (load.await.unwrap(), later.await.unwrap(), slow(&writer).await),
        (Ok(Some(1)), Ok(Some(2)), Ok(Some(2)))
    );
}

async fn an_entry_can_have_ten_thousand_dependencies(stage: Stage) {
    #[cacheable_batch(each = id in ids, key = "item:<id>", cache = app.cache)]
    async fn items(app: &App, ids: &[u64]) -> HashMap<u64, u32> {
        let version = app.select(1).await.unwrap().unwrap();
        ids.iter().map(|&id| (id, version)).collect()
    }
    #[cacheable(key = "total", cache = app.cache)]
    async fn total(app: &App) -> u32 {
        items(app, &Vec::from_iter(0..10_000)).await.values().sum()
    }
    let app = stage.app().await;
    assert_eq!(([total(&app).await, total(&app).await], app.cache.stats().function("total").hits), ([10_000; 2], 1));
    app.update(1, 2);
    app.cache.evict("item:9999").await.unwrap();
    assert_eq!(total(&app).await, 10_001);
}

async fn an_inner_call_counts_however_it_is_answered(stage: Stage) {
    #[cacheable(key = "user:<id>", condition = id == 0, cache = app.cache)]
    async fn unwanted(app: &App, id: u64) -> Answer {
        app.select(id).await
    }
    #[cacheable(key = "user:<id>", cache = app.cache)]
    async fn turned_off(app: &App, id: u64) -> Answer {
        app.select(id).await
    }
    #[cacheable(key = "row:<id>", tags = "by:<result.0>", cache = app.cache)]
    async fn with_result_tag(app: &App, id: u64) -> (u64, Option<u32>) {
        (id, app.select(id).await.unwrap())
    }
    #[cacheable(key = "all", cache = app.cache)]
    async fn all(app: &App) -> Vec<Option<u32>> {
        let mut all = vec![unwanted(app, 1).await.unwrap(), turned_off(app, 2).await.unwrap()];
        all.push(find_all(app, &[3]).await.unwrap().get(&3).copied());
        all.extend([with_result_tag(app, 4).await.1, find(app, ABSENT).await.unwrap()]);
        all
    }
    let app = stage.app_with(|builder| builder.function("turned_off", Overrides::new().off(true))).await;
    for version in [2, 3] {
        for (place, id) in [1, 2, 3, 4, ABSENT].into_iter().enumerate() {
            let hits = app.cache.stats().function("all").hits;
            until("it is stored", async || all(&app).await.len() == 5 && app.cache.stats().function("all").hits > hits)
                .await;
            app.update(id, version);
            if id == 4 { app.cache.evict_tag("by:4").await } else { app.cache.evict(key!("user:<id>")).await }.unwrap();
            assert_eq!(all(&app).await[place], Some(version), "row {id}");
        }
    }
}

async fn a_put_depends_on_what_it_used_but_not_on_itself(stage: Stage) {
    #[cache_put(key = "user:7", cache = app.cache)]
    async fn copy_price(app: &App) -> u32 {
        find(app, 7).await.unwrap();
        price(app).await.unwrap().unwrap() + 10
    }
    let app = stage.app().await;
    copy_price(&app).await;
    assert_eq!(find(&app, 7).await, Ok(Some(11)));
    app.cache.evict("price").await.unwrap();
    assert_eq!(find(&app, 7).await, Ok(Some(1)));
}

async fn refreshing_stores_both_and_evicts_the_other_outer_entries(stage: Stage) {
    let app = stage.app().await;
    page(&app).await.unwrap();
    app.update(1, 2);
    app.cache.refreshing(price(&app)).await.unwrap();
    assert_eq!((page(&app).await, app.loads()), (Ok(Some(2)), 2));
    app.update(1, 3);
    app.cache.refreshing(offer(&app)).await.unwrap();
    let loads_of_offer = app.cache.stats().function("offer").loads;
    assert_all(vec![price(&app).await, offer(&app).await, page(&app).await], Some(3));
    assert_eq!((app.loads(), app.cache.stats().function("offer").loads), (3, loads_of_offer));
    app.update(1, 4);
    app.cache.evict_tag("prices").await.unwrap();
    assert_eq!(price(&app).await, Ok(Some(4)), "the copy that the refresh made has its tags");
}

async fn a_call_in_a_carried_task_is_nested(stage: Stage) {
    #[cacheable(key = "parallel", cache = app.cache)]
    async fn parallel(app: &App) -> Answer {
        app.spawn(|app| Cache::in_current_scope(async move { price(&app).await })).await.unwrap()
    }
    let app = stage.app().await;
    parallel(&app).await.unwrap();
    app.update(1, 2);
    app.cache.evict("price").await.unwrap();
    assert_eq!(parallel(&app).await, Ok(Some(2)));
}

async fn nothing_is_built_on_another_cache(stage: Stage) {
    #[cacheable(key = "across", cache = app.cache)]
    async fn across(app: &App, _other: &App) -> Answer {
        price(_other).await
    }
    let (app, other) = (stage.app().await, stage.app_with(|builder| builder.prefix("other")).await);
    across(&app, &other).await.unwrap();
    other.update(1, 2);
    other.cache.evict("price").await.unwrap();
    assert_eq!((across(&app, &other).await, stage.logged("uses another cache")), (Ok(Some(2)), 1));
}

async fn an_inner_replica_lag_shortens_the_outer_entry(stage: Stage) {
    let app = stage.app_with(|builder| builder.replica_lag(MINUTE)).await;
    app.cache.evict("price").await.unwrap();
    // The replica still has the old row.
    assert_eq!(page(&app).await, Ok(Some(1)));
    app.update(1, 2);
    for key in ["price", "offer", "page"].into_iter().take(if stage.is_in_memory() { 1 } else { 3 }) {
        stage.age(&app, key, MINUTE);
    }
    assert_eq!(page(&app).await, Ok(Some(2)));
}

async fn an_outer_hit_takes_two_round_trips_and_a_local_one_none(stage: Stage) {
    let app = stage.app().await;
    until_site_is_local(&app).await;
    let reads = || stage.server().calls("get") + stage.server().calls("mget");
    // The connection's own script reads nothing.
    let before = reads();
    site(&app).await.unwrap();
    assert_eq!(reads(), before);
    page(&app).await.unwrap();
    assert_eq!((reads(), app.loads()), (before + 2, 1));
}

async fn the_tokens_last_as_long_as_the_outer_entry(stage: Stage) {
    #[cacheable(key = "lasting", ttl = "10h", jitter = "0s", fallback = "5h", cache = app.cache)]
    async fn lasting(app: &App) -> Answer {
        price(app).await
    }
    lasting(&stage.app().await).await.unwrap();
    for token in ["t:{price}:used", "t:{prices}:tag"] {
        assert!((15 * 3600 - 60..=15 * 3600).contains(&stage.redis::<u64>(&format!("TTL {token}"))));
    }
}

async fn without_redis_an_own_eviction_still_reaches_the_outer_entry(stage: Stage) {
    let (app, proxy) = stage.proxied_app(|builder| builder.outage_ttl(MINUTE)).await;
    proxy.disconnect();
    crate::outage::until_degraded(&app).await;
    assert_eq!((page(&app).await, page(&app).await, app.loads()), (Ok(Some(1)), Ok(Some(1)), 1));
    app.update(1, 2);
    app.cache.evict("price").await.unwrap_err();
    assert_eq!(page(&app).await, Ok(Some(2)));
}

#[cacheable(key = "outer:<id>", cache = app.cache)]
async fn outer(app: &App, id: u64) -> Answer {
    find(app, id).await
}

/// An id whose two entries live on different nodes, and the inner one's node.
fn scattered(stage: &Stage) -> (u64, usize) {
    let owner = |name: &str, id| stage.topology.owner(&format!("t:{{{name}:{id}}}"));
    (1..).map(|id| (id, owner("user", id))).find(|&(id, inner)| owner("outer", id) != inner).unwrap()
}

async fn an_outer_entry_waits_for_the_slow_shard_of_an_inner_one(stage: Stage) {
    let ((reader, writer), (id, inner)) = (stage.two_apps().await, scattered(&stage));
    outer(&reader, id).await.unwrap();
    writer.update(id, 2);
    // Scripts wait, and reads go on.
    stage.topology.servers[inner].run::<()>("CLIENT PAUSE 60000 WRITE");
    let write = writer.spawn(async move |app| app.cache.evict_all([key!("user:<id>"), key!("outer:<id>")]).await);
    until("the outer entry is gone", async || !stage.redis::<bool>(&format!("EXISTS t:{{outer:{id}}}"))).await;
    let early = tokio::time::timeout(crate::stage::SECOND, outer(&reader, id)).await;
    stage.topology.servers[inner].run::<()>("CLIENT UNPAUSE");
    write.await.unwrap().unwrap();
    assert_eq!(outer(&reader, id).await, Ok(Some(2)), "after {early:?}");
}

async fn a_replay_evicts_the_outer_entry_again(stage: Stage) {
    let ((reader, writer), (id, inner)) = (stage.two_apps().await, scattered(&stage));
    outer(&reader, id).await.unwrap();
    writer.update(id, 2);
    stage.topology.servers[inner].run::<()>("ACL SETUSER default -unlink");
    writer.cache.evict_all([key!("user:<id>"), key!("outer:<id>")]).await.unwrap_err();
    assert_eq!(outer(&reader, id).await, Ok(Some(1)));
    assert_eq!(outer(&writer, id).await, Ok(Some(2)), "the writer reads its own write");
    stage.topology.servers[inner].run::<()>("ACL SETUSER default +unlink");
    until("it is replayed", async || writer.cache.stats().pending_changes == 0).await;
    assert_eq!(outer(&reader, id).await, Ok(Some(2)));
}
