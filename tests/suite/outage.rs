//! Avalanche: Redis frozen, dead, full or failing over.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use cacheable_runtime::{Builder, ErrorKind, Filter, cacheable, key};
use futures_util::FutureExt;
use parking_lot::Mutex;
use testkit::proxy::Mode;
use testkit::topology::Topology;
use testkit::until;

use crate::app::*;
use crate::filters::{create, filtered, members};
use crate::stage::{SECOND, Stage};

run_on!([Single]:
    calls_go_on_while_redis_is_frozen_or_killed,
    behind_an_open_breaker_no_call_waits_for_redis,
    a_cache_that_starts_without_redis_finds_it_later,
    without_redis_a_stampede_is_still_one_load,
    without_redis_32_bodies_run_at_once,
    bodies_that_hang_do_not_keep_the_shared_slots_for_ever,
    a_queue_for_max_loads_holds_no_shared_slot,
    an_eviction_is_replayed_after_the_writers_runtime_has_ended,
    an_eviction_survives_redis_returning_with_old_data,
    an_admit_survives_an_outage,
    when_the_backlog_overflows_the_prefix_is_cleared,
    a_full_redis_costs_hits_and_no_right_answer,
    shutdown_reports_what_it_could_not_deliver,
    shutdown_delivers_what_it_can,
    a_silent_connection_is_replaced,
    a_caller_that_blocks_its_thread_is_no_outage,
    flushed_scripts_change_nothing,
    each_refusal_of_a_lone_caller_is_counted,
    callers_that_come_and_go_lose_no_answer,
    a_stand_in_reaches_no_call_that_has_redis_again,
);
run_on!([Cluster]:
    one_dead_shard_does_not_stop_the_others,
    entries_follow_a_slot_that_moves,
    a_slot_that_nobody_lists_stays_with_its_owner,
    a_slot_without_an_owner_is_an_outage,
    a_clear_during_a_slots_move_is_owed_until_it_ends,
);
run_on!([Cluster, Sentinel]: caching_resumes_after_a_failover);

fn hasty(builder: Builder) -> Builder {
    builder.redis_timeout(SECOND / 4)
}

pub async fn until_degraded(app: &App) {
    until("the breaker is open", async || app.cache.stats().is_degraded).await;
}

pub async fn until_recovered(app: &App) {
    until("the cache has recovered", async || {
        let stats = app.cache.stats();
        !stats.is_degraded && stats.is_subscribed && stats.pending_changes == 0
    })
    .await;
}

/// Until a call is a hit that did not come from this process's memory.
async fn until_redis_hit(app: &App, id: u64) {
    let redis_hits = || Some(app.cache.stats()).map(|stats| stats.hits - stats.local_hits - stats.shared_hits);
    let before = redis_hits();
    until("Redis serves a hit", async || find(app, id).await.is_ok() && redis_hits() > before).await;
}

async fn calls_go_on_while_redis_is_frozen_or_killed(mut stage: Stage) {
    let (app, is_over) = (stage.app_with(hasty).await, Arc::new(AtomicBool::new(false)));
    let flag = is_over.clone();
    let load = app.crowd(20, move |app, task| {
        let is_over = flag.clone();
        async move {
            for version in (2..).take_while(|_| !is_over.load(SeqCst)) {
                update(&app, task, version).await;
                assert_all(vec![find(&app, task).await, find(&app, task).await], Some(version));
                tokio::time::sleep(SECOND / 200).await;
            }
        }
    });
    for is_killed in [false, true] {
        until_redis_hit(&app, 100).await;
        let server = &mut stage.server_mut().process;
        if is_killed {
            server.kill()
        } else {
            server.freeze()
        }
        until_degraded(&app).await;
        app.until_loads(app.loads() + 200).await;
        if is_killed {
            stage.server_mut().restart()
        } else {
            stage.server_mut().process.thaw()
        }
        until_recovered(&app).await;
    }
    is_over.store(true, SeqCst);
    load.await;
    until_redis_hit(&app, 100).await;
}

async fn behind_an_open_breaker_no_call_waits_for_redis(mut stage: Stage) {
    let app = stage.app_with(hasty).await;
    stage.server_mut().process.freeze();
    until_degraded(&app).await;
    let policy = cacheable_runtime::Policy::new().sync(true);
    for id in 0..100 {
        let call = app.cache.get_or_load(key!("user:<id>"), &policy, async || Ok::<_, ()>(Some(id)));
        assert_eq!(tokio::task::unconstrained(call).now_or_never(), Some(Ok(Some(id))));
        assert!(tokio::task::unconstrained(update(&app, id, 2)).now_or_never().is_some());
    }
}

