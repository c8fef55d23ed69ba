//! Random ids. They do not come from `fastrand`'s own generator, which an application may seed alike in every process.

use std::cell::RefCell;
use std::hash::{BuildHasher, RandomState};

thread_local! {
    /// A simulation seeds it.
    pub(crate) static IDS: RefCell<fastrand::Rng> = RefCell::new(fastrand::Rng::with_seed(RandomState::new().hash_one(())));
}

pub(crate) fn nonce() -> u64 {
    IDS.with_borrow_mut(|ids| ids.u64(..))
}

/// 16 hex digits.
pub(crate) fn token() -> String {
    format!("{:016x}", nonce())
}
