//! Measures the cache beside its peers, on a Redis of its own. `docs/internals/performance.md` gives the method.

mod build;
mod chart;
mod costs;
mod local;
mod memory;
mod postgres;
mod remote;
mod rounds;
mod trace;
mod user;
mod waiters;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use cacheable_runtime::{Builder, Cache};
use clap::{Parser, ValueEnum};
use testkit::process::Process;
use testkit::server::Server;
use tokio::runtime::Runtime;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Section {
    Local,
    Monitor,
    Reads,
    Redis,
    Miss,
    Costs,
    Postgres,
    Cluster,
    Waiters,
    Memory,
    Trace,
    Build,
}

#[derive(Parser)]
#[command(
    name = "bench",
    about = "Measures the cache beside its peers. A full run rewrites docs/internals/benchmarks.{md,svg}."
)]
#[command(after_help = "To compare hits with an earlier commit: scripts/bench --against <commit> [--rounds <number>]")]
struct Arguments {
    /// Only these, without touching docs/
    #[arg(value_enum)]
    sections: Vec<Section>,
    /// Big-endian 32-bit keys, plain or xz, in place of a seeded Zipf trace
    #[arg(long)]
    trace: Option<PathBuf>,
    /// Rounds of each comparison
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Makes this a section's child process, with the Redis at this URL
    #[arg(long, hide = true)]
    child_of: Option<String>,
}

/// What every section works with.
pub struct Bench {
    runtime: Runtime,
    server: Server,
    rounds: usize,
    /// Installed, as an application's would be.
    cache: Cache,
}

impl Bench {
    fn child(&self, section: &str) -> Process {
        let program = std::env::current_exe().expect("this program's path");
        Process::converse(Command::new(program).args([section, "--child-of", &self.server.url()]))
    }
}

/// The measurements keep every core busy, which must not pass for an outage.
fn builder(url: &str, prefix: &str) -> Builder {
    Cache::builder().redis(url).prefix(prefix).redis_timeout(Duration::from_secs(5))
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (arguments, runtime) = (Arguments::parse(), Runtime::new()?);
    match (&arguments.child_of, &arguments.sections[..]) {
        (Some(url), [Section::Waiters]) => return Ok(runtime.block_on(waiters::child(url))?),
        (Some(url), _) => return Ok(runtime.block_on(memory::child(url))?),
        (None, _) => {}
    }
    let keys = arguments.trace.as_deref().map(testkit::trace::read).transpose()?;
    let server = Server::start();
    let cache = runtime.block_on(builder(&server.url(), "b").local_capacity(256 << 20).build())?;
    cache.install()?;
    let bench = Bench { runtime, server, rounds: arguments.rounds.into(), cache };

    let mut page = format!(
        "# Benchmarks\n\n`scripts/bench` wrote this page on {} cores with Redis {}. [Performance](performance.md) gives \
         the method.\nA ratio is our rate over the peer's: the median of {} rounds, with the lowest and the highest.\n\n\
         ![Our rate over each peer's](benchmarks.svg)\n",
        std::thread::available_parallelism()?,
        bench.server.info("redis_version"),
        bench.rounds,
    );
    let (mut bars, is_full) = (Vec::new(), arguments.sections.is_empty());
    for section in if is_full { Section::value_variants() } else { &arguments.sections } {
        eprintln!("measuring: {section:?}");
        let text = match section {
            Section::Local => local::hits(&bench, &mut bars),
            Section::Monitor => local::cost_of_monitor(&bench),
            Section::Reads => local::cost_of_reads(&bench),
            Section::Redis => remote::hits(&bench, &mut bars),
            Section::Miss => remote::misses(&bench),
            Section::Costs => costs::on_one_server(&bench),
            Section::Postgres => postgres::measure(&bench),
            Section::Cluster => costs::on_cluster(&bench),
            Section::Waiters => waiters::measure(&bench),
            Section::Memory => memory::measure(&bench),
            Section::Trace => trace::measure(&bench, arguments.trace.as_deref().zip(keys.clone())),
            Section::Build => build::measure(),
        };
        println!("{text}");
        page += &format!("\n{text}");
        bench.server.run::<()>("FLUSHALL");
    }
    if is_full {
        let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/internals");
        std::fs::write(docs.join("benchmarks.md"), page)?;
        chart::draw(&bars, &docs.join("benchmarks.svg"))?;
    }
    Ok(())
}
