//! The lock by itself.

use std::sync::Arc;
use std::time::Duration;

use cacheable_runtime::{ErrorKind, Mode};
use futures_util::FutureExt;
use parking_lot::Mutex;
use testkit::until;

use crate::outage::until_degraded;
use crate::stage::{SECOND, Stage};

run_on!([Memory, Single, Cluster, Sentinel]:
    holders_take_turns_with_rising_tokens,
    evictions_clears_and_the_mode_leave_it_alone,
);
run_on!([Memory, Single, Cluster]: it_is_free_once_release_returns);
run_on!([Memory, Single]: a_cancelled_waiter_leaves_no_trace, a_shutdown_wakes_a_holder_that_waits_to_be_told);
run_on!([Single]:
    the_watchdog_keeps_it_past_its_lease,
    without_redis_nobody_gets_it_and_the_holder_is_told_first,
    a_holder_is_told_that_redis_lost_it_and_tokens_still_rise,
    a_shutdown_frees_it_and_tells_the_holder,
    a_clear_leaves_a_schedules_lock,
    release_waits_for_redis_and_fails_without_it,
);

async fn holders_take_turns_with_rising_tokens(stage: Stage) {
    let (one, other) = stage.two_apps().await;
    let steps = Arc::new(Mutex::new(Vec::new()));
    let crowds = [one, other].map(|app| {
        let steps = steps.clone();
        app.crowd(15, move |app, _| {
            let steps = steps.clone();
            async move {
                let guard = app.cache.lock("job").await.unwrap();
                steps.lock().push(guard.fencing_token());
                assert!(app.cache.try_lock("job").await.unwrap().is_none());
                tokio::task::yield_now().await;
                steps.lock().push(guard.fencing_token());
            }
        })
    });
    futures_util::future::join_all(crowds).await;
    let mut steps = steps.lock().clone();
    assert!(steps.is_sorted(), "{steps:?}");
    steps.dedup();
    assert_eq!(steps.len(), 30);
}

async fn evictions_clears_and_the_mode_leave_it_alone(stage: Stage) {
    let (one, other) = stage.two_apps().await;
    let guard = one.cache.try_lock("user:1").await.unwrap().unwrap();
    assert_eq!(crate::app::find(&other, 1).await, Ok(Some(1)));
    other.cache.evict("user:1").await.unwrap();
    other.cache.clear().await.unwrap();
    other.cache.set_mode(Mode::EvictOnly);
    assert!(other.cache.try_lock("user:1").await.unwrap().is_none() && guard.lost().now_or_never().is_none());
    assert!(other.tenant("a").cache.try_lock("user:1").await.unwrap().is_some());
    drop(guard);
    assert!(one.cache.try_lock("user:1").await.unwrap().is_some());
}

async fn a_cancelled_waiter_leaves_no_trace(stage: Stage) {
    let (one, other) = stage.two_apps().await;
    let guard = one.cache.lock("job").await.unwrap();
    assert!(tokio::time::timeout(SECOND / 20, other.cache.lock("job")).await.is_err());
    drop(guard);
    // This one is cancelled with its request on the way.
    drop(one.cache.lock("job").now_or_never());
    assert!(one.cache.try_lock("job").await.unwrap().is_some());
}

async fn the_watchdog_keeps_it_past_its_lease(stage: Stage) {
    let (one, other) = stage.two_apps_with(|builder| builder.lease(3 * SECOND)).await;
    let (guard, renewals) = (one.cache.lock("job").await.unwrap(), stage.server().calls("pexpire"));
    drop(one);
    until("a lease has passed", async || stage.server().calls("pexpire") >= renewals + 4).await;
    assert!(other.cache.try_lock("job").await.unwrap().is_none() && guard.lost().now_or_never().is_none());
}

