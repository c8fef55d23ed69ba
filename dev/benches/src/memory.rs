//! What entries cost in the process and in Redis.

use cacheable_runtime::{Error, cacheable};
use futures_util::{StreamExt, stream};

use crate::user::{User, load};
use crate::{Bench, builder};

const CAPACITY: u64 = 32 << 20;

#[cacheable(key = "user:<id>", sync = true, local = "30m")]
async fn find(id: u64) -> User {
    load(id)
}

fn resident_bytes() -> usize {
    memory_stats::memory_stats().expect("this process's size").physical_mem
}

/// In a process of its own, whose size shows the allocator's waste too.
pub async fn child(url: &str) -> Result<(), Error> {
    let cache = builder(url, "memory").local_capacity(CAPACITY).build().await?;
    cache.install()?;
    let read = |ids| stream::iter(ids).for_each_concurrent(64, async |id| drop(tokio::spawn(find(id)).await));
    read(0..256).await;
    let (before, stats) = (resident_bytes(), cache.stats());
    let keys = 10 * CAPACITY / (stats.local_bytes / stats.local_entries);
    read(0..keys).await;
    println!("[{}, {}, {keys}]", resident_bytes() - before, cache.stats().local_entries);
    Ok(())
}

pub fn measure(bench: &Bench) -> String {
    let used = || bench.server.info("used_memory").parse::<u64>().expect("a size");
    let before = used();
    let (growth, entries, keys): (u64, u64, u64) = bench.child("memory").receive();
    format!(
        "## Memory\n\nWith a `local_capacity` of 32 MiB and {keys} keys, ten times what fits, the resident size grows by \
         **{:.2}x** the capacity.\nA value of {} bytes takes {} bytes in the process, decoded and indexed, and {} in \
         Redis.\n",
        growth as f64 / CAPACITY as f64,
        rmp_serde::to_vec_named(&load(keys)).expect("bytes").len(),
        growth / entries,
        (used() - before) / keys,
    )
}
