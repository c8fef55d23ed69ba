//! A hundred functions, each with a row type of its own, for the benchmark to compile.
//! `--cfg annotated` caches them all, and `--cfg peer` does so with `cached`. One is cached in any case.

use serde::{Deserialize, Serialize};

#[cfg(peer)]
type Failure = cached::RedisCacheError;
#[cfg(not(peer))]
type Failure = std::io::Error;

#[cfg_attr(peer, cached::concurrent_cached(redis = true, ttl_secs = 600))]
#[cfg_attr(not(peer), cacheable_runtime::cacheable(key = "first:<id>", sync = true))]
async fn first(id: u64) -> Result<Option<u64>, Failure> {
    Ok(Some(id))
}

seq_macro::seq!(N in 0..100 {
    #(
        #[derive(Clone, Default, Serialize, Deserialize)]
        struct Row~N {
            id: u64,
            name~N: String,
        }

        #[cfg_attr(all(annotated, peer), cached::concurrent_cached(redis = true, ttl_secs = 600))]
        #[cfg_attr(all(annotated, not(peer)), cacheable_runtime::cacheable(key = "row:<id>", sync = true, version = N))]
        async fn find~N(id: u64) -> Result<Option<Row~N>, Failure> {
            Ok(Some(Row~N { id, ..Default::default() }))
        }
    )*

    #[tokio::main]
    async fn main() {
        #[cfg(not(peer))]
        cacheable_runtime::Cache::builder().in_memory().build().await.expect("a cache").install().expect("the first");
        std::hint::black_box(first(1).await.ok());
        #(std::hint::black_box(tokio::spawn(find~N(1)).await.ok());)*
    }
});
