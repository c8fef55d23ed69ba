//! Sequences of keys: recorded, or made up.

use std::error::Error;
use std::io::Read;
use std::path::Path;

/// Reads a run of big-endian 32-bit keys, which may be compressed with xz.
pub fn read(path: &Path) -> Result<Vec<i32>, String> {
    let read = || -> Result<Vec<i32>, Box<dyn Error>> {
        let mut bytes = std::fs::read(path)?;
        if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("xz")) {
            let packed = std::mem::take(&mut bytes);
            lzma_rust2::XzReader::new(&packed[..], true).read_to_end(&mut bytes)?;
        }
        let is_text = bytes.iter().all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace());
        match bytes.as_chunks() {
            (keys, []) if !is_text => Ok(keys.iter().copied().map(i32::from_be_bytes).collect()),
            _ => Err("expected a run of big-endian 32-bit keys".into()),
        }
    };
    read().map_err(|error| format!("{path:?}: {error}"))
}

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
