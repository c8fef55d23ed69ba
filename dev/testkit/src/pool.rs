//! Clusters take seconds to form, so a test that injects no fault leaves its Cluster to the next.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::topology::{Kind, Topology};

type Idle = Mutex<Vec<Topology>>;

/// Weak, so that the servers end with the last test.
static IDLE: Mutex<Weak<Idle>> = Mutex::new(Weak::new());

/// A topology that one test has to itself. Borrowing it mutably, as a kill or a freeze must, counts as a fault.
pub struct Lent {
    topology: Topology,
    has_fault: bool,
    returned: Arc<Mutex<Option<Topology>>>,
}

/// The test must have ended all its caches when it returns.
pub fn with_topology(kind: Kind, test: impl FnOnce(Lent)) {
    let idle = {
        let mut shared = IDLE.lock();
        let idle = shared.upgrade().unwrap_or_default();
        *shared = Arc::downgrade(&idle);
        idle
    };
    let used = if kind == Kind::Cluster { idle.lock().pop() } else { None };
    let topology = used.inspect(wipe).unwrap_or_else(|| Topology::start(kind));
    topology.servers.iter().for_each(|server| server.is_altered.store(false, Ordering::Relaxed));
    let returned = Arc::default();
    test(Lent { topology, has_fault: false, returned: Arc::clone(&returned) });
    idle.lock().extend(returned.lock().take());
}

fn wipe(topology: &Topology) {
    for server in &topology.servers {
        for command in ["CLIENT KILL TYPE normal", "CLIENT KILL TYPE pubsub", "FLUSHALL", "CONFIG RESETSTAT"] {
            server.run::<()>(command);
        }
    }
}

impl Deref for Lent {
    type Target = Topology;

    fn deref(&self) -> &Topology {
        &self.topology
    }
}

impl DerefMut for Lent {
    fn deref_mut(&mut self) -> &mut Topology {
        self.has_fault = true;
        &mut self.topology
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        let is_altered = self.topology.servers.iter().any(|server| server.is_altered.load(Ordering::Relaxed));
        if self.topology.kind == Kind::Cluster && !self.has_fault && !is_altered {
            *self.returned.lock() = Some(std::mem::replace(&mut self.topology, Topology::start(Kind::Memory)));
        }
    }
}
