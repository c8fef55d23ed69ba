//! No stale fill: evictions and puts, racing loads and each other.

use cacheable_runtime::{Cache, cache_evict, cache_put, cacheable, key};
use testkit::until;

use crate::app::*;
use crate::stage::{SECOND, Stage};

run_on!([Memory, Single, Cluster, Sentinel]:
    a_load_that_began_before_an_eviction_is_neither_stored_nor_joined,
    racing_puts_leave_the_right_value_or_none,
);
run_on!([Memory, Single, Cluster]: evict_all_and_clear_remove_what_they_name);
run_on!([Memory, Single]:
    a_put_feeds_reads_and_voids_an_earlier_load,
    a_put_that_stores_nothing_removes_the_old_value,
    a_failed_write_expires_its_key_at_once_and_again_a_lease_later,
    a_dropped_write_expires_its_key,
    an_eviction_takes_several_keys_and_keys_from_the_result,
    a_false_condition_leaves_the_cache_alone,
    another_version_is_a_miss_and_evictions_reach_both,
    two_types_on_one_key_are_counted_misses_with_one_warning,
    a_clear_voids_loads_under_way,
);
run_on!([Single]: clear_leaves_other_prefixes_alone, a_build_with_other_fields_does_not_misread);

async fn a_load_that_began_before_an_eviction_is_neither_stored_nor_joined(stage: Stage) {
    let (reader, writer) = stage.two_apps().await;
    let (hold, old) = reader.held(async |app| find(&app, 1).await).await;
    update(&writer, 1, 2).await;
    let later = reader.spawn(async |app| find(&app, 1).await);
    assert_eq!(find(&writer, 1).await, Ok(Some(2)));
    drop(hold);
    assert_eq!((old.await.unwrap(), later.await.unwrap()), (Ok(Some(1)), Ok(Some(2))));
    assert_eq!((find(&reader, 1).await, reader.loads()), (Ok(Some(2)), 2));
}

async fn racing_puts_leave_the_right_value_or_none(stage: Stage) {
    #[cache_put(key = "user:1", cache = app.cache)]
    async fn slow_save(app: &App, version: u32, commits_first: bool) -> u32 {
        if commits_first {
            app.update(1, version);
        }
        app.select(0).await.unwrap();
        if !commits_first {
            app.update(1, version);
        }
        version
    }
    let (one, other) = stage.two_apps().await;
    for (commits_first, newest) in [(true, 3), (false, 2)] {
        let (hold, slow) = one.held(async move |app| slow_save(&app, 2, commits_first).await).await;
        save(&other, 1, 3).await.unwrap();
        drop(hold);
        slow.await.unwrap();
        assert_eq!(find(&other, 1).await, Ok(Some(newest)));
    }
}

async fn evict_all_and_clear_remove_what_they_name(stage: Stage) {
    let (reader, writer) = stage.two_apps().await;
    let read_all = async || assert_all(reader.crowd(2500, async |app, id| find(&app, id).await).await, Some(1));
    read_all().await;
    writer.cache.evict_all((0..1500).map(|id| key!("user:<id>"))).await.unwrap();
    read_all().await;
    assert_eq!(reader.loads(), 4000);
    writer.cache.clear().await.unwrap();
    read_all().await;
    assert_eq!(reader.loads(), 6500);
}

async fn a_put_feeds_reads_and_voids_an_earlier_load(stage: Stage) {
    let (reader, writer) = stage.two_apps().await;
    let (hold, old) = reader.held(async |app| find(&app, 1).await).await;
    assert_eq!(save(&writer, 1, 2).await, Ok(2));
    drop(hold);
    old.await.unwrap().unwrap();
    assert_eq!((find(&reader, 1).await, reader.loads()), (Ok(Some(2)), 1));
}

async fn a_put_that_stores_nothing_removes_the_old_value(stage: Stage) {
    #[cache_put(key = "user:1", unless = |_| true, cache = app.cache)]
    async fn save_secret(app: &App) -> u32 {
        app.update(1, 2);
        2
    }
    let app = stage.app().await;
    backed_up(&app, 1).await.unwrap();
    save_secret(&app).await;
    app.set_down(true);
    assert_eq!(backed_up(&app, 1).await, Err(Failure::Down));
}

#[cache_evict(key = "user:1", cache = app.cache)]
async fn doubtful_update(app: &App) -> Result<(), Failure> {
    app.select(0).await?;
    Err(Failure::Down)
}

async fn a_failed_write_expires_its_key_at_once_and_again_a_lease_later(stage: Stage) {
    let app = stage.app_with(|builder| builder.lease(3 * SECOND)).await;
    find(&app, 1).await.unwrap();
    app.update(1, 2);
    assert_eq!(doubtful_update(&app).await, Err(Failure::Down));
    assert_eq!(find(&app, 1).await, Ok(Some(2)));
    // The statement commits after all.
    app.update(1, 3);
    until("the key has been expired again", async || find(&app, 1).await == Ok(Some(3))).await;
}

