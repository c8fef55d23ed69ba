//! Limits on bodies, and shedding.

use cacheable_runtime::cacheable;

use crate::app::*;
use crate::stage::Stage;

run_on!([Memory, Single]:
    max_loads_bounds_the_bodies_of_a_function,
    a_call_without_a_slot_is_shed_and_that_is_not_stored,
    a_waiter_is_shed_when_wait_runs_out,
);

#[cacheable(
    key = "user:<id>", sync = true, max_loads = 1, wait = "50ms", cache = app.cache,
    on_overload = |_| Err(Failure::Overloaded),
)]
async fn shedding(app: &App, id: u64) -> Answer {
    app.select(id).await
}

async fn max_loads_bounds_the_bodies_of_a_function(stage: Stage) {
    #[cacheable(key = "user:<id>", max_loads = 4, wait = "1ms", cache = app.cache)]
    async fn limited(app: &App, id: u64) -> Answer {
        app.select(id).await
    }
    let (app, hold) = (stage.app().await, stage.database.hold(4));
    let crowd = app.crowd(300, async |app, id| limited(&app, id).await);
    app.until_loads(4).await;
    drop(hold);
    assert_all(crowd.await, Some(1));
    assert_eq!(app.most_running(), 4);
}

async fn a_call_without_a_slot_is_shed_and_that_is_not_stored(stage: Stage) {
    let app = stage.app().await;
    let (hold, first) = app.held(async |app| shedding(&app, 1).await).await;
    assert_eq!(shedding(&app, 2).await, Err(Failure::Overloaded));
    drop(hold);
    assert_all(vec![first.await.unwrap(), find(&app, 2).await], Some(1));
    assert_eq!((app.cache.stats().shed, app.loads()), (1, 2));
}

async fn a_waiter_is_shed_when_wait_runs_out(stage: Stage) {
    let (holder, waiter) = stage.two_apps().await;
    let (_hold, _call) = holder.held(async |app| find(&app, 1).await).await;
    assert_eq!((shedding(&waiter, 1).await, holder.loads()), (Err(Failure::Overloaded), 1));
}
