//! Breakdown: flights, the lock, the watchdog and waiting.

use std::sync::Arc;

use cacheable_runtime::{Policy, cacheable};
use futures_util::future::maybe_done;
use futures_util::poll;
use testkit::proxy::Mode;
use testkit::{until, wait_for};

use crate::app::*;
use crate::stage::{SECOND, Stage};

const ENTRY: &str = "t:{user:1}";
const LOCK: &str = "t:{user:1}:lock";

run_on!([Memory, Single, Cluster, Sentinel]: a_stampede_is_one_load);
run_on!([Memory, Single, Cluster]: different_keys_load_at_once);
run_on!([Memory, Single]:
    an_error_is_returned_and_not_stored,
    a_cancelled_loader_hands_over_to_one_waiter,
    each_waiter_of_a_failing_load_gets_an_error_of_its_own,
    a_body_that_never_returns_loses_its_key_at_max_hold,
    a_body_may_call_its_own_key,
    a_call_dropped_at_any_await_leaves_the_key_free,
    a_stored_none_is_a_hit_for_waiters_too,
    get_or_load_shares_entries_with_the_attribute,
    a_body_that_stores_nothing_frees_the_lock_at_once,
);
run_on!([Single]:
    without_sync_each_process_loads_and_only_the_lock_holder_stores,
    when_wait_runs_out_a_process_loads_once_and_stores_nothing,
    a_holder_whose_lease_lapsed_touches_neither_lock_nor_entry,
    a_lock_granted_to_a_dropped_call_is_freed,
    renewal_goes_on_after_one_fails,
    a_lost_wake_up_is_made_good_by_polling,
    waiters_are_woken_by_a_message,
    five_thousand_contended_keys_take_no_more_connections_or_tasks,
    shutdown_frees_locks,
    a_hit_is_one_round_trip_and_a_miss_three,
    a_plain_miss_and_a_plain_eviction_run_no_script_that_the_server_can_spare,
    a_load_waits_for_a_refresh_whose_entry_has_expired,
    concurrent_reads_leave_as_one_mget,
);

/// The key that holds the lock, if that is all that the entry has. A claim is in the entry's own.
fn sole_lock(stage: &Stage) -> Option<String> {
    let [key] = stage.keys("t:{*").try_into().ok()?;
    [32, 33].contains(&stage.redis::<usize>(&format!("STRLEN {key}"))).then_some(key)
}

pub async fn until_awaited(stage: &Stage) {
    let is_marked = |key: &&str| stage.redis::<usize>(&format!("STRLEN {key}")) == 33;
    until("a waiter has marked the lock", async || [ENTRY, LOCK].iter().any(is_marked)).await;
}

async fn a_stampede_is_one_load(stage: Stage) {
    let ((one, other), hold) = (stage.two_apps().await, stage.database.hold(1));
    let crowds = [&one, &other].map(|app| app.crowd(250, async |app, _| find(&app, 1).await));
    one.until_loads(1).await;
    if !stage.is_in_memory() {
        until_awaited(&stage).await;
    }
    drop(hold);
    for crowd in crowds {
        assert_all(crowd.await, Some(1));
    }
    assert_eq!(one.loads(), 1);
}

async fn different_keys_load_at_once(stage: Stage) {
    let (app, hold) = (stage.app().await, stage.database.hold(100));
    let crowd = app.crowd(100, async |app, id| find(&app, id).await);
    app.until_loads(100).await;
    assert_eq!(app.running(), 100);
    drop(hold);
    assert_all(crowd.await, Some(1));
}

async fn an_error_is_returned_and_not_stored(stage: Stage) {
    let app = stage.app().await;
    app.set_down(true);
    assert_eq!(find(&app, 1).await, Err(Failure::Down));
    app.set_down(false);
    assert_eq!(find(&app, 1).await, Ok(Some(1)));
    let counts = app.cache.stats().function("find");
    assert_eq!((counts.misses, counts.loads, counts.load_errors, counts.hits), (2, 2, 1, 0));
}

