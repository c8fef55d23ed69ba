//! Values that are served while they are reloaded: backups, and `refresh_ahead`.

use cacheable_runtime::cacheable;
use testkit::until;

use crate::app::*;
use crate::stage::{MINUTE, Stage};

run_on!([Memory, Single, Cluster]:
    when_the_primary_expires_one_caller_waits,
    with_background_no_caller_waits,
    the_backup_is_served_while_the_database_is_down_but_not_after_an_eviction,
);
run_on!([Memory, Single]:
    a_background_reload_that_began_before_an_eviction_is_not_stored,
    a_backup_ends_with_its_fallback,
    a_hit_near_expiry_starts_one_reload,
    a_failed_refresh_keeps_the_value,
    keys_with_refresh_ahead_have_no_task_of_their_own,
);
run_on!([Single]: ten_processes_that_reach_a_refresh_point_in_turn_load_once);

#[cacheable(key = "user:<id>", ttl = "10m", jitter = "0s", fallback = "1h", background = true, cache = app.cache)]
async fn in_background(app: &App, id: u64) -> Answer {
    app.select(id).await
}

#[cacheable(key = "user:<id>", ttl = "10m", jitter = "0s", refresh_ahead = "2m", cache = app.cache)]
async fn refreshing(app: &App, id: u64) -> Answer {
    app.select(id).await
}

async fn when_the_primary_expires_one_caller_waits(stage: Stage) {
    let (one, other) = stage.two_apps().await;
    backed_up(&one, 1).await.unwrap();
    stage.age(&one, "user:1", 11 * MINUTE);
    one.update(1, 2);
    let (hold, reloader) = one.held(async |app| backed_up(&app, 1).await).await;
    for app in [&one, &other] {
        assert_all(app.crowd(100, async |app, _| backed_up(&app, 1).await).await, Some(1));
    }
    drop(hold);
    assert_eq!((reloader.await.unwrap(), backed_up(&other, 1).await, one.loads()), (Ok(Some(2)), Ok(Some(2)), 2));

    stage.age(&one, "user:1", 11 * MINUTE);
    one.set_down(true);
    assert_eq!(backed_up(&other, 1).await, Ok(Some(2)), "the reload rewrote the backup");
}

async fn with_background_no_caller_waits(stage: Stage) {
    let (one, other) = stage.two_apps().await;
    in_background(&one, 1).await.unwrap();
    stage.age(&one, "user:1", 11 * MINUTE);
    one.update(1, 2);
    let hold = one.hold(usize::MAX);
    for app in [&one, &other] {
        assert_all(app.crowd(100, async |app, _| in_background(&app, 1).await).await, Some(1));
    }
    drop(hold);
    until("the reload has landed", async || in_background(&other, 1).await == Ok(Some(2))).await;
    assert_eq!(one.loads(), 2);
}

async fn the_backup_is_served_while_the_database_is_down_but_not_after_an_eviction(stage: Stage) {
    let app = stage.app().await;
    backed_up(&app, 1).await.unwrap();
    app.cache.expire("user:1").await.unwrap();
    app.set_down(true);
    let started = std::time::Instant::now();
    for _ in 0..50 {
        assert_eq!(backed_up(&app, 1).await, Ok(Some(1)));
    }
    assert!((2..=3 + started.elapsed().as_secs() as usize).contains(&app.loads()), "one try a second");
    app.cache.evict("user:1").await.unwrap();
    assert_eq!(backed_up(&app, 1).await, Err(Failure::Down));
}

async fn a_background_reload_that_began_before_an_eviction_is_not_stored(stage: Stage) {
    let (reader, writer) = stage.two_apps().await;
    in_background(&reader, 1).await.unwrap();
    reader.cache.expire("user:1").await.unwrap();
    let (hold, _) = reader.held(async |app| in_background(&app, 1).await).await;
    update(&writer, 1, 2).await;
    drop(hold);
    until("the reload has ended", async || reader.running() == 0).await;
    for _ in 0..20 {
        assert_eq!(in_background(&reader, 1).await, Ok(Some(2)));
    }
}

async fn a_backup_ends_with_its_fallback(stage: Stage) {
    let app = stage.app().await;
    backed_up(&app, 1).await.unwrap();
    app.set_down(true);
    stage.age(&app, "user:1", 65 * MINUTE);
    assert_eq!(backed_up(&app, 1).await, Ok(Some(1)));
    stage.age(&app, "user:1", 6 * MINUTE);
    assert_eq!(backed_up(&app, 1).await, Err(Failure::Down));
}

async fn any_reload_ends_the_backup(stage: Stage) {
    let app = stage.app().await;
    for (id, is_deleted) in [(ABSENT, true), (2, false)] {
        app.update(id, 1);
        backed_up(&app, id).await.unwrap();
        app.cache.expire(cacheable_runtime::key!("user:<id>")).await.unwrap();
        if is_deleted {
            app.delete(id);
            assert_eq!(backed_up(&app, id).await, Ok(None));
        } else {
            // This function has the same key, and no `fallback`.
            assert_eq!(find(&app, id).await, Ok(Some(1)));
        }
        assert_eq!(stage.keys("t:{*}:backup"), [""; 0]);
    }
}

run_on!([Single]: any_reload_ends_the_backup);

async fn a_hit_near_expiry_starts_one_reload(stage: Stage) {
    let (one, other) = stage.two_apps().await;
    refreshing(&one, 1).await.unwrap();
    one.update(1, 2);
    stage.age(&one, "user:1", 6 * MINUTE);
    assert_eq!((refreshing(&one, 1).await, one.loads()), (Ok(Some(1)), 1));
    stage.age(&one, "user:1", 2 * MINUTE + MINUTE / 10);
    let (hold, reloader) = one.held(async |app| refreshing(&app, 1).await).await;
    assert_all(other.crowd(100, async |app, _| refreshing(&app, 1).await).await, Some(1));
    drop(hold);
    assert_eq!((reloader.await.unwrap(), refreshing(&other, 1).await, one.loads()), (Ok(Some(2)), Ok(Some(2)), 2));
}

async fn a_failed_refresh_keeps_the_value(stage: Stage) {
    let app = stage.app().await;
    refreshing(&app, 1).await.unwrap();
    stage.age(&app, "user:1", 8 * MINUTE + MINUTE / 10);
    app.set_down(true);
    assert_eq!((refreshing(&app, 1).await, app.loads()), (Ok(Some(1)), 2));
    stage.age(&app, "user:1", 2 * MINUTE);
    assert_eq!(refreshing(&app, 1).await, Err(Failure::Down));
}

async fn keys_with_refresh_ahead_have_no_task_of_their_own(stage: Stage) {
    let app = stage.app().await;
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let before = tasks();
    futures_util::future::join_all((0..10_000).map(|id| refreshing(&app, id))).await;
    assert_eq!(app.loads(), 10_000);
    assert!(tasks() <= before + 2);
}

async fn ten_processes_that_reach_a_refresh_point_in_turn_load_once(stage: Stage) {
    let first = stage.app().await;
    refreshing(&first, 1).await.unwrap();
    stage.age(&first, "user:1", 9 * MINUTE);
    for _ in 0..10 {
        refreshing(&stage.app().await, 1).await.unwrap();
    }
    assert_eq!(first.loads(), 2);
}