async fn without_redis_nobody_gets_it_and_the_holder_is_told_first(stage: Stage) {
    let (cut_off, proxy) = stage.proxied_app(|builder| builder.lease(2 * SECOND)).await;
    let other = stage.app().await;
    let first = cut_off.cache.lock("job").await.unwrap();
    proxy.disconnect();
    until_degraded(&cut_off).await;
    assert_eq!(cut_off.cache.lock("other").await.unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(cut_off.cache.try_lock("other").await.unwrap_err().kind(), ErrorKind::Unavailable);
    let second = other.cache.lock("job").await.unwrap();
    assert!(first.lost().now_or_never().is_some() && second.fencing_token() > first.fencing_token());

    proxy.set(testkit::proxy::Mode::Pass);
    crate::outage::until_recovered(&cut_off).await;
    drop(first);
    assert!(cut_off.cache.try_lock("job").await.unwrap().is_none(), "the old holder frees nothing");
}

async fn a_holder_is_told_that_redis_lost_it_and_tokens_still_rise(stage: Stage) {
    let (one, other) = stage.two_apps_with(|builder| builder.lease(2 * SECOND)).await;
    let first = one.cache.lock("job").await.unwrap();
    stage.flush();
    let second = other.cache.lock("job").await.unwrap();
    first.lost().await;
    assert!(second.fencing_token() > first.fencing_token());

    // As if the server's clock had gone back by an hour.
    let ahead = second.fencing_token() + 3_600_000_000;
    stage.redis::<()>(&format!("SET t:#lock:{{job}}:count {ahead}"));
    drop(second);
    assert_eq!(other.cache.lock("job").await.unwrap().fencing_token(), ahead + 1);
}

async fn a_shutdown_frees_it_and_tells_the_holder(stage: Stage) {
    let (one, other) = stage.two_apps().await;
    let guard = one.cache.lock("job").await.unwrap();
    one.cache.shutdown().await.unwrap();
    assert!(guard.lost().now_or_never().is_some() && other.cache.try_lock("job").await.unwrap().is_some());
    assert!(one.cache.lock("other").await.is_err());
}

async fn a_clear_leaves_a_schedules_lock(stage: Stage) {
    let app = stage.app_with(|builder| builder.lease(3 * SECOND)).await;
    let _hold = app.hold(1);
    let loader = app.loader(async |app, id| crate::app::find(&app, id).await);
    loader.reload_every(Duration::from_secs(3600), async || [1]);
    app.until_loads(1).await;
    app.cache.clear().await.unwrap();
    assert_eq!(stage.keys("t:*%job:*}"), ["t:#lock:{%job:schedule:users:0}"]);
    stage.flush();
    until("the round ends with its lock", async || app.running() == 0).await;
}

async fn it_is_free_once_release_returns(stage: Stage) {
    let (one, other) = stage.two_apps().await;
    for app in [&one, &other].into_iter().cycle().take(200) {
        let guard = app.cache.try_lock("job").await.unwrap().expect("the lock is free");
        guard.release().await.unwrap();
    }
}

async fn release_waits_for_redis_and_fails_without_it(stage: Stage) {
    let (app, proxy) = stage.proxied_app(|builder| builder).await;
    let (first, second) = (app.cache.lock("first").await.unwrap(), app.cache.lock("second").await.unwrap());
    proxy.set(testkit::proxy::Mode::HoldAnswers);
    let mut release = Box::pin(first.release());
    assert!(futures_util::poll!(&mut release).is_pending());
    until("Redis has freed it", async || stage.keys("t:#lock:{first}").is_empty()).await;
    assert!(futures_util::poll!(&mut release).is_pending(), "the answer has not arrived");
    proxy.set(testkit::proxy::Mode::Pass);
    release.await.unwrap();

    proxy.disconnect();
    assert_eq!(second.release().await.unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(stage.keys("t:#lock:{second}").len(), 1);
}

async fn a_shutdown_wakes_a_holder_that_waits_to_be_told(stage: Stage) {
    let app = stage.app().await;
    let guard = app.cache.lock("job").await.unwrap();
    let mut lost = Box::pin(guard.lost());
    assert!(futures_util::poll!(&mut lost).is_pending());
    app.cache.shutdown().await.unwrap();
    assert!(lost.now_or_never().is_some());
}
