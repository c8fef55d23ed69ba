//! Copying the counters to the `metrics` recorder.

use super::stats::Stats;

const REASONS: &str = "cacheable_reasons_total";
const DEPENDENCY_EVICTIONS: &str = "cacheable_dependency_evictions_total";
const REFUSED_STORES: &str = "cacheable_dependency_refused_stores_total";

/// Labels are the prefix, function paths, reasons and dependencies. A key as a label would let callers make series without end.
///
/// Counters get their rise since `before`. Some recorders ignore a total, and two caches' totals would not add up.
pub(crate) fn export(stats: &Stats, before: &Stats, prefix: &str) {
    let rises = stats.since(before);
    for (function, counts) in rises.functions() {
        for (name, _, rise) in counts.as_metrics() {
            metrics::counter!(name, "cache" => prefix.to_owned(), "function" => function.to_owned()).increment(rise);
        }
    }
    for (function, reason, rise) in rises.all_reasons() {
        let labels =
            [("cache", prefix), ("function", function), ("reason", reason)].map(|(name, text)| (name, text.to_owned()));
        metrics::counter!(REASONS, &labels).increment(rise);
    }
    for (dependency, counts) in &stats.dependencies {
        let earlier = before.dependencies.get(dependency).copied().unwrap_or_default();
        let labels = [("cache", prefix.to_owned()), ("dependency", dependency.clone())];
        metrics::counter!(DEPENDENCY_EVICTIONS, &labels).increment(counts.evictions.saturating_sub(earlier.evictions));
        metrics::counter!(REFUSED_STORES, &labels)
            .increment(counts.refused_stores.saturating_sub(earlier.refused_stores));
    }
    for ((name, _, count), (.., earlier)) in totals(stats).into_iter().zip(totals(before)) {
        metrics::counter!(name, "cache" => prefix.to_owned()).increment(count.saturating_sub(earlier));
    }
    for (name, _, level) in levels(stats) {
        metrics::gauge!(name, "cache" => prefix.to_owned()).set(level as f64);
    }
    if let Some(lag) = stats.follow_lag {
        for (name, description, level) in [
            ("cacheable_follow_lag_seconds", "How far the follower is behind the database.", lag.as_secs_f64()),
            ("cacheable_retained_wal_bytes", "The WAL that is kept for the follower.", stats.retained_wal_bytes as f64),
            ("cacheable_follower", "1 in the process that follows the database.", f64::from(stats.is_follower)),
        ] {
            metrics::gauge!(name, "cache" => prefix.to_owned()).set(level);
            metrics::describe_gauge!(name, description);
        }
    }
    describe(stats);
}

/// It is repeated with each export, since the recorder may be installed after the cache.
fn describe(stats: &Stats) {
    metrics::describe_counter!(REASONS, "Calls that missed or bypassed the cache, by their reason.");
    metrics::describe_counter!(DEPENDENCY_EVICTIONS, "Rows that the follower has evicted, by their dependency.");
    metrics::describe_counter!(
        REFUSED_STORES,
        "Results that were not stored, by the dependency that changed meanwhile."
    );
    for (name, description, _) in stats.as_metrics().chain(totals(stats)) {
        metrics::describe_counter!(name, description);
    }
    for (name, description, _) in levels(stats) {
        metrics::describe_gauge!(name, description);
    }
    for (name, description) in [
        ("cacheable_load_seconds", "How long a body ran."),
        ("cacheable_wait_seconds", "How long a call waited for another call's load."),
        ("cacheable_redis_seconds", "How long Redis took to answer a pipeline."),
    ] {
        metrics::describe_histogram!(name, metrics::Unit::Seconds, description);
    }
}

/// A name, a description and a value.
type Metric = (&'static str, &'static str, u64);

fn totals(stats: &Stats) -> [Metric; 4] {
    [
        ("cacheable_outages_total", "How often a circuit breaker has opened.", stats.outages),
        ("cacheable_redis_errors_total", "Calls that a reachable Redis refused or was late for.", stats.redis_errors),
        ("cacheable_evictions_total", "Keys and tags that were evicted or expired.", stats.evictions),
        ("cacheable_failed_evictions_total", "Evictions that Redis did not confirm at once.", stats.failed_evictions),
    ]
}

fn levels(stats: &Stats) -> [Metric; 6] {
    [
        ("cacheable_degraded", "1 while Redis, or a part of it, is away.", stats.is_degraded.into()),
        ("cacheable_evict_only", "1 while the cache only evicts.", stats.is_evict_only.into()),
        ("cacheable_pending_changes", "Evictions and admits that wait to be replayed.", stats.pending_changes),
        ("cacheable_queued_loads", "Calls that wait for room under a load limit.", stats.queued_loads),
        ("cacheable_local_entries", "Entries in this process's memory.", stats.local_entries),
        ("cacheable_local_bytes", "The estimated size of the entries in this process.", stats.local_bytes),
    ]
}
