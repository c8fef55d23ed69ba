//! Writes whose caller hangs up.

use std::sync::Arc;

use cacheable_runtime::{Cache, ErrorKind, cache_evict, cache_put, key};
use futures_util::FutureExt;
use testkit::until;

use crate::app::*;
use crate::stage::{SECOND, Stage};

run_on!([Memory, Single]:
    a_detached_write_finishes_and_shutdown_waits_for_it,
    a_detached_put_stores,
    a_detached_write_that_outlives_deferred_still_evicts,
    a_dropped_write_whose_key_is_unknown_is_counted_and_logged,
);
run_on!([Memory]: a_detached_write_passes_on_its_panic, shutdown_reports_a_write_that_hangs, too_many_keys_are_refused);

impl App {
    /// The load of row 0 stands for the wait for the commit's answer.
    #[cache_evict(key = "<kind>:<result>", cache = self.cache)]
    async fn create(&self, kind: &str, id: u64) -> Result<u64, Failure> {
        self.update(id, kind.len() as u32);
        self.select(0).await?;
        assert!(id > 0, "its own panic");
        Ok(id)
    }
}

/// Starts the call, and drops it while its load is held.
async fn hang_up<F: Future<Output: Send> + Send + 'static>(app: &App, call: impl FnOnce(App) -> F) -> Hold {
    let (hold, caller) = app.held(call).await;
    caller.abort();
    assert!(caller.await.is_err_and(|error| error.is_cancelled()));
    hold
}

async fn a_detached_write_finishes_and_shutdown_waits_for_it(stage: Stage) {
    let (reader, writer) = stage.two_apps().await;
    find(&reader, ABSENT).await.unwrap();
    let hold = hang_up(&writer, async |app| app.create(&String::from("user"), ABSENT).await).await;
    let mut shutdown = Box::pin(writer.cache.shutdown());
    assert!(tokio::time::timeout(SECOND / 20, &mut shutdown).await.is_err());
    drop(hold);
    shutdown.await.unwrap();
    assert_eq!((find(&reader, ABSENT).await, writer.cache.stats().lost_evictions), (Ok(Some(4)), 0));
}

async fn a_detached_put_stores(stage: Stage) {
    #[cache_put(key = "user:1", detach = true, ttl = |_| *time, unless = |version| *version == 0)]
    async fn put(app: &App, time: Arc<std::time::Duration>) -> u32 {
        app.select(time.as_secs()).await.unwrap();
        7
    }
    let app = stage.app().await;
    find(&app, 1).await.unwrap();
    drop(hang_up(&app, async |app| app.cache.scope(put(&app, Arc::new(600 * SECOND))).await).await);
    until("the put has stored", async || find(&app, 1).await == Ok(Some(7))).await;
}

async fn a_detached_write_that_outlives_deferred_still_evicts(stage: Stage) {
    let app = stage.app().await;
    find(&app, 1).await.unwrap();
    drop(hang_up(&app, async |app| app.cache.deferred(app.create("user", 1)).await).await);
    until("the key is evicted", async || find(&app, 1).await == Ok(Some(4))).await;
}

async fn a_dropped_write_whose_key_is_unknown_is_counted_and_logged(stage: Stage) {
    #[cache_evict(key = "user:<result>", detach = false, cache = app.cache)]
    async fn attached(app: &App) -> Result<u64, Failure> {
        app.select(0).await.map(|_| 1)
    }
    let app = stage.app().await;
    attached(&app).await.unwrap();
    app.set_down(true);
    attached(&app).await.unwrap_err();
    assert_eq!(app.cache.stats().lost_evictions, 0);
    let _hold = hang_up(&app, async |app| attached(&app).await).await;
    assert_eq!(app.cache.stats().function("attached").lost_evictions, 1);
    let log = stage.log();
    assert!(["::attached", "user:<result>", "detach = false"].iter().all(|text| log.contains(text)), "{log}");
}

async fn a_detached_write_passes_on_its_panic(stage: Stage) {
    let app = stage.app().await;
    let panic = std::panic::AssertUnwindSafe(app.create("user", 0)).catch_unwind().await.unwrap_err();
    assert_eq!((panic.downcast_ref(), app.cache.stats().lost_evictions), (Some(&"its own panic"), 1));
}

async fn shutdown_reports_a_write_that_hangs(stage: Stage) {
    let app = stage.app_with(|builder| builder.lease(SECOND / 10).max_hold(SECOND / 10)).await;
    let _hold = hang_up(&app, async |app| app.create("user", 1).await).await;
    assert_eq!(app.cache.shutdown().await.unwrap_err().undelivered(), ["finish a detached write"]);
}

async fn too_many_keys_are_refused(stage: Stage) {
    #[cache_evict(key = "<ids>:<ids>", cache = cache)]
    async fn pairs(cache: &Cache, ids: &[u64]) {}
    let (cache, ids) = (stage.app().await.cache, Vec::from_iter(0..1000));
    assert_eq!(cache.evict(key!("<ids>:<ids>")).await.unwrap_err().kind(), ErrorKind::Setting);
    pairs(&cache, &ids).await;
    assert_eq!((cache.stats().lost_evictions, stage.logged("over 1,000,000 keys")), (1, 1));
}