async fn a_cache_that_starts_without_redis_finds_it_later(mut stage: Stage) {
    stage.server_mut().process.kill();
    let app = stage.app().await;
    assert_eq!((app.cache.stats().is_degraded, stage.logged("starts degraded")), (true, 1));
    assert_eq!(find(&app, 1).await, Ok(Some(1)));
    stage.server_mut().restart();
    until_redis_hit(&app, 1).await;
}

async fn without_redis_a_stampede_is_still_one_load(mut stage: Stage) {
    let app = stage.app().await;
    stage.server_mut().process.kill();
    until_degraded(&app).await;
    let hold = app.hold(1);
    let mut calls = Box::pin(futures_util::future::join_all((0..500).map(|_| find(&app, 1))));
    assert!(futures_util::poll!(tokio::task::unconstrained(&mut calls)).is_pending());
    drop(hold);
    assert_all(calls.await, Some(1));
    assert_eq!(app.loads(), 1);
    app.update(1, 2);
    until("the stand-in has lapsed", async || find(&app, 1).await == Ok(Some(2))).await;
}

async fn without_redis_32_bodies_run_at_once(mut stage: Stage) {
    let (app, hold) = (stage.app().await, stage.database.hold(32));
    stage.server_mut().process.kill();
    let crowd = app.crowd(10_000, async |app, id| find(&app, id).await);
    app.until_loads(32).await;
    drop(hold);
    assert_all(crowd.await, Some(1));
    assert_eq!((app.loads(), app.most_running()), (10_000, 32));
}