async fn a_cancelled_loader_hands_over_to_one_waiter(stage: Stage) {
    let app = stage.app().await;
    let (_hold, loader) = app.held(async |app| find(&app, 1).await).await;
    let crowd = app.crowd(50, async |app, _| find(&app, 1).await);
    loader.abort();
    assert_all(crowd.await, Some(1));
    assert_eq!(app.loads(), 2);
}

async fn each_waiter_of_a_failing_load_gets_an_error_of_its_own(stage: Stage) {
    let app = stage.app().await;
    app.set_down(true);
    let answers = app.crowd(200, async |app, _| find(&app, 1).await).await;
    assert!(answers.iter().all(|answer| *answer == Err(Failure::Down)));
    assert_eq!(app.loads(), 200);
    assert!(app.most_running() <= 33);
}

async fn a_body_that_never_returns_loses_its_key_at_max_hold(stage: Stage) {
    let (stuck, other) = stage.two_apps_with(|builder| builder.lease(SECOND / 5).max_hold(SECOND / 2)).await;
    let (_hold, _call) = stuck.held(async |app| find(&app, 1).await).await;
    assert_eq!(find(&other, 1).await, Ok(Some(1)));
    assert_eq!(find(&stuck, 1).await, Ok(Some(1)));
    assert_eq!(other.cache.stats().unlocked_loads, 0);
}

async fn a_body_may_call_its_own_key(stage: Stage) {
    #[cacheable(key = "user:<id>", sync = true, wait = "1h", max_loads = 1, ignore(depth), cache = app.cache)]
    async fn nested(app: &App, id: u64, depth: u8) -> Answer {
        match depth {
            0 => app.select(id).await,
            1 => Box::pin(nested(app, id + 1, 0)).await,
            _ => Box::pin(nested(app, id, depth - 1)).await,
        }
    }
    let app = stage.app().await;
    assert_eq!(nested(&app, 1, 2).await, Ok(Some(1)));
    assert_eq!(app.loads(), 1);
}

async fn a_call_dropped_at_any_await_leaves_the_key_free(stage: Stage) {
    let (app, other) = stage.two_apps().await;
    for polls in 1.. {
        let mut call = Box::pin(find(&app, polls));
        let mut left = polls;
        let has_finished = std::future::poll_fn(|context| {
            let is_ready = call.as_mut().poll(context).is_ready();
            left -= 1;
            if is_ready || left == 0 { is_ready.into() } else { std::task::Poll::Pending }
        })
        .await;
        drop(call);
        // Far sooner than the lease.
        assert_eq!(tokio::time::timeout(20 * SECOND, find(&other, polls)).await, Ok(Ok(Some(1))));
        if has_finished {
            assert!(polls > 1);
            break;
        }
    }
}

async fn a_stored_none_is_a_hit_for_waiters_too(stage: Stage) {
    let app = stage.app().await;
    assert_all(app.crowd(50, async |app, _| find(&app, ABSENT).await).await, None);
    assert_eq!(find(&app, ABSENT).await, Ok(None));
    assert_eq!((app.loads(), app.cache.stats().hits), (1, 50));
}

async fn get_or_load_shares_entries_with_the_attribute(stage: Stage) {
    let app = stage.app().await;
    assert_eq!(app.cache.get_or_load("user:1", &Policy::new(), || app.select(1)).await, Ok(Some(1)));
    assert_eq!((find(&app, 1).await, app.loads()), (Ok(Some(1)), 1));
}

