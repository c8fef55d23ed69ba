//! Values in an `Arc`, whose local hits take a way of their own.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use cacheable_runtime::{Monitor, cacheable, cacheable_batch};
use testkit::proxy::Mode;
use testkit::until;

use crate::app::*;
use crate::stage::{MINUTE, SECOND, Stage};

run_on!([Memory, Single]:
    a_hit_shares_the_value_until_it_is_evicted,
    another_version_or_set_of_tags_does_not_get_the_value,
    a_batch_and_a_single_read_share_their_entries,
    another_type_under_the_key_is_a_miss_and_no_hit,
    a_deferred_call_or_a_broken_key_does_not_get_the_value,
    hits_are_audited_and_seen_by_the_monitor,
    a_key_is_one_entry_whether_it_is_made_of_a_number_or_of_text,
);
run_on!([Single]:
    a_copy_ends_with_its_local_time,
    copies_stop_when_the_subscription_goes_silent,
    a_function_without_local_does_not_get_the_copy,
    hits_on_a_copy_keep_a_hot_key_alive,
    a_condition_and_a_cache_expression_run_once_a_call,
    options_may_await_and_an_item_may_be_named_reader,
);

async fn select(app: &App, id: u64) -> Option<Arc<u32>> {
    app.select(id).await.unwrap().map(Arc::new)
}

#[cacheable(key = "user:<id>", local = "1h", null_ttl = "1h", cache = app.cache)]
async fn shared(app: &App, id: u64) -> Option<Arc<u32>> {
    select(app, id).await
}

async fn until_local(app: &App, read: impl AsyncFn() -> Option<Arc<u32>>) -> Option<Arc<u32>> {
    let before = app.cache.stats().local_hits;
    until("a copy is served", async || {
        read().await;
        app.cache.stats().local_hits > before
    })
    .await;
    read().await
}

async fn a_hit_shares_the_value_until_it_is_evicted(stage: Stage) {
    #[cacheable(key = "a:key:too:long:to:be:its:own:label:<id>", local = "1h", cache = app.cache)]
    async fn long(app: &App, id: u64) -> Option<Arc<u32>> {
        select(app, id).await
    }
    let app = stage.app().await;
    let first = until_local(&app, async || shared(&app, 1).await).await.unwrap();
    let long_first = until_local(&app, async || long(&app, 1).await).await.unwrap();
    let before = app.cache.stats().local_hits;
    assert!(Arc::ptr_eq(&first, &shared(&app, 1).await.unwrap()));
    assert!(Arc::ptr_eq(&long_first, &long(&app, 1).await.unwrap()));
    assert_eq!(app.cache.stats().local_hits, before + 2);

    update(&app, 1, 2).await;
    assert_eq!((shared(&app, 1).await, Arc::strong_count(&first)), (Some(Arc::new(2)), 1));
    assert_eq!(until_local(&app, async || shared(&app, ABSENT).await).await, None);
}

async fn another_version_or_set_of_tags_does_not_get_the_value(stage: Stage) {
    #[cacheable(key = "user:<id>", local = "1h", version = 2, cache = app.cache)]
    async fn newer(app: &App, id: u64) -> Option<Arc<u32>> {
        select(app, id).await
    }
    #[cacheable(key = "user:<id>", local = "1h", tags = ["all"], cache = app.cache)]
    async fn tagged(app: &App, id: u64) -> Option<Arc<u32>> {
        select(app, id).await
    }
    let app = stage.app().await;
    for id in [1, 2] {
        until_local(&app, async || shared(&app, id).await).await;
    }
    until_local(&app, async || tagged(&app, 3).await).await;
    (1..=3).for_each(|id| app.update(id, 2));
    for answer in [newer(&app, 1).await, tagged(&app, 2).await, shared(&app, 3).await] {
        assert_eq!(answer, Some(Arc::new(2)));
    }
}

