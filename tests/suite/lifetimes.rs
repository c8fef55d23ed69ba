//! How long entries live.

use std::time::Duration;

use std::time::Instant;

use cacheable_runtime::{Policy, cache_put, cacheable};
use testkit::until;

use crate::app::*;
use crate::stage::{MINUTE, SECOND, Stage};

run_on!([Single]: lifetimes_spread_over_the_whole_jitter_range, a_none_lives_null_ttl_at_most, the_default_jitter_never_lengthens_a_closures_ttl, a_none_does_not_outlive_the_ttl_by_default);
run_on!([Memory]: in_memory_lifetimes_spread_too);
run_on!([Memory, Single]:
    a_ttl_can_come_from_the_value_or_be_never,
    a_null_ttl_of_zero_stores_no_none,
    a_policy_is_shared_and_overridden,
    an_operator_can_change_a_lifetime,
    a_hot_key_outlives_its_ttl_and_a_cold_one_does_not,
);

/// Milliseconds from the grant of its lock to its expiry. Redis's own count of the time left must agree.
fn lifetime(stage: &Stage, id: u64) -> u64 {
    let bytes: Vec<u8> = stage.redis(&format!("GET t:{{user:{id}}}"));
    let number = |bytes: &[u8]| bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte));
    let (life, left) = (number(&bytes[30..36]) - number(&bytes[24..30]), stage.redis(&format!("PTTL t:{{user:{id}}}")));
    assert!((life - 30_000..=life).contains(&left), "{left} of {life}");
    life
}

async fn lifetimes_spread_over_the_whole_jitter_range(stage: Stage) {
    let app = stage.app().await;
    let started = Instant::now();
    app.crowd(500, async |app, id| find(&app, id).await).await;
    let longest_load = started.elapsed().as_millis() as u64 + 1;
    let mut tenths = [0; 10];
    for id in 0..500 {
        let extra = lifetime(&stage, id) - 30 * 60_000;
        assert!((60_000..=300_000 + longest_load).contains(&extra));
        tenths[((extra.min(300_000) - 60_000) / 24_001) as usize] += 1;
    }
    assert!(tenths.iter().all(|count| (12..110).contains(count)), "{tenths:?}");
}

async fn a_none_lives_null_ttl_at_most(stage: Stage) {
    let app = stage.app().await;
    for id in ABSENT..ABSENT + 20 {
        let started = Instant::now();
        assert_eq!(find(&app, id).await, Ok(None));
        let load = started.elapsed().as_millis() as u64 + 1;
        assert!((300_000..=300_000 + load).contains(&lifetime(&stage, id)));
        assert!(stage.redis::<u64>(&format!("PTTL t:{{user:{id}}}")) <= 300_000);
    }
    backed_up(&app, ABSENT + 20).await.unwrap();
    assert_eq!(stage.keys("*:backup").len(), 0);
}

async fn the_default_jitter_never_lengthens_a_closures_ttl(stage: Stage) {
    #[cacheable(key = "user:<id>", ttl = |_| 60 * MINUTE, cache = app.cache)]
    async fn token(app: &App, id: u64) -> Answer {
        app.select(id).await
    }
    stage.app().await.crowd(100, async |app, id| token(&app, id).await).await;
    let lives: std::collections::BTreeSet<u64> = (0..100).map(|id| lifetime(&stage, id)).collect();
    assert!(lives.len() > 90 && lives.iter().all(|life| (3_240_000..=3_600_000).contains(life)), "{lives:?}");
}

async fn a_none_does_not_outlive_the_ttl_by_default(stage: Stage) {
    #[cacheable(key = "user:<id>", ttl = "200ms", cache = app.cache)]
    async fn brief(app: &App, id: u64) -> Answer {
        app.select(id).await
    }
    let app = stage.app().await;
    brief(&app, ABSENT).await.unwrap();
    assert!(stage.redis::<i64>(&format!("PTTL t:{{user:{ABSENT}}}")) <= 200);
}

async fn in_memory_lifetimes_spread_too(stage: Stage) {
    let app = stage.app().await;
    let expired_after = async |time| {
        app.cache.advance(time).unwrap();
        let before = app.loads();
        app.crowd(1000, async |app, id| find(&app, id).await).await;
        app.loads() - before
    };
    assert_eq!(expired_after(Duration::ZERO).await, 1000);
    assert_eq!(expired_after(30 * MINUTE).await, 0);
    let first_half = expired_after(3 * MINUTE).await;
    assert!((350..700).contains(&first_half), "{first_half}");
    assert_eq!(expired_after(2 * MINUTE + SECOND).await, 1000 - first_half);
}

