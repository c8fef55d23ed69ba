//! Choosing stale over slow or down: `fallback_if`, `soft_timeout` and `outage_ttl`.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::Instant;

use cacheable_runtime::{cacheable, cacheable_batch};
use testkit::proxy::Mode;
use testkit::until;

use crate::app::*;
use crate::local::{near, until_local};
use crate::outage::{until_degraded, until_recovered};
use crate::stage::{MINUTE, SECOND, Stage};

run_on!([Memory, Single, Cluster, Sentinel]:
    an_error_that_may_not_be_hidden_is_returned_and_ends_the_backup,
    a_slow_reload_is_left_to_a_task,
);
run_on!([Memory, Single]:
    a_batch_asks_fallback_if_too,
    a_quick_reload_and_a_first_load_are_waited_for,
    a_backup_after_a_soft_timeout_is_not_stored_by_the_load_around_it,
);
run_on!([Memory]: a_soft_timeout_starts_no_body_that_it_has_no_room_for);
run_on!([Single]: values_and_copies_serve_for_the_outage_ttl, a_function_can_allow_less_than_the_cache);

/// Its error is not `Send`, and its closure uses an argument that the body takes.
#[cacheable(key = "user:<id>", fallback = "1h", fallback_if = |error| **error == hidden, ignore(hidden), cache = app.cache)]
async fn choosy(app: &App, id: u64, hidden: String) -> Result<Option<u32>, Rc<String>> {
    drop(hidden);
    app.select(id).await.map_err(|error| Rc::new(error.to_string()))
}

#[cacheable_batch(each = id in ids, key = "user:<id>", fallback = "1h", fallback_if = is_overload, cache = app.cache)]
async fn choosy_batch(app: &App, ids: &[u64]) -> Result<HashMap<u64, u32>, Failure> {
    Ok([(ids[0], app.select(ids[0]).await?.unwrap())].into())
}

fn is_overload(error: &Failure) -> bool {
    *error == Failure::Overloaded
}

#[cacheable(key = "user:<id>", fallback = "1h", soft_timeout = "20ms", fallback_if = is_overload, cache = app.cache)]
async fn impatient(app: &App, id: u64) -> Answer {
    app.select(id).await
}

#[cacheable(key = "user:<id>", fallback = "1h", soft_timeout = "1h", cache = app.cache)]
async fn patient(app: &App, id: u64) -> Answer {
    app.select(id).await
}

#[cacheable(key = "page:<id>", cache = app.cache)]
async fn page(app: &App, id: u64) -> Answer {
    impatient(app, id).await
}

/// Leaves version 1 as the backup, and version 2 in the database.
async fn leave_backup(app: &App) {
    backed_up(app, 1).await.unwrap();
    app.cache.expire("user:1").await.unwrap();
    app.update(1, 2);
}

async fn an_error_that_may_not_be_hidden_is_returned_and_ends_the_backup(stage: Stage) {
    let app = stage.app().await;
    leave_backup(&app).await;
    app.set_down(true);
    assert_eq!(choosy(&app, 1, "Down".into()).await, Ok(Some(1)));
    app.cache.expire("user:1").await.unwrap();
    assert_eq!(choosy(&app, 1, "Other".into()).await, Err(Rc::new("Down".into())));
    assert_eq!(backed_up(&app, 1).await, Err(Failure::Down));

    save(&app, 1, 3).await.unwrap();
    assert!(app.cache.refreshing(choosy(&app, 1, "Other".into())).await.is_err());
    assert_eq!(backed_up(&app, 1).await, Err(Failure::Down));
}

async fn a_batch_asks_fallback_if_too(stage: Stage) {
    let app = stage.app().await;
    leave_backup(&app).await;
    app.set_down(true);
    assert_eq!((choosy_batch(&app, &[1]).await, backed_up(&app, 1).await), (Err(Failure::Down), Err(Failure::Down)));
}

async fn a_slow_reload_is_left_to_a_task(stage: Stage) {
    let app = stage.app().await;
    leave_backup(&app).await;
    let hold = app.hold(1);
    assert_all(vec![impatient(&app, 1).await, impatient(&app, 1).await], Some(1));
    let counts = app.cache.stats().function("impatient");
    assert_eq!((counts.calls(), counts.stale_hits, counts.loads), (2, 2, 1));
    drop(hold);
    until("the reload is stored", async || impatient(&app, 1).await == Ok(Some(2))).await;
    assert_eq!(app.loads(), 2);
}

async fn a_quick_reload_and_a_first_load_are_waited_for(stage: Stage) {
    let app = stage.app().await;
    leave_backup(&app).await;
    assert_eq!((patient(&app, 1).await, app.cache.stats().function("patient").misses), (Ok(Some(2)), 1));
    let (hold, mut first) = app.held(async |app| impatient(&app, 2).await).await;
    assert!(tokio::time::timeout(SECOND / 10, &mut first).await.is_err());
    drop(hold);
    assert_eq!(first.await.unwrap(), Ok(Some(1)));
}

async fn a_backup_after_a_soft_timeout_is_not_stored_by_the_load_around_it(stage: Stage) {
    let app = stage.app().await;
    leave_backup(&app).await;
    let hold = app.hold(1);
    assert_eq!(page(&app, 1).await, Ok(Some(1)));
    drop(hold);
    until("the page is new", async || page(&app, 1).await == Ok(Some(2))).await;
}

async fn values_and_copies_serve_for_the_outage_ttl(stage: Stage) {
    let (app, proxy) = stage.proxied_app(|builder| builder.outage_ttl(10 * MINUTE)).await;
    until_local(&app, 1).await;
    until_local(&app, 3).await;
    proxy.disconnect();
    until_degraded(&app).await;
    let started = Instant::now();
    find(&app, 2).await.unwrap();
    (1..=2).for_each(|id| app.update(id, 2));
    until("the default would have passed", async || {
        assert_all(vec![near(&app, 1).await, find(&app, 2).await], Some(1));
        started.elapsed() > SECOND + SECOND / 5
    })
    .await;
    update(&app, 3, 2).await;
    assert_eq!(near(&app, 3).await, Ok(Some(2)), "its own evictions hold");

    stage.flush();
    proxy.set(Mode::Pass);
    until_recovered(&app).await;
    assert_all(vec![near(&app, 1).await, find(&app, 2).await], Some(2));
}

#[cacheable(key = "user:<id>", local = "1h", outage_ttl = "50ms", cache = app.cache)]
async fn strict(app: &App, id: u64) -> Answer {
    app.select(id).await
}

async fn a_function_can_allow_less_than_the_cache(stage: Stage) {
    let (app, proxy) = stage.proxied_app(|builder| builder.outage_ttl(10 * MINUTE)).await;
    until_local(&app, 1).await;
    proxy.disconnect();
    until_degraded(&app).await;
    find(&app, 2).await.unwrap();
    for id in 1..=2 {
        app.update(id, 2);
        until("the old value is too old", async || strict(&app, id).await == Ok(Some(2))).await;
    }
}

async fn a_soft_timeout_starts_no_body_that_it_has_no_room_for(stage: Stage) {
    let app = stage.app().await;
    app.crowd(1500, async |app, id| impatient(&app, id).await).await;
    app.cache.advance(40 * crate::stage::MINUTE).unwrap();
    let _hold = app.hold(1500);
    assert_all(app.crowd(1500, async |app, id| impatient(&app, id).await).await, Some(1));
    assert_eq!(app.loads(), 1500 + 1024);
}
