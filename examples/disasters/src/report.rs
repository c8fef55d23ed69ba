//! The table, and the targets that the protected runs must meet.

use std::ops::Range;
use std::time::Duration;

use crate::disaster::{Disaster, ONSET, REDIS_DIES};
use crate::instance::Caching;
use crate::stage::{Run, SAMPLE};

/// A disaster's runs, in the order of `Caching::ALL`.
pub type Staged = (Disaster, Vec<Run>);

struct Figures {
    requests: usize,
    unknown_ids: usize,
    failed: usize,
    queries: u64,
    peak_rate: f64,
    median: Duration,
    p99: Duration,
}

impl Figures {
    fn of(run: &Run, period: &Range<Duration>) -> Self {
        let requests: Vec<_> = run.requests.iter().filter(|request| period.contains(&request.due)).collect();
        let mut latencies: Vec<Duration> = requests.iter().map(|request| request.latency).collect();
        latencies.sort_unstable();
        let samples = (0..).zip(&run.queries).filter(|(number, _)| period.contains(&(SAMPLE * *number)));
        let samples: Vec<u64> = samples.map(|(_, queries)| *queries).collect();
        Self {
            requests: requests.len(),
            unknown_ids: requests.iter().filter(|request| request.is_unknown).count(),
            failed: requests.iter().filter(|request| !request.is_answered).count(),
            queries: samples.iter().sum(),
            peak_rate: samples.iter().copied().max().unwrap_or(0) as f64 / SAMPLE.as_secs_f64(),
            median: latencies[latencies.len() / 2],
            p99: latencies[latencies.len() * 99 / 100],
        }
    }
}

/// Prints a table in Markdown, then the targets. True if all were met.
pub fn print(staged: &[Staged]) -> bool {
    println!("| Disaster | Cache | Requests | Failed | Queries | Peak queries/s | Median ms | p99 ms |");
    println!("|---|---|--:|--:|--:|--:|--:|--:|");
    let mut targets = Vec::new();
    for (disaster, runs) in staged {
        // A blow on the stroke of a sample can show in the one before it.
        let (start, end) = (ONSET - SAMPLE, disaster.length());
        match disaster {
            Disaster::Flood => {
                let [_, ours] = rows("Unknown ids", runs, start..end);
                let share = 100.0 * ours.queries as f64 / ours.unknown_ids as f64;
                targets.push((share <= 1.5, format!("{share:.2}% of unknown ids reach the database; 1.5% may")));
            }
            Disaster::HotKey => {
                let ([_, ours], expiries) = (rows("Hot key", runs, start..end), disaster.blows().len() as u64);
                targets.push((ours.queries == expiries, format!("{} queries for {expiries} expiries", ours.queries)));
            }
            Disaster::Avalanche => {
                let [plain, ours] = rows("Mass expiry", runs, start..REDIS_DIES - SAMPLE);
                let share = 100.0 * ours.peak_rate / plain.peak_rate;
                targets.push((
                    share <= 10.0,
                    format!("the peak at mass expiry is {share:.1}% of cache-aside's; 10% may be"),
                ));
                let [_, ours, tolerant] = rows("Redis dead", runs, REDIS_DIES - SAMPLE..end);
                let failed = ours.failed + tolerant.failed;
                targets.push((failed == 0, format!("{failed} requests fail while Redis is dead")));
            }
        }
    }
    println!();
    for (is_met, target) in &targets {
        println!("{:<8}{target}", if *is_met { "met" } else { "MISSED" });
    }
    targets.iter().all(|(is_met, _)| *is_met)
}

/// Prints the figures of the first runs.
fn rows<const COUNT: usize>(name: &str, runs: &[Run], period: Range<Duration>) -> [Figures; COUNT] {
    let figures = std::array::from_fn(|index| Figures::of(&runs[index], &period));
    for (caching, Figures { requests, failed, queries, peak_rate, median, p99, .. }) in
        Caching::ALL.iter().zip(&figures)
    {
        let [median, p99] = [median, p99].map(|time| time.as_secs_f64() * 1000.0);
        let caching = caching.name();
        println!(
            "| {name:<11} | {caching:<13} | {requests} | {failed:>4} | {queries:>5} | {peak_rate:>4.0} | {median:>6.1} | {p99:>6.1} |"
        );
    }
    figures
}
