//! When a request that a caller sent itself could leave. The connection's task is next on that caller's thread,
//! so a caller that goes on to block holds the request back, which must not pass for Redis's silence.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Assumed if the thread never returns to its scheduler.
const LONGEST_STALL: Duration = Duration::from_secs(2);

pub(super) struct Departure(Mutex<Instant>);

impl Departure {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new(Instant::now())))
    }

    /// Moves the time on to when this thread has run the tasks that are ready, which is when Tokio ends a yield.
    pub fn expect(self: &Arc<Self>) {
        *self.0.lock() = Instant::now() + LONGEST_STALL;
        let _ = pin!(tokio::task::yield_now()).poll(&mut Context::from_waker(&Waker::from(Arc::clone(self))));
    }

    /// In the future while the thread is held.
    pub fn time(&self) -> Instant {
        *self.0.lock()
    }
}

impl Wake for Departure {
    fn wake(self: Arc<Self>) {
        *self.0.lock() = Instant::now();
    }
}
