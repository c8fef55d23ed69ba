//! `deferred_with_hits`, and `deferred` as a function.

use cacheable_runtime::{Mode, deferred, deferred_with_hits};

use crate::app::*;
use crate::local::{near, until_local};
use crate::modes::find_all;
use crate::stage::Stage;
use crate::tags::tagged;

run_on!([Memory, Single, Cluster, Sentinel]: hits_are_served_until_the_transaction_evicts_them);
run_on!([Memory, Single]: a_miss_waits_for_nobody_and_stores_nothing, the_stricter_form_wins);

async fn hits_are_served_until_the_transaction_evicts_them(stage: Stage) {
    let (app, other) = stage.two_apps().await;
    let (app, other, tenant) = (app.shared(), other.shared(), app.tenant("a"));
    until_local(&app, 1).await;
    let read_all =
        async || vec![near(&app, 1).await, tagged(&app, 2).await, find(&app, 3).await, find(&tenant, 4).await];
    read_all().await;
    (1..=4).for_each(|id| app.update(id, 2));
    deferred_with_hits(async {
        assert_all(read_all().await, Some(1));
        update(&app, 1, 2).await;
        app.cache.evict_tag("own:2").await.unwrap();
        save(&app, 3, 2).await.unwrap();
        tenant.cache.clear().await.unwrap();
        assert_all(read_all().await, Some(2));
        assert_eq!(other.spawn(async |other| find(&other, 3).await).await.unwrap(), Ok(Some(1)));
    })
    .await;
    assert_all(read_all().await, Some(2));
}

async fn a_miss_waits_for_nobody_and_stores_nothing(stage: Stage) {
    let app = stage.app_with(|builder| builder.max_unlocked_loads(1)).await;
    find(&app, 1).await.unwrap();
    backed_up(&app, 4).await.unwrap();
    app.cache.expire("user:4").await.unwrap();
    let (_hold, _loading) = app.held(async |app| find(&app, 2).await).await;
    (1..=3).for_each(|id| app.update(id, 2));
    deferred_with_hits(async {
        assert_eq!(find(&app, 2).await, Ok(Some(2)));
        assert_eq!(find_all(&app, &[1, 2, 3]).await, Ok([(1, 1), (2, 2), (3, 2)].into()));
        app.set_down(true);
        assert_eq!(backed_up(&app, 4).await, Err(Failure::Down));
    })
    .await;
    assert_eq!(find(&app, 3).await, Err(Failure::Down));
}

async fn the_stricter_form_wins(stage: Stage) {
    let app = stage.app().await;
    find(&app, 1).await.unwrap();
    app.update(1, 2);
    let mut answers = vec![
        deferred(find(&app, 1)).await,
        deferred(deferred_with_hits(find(&app, 1))).await,
        deferred_with_hits(deferred(find(&app, 1))).await,
        deferred_with_hits(app.cache.refreshing(find(&app, 1))).await,
    ];
    app.cache.set_mode(Mode::EvictOnly);
    answers.push(deferred_with_hits(find(&app, 1)).await);
    assert_all(answers, Some(2));
    app.cache.set_mode(Mode::Normal);
    assert_eq!(find(&app, 1).await, Ok(Some(1)));
}
