//! Snapshots of the counters.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::follow::status::DependencyCounts;
use crate::function::{Count, Function, Reason, Registry, is_named};

macro_rules! counts {
    ($(#[doc = $doc:literal] $field:ident = $($count:ident),+;)*) => {
        /// Counts since the cache was built. Each call that uses the cache is one of `hits`, `misses`,
        /// `filtered` and `shed`, and so is each id of a batch.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(default)]
        #[non_exhaustive]
        pub struct Counts {
            $(#[doc = $doc] pub $field: u64,)*
        }

        impl Counts {
            fn of(function: &Function) -> Self {
                Self { $($field: 0 $(+ function.total(Count::$count))+,)* }
            }

            pub(crate) fn combine(self, other: Self, operation: fn(u64, u64) -> u64) -> Self {
                Self { $($field: operation(self.$field, other.$field),)* }
            }

            /// Each one's name, description and value.
            #[cfg(feature = "metrics")]
            pub(super) fn as_metrics(&self) -> impl Iterator<Item = (&'static str, &'static str, u64)> {
                [$((concat!("cacheable_", stringify!($field), "_total"), $doc.trim(), self.$field),)*].into_iter()
            }
        }
    };
}

counts! {
    /// Calls answered without a load of their own, a stored `None` included.
    hits = Hits, InstantHits;
    /// Hits from this process's memory.
    local_hits = Local, InstantHits;
    /// Hits that waited for another call's load.
    shared_hits = Shared;
    /// Hits on a backup, or on an entry whose refresh is left to someone else.
    stale_hits = Stale;
    /// Calls that ran the body and waited for it.
    misses = Misses;
    /// Calls that a filter answered with `None`.
    filtered = Filtered;
    /// Calls that `on_overload` answered.
    shed = Shed;
    /// Calls that ran the body because the cache could not know that an answer is right, such as those in a transaction.
    bypassed = Bypassed;
    /// Runs of the body, background reloads and audits included.
    loads = Loads;
    /// Loads that returned an error.
    load_errors = Errors;
    /// Loads that ran because waiting or Redis failed, or because caching was turned off.
    unlocked_loads = Unlocked;
    /// Entries that were garbage, or of another type or version.
    unreadable = Unreadable;
    /// Values that would not read back the same, or that were past a limit.
    unstorable = Unstorable;
    /// Writes that could not name all that they had to evict, such as one that was dropped before its `<result>`.
    lost_evictions = LostEvictions;
    /// Writes that named no tenant, and so evicted their keys and tags in every namespace.
    wide_evictions = WideEvictions;
    /// Writes in a transaction with no `deferred`, whose entries were then short-lived for `max_hold`.
    held_evictions = HeldEvictions;
    /// Hits that were compared with the body's answer.
    audits = Audits;
    /// Audits that found an entry out of date.
    audit_mismatches = Mismatches;
}

impl Counts {
    /// All calls that used the cache.
    pub fn calls(&self) -> u64 {
        [self.hits, self.misses, self.filtered, self.shed].into_iter().fold(0, u64::saturating_add)
    }

    /// Hits over calls, or zero before the first call.
    pub fn hit_rate(&self) -> f64 {
        self.hits as f64 / self.calls().max(1) as f64
    }
}

/// The state of one cache in this process. It dereferences to the [`Counts`] of all functions together.
///
/// ```
/// let stats = cacheable_runtime::Cache::isolated().stats();
/// println!("hit rate {}, loads of `find`: {}", stats.hit_rate(), stats.function("find").loads);
/// ```
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Stats {
    total: Counts,
    functions: BTreeMap<String, Counts>,
    /// By function, and then by reason.
    reasons: BTreeMap<String, BTreeMap<String, u64>>,
    pub(crate) dependencies: BTreeMap<String, DependencyCounts>,
    /// Whether the breaker of Redis, or of any of its shards, is open, or a Cluster has a slot without an owner.
    pub is_degraded: bool,
    /// Whether messages from other processes are arriving.
    pub is_subscribed: bool,
    /// Whether the cache is in [`Mode::EvictOnly`](crate::Mode::EvictOnly).
    pub is_evict_only: bool,
    /// How often a breaker has opened.
    pub outages: u64,
    /// Calls that a reachable Redis refused, or did not answer in time.
    pub redis_errors: u64,
    /// Keys and tags that this process has evicted or expired.
    pub evictions: u64,
    /// Evictions that Redis did not confirm at the first try.
    pub failed_evictions: u64,
    /// Evictions and admits that wait to be replayed.
    pub pending_changes: u64,
    /// Calls that wait for room under `max_loads` or `max_unlocked_loads`.
    pub queued_loads: u64,
    /// How far the follower is behind the database, at most. `None` if this process has heard of no follower.
    pub follow_lag: Option<Duration>,
    /// The WAL that the database keeps for the follower's slot.
    pub retained_wal_bytes: u64,
    /// Whether this process is the one that follows the database.
    pub is_follower: bool,
    /// Entries in this process's memory.
    pub local_entries: u64,
    /// Their estimated size.
    pub local_bytes: u64,
}

impl Stats {
    /// The counts, without the state of the store.
    pub(crate) fn of(all: &Registry) -> Self {
        let mut functions: BTreeMap<String, Counts> = BTreeMap::new();
        let mut reasons: BTreeMap<String, BTreeMap<String, u64>> = BTreeMap::new();
        for function in all.iter() {
            let totals = Reason::ALL.iter().map(|&reason| (reason.name(), function.total_of_reason(reason)));
            for (reason, total) in totals.filter(|(_, total)| *total > 0) {
                *reasons.entry(function.name.to_owned()).or_default().entry(reason.to_owned()).or_default() += total;
            }
            let counts = functions.entry(function.name.to_owned()).or_default();
            *counts = counts.combine(Counts::of(function), u64::saturating_add);
        }
        Self { total: sum(functions.values().copied()), functions, reasons, ..Self::default() }
    }

    /// How much each count has risen, without the state of the store.
    pub(crate) fn since(&self, earlier: &Self) -> Self {
        let mut rises = Self { functions: self.functions.clone(), reasons: self.reasons.clone(), ..Self::default() };
        for (path, counts) in &mut rises.functions {
            *counts = counts.combine(earlier.functions.get(path).copied().unwrap_or_default(), u64::saturating_sub);
        }
        for (path, reason, count) in earlier.all_reasons() {
            if let Some(own) = rises.reasons.get_mut(path).and_then(|reasons| reasons.get_mut(reason)) {
                *own = own.saturating_sub(count);
            }
        }
        Self { total: sum(rises.functions.values().copied()), ..rises }
    }

    /// Why calls missed or bypassed the cache: a count for each reason that has occurred, such as `"expired"`.
    pub fn reasons(&self) -> BTreeMap<&str, u64> {
        self.sum_of_reasons(|_| true)
    }

    /// The same for the functions whose path ends in `name`.
    pub fn reasons_of(&self, name: &str) -> BTreeMap<&str, u64> {
        self.sum_of_reasons(|path| is_named(path, name))
    }

    fn sum_of_reasons(&self, is_wanted: impl Fn(&str) -> bool) -> BTreeMap<&str, u64> {
        let mut sums = BTreeMap::<&str, u64>::new();
        for (_, reason, count) in self.all_reasons().filter(|(path, _, count)| *count > 0 && is_wanted(path)) {
            let sum = sums.entry(reason).or_default();
            *sum = sum.saturating_add(count);
        }
        sums
    }

    /// Each is a function's path, a reason and a count.
    pub(super) fn all_reasons(&self) -> impl Iterator<Item = (&str, &str, u64)> {
        self.reasons.iter().flat_map(|(path, all)| all.iter().map(move |(reason, count)| (&**path, &**reason, *count)))
    }

    /// The counts of the functions whose path ends in `name`, such as `"find"` or `"UserRepo::find"`.
    pub fn function(&self, name: &str) -> Counts {
        sum(self.functions().filter(|(path, _)| is_named(path, name)).map(|(_, counts)| counts))
    }

    /// The dependencies that have cost this process something, such as `public.users[name](id)`. The one that evicts most
    /// comes first.
    pub fn dependencies(&self) -> Vec<(&str, DependencyCounts)> {
        let mut all: Vec<_> = self.dependencies.iter().map(|(name, counts)| (name.as_str(), *counts)).collect();
        all.sort_by_key(|(_, counts)| std::cmp::Reverse((counts.evictions, counts.refused_stores)));
        all
    }

    /// Each function that has been called, by its path.
    pub fn functions(&self) -> impl Iterator<Item = (&str, Counts)> {
        self.functions.iter().map(|(path, counts)| (path.as_str(), *counts))
    }
}

impl Deref for Stats {
    type Target = Counts;

    fn deref(&self) -> &Counts {
        &self.total
    }
}

fn sum(counts: impl Iterator<Item = Counts>) -> Counts {
    counts.fold(Counts::default(), |sum, counts| sum.combine(counts, u64::saturating_add))
}
