//! Penetration: Bloom filters, bitmaps and custom filters.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use bloom::{ASMS, BloomFilter};
use cacheable_runtime::{ErrorKind, Filter, cache_evict, cacheable};
use futures_util::future::join_all;
use futures_util::{Stream, StreamExt, stream};
use parking_lot::Mutex;
use testkit::until;

use crate::app::*;
use crate::stage::{SECOND, Stage};

run_on!([Memory, Single, Cluster, Sentinel]:
    a_full_filter_stops_unknown_ids_and_hides_no_row,
    no_row_is_hidden_before_a_build_or_during_a_rebuild,
);
run_on!([Single, Cluster, Sentinel]: no_row_is_hidden_after_any_key_is_lost_or_damaged);
run_on!([Memory, Single, Cluster]: a_bitmap_is_exact_and_allows_removal);
run_on!([Memory, Single]:
    an_admit_is_seen_everywhere_and_a_filtered_none_is_not_stored,
    a_failed_rebuild_leaves_the_filter_as_it_was,
    a_filter_past_its_age_lets_everything_through,
    an_unknown_filter_lets_calls_through_and_is_logged_once,
    the_bloom_crate_plugs_in_as_a_custom_filter,
    a_filter_with_a_source_builds_itself_and_grows,
    a_source_that_hangs_is_opened_again,
    a_filter_with_a_source_is_rebuilt_on_schedule,
);
run_on!([Single]: a_damaged_filter_is_rebuilt_by_one_process, a_huge_id_makes_no_huge_bitmap);

#[cacheable(key = "user:<id>", filter = "users", cache = app.cache)]
pub async fn filtered(app: &App, id: u64) -> Answer {
    app.select(id).await
}

#[cache_evict(key = "user:<result>", admit = "users", cache = app.cache)]
pub async fn create(app: &App, id: u64) -> u64 {
    app.update(id, 1);
    id
}

pub fn members(ids: Range<u64>) -> impl Stream<Item = Result<u64, Infallible>> {
    stream::iter(ids.map(Ok))
}

async fn read(app: &App, ids: Range<u64>) -> Vec<Answer> {
    join_all(ids.map(|id| filtered(app, id))).await
}

async fn bloom_apps(stage: &Stage, capacity: u64, rate: f64) -> (App, App) {
    stage.two_apps_with(|builder| builder.filter(Filter::bloom("users", capacity, rate))).await
}

async fn a_full_filter_stops_unknown_ids_and_hides_no_row(stage: Stage) {
    let (builder, reader) = bloom_apps(&stage, 10_000, 0.01).await;
    assert_eq!(builder.cache.filter("users").unwrap().rebuild(|| members(0..10_000)).await.unwrap(), 10_000);
    assert_all(read(&reader, ABSENT..ABSENT + 10_000).await, None);
    assert!(reader.loads() <= 150, "{}", reader.loads());
    assert_eq!(reader.cache.stats().filtered as usize, 10_000 - reader.loads());
    assert_all(read(&reader, 0..10_000).await, Some(1));
    let status = reader.cache.filter("users").unwrap().status().await.unwrap();
    assert_eq!((status.is_ready, status.members, status.fullness()), (true, 10_000, 1.0));
}

async fn no_row_is_hidden_before_a_build_or_during_a_rebuild(stage: Stage) {
    let (builder, other) = bloom_apps(&stage, 1000, 1e-6).await;
    let filter = builder.cache.filter("users").unwrap();
    assert_all(read(&other, 0..50).await, Some(1));
    for round in 0..2 {
        let new_rows = ABSENT + 100 * round..ABSENT + 100 * round + 100;
        let meanwhile = stream::once(async {
            for id in new_rows.clone() {
                create(&other, id).await;
            }
            assert_all(read(&other, 50 + 50 * round..100 + 50 * round).await, Some(1));
            Ok(0)
        });
        filter.rebuild(|| members(0..200).chain(meanwhile)).await.unwrap();
        assert_all(read(&other, new_rows).await, Some(1));
        assert!(!filter.contains(ABSENT + 999).await.unwrap());
    }
}

