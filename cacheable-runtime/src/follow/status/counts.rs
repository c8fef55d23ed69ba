//! What each dependency costs the cache.

use std::collections::BTreeMap;

use foldhash::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::follow::dependency::Dependency;

/// Dependencies come and go over a follower's life, and each is a label of a metric.
const MAX_COUNTED: usize = 2000;

/// The counts of one dependency in one process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DependencyCounts {
    /// Its rows that this process has evicted as the follower. A whole table counts as one.
    pub evictions: u64,
    /// Results that were not stored, because one of its rows changed while the body ran.
    pub refused_stores: u64,
}

#[derive(Default)]
pub(crate) struct CountsByDependency(Mutex<HashMap<Dependency, DependencyCounts>>);

impl CountsByDependency {
    pub fn add_evictions(&self, dependency: &Dependency, rows: usize) {
        self.change(dependency, |counts| counts.evictions += rows as u64);
    }

    pub fn add_refused_store(&self, dependency: &Dependency) {
        self.change(dependency, |counts| counts.refused_stores += 1);
    }

    fn change(&self, dependency: &Dependency, change: impl FnOnce(&mut DependencyCounts)) {
        let mut all = self.0.lock();
        if let Some(counts) = all.get_mut(dependency) {
            change(counts);
        } else if all.len() < MAX_COUNTED {
            change(all.entry(dependency.clone()).or_default());
        }
    }

    pub fn by_name(&self) -> BTreeMap<String, DependencyCounts> {
        self.0.lock().iter().map(|(dependency, counts)| (dependency.to_string(), *counts)).collect()
    }
}
