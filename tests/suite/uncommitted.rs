//! Calls that are given a transaction, with no `deferred` around them. The package `drivers` has those of real drivers.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use cacheable_runtime::{Policy, cache_evict, cache_put, cacheable, cacheable_batch, deferred, deferred_with_hits};
use testkit::until;

use crate::app::*;
use crate::local::{near, until_local};
use crate::stage::{MINUTE, SECOND, Stage};
use crate::tags::tagged;

run_on!([Memory, Single, Cluster]:
    a_read_in_a_transaction_neither_hits_nor_stores,
    the_old_value_is_gone_a_second_after_the_commit,
    a_rollback_leaves_nothing_of_a_put,
);
run_on!([Memory, Single]:
    a_hold_ends_after_max_hold_and_deferred_needs_none,
    one_tenants_transaction_does_not_slow_another,
    deferred_inside_a_transaction_keeps_the_hold,
    a_transaction_does_not_take_a_hit_that_was_built_on_what_it_evicts,
    nothing_is_built_on_a_read_in_a_transaction,
);
run_on!([Single]: the_hold_outlives_its_writer, a_flush_does_not_end_the_hold);

/// Its rows are its own until the test commits them.
#[derive(Default)]
struct Transaction(HashMap<u64, u32>);

#[cacheable(key = "user:<id>", local = "1h", cache = app.cache)]
async fn find_in(app: &App, transaction: &Transaction, id: u64) -> Answer {
    Ok(transaction.0.get(&id).copied().or(app.select(id).await?))
}

#[cacheable_batch(each = id in ids, key = "user:<id>", cache = app.cache)]
async fn find_all_in(app: &App, transaction: &Transaction, ids: &[u64]) -> HashMap<u64, u32> {
    ids.iter().map(|id| (*id, transaction.0[id])).collect()
}

#[cache_evict(key = "user:<id>", cache = app.cache)]
async fn update_in(app: &App, transaction: &mut Transaction, id: u64) {
    transaction.0.insert(id, 2);
}

#[cache_evict(tags = "own:<id>", cache = app.cache)]
async fn update_tagged_in(app: &App, transaction: &mut Transaction, id: u64) {
    transaction.0.insert(id, 2);
}

#[cache_put(key = "user:<id>", cache = app.cache)]
async fn save_in(app: &App, transaction: &mut Transaction, id: u64) -> u32 {
    transaction.0.insert(id, 2);
    2
}

#[cacheable(key = "page:<id>", local = "1h", hot_ttl = "1h", cache = app.cache)]
async fn page(app: &App, id: u64) -> Answer {
    find(app, id).await
}

#[cacheable(key = "post:<id>", tags = "own:<result.0>", cache = app.cache)]
async fn post(app: &App, id: u64) -> (u64, Option<u32>) {
    (id, app.select(id).await.unwrap())
}

async fn a_read_in_a_transaction_neither_hits_nor_stores(stage: Stage) {
    let app = stage.app().await;
    until_local(&app, 1).await;
    let transaction = Transaction([(1, 7), (2, 7)].into());
    assert_all(vec![find_in(&app, &transaction, 1).await, find_in(&app, &transaction, 2).await], Some(7));
    assert_eq!(find_all_in(&app, &transaction, &[1, 2]).await, transaction.0);
    assert_all(vec![find(&app, 1).await, find(&app, 2).await], Some(1));
    assert_eq!((app.cache.stats().bypassed, stage.logged("it is in a transaction")), (4, 2));
    assert_eq!(deferred_with_hits(find_in(&app, &transaction, 1)).await, Ok(Some(1)));
}

/// Lets the second pass that the promise allows.
async fn a_second_later(stage: &Stage, app: &App) {
    if stage.is_in_memory() { app.cache.advance(SECOND).unwrap() } else { tokio::time::sleep(SECOND).await }
}

async fn the_old_value_is_gone_a_second_after_the_commit(stage: Stage) {
    let (reader, writer) = stage.two_apps().await;
    let (reader, tenant, mut transaction) = (reader.shared(), reader.tenant("a"), Transaction::default());
    let read_all = async || {
        let of_tag = [tagged(&reader, 4).await, tagged(&tenant, 4).await, Ok(post(&reader, 4).await.1)];
        let of_key =
            [near(&reader, 1).await, near(&tenant, 1).await, backed_up(&reader, 2).await, page(&reader, 3).await];
        of_tag.into_iter().chain(of_key).collect()
    };
    assert_all(read_all().await, Some(1));
    update_in(&writer, &mut transaction, 1).await;
    save_in(&writer, &mut transaction, 2).await;
    update_in(&writer, &mut transaction, 3).await;
    update_tagged_in(&writer, &mut transaction, 4).await;
    // None of these may end the hold, or outlast it.
    writer.cache.evict_all(["user:1", "user:2"]).await.unwrap();
    save(&writer, 3, 1).await.unwrap();
    for _ in 0..2 {
        assert_all(read_all().await, Some(1));
    }
    assert!(!reader.cache.set_ttl("user:2", Policy::NEVER).await.unwrap());
    transaction.0.iter().for_each(|(&id, &version)| writer.update(id, version));
    a_second_later(&stage, &reader).await;
    assert_all(read_all().await, Some(2));
}