async fn a_dropped_write_expires_its_key(stage: Stage) {
    let app = stage.app().await;
    find(&app, 1).await.unwrap();
    let (_hold, write) = app.held(async |app| doubtful_update(&app).await).await;
    app.update(1, 2);
    write.abort();
    assert!(write.await.unwrap_err().is_cancelled());
    assert_eq!(find(&app, 1).await, Ok(Some(2)));
}

async fn an_eviction_takes_several_keys_and_keys_from_the_result(stage: Stage) {
    struct Row {
        id: u64,
    }
    #[cache_evict(key = ["user:1", "<kind>:<result.id>"], cache = app.cache)]
    async fn create(app: &App, kind: String) -> Result<Row, Failure> {
        drop(kind);
        [1, ABSENT].into_iter().for_each(|id| app.update(id, 5));
        Ok(Row { id: ABSENT })
    }
    let app = stage.app().await;
    assert_eq!((find(&app, 1).await, find(&app, ABSENT).await), (Ok(Some(1)), Ok(None)));
    create(&app, "user".into()).await.unwrap();
    assert_eq!((find(&app, 1).await, find(&app, ABSENT).await), (Ok(Some(5)), Ok(Some(5))));
}

async fn a_false_condition_leaves_the_cache_alone(stage: Stage) {
    #[cacheable(key = "user:<id>", condition = !fresh, ignore(fresh), cache = app.cache)]
    async fn maybe(app: &App, id: u64, fresh: bool) -> Answer {
        app.select(id).await
    }
    #[cache_evict(key = "user:<id>", condition = id > 1, cache = app.cache)]
    async fn touch(app: &App, id: u64) {}
    let app = stage.app().await;
    maybe(&app, 1, false).await.unwrap();
    app.update(1, 2);
    touch(&app, 1).await;
    assert_eq!((maybe(&app, 1, true).await, maybe(&app, 1, false).await), (Ok(Some(2)), Ok(Some(1))));
    assert_eq!(app.cache.stats().calls(), 2);
}

async fn another_version_is_a_miss_and_evictions_reach_both(stage: Stage) {
    #[cacheable(key = "user:<id>", version = 2, cache = app.cache)]
    async fn newer(app: &App, id: u64) -> Answer {
        app.select(id).await
    }
    let app = stage.app().await;
    find(&app, 1).await.unwrap();
    app.update(1, 2);
    assert_eq!(newer(&app, 1).await, Ok(Some(2)));
    update(&app, 1, 3).await;
    assert_eq!(newer(&app, 1).await, Ok(Some(3)));
}

async fn two_types_on_one_key_are_counted_misses_with_one_warning(stage: Stage) {
    #[cacheable(key = "user:1", cache = app.cache)]
    async fn as_text(app: &App) -> String {
        "text".into()
    }
    let app = stage.app().await;
    for _ in 0..3 {
        assert_eq!((find(&app, 1).await, as_text(&app).await.as_str()), (Ok(Some(1)), "text"));
    }
    assert_eq!(app.cache.stats().function("as_text").unreadable, 3);
    assert_eq!(stage.log().lines().filter(|line| line.contains("as_text")).count(), 1);
}

async fn a_clear_voids_loads_under_way(stage: Stage) {
    let (reader, writer) = stage.two_apps().await;
    let (hold, old) = reader.held(async |app| find(&app, 1).await).await;
    writer.update(1, 2);
    writer.cache.clear().await.unwrap();
    drop(hold);
    assert_eq!((old.await.unwrap(), find(&reader, 1).await), (Ok(Some(1)), Ok(Some(2))));
}

async fn clear_leaves_other_prefixes_alone(stage: Stage) {
    let (app, nested) = (stage.app().await, stage.app_with(|builder| builder.prefix("t:inner")).await);
    stage.server().run::<()>("SET t:own 1");
    assert_all(vec![find(&app, 1).await, find(&nested, 1).await], Some(1));
    app.cache.clear().await.unwrap();
    assert_eq!(stage.keys("*"), ["t:inner:{user:1}", "t:own"]);
}

async fn a_build_with_other_fields_does_not_misread(stage: Stage) {
    #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
    struct Before {
        name: String,
    }
    #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
    struct After {
        name: String,
        email: Option<String>,
    }
    #[cacheable(key = "user:1", cache = cache)]
    async fn before(cache: &Cache) -> Vec<Before> {
        vec![Before { name: "Ada".into() }]
    }
    #[cacheable(key = "user:1", cache = cache)]
    async fn after(cache: &Cache) -> Vec<After> {
        vec![After { name: "Ada".into(), email: Some("ada@example.com".into()) }]
    }
    let (old, new) = stage.two_apps().await;
    before(&old.cache).await;
    assert!(after(&new.cache).await[0].email.is_some());
    assert_eq!(new.cache.stats().unreadable, 1);
}