async fn an_eviction_survives_redis_returning_with_old_data(mut stage: Stage) {
    let failed = Arc::new(Mutex::new(Vec::new()));
    let told = failed.clone();
    let hook = move |key: &cacheable_runtime::Key, _: &_| told.lock().push(key.to_string());
    let (writer, other) = (stage.app_with(|builder| builder.on_failed_eviction(hook)).await, stage.app().await);
    assert_all(vec![backed_up(&writer, 1).await, backed_up(&writer, 2).await, find(&writer, 3).await], Some(1));
    stage.server().run::<()>("SAVE");
    stage.server_mut().process.kill();
    update(&writer, 1, 2).await;
    save(&writer, 2, 2).await.unwrap();
    assert_eq!(writer.cache.evict("user:4").await.unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(*failed.lock(), ["user:1", "user:2", "user:4"]);

    let reader = writer.spawn(async |app| {
        while app.cache.stats().pending_changes > 0 {
            assert_all(vec![backed_up(&app, 1).await, backed_up(&app, 2).await], Some(2));
            tokio::task::yield_now().await;
        }
    });
    stage.server_mut().restart();
    reader.await.unwrap();
    until_recovered(&other).await;
    assert_all(vec![backed_up(&other, 1).await, backed_up(&other, 2).await], Some(2));
    assert_eq!(stage.keys("t:{user:3}").len(), 1, "the old data did come back");
}

async fn an_admit_survives_an_outage(stage: Stage) {
    let with_filter = |builder: Builder| builder.filter(Filter::bitmap("users"));
    let ((writer, proxy), other) = (stage.proxied_app(with_filter).await, stage.app_with(with_filter).await);
    other.cache.filter("users").unwrap().rebuild(|| members(0..10)).await.unwrap();
    proxy.disconnect();
    create(&writer, ABSENT).await;
    assert_eq!(filtered(&writer, ABSENT).await, Ok(Some(1)));
    proxy.set(Mode::Pass);
    until_recovered(&writer).await;
    assert_eq!(filtered(&other, ABSENT).await, Ok(Some(1)));
}

async fn when_the_backlog_overflows_the_prefix_is_cleared(stage: Stage) {
    let with_filter = |builder: Builder| builder.filter(Filter::bitmap("users"));
    let ((writer, proxy), other) = (stage.proxied_app(with_filter).await, stage.app_with(with_filter).await);
    other.cache.filter("users").unwrap().rebuild(|| members(0..10)).await.unwrap();
    find(&other, 1).await.unwrap();
    proxy.disconnect();
    until_degraded(&writer).await;
    writer.cache.evict_all((0..101_000).map(|id| key!("other:<id>"))).await.unwrap_err();
    update(&writer, 1, 2).await;
    create(&writer, ABSENT).await;
    assert_eq!(writer.cache.stats().pending_changes, 100_002);
    proxy.set(Mode::Pass);
    until_recovered(&writer).await;
    assert_eq!((find(&other, 1).await, filtered(&other, ABSENT).await), (Ok(Some(2)), Ok(Some(1))));
}

async fn a_full_redis_costs_hits_and_no_right_answer(stage: Stage) {
    let (one, other) = stage.two_apps().await;
    assert_all(vec![find(&one, 1).await, find(&one, 2).await, find(&one, 3).await], Some(1));
    stage.server().run::<()>("CONFIG SET maxmemory 1");
    update(&one, 1, 2).await;
    save(&one, 2, 2).await.unwrap();
    assert_all(vec![find(&other, 1).await, find(&other, 2).await], Some(2));
    assert_eq!((find(&other, 3).await, other.cache.stats().hits), (Ok(Some(1)), 1));
    stage.server().run::<()>("CONFIG SET maxmemory 0");
    until_redis_hit(&one, 1).await;
}

async fn shutdown_reports_what_it_could_not_deliver(mut stage: Stage) {
    let app = stage.app().await;
    stage.server_mut().process.kill();
    update(&app, 1, 2).await;
    let error = app.cache.shutdown().await.unwrap_err();
    assert_eq!((error.kind(), error.undelivered()), (ErrorKind::Undelivered, &["evict user:1".to_owned()][..]));
}

async fn shutdown_delivers_what_it_can(stage: Stage) {
    let app = stage.app().await;
    find(&app, 1).await.unwrap();
    stage.server().run::<()>("ACL SETUSER default -unlink");
    update(&app, 1, 2).await;
    stage.server().run::<()>("ACL SETUSER default +unlink");
    app.cache.shutdown().await.unwrap();
    assert_eq!((app.cache.stats().failed_evictions, stage.keys("*").len()), (1, 0));
}

async fn a_silent_connection_is_replaced(stage: Stage) {
    let (app, proxy) = stage.proxied_app(hasty).await;
    proxy.set(Mode::Swallow);
    assert_eq!(find(&app, 1).await, Ok(Some(1)));
    proxy.set(Mode::Pass);
    until_redis_hit(&app, 1).await;
}

async fn a_caller_that_blocks_its_thread_is_no_outage(stage: Stage) {
    let builder = stage.builder().redis_timeout(SECOND);
    let test = async move {
        let app = App { cache: builder.build().await.unwrap(), database: stage.database.clone() };
        for _ in 0..2 {
            find(&app, 1).await.unwrap();
            find(&app, 1).await.unwrap();
            // The read is handed over first, and cannot leave until the thread is free.
            let (answer, ()) = tokio::join!(biased; find(&app, 1), async { std::thread::sleep(SECOND.mul_f32(1.1)) });
            assert_eq!(answer, Ok(Some(1)));
        }
        app.cache.stats().outages
    };
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    assert_eq!(tokio::task::spawn_blocking(move || runtime().block_on(test)).await.unwrap(), 0);
}

async fn each_refusal_of_a_lone_caller_is_counted(stage: Stage) {
    let app = stage.app().await;
    stage.server().run::<()>("CONFIG SET maxmemory 1");
    for id in 1..=30 {
        let before = app.cache.stats().redis_errors;
        assert_eq!(find(&app, id).await, Ok(Some(1)));
        assert!(app.cache.stats().redis_errors > before, "call {id}");
    }
}

/// The line keeps changing between a lone caller's own sending and the batches of the node's task.
async fn callers_that_come_and_go_lose_no_answer(stage: Stage) {
    let (app, mut random) = (stage.app().await, fastrand::Rng::with_seed(1));
    for version in 2..300 {
        let caller = |id| {
            app.spawn(async move |app| {
                update(&app, id, version).await;
                [find(&app, id).await, find(&app, id).await]
            })
        };
        for caller in (1..=random.u64(1..=3)).map(caller).collect::<Vec<_>>() {
            assert_all(caller.await.unwrap().into(), Some(version));
        }
    }
    let stats = app.cache.stats();
    assert_eq!((stats.hits, stats.redis_errors, stats.outages), (stats.misses, 0, 0));
}

async fn flushed_scripts_change_nothing(stage: Stage) {
    let app = stage.app().await;
    let (hold, call) = app.held(async |app| find(&app, 1).await).await;
    stage.server().run::<()>("SCRIPT FLUSH");
    drop(hold);
    assert_all(vec![call.await.unwrap(), find(&app, 1).await], Some(1));
    assert_eq!((app.loads(), app.cache.stats().redis_errors), (1, 0));
}

async fn one_dead_shard_does_not_stop_the_others(mut stage: Stage) {
    let app = stage.app().await;
    let on_first_shard = (0..60).filter(|id| stage.topology.owner(&format!("t:{{user:{id}}}")) == 0).count();
    app.crowd(60, async |app, id| find(&app, id).await).await;
    stage.server_mut().process.kill();
    assert_all(app.crowd(60, async |app, id| find(&app, id).await).await, Some(1));
    assert!(on_first_shard > 0 && app.loads() == 60 + on_first_shard);
    let before = stage.topology.servers[1].run::<u32>("DBSIZE");
    app.crowd(60, async |app, id| find(&app, 100 + id).await).await;
    assert!(stage.topology.servers[1].run::<u32>("DBSIZE") > before);
}

async fn entries_follow_a_slot_that_moves(stage: Stage) {
    let (app, is_over) = (stage.app().await, Arc::new(AtomicBool::new(false)));
    let flag = is_over.clone();
    let writer = app.spawn(async move |app| {
        for version in (2..).take_while(|_| !flag.load(SeqCst)) {
            update(&app, 1, version).await;
            assert_all(vec![backed_up(&app, 1).await, backed_up(&app, 1).await], Some(version));
        }
    });
    for _ in 0..4 {
        stage.topology.move_slot_of("t:{user:1}", || std::thread::sleep(SECOND / 50));
    }
    is_over.store(true, SeqCst);
    writer.await.unwrap();
    until_redis_hit(&app, 1).await;
}

async fn caching_resumes_after_a_failover(mut stage: Stage) {
    *stage.topology = Topology::replicated(stage.topology.kind);
    let app = stage.app_with(hasty).await;
    until_redis_hit(&app, 1).await;
    let victim = stage.topology.owner("t:{user:1}");
    stage.topology.servers[victim].process.kill();
    update(&app, 1, 2).await;
    until("the eviction has reached the new primary", async || {
        assert_eq!(find(&app, 1).await, Ok(Some(2)));
        app.cache.stats().pending_changes == 0
    })
    .await;
    until_redis_hit(&app, 1).await;
    assert_eq!(find(&stage.app().await, 1).await, Ok(Some(2)));
}

async fn bodies_that_hang_do_not_keep_the_shared_slots_for_ever(mut stage: Stage) {
    #[cacheable(key = "outer:<id>", cache = app.cache)]
    async fn outer(app: &App, id: u64) -> Answer {
        app.spawn(async move |app| find(&app, id).await).await.unwrap()
    }
    let app = stage.app_with(|builder| builder.max_unlocked_loads(1).lease(SECOND / 4).max_hold(SECOND / 2)).await;
    stage.server_mut().process.kill();
    assert_eq!(outer(&app, 1).await, Ok(Some(1)));
}

async fn a_queue_for_max_loads_holds_no_shared_slot(mut stage: Stage) {
    #[cacheable(key = "slow:<id>", max_loads = 1, cache = app.cache)]
    async fn slow(app: &App, id: u64) -> Answer {
        app.select(id).await
    }
    let app = stage.app_with(|builder| builder.max_unlocked_loads(2).max_hold(3600 * SECOND)).await;
    stage.server_mut().process.kill();
    until_degraded(&app).await;
    let (_hold, _first) = app.held(async |app| slow(&app, 1).await).await;
    let mut queued = Box::pin(slow(&app, 2));
    assert!(futures_util::poll!(tokio::task::unconstrained(&mut queued)).is_pending());
    assert_eq!(find(&app, 3).await, Ok(Some(1)));
}

async fn an_eviction_is_replayed_after_the_writers_runtime_has_ended(stage: Stage) {
    let (writer, reader) = stage.two_apps().await;
    find(&reader, 1).await.unwrap();
    stage.server().run::<()>("ACL SETUSER default -unlink");
    let app = writer.clone();
    let write = move || tokio::runtime::Runtime::new().unwrap().block_on(update(&app, 1, 2));
    tokio::task::spawn_blocking(write).await.unwrap();
    assert_eq!(writer.cache.stats().pending_changes, 1);
    stage.server().run::<()>("ACL SETUSER default +unlink");
    until_recovered(&writer).await;
    assert_eq!(find(&reader, 1).await, Ok(Some(2)));
}

async fn a_clear_during_a_slots_move_is_owed_until_it_ends(stage: Stage) {
    let (writer, reader) = stage.two_apps().await;
    find(&reader, 1).await.unwrap();
    writer.update(1, 2);
    stage.topology.move_slot_of("t:{user:1}", || {
        let clear = || tokio::runtime::Handle::current().block_on(writer.cache.clear());
        assert!(tokio::task::block_in_place(clear).is_err());
    });
    until_recovered(&writer).await;
    assert_eq!(find(&reader, 1).await, Ok(Some(2)));
}

async fn a_stand_in_reaches_no_call_that_has_redis_again(stage: Stage) {
    // The filter stops a call after it has taken the lead, and before it looks for a stand-in.
    let (release, gate) = std::sync::mpsc::channel::<()>();
    let (gate, (arrive, mut arrived)) = (Mutex::new(gate), tokio::sync::watch::channel(()));
    let filter = Filter::custom("users", move |_| {
        arrive.send_replace(());
        tokio::task::block_in_place(|| gate.lock().recv().is_err())
    });
    let ((app, proxy), writer) = (stage.proxied_app(|builder| builder.filter(filter)).await, stage.app().await);
    proxy.disconnect();
    until_degraded(&app).await;

    // It waits for a load that is given up, and meanwhile another call leaves a stand-in.
    let (_hold, given_up) = app.held(async |app| find(&app, 1).await).await;
    let owned = app.clone();
    let mut leader = async move { filtered(&owned, 1).await }.boxed();
    assert_eq!((&mut leader).now_or_never(), None);
    given_up.abort();
    assert_eq!(find(&app, 1).await, Ok(Some(1)));
    let leader = tokio::spawn(leader);
    arrived.changed().await.unwrap();

    // A new subscription would drop the stand-in.
    proxy.set(Mode::SwallowSubscribers);
    until("Redis is back", async || !app.cache.stats().is_degraded).await;
    update(&writer, 1, 2).await;
    let mut follower = find(&app, 1).boxed();
    let early = (&mut follower).now_or_never();
    find(&app, 2).await.unwrap();
    let early = early.or_else(|| (&mut follower).now_or_never());
    drop(release);
    assert!(leader.await.unwrap().is_ok());
    assert_eq!(if let Some(answer) = early { answer } else { follower.await }, Ok(Some(2)));
}

/// Takes the slot of user 1 from its owner and from every list, and gives the command that returns it.
fn orphan_slot(stage: &Stage) -> impl Fn() {
    let owner = stage.owner("t:{user:1}");
    let slot: u16 = owner.run("CLUSTER KEYSLOT t:{user:1}");
    for server in [owner].into_iter().chain(&stage.topology.servers) {
        let _ = server.try_run::<()>(&["CLUSTER", "DELSLOTS", &slot.to_string()]);
    }
    move || owner.run(&format!("CLUSTER ADDSLOTS {slot}"))
}

async fn a_slot_that_nobody_lists_stays_with_its_owner(stage: Stage) {
    let app = stage.app().await;
    let restore = orphan_slot(&stage);
    let questions = || -> u64 {
        stage.topology.servers.iter().map(|server| server.calls("cluster") + server.calls("cluster|slots")).sum()
    };
    let before = questions();
    until("the cache has read the lists", async || questions() > before + 1).await;
    restore();
    assert_eq!((find(&app, 1).await, stage.keys("*")), (Ok(Some(1)), vec!["t:{user:1}".to_owned()]));
}

async fn a_slot_without_an_owner_is_an_outage(stage: Stage) {
    let restore = orphan_slot(&stage);
    // A message that was under way can put the slot back on a list.
    let app = loop {
        let app = stage.app().await;
        if app.cache.stats().is_degraded {
            break app;
        }
    };
    assert_eq!(find(&app, 1).await, Ok(Some(1)));
    restore();
    until_recovered(&app).await;
    until_redis_hit(&app, 1).await;
}
