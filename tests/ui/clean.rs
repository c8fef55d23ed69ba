#![allow(clippy::missing_errors_doc, clippy::unused_async, reason = "these are about the functions themselves")]

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use cacheable_runtime::{cache_evict, cache_put, cacheable, cacheable_batch};

#[cacheable(key = "user:<id>", local = "1m", on_overload = |_| Ok(None))]
pub async fn find(id: u64) -> std::io::Result<Option<Arc<u64>>> {
    if id == 0 {
        return Ok(None); // covered
    }
    Ok(Some(Arc::new(id))) // covered
}

#[cacheable(key = "name:<name>", fallback = "1h", background = true, ttl = |_| Duration::from_secs(1))]
pub async fn length(name: &str) -> usize {
    name.len() // covered
}

#[cacheable_batch(each = id in ids, key = "user:<id>")]
pub async fn many(ids: &[u64]) -> BTreeMap<u64, u64> {
    ids.iter().map(|&id| (id, id)).collect() // covered
}

#[cache_put(key = "user:<id>", detach = true)]
pub async fn put(id: u64) -> u64 {
    id + 1 // covered
}

pub struct Pool(u64);

#[cacheable(key = "count")]
pub async fn count(pool: &Pool, _spare: &mut Pool) -> u64 {
    pool.0 // covered
}

#[cache_evict(key = "user:<result>", tags = "users")]
pub async fn create(id: u64) -> u64 {
    id + 1 // covered
}
