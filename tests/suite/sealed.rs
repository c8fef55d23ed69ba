//! Compression and encryption.

use cacheable_runtime::{Builder, Settings, cacheable};
use testkit::until;

use crate::app::*;
use crate::settings::refusal;
use crate::stage::{SECOND, Stage};

run_on!([Memory, Single, Cluster, Sentinel]: sealed_values_read_back_and_are_audited);
run_on!([Single]:
    only_large_values_that_shrink_are_compressed,
    each_flipped_byte_is_a_counted_miss,
    a_moved_value_a_wrong_key_and_a_plain_entry_are_counted_misses,
    keys_rotate_without_a_miss,
    wrong_keys_are_refused,
);

const SECRET: &str = "Ada Lovelace";

#[cacheable(key = "letter:<id>", tags = "letters", fallback = "1h", cache = app.cache)]
async fn letter(app: &App, id: u64) -> Option<String> {
    app.select(id).await.unwrap().map(|version| format!("{SECRET} {version}. ").repeat(id as usize))
}

#[cacheable(key = "letter:<id>", tags = "letters", cache = app.cache)]
async fn as_number(app: &App, id: u64) -> u64 {
    id
}

fn with_keys(ids: &[u8]) -> impl Fn(Builder) -> Builder {
    move |builder| builder.encryption_keys(ids.iter().map(|&id| (id.into(), [id; 32])))
}

fn stored(stage: &Stage, id: u64) -> Vec<u8> {
    stage.redis(&format!("GET t:{{letter:{id}}}"))
}

fn store(stage: &Stage, id: u64, bytes: &[u8]) {
    stage.server().try_run::<()>(&[b"SET", format!("t:{{letter:{id}}}").as_bytes(), bytes]).unwrap();
    stage.redis::<()>(&format!("UNLINK t:{{letter:{id}}}:backup"));
}

async fn assert_counted_miss(app: &App, id: u64) {
    let before = (app.loads(), app.cache.stats().unreadable);
    assert_eq!(letter(app, id).await, (id < ABSENT).then(|| format!("{SECRET} 1. ").repeat(id as usize)));
    assert_eq!((app.loads() - 1, app.cache.stats().unreadable - 1), before);
}

async fn sealed_values_read_back_and_are_audited(stage: Stage) {
    let sealing = |builder: Builder| with_keys(&[1])(builder.compress_above(100));
    let (one, other) = stage.two_apps_with(sealing).await;
    for id in [1, 1000, ABSENT] {
        assert_eq!(letter(&one, id).await, letter(&other, id).await);
    }
    assert_eq!((one.loads(), as_number(&one, 1).await, one.cache.stats().unreadable), (3, 1, 1));
    if !stage.is_in_memory() {
        let bytes = stored(&stage, 1000);
        assert!(bytes.len() < 500 && !String::from_utf8_lossy(&bytes).contains(SECRET));
    }

    let auditor = stage.app_with(|builder| sealing(builder).audit(1.0).lease(2 * SECOND)).await;
    until("it is stored", async || letter(&auditor, 2).await.is_some() && auditor.cache.stats().audits > 0).await;
    auditor.update(2, 2);
    letter(&auditor, 2).await;
    until("the audit finds it", async || auditor.cache.stats().audit_mismatches == 1).await;
}

async fn only_large_values_that_shrink_are_compressed(stage: Stage) {
    let settings: Settings = toml::from_str("compress_above = '1 KiB'").unwrap();
    let app = stage.app_with(|builder| builder.settings(&settings).unwrap()).await;
    let eager = stage.app_with(|builder| builder.compress_above(0)).await;
    let (plain, encrypting) = (stage.app().await, stage.app_with(with_keys(&[1])).await);
    for (app, id, encoding) in [(&app, 50, 1), (&app, 100, 0x11), (&eager, 1, 1), (&encrypting, 2, 0x21)] {
        letter(app, id).await;
        assert_eq!(stored(&stage, id)[1], encoding);
    }
    assert!(letter(&plain, 100).await.is_some() && plain.loads() == 4);
}

async fn each_flipped_byte_is_a_counted_miss(stage: Stage) {
    const TIMES: std::ops::Range<usize> = 24..36;
    let (encrypting, compressing) =
        (stage.app_with(with_keys(&[1])).await, stage.app_with(|builder| builder.compress_above(0)).await);
    for id in [1, ABSENT] {
        letter(&encrypting, id).await;
        let whole = stored(&stage, id);
        for at in (0..whole.len()).filter(|at| !TIMES.contains(at)) {
            let mut damaged = whole.clone();
            damaged[at] ^= 1 << (at % 8);
            store(&stage, id, &damaged);
            assert_counted_miss(&encrypting, id).await;
        }
    }
    letter(&compressing, 20).await;
    let whole = stored(&stage, 20);
    for at in 44..whole.len() {
        let mut damaged = whole.clone();
        damaged[at] ^= 0x80;
        store(&stage, 20, &damaged);
        assert_counted_miss(&compressing, 20).await;
    }
}

async fn a_moved_value_a_wrong_key_and_a_plain_entry_are_counted_misses(stage: Stage) {
    let app = stage.app_with(with_keys(&[1])).await;
    let same_id = stage.app_with(|builder| builder.encryption_keys([(1, [9; 32])])).await;
    let (other_id, plain) = (stage.app_with(with_keys(&[2])).await, stage.app().await);
    letter(&app, 1).await;
    let sealed = stored(&stage, 1);
    store(&stage, 2, &sealed);
    assert_counted_miss(&app, 2).await;
    for reader in [&same_id, &other_id, &plain] {
        store(&stage, 1, &sealed);
        assert_counted_miss(reader, 1).await;
    }
    store(&stage, 1, &stored(&stage, 1));
    assert_counted_miss(&app, 1).await;
}

async fn keys_rotate_without_a_miss(stage: Stage) {
    let text = format!("encryption_keys = ['2:{}', '1: {}']", "02".repeat(32), "01".repeat(32));
    let settings: Settings = toml::from_str(&text).unwrap();
    let before = stage.app_with(with_keys(&[1, 2])).await;
    let after = stage.app_with(|builder| builder.settings(&settings).unwrap()).await;
    assert_eq!(
        [letter(&before, 1).await, letter(&after, 2).await],
        [letter(&after, 1).await, letter(&before, 2).await]
    );
    let last = stage.app_with(with_keys(&[2])).await;
    assert!(letter(&last, 2).await.is_some() && last.loads() == 2);
    assert!(!format!("{settings:?}").contains("0202"));
}

async fn wrong_keys_are_refused(stage: Stage) {
    assert!(refusal(with_keys(&[])(stage.builder())).await.contains("needs a key"));
    assert!(refusal(with_keys(&[1, 2, 1])(stage.builder())).await.contains("two have the id 1"));
}
