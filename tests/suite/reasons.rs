//! Each miss and each bypass says why.

use cacheable_runtime::{Cache, Mode, cacheable, deferred, key};
use testkit::until;

use crate::stage::{SECOND, Stage};

run_on!([Memory, Single]: each_call_that_runs_its_body_has_one_reason, an_entry_that_has_expired_is_not_cold);
run_on!([Single]: redis_has_reasons_of_its_own);

#[cacheable(key = "inner:<id>", tags = "all", condition = id > 0, cache = cache)]
async fn inner(cache: &Cache, id: u8) -> u8 {
    id
}

#[cacheable(key = "outer", cache = cache)]
async fn outer(cache: &Cache) -> u8 {
    inner(cache, 2).await
}

#[cacheable(key = "inner:1", tags = "all", cache = cache)]
async fn as_text(cache: &Cache) -> String {
    String::new()
}

#[cacheable(key = "brief", ttl = "50ms", cache = cache)]
async fn brief(cache: &Cache) {}

/// Those that the call has added to its function.
async fn reasons<T>(cache: &Cache, function: &str, call: impl Future<Output = T>) -> String {
    let before = cache.stats();
    call.await;
    let (earlier, after) = (before.reasons_of(function), cache.stats());
    let rises = after
        .reasons_of(function)
        .into_iter()
        .map(|(reason, count)| reason.repeat((count - earlier.get(reason).unwrap_or(&0)) as usize));
    rises.collect()
}

async fn each_call_that_runs_its_body_has_one_reason(stage: Stage) {
    let cache = &stage.builder().build().await.unwrap();
    let of_inner = async |id| reasons(cache, "inner", inner(cache, id)).await;
    assert_eq!([of_inner(1).await, of_inner(1).await, of_inner(0).await], ["cold", "", "condition"]);
    cache.evict(&key!("inner:1")).await.unwrap();
    assert_eq!(of_inner(1).await, "key_evicted");
    cache.evict_tag(&key!("all")).await.unwrap();
    assert_eq!(of_inner(1).await, "tag_evicted");
    assert_eq!(reasons(cache, "as_text", as_text(cache)).await, "other_type");
    assert_eq!(reasons(cache, "inner", deferred(inner(cache, 1))).await, "deferred");
    outer(cache).await;
    cache.evict(&key!("inner:2")).await.unwrap();
    assert_eq!(reasons(cache, "outer", outer(cache)).await, "inner_evicted");
    cache.clear().await.unwrap();
    assert_eq!(reasons(cache, "outer", outer(cache)).await, "dropped");
    let _tenant = cache.namespace("a");
    assert_eq!(of_inner(1).await, "no_tenant");
    cache.set_mode(Mode::EvictOnly);
    assert_eq!(of_inner(1).await, "off");
}

async fn an_entry_that_has_expired_is_not_cold(stage: Stage) {
    let cache = &stage.builder().build().await.unwrap();
    until("it has missed twice", async || (brief(cache).await, cache.stats().misses).1 == 2).await;
    assert_eq!(cache.stats().reasons(), [("cold", 1), ("expired", 1)].into());
}

async fn redis_has_reasons_of_its_own(mut stage: Stage) {
    let cache = &stage.builder().redis_timeout(SECOND).build().await.unwrap();
    stage.server_mut().process.kill();
    assert_eq!(reasons(cache, "inner", inner(cache, 1)).await, "redis_failed");
}
