//! Four processes each replay a trace against one Redis. However they race, each key is loaded once.
//!
//! A trace is a run of big-endian 32-bit keys, and may be compressed with xz. Without one, the keys follow
//! a seeded Zipf law. Redis is that of `REDIS_URL`, or else a `redis-server` of the example's own.

use std::collections::HashSet;
use std::error::Error;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use cacheable_runtime::{Cache, cacheable};
use clap::Parser;
use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use testkit::process::Process;
use testkit::server::Server;
use testkit::trace::{self, zipf};

const PROCESSES: usize = 4;
const CALLS_AT_ONCE: usize = 64;
const CALLS_PER_REPORT: usize = 4096;

#[derive(Parser)]
#[command(name = "replay", about = "Replays a trace in four processes against one Redis.")]
struct Arguments {
    /// Big-endian 32-bit keys, plain or xz
    trace: Option<PathBuf>,
    /// Makes this one of the four processes
    #[arg(long, hide = true)]
    prefix: Option<String>,
}

static LOADS: AtomicU64 = AtomicU64::new(0);

#[cacheable(key = "product:<id>", sync = true, null_ttl = "5m", jitter = "1..5m")]
async fn product(id: i32) -> Option<String> {
    LOADS.fetch_add(1, Ordering::Relaxed);
    tokio::time::sleep(Duration::from_millis(1)).await;
    Some(format!("product {id}"))
}

async fn connect(url: &str, prefix: &str) -> Result<Cache, Box<dyn Error>> {
    // The processes keep every core busy, which must not pass for an outage.
    let cache = Cache::builder().redis(url).prefix(prefix).redis_timeout(Duration::from_secs(5)).build().await?;
    if cache.stats().is_degraded { Err("Redis is unreachable".into()) } else { Ok(cache) }
}

/// Prints the calls and the loads so far, as it goes.
async fn replay(keys: &[i32], url: &str, prefix: &str) -> Result<(), Box<dyn Error>> {
    connect(url, prefix).await?.install()?;
    let mut calls = 0;
    for keys in keys.chunks(CALLS_PER_REPORT) {
        let check = async |&id: &i32| assert_eq!(product(id).await, Some(format!("product {id}")));
        stream::iter(keys).for_each_concurrent(CALLS_AT_ONCE, check).await;
        calls += keys.len();
        println!("[{calls}, {}]", LOADS.load(Ordering::Relaxed));
    }
    Ok(())
}

async fn conduct(keys: &[i32], trace: Option<&Path>, url: &str) -> Result<(), Box<dyn Error>> {
    let prefix = format!("replay-{:08x}", fastrand::u32(..));
    let cache = connect(url, &prefix).await?;
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["--prefix", &prefix, "--"]).args(trace).env("REDIS_URL", url);
    let mut processes: Vec<Process> = (0..PROCESSES).map(|_| Process::converse(&mut command)).collect();

    let style = ProgressStyle::with_template("{bar:40} {human_pos}/{human_len} calls, {eta} left")?;
    let (bar, started) = (ProgressBar::new((keys.len() * PROCESSES) as u64).with_style(style), Instant::now());
    let (mut calls, mut loads) = (0, 0);
    for _ in keys.chunks(CALLS_PER_REPORT) {
        let reports = processes.iter_mut().map(Process::receive::<(u64, u64)>);
        (calls, loads) = reports.fold((0, 0), |sum, report| (sum.0 + report.0, sum.1 + report.1));
        bar.set_position(calls);
    }
    bar.finish_and_clear();

    println!("calls     {calls}");
    println!("keys      {}", keys.iter().collect::<HashSet<_>>().len());
    println!("loads     {loads}");
    println!("hit rate  {:.2}%", 100.0 * (calls - loads) as f64 / calls as f64);
    println!("time      {:.1?}", started.elapsed());
    Ok(cache.clear().await?)
}

async fn run(arguments: Arguments) -> Result<(), Box<dyn Error>> {
    let keys = match &arguments.trace {
        Some(path) => trace::read(path)?,
        None => zipf(20_000, 100_000, 1).into_iter().map(u32::cast_signed).collect(),
    };
    match (std::env::var("REDIS_URL").ok().filter(|url| !url.is_empty()), &arguments.prefix) {
        (Some(url), Some(prefix)) => replay(&keys, &url, prefix).await,
        (Some(url), None) => conduct(&keys, arguments.trace.as_deref(), &url).await,
        (None, _) => {
            let server = Server::start();
            conduct(&keys, arguments.trace.as_deref(), &server.url()).await
        }
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    let Err(error) = run(Arguments::parse()).await else { return ExitCode::SUCCESS };
    eprintln!("replay: {error}");
    ExitCode::FAILURE
}
