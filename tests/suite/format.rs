//! What is stored in Redis. The golden bytes are a promise to running fleets: see `docs/internals/format.md`.

use std::collections::BTreeMap;

use cacheable_runtime::{Codec, Filter, Policy, cacheable};
use serde::{Deserialize, Serialize};

use crate::app::*;
use crate::filters::members;
use crate::stage::Stage;

run_on!([Single]:
    entries_are_stored_as_these_bytes,
    recorded_entries_open,
    filters_are_stored_as_these_bytes,
    a_value_over_16_mib_is_returned_and_not_stored,
    message_pack_keeps_what_json_cannot,
    no_damage_to_an_entry_panics,
);
run_on!([Single, Cluster]: garbage_at_any_key_is_a_miss_that_heals);
run_on!([Memory]: in_a_debug_build_memory_mangles_values_as_redis_would);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct User {
    id: u64,
    name: String,
}

#[cacheable(key = "user:<id>", ttl = "never", version = 2, cache = app.cache)]
async fn user(app: &App, id: u64) -> Option<User> {
    app.select(id).await.unwrap().map(|_| User { id, name: "Ada".into() })
}

/// The dots stand for the write id and the two times.
const GOLDEN: [(Codec, u64, &str); 3] = [
    (Codec::MessagePack, 1, "01010000 00000002 f1e43e2782aec6a2 .. 82a2696401a46e616d65a3416461"),
    (Codec::Json, 2, "01020000 00000002 f1e43e2782aec6a2 .. 7b226964223a322c226e616d65223a22416461227d"),
    (Codec::MessagePack, ABSENT, "01010100 00000002 f1e43e2782aec6a2 .."),
];

