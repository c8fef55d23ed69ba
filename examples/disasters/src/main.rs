//! Stages the three disasters against the shop, with plain cache-aside and with the cache's protections.

mod chart;
mod disaster;
mod instance;
mod report;
mod stage;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};

use self::disaster::{Disaster, RATE};
use self::instance::QUERY_TIME;
use self::stage::{INSTANCES, SAMPLE};

/// Stages three disasters on loopback, with a Redis of its own. It takes about 2 minutes, and fails if a target is missed.
#[derive(Parser)]
struct Arguments {
    /// Where to draw queries a second over time
    #[arg(long, default_value = "target/disasters.svg")]
    chart: PathBuf,
    /// The kind of caching, and the URLs of the database and of Redis.
    #[arg(long, hide = true, num_args = 3)]
    instance: Vec<String>,
}

#[tokio::main]
async fn main() -> anyhow::Result<ExitCode> {
    let arguments = Arguments::parse();
    if let [caching, database, redis] = &arguments.instance[..] {
        return instance::run(caching, database, redis).await.map(|()| ExitCode::SUCCESS);
    }
    eprintln!("{INSTANCES} instances, {RATE} requests a second, {QUERY_TIME:?} a query");
    let seconds: u64 = Disaster::ALL.iter().map(|one| one.cachings().len() as u64 * one.length().as_secs()).sum();
    let progress = ProgressBar::new(seconds * 1000 / SAMPLE.as_millis() as u64);
    progress.set_style(ProgressStyle::with_template("{wide_bar} {percent}%")?);
    let mut staged = Vec::new();
    for disaster in Disaster::ALL {
        let mut runs = Vec::new();
        for &caching in disaster.cachings() {
            progress.suspend(|| eprintln!("{}: {}", disaster.title(), caching.name()));
            runs.push(stage::run(disaster, caching, &progress).await?);
        }
        staged.push((disaster, runs));
    }
    progress.finish_and_clear();
    let has_met_targets = report::print(&staged);
    chart::draw(&staged, &arguments.chart).with_context(|| format!("cannot write {}", arguments.chart.display()))?;
    println!("\nchart: {}", arguments.chart.display());
    Ok(if has_met_targets { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
