//! What format 1's first release stored. `released.txt` is all of Redis after commit cb26857 built the two filters and ran
//! `read_all`: a line for each string or hash field, with the key, the field or `-`, and the bytes in hex.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use cacheable_runtime::{Builder, Codec, Filter, Policy, cacheable};
use chrono::NaiveDate;
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::app::*;
use crate::stage::Stage;
use crate::values::{Comment, day, thread};

run_on!([Single]: entries_backups_tags_and_filters_open);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Row {
    id: Uuid,
    #[serde(alias = "title")]
    name: String,
    price: Option<Decimal>,
    extra: serde_json::Value,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Flat {
    #[serde(flatten)]
    counts: HashMap<String, u8>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    note: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind")]
enum Tagged {
    Sale { cents: u32 },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Newtype(u64);

/// The first release made up a key of this type to compute a fingerprint.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
struct Transparent(u64);

fn row() -> Row {
    Row { id: Uuid::from_u128(7), name: "Ada".into(), price: Some(Decimal::new(150, 2)), extra: serde_json::json!([1]) }
}

struct Repo<T>(T);

impl<T> Repo<T> {
    #[cacheable(key = "<codec>:generic", ttl = "never", cache = app.cache)]
    async fn count(app: &App, codec: &str) -> u8 {
        3
    }
}

#[cacheable(key = "<codec>:guarded:<id>", ttl = "never", fallback = "1h", tags = ["users", "own:<id>"], cache = app.cache)]
async fn guarded(app: &App, codec: &str, id: u64) -> Answer {
    app.select(id).await
}

async fn read_all(app: &App, codec: &str) {
    const FOR_EVER: Policy = Policy::new().ttl(Policy::NEVER).null_ttl(Policy::NEVER);
    macro_rules! read {
        ($($key:literal: $type:ty = $value:expr;)*) => {$({
            #[cacheable(key = $key, policy = FOR_EVER, cache = app.cache)]
            async fn load(app: &App, codec: &str) -> $type {
                $value
            }
            assert_eq!(load(app, codec).await, $value, $key);
        })*};
    }
    read! {
        "<codec>:row": Row = row();
        "<codec>:absent": Option<Row> = None;
        "<codec>:page": (Vec<Row>, u64) = (vec![row()], 1);
        "<codec>:by_name": BTreeMap<String, Row> = BTreeMap::from([("a".into(), row())]);
        "<codec>:by_id": BTreeMap<Uuid, Row> = BTreeMap::from([(Uuid::nil(), row())]);
        "<codec>:by_newtype": BTreeMap<Newtype, Row> = BTreeMap::from([(Newtype(1), row())]);
        "<codec>:by_transparent": BTreeMap<Transparent, Row> = BTreeMap::from([(Transparent(1), row())]);
        "<codec>:by_day": BTreeMap<NaiveDate, Row> = BTreeMap::from([(day(1), row())]);
        "<codec>:pair": (Decimal, Row) = (Decimal::ONE, row());
        "<codec>:flat": Flat = Flat { counts: (0..9).map(|n| (format!("n{n}"), n)).collect(), note: None };
        "<codec>:tagged": Tagged = Tagged::Sale { cents: 1 };
        "<codec>:tree": Comment = thread(50);
    }
    assert_eq!((Repo::<u8>::count(app, codec).await, guarded(app, codec, 1).await), (3, Ok(Some(1))));
}

fn with_filters(builder: Builder) -> Builder {
    let century = Duration::from_secs(100 * 365 * 24 * 3600);
    builder
        .filter(Filter::bloom("bloom", 100, 0.001).max_age(century))
        .filter(Filter::bitmap("bitmap").max_age(century))
}

const CODECS: [(Codec, &str); 2] = [(Codec::MessagePack, "msgpack"), (Codec::Json, "json")];

const RECORDED: &str = include_str!("released.txt");

fn recorded(text: &'static str) -> impl Iterator<Item = (&'static str, &'static str, Vec<u8>)> {
    text.lines().map(|line| {
        let [key, field, hex] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        (key, field, (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect())
    })
}

pub fn restore(stage: &Stage, text: &'static str) {
    for (key, field, bytes) in recorded(text) {
        let words = [b"HSET", key.as_bytes(), field.as_bytes(), &bytes];
        let words = if field == "-" { &[b"SET", words[1], words[3]][..] } else { &words };
        stage.server().try_run::<()>(words).unwrap();
    }
}

async fn entries_backups_tags_and_filters_open(stage: Stage) {
    restore(&stage, RECORDED);
    let app = stage.app_with(with_filters).await;
    for (_, codec) in CODECS {
        read_all(&app, codec).await;
    }
    assert_eq!((app.cache.stats().hits, app.cache.stats().loads), (28, 0));
    for name in ["bloom", "bitmap"] {
        let filter = app.cache.filter(name).unwrap();
        assert_eq!((filter.contains(7).await.unwrap(), filter.contains(70).await.unwrap()), (true, false));
    }
    app.set_down(true);
    app.cache.expire("json:guarded:1").await.unwrap();
    assert_eq!(guarded(&app, "json", 1).await, Ok(Some(1)));
    app.cache.evict_tag("own:1").await.unwrap();
    assert_eq!(guarded(&app, "msgpack", 1).await, Err(Failure::Down));
}
