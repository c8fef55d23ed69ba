//! Compares this tree's hits with those of an earlier commit. `docs/internals/performance.md` gives the method.
//!
//! The program is built against both trees. One copy starts Redis and a worker of each build, and lets them take turns.

mod hits;
#[path = "../../src/rounds.rs"]
mod rounds;
#[path = "../../src/user.rs"]
mod user;

use std::cell::RefCell;
use std::error::Error;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use self::hits::{CASES, Worker};
use self::rounds::{alternate, row, table};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

fn main() -> Outcome {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["work", url, prefix] => work(url, prefix),
        ["compare", commit, program, rounds] => compare(commit, program.as_ref(), rounds.parse()?),
        _ => Err("run this through `scripts/bench --against <commit>`".into()),
    }
}

/// Reads the number of a case from each line, and answers with its rate.
fn work(url: &str, prefix: &str) -> Outcome {
    let worker = Worker::start(url, prefix)?;
    for line in io::stdin().lines() {
        let (_, measure) = CASES.get(line?.parse::<usize>()?).ok_or("no such case")?;
        println!("{}", measure(&worker));
    }
    Ok(())
}

fn compare(commit: &str, earlier: &Path, rounds: usize) -> Outcome {
    let (_redis, url) = start_redis()?;
    // The prefixes have one length, so that both builds send as many bytes.
    let start = |program: &Path, prefix| Process::start(Command::new(program).args(["work", &url, prefix]));
    let workers = [start(&std::env::current_exe()?, "new")?, start(earlier, "old")?].map(RefCell::new);

    let note =
        format!("Our rate over that of {commit}: the median of {rounds} rounds, with the lowest and the highest.");
    print!("{}", table("Hits against an earlier commit", &note, &["Case", "Ours, thousand/s", "Ratio"]));
    for (case, (name, _)) in CASES.iter().enumerate() {
        let [ours, theirs] = workers.each_ref().map(|worker| move || worker.borrow_mut().ask(case));
        // A round that does not count, to warm the processor's caches.
        ours().and(theirs())?;
        let rates = alternate(rounds, &[&ours, &theirs]).into_iter().map(|rates| rates.into_iter().collect());
        print!("{}", row(name, &rates.collect::<Outcome<Vec<_>>>()?, 1e3));
    }
    Ok(())
}

/// Also gives its URL.
fn start_redis() -> Outcome<(Process, String)> {
    let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let mut command = Command::new(std::env::var_os("REDIS_SERVER").unwrap_or_else(|| "redis-server".into()));
    command.args(["--bind", "127.0.0.1", "--port", &address.port().to_string(), "--save", "", "--loglevel", "warning"]);
    let mut redis = Process::start(&mut command)?;
    while TcpStream::connect(address).is_err() {
        if let Some(status) = redis.0.try_wait()? {
            return Err(format!("Redis has ended: {status}").into());
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok((redis, format!("redis://{address}")))
}

/// Dropping it ends the process.
struct Process(Child);

impl Process {
    fn start(command: &mut Command) -> io::Result<Self> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().map(Self)
    }

    fn ask(&mut self, case: usize) -> Outcome<f64> {
        let Child { stdin: Some(input), stdout: Some(output), .. } = &mut self.0 else {
            return Err("the worker has no pipes".into());
        };
        writeln!(input, "{case}")?;
        Ok(BufReader::new(output).lines().next().ok_or("a worker has ended")??.parse()?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
