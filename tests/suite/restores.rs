//! Redis going back in time: a restart from a snapshot, or a failover that loses writes.

use cacheable_runtime::{Builder, Filter};
use testkit::topology::{Kind, Topology};
use testkit::{until, wait_for};

use crate::app::*;
use crate::filters::{create, filtered, members};
use crate::outage::until_recovered;
use crate::stage::Stage;
use crate::tags::tagged;

run_on!([Single]:
    nothing_evicted_returns_from_a_snapshot,
    without_info_a_running_process_still_replays,
    reloads_after_a_loss_keep_within_the_limit,
    a_restart_of_the_application_leaves_the_cache_warm,
    a_flush_or_a_new_connection_is_no_loss,
);
// Each starts servers with replicas.
run_on!([Memory]:
    sentinel_replays_what_a_failover_lost,
    cluster_replays_what_a_failover_lost,
    a_writer_that_is_gone_costs_the_older_entries,
);

fn with_filter(builder: Builder) -> Builder {
    builder.filter(Filter::bitmap("users"))
}

async fn fill(app: &App) {
    app.cache.filter("users").unwrap().rebuild(|| members(0..1)).await.unwrap();
    assert_all(read_all(app).await, Some(1));
}

async fn read_all(app: &App) -> Vec<Answer> {
    let mut answers = vec![tagged(app, 21).await, backed_up(app, 22).await, find(app, 23).await];
    for id in 1..=10 {
        answers.push(find(app, id).await);
    }
    answers
}

async fn write_all(app: &App) {
    app.update(21, 2);
    app.cache.evict_tag("own:21").await.unwrap();
    save(app, 23, 2).await.unwrap();
    for id in (1..=10).chain([22]) {
        update(app, id, 2).await;
    }
    for id in 31..=40 {
        create(app, id).await;
    }
}

async fn assert_nothing_is_old(app: &App) {
    assert_all(read_all(app).await, Some(2));
    for id in 31..=40 {
        assert!(filtered(app, id).await.unwrap().is_some(), "the filter hides a new row");
    }
}

async fn until_reconnected(app: &App) {
    until("it has noticed", async || app.cache.stats().outages > 0).await;
    until_recovered(app).await;
}

async fn nothing_evicted_returns_from_a_snapshot(mut stage: Stage) {
    let old = stage.app_with(with_filter).await;
    fill(&old).await;
    stage.server().run::<()>("SAVE");
    // The snapshot knows nothing of this writer, and it is not there to replay.
    let writer = stage.app_with(with_filter).await;
    write_all(&writer).await;
    writer.cache.shutdown().await.unwrap();
    stage.server_mut().restart();
    assert!(stage.redis::<bool>("EXISTS t:{user:1}"));

    let new = stage.app_with(with_filter).await;
    stage.database.set_down(true);
    assert_eq!(backed_up(&new, 22).await, Err(Failure::Down));
    stage.database.set_down(false);
    assert_nothing_is_old(&new).await;
    until_reconnected(&old).await;
    let loads = old.loads();
    assert_all(read_all(&old).await, Some(2));
    assert_eq!(old.loads(), loads, "what was loaded since is in use");
}

async fn without_info_a_running_process_still_replays(_: Stage) {
    let mut topology = Topology::start_with(Kind::Single, false, "user default on nopass ~* &* +@all -info");
    let app = app_on(&topology).await;
    fill(&app).await;
    topology.servers[0].run::<()>("SAVE");
    write_all(&app).await;
    topology.servers[0].restart();
    until_reconnected(&app).await;
    assert_nothing_is_old(&app).await;
}

async fn reloads_after_a_loss_keep_within_the_limit(mut stage: Stage) {
    for has_snapshot in [false, true] {
        let app = stage.app_with(|builder| builder.max_unlocked_loads(3)).await;
        app.crowd(20, async |app, id| find(&app, id).await).await;
        if has_snapshot {
            stage.server().run::<()>("SAVE");
        }
        stage.server_mut().restart();
        until_reconnected(&app).await;
        let hold = app.hold(20);
        let crowd = app.crowd(20, async |app, id| find(&app, id).await);
        until("the rest queue", async || (app.running(), app.cache.stats().queued_loads) == (3, 17)).await;
        drop(hold);
        assert_all(crowd.await, Some(1));
    }
}

