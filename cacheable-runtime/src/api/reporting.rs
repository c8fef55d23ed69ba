//! What is reported of a cache as a whole: its stats, the monitor's task and the export of metrics.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use crate::config::Mode;
use crate::observe::monitor::{Report, TICK};
use crate::observe::stats::Stats;
use crate::state::Components;
use crate::store::{Field, SharedMap};

pub(crate) fn stats(inner: &Components) -> Stats {
    let health = inner.store.health();
    let mut stats = Stats::of(&inner.functions);
    stats.is_degraded = health.is_degraded;
    stats.is_subscribed = health.is_subscribed;
    stats.is_evict_only = inner.switch.mode() == Mode::EvictOnly;
    stats.evictions = inner.invalidator.evictions.load(Ordering::Relaxed);
    stats.outages = health.outages;
    stats.redis_errors = health.errors;
    stats.failed_evictions = inner.invalidator.failed_evictions.load(Ordering::Relaxed);
    stats.pending_changes = inner.invalidator.pending_count() as u64;
    stats.queued_loads = inner.limiter.queue_length() as u64;
    if let Some(progress) = inner.following.progress() {
        stats.follow_lag = Some(progress.lag);
        stats.retained_wal_bytes = progress.retained_bytes;
    }
    stats.dependencies = inner.following.counts.by_name();
    stats.is_follower = inner.following.is_leader.load(Ordering::Relaxed);
    (stats.local_entries, stats.local_bytes) = inner.local.size();
    stats
}

/// Once a second: checks for an alarm, blocks floods, and tells `top`.
pub(crate) fn start_monitor(inner: &Arc<Components>) {
    let Some(mut reporter) = inner.sampler.reporter() else { return };
    if inner.sampler.auto_block().is_some() {
        inner.callers.keep_in_sync();
    }
    let process = crate::base::random::token();
    inner.tasks.repeat_at_home(inner, move |inner| {
        let mut stats = stats(&inner);
        // `top` does not show them, and they can be many.
        stats.dependencies.clear();
        let report = reporter.report(&inner.sampler, stats);
        let process = process.clone();
        async move {
            block_floods(&inner, report.interval).await;
            publish(&inner, process, &report).await;
            Some(TICK)
        }
    });
}

async fn block_floods(inner: &Components, interval: Duration) {
    let Some((per_second, time)) = inner.sampler.auto_block() else { return };
    let allowed = (f64::from(per_second) * interval.max(TICK).as_secs_f64()) as u64;
    for (caller, count) in inner.sampler.take_absences() {
        if count > allowed && inner.callers.listing(&caller).is_none() {
            let outcome = inner.callers.set(&caller, Some((crate::control::callers::Listing::Blocked, time))).await;
            tracing::warn!(%caller, count, ?outcome, "blocking a caller that looks up absent ids");
        }
    }
}

async fn publish(inner: &Components, process: String, report: &Report) {
    if let Ok(text) = serde_json::to_string(report) {
        // If this fails, the process is missing from `top`, which is true enough.
        let _ = inner.store.write_field(SharedMap::Reports, Field { name: process, ttl: TICK * 5, text }).await;
    }
}

/// Copies the counters once a second, so that a hit pays nothing for them.
#[cfg(feature = "metrics")]
pub(crate) fn start_metrics(inner: &Arc<Components>, prefix: String) {
    let mut exported = Stats::default();
    inner.tasks.repeat_at_home(inner, move |inner| {
        let stats = stats(&inner);
        crate::observe::export::export(&stats, &exported, &prefix);
        exported = stats;
        std::future::ready(Some(Duration::from_secs(1)))
    });
}
