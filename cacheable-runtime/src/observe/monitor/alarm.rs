//! Telling a fast fall in hit rate from a cold start, and from noise.

use std::collections::VecDeque;

use super::Traffic;
use crate::observe::stats::Counts;

/// Seconds of history that make up the usual rate, and the fewest that it can be told from.
const HISTORY: usize = 30;
const LEAST_HISTORY: usize = 5;
/// A second with fewer calls says too little, and is added to the next.
const LEAST_CALLS: u64 = 50;
/// One bad second can be a burst of new keys.
const BAD_SECONDS: u32 = 2;

/// This process's hit rate has fallen fast.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Alarm {
    /// The median of the last half minute.
    pub usual_hit_rate: f64,
    /// In the last second.
    pub hit_rate: f64,
    /// The most-missed keys, and the callers behind the misses.
    pub traffic: Traffic,
}

#[derive(Default)]
pub(super) struct Detector {
    counted: Counts,
    rates: VecDeque<f64>,
    bad_seconds: u32,
}

impl Detector {
    /// Takes the totals once a second. Gives the usual and the current rate once for each fall.
    pub fn observe(&mut self, totals: Counts, least_fall: f64) -> Option<(f64, f64)> {
        let second = totals.combine(self.counted, u64::saturating_sub);
        if second.calls() < LEAST_CALLS {
            return None;
        }
        self.counted = totals;
        let mut history = Vec::from(self.rates.clone());
        history.sort_by(f64::total_cmp);
        let (usual, rate) = (history.get(history.len() / 2).copied().unwrap_or_default(), second.hit_rate());
        let noise = 3.0 * (usual * (1.0 - usual) / second.calls() as f64).sqrt();
        let is_bad = history.len() >= LEAST_HISTORY && usual - rate >= least_fall.max(noise);
        self.bad_seconds = if is_bad { self.bad_seconds + 1 } else { 0 };
        // A fall that lasts becomes the usual rate, which rearms the alarm.
        if self.rates.len() == HISTORY {
            self.rates.pop_front();
        }
        self.rates.push_back(rate);
        (self.bad_seconds == BAD_SECONDS).then_some((usual, rate))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds in which the alarm fires, when each call hits with the second's probability.
    fn alarms(calls_per_second: u64, rates: impl Iterator<Item = f64>) -> Vec<usize> {
        let (mut detector, mut totals, mut random) =
            (Detector::default(), Counts::default(), fastrand::Rng::with_seed(4));
        let mut fires = |rate: &f64| {
            let hits = (0..calls_per_second).filter(|_| random.f64() < *rate).count() as u64;
            totals.hits += hits;
            totals.misses += calls_per_second - hits;
            detector.observe(totals, 0.2).is_some()
        };
        rates.enumerate().filter(|(_, rate)| fires(rate)).map(|(second, _)| second).collect()
    }

    #[test]
    fn an_hour_of_steady_traffic_raises_none() {
        for calls in [3, 50, 1000] {
            for rate in [0.3, 0.5, 0.9, 1.0] {
                assert_eq!(alarms(calls, std::iter::repeat_n(rate, 3600)), [0_usize; 0], "{calls} {rate}");
            }
        }
    }

    #[test]
    fn a_cold_start_raises_none_even_if_it_opens_with_a_stampede() {
        let warming = (0..120).map(|second| 1.0 - 0.95_f64.powi(second));
        assert_eq!(alarms(1000, [0.99].into_iter().chain(warming)), [0_usize; 0]);
    }

    #[test]
    fn each_fall_raises_one_in_its_second_second() {
        let stretches = [(0.95, 40), (0.3, 10), (0.95, 40), (0.3, 100)];
        assert_eq!(
            alarms(1000, stretches.into_iter().flat_map(|(rate, seconds)| std::iter::repeat_n(rate, seconds))),
            [41, 91]
        );
    }
}
