//! `#[cacheable_batch]`.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use cacheable_runtime::{Filter, cacheable_batch};

use crate::app::*;
use crate::filters::members;
use crate::stage::{MINUTE, Stage};

run_on!([Memory, Single, Cluster]:
    the_body_gets_the_missing_ids_and_shares_entries_with_find,
    an_eviction_during_the_body_voids_only_its_id,
    filter_and_fallback_apply_to_each_id,
);
run_on!([Memory, Single]: a_batch_waits_for_a_single_load, any_list_and_any_map, a_hit_gives_the_map_that_the_miss_gave, a_batch_of_100_000);
run_on!([Memory, Single]: two_spellings_of_one_id_store_no_absence, refreshing_evicts_the_entry_of_a_deleted_text);
run_on!([Single]: round_trips_do_not_grow_with_the_batch, a_batch_works_without_redis);

pub type Versions = Result<HashMap<u64, u32>, Failure>;

async fn select(app: &App, ids: &[u64]) -> Versions {
    let mut versions = HashMap::new();
    for &id in ids {
        versions.extend(app.select(id).await?.map(|version| (id, version)));
    }
    Ok(versions)
}

#[cacheable_batch(each = id in ids, key = "user:<id>", sync = true, wait = "100s", cache = app.cache)]
pub async fn find_many(app: &App, ids: &[u64]) -> Versions {
    select(app, ids).await
}

async fn the_body_gets_the_missing_ids_and_shares_entries_with_find(stage: Stage) {
    let app = stage.app().await;
    app.crowd(90, async |app, id| find(&app, id).await).await;
    assert_eq!(find_many(&app, &Vec::from_iter(0..100)).await, Ok((0..100).map(|id| (id, 1)).collect()));
    assert_eq!((app.loads(), app.cache.stats().function("find_many").loads), (100, 1));
    for _ in 0..2 {
        assert_eq!(find_many(&app, &[100, ABSENT, 100, 1]).await, Ok([(1, 1), (100, 1)].into()));
    }
    assert_eq!(find_many(&app, &[]).await, Ok(HashMap::new()));
    assert_eq!((find(&app, 99).await, find(&app, ABSENT).await), (Ok(Some(1)), Ok(None)));
    assert_eq!((app.loads(), app.cache.stats().function("find_many").loads), (102, 2));
}

async fn an_eviction_during_the_body_voids_only_its_id(stage: Stage) {
    let (reader, writer) = stage.two_apps().await;
    let (hold, batch) = reader.held(async |app| find_many(&app, &[1, 2]).await).await;
    update(&writer, 1, 2).await;
    drop(hold);
    assert_eq!(batch.await.unwrap(), Ok([(1, 1), (2, 1)].into()));
    assert_eq!((find_many(&writer, &[1, 2]).await, reader.loads()), (Ok([(1, 2), (2, 1)].into()), 3));
}

async fn filter_and_fallback_apply_to_each_id(stage: Stage) {
    #[cacheable_batch(each = id in ids, key = "user:<id>", filter = "users", fallback = "1h", cache = app.cache)]
    async fn guarded(app: &App, ids: &[u64]) -> Versions {
        select(app, ids).await
    }
    let app = stage.app_with(|builder| builder.filter(Filter::bitmap("users"))).await;
    app.cache.filter("users").unwrap().rebuild(|| members(0..10)).await.unwrap();
    assert_eq!((guarded(&app, &[1, 2, 50]).await, app.loads()), (Ok([(1, 1), (2, 1)].into()), 2));
    app.cache.expire("user:1").await.unwrap();
    app.set_down(true);
    assert_eq!(guarded(&app, &[1, 2, 50]).await, Ok([(1, 1), (2, 1)].into()));
    assert_eq!(guarded(&app, &[1, 3]).await, Err(Failure::Down), "a map with a gap would say that 3 does not exist");
}

async fn a_batch_waits_for_a_single_load(stage: Stage) {
    let (one, other) = stage.two_apps().await;
    let (hold, _single) = one.held(async |app| find(&app, 2).await).await;
    let mut batch = Box::pin(find_many(&other, &[3, 2, 1]));
    assert!(tokio::time::timeout(crate::stage::SECOND / 20, &mut batch).await.is_err());
    drop(hold);
    assert_eq!((batch.await.unwrap().len(), one.loads()), (3, 3));
}

async fn any_list_and_any_map(stage: Stage) {
    #[cacheable_batch(each = name in names, key = "<tenant>:<name>", cache = app.cache)]
    async fn owned(app: &App, tenant: u8, mut names: Vec<String>) -> BTreeMap<String, usize> {
        names.drain(..).map(|name| (name.clone(), name.len() + usize::from(tenant))).collect()
    }
    #[cacheable_batch(each = id in ids, key = "set:<id>", cache = app.cache)]
    async fn set(app: &App, ids: &BTreeSet<u8>) -> Vec<(u8, u8)> {
        ids.iter().map(|&id| (id, id)).collect()
    }
    let app = stage.app().await;
    for _ in 0..2 {
        assert_eq!(owned(&app, 1, vec!["a:b".into()]).await, [("a:b".into(), 4)].into());
        assert_eq!(set(&app, &[7].into()).await, [(7, 7)]);
    }
    assert_eq!(app.cache.stats().loads, 2);
}