async fn a_ttl_can_come_from_the_value_or_be_never(stage: Stage) {
    #[cacheable(key = "user:<id>", ttl = |version| *version * MINUTE, jitter = "0s", cache = app.cache)]
    async fn by_value(app: &App, id: u64) -> Answer {
        app.select(id).await
    }
    #[cacheable(key = "user:<id>", ttl = "never", cache = app.cache)]
    async fn for_ever(app: &App, id: u64) -> Answer {
        app.select(id).await
    }
    let app = stage.app().await;
    app.update(1, 7);
    for (time, loads) in [(Duration::ZERO, 2), (6 * MINUTE, 2), (MINUTE + SECOND, 3), (10_000_000 * MINUTE, 4)] {
        stage.age(&app, "user:1", time);
        assert_eq!((by_value(&app, 1).await, for_ever(&app, 2).await, app.loads()), (Ok(Some(7)), Ok(Some(1)), loads));
    }
    assert!(stage.is_in_memory() || stage.redis::<i64>("PTTL t:{user:2}") == -1);
}

async fn a_null_ttl_of_zero_stores_no_none(stage: Stage) {
    #[cacheable(key = "user:<id>", null_ttl = "0s", cache = app.cache)]
    async fn forgetful(app: &App, id: u64) -> Answer {
        app.select(id).await
    }
    let app = stage.app().await;
    assert_all(vec![forgetful(&app, ABSENT).await, forgetful(&app, ABSENT).await], None);
    assert_eq!(app.loads(), 2);
}

async fn a_policy_is_shared_and_overridden(stage: Stage) {
    const USERS: Policy = Policy::new().version(3).ttl(Duration::from_secs(3600)).jitter_percent(0);
    #[cacheable(key = "user:1", policy = USERS, cache = app.cache)]
    async fn read(app: &App) -> Answer {
        app.select(1).await
    }
    #[cache_put(key = "user:1", policy = USERS, ttl = "5m", cache = app.cache)]
    async fn write(app: &App) -> u32 {
        9
    }
    let app = stage.app().await;
    write(&app).await;
    assert_eq!(read(&app).await, Ok(Some(9)));
    stage.age(&app, "user:1", 6 * MINUTE);
    assert_eq!(read(&app).await, Ok(Some(1)));
}

async fn an_operator_can_change_a_lifetime(stage: Stage) {
    let app = stage.app().await;
    assert!(!app.cache.set_ttl("user:1", MINUTE).await.unwrap());
    find(&app, 1).await.unwrap();
    for (ttl, time, loads) in
        [(100 * MINUTE, 90 * MINUTE, 1), (MINUTE, 2 * MINUTE, 2), (Policy::NEVER, 999 * MINUTE, 2)]
    {
        assert!(app.cache.set_ttl("user:1", ttl).await.unwrap());
        stage.age(&app, "user:1", time);
        assert_eq!((find(&app, 1).await, app.loads()), (Ok(Some(1)), loads));
    }
}

async fn a_hot_key_outlives_its_ttl_and_a_cold_one_does_not(stage: Stage) {
    #[cacheable(key = "user:<id>", ttl = "2s", jitter = "0s", hot_ttl = "1h", cache = app.cache)]
    async fn heated(app: &App, id: u64) -> Answer {
        app.select(id).await
    }
    let app = stage.app_with(|builder| builder.hot_rate(20)).await;
    // A pause of the machine can cool the key, so it has many chances to last twice its `ttl`.
    let mut loaded = (0, std::time::Instant::now());
    heated(&app, 2).await.unwrap();
    until("the hot key has lasted", async || {
        futures_util::future::join_all((0..20).map(|_| heated(&app, 1))).await;
        if app.loads() != loaded.0 {
            loaded = (app.loads(), std::time::Instant::now());
        }
        loaded.1.elapsed() > 4 * SECOND
    })
    .await;
    app.update(2, 2);
    assert_eq!(heated(&app, 2).await, Ok(Some(2)));
}
