//! One run: its Redis, its instances, its traffic, and what was measured.

use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::future::try_join_all;
use indicatif::ProgressBar;
use reqwest::{Client, StatusCode};
use shop::database::SEEDED;
use testkit::process::Process;
use testkit::server::Server;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::disaster::{Disaster, RATE};
use crate::instance::Caching;

pub const INSTANCES: usize = 3;
pub const SAMPLE: Duration = Duration::from_millis(250);
/// A request with no answer by then has failed.
const PATIENCE: Duration = Duration::from_secs(5);
/// Keeps each process under the usual limit of 1,024 open files. A wait for a connection counts as latency.
const CONNECTIONS_PER_INSTANCE: usize = 250;

pub struct Request {
    pub due: Duration,
    pub is_unknown: bool,
    pub latency: Duration,
    pub is_answered: bool,
}

pub struct Run {
    pub requests: Vec<Request>,
    /// The database queries that began in each `SAMPLE`.
    pub queries: Vec<u64>,
}

struct Instance {
    _process: Process,
    url: String,
    connections: Arc<Semaphore>,
}

impl Instance {
    fn start(caching: Caching, database: &str, redis: &Server) -> anyhow::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        // The user's own CACHEABLE_* variables must not point it at another Redis.
        let mut process =
            Process::converse(command.env_clear().args(["--instance", caching.name(), database, &redis.url()]));
        let url =
            process.read_line().trim().strip_prefix("listening on ").context("an instance did not start")?.to_owned();
        Ok(Self { _process: process, url, connections: Arc::new(Semaphore::new(CONNECTIONS_PER_INSTANCE)) })
    }

    async fn queries(&self, client: &Client) -> anyhow::Result<u64> {
        let page = client.get(format!("{}/metrics", self.url)).send().await?.text().await?;
        Ok(page.lines().find_map(|line| line.strip_prefix("shop_queries_total ")).context("no count")?.parse()?)
    }
}

pub async fn run(disaster: Disaster, caching: Caching, progress: &ProgressBar) -> anyhow::Result<Run> {
    let (folder, mut redis) = (tempfile::tempdir()?, Server::start());
    let database = format!("sqlite://{}/shop?mode=rwc", folder.path().display());
    let instances = (0..INSTANCES).map(|_| Instance::start(caching, &database, &redis));
    let instances = instances.collect::<anyhow::Result<Vec<_>>>()?;
    let client = Client::builder().no_proxy().timeout(PATIENCE).build()?;

    let (ids, started) = (disaster.ids(), Instant::now());
    // On a thread of its own, so that a slow blow holds up neither traffic nor samples.
    let blows = tokio::task::spawn_blocking(move || {
        for (time, blow) in disaster.blows() {
            std::thread::sleep(time.saturating_sub(started.elapsed()));
            blow.strike(&mut redis)?;
        }
        anyhow::Ok(redis)
    });
    let (requests, queries) =
        tokio::join!(send(ids, &instances, &client, started), sample(disaster, &instances, &client, started, progress));
    blows.await??;
    Ok(Run { requests, queries: queries? })
}

async fn send(ids: Vec<i64>, instances: &[Instance], client: &Client, started: Instant) -> Vec<Request> {
    let mut requests = JoinSet::new();
    for ((number, id), instance) in (0..).zip(ids).zip(instances.iter().cycle()) {
        let due = Duration::from_secs(number) / RATE as u32;
        sleep_until(started + due).await;
        let request = client.get(format!("{}/products/{id}", instance.url));
        let (connections, is_unknown) = (Arc::clone(&instance.connections), id > SEEDED);
        requests.spawn(async move {
            let exchange = async {
                let _connection = connections.acquire().await;
                let response = request.send().await.ok()?;
                let status = response.status();
                response.bytes().await.ok().map(|_| status)
            };
            let status = timeout_at(started + due + PATIENCE, exchange).await.ok().flatten();
            let is_answered = status == Some(if is_unknown { StatusCode::NOT_FOUND } else { StatusCode::OK });
            Request { due, is_unknown, latency: (started + due).elapsed(), is_answered }
        });
    }
    requests.join_all().await
}

async fn sample(
    disaster: Disaster,
    instances: &[Instance],
    client: &Client,
    started: Instant,
    progress: &ProgressBar,
) -> anyhow::Result<Vec<u64>> {
    let mut totals: Vec<u64> = Vec::new();
    for time in (0..).map(|number| SAMPLE * number).take_while(|&time| time <= disaster.length()) {
        sleep_until(started + time).await;
        totals.push(try_join_all(instances.iter().map(|instance| instance.queries(client))).await?.iter().sum());
        progress.inc(u64::from(!time.is_zero()));
    }
    Ok(totals.windows(2).map(|pair| pair[1] - pair[0]).collect())
}
