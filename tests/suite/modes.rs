//! The off switch, `refreshing`, and settings that override one function.

use std::collections::HashMap;
use std::sync::Arc;

use cacheable_runtime::__private::admin;
use cacheable_runtime::{Mode, Overrides, Settings, cacheable, cacheable_batch};
use testkit::until;

use crate::app::*;
use crate::local::{near, until_local};
use crate::stage::{MINUTE, SECOND, Stage};

run_on!([Memory, Single, Cluster, Sentinel]:
    evict_only_runs_bodies_and_still_evicts,
    refreshing_replaces_entries_and_copies_everywhere,
);
run_on!([Memory, Single]:
    evict_only_keeps_the_load_limits_and_uses_no_backup,
    a_failed_refresh_gives_the_error_and_keeps_the_entry,
    an_eviction_overtakes_a_refresh,
    a_setting_turns_one_function_off,
);
run_on!([Single, Cluster, Sentinel]: the_fleet_follows_the_mode_in_redis);
run_on!([Single]: a_setting_overrides_one_functions_ttls, a_process_that_only_evicts_takes_no_turn);

#[cacheable(key = "arc:<id>", local = "1h", cache = app.cache)]
pub async fn shared(app: &App, id: u64) -> Arc<Option<u32>> {
    Arc::new(app.select(id).await.unwrap())
}

#[cacheable_batch(each = id in ids, key = "user:<id>", cache = app.cache)]
pub async fn find_all(app: &App, ids: &[u64]) -> Result<HashMap<u64, u32>, Failure> {
    let mut rows = HashMap::new();
    for &id in ids {
        rows.extend(app.select(id).await?.map(|row| (id, row)));
    }
    Ok(rows)
}

async fn evict_only_runs_bodies_and_still_evicts(stage: Stage) {
    let app = stage.app().await.shared();
    for id in 1..=3 {
        until_local(&app, id).await;
        shared(&app, id).await;
    }
    app.cache.set_mode(Mode::EvictOnly);
    assert!(app.cache.stats().is_evict_only && app.tenant("a").cache.mode() == Mode::EvictOnly);
    app.update(1, 2);
    assert_eq!((near(&app, 1).await, *shared(&app, 1).await), (Ok(Some(2)), Some(2)));
    assert_eq!(find_all(&app, &[1, 4]).await, Ok([(1, 2), (4, 1)].into()));
    update(&app, 2, 2).await;
    save(&app, 3, 2).await.unwrap();
    assert_eq!(app.loader(async |app, id| find(&app, id).await).warm([5]).await.progress.skipped, 1);

    app.cache.set_mode(Mode::Normal);
    let before = app.loads();
    assert_eq!((near(&app, 1).await, app.loads()), (Ok(Some(1)), before), "nothing was stored over it");
    assert_eq!(find_all(&app, &[2, 3, 4]).await, Ok([(2, 2), (3, 2), (4, 1)].into()));
    assert_eq!(app.loads(), before + 3);
}

async fn evict_only_keeps_the_load_limits_and_uses_no_backup(stage: Stage) {
    let app = stage.app_with(|builder| builder.max_unlocked_loads(3)).await;
    backed_up(&app, 1).await.unwrap();
    app.cache.set_mode(Mode::EvictOnly);
    let hold = app.hold(3);
    let crowd = app.crowd(20, async |app, _| backed_up(&app, 1).await);
    until("the others queue", async || app.cache.stats().queued_loads == 17).await;
    drop(hold);
    assert_all(crowd.await, Some(1));
    assert_eq!((app.loads(), app.most_running()), (21, 3));
    app.set_down(true);
    assert_eq!(backed_up(&app, 1).await, Err(Failure::Down));
}

async fn the_fleet_follows_the_mode_in_redis(stage: Stage) {
    let (operator, app) = stage.two_apps().await;
    admin::set_fleet_mode(&operator.cache, Mode::EvictOnly).await.unwrap();
    until("the process follows", async || app.cache.mode() == Mode::EvictOnly).await;
    app.cache.set_mode(Mode::Normal);
    app.cache.clear().await.unwrap();
    assert_eq!((app.cache.mode(), stage.app().await.cache.mode()), (Mode::EvictOnly, Mode::EvictOnly));

    let own = stage.app_with(|builder| builder.mode(Mode::EvictOnly)).await;
    admin::set_fleet_mode(&operator.cache, Mode::Normal).await.unwrap();
    until("the process is back", async || app.cache.mode() == Mode::Normal).await;
    assert_eq!(own.cache.mode(), Mode::EvictOnly);
}

