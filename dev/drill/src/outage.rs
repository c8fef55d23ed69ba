//! Measures one outage under load: what calls lose, whether resources level off, and how soon caching resumes.

use std::convert::Infallible;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cacheable_runtime::{Cache, cache_evict, cacheable};
use clap::{Args, ValueEnum};
use parking_lot::Mutex;
use testkit::server::Server;
use testkit::until;
use tokio::time::sleep;

const TASKS: usize = 16;
const SAMPLES: u32 = 12;
const WRITE_SHARE: f32 = 0.1;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Fault {
    Freeze,
    Kill,
}

#[derive(Args)]
pub struct Arguments {
    #[arg(value_enum)]
    fault: Fault,
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u64).range(1..=86_400))]
    seconds: u64,
    #[arg(long, default_value_t = 100_000, value_parser = clap::value_parser!(u64).range(1..))]
    keys: u64,
}

#[cacheable(key = "row:<id>", sync = true, fallback = "1h")]
async fn find(id: u64) -> Result<Option<String>, Infallible> {
    Ok(Some(format!("{id:200}")))
}

#[cache_evict(key = "row:<id>")]
async fn update(id: u64) {}

#[derive(Default)]
struct Calls {
    count: u64,
    slowest: Duration,
}

async fn load(keys: u64, calls: Arc<Mutex<Calls>>) {
    loop {
        let (id, started) = (fastrand::u64(..keys), Instant::now());
        if fastrand::f32() < WRITE_SHARE {
            update(id).await;
        } else {
            assert_eq!(find(id).await, Ok(Some(format!("{id:200}"))));
        }
        let time = started.elapsed();
        {
            let mut calls = calls.lock();
            *calls = Calls { count: calls.count + 1, slowest: calls.slowest.max(time) };
        }
        sleep(Duration::from_millis(1)).await;
    }
}

/// KiB of memory, tasks, and open files.
fn resources() -> [usize; 3] {
    let memory = memory_stats::memory_stats().map_or(0, |stats| stats.physical_mem >> 10);
    let files = std::fs::read_dir("/dev/fd").map_or(0, Iterator::count);
    [memory, tokio::runtime::Handle::current().metrics().num_alive_tasks(), files]
}

#[tokio::main]
pub async fn run(Arguments { fault, seconds, keys }: Arguments) -> Result<ExitCode, cacheable_runtime::Error> {
    let mut server = Server::start();
    let cache = Cache::builder().redis(server.url()).build().await?;
    cache.install()?;
    let calls = Arc::<Mutex<Calls>>::default();
    let tasks: Vec<_> = (0..TASKS).map(|_| tokio::spawn(load(keys, Arc::clone(&calls)))).collect();
    until("the load is under way", async || calls.lock().count > 5000).await;

    match fault {
        Fault::Freeze => server.process.freeze(),
        Fault::Kill => server.process.kill(),
    }
    println!("seconds    calls  slowest ms  memory KiB  tasks  files  pending");
    let (step, mut samples) = (Duration::from_secs(seconds) / SAMPLES, Vec::new());
    for sample in 1..=SAMPLES {
        sleep(step).await;
        let (Calls { count, slowest }, [memory, tasks, files]) = (std::mem::take(&mut *calls.lock()), resources());
        let (time, slowest) = ((step * sample).as_secs_f64(), slowest.as_secs_f64() * 1000.0);
        let pending = cache.stats().pending_changes;
        println!("{time:>7.0} {count:>8} {slowest:>11.1} {memory:>11} {tasks:>6} {files:>6} {pending:>8}");
        samples.push([memory, tasks, files]);
    }

    match fault {
        Fault::Freeze => server.process.thaw(),
        Fault::Kill => server.restart(),
    }
    let returned = Instant::now();
    until("Redis holds a new entry", async || {
        let _ = find(u64::MAX).await;
        // A claim is shorter than any entry.
        server.run::<usize>(&format!("STRLEN cache:{{row:{}}}", u64::MAX)) > 33
    })
    .await;
    println!("caching resumed {:.0?} after Redis returned", returned.elapsed());
    until("all is replayed", async || cache.stats().pending_changes == 0).await;
    println!("all evictions were replayed after {:.0?}", returned.elapsed());

    let (earlier, last) = samples.split_at(samples.len() * 2 / 3);
    let highest = |samples: &[[usize; 3]], index: usize| samples.iter().map(|sample| sample[index]).max().unwrap_or(0);
    // A connection attempt may be under way in one sample and not in another.
    let is_level = (0..3).all(|index| highest(last, index) <= highest(earlier, index) * 21 / 20 + 2);
    let has_panicked = tasks.iter().any(tokio::task::JoinHandle::is_finished);
    println!("level in the last third: {is_level}; a call failed: {has_panicked}");
    Ok(if is_level && !has_panicked { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
