//! Whether a function's calls are missing, as in a cold start. Asking for the lock also looks at the entry, so such calls
//! can skip the first look, and save one round trip of three.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// A hit costs more by way of the lock, so a few misses are not enough.
const LONG_STREAK: u8 = 16;

/// The locks that a function's calls were granted in a row. It is written only when it changes, so that threads share
/// its cache line.
#[derive(Default)]
pub(crate) struct MissStreak(AtomicU8);

impl MissStreak {
    pub fn is_long(&self) -> bool {
        self.0.load(Relaxed) >= LONG_STREAK
    }

    pub fn extend(&self) {
        let length = self.0.load(Relaxed);
        if length < LONG_STREAK {
            self.0.store(length + 1, Relaxed);
        }
    }

    pub fn end(&self) {
        if self.0.load(Relaxed) != 0 {
            self.0.store(0, Relaxed);
        }
    }
}
