//! Alternating rounds, and their medians.

use std::fmt;

/// Measures each contender once a round, starting with another each time. Gives each one's results.
pub fn alternate<T>(rounds: usize, contenders: &[&dyn Fn() -> T]) -> Vec<Vec<T>> {
    let mut results: Vec<Vec<T>> = contenders.iter().map(|_| Vec::new()).collect();
    for round in 0..rounds {
        for turn in 0..contenders.len() {
            let index = (round + turn) % contenders.len();
            results[index].push(contenders[index]());
        }
    }
    results
}

#[derive(Clone, Copy)]
pub struct Spread {
    pub lowest: f64,
    pub median: f64,
    pub highest: f64,
}

impl Spread {
    pub fn of(values: &[f64]) -> Self {
        let mut values = values.to_vec();
        values.sort_by(f64::total_cmp);
        Self { lowest: values[0], median: values[values.len() / 2], highest: values[values.len() - 1] }
    }

    /// Round by round, so that the machine's moods cancel out.
    pub fn ratio(ours: &[f64], theirs: &[f64]) -> Self {
        Self::of(&ours.iter().zip(theirs).map(|(ours, theirs)| ours / theirs).collect::<Vec<_>>())
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "**{:.2}x** ({:.2}–{:.2})", self.median, self.lowest, self.highest)
    }
}

pub fn median(values: &[f64]) -> f64 {
    Spread::of(values).median
}

/// The head of a Markdown table, under its heading.
pub fn table(title: &str, note: &str, columns: &[&str]) -> String {
    format!("## {title}\n\n{note}\n\n| {} |\n|---|{}\n", columns.join(" | "), "--:|".repeat(columns.len() - 1))
}

/// A row of our rate, and its ratio to each of the others.
pub fn row(case: &str, rates: &[Vec<f64>], unit: f64) -> String {
    let ratios: String = rates[1..].iter().map(|theirs| format!(" {} |", Spread::ratio(&rates[0], theirs))).collect();
    format!("| {case} | {:.1} |{ratios}\n", median(&rates[0]) / unit)
}
