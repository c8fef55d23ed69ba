//! The deterministic simulation. Run it through `scripts/simulate`. `docs/internals/drill.md` describes it.

mod controls;
mod faults;
mod following;
mod losses;
mod run;
mod world;

use std::process::ExitCode;

use clap::Parser;
use xxhash_rust::xxh3::Xxh3Default;

#[derive(Parser)]
#[command(name = "simulate", about = "Checks the cache's promises under faults, in virtual time.")]
struct Plan {
    /// Fixes the operations, the faults and their timing.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The least number of operations for each seed.
    #[arg(long, default_value_t = 100_000)]
    operations: u64,
    /// How many seeds to run, counting up. It stops at the first that has a violation.
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..))]
    seeds: u64,
}

fn main() -> ExitCode {
    let plan = Plan::parse();
    let (mut seeds, mut operations, mut faults, mut violations) = (0, 0, 0, 0);
    let (mut locks, mut takeovers) = (0, 0);
    let mut digest = Xxh3Default::new();
    while seeds < plan.seeds && violations == 0 {
        let seed = plan.seed.wrapping_add(seeds);
        let (verdict, history) = run::simulate(seed, plan.operations);
        verdict.examples.iter().for_each(|example| println!("violation with seed {seed}: {example}"));
        seeds += 1;
        operations += verdict.reads + verdict.writes;
        faults += verdict.faults;
        violations += verdict.violations;
        digest.update(&history.to_le_bytes());

        for findings in [
            controls::simulate(seed, plan.operations / 2),
            following::simulate(seed, plan.operations / 2),
            losses::simulate(seed, plan.operations / 10),
        ] {
            findings.violations.iter().take(5).for_each(|example| println!("violation with seed {seed}: {example}"));
            operations += findings.operations;
            faults += findings.faults;
            violations += findings.violations.len() as u64;
            locks += findings.locks;
            takeovers += findings.takeovers;
        }
    }
    println!("seeds: {seeds}\noperations: {operations}\nfaults: {faults}\nviolations: {violations}");
    println!("locks: {locks}, of which taken over from a holder: {takeovers}");
    println!("digest: {:016x}", digest.digest());
    if violations == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

#[cfg(test)]
mod tests {
    use super::run::simulate;

    #[test]
    fn no_seed_has_a_violation() {
        for seed in 1..=4 {
            let (verdict, _) = simulate(seed, 15_000);
            assert!(verdict.is_clean() && verdict.faults > 0 && verdict.writes > 100, "seed {seed}: {verdict}");
        }
    }

    #[test]
    fn a_seed_fixes_the_history() {
        let [first, again, other] = [5, 5, 6].map(|seed| simulate(seed, 8_000).1);
        assert_eq!(first, again);
        assert_ne!(first, other);
    }
}
