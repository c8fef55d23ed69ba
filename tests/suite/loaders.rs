//! Warm-up, schedules and the reload queue, within one process. `processes` has the rest.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use cacheable_runtime::cacheable;
use futures_util::{StreamExt, stream};
use testkit::until;

use crate::app::*;
use crate::stage::{SECOND, Stage};

run_on!([Memory, Single]:
    a_warm_up_skips_what_is_present_and_bounds_its_calls,
    a_warm_up_reports_failures,
    a_schedule_reloads_and_keeps_the_value_if_that_fails,
    a_schedule_outlives_a_body_and_a_list_that_hang,
    a_backup_posts_one_reload_for_a_worker,
);
run_on!([Single]: the_queue_is_bounded_and_survives_garbage, an_abandoned_reload_is_found_behind_many_others);

#[cacheable(key = "user:<id>", fallback = "1h", queue = "users", cache = app.cache)]
pub async fn queued(app: &App, id: u64) -> Answer {
    app.select(id).await
}

async fn a_warm_up_skips_what_is_present_and_bounds_its_calls(stage: Stage) {
    let (app, reports) = (stage.app().await, Arc::new(AtomicU64::new(0)));
    find(&app, 3).await.unwrap();
    let counter = reports.clone();
    let loader = app.loader(async |app, id| find(&app, id).await).concurrency(5).on_progress(move |progress| {
        assert_eq!(progress.loaded + progress.skipped, counter.fetch_add(1, SeqCst) + 1);
    });
    let hold = app.hold(5);
    let warm_up = tokio::spawn(async move { loader.warm_stream(stream::iter(0..100).boxed()).await.progress });
    app.until_loads(6).await;
    drop(hold);
    let progress = warm_up.await.unwrap();
    assert_eq!((progress.loaded, progress.skipped, app.most_running(), reports.load(SeqCst)), (99, 1, 5, 100));
}

async fn a_warm_up_reports_failures(stage: Stage) {
    let app = stage.app().await;
    backed_up(&app, 0).await.unwrap();
    app.cache.expire("user:0").await.unwrap();
    app.set_down(true);
    let report = app.loader(async |app, id| backed_up(&app, id).await).concurrency(1).warm(0..150).await;
    assert_eq!(
        (report.progress.failed, report.failures.len(), &report.failures[0]),
        (150, 100, &(0, "Down".to_owned()))
    );
}

async fn a_schedule_reloads_and_keeps_the_value_if_that_fails(stage: Stage) {
    let app = stage.app().await;
    app.loader(async |app, id| find(&app, id).await).reload_every(SECOND / 20, || async { [1] });
    app.until_loads(1).await;
    app.update(1, 2);
    until("it is reloaded", async || find(&app, 1).await == Ok(Some(2))).await;
    app.set_down(true);
    app.until_loads(app.loads() + 2).await;
    assert_eq!(find(&app, 1).await, Ok(Some(2)));
}

async fn a_backup_posts_one_reload_for_a_worker(stage: Stage) {
    let (reader, worker) = stage.two_apps().await;
    queued(&reader, 1).await.unwrap();
    reader.update(1, 2);
    reader.cache.expire("user:1").await.unwrap();
    assert_all(reader.crowd(100, async |app, _| queued(&app, 1).await).await, Some(1));
    assert_eq!(reader.loads(), 1);
    worker.loader(async |app, id| queued(&app, id).await).serve_queue();
    until("it is reloaded", async || queued(&reader, 1).await == Ok(Some(2))).await;
    assert_eq!(reader.loads(), 2);
}

async fn the_queue_is_bounded_and_survives_garbage(stage: Stage) {
    let app = stage.app().await;
    let fill = "for _ = 1, 10000 do redis.call('XADD', KEYS[1], '*', 'argument', 'garbage') end";
    stage.server().try_run::<()>(&["EVAL", fill, "1", "t:#queue:{users}"]).unwrap();
    queued(&app, 1).await.unwrap();
    app.update(1, 2);
    app.cache.expire("user:1").await.unwrap();
    assert_eq!((queued(&app, 1).await, stage.redis("XLEN t:#queue:{users}")), (Ok(Some(1)), 10_000));
    app.loader(async |app, id| queued(&app, id).await).concurrency(1000).serve_queue();
    until("the queue is empty", async || stage.redis::<u32>("XLEN t:#queue:{users}") == 0).await;
    assert_eq!(queued(&app, 1).await, Ok(Some(2)));
}

async fn a_schedule_outlives_a_body_and_a_list_that_hang(stage: Stage) {
    let app = stage.app_with(|builder| builder.lease(SECOND / 4).max_hold(SECOND / 2)).await;
    let (_hold, rounds) = (app.hold(1), AtomicU64::new(0));
    app.loader(async |app, id| find(&app, id).await).reload_every(SECOND / 20, move || {
        let round = rounds.fetch_add(1, SeqCst);
        async move { if round == 0 { std::future::pending().await } else { [1] } }
    });
    until("the hung body is gone, and others have run", async || app.loads() > 2 && app.running() == 0).await;
}

async fn an_abandoned_reload_is_found_behind_many_others(stage: Stage) {
    let (app, server) = (stage.app_with(|builder| builder.lease(60 * SECOND)).await, stage.server());
    server.run::<()>("XGROUP CREATE t:#queue:{users} loaders 0 MKSTREAM");
    (1..=50).for_each(|id| server.run(&format!("XADD t:#queue:{{users}} {id}-0 argument {id}")));
    server.run::<()>("XREADGROUP GROUP loaders worker STREAMS t:#queue:{users} >");
    server.run::<()>("XCLAIM t:#queue:{users} loaders worker 0 50-0 IDLE 600000");
    app.loader(async |app, id| queued(&app, id).await).concurrency(1).serve_queue();
    until("a reload has run", async || stage.has_entry("user:50")).await;
    assert_eq!(stage.keys("t:{*}"), ["t:{user:50}"]);
}