async fn a_body_that_stores_nothing_frees_the_lock_at_once(stage: Stage) {
    #[derive(Clone, serde::Deserialize)]
    struct Unencodable;

    impl serde::Serialize for Unencodable {
        fn serialize<S: serde::Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
            Err(serde::ser::Error::custom("no"))
        }
    }

    #[cacheable(key = "user:1", unless = |version| *version == 7, cache = app.cache)]
    async fn excluded(app: &App) -> u32 {
        7
    }
    #[cacheable(key = "user:2", cache = app.cache)]
    async fn unencodable(app: &App) -> Unencodable {
        Unencodable
    }
    #[cacheable(key = "user:3", cache = app.cache)]
    async fn panics(app: &App) -> u32 {
        std::panic::resume_unwind(Box::new(()))
    }
    let (app, other) = stage.two_apps().await;
    excluded(&app).await;
    unencodable(&app).await;
    assert!(app.spawn(async |app| panics(&app).await).await.unwrap_err().is_panic());
    for id in 1..=3 {
        assert_eq!(tokio::time::timeout(20 * SECOND, find(&other, id)).await, Ok(Ok(Some(1))));
    }
    assert_eq!((app.cache.stats().unstorable, app.loads()), (1, 3));
}

async fn without_sync_each_process_loads_and_only_the_lock_holder_stores(stage: Stage) {
    #[cacheable(key = "user:<id>", cache = app.cache)]
    async fn unsynced(app: &App, id: u64) -> Answer {
        app.select(id).await
    }
    let (one, other) = stage.two_apps().await;
    let (hold, first) = one.held(async |app| unsynced(&app, 1).await).await;
    assert_eq!(unsynced(&other, 1).await, Ok(Some(1)));
    assert_eq!((one.loads(), sole_lock(&stage).is_some()), (2, true));
    drop(hold);
    assert_eq!(first.await.unwrap(), Ok(Some(1)));
    assert_eq!((stage.keys("t:{*"), sole_lock(&stage).is_some()), (vec![ENTRY.to_owned()], false));
}

async fn when_wait_runs_out_a_process_loads_once_and_stores_nothing(stage: Stage) {
    #[cacheable(key = "user:<id>", sync = true, wait = "100ms", cache = app.cache)]
    async fn impatient(app: &App, id: u64) -> Answer {
        app.select(id).await
    }
    let (one, other) = stage.two_apps().await;
    let (_hold, _holder) = one.held(async |app| find(&app, 1).await).await;
    assert_eq!(impatient(&other, 1).await, Ok(Some(1)));
    assert_eq!((other.cache.stats().unlocked_loads, sole_lock(&stage).is_some()), (1, true));
}

async fn a_holder_whose_lease_lapsed_touches_neither_lock_nor_entry(stage: Stage) {
    let (one, other) = stage.two_apps().await;
    let (first_hold, first) = one.held(async |app| find(&app, 1).await).await;
    let lock = sole_lock(&stage).unwrap();
    stage.redis::<()>(&format!("DEL {lock}"));
    one.update(1, 2);
    let (second_hold, second) = other.held(async |app| find(&app, 1).await).await;
    let token: String = stage.redis(&format!("GET {lock}"));
    drop(first_hold);
    assert_eq!(first.await.unwrap(), Ok(Some(1)));
    assert_eq!((stage.redis(&format!("GET {lock}")), sole_lock(&stage).is_some()), (token, true));
    drop(second_hold);
    assert_eq!((second.await.unwrap(), find(&one, 1).await), (Ok(Some(2)), Ok(Some(2))));
}

async fn a_lock_granted_to_a_dropped_call_is_freed(stage: Stage) {
    let (app, proxy) = stage.proxied_app(|builder| builder.lease(600 * SECOND).max_hold(600 * SECOND)).await;
    proxy.set(Mode::HoldAnswers);
    // A put's first request is for the lock.
    let call = app.spawn(async |app| save(&app, 1, 2).await);
    until("Redis has granted the lock", async || stage.keys(LOCK).len() == 1).await;
    call.abort();
    assert!(call.await.unwrap_err().is_cancelled());
    proxy.set(Mode::Pass);
    until("the lock is gone", async || stage.keys(LOCK).is_empty()).await;

    // After a run of misses, so is a read's.
    for id in 10..30 {
        find(&app, id).await.unwrap();
    }
    proxy.set(Mode::HoldAnswers);
    let call = app.spawn(async |app| find(&app, 1).await);
    until("Redis has granted the claim", async || stage.keys("t:{user:1}*").len() == 1).await;
    call.abort();
    assert!(call.await.unwrap_err().is_cancelled());
    proxy.set(Mode::Pass);
    until("the claim is gone", async || stage.keys("t:{user:1}*").is_empty()).await;
}

