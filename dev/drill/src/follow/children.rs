//! The processes that the drill kills: followers, and writers that know nothing of the cache.

use std::process::Command;
use std::time::Duration;

use serde_json::Value;
use testkit::process::Process;
use testkit::topology::builder;

use super::pool::Pool;
use super::readers::{GROUPS, ROWS};

pub fn start(arguments: &[&str]) -> Process {
    Process::converse(Command::new(std::env::current_exe().expect("this program")).arg("follow").args(arguments))
}

pub fn start_follower(settings: &Value, url: &str) -> Process {
    let mut settings = settings.clone();
    settings["follow"] = url.into();
    start(&["follower", &settings.to_string()])
}

/// Answers each line with its stats, until its parent has gone.
pub async fn follow(settings: &str) -> anyhow::Result<()> {
    let cache = builder(serde_json::from_str(settings)?).build().await?;
    for _ in std::io::stdin().lines().map_while(Result::ok) {
        println!("{}", serde_json::to_string(&cache.stats())?);
    }
    Ok(())
}

/// Writes until its parent has gone.
pub async fn write(url: &str, seed: u64) {
    let parent = tokio::task::spawn_blocking(|| std::io::stdin().lines().count());
    let (pool, mut random) = (Pool::new(url, 1), fastrand::Rng::with_seed(seed));
    while !parent.is_finished() {
        let rows = match random.u8(..50) {
            0 => format!("family = {}", random.i64(..).rem_euclid(GROUPS)),
            _ => format!("id = {}", random.i64(0..ROWS)),
        };
        // The database may be down.
        let _ = pool.rows(&format!("UPDATE items SET version = version + 1 WHERE {rows}")).await;
        tokio::time::sleep(Duration::from_millis(random.u64(..60))).await;
    }
}