async fn a_batch_and_a_single_read_share_their_entries(stage: Stage) {
    #[cacheable_batch(each = id in ids, key = "user:<id>", local = "1h", cache = app.cache)]
    async fn many(app: &App, ids: &[u64]) -> HashMap<u64, Arc<u32>> {
        panic!("{ids:?} should be cached")
    }
    let app = stage.app().await;
    until_local(&app, async || shared(&app, 1).await).await;
    let copy = shared(&app, 1).await.unwrap();
    assert!(Arc::ptr_eq(&many(&app, &[1]).await[&1], &copy));
    assert_eq!(app.loads(), 1);
}

async fn another_type_under_the_key_is_a_miss_and_no_hit(stage: Stage) {
    #[cacheable(key = "user:<id>", local = "1h", cache = app.cache)]
    async fn as_text(app: &App, id: u64) -> Arc<String> {
        Arc::new(id.to_string())
    }
    let app = stage.app().await;
    until_local(&app, async || shared(&app, 7).await).await;
    assert_eq!(*as_text(&app, 7).await, "7");
    let counts = app.cache.stats().function("as_text");
    assert_eq!((counts.hits, counts.misses), (0, 1));
}

async fn a_deferred_call_or_a_broken_key_does_not_get_the_value(stage: Stage) {
    struct FailsAfterOne;
    impl fmt::Display for FailsAfterOne {
        fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
            formatter.write_str("1").and(Err(fmt::Error))
        }
    }
    #[cacheable(key = "user:<id>", local = "1h", cache = app.cache)]
    async fn broken(app: &App, id: FailsAfterOne) -> Option<Arc<u32>> {
        select(app, 1).await
    }
    let app = stage.app().await;
    until_local(&app, async || shared(&app, 1).await).await;
    app.update(1, 2);
    let answers = [app.cache.deferred(shared(&app, 1)).await, broken(&app, FailsAfterOne).await, shared(&app, 1).await];
    assert_eq!(answers, [2, 2, 1].map(|value| Some(Arc::new(value))));
}

async fn hits_are_audited_and_seen_by_the_monitor(stage: Stage) {
    let audited = stage.app_with(|builder| builder.audit(0.1)).await;
    until_local(&audited, async || shared(&audited, 1).await).await;
    let before = audited.cache.stats().audits;
    until("a hit is audited", async || shared(&audited, 1).await.is_some() && audited.cache.stats().audits > before)
        .await;

    let watched = stage.app_with(|builder| builder.monitor(Monitor::new().window(10 * MINUTE))).await;
    until_local(&watched, async || shared(&watched, 2).await).await;
    for _ in 0..50_000 {
        shared(&watched, 2).await;
    }
    let hot = watched.cache.traffic().hot_keys;
    assert!(hot[0].name == "user:2" && hot[0].count > 40_000, "{hot:?}");
}

async fn a_function_without_local_does_not_get_the_copy(stage: Stage) {
    #[cacheable(key = "user:<id>", cache = app.cache)]
    async fn remote(app: &App, id: u64) -> Option<Arc<u32>> {
        select(app, id).await
    }
    let app = stage.app().await;
    until_local(&app, async || shared(&app, 1).await).await;
    app.update(1, 2);
    stage.redis::<()>("DEL t:{user:1}");
    assert_eq!(remote(&app, 1).await, Some(Arc::new(2)));
}

async fn hits_on_a_copy_keep_a_hot_key_alive(stage: Stage) {
    #[cacheable(key = "user:1", ttl = "2s", jitter = "0s", hot_ttl = "1h", local = "1h", cache = app.cache)]
    async fn heated(app: &App) -> Option<Arc<u32>> {
        select(app, 1).await
    }
    // More than the few reads of Redis can reach.
    let app = stage.app_with(|builder| builder.hot_rate(500)).await;
    until("the entry has more than its `ttl` left", async || {
        for _ in 0..1000 {
            heated(&app).await;
        }
        stage.redis::<i64>("PTTL t:{user:1}") > 2000
    })
    .await;
}

