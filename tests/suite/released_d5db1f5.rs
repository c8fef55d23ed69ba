//! What format 1 gained by commit d5db1f5: namespaces, tags from the result, compression and encryption.
//! `released_d5db1f5.txt` is all of Redis after that commit ran `fill`, in the form of `released.txt`.

use std::time::Duration;

use cacheable_runtime::{Builder, Filter, Policy, cacheable};

use crate::app::*;
use crate::filters::members;
use crate::released::restore;
use crate::stage::Stage;

run_on!([Single]: entries_backups_tags_and_filters_open);

const FOR_EVER: Policy = Policy::new().ttl(Policy::NEVER).null_ttl(Policy::NEVER).fallback(Duration::from_secs(3600));

#[cacheable(key = "plain:<id>", tags = "own:<id>", policy = FOR_EVER, cache = app.cache)]
async fn plain(app: &App, id: u64) -> Answer {
    app.select(id).await
}

#[cacheable(key = "post:<id>", tags = ["posts", "by:<result.0>"], policy = FOR_EVER, cache = app.cache)]
async fn post(app: &App, id: u64) -> Result<Option<(u64, String)>, Failure> {
    Ok(app.select(id).await?.map(|version| (id + 100, version.to_string().repeat(200))))
}

#[cacheable(key = "page", policy = FOR_EVER, cache = app.cache)]
async fn page(app: &App) -> Result<Option<u32>, Failure> {
    Ok(post(app, 1).await?.map(|(_, text)| text.len() as u32))
}

/// A plain cache and a sealed one, each outside all namespaces and in a nested one.
async fn apps(stage: &Stage) -> Vec<App> {
    let filter = Filter::bitmap("ids").max_age(Duration::from_secs(100 * 365 * 24 * 3600));
    let sealed = |builder: Builder| builder.prefix("sealed").compress_above(100).encryption_keys([(1, [7; 32])]);
    let mut apps = Vec::new();
    for builder in [stage.builder().filter(filter), sealed(stage.builder())] {
        let app = stage.app_with(|_| builder).await;
        apps.extend([app.shared(), app.tenant("a").tenant("b:c")]);
    }
    apps
}

async fn read_all(app: &App) {
    assert_eq!((plain(app, 1).await, plain(app, ABSENT).await), (Ok(Some(1)), Ok(None)));
    assert_eq!((post(app, 1).await, post(app, ABSENT).await), (Ok(Some((101, "1".repeat(200)))), Ok(None)));
    assert_eq!(page(app).await, Ok(Some(200)));
}

#[allow(dead_code, reason = "it shows how the recorded data was made")]
async fn fill(stage: &Stage) {
    let apps = apps(stage).await;
    for app in &apps {
        read_all(app).await;
    }
    apps[1].cache.filter("ids").unwrap().rebuild(|| members(0..10)).await.unwrap();
}

async fn entries_backups_tags_and_filters_open(stage: Stage) {
    restore(&stage, include_str!("released_d5db1f5.txt"));
    let apps = apps(&stage).await;
    for app in &apps {
        read_all(app).await;
    }
    assert_eq!(stage.database.loads(), 0);
    let filter = apps[1].cache.filter("ids").unwrap();
    assert_eq!((filter.contains(7).await.unwrap(), filter.contains(70).await.unwrap()), (true, false));

    stage.database.set_down(true);
    // Only the tenants write, since that also evicts the shared entries.
    for app in apps.iter().skip(1).step_by(2) {
        app.cache.expire("post:1").await.unwrap();
        assert!(post(app, 1).await.is_ok(), "the backup opens");
        app.cache.evict_tag("by:101").await.unwrap();
        app.cache.evict_tag("own:1").await.unwrap();
    }
    for app in &apps {
        assert_eq!((post(app, 1).await, plain(app, 1).await), (Err(Failure::Down), Err(Failure::Down)));
    }
}
