//! The drill and the benchmark of following PostgreSQL.

mod bench;
mod children;
mod derived;
mod faults;
mod pool;
mod readers;

use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;

use clap::{Args, Subcommand};
use testkit::topology::Kind;
use tokio::runtime::Runtime;

use self::faults::Stage;

#[derive(Args)]
#[group(skip)]
pub struct Plan {
    #[arg(long, value_enum, default_value = "single")]
    topology: Kind,
    /// How many faults to stage, going through each kind in turn.
    #[arg(long, default_value_t = 33)]
    faults: usize,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The readers use `reads = auto`, and also write through their pools.
    #[arg(long)]
    auto: bool,
    #[command(subcommand)]
    other: Option<Other>,
}

#[derive(Subcommand)]
enum Other {
    /// Measures the follower.
    Bench,
    #[command(hide = true)]
    Follower { settings: String },
    #[command(hide = true)]
    Writer { url: String, seed: u64 },
}

pub fn run(plan: &Plan) -> anyhow::Result<ExitCode> {
    let runtime = Runtime::new()?;
    match &plan.other {
        Some(Other::Bench) => runtime.block_on(bench::run())?,
        Some(Other::Follower { settings }) => runtime.block_on(children::follow(settings))?,
        Some(Other::Writer { url, seed }) => runtime.block_on(children::write(url, *seed)),
        None => return drill(plan, &runtime),
    }
    Ok(ExitCode::SUCCESS)
}

fn drill(plan: &Plan, runtime: &Runtime) -> anyhow::Result<ExitCode> {
    anyhow::ensure!(plan.topology != Kind::Memory, "the drill needs a Redis");
    let mut stage = Stage::new(plan.topology, plan.seed, plan.auto, runtime)?;
    for fault in faults::ALL.iter().cycle().take(plan.faults) {
        let before = stage.tally.violations.load(Relaxed);
        stage.strike(*fault);
        eprintln!("{fault:?}: {} violations", stage.tally.violations.load(Relaxed) - before);
    }
    let share_of_hits = |[reads, loads]: [u64; 2]| 1.0 - loads as f64 / reads.max(1) as f64;
    let (quiet, backfilling) = (share_of_hits(stage.quiet), share_of_hits(stage.backfilling));
    let tally = stage.finish();
    tally.examples.lock().iter().for_each(|example| println!("violation: {example}"));
    let [reads, loads, failed, barriers, violations] =
        [&tally.reads, &tally.loads, &tally.failed_reads, &tally.barriers, &tally.violations]
            .map(|count| count.load(Relaxed));
    println!("reads: {reads}\nloads: {loads}\nreads that failed with the database: {failed}");
    println!("row updates: {}\nchecks after caught_up or an own write: {barriers}", tally.row_updates());
    println!(
        "hits of other tables: {:.1}% before the backfills, {:.1}% during them",
        quiet * 100.0,
        backfilling * 100.0
    );
    println!("faults: {}\nviolations: {violations}", plan.faults);
    Ok(if violations == 0 && backfilling >= 0.95 * quiet { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
