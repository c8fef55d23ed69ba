//! What the tests, the drill and the examples share: real servers on free loopback ports, a proxy that
//! misbehaves, and application processes to command.

pub mod drill;
pub mod file_db;
pub mod gateway;
pub mod pool;
pub mod postgres;
pub mod process;
pub mod proxy;
pub mod server;
pub mod topology;
pub mod trace;
pub mod worker;

use std::time::{Duration, Instant};

/// Far beyond anything that a test waits for, so that only a fault reaches it.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Blocks until `probe` gives something.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Yields until `probe` is true.
pub async fn until(what: &str, mut probe: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !probe().await {
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}