async fn the_hold_outlives_its_writer(stage: Stage) {
    let (reader, writer) = stage.two_apps().await;
    update_in(&writer, &mut Transaction::default(), 1).await;
    writer.cache.shutdown().await.unwrap();
    until("an entry is served meanwhile", async || find(&reader, 1).await.is_ok() && reader.cache.stats().hits > 0)
        .await;
    reader.update(1, 2);
    a_second_later(&stage, &reader).await;
    assert_eq!(find(&reader, 1).await, Ok(Some(2)));
    assert!(stage.redis::<u64>("PTTL t:#hold:{user:1}") <= 60_000);
}

async fn a_rollback_leaves_nothing_of_a_put(stage: Stage) {
    let app = stage.app().await;
    find(&app, 1).await.unwrap();
    save_in(&app, &mut Transaction::default(), 1).await;
    assert_eq!((find(&app, 1).await, app.loads()), (Ok(Some(1)), 2));
}

/// Whether an entry that is loaded now may live for long.
async fn lasts(app: &App, id: u64) -> bool {
    find(app, id).await.unwrap();
    app.cache.set_ttl(cacheable_runtime::key!("user:<id>"), MINUTE).await.unwrap()
}

async fn a_hold_ends_after_max_hold_and_deferred_needs_none(stage: Stage) {
    let max_hold = Duration::from_millis(300);
    let app = stage.app_with(|builder| builder.lease(max_hold).max_hold(max_hold)).await;
    let started = Instant::now();
    update_in(&app, &mut Transaction::default(), 1).await;
    until("the hold has ended", async || lasts(&app, 1).await).await;
    assert!(started.elapsed() >= max_hold - Duration::from_millis(20));

    let app = stage.app().await;
    deferred(update_in(&app, &mut Transaction::default(), 2)).await;
    assert!(lasts(&app, 2).await);
    assert_eq!((app.cache.stats().held_evictions, stage.logged("a write may commit after it returns")), (0, 1));
}

async fn deferred_inside_a_transaction_keeps_the_hold(stage: Stage) {
    #[cache_evict(key = "other", cache = app.cache)]
    async fn check_out(app: &App, transaction: &mut Transaction) {
        deferred(update_in(app, transaction, 1)).await;
    }
    let app = stage.app().await;
    check_out(&app, &mut Transaction::default()).await;
    assert_eq!((lasts(&app, 1).await, app.cache.stats().held_evictions), (false, 1));
}

async fn a_flush_does_not_end_the_hold(stage: Stage) {
    let app = stage.app().await;
    update_in(&app, &mut Transaction::default(), 1).await;
    stage.flush();
    find(&app, 1).await.unwrap();
    app.update(1, 2);
    until("the old value is gone", async || find(&app, 1).await == Ok(Some(2))).await;
    assert!(!lasts(&app, 1).await);
}

async fn one_tenants_transaction_does_not_slow_another(stage: Stage) {
    let root = stage.app().await;
    update_in(&root.tenant("a"), &mut Transaction::default(), 1).await;
    let last = [lasts(&root.tenant("a"), 1).await, lasts(&root.shared(), 1).await, lasts(&root.tenant("b"), 1).await];
    assert_eq!(last, [false, false, true]);
}

async fn a_transaction_does_not_take_a_hit_that_was_built_on_what_it_evicts(stage: Stage) {
    #[cache_evict(key = "user:<id>", tags = "own:<id>", cache = app.cache)]
    async fn update_and_read(app: &App, id: u64) -> [Option<u32>; 2] {
        app.update(id, 3);
        [post(app, id).await.1, page(app, id).await.unwrap()]
    }
    let app = stage.app().await;
    let read_both = async || [post(&app, 1).await.1, page(&app, 1).await.unwrap()];
    until("both are cached", async || read_both().await == [Some(1); 2] && app.cache.stats().local_hits > 0).await;
    let transaction = async {
        update(&app, 1, 2).await;
        app.cache.evict_tag("own:1").await.unwrap();
        read_both().await
    };
    assert_eq!((deferred_with_hits(transaction).await, read_both().await), ([Some(2); 2], [Some(2); 2]));
    assert_eq!((update_and_read(&app, 1).await, read_both().await), ([Some(3); 2], [Some(3); 2]));
}

async fn nothing_is_built_on_a_read_in_a_transaction(stage: Stage) {
    #[cacheable(key = "report", cache = app.cache)]
    async fn report(app: &App, _version: u32) -> Answer {
        find_in(app, &Transaction([(1, _version)].into()), 1).await
    }
    let app = stage.app().await;
    assert_eq!([report(&app, 1).await, report(&app, 2).await], [Ok(Some(1)), Ok(Some(2))]);
    assert_eq!(stage.logged("calls a cached function in a transaction"), 1);
}
