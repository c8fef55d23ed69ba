//! What is global to a process: the installed cache, the allocator and the `metrics` recorder.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use cacheable_runtime::{Cache, ErrorKind, cacheable};
use futures_util::FutureExt;
use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use testkit::server::Server;
use testkit::until;
use tracing_subscriber::fmt::format::FmtSpan;

static LOADS: AtomicU32 = AtomicU32::new(0);

#[cacheable(key = "user:<id>:<name>", sync = true, local = "1h")]
async fn find(id: u64, name: &str) -> Result<Option<Arc<String>>, ()> {
    LOADS.fetch_add(1, SeqCst);
    tokio::task::yield_now().await;
    Ok(Some(Arc::new(name.to_owned())))
}

/// One test, because its steps depend on what has been installed.
#[tokio::test]
async fn an_installed_cache_serves_local_hits_without_allocating_and_exports_metrics() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_span_events(FmtSpan::NEW);
    subscriber.with_writer(Arc::new(log.reopen().unwrap())).init();
    let logged = |text: &str| std::fs::read_to_string(log.path()).unwrap().matches(text).count();
    let recorder = DebuggingRecorder::new();
    let snapshots = recorder.snapshotter();
    recorder.install().unwrap();

    assert_eq!(find(1, "Ada").await, find(1, "Ada").await);
    assert_eq!((LOADS.swap(0, SeqCst), logged("no cache is installed"), Cache::current().is_none()), (2, 1, true));

    let server = Server::start();
    let cache = Cache::builder().redis(server.url()).redis_timeout(Duration::from_secs(20)).build().await.unwrap();
    cache.install().unwrap();
    assert_eq!(Cache::isolated().install().unwrap_err().kind(), ErrorKind::AlreadyInstalled);
    let (one, other) = tokio::join!(find(1, "Ada"), find(1, "Ada"));
    assert_eq!((one, LOADS.load(SeqCst), logged("cache.load")), (other, 1, 1));
    assert!(logged("cache.wait") >= 1);

    until("a hit is local", async || {
        find(1, "Ada").await.unwrap();
        let mut hit = None;
        let allocations = allocation_counter::measure(|| hit = find(1, "Ada").now_or_never());
        assert!(hit.is_none() || allocations.count_total == 0, "{allocations:?}");
        hit.is_some()
    })
    .await;

    Cache::isolated().scope(find(1, "Ada")).await.unwrap();
    assert_eq!((LOADS.load(SeqCst), cache.stats().loads), (2, 1));

    let mut seen = Vec::new();
    until("the counters are exported", async || {
        seen.extend(snapshots.snapshot().into_vec().into_iter().map(|(key, _, _, value)| (key.key().clone(), value)));
        seen.iter().any(|(key, value)| key.name() == "cacheable_loads_total" && *value == DebugValue::Counter(1))
    })
    .await;
    for name in ["cacheable_load_seconds", "cacheable_redis_seconds", "cacheable_evictions_total"] {
        assert!(seen.iter().any(|(key, _)| key.name() == name), "{name}");
    }
    let has_description = |(_, _, description, _): &(_, _, Option<_>, _)| description.is_some();
    until("each is described", async || snapshots.snapshot().into_vec().iter().all(has_description)).await;
    let labels: std::collections::BTreeSet<_> =
        seen.iter().flat_map(|(key, _)| key.labels()).map(|label| label.value()).collect();
    assert_eq!(labels, ["cache", "cold", "installed::find"].into());
}
