//! Cached functions that call cached functions.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use cacheable_runtime::{cache_evict, cache_put, cacheable, key};
use testkit::proxy::Mode;
use testkit::until;

use crate::app::*;
use crate::stage::Stage;

run_on!([Memory, Single, Cluster]:
    no_entry_that_one_write_names_stays_stale,
    stacked_writes_act_as_one,
    a_key_and_a_tag_may_have_one_name,
    a_value_built_from_a_backup_is_not_stored,
    an_inner_entry_still_hits,
);
run_on!([Single]: a_load_takes_no_local_copy, a_dead_writers_fence_lapses);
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
    assert_eq!((app.cache.stats().function("page").hits, stage.keys("*:fence").len()), (1, 0));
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

async fn a_dead_writers_fence_lapses(stage: Stage) {
    let app = stage.app().await;
    for fence in ["t:{page}:fence", "t:{offers}:fence"] {
        stage.redis::<()>(&format!("SET {fence} 0123456789abcdef PX 600000"));
    }
    outer_first(&app, 2).await;
    by_tags(&app, 2).await;
    assert_all(vec![page(&app).await, page(&app).await], Some(2));
    assert_eq!(["page", "offer", "price"].map(|name| app.cache.stats().function(name).loads), [2, 2, 1]);
    for fence in stage.keys("*:fence") {
        assert!(stage.redis::<u64>(&format!("PTTL {fence}")) <= 600_000);
        stage.redis::<()>(&format!("PEXPIRE {fence} 1"));
    }
    until("the page is stored", async || page(&app).await.is_ok() && app.cache.stats().function("page").hits > 0).await;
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