async fn no_row_is_hidden_after_any_key_is_lost_or_damaged(stage: Stage) {
    let (app, _) = bloom_apps(&stage, 1000, 0.01).await;
    let filter = app.cache.filter("users").unwrap();
    filter.rebuild(|| members(0..1000)).await.unwrap();
    let keys = stage.keys("t:#bloom*");
    assert_eq!(keys.len(), 64);
    for (index, key) in keys.iter().enumerate() {
        let header: Vec<u8> = stage.redis(&format!("GETRANGE {key} 0 33"));
        stage.redis::<()>(&format!("DEL {key}"));
        match index % 4 {
            0 => stage.redis(&format!("LPUSH {key} garbage")),
            1 => stage.redis(&format!("SET {key} garbage")),
            2 => stage.owner(key).try_run(&[b"SET", key.as_bytes(), &header]).unwrap(),
            _ => {}
        }
    }
    // An add must not make a lost shard look whole.
    join_all((ABSENT..ABSENT + 500).map(|id| create(&app, id))).await;
    assert_all(read(&app, 0..1000).await, Some(1));
    filter.rebuild(|| members(0..1000)).await.unwrap();
    assert!(filter.status().await.unwrap().is_ready);
    stage.flush();
    assert_all(read(&app, 0..1000).await, Some(1));
}

async fn a_bitmap_is_exact_and_allows_removal(stage: Stage) {
    let (one, other) = stage.two_apps_with(|builder| builder.filter(Filter::bitmap("users"))).await;
    let filter = one.cache.filter("users").unwrap();
    filter.rebuild(|| members(0..1000).map(|id| id.map(|id| id * 2))).await.unwrap();
    filter.add(3).await.unwrap();
    filter.remove(4).await.unwrap();
    for (id, answer) in read(&other, 0..2000).await.into_iter().enumerate() {
        assert_eq!(answer.unwrap().is_some(), (id % 2 == 0 && id != 4) || id == 3, "{id}");
    }
    assert_eq!((one.loads(), filter.status().await.unwrap().members), (1000, 1000));
    assert_eq!(filter.add("seven").await.unwrap_err().to_string(), "`member`: a bitmap holds integers, not \"seven\"");
}

async fn an_admit_is_seen_everywhere_and_a_filtered_none_is_not_stored(stage: Stage) {
    let (writer, reader) = bloom_apps(&stage, 1000, 1e-6).await;
    let filter = writer.cache.filter("users").unwrap();
    filter.rebuild(|| members(0..10)).await.unwrap();
    assert_eq!((filtered(&reader, 50).await, reader.loads()), (Ok(None), 0));
    filter.add(50).await.unwrap();
    assert_eq!(filtered(&reader, 50).await, Ok(Some(1)));
    assert_eq!(filter.remove(50).await.unwrap_err().kind(), ErrorKind::Setting);
}

async fn a_failed_rebuild_leaves_the_filter_as_it_was(stage: Stage) {
    let (app, _) = bloom_apps(&stage, 1000, 1e-6).await;
    let filter = app.cache.filter("users").unwrap();
    filter.rebuild(|| members(0..100)).await.unwrap();
    let error = filter.rebuild(|| stream::iter([Ok(1), Err("the database went away")])).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Rebuild);
    assert_all(read(&app, 0..100).await, Some(1));
    assert_all(read(&app, 100..200).await, None);
}

async fn a_filter_past_its_age_lets_everything_through(stage: Stage) {
    let app = stage.app_with(|builder| builder.filter(Filter::bitmap("users").max_age(SECOND / 5))).await;
    app.cache.filter("users").unwrap().rebuild(|| members(0..0)).await.unwrap();
    until("the row that nobody admitted shows", async || filtered(&app, 1).await == Ok(Some(1))).await;
}

async fn an_unknown_filter_lets_calls_through_and_is_logged_once(stage: Stage) {
    let app = stage.app().await;
    assert_all(read(&app, 0..10).await, Some(1));
    create(&app, 1).await;
    assert_eq!(stage.logged("no such filter"), 1);
    assert_eq!(app.cache.filter("users").unwrap_err().to_string(), "`filter`: none is named \"users\"");
}

