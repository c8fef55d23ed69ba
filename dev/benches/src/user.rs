//! The value that every contender caches.

use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

static LOADS: AtomicU64 = AtomicU64::new(0);

/// About 200 bytes as MessagePack with field names.
#[derive(Clone, Serialize, Deserialize)]
pub struct User {
    pub id: u64,
    pub name: String,
    pub email: String,
    pub about: String,
    pub is_active: bool,
}

pub fn load(id: u64) -> User {
    LOADS.fetch_add(1, Ordering::Relaxed);
    User {
        id,
        name: format!("User {id:08}"),
        email: format!("{id:08}@example.com"),
        about: "x".repeat(125),
        is_active: true,
    }
}

pub fn loads() -> u64 {
    LOADS.load(Ordering::Relaxed)
}