async fn renewal_goes_on_after_one_fails(stage: Stage) {
    let app = stage.app_with(|builder| builder.lease(6 * SECOND)).await;
    let (hold, call) = app.held(async |app| find(&app, 1).await).await;
    stage.server().run::<()>("ACL SETUSER default -pexpire");
    until("a renewal has failed", async || app.cache.stats().redis_errors > 0).await;
    stage.server().run::<()>("ACL SETUSER default +pexpire");
    until("two more have not", async || stage.server().calls("pexpire") >= 2).await;
    drop(hold);
    assert_eq!(call.await.unwrap(), Ok(Some(1)));
    assert_eq!(stage.keys("t:{*"), ["t:{user:1}"]);
}

async fn a_lost_wake_up_is_made_good_by_polling(stage: Stage) {
    let (holder, (waiter, proxy)) = (stage.app().await, stage.proxied_app(|builder| builder).await);
    let (hold, _call) = holder.held(async |app| find(&app, 1).await).await;
    let waiting = waiter.spawn(async |app| find(&app, 1).await);
    until_awaited(&stage).await;
    proxy.set(Mode::SwallowSubscribers);
    drop(hold);
    assert_eq!(tokio::time::timeout(20 * SECOND, waiting).await.unwrap().unwrap(), Ok(Some(1)));
    assert_eq!(holder.loads(), 1);
}

async fn waiters_are_woken_by_a_message(stage: Stage) {
    let (holder, waiter) = stage.two_apps().await;
    let mut connection = stage.server().connect().unwrap();
    let mut channel = connection.as_pubsub();
    channel.subscribe("t:#events:0").unwrap();
    find(&holder, 2).await.unwrap();
    let (hold, _call) = holder.held(async |app| find(&app, 1).await).await;
    let waiting = waiter.spawn(async |app| find(&app, 1).await);
    until_awaited(&stage).await;
    drop(hold);
    assert_eq!(waiting.await.unwrap(), Ok(Some(1)));
    let message: String = channel.get_message().unwrap().get_payload().unwrap();
    assert!(message.starts_with('w') && message.ends_with("user:1"), "a fill that nobody awaits is silent: {message}");
}

async fn five_thousand_contended_keys_take_no_more_connections_or_tasks(stage: Stage) {
    let (holder, waiter) = stage.two_apps().await;
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let (idle_tasks, hold) = (tasks(), holder.hold(5000));
    let loading = holder.crowd(5000, async |app, id| find(&app, id).await);
    holder.until_loads(5000).await;
    let waiting = waiter.crowd(5000, async |app, id| find(&app, id).await);
    until("all wait", async || stage.server().calls("append") >= 5000).await;
    until("two connections a cache are left, and ours", async || stage.server().info("connected_clients") == "5").await;
    assert!(tasks() <= idle_tasks + 10_000 + 4);
    drop(hold);
    assert_all([loading.await, waiting.await].into_iter().flatten().collect(), Some(1));
    assert_eq!(holder.loads(), 5000);
}

async fn shutdown_frees_locks(stage: Stage) {
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let app = stage.app().await;
    let (hold, call) = app.held(async |app| find(&app, 1).await).await;
    app.cache.shutdown().await.unwrap();
    assert_eq!(stage.keys("t:{*").len(), 0);
    drop(hold);
    assert_eq!((call.await.unwrap(), find(&app, 2).await), (Ok(Some(1)), Ok(Some(1))));
    until("no task is left", async || tasks() == 0).await;

    drop(stage.app().await);
    until("dropping the last handle has ended the tasks too", async || tasks() == 0).await;
}

