//! The `local` tier in front of Redis.

use cacheable_runtime::cacheable;
use testkit::proxy::Mode;
use testkit::until;

use crate::app::*;
use crate::outage::until_recovered;
use crate::stage::{SECOND, Stage};

run_on!([Single, Cluster, Sentinel]: every_kind_of_write_reaches_other_copies);
run_on!([Single]:
    a_process_never_reads_its_own_old_copy,
    fills_evict_no_copy,
    copies_stop_when_the_subscription_goes_silent_and_are_dropped_on_its_return,
    a_copy_does_not_outlive_its_entry_or_its_local_time,
    a_read_that_an_eviction_overtook_leaves_no_copy,
);
run_on!([Memory, Single]: the_tier_stays_within_its_capacity);

#[cacheable(key = "user:<id>", local = "1h", sync = true, cache = app.cache)]
pub async fn near(app: &App, id: u64) -> Answer {
    app.select(id).await
}

pub async fn until_local(app: &App, id: u64) {
    let before = app.cache.stats().local_hits;
    until("a copy is served", async || near(app, id).await.is_ok() && app.cache.stats().local_hits > before).await;
}

async fn every_kind_of_write_reaches_other_copies(stage: Stage) {
    let (reader, writer) = stage.two_apps().await;
    for version in 2..14 {
        let id = u64::from(version);
        until_local(&reader, id).await;
        writer.update(id, version);
        match version % 4 {
            0 => update(&writer, id, version).await,
            1 => drop(save(&writer, id, version).await),
            2 => writer.cache.expire(cacheable_runtime::key!("user:<id>")).await.unwrap(),
            _ => writer.cache.clear().await.unwrap(),
        }
        until("the copy is gone", async || near(&reader, id).await == Ok(Some(version))).await;
    }
}

async fn a_process_never_reads_its_own_old_copy(stage: Stage) {
    let app = stage.app().await;
    for version in 2..100 {
        until_local(&app, 1).await;
        if version % 2 == 0 {
            update(&app, 1, version).await
        } else {
            drop(save(&app, 1, version).await)
        }
        assert_eq!(near(&app, 1).await, Ok(Some(version)));
    }
}

async fn fills_evict_no_copy(stage: Stage) {
    let (first, mut connection) = (stage.app().await, stage.server().connect().unwrap());
    let mut channel = connection.as_pubsub();
    channel.subscribe("t:#events:0").unwrap();
    for _ in 0..20 {
        stage.redis::<()>("DEL t:{user:1}");
        near(&stage.app().await, 1).await.unwrap();
    }
    first.cache.evict("last").await.unwrap();
    let message: String = channel.get_message().unwrap().get_payload().unwrap();
    assert_eq!((first.loads(), &message[17..]), (20, "last"));
}

async fn copies_stop_when_the_subscription_goes_silent_and_are_dropped_on_its_return(stage: Stage) {
    let ((reader, proxy), writer) = (stage.proxied_app(|builder| builder).await, stage.app().await);
    until_local(&reader, 1).await;
    until_local(&reader, 2).await;
    proxy.set(Mode::SwallowSubscribers);
    update(&writer, 1, 2).await;
    update(&writer, 2, 2).await;
    // This is the promise's own bound, and a slow machine can only lengthen the pause.
    tokio::time::sleep(SECOND).await;
    assert_eq!(near(&reader, 1).await, Ok(Some(2)));
    proxy.set(Mode::Pass);
    proxy.cut();
    until_recovered(&reader).await;
    until_local(&reader, 3).await;
    assert_eq!(near(&reader, 2).await, Ok(Some(2)));
}

async fn a_copy_does_not_outlive_its_entry_or_its_local_time(stage: Stage) {
    #[cacheable(key = "user:1", ttl = "500ms", jitter = "0s", local = "1h", cache = app.cache)]
    async fn short_entry(app: &App) -> Answer {
        app.select(1).await
    }
    #[cacheable(key = "user:2", local = "200ms", cache = app.cache)]
    async fn short_copy(app: &App) -> Answer {
        app.select(2).await
    }
    let (loader, reader) = stage.two_apps().await;
    for app in [&loader, &reader] {
        assert_all(vec![short_entry(app).await, short_copy(app).await], Some(1));
    }
    loader.update(1, 2);
    loader.update(2, 2);
    stage.redis::<()>("DEL t:{user:2}");
    until("the entry has expired", async || stage.keys("t:{user:1}").is_empty()).await;
    for app in [&loader, &reader] {
        assert_eq!(short_entry(app).await, Ok(Some(2)));
        until("the copy has expired", async || short_copy(app).await == Ok(Some(2))).await;
    }
}

async fn a_read_that_an_eviction_overtook_leaves_no_copy(stage: Stage) {
    let ((reader, proxy), writer) = (stage.proxied_app(|builder| builder).await, stage.app().await);
    find(&writer, 1).await.unwrap();
    until_local(&reader, 2).await;
    let reads = stage.server().calls("get");
    proxy.set(Mode::HoldAnswers);
    let read = reader.spawn(async |app| near(&app, 1).await);
    // On a slow machine, held pings can keep the read from leaving.
    let started = std::time::Instant::now();
    until("Redis has answered", async || stage.server().calls("get") > reads || started.elapsed() > SECOND).await;
    update(&writer, 1, 2).await;
    update(&writer, 2, 2).await;
    until("both messages have arrived", async || reader.cache.stats().local_entries == 0 || started.elapsed() > SECOND)
        .await;
    proxy.set(Mode::Pass);
    read.await.unwrap().unwrap();
    until("the old value is gone", async || near(&reader, 1).await == Ok(Some(2))).await;
}

async fn the_tier_stays_within_its_capacity(stage: Stage) {
    #[cacheable(key = "page:<id>", local = "1h", cache = app.cache)]
    async fn page(app: &App, id: u64) -> String {
        "x".repeat(if id == 0 { 1 << 20 } else { 1000 })
    }
    let app = stage.app_with(|builder| builder.local_capacity(256 << 10)).await;
    futures_util::future::join_all((0..2500).map(|id| page(&app, id))).await;
    let stats = app.cache.stats();
    assert!(stats.local_bytes <= 256 << 10 && stats.local_entries <= 256, "{stats:?}");
    assert!(!stage.is_in_memory() || stats.local_entries > 150);
}
