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
