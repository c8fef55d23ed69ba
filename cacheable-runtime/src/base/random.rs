//! Random ids. They do not come from `fastrand`, which an application may seed alike in every process.

use std::hash::{BuildHasher, RandomState};

pub(crate) fn nonce() -> u64 {
    RandomState::new().hash_one(())
}

/// 16 hex digits.
pub(crate) fn token() -> String {
    format!("{:016x}", nonce())
}
