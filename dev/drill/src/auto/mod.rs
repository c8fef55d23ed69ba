//! The checks and the benchmark of `reads = auto`.

mod bench;
mod conduit;
mod random;

use std::process::ExitCode;

use clap::Subcommand;

#[derive(Subcommand)]
pub enum Task {
    /// Makes random queries and random writes, and fails if a write changes an answer that stays cached.
    Random {
        #[arg(long, default_value_t = 1_000_000)]
        writes: u64,
        #[arg(long, default_value_t = 1)]
        seed: u64,
    },
    /// Runs a service in the shape of RealWorld on two instances, with `auto` and with declared `reads`.
    Conduit {
        /// For each of its runs.
        #[arg(long, default_value_t = 40_000)]
        requests: usize,
        #[arg(long, default_value_t = 1)]
        seed: u64,
    },
    /// Measures the wrapper, hits, misses and commits.
    Bench,
    /// Fails if memory or the server's log grows with the number of different statements.
    Statements {
        #[arg(long, default_value_t = 100_000)]
        count: u32,
    },
    #[command(hide = true)]
    Instance { settings: String },
}

pub fn run(task: Task) -> anyhow::Result<ExitCode> {
    let is_clean = tokio::runtime::Runtime::new()?.block_on(async {
        match task {
            Task::Random { writes, seed } => random::run(writes, seed).await,
            Task::Conduit { requests, seed } => conduit::run(requests, seed),
            Task::Bench => bench::run().await.map(|()| true),
            Task::Statements { count } => bench::statements(count).await,
            Task::Instance { settings } => conduit::instance::serve(&settings).await.map(|()| true),
        }
    })?;
    Ok(if is_clean { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