async fn refreshing_replaces_entries_and_copies_everywhere(stage: Stage) {
    let (app, other) = stage.two_apps().await;
    until_local(&app, 1).await;
    until_local(&other, 1).await;
    find(&app, 2).await.unwrap();
    app.update(1, 2);
    app.update(2, 2);
    let both = async { (near(&app, 1).await, find_all(&app, &[2]).await) };
    assert_eq!(app.cache.refreshing(both).await, (Ok(Some(2)), Ok([(2, 2)].into())));
    let loads = app.loads();
    assert_all(vec![near(&app, 1).await, find(&other, 2).await], Some(2));
    until("the other copy is gone", async || near(&other, 1).await == Ok(Some(2))).await;
    assert_eq!(app.loads(), loads);
}

async fn a_failed_refresh_gives_the_error_and_keeps_the_entry(stage: Stage) {
    let app = stage.app().await;
    backed_up(&app, 1).await.unwrap();
    app.set_down(true);
    assert_eq!(app.cache.refreshing(backed_up(&app, 1)).await, Err(Failure::Down));
    assert_eq!((backed_up(&app, 1).await, app.loads()), (Ok(Some(1)), 2));
}

async fn an_eviction_overtakes_a_refresh(stage: Stage) {
    let (app, other) = stage.two_apps().await;
    let (hold, refresh) = app.held(async |app| app.cache.refreshing(find(&app, 1)).await).await;
    update(&other, 1, 2).await;
    assert_eq!(find(&other, 1).await, Ok(Some(2)));
    drop(hold);
    assert_eq!(refresh.await.unwrap(), Ok(Some(1)));
    assert_eq!(find(&app, 1).await, Ok(Some(2)));

    // A second refresh takes the lock, and is cancelled.
    app.update(1, 3);
    let (hold, first) = app.held(async |app| app.cache.refreshing(find(&app, 1)).await).await;
    let (_hold, second) = other.held(async |app| app.cache.refreshing(find(&app, 1)).await).await;
    second.abort();
    drop(hold);
    assert_all(vec![first.await.unwrap(), find(&app, 1).await], Some(3));
}

async fn a_process_that_only_evicts_takes_no_turn(stage: Stage) {
    let (off, on) = (stage.app_with(|builder| builder.mode(Mode::EvictOnly)).await, stage.app().await);
    for app in [&off, &on] {
        app.loader(async |app, id| find(&app, id).await).reload_every(60 * MINUTE, async || [1]);
        find(app, 2).await.unwrap();
    }
    until("the round has run", async || stage.has_entry("user:1")).await;
}

async fn a_setting_turns_one_function_off(stage: Stage) {
    let off = Overrides::new().off(true);
    let app = stage.app_with(|builder| builder.function("local::near", off).function("ind", off)).await;
    find(&app, 1).await.unwrap();
    app.update(1, 2);
    assert_eq!((near(&app, 1).await, find(&app, 1).await), (Ok(Some(2)), Ok(Some(1))));
}

#[cacheable(key = "token:<seconds>", ttl = |seconds| SECOND * *seconds, jitter = "0s", cache = app.cache)]
async fn token(app: &App, seconds: u32) -> u32 {
    seconds
}

async fn a_setting_overrides_one_functions_ttls(stage: Stage) {
    let file = "[functions]\nbacked_up = { ttl = '1 min', null-ttl = '2m', fallback = '0s' }\n'token.ttl' = '5m'";
    let list = "functions = ' backed_up.ttl = 1m, backed_up.null_ttl=2m; backed_up.fallback=0s, token.ttl=5m,'";
    for text in [file, list] {
        stage.flush();
        let settings: Settings = toml::from_str(text).unwrap();
        let app = stage.app_with(|builder| builder.settings(&settings).unwrap()).await;
        backed_up(&app, 1).await.unwrap();
        backed_up(&app, ABSENT).await.unwrap();
        token(&app, 180).await;
        token(&app, 9000).await;
        let minutes = |key: &str| stage.redis::<u64>(&format!("TTL t:{{{key}}}")).div_ceil(MINUTE.as_secs());
        assert_eq!(["user:1", "user:10000000", "token:180", "token:9000"].map(minutes), [1, 2, 3, 5]);
        assert_eq!(stage.keys("*:backup"), [""; 0]);
    }
}

#[test]
fn wrong_controls_are_refused_with_their_cause() {
    for (text, cause) in [
        ("mode = 'off'", "`normal` or `evict-only`"),
        ("functions = 'find=5m'", "like `find.ttl=5m`"),
        ("functions.find.local = '5m'", "is not `ttl`"),
        ("replica_lag = 500", "with a unit"),
        ("encryption_keys = '1:hunter2'", "64 hex digits"),
    ] {
        let message = toml::from_str::<Settings>(text).unwrap_err().message().to_owned();
        assert!(message.contains(cause) && !message.contains("hunter2"), "{message}");
    }
    for mode in ["evict-only", "EVICT_ONLY", " EvictOnly "] {
        assert_eq!(admin::parse_mode(mode), Ok(Mode::EvictOnly));
    }
}
