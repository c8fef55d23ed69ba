//! Made-up traffic.

/// Draws ranks from 0, with the frequency of rank `r` in proportion to `1 / (r + 1)`.
pub fn zipf(keys: usize, calls: usize, seed: u64) -> Vec<u32> {
    let sums = (1..=keys).scan(0.0, |sum, rank| {
        *sum += 1.0 / rank as f64;
        Some(*sum)
    });
    let (sums, mut random): (Vec<f64>, _) = (sums.collect(), fastrand::Rng::with_seed(seed));
    let draws = std::iter::repeat_with(|| random.f64() * sums[keys - 1]);
    draws.map(|draw| sums.partition_point(|&sum| sum < draw) as u32).take(calls).collect()
}