async fn the_bloom_crate_plugs_in_as_a_custom_filter(stage: Stage) {
    let bloom = Arc::new(Mutex::new(BloomFilter::with_rate(0.001, 10_000)));
    let adder = bloom.clone();
    let filter = Filter::custom("users", move |id| bloom.lock().contains(&id)).on_add(move |id| {
        adder.lock().insert(&id);
    });
    let app = stage.app_with(|builder| builder.filter(filter)).await;
    assert_eq!((filtered(&app, 1).await, app.loads()), (Ok(None), 0));
    create(&app, 1).await;
    assert_eq!(filtered(&app, 1).await, Ok(Some(1)));
}

/// A filter of 100 ids, and the number of times that its source was opened.
fn sourced(capacity: u64) -> (Filter, Arc<AtomicU64>) {
    let opened = Arc::new(AtomicU64::new(0));
    let counter = opened.clone();
    let filter = Filter::bloom("users", capacity, 1e-6).source(move || {
        counter.fetch_add(1, SeqCst);
        members(0..100)
    });
    (filter, opened)
}

async fn until_ready(app: &App) {
    until("the filter is ready", async || app.cache.filter("users").unwrap().status().await.unwrap().is_ready).await;
}

async fn a_filter_with_a_source_builds_itself_and_grows(stage: Stage) {
    let (filter, opened) = sourced(10);
    let app = stage.app_with(|builder| builder.filter(filter)).await;
    until_ready(&app).await;
    let status = app.cache.filter("users").unwrap().status().await.unwrap();
    assert_eq!((status.members, status.capacity, opened.load(SeqCst)), (100, 200, 1));
    assert_all(read(&app, 100..200).await, None);
}

async fn a_filter_with_a_source_is_rebuilt_on_schedule(stage: Stage) {
    let (filter, opened) = sourced(1000);
    let app = stage.app_with(|builder| builder.filter(filter.rebuild_every(SECOND / 5))).await;
    until("it has been built three times", async || {
        assert_eq!(filtered(&app, fastrand::u64(..100)).await, Ok(Some(1)));
        opened.load(SeqCst) >= 3
    })
    .await;
}

async fn a_damaged_filter_is_rebuilt_by_one_process(stage: Stage) {
    let (filter, opened) = sourced(1000);
    let apps =
        join_all((0..4).map(|_| stage.app_with(|builder| builder.lease(3 * SECOND).filter(filter.clone())))).await;
    until_ready(&apps[0]).await;
    assert_eq!(opened.load(SeqCst), 1);
    stage.redis::<()>("DEL t:#bloom:{users:7}");
    until_ready(&apps[0]).await;
    assert_eq!(opened.load(SeqCst), 2);
}

async fn a_huge_id_makes_no_huge_bitmap(stage: Stage) {
    let app = stage.app_with(|builder| builder.filter(Filter::bitmap("users"))).await;
    let filter = app.cache.filter("users").unwrap();
    filter.rebuild(|| members(1 << 62..(1 << 62) + 1)).await.unwrap();
    filter.add(u64::MAX - 1).await.unwrap();
    for (id, is_member) in [(1 << 62, true), ((1 << 62) + 256, false), (u64::MAX - 1, true), (u64::MAX - 257, false)] {
        assert_eq!(filter.contains(id).await.unwrap(), is_member);
    }
    let bytes: u64 = stage.keys("*").iter().map(|key| stage.server().run::<u64>(&format!("MEMORY USAGE {key}"))).sum();
    assert!(bytes < 64 << 10, "{bytes}");
}

async fn a_source_that_hangs_is_opened_again(stage: Stage) {
    use futures_util::StreamExt;
    let opened = AtomicU64::new(0);
    let filter = Filter::bloom("users", 1000, 1e-6).rebuild_every(SECOND).source(move || {
        if opened.fetch_add(1, SeqCst) == 0 { futures_util::stream::pending().boxed() } else { members(0..100).boxed() }
    });
    let app = stage.app_with(|builder| builder.filter(filter).lease(SECOND / 4).max_hold(SECOND / 2)).await;
    until_ready(&app).await;
    assert!(stage.logged("a filter's rebuild failed") > 0);
}
