//! Measures what one process costs a Cluster's bus. `docs/reference/operations.md` has the results.

use std::time::Duration;

use cacheable_runtime::{Cache, cacheable, key};
use testkit::topology::Topology;

const IDLE: Duration = Duration::from_secs(10);
const EVICTIONS: u64 = 1000;

#[cacheable(key = "row", local = "1h", cache = cache)]
async fn row(cache: &Cache) -> u8 {
    1
}

#[tokio::main]
pub async fn run() -> Result<(), cacheable_runtime::Error> {
    println!(
        "| Nodes | Bus messages at the start | A second, with local copies | For each eviction | Heartbeats a second |"
    );
    for nodes in [3, 6, 12] {
        let topology = Topology::cluster_of(nodes);
        let subscribes = || topology.servers.iter().map(|server| server.calls("subscribe")).sum::<u64>();
        let cache = topology.builder().build().await?;
        row(&cache).await;
        let (at_start, subscribes_at_start) = (topology.bus_messages(), subscribes());
        tokio::time::sleep(IDLE).await;
        let after_idling = topology.bus_messages();
        let heartbeats = (subscribes() - subscribes_at_start) / IDLE.as_secs();
        for id in 0..EVICTIONS {
            cache.evict(key!("other:<id>")).await?;
        }
        let idle = (after_idling - at_start) / IDLE.as_secs();
        let eviction = (topology.bus_messages() - after_idling) / EVICTIONS;
        println!("| {nodes} | {at_start} | {idle} | {eviction} | {heartbeats} |");
        cache.shutdown().await?;
    }
    Ok(())
}