async fn a_copy_ends_with_its_local_time(stage: Stage) {
    #[cacheable(key = "user:1", local = "200ms", cache = app.cache)]
    async fn brief(app: &App) -> Option<Arc<u32>> {
        select(app, 1).await
    }
    let app = stage.app().await;
    until_local(&app, async || brief(&app).await).await;
    app.update(1, 2);
    stage.redis::<()>("DEL t:{user:1}");
    until("the copy has expired", async || brief(&app).await == Some(Arc::new(2))).await;
}

async fn copies_stop_when_the_subscription_goes_silent(stage: Stage) {
    let ((reader, proxy), writer) = (stage.proxied_app(|builder| builder).await, stage.app().await);
    until_local(&reader, async || shared(&reader, 1).await).await;
    proxy.set(Mode::SwallowSubscribers);
    update(&writer, 1, 2).await;
    // This is the promise's own bound, and a slow machine can only lengthen the pause.
    tokio::time::sleep(SECOND).await;
    assert_eq!(shared(&reader, 1).await, Some(Arc::new(2)));
}

async fn a_key_is_one_entry_whether_it_is_made_of_a_number_or_of_text(stage: Stage) {
    #[cacheable(key = "user:<id>", local = "1h", cache = app.cache)]
    async fn by_number(app: &App, id: i128) -> Option<Arc<u32>> {
        select(app, 1).await
    }
    #[cacheable(key = "user:<id>", local = "1h", cache = app.cache)]
    async fn by_text(app: &App, id: &str) -> Option<Arc<u32>> {
        select(app, 1).await
    }
    let app = stage.app().await;
    let ids = [0, 7, -7, 100_000_000, u64::MAX.into(), i128::from(u64::MAX) + 8, i128::MIN];
    for (version, id) in (2..).zip(ids) {
        let copy = until_local(&app, async || by_number(&app, id).await).await.unwrap();
        assert!(*copy == version - 1 && Arc::ptr_eq(&copy, &by_text(&app, &id.to_string()).await.unwrap()), "{id}");
        app.update(1, version);
        assert_eq!(by_text(&app, &format!("0{id}")).await, Some(Arc::new(version)));
        let text = id.to_string();
        app.cache.evict(cacheable_runtime::key!("user:<text>")).await.unwrap();
        assert_eq!(by_number(&app, id).await, Some(Arc::new(version)));
    }
}

async fn a_condition_and_a_cache_expression_run_once_a_call(stage: Stage) {
    static RUNS: AtomicU32 = AtomicU32::new(0);
    fn counted<T>(value: T) -> T {
        RUNS.fetch_add(1, Ordering::Relaxed);
        value
    }
    #[cacheable(key = "user:<id>", local = "1h", cache = counted(app).cache)]
    async fn computed(app: &App, id: u64) -> Option<Arc<u32>> {
        select(app, id).await
    }
    #[cacheable(key = "user:<id>", local = "1h", condition = counted(true), cache = app.cache)]
    async fn conditional(app: &App, id: u64) -> Option<Arc<u32>> {
        select(app, id).await
    }
    let app = stage.app().await;
    for id in [1, 1, 2] {
        assert_eq!([computed(&app, id).await, conditional(&app, id).await], [1, 1].map(|value| Some(Arc::new(value))));
    }
    assert_eq!(RUNS.load(Ordering::Relaxed), 6);
}

async fn options_may_await_and_an_item_may_be_named_reader(stage: Stage) {
    #[expect(non_camel_case_types, reason = "as a column of Diesel's is")]
    struct reader;
    #[cacheable(key = "user:<id>", local = "1h", cache = app.cache)]
    async fn beside_item(app: &App, id: u64, _column: reader) -> Option<Arc<u32>> {
        select(app, id).await
    }
    #[cacheable(key = "user:<id>", condition = async { true }.await, cache = async { app }.await.cache)]
    async fn awaiting(app: &App, id: u64) -> Option<Arc<u32>> {
        select(app, id).await
    }
    let app = stage.app().await;
    let first = beside_item(&app, 1, reader).await;
    assert_eq!((app.spawn(async |app| awaiting(&app, 1).await).await.unwrap(), app.loads()), (first, 1));
}
