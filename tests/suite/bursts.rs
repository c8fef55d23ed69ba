//! Great numbers of misses at once, and what they cost Redis.

use std::collections::HashSet;

use testkit::until;

use crate::app::*;
use crate::batches::find_many;
use crate::stage::{MINUTE, SECOND, Stage};

run_on!([Single]:
    overlapping_batches_load_each_id_once,
    a_slow_batch_of_100_000_keeps_its_locks,
    a_burst_of_50_000_misses_is_stored,
    a_user_who_may_not_run_evalsha_sends_scripts_as_text,
);
run_on!([Single, Cluster]: lost_scripts_are_sent_again);

/// Far shorter than the bursts take.
async fn impatient_app(stage: &Stage) -> App {
    stage.app_with(|builder| builder.redis_timeout(2 * SECOND)).await
}

fn entries(stage: &Stage) -> usize {
    stage.server().try_run(&["EVAL", "return #redis.call('KEYS', 't:{user:*}')", "0"]).unwrap()
}

async fn overlapping_batches_load_each_id_once(stage: Stage) {
    let apps = [impatient_app(&stage).await, impatient_app(&stage).await];
    let mut random = fastrand::Rng::with_seed(7);
    let batches: Vec<Vec<u64>> = (0..40).map(|_| random.choose_multiple(0..50_000, 1000)).collect();
    let distinct = HashSet::<&u64>::from_iter(batches.iter().flatten()).len();
    let start = |(ids, app): (Vec<u64>, &App)| app.spawn(async move |app| find_many(&app, &ids).await.unwrap().len());
    for batch in batches.into_iter().zip(apps.iter().cycle()).map(start).collect::<Vec<_>>() {
        assert_eq!(batch.await.unwrap(), 1000);
    }
    // One `SET` is for the lock, and one for the value.
    let sets = stage.server().calls("set") as usize;
    println!("{distinct} ids, {} loads, {sets} SETs", stage.database.loads());
    assert_eq!((stage.database.loads(), entries(&stage)), (distinct, distinct), "{}", stage.log());
    assert!(sets <= 5 * distinct);
    assert_eq!(apps.map(|app| app.cache.stats().outages), [0, 0]);
}

async fn a_slow_batch_of_100_000_keeps_its_locks(stage: Stage) {
    let app = stage.app_with(|builder| builder.redis_timeout(2 * SECOND).max_hold(300 * SECOND)).await;
    let ids = Vec::from_iter(0..100_000);
    let hold = app.hold(1);
    let batch = app.spawn(async move |app| find_many(&app, &ids).await.unwrap().len());
    for command in ["set", "pexpire"] {
        // In steps, since a busy machine can take minutes for all.
        for count in (10_000..=100_000).step_by(10_000) {
            until("more locks are taken and renewed", async || stage.server().calls(command) >= count).await;
        }
    }
    drop(hold);
    assert_eq!((batch.await.unwrap(), app.loads(), entries(&stage)), (100_000, 100_000, 100_000), "{}", stage.log());
    assert_eq!((app.cache.stats().outages, app.cache.stats().redis_errors), (0, 0));
}

async fn a_burst_of_50_000_misses_is_stored(stage: Stage) {
    // No lock lapses or is renewed, however long a busy machine takes.
    let app =
        stage.app_with(|builder| builder.redis_timeout(2 * SECOND).lease(60 * MINUTE).max_hold(60 * MINUTE)).await;
    assert_all(app.crowd(50_000, async |app, id| find(&app, id).await).await, Some(1));
    let bytes: usize = stage.server().info("total_net_input_bytes").parse().unwrap();
    println!("{} stored, and {} bytes sent for each miss", entries(&stage), bytes / 50_000);
    assert!(entries(&stage) >= 47_500, "{}", stage.log());
    assert!(bytes / 50_000 < 700);
    assert_eq!(app.cache.stats().outages, 0);
}

async fn miss_hit_and_evict(app: &App, id: u64) {
    let loads = app.loads();
    assert_all(vec![find(app, id).await, find(app, id).await], Some(1));
    update(app, id, 2).await;
    assert_all(vec![find(app, id).await, find(app, id).await], Some(2));
    assert_eq!((app.loads() - loads, app.cache.stats().redis_errors), (2, 0));
}

async fn lost_scripts_are_sent_again(stage: Stage) {
    let app = stage.app().await;
    for id in 0..20 {
        miss_hit_and_evict(&app, id).await;
        stage.topology.servers.iter().for_each(|server| server.run("SCRIPT FLUSH"));
    }
}

async fn a_user_who_may_not_run_evalsha_sends_scripts_as_text(stage: Stage) {
    stage.server().run::<()>("ACL SETUSER default -evalsha");
    let app = stage.app().await;
    for id in 0..3 {
        miss_hit_and_evict(&app, id).await;
    }
}
