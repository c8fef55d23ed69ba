//! Auditing hits.

use std::collections::HashMap;

use cacheable_runtime::cacheable;
use testkit::until;

use crate::app::*;
use crate::stage::{SECOND, Stage};

run_on!([Memory, Single, Cluster]: a_forgotten_eviction_is_reported_and_repaired, a_racing_write_or_a_maps_order_is_no_mismatch);

async fn a_forgotten_eviction_is_reported_and_repaired(stage: Stage) {
    let app = stage.app_with(|builder| builder.audit(0.5).lease(SECOND).log_keys(true)).await;
    until("it is cached", async || find(&app, 1).await.is_ok() && app.cache.stats().hits > 0).await;
    app.update(1, 2);
    until("the audit has reported", async || find(&app, 1).await.is_ok() && app.cache.stats().audit_mismatches > 0)
        .await;
    let log = stage.log();
    assert!(log.contains("out of date") && log.contains("app::find") && log.contains("key=user:1"), "{log}");
    for _ in 0..20 {
        assert_eq!(find(&app, 1).await, Ok(Some(2)));
    }
}

async fn a_racing_write_or_a_maps_order_is_no_mismatch(stage: Stage) {
    #[cacheable(key = "map", cache = app.cache)]
    async fn map(app: &App) -> HashMap<u8, f32> {
        (0..50).map(|number| (number, f32::NAN)).collect()
    }
    let app = stage.app_with(|builder| builder.audit(1.0).lease(3 * SECOND).log_keys(true)).await;
    for _ in 0..2 {
        assert_eq!((map(&app).await.len(), find(&app, 1).await, find(&app, 2).await), (50, Ok(Some(1)), Ok(Some(1))));
    }
    // The audit comes between the commit and the eviction.
    app.update(1, 2);
    find(&app, 1).await.unwrap();
    app.cache.evict("user:1").await.unwrap();
    find(&app, 1).await.unwrap();
    // A later, real mismatch shows that the earlier verdicts are in.
    app.update(2, 2);
    find(&app, 2).await.unwrap();
    until("the real one is reported", async || {
        stage.logged("key=user:2") == 1 && app.cache.stats().audit_mismatches > 0
    })
    .await;
    assert_eq!((app.cache.stats().audit_mismatches, app.cache.stats().function("map").audits), (1, 1));
}