async fn a_hit_gives_the_map_that_the_miss_gave(stage: Stage) {
    #[cacheable_batch(each = name in names, key = "name:<name>", cache = app.cache)]
    async fn by_name(app: &App, names: &[String]) -> Vec<(String, usize)> {
        names.iter().map(|name| (name.to_lowercase(), name.len())).collect()
    }
    #[cacheable_batch(each = id in ids, key = "page:<id>", cache = app.cache)]
    async fn whole_table(app: &App, ids: &[u8]) -> Vec<(u8, u8)> {
        (0..20).filter(|_| !ids.is_empty()).map(|id| (id, id)).collect()
    }
    let app = stage.app().await;
    for _ in 0..2 {
        assert_eq!(by_name(&app, &["Ada".into()]).await, [("ada".into(), 3)]);
        assert_eq!(whole_table(&app, &[9, 2, 7, 4, 1]).await, [9, 2, 7, 4, 1].map(|id| (id, id)));
    }
    assert_eq!(whole_table(&app, &[3, 2]).await, [(3, 3), (2, 2)]);
    let stats = app.cache.stats();
    assert_eq!((stats.function("by_name").unstorable, stats.function("whole_table").loads), (2, 2));
}

async fn a_batch_of_100_000(stage: Stage) {
    // On a busy machine, an unoptimised build can hold these locks for minutes.
    let app = stage.app_with(|builder| builder.lease(60 * MINUTE).max_hold(60 * MINUTE)).await;
    let ids = Vec::from_iter(0..100_000);
    for _ in 0..2 {
        assert_eq!(find_many(&app, &ids).await.unwrap().len(), 100_000);
    }
    assert_eq!((app.loads(), app.cache.stats().loads), (100_000, 1));
}

async fn round_trips_do_not_grow_with_the_batch(stage: Stage) {
    let (app, proxy) = stage.proxied_app(|builder| builder).await;
    for (first, size) in [(0, 10), (1000, 100)] {
        find_many(&app, &Vec::from_iter(first..first + size * 9 / 10)).await.unwrap();
        let before = proxy.round_trips();
        find_many(&app, &Vec::from_iter(first..first + size)).await.unwrap();
        assert_eq!(proxy.round_trips() - before, 3, "for {size} ids");
    }
}

async fn a_batch_works_without_redis(mut stage: Stage) {
    let app = stage.app().await;
    stage.server_mut().process.kill();
    assert_eq!(find_many(&app, &Vec::from_iter(0..3000)).await.unwrap().len(), 3000);
    assert_eq!(app.cache.stats().loads, 1);
}

async fn two_spellings_of_one_id_store_no_absence(stage: Stage) {
    /// The database ignores case, and has only Ada.
    #[cacheable_batch(each = name in names, key = "name:<name>", cache = app.cache)]
    async fn by_name(app: &App, names: &[&'static str]) -> HashMap<&'static str, u32> {
        app.select(1).await.unwrap();
        names.iter().filter(|name| name.eq_ignore_ascii_case("ada")).map(|_| ("ada", 1)).collect()
    }
    let app = stage.app().await;
    for _ in 0..2 {
        assert_eq!(by_name(&app, &["Ada", "ada"]).await, [("ada", 1)].into());
    }
    assert_eq!(by_name(&app, &["Ada"]).await, [("ada", 1)].into());
    assert_eq!(app.cache.entry("name:Ada", &Default::default()).get::<u32>().await, None);

    // An absence is stored once the body has no row at all.
    let loads = app.loads();
    for _ in 0..2 {
        assert_eq!(by_name(&app, &["ada", "bob"]).await, [("ada", 1)].into());
    }
    assert_eq!(app.loads(), loads + 1);
}

async fn refreshing_evicts_the_entry_of_a_deleted_text(stage: Stage) {
    #[cacheable_batch(each = name in names, key = "name:<name>", cache = app.cache)]
    async fn by_name(app: &App, names: &[&'static str], _deleted: &str) -> HashMap<&'static str, u32> {
        names.iter().filter(|name| **name != _deleted).map(|name| (*name, 1)).collect()
    }
    let app = stage.app().await;
    by_name(&app, &["a", "b"], "").await;
    app.cache.refreshing(by_name(&app, &["a", "b"], "b")).await;
    assert_eq!(by_name(&app, &["a", "b"], "b").await, [("a", 1)].into());
}
