//! The roles and settings under which this process's pools run their statements.
//!
//! They can change between two deploys, and no row or definition shows that. So each derived entry has a token for the
//! set-up that it was loaded under, and a process uses the entry only if one of its pools has the same.

use std::sync::{Arc, Weak};

use parking_lot::RwLock;

static OF_POOLS: RwLock<Vec<Weak<str>>> = RwLock::new(Vec::new());

/// It counts as this process's for as long as the result is kept.
#[cfg(feature = "postgres")]
pub(crate) fn register(settings: &[String]) -> Arc<str> {
    let name: Arc<str> = format!("{:032x}", xxhash_rust::xxh3::xxh3_128(settings.join("\0").as_bytes())).into();
    let mut all = OF_POOLS.write();
    all.retain(|other| other.strong_count() > 0);
    all.push(Arc::downgrade(&name));
    name
}

pub(super) fn is_in_use(name: &str) -> bool {
    OF_POOLS.read().iter().filter_map(Weak::upgrade).any(|known: Arc<str>| *known == *name)
}
