//! Overload, in simulated time. The runs are as long and as heavy as real ones, and do not depend on the machine.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use cacheable_runtime::__private::simulation::{Network, Process};
use cacheable_runtime::{Cache, cacheable};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

const fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

struct App {
    cache: Cache,
    process: Process,
    body_time: Duration,
    started: AtomicUsize,
    finished: AtomicUsize,
}

impl App {
    async fn start(network: &Network, body_time: Duration) -> Arc<Self> {
        let process = Process::start(network);
        let cache = Cache::builder().simulated(&process).await;
        Arc::new(Self { cache, process, body_time, started: 0.into(), finished: 0.into() })
    }

    async fn fleet(processes: usize, body_time: Duration) -> Vec<Arc<Self>> {
        let network = Network::start(1, 1);
        let mut apps = Vec::new();
        for _ in 0..processes {
            apps.push(Self::start(&network, body_time).await);
        }
        apps
    }

    async fn select(&self, id: u64) -> u64 {
        self.started.fetch_add(1, SeqCst);
        sleep(self.body_time).await;
        self.finished.fetch_add(1, SeqCst);
        id
    }
}

#[cacheable(key = "row:<id>", sync = true, cache = app.cache)]
async fn find(app: &App, id: u64) -> u64 {
    app.select(id).await
}

#[cacheable(key = "row:<id>", sync = true, max_loads = 16, cache = app.cache)]
async fn find_limited(app: &App, id: u64) -> u64 {
    app.select(id).await
}

/// 1,000 requests a second on 5,000 keys, whose callers give up after 500 ms. Gives each second's successes.
async fn traffic<Call>(seconds: usize, call: impl Fn(u64) -> Call) -> Vec<usize>
where
    Call: Future<Output = u64> + Send + 'static,
{
    let mut random = fastrand::Rng::with_seed(7);
    let mut requests = JoinSet::new();
    for request in 0..seconds * 1000 {
        let answer = timeout(millis(500), call(random.u64(..5000)));
        requests.spawn(async move { (request / 1000, answer.await.is_ok()) });
        sleep(millis(1)).await;
    }
    let mut successes = vec![0; seconds];
    for (second, has_succeeded) in requests.join_all().await {
        successes[second] += usize::from(has_succeeded);
    }
    successes
}

#[tokio::test(start_paused = true)]
async fn an_empty_cache_refills_though_callers_give_up() {
    let app = App::start(&Network::start(1, 1), millis(50)).await;
    let successes = traffic(19, |id| {
        let app = app.clone();
        async move { find_limited(&app, id).await }
    })
    .await;
    // 16 permits load 320 keys a second, and so all of them in 16 s.
    println!("successes in each second: {successes:?}");
    assert!(successes[16..].iter().all(|&count| count >= 950));
    assert_eq!(app.cache.stats().queued_loads, 0);
}

#[tokio::test(start_paused = true)]
async fn permits_do_useful_work_through_an_outage() {
    let app = App::start(&Network::start(1, 1), millis(50)).await;
    app.process.cut(0, millis(60_000));
    let requests = traffic(10, |id| {
        let app = app.clone();
        async move { find(&app, id).await }
    });
    let queue_length = async {
        sleep(millis(5000)).await;
        app.cache.stats().queued_loads
    };
    let (_, queue_length) = tokio::join!(requests, queue_length);
    // A body finishes only while its caller still waits.
    let (finished, capacity) = (app.finished.load(SeqCst), 32 * 20 * 10);
    println!("{finished} bodies finished, of {capacity} that the permits allow");
    assert!(finished * 100 >= capacity * 80);
    assert!((1..=500).contains(&queue_length), "{queue_length}");
}

#[tokio::test(start_paused = true)]
async fn a_key_that_is_written_faster_than_it_loads_starves_no_reader() {
    let apps = App::fleet(4, millis(300)).await;
    let mut reads = JoinSet::new();
    for step in 0..2000 {
        let app = apps[step % 4].clone();
        reads.spawn(async move {
            let started = Instant::now();
            find(&app, 1).await;
            started.elapsed()
        });
        if step % 20 == 0 {
            let writer = apps[step / 20 % 4].clone();
            tokio::spawn(async move { writer.cache.evict("row:1").await.unwrap() });
        }
        sleep(millis(10)).await;
    }
    let mut times = reads.join_all().await;
    times.sort();
    let bodies: Vec<_> = apps.iter().map(|app| app.started.load(SeqCst)).collect();
    println!("median {:?}, p95 {:?}, bodies {bodies:?}", times[1000], times[1900]);
    assert!(times[1900] <= 4 * millis(300));
    // One load at a time would be 67 in these 20 s.
    assert!(bodies.iter().all(|&count| count <= 100));
}

#[tokio::test(start_paused = true)]
async fn a_body_that_is_slower_than_wait_runs_at_most_twice_in_a_process() {
    #[cacheable(key = "row:<id>", sync = true, wait = "1s", cache = app.cache)]
    async fn impatient(app: &App, id: u64) -> u64 {
        app.select(id).await
    }
    for body_time in [millis(1100), millis(5000)] {
        let (apps, started) = (App::fleet(3, body_time).await, Instant::now());
        let callers = apps.iter().cycle().take(600).map(Arc::clone).map(async |app| impatient(&app, 1).await);
        assert_eq!(JoinSet::from_iter(callers).join_all().await, [1; 600]);
        let bodies: Vec<_> = apps.iter().map(|app| app.started.load(SeqCst)).collect();
        println!("bodies {bodies:?}, and the last answer after {:?}", started.elapsed());
        assert!(bodies.iter().all(|&count| count <= 2));
        assert!(started.elapsed() < body_time + millis(1500));
    }
}
