//! The database and the clock of a simulation.

use std::collections::HashMap;

use parking_lot::Mutex;
use testkit::drill::workload::World;
use tokio::time::Instant;

pub struct VirtualWorld {
    versions: Mutex<HashMap<u64, u64>>,
    started: Instant,
    last_time: Mutex<u64>,
}

impl VirtualWorld {
    pub fn starting_now() -> Self {
        Self { versions: Mutex::default(), started: Instant::now(), last_time: Mutex::default() }
    }
}

impl World for VirtualWorld {
    fn version(&self, row: u64) -> u64 {
        self.versions.lock().get(&row).copied().unwrap_or(0)
    }

    fn commit(&self, row: u64) -> u64 {
        *self.versions.lock().entry(row).and_modify(|version| *version += 1).or_insert(1)
    }

    /// Virtual time stands still while tasks run. No two readings are equal here, so the checker sees their order.
    fn now(&self) -> u64 {
        let mut last = self.last_time.lock();
        *last = (*last + 1).max(self.started.elapsed().as_nanos() as u64);
        *last
    }
}

/// Runs on a new thread, so that nothing thread-local is left from another seed.
pub fn in_virtual_time<T: Send + 'static>(seed: u64, run: impl AsyncFnOnce() -> T + Send + 'static) -> T {
    let thread = std::thread::spawn(move || {
        fastrand::seed(seed);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        runtime.expect("a runtime").block_on(run())
    });
    thread.join().expect("a run without a panic")
}