async fn a_restart_of_the_application_leaves_the_cache_warm(stage: Stage) {
    let first = stage.app_with(with_filter).await;
    fill(&first).await;
    first.cache.shutdown().await.unwrap();
    // This one does not even say that it is leaving.
    drop(stage.app().await);
    let (loads, next) = (first.loads(), stage.app().await);
    assert_all(read_all(&next).await, Some(1));
    assert_eq!((next.loads(), stage.log()), (loads, String::new()));
}

async fn a_flush_or_a_new_connection_is_no_loss(stage: Stage) {
    let app = stage.app().await;
    stage.flush();
    save(&app, 1, 2).await.unwrap();
    stage.server().run::<()>("CLIENT KILL TYPE normal");
    until_reconnected(&app).await;
    assert_eq!((find(&app, 1).await, app.loads(), stage.logged("has lost data")), (Ok(Some(2)), 0, 0));
}

async fn app_on(topology: &Topology) -> App {
    App { cache: with_filter(topology.builder()).build().await.unwrap(), database: Default::default() }
}

/// A reader, a writer, and the primary of `user:1`, whose replica has all entries and will get no more writes.
async fn with_a_replica_cut_off(topology: &Topology) -> (App, App, usize) {
    let reader = app_on(topology).await;
    let writer = App { database: reader.database.clone(), ..app_on(topology).await };
    fill(&reader).await;
    assert_all(reader.crowd(30, async |app, id| find(&app, 100 + id).await).await, Some(1));
    let victim = if topology.kind == Kind::Cluster { topology.owner("t:{user:1}") } else { 0 };
    let (primary, replica) = (&topology.servers[victim], &topology.servers[topology.replica_of(victim)]);
    let number = |server: &testkit::server::Server, field| server.info(field).parse::<u64>().unwrap();
    // A server that has only just started could have its data from a file.
    until("the replica is not new", async || number(replica, "uptime_in_seconds") >= 3).await;
    let offset = number(primary, "master_repl_offset");
    until("the replica has it all", async || number(replica, "master_repl_offset") >= offset).await;
    replica.run::<()>("CONFIG SET masterauth wrong");
    replica.run::<()>("CLIENT KILL TYPE master");
    (reader, writer, victim)
}

fn fail_over(topology: &mut Topology, victim: usize) {
    let count = topology.primaries().len();
    topology.servers[victim].process.kill();
    wait_for("a failover", || (topology.primaries().len() == count).then_some(()));
}

async fn a_failover_loses_no_eviction_and_no_other_entry(kind: Kind) {
    let mut topology = Topology::replicated(kind);
    let (reader, writer, victim) = with_a_replica_cut_off(&topology).await;
    write_all(&writer).await;
    fail_over(&mut topology, victim);
    until_reconnected(&reader).await;
    assert_nothing_is_old(&reader).await;
    let loads = reader.loads();
    assert_all(reader.crowd(30, async |app, id| find(&app, 100 + id).await).await, Some(1));
    assert_eq!(reader.loads(), loads, "the cache is still warm");
}

async fn sentinel_replays_what_a_failover_lost(_: Stage) {
    a_failover_loses_no_eviction_and_no_other_entry(Kind::Sentinel).await;
}

async fn cluster_replays_what_a_failover_lost(_: Stage) {
    a_failover_loses_no_eviction_and_no_other_entry(Kind::Cluster).await;
}

async fn a_writer_that_is_gone_costs_the_older_entries(stage: Stage) {
    let mut topology = Topology::replicated(Kind::Sentinel);
    let (reader, writer, victim) = with_a_replica_cut_off(&topology).await;
    write_all(&writer).await;
    writer.cache.shutdown().await.unwrap();
    fail_over(&mut topology, victim);
    until("it has recovered", async || {
        assert_eq!(find(&reader, 1).await, Ok(Some(2)));
        stage.logged("Redis has lost data") > 0 && !reader.cache.stats().is_degraded
    })
    .await;
    assert_nothing_is_old(&reader).await;
}