async fn a_hit_is_one_round_trip_and_a_miss_three(stage: Stage) {
    let (app, proxy) = stage.proxied_app(|builder| builder).await;
    find(&app, 1).await.unwrap();
    assert_eq!(proxy.round_trips(), 3);
    find(&app, 1).await.unwrap();
    assert_eq!(proxy.round_trips(), 4);
}

/// Reads 100 keys at once, with a new cache on a runtime of one thread. All the reads are then queued before the dispatcher
/// runs. Gives the `MGET`s and `GET`s, or `None` if that thread got no core and the cache's own took the dispatcher over.
fn commands_of_100_reads(stage: &Stage) -> Option<[u64; 2]> {
    let log = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG);
    let _logging = tracing::subscriber::set_default(subscriber.with_writer(Arc::new(log.reopen().unwrap())).finish());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let app = runtime.block_on(stage.app());
    stage.server().run::<()>("CONFIG RESETSTAT");
    let reads = async {
        let mut calls: Vec<_> = (0..100).map(|id| Box::pin(maybe_done(find(&app, id)))).collect();
        for call in &mut calls {
            let _ = poll!(call);
        }
        for mut call in calls {
            call.as_mut().await;
            assert_eq!(call.as_mut().take_output(), Some(Ok(Some(1))));
        }
    };
    runtime.block_on(reads);
    let was_taken_over = std::fs::read_to_string(log.path()).unwrap().contains("own thread takes over");
    (!was_taken_over).then(|| ["mget", "get"].map(|command| stage.server().calls(command)))
}

async fn concurrent_reads_leave_as_one_mget(stage: Stage) {
    let app = stage.app().await;
    app.crowd(100, async |app, id| find(&app, id).await).await;
    let attempts = move || wait_for("reads that stay on one thread", || commands_of_100_reads(&stage));
    let [mgets, gets] = tokio::task::spawn_blocking(attempts).await.unwrap();
    assert!(gets <= 1, "only the first may leave alone, on an idle line");
    assert_eq!((mgets, app.loads()), (1, 100));
}

async fn a_plain_miss_and_a_plain_eviction_run_no_script_that_the_server_can_spare(stage: Stage) {
    let (app, server) = (stage.app().await, stage.server());
    let has = |options: &str| {
        server.try_run::<redis::Value>(&format!("SET x y {options}").split(' ').collect::<Vec<_>>()).is_ok()
    };
    let scripts_of_each = if has("IFEQ z") {
        0
    } else if has("NX GET") {
        1
    } else {
        3
    };
    let scripts = || server.calls("eval") + server.calls("evalsha");
    // Probes and check-ins run scripts too, but not in every round.
    until("a round has only its own scripts", async || {
        let before = scripts();
        assert_eq!(find(&app, 1).await, Ok(Some(1)));
        app.cache.evict("user:1").await.unwrap();
        scripts() - before == scripts_of_each
    })
    .await;
}

async fn a_load_waits_for_a_refresh_whose_entry_has_expired(stage: Stage) {
    let (one, other) = stage.two_apps().await;
    find(&one, 1).await.unwrap();
    let (hold, refresh) = one.held(async |app| app.cache.refreshing(find(&app, 1)).await).await;
    stage.redis::<()>(&format!("DEL {ENTRY}"));
    let waiter = other.spawn(async |app| find(&app, 1).await);
    until_awaited(&stage).await;
    assert_eq!(stage.keys("t:{*}"), [""; 0]);
    drop(hold);
    assert_eq!((refresh.await.unwrap(), waiter.await.unwrap(), one.loads()), (Ok(Some(1)), Ok(Some(1)), 2));
}
