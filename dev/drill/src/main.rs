//! The drills, each on loopback servers of its own. Run them through `scripts/drill`. `docs/internals/drill.md` describes them.

mod auto;
mod bus;
mod follow;
mod outage;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Checks the cache's promises with several processes, under faults.
#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true)]
struct Arguments {
    #[command(flatten)]
    plan: testkit::drill::Plan,
    #[command(subcommand)]
    other: Option<Other>,
}

#[derive(Subcommand)]
enum Other {
    /// Checks that functions with `reads` follow plain SQL.
    Follow(follow::Plan),
    /// Checks and measures `reads = auto`.
    #[command(subcommand)]
    Auto(auto::Task),
    /// Takes Redis away under load, and fails if memory, tasks or connections still grow at the end.
    Outage(outage::Arguments),
    /// Measures what one process costs a Cluster's bus.
    Bus,
}

fn main() -> anyhow::Result<ExitCode> {
    let Arguments { plan, other } = Arguments::parse();
    match other {
        Some(Other::Follow(plan)) => follow::run(&plan),
        Some(Other::Auto(task)) => auto::run(task),
        Some(Other::Outage(arguments)) => Ok(outage::run(arguments)?),
        Some(Other::Bus) => Ok(bus::run().map(|()| ExitCode::SUCCESS)?),
        None => {
            let verdict = testkit::drill::run(&plan);
            println!("{verdict}");
            Ok(if verdict.is_clean() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
        }
    }
}
