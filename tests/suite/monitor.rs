//! Hot keys and the alarm.

use std::sync::Arc;

use cacheable_runtime::{Caller, Monitor};
use futures_util::future::join_all;
use parking_lot::Mutex;
use testkit::trace::zipf;
use testkit::until;

use crate::app::*;
use crate::stage::{MINUTE, SECOND, Stage};

run_on!([Memory]: the_hottest_keys_are_found, the_alarm_names_the_caller_behind_a_flood);

async fn the_hottest_keys_are_found(stage: Stage) {
    let app = stage.app_with(|builder| builder.monitor(Monitor::new().window(10 * MINUTE))).await;
    for id in zipf(5000, 200_000, 1) {
        find(&app, id.into()).await.unwrap();
    }
    let hot = app.cache.traffic().hot_keys;
    assert_eq!(hot[0].name, "user:0");
    assert!((17_000..27_000).contains(&hot[0].count), "about 22,000: {hot:?}");
    assert!((0..8).all(|id| hot.iter().any(|key| key.name == format!("user:{id}"))), "{hot:?}");
}

async fn the_alarm_names_the_caller_behind_a_flood(stage: Stage) {
    let alarms = Arc::new(Mutex::new(Vec::new()));
    let raised = alarms.clone();
    let monitor = Monitor::new().on_alarm(move |alarm| raised.lock().push(alarm.clone()));
    let app = stage.app_with(|builder| builder.monitor(monitor)).await;
    let normal = async || Caller::named("shopper").scope(join_all((0..50).map(|id| find(&app, id)))).await;
    // The monitor learns the usual rate from its first five ticks, which it takes from this runtime's timer too.
    for _ in 0..160 {
        normal().await;
        tokio::time::sleep(SECOND / 20).await;
    }
    assert!(alarms.lock().is_empty());
    until("the alarm fires", async || {
        normal().await;
        Caller::named("eve").scope(join_all((0..100).map(|_| find(&app, fastrand::u64(ABSENT..))))).await;
        !alarms.lock().is_empty()
    })
    .await;
    let alarm = alarms.lock()[0].clone();
    assert_eq!((alarm.traffic.callers[0].name.as_str(), alarm.traffic.missed_keys.len()), ("name:eve", 20));
    assert!(alarm.usual_hit_rate > 0.95 && alarm.hit_rate < 0.75, "{alarm:?}");
}
