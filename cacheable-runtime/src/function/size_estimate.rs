//! How large a function's entries are likely to be. Redis cannot say before a read, so this is learnt from earlier ones.

use std::sync::atomic::{AtomicUsize, Ordering};

/// The largest recent entry, in KiB. So small entries never write to it, and threads share its cache line.
pub(crate) struct SizeEstimate(AtomicUsize);

impl SizeEstimate {
    pub const fn new() -> Self {
        Self(AtomicUsize::new(0))
    }

    pub fn bytes(&self) -> usize {
        self.0.load(Ordering::Relaxed) << 10
    }

    /// It rises at once, and falls by an eighth for each smaller entry.
    pub fn observe(&self, bytes: usize) {
        let old = self.0.load(Ordering::Relaxed);
        let new = (bytes >> 10).max(old - old.div_ceil(8));
        if new != old {
            self.0.store(new, Ordering::Relaxed);
        }
    }
}
