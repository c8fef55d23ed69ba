//! The database with its replica, and what each answer and each lock is checked against.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use cacheable_runtime::LockGuard;
use futures_util::FutureExt;
use tokio::time::Instant;

pub const REPLICA_LAG: Duration = Duration::from_millis(300);

/// A tenant, and an id.
pub type Row = (u8, u8);

#[derive(Debug, Default)]
pub struct Findings {
    pub operations: u64,
    pub faults: usize,
    pub hits: u64,
    pub uncached_reads: u64,
    pub locks: u64,
    /// Locks that were granted while an earlier holder still had its guard.
    pub takeovers: u64,
    pub violations: Vec<String>,
}

#[derive(Default)]
pub struct Ledger {
    /// A row's version is its number of commits.
    commits: HashMap<Row, Vec<Instant>>,
    /// When an eviction began to bind, and the version that it was for.
    evictions: HashMap<Row, Vec<(Instant, usize)>>,
    /// For each tenant's lock: the last token, and the guards that may still exist.
    holders: HashMap<u8, (u64, Vec<Weak<LockGuard>>)>,
    pub findings: Findings,
}

impl Ledger {
    pub fn commit(&mut self, row: Row) -> usize {
        let commits = self.commits.entry(row).or_default();
        commits.push(Instant::now());
        commits.len()
    }

    pub fn read_replica(&self, row: Row) -> usize {
        let behind = REPLICA_LAG.mul_f64(fastrand::f64());
        self.commits.get(&row).map_or(0, |commits| commits.partition_point(|at| *at + behind <= Instant::now()))
    }

    pub fn note_eviction(&mut self, row: Row, version: usize, binds_from: Instant) {
        self.evictions.entry(row).or_default().push((binds_from, version));
    }

    /// The read must have every version whose eviction returned more than `allowance` before it began.
    pub fn check_read(&mut self, row: Row, version: usize, began: Instant, allowance: Duration) {
        let evictions = self.evictions.get(&row).into_iter().flatten();
        let newer = evictions.rev().find(|(at, evicted)| *at + allowance < began && *evicted > version);
        if let Some((at, evicted)) = newer {
            self.violate(format!("stale: {row:?} gave {version}, {:?} after the eviction for {evicted}", began - *at));
        }
    }

    pub fn check_lock(&mut self, tenant: u8, guard: &Arc<LockGuard>) {
        let (last, guards) = self.holders.entry(tenant).or_default();
        let has_risen = std::mem::replace(last, guard.fencing_token()) < guard.fencing_token();
        guards.retain(|earlier| earlier.strong_count() > 0);
        let is_takeover = !guards.is_empty();
        let are_told = guards.iter().filter_map(Weak::upgrade).all(|earlier| earlier.lost().now_or_never().is_some());
        guards.push(Arc::downgrade(guard));
        self.findings.locks += 1;
        self.findings.takeovers += u64::from(is_takeover);
        if !are_told {
            self.violate(format!("tenant {tenant}'s lock has two holders, and neither was told"));
        } else if !has_risen {
            self.violate(format!("the fencing token of tenant {tenant}'s lock did not rise"));
        }
    }

    pub fn violate(&mut self, text: String) {
        self.findings.violations.push(text);
    }
}
