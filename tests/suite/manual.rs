//! `Cache::entry`: the read and write paths without the attribute.

use cacheable_runtime::{Filter, Policy, deferred};

use crate::app::*;
use crate::filters::members;
use crate::stage::Stage;
use crate::tags::tagged;

run_on!([Memory, Single, Cluster, Sentinel]: it_shares_entries_and_tags_with_functions);
run_on!([Memory, Single]: a_load_asks_the_filter_and_a_put_admits, a_put_keeps_the_rules_of_the_attribute);

const POLICY: Policy = Policy::new();

async fn it_shares_entries_and_tags_with_functions(stage: Stage) {
    let (app, other) = stage.two_apps().await;
    let entry = app.cache.entry("user:1", &POLICY).tags(["users", "own:1"]);
    assert_eq!(entry.get::<u32>().await, None);
    tagged(&other, 1).await.unwrap();
    assert_eq!((entry.get::<u32>().await, entry.get::<String>().await), (Some(Some(1)), None));
    entry.put(Some(5_u32)).await;
    assert_all(vec![tagged(&other, 1).await, entry.get_or_load(|| app.select(1)).await], Some(5));
    entry.put(None::<u32>).await;
    assert_eq!(entry.get::<u32>().await, Some(None));
    other.cache.evict_tag("users").await.unwrap();
    assert_eq!((entry.get::<u32>().await, app.loads()), (None, 1));
}

async fn a_load_asks_the_filter_and_a_put_admits(stage: Stage) {
    let app = stage.app_with(|builder| builder.filter(Filter::bitmap("users"))).await;
    app.cache.filter("users").unwrap().rebuild(|| members(0..1)).await.unwrap();
    let entry = app.cache.entry("user:1", &POLICY).filter("users", 1);
    assert_eq!((entry.get_or_load(|| app.select(1)).await, app.loads()), (Ok(None), 0));
    entry.put(Some(1_u32)).await;
    app.cache.evict("user:1").await.unwrap();
    assert_eq!(entry.get_or_load(|| app.select(1)).await, Ok(Some(1)));
}

async fn a_put_keeps_the_rules_of_the_attribute(stage: Stage) {
    let app = stage.app().await;
    let entry = app.cache.entry("user:1", &POLICY);
    let (hold, load) = app.held(async |app| find(&app, 1).await).await;
    entry.put(Some(2_u32)).await;
    drop(hold);
    assert_eq!((load.await.unwrap(), find(&app, 1).await), (Ok(Some(1)), Ok(Some(2))));

    let overtaken = async || {
        entry.put(Some(4_u32)).await;
        Answer::Ok(Some(3))
    };
    assert_eq!((entry.put_with(overtaken).await, entry.get::<u32>().await), (Ok(Some(3)), None));
    entry.put(Some(5_u32)).await;
    deferred(entry.put(Some(6_u32))).await;
    assert_eq!(entry.get::<u32>().await, None);
}
