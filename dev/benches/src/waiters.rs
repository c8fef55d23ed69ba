//! How soon the last of a thousand waiters has its value.

use std::time::{Duration, SystemTime};

use cacheable_runtime::{Error, cacheable};
use futures_util::future::join_all;
use testkit::process::Process;

use crate::rounds::Spread;
use crate::user::{User, load, loads};
use crate::{Bench, builder};

const BODY: Duration = Duration::from_millis(200);

#[cacheable(key = "slow:<id>", sync = true)]
async fn slow(id: u64) -> User {
    tokio::time::sleep(BODY).await;
    load(id)
}

/// Takes a key a line, and answers with the time at which its last waiter returned, and its loads so far.
pub async fn child(url: &str) -> Result<(), Error> {
    builder(url, "waiters").build().await?.install()?;
    println!("null");
    for id in std::io::stdin().lines().map_while(|line| line.ok()?.parse::<u64>().ok()) {
        join_all((0..250).map(|_| tokio::spawn(slow(id)))).await;
        println!("[{}, {}]", now(), loads());
    }
    Ok(())
}

/// Seconds on a clock that processes share.
fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

pub fn measure(bench: &Bench) -> String {
    let mut children: Vec<Process> = (0..4).map(|_| bench.child("waiters")).collect();
    children.iter_mut().for_each(Process::receive::<()>);
    let round = |round: u64| {
        let started = now();
        children.iter_mut().for_each(|child| child.send(&round));
        let answers: Vec<(f64, u64)> = children.iter_mut().map(Process::receive).collect();
        assert_eq!(answers.iter().map(|answer| answer.1).sum::<u64>(), round, "one load a key");
        answers.iter().map(|answer| answer.0 - started).fold(0.0, f64::max) / BODY.as_secs_f64()
    };
    let ratios: Vec<f64> = (1..=bench.rounds as u64).map(round).collect();
    format!(
        "## Waiters\n\nFour processes of 250 tasks miss one key whose body takes 200 ms. From the first call to the \
         last return takes {} of that.\n",
        Spread::of(&ratios)
    )
}