fn digits(golden: &str) -> String {
    golden.replace("..", &"00".repeat(20)).replace(' ', "")
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn set(stage: &Stage, key: &str, bytes: &[u8]) {
    stage.owner(key).try_run::<()>(&[b"SET", key.as_bytes(), bytes]).unwrap();
}

async fn entries_are_stored_as_these_bytes(stage: Stage) {
    for (codec, id, golden) in GOLDEN {
        user(&stage.app_with(|builder| builder.codec(codec)).await, id).await;
        let mut bytes: Vec<u8> = stage.redis(&format!("GET t:{{user:{id}}}"));
        bytes[16..36].fill(0);
        assert_eq!(hex(&bytes), digits(golden));
    }
    let app = stage.app().await;
    backed_up(&app, 3).await.unwrap();
    assert_eq!(stage.redis::<Vec<u8>>("GET t:{user:3}:backup"), stage.redis::<Vec<u8>>("GET t:{user:3}"));
}

async fn recorded_entries_open(stage: Stage) {
    let app = stage.app().await;
    for (_, id, golden) in GOLDEN {
        let digits = digits(golden);
        let bytes = (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap());
        set(&stage, &format!("t:{{user:{id}}}"), &bytes.collect::<Vec<_>>());
        assert_eq!(user(&app, id).await, (id != ABSENT).then(|| User { id, name: "Ada".into() }));
    }
    assert_eq!(app.loads(), 0);
}

async fn filters_are_stored_as_these_bytes(stage: Stage) {
    let filters = [Filter::bloom("a", 100, 0.01), Filter::bloom("b", 100, 0.01), Filter::bitmap("c")];
    let app =
        stage.app_with(|builder| filters.into_iter().fold(builder, |builder, filter| builder.filter(filter))).await;
    app.cache.filter("a").unwrap().rebuild(|| members(42..43)).await.unwrap();
    for name in ["b", "c"] {
        app.cache.filter(name).unwrap().rebuild(|| members(0..0)).await.unwrap();
        app.cache.filter(name).unwrap().add(42).await.unwrap();
    }
    // A rebuild sets bits in Rust, and an add in Lua.
    for name in ["a", "b"] {
        let mut bytes: Vec<u8> = stage.redis(&format!("GET t:#bloom:{{{name}:4}}"));
        bytes[8..20].fill(0);
        assert_eq!(
            hex(&bytes),
            digits("4631 0007 00000040 000000000000 000000000000 000000000001 000000000064 0004400028040050")
        );
    }
    assert_eq!(hex(&stage.redis::<Vec<u8>>("HGET t:#bitmap:{c:49} 0")), format!("{:0<64}", "000000000020"));
}

async fn a_value_over_16_mib_is_returned_and_not_stored(stage: Stage) {
    let app = stage.app().await;
    let load = || async { Ok::<_, ()>(Some("x".repeat(17 << 20))) };
    assert_eq!(app.cache.get_or_load("big", &Policy::new(), load).await.unwrap().unwrap().len(), 17 << 20);
    assert_eq!((stage.keys("*").len(), app.cache.stats().unstorable), (0, 1));
}

async fn message_pack_keeps_what_json_cannot(stage: Stage) {
    #[cacheable(key = "odd", cache = app.cache)]
    async fn odd(app: &App) -> (f64, BTreeMap<(u8, u8), u8>) {
        (f64::NAN, [((1, 2), 3)].into())
    }
    for (codec, hits) in [(Codec::Json, 0), (Codec::MessagePack, 1)] {
        let app = stage.app_with(|builder| builder.codec(codec)).await;
        for _ in 0..2 {
            let (number, map) = odd(&app).await;
            assert!(number.is_nan() && map[&(1, 2)] == 3);
        }
        assert_eq!(app.cache.stats().hits, hits);
    }
}

async fn no_damage_to_an_entry_panics(stage: Stage) {
    let (app, mut random) = (stage.app().await, fastrand::Rng::with_seed(5));
    user(&app, 1).await;
    let whole: Vec<u8> = stage.redis("GET t:{user:1}");
    for length in 0..whole.len() {
        set(&stage, "t:{user:1}", &whole[..length]);
        assert_eq!(user(&app, 1).await.unwrap().name, "Ada");
    }
    // Lengths of 4 GiB, and nesting without end.
    for payload in [vec![0xdb, 255, 255, 255, 255], vec![0xdf, 255, 255, 255, 255], b"\x81\xa1x".repeat(100_000)] {
        set(&stage, "t:{user:1}", &[&whole[..36], &payload].concat());
        assert_eq!(user(&app, 1).await.unwrap().name, "Ada");
    }
    for _ in 0..200 {
        let noise: Vec<u8> = (0..random.usize(1..40)).map(|_| random.u8(..)).collect();
        set(&stage, "t:{user:1}", &[&whole[..36], &noise].concat());
        assert_eq!(user(&app, 1).await.unwrap().name, "Ada");
    }
    assert_eq!(app.cache.stats().unreadable as usize, whole.len() + 203);
}

async fn garbage_at_any_key_is_a_miss_that_heals(stage: Stage) {
    let app = stage.app().await;
    for (id, command) in ["SET", "LPUSH", "SADD"].into_iter().enumerate() {
        for suffix in ["", ":backup", ":lock"] {
            stage.redis::<()>(&format!("{command} t:{{user:{id}}}{suffix} garbage"));
        }
        assert_all(vec![backed_up(&app, id as u64).await, backed_up(&app, id as u64).await], Some(1));
        assert_eq!((app.loads(), app.cache.stats().misses), (id + 1, id as u64 + 1));
    }
    assert!(app.cache.stats().unreadable >= 1);
}

async fn in_a_debug_build_memory_mangles_values_as_redis_would(stage: Stage) {
    #[derive(Clone, Serialize, Deserialize)]
    struct Account {
        #[serde(skip)]
        secret: u32,
    }
    #[cacheable(key = "account", lossy = true, cache = app.cache)]
    async fn account(app: &App) -> Account {
        Account { secret: 7 }
    }
    #[cacheable(key = "patch", cache = app.cache)]
    async fn patch(app: &App) -> Vec<Option<Option<u8>>> {
        vec![Some(None)]
    }
    let app = stage.app().await;
    account(&app).await;
    assert_eq!(account(&app).await.secret, if cfg!(debug_assertions) { 0 } else { 7 });
    assert_eq!([patch(&app).await, patch(&app).await], [[Some(None)]; 2]);
    assert_eq!(app.cache.stats().unstorable, if cfg!(debug_assertions) { 2 } else { 0 });
}
