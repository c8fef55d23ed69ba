//! A hit gives what the miss gave, or the value is not stored.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use cacheable_runtime::{Codec, Policy, cache_put, cacheable, cacheable_batch};
use chrono::NaiveDate;
use rust_decimal::Decimal;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

use crate::app::App;
use crate::stage::Stage;

run_on!([Memory, Single]:
    a_value_that_reads_back_as_another_is_not_stored,
    a_value_that_does_not_read_back_is_not_stored,
    a_field_that_is_never_written_is_noticed_without_any_other_trait,
    puts_and_batches_check_their_values_too,
    aliases_optional_fields_and_nan_still_hit,
    types_that_serde_can_round_trip_hit,
    a_tree_100_levels_deep_hits,
    a_tree_10_000_levels_deep_is_refused,
    a_huge_value_is_refused_without_being_read_to_its_end,
    no_made_up_input_reaches_a_types_own_code,
    a_serialize_for_binary_formats_only_hits,
);
run_on!([Memory]: a_value_too_large_for_memory_is_counted);
run_on!([Single]: deep_garbage_is_a_miss, a_value_too_large_for_a_local_copy_hits_in_redis);

/// Calls a cached function of the type twice. Gives both answers, and the hits and refusals that this took.
macro_rules! twice {
    ($app:expr, $type:ty, $value:expr $(, $option:ident = $setting:tt)*) => {{
        #[cacheable(key = "value", cache = app.cache $(, $option = $setting)*)]
        async fn load(app: &App, _value: &$type) -> $type {
            _value.clone()
        }
        let (app, value): (&App, $type) = ($app, $value);
        app.cache.evict("value").await.unwrap();
        let before = app.cache.stats();
        let answers = [load(app, &value).await, load(app, &value).await];
        let after = app.cache.stats();
        (value, answers, (after.hits - before.hits, after.unstorable - before.unstorable))
    }};
}
pub(crate) use twice;

macro_rules! assert_outcome {
    ($outcome:expr, $($call:tt)*) => {{
        let (value, answers, outcome) = twice!($($call)*);
        assert_eq!(answers.map(|answer| format!("{answer:?}")), [(); 2].map(|()| format!("{value:?}")));
        assert_eq!(outcome, $outcome, "{value:?}");
    }};
}

pub const HIT: (u64, u64) = (1, 0);
pub const REFUSED: (u64, u64) = (0, 2);

pub fn day(day: u32) -> NaiveDate {
    NaiveDate::from_ymd_opt(2026, 1, day).unwrap()
}

pub fn times_100<'de, D: Deserializer<'de>>(from: D) -> Result<u32, D::Error> {
    u32::deserialize(from).map(|number| number.wrapping_mul(100))
}

async fn apps(stage: &Stage) -> [App; 2] {
    [stage.app().await, stage.app_with(|builder| builder.codec(Codec::Json)).await]
}

#[allow(dead_code, reason = "only `Debug` reads the skipped fields")]
async fn a_value_that_reads_back_as_another_is_not_stored(stage: Stage) {
    macro_rules! cases {
        ($($extra:ident)?) => {{
            #[derive(Clone, Debug, Serialize, Deserialize $(, $extra)?)]
            #[serde(untagged)]
            enum Price {
                Plain { cents: u32 },
                Reduced { cents: u32, off: u32 },
            }
            #[derive(Clone, Debug, Serialize, Deserialize $(, $extra)?)]
            struct Login {
                #[serde(skip_serializing)]
                totp_secret: Option<String>,
            }
            #[derive(Clone, Debug, Serialize, Deserialize $(, $extra)?)]
            struct Invoice {
                #[serde(skip)]
                tenant_id: u64,
                score: f64,
            }
            #[derive(Clone, Debug, Serialize, Deserialize $(, $extra)?)]
            #[serde(rename_all(serialize = "camelCase"))]
            struct Post {
                deleted_at: Option<u32>,
            }
            #[derive(Clone, Debug, Serialize, Deserialize $(, $extra)?)]
            struct Cents(#[serde(deserialize_with = "times_100")] u32);
            #[derive(Clone, Debug, Serialize, Deserialize $(, $extra)?)]
            struct Amount(#[serde(with = "rust_decimal::serde::float")] Decimal);

            for app in &apps(&stage).await {
                assert_outcome!(REFUSED, app, Price, Price::Reduced { cents: 100, off: 10 });
                assert_outcome!(HIT, app, Price, Price::Plain { cents: 100 });
                assert_outcome!(REFUSED, app, Login, Login { totp_secret: Some("s3cret".into()) });
                assert_outcome!(REFUSED, app, Invoice, Invoice { tenant_id: 42, score: 1.0 });
                assert_outcome!(REFUSED, app, Invoice, Invoice { tenant_id: 42, score: f64::NAN });
                assert_outcome!(REFUSED, app, Post, Post { deleted_at: Some(5) });
                assert_outcome!(REFUSED, app, Cents, Cents(250));
                assert_outcome!(REFUSED, app, Amount, Amount("12345678901234567.89".parse().unwrap()));
            }
        }};
    }
    cases!(PartialEq);
    cases!();
    // One warning for each function and cache, with the function and the cause, and without the value.
    assert_eq!((stage.logged("could not be stored"), stage.logged("lossy = true")), (28, 26));
    assert_eq!((stage.logged("`totp_secret` is read but never written"), stage.logged("s3cret")), (4, 0));
    assert_eq!(stage.logged("a_value_that_reads_back_as_another_is_not_stored::{{closure}}::load"), 28);
}

async fn a_value_that_does_not_read_back_is_not_stored(stage: Stage) {
    #[derive(Clone, Debug, Serialize, Deserialize)]
    struct Tags {
        #[serde(skip_serializing_if = "Vec::is_empty")]
        tags: Vec<u8>,
    }
    #[derive(Clone, Debug, Serialize, Deserialize)]
    struct Wide {
        number: u128,
    }
    #[derive(Clone, Debug, Serialize, Deserialize)]
    struct Flat {
        #[serde(flatten)]
        wide: Wide,
    }
    for app in &apps(&stage).await {
        assert_outcome!(REFUSED, app, Tags, Tags { tags: Vec::new() });
        assert_outcome!(REFUSED, app, Flat, Flat { wide: Wide { number: u128::MAX } });
        assert_eq!(app.cache.stats().unreadable, 0);
    }
    assert_eq!(stage.logged("does not read back"), 4);
}

async fn a_field_that_is_never_written_is_noticed_without_any_other_trait(stage: Stage) {
    #[derive(Clone, Serialize, Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Login {
        #[serde(skip_serializing)]
        secret: Option<u8>,
        #[serde(alias = "login", skip_serializing_if = "Option::is_none")]
        name: Option<String>,
    }
    #[derive(Clone, Serialize, Deserialize)]
    enum Factor {
        Totp {
            #[serde(skip_serializing)]
            secret: Option<u8>,
        },
    }
    /// Its `PartialEq` sees no difference.
    #[derive(Clone, Debug, Serialize, Deserialize)]
    struct Entity {
        id: u8,
        #[serde(skip_serializing)]
        secret: Option<u8>,
    }
    impl PartialEq for Entity {
        fn eq(&self, other: &Self) -> bool {
            self.id == other.id
        }
    }
    for app in &apps(&stage).await {
        let login = Login { secret: Some(7), name: None };
        let (_, [_, second], outcome) = twice!(app, BTreeMap<NaiveDate, Login>, [(day(1), login.clone())].into());
        assert_eq!((second[&day(1)].secret, outcome), (Some(7), REFUSED));
        let (_, [_, Factor::Totp { secret }], outcome) = twice!(app, Factor, Factor::Totp { secret: Some(7) });
        assert_eq!((secret, outcome), (Some(7), REFUSED));
        let (_, [_, second], outcome) = twice!(app, Entity, Entity { id: 1, secret: Some(7) });
        assert_eq!((second.secret, outcome), (Some(7), REFUSED));
        assert_outcome!(HIT, app, Entity, Entity { id: 1, secret: None });
        for _ in 0..2 {
            let load = || async { Ok::<_, ()>(Some(login.clone())) };
            assert_eq!(app.cache.get_or_load("login", &Policy::new(), load).await.unwrap().unwrap().secret, Some(7));
        }
    }
}

async fn puts_and_batches_check_their_values_too(stage: Stage) {
    #[derive(Clone, PartialEq, Serialize, Deserialize)]
    struct Row(#[serde(skip)] u8, u8);
    #[cache_put(key = "row:<id>", cache = app.cache)]
    async fn put(app: &App, id: u8, hidden: u8) -> Row {
        Row(hidden, id)
    }
    #[cacheable_batch(each = id in ids, key = "row:<id>", cache = app.cache)]
    async fn rows(app: &App, ids: &[u8]) -> HashMap<u8, Row> {
        ids.iter().map(|&id| (id, Row(9, id))).collect()
    }
    let app = stage.app().await;
    put(&app, 1, 0).await;
    assert_eq!(rows(&app, &[1]).await[&1].0, 0);
    put(&app, 1, 9).await;
    assert_eq!([rows(&app, &[1]).await[&1].0, rows(&app, &[1]).await[&1].0], [9, 9]);
    assert_eq!(app.cache.stats().unstorable, 3);
}

async fn aliases_optional_fields_and_nan_still_hit(stage: Stage) {
    #[derive(Clone, Debug, Serialize, Deserialize)]
    struct Renamed {
        #[serde(alias = "a_old", alias = "z_old")]
        name: String,
        #[serde(alias = "mail", skip_serializing_if = "Option::is_none")]
        email: Option<String>,
    }
    #[derive(Clone, Debug, Serialize, Deserialize)]
    #[serde(deny_unknown_fields, tag = "kind", content = "data")]
    enum Strict {
        Unit,
        Full(Renamed),
    }
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Score(f64);
    let apps = apps(&stage).await;
    for app in &apps {
        let renamed = Renamed { name: "Ada".into(), email: None };
        assert_outcome!(HIT, app, Renamed, renamed.clone());
        assert_outcome!(HIT, app, Vec<Strict>, vec![Strict::Unit, Strict::Full(renamed)]);
        let (value, [_, hit], outcome) = twice!(app, HashMap<u8, u8>, (0..50).map(|n| (n, n)).collect());
        assert_eq!((hit, outcome), (value, HIT));
    }
    assert_outcome!(HIT, &apps[0], Score, Score(f64::NAN));
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    pub address: IpAddr,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Session {
    #[serde(flatten)]
    pub peer: Option<Peer>,
}

async fn types_that_serde_can_round_trip_hit(stage: Stage) {
    #[derive(Clone, Debug, Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Event {
        Login {
            from: IpAddr,
        },
        /// Neither JSON nor compact MessagePack can hold it.
        Scan {
            from: IpAddr,
            ports: BTreeMap<u16, f32>,
        },
    }
    let (apps, from) = (apps(&stage).await, IpAddr::from([10, 0, 0, 1]));
    for app in &apps {
        assert_outcome!(HIT, app, Session, Session { peer: Some(Peer { address: from }) });
        assert_outcome!(HIT, app, Event, Event::Login { from });
        assert_outcome!(HIT, app, Box<RawValue>, RawValue::from_string("[1, 2]".into()).unwrap());
    }
    assert_outcome!(HIT, &apps[0], Event, Event::Scan { from, ports: [(80, f32::NAN)].into() });
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Comment {
    replies: Vec<Comment>,
}

pub fn thread(levels: usize) -> Comment {
    (1..levels).fold(Comment::default(), |inner, _| Comment { replies: vec![inner] })
}

async fn a_tree_100_levels_deep_hits(stage: Stage) {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Node {
        Leaf,
        Branch { children: BTreeMap<String, Option<Node>> },
    }
    let branch = |inner, _| Node::Branch { children: [("only".into(), Some(inner))].into() };
    for app in &apps(&stage).await {
        assert_outcome!(HIT, app, Comment, thread(100));
        assert_outcome!(HIT, app, Comment, thread(256));
        assert_outcome!(HIT, app, Node, (0..100).fold(Node::Leaf, branch));
        assert_outcome!(REFUSED, app, Comment, thread(257));
    }
}

async fn a_tree_10_000_levels_deep_is_refused(stage: Stage) {
    #[cacheable(key = "thread", local = "1m", cache = app.cache)]
    async fn deep(app: &App) -> Comment {
        app.select(1).await.unwrap();
        thread(10_000)
    }
    let app = stage.app().await;
    let levels = app.crowd(3, async |app, _| count_levels(deep(&app).await));
    assert_eq!((levels.await, app.cache.stats().unstorable), (vec![10_000; 3], 3));
    assert_eq!(stage.logged("over 512 levels"), 1);
}

/// Takes it apart in a loop, since its own `Drop` would recurse.
fn count_levels(mut comment: Comment) -> usize {
    let mut levels = 1;
    while let Some(reply) = comment.replies.pop() {
        (comment, levels) = (reply, levels + 1);
    }
    levels
}

async fn a_huge_value_is_refused_without_being_read_to_its_end(stage: Stage) {
    #[derive(Clone, Deserialize)]
    struct Endless;
    impl Serialize for Endless {
        fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
            to.collect_seq((0..u32::MAX).inspect(|&item| assert!(item < 20 << 20)))
        }
    }
    let app = stage.app_with(|builder| builder.local_capacity(8 << 30)).await;
    assert_eq!(twice!(&app, Endless, Endless).2, REFUSED);
    assert_eq!(twice!(&app, Arc<str>, "x".repeat(17 << 20).into()).2, REFUSED);
    assert_eq!(stage.logged("over 16 MiB"), 2);
}

fn documents() -> Vec<serde_json::Value> {
    (0..20_000).map(|id| serde_json::json!({ "id": id, "name": "Ada", "tags": [] })).collect()
}

async fn a_value_too_large_for_memory_is_counted(stage: Stage) {
    assert_eq!(twice!(&stage.app().await, Vec<serde_json::Value>, documents()).2, REFUSED);
    assert_eq!(stage.logged("`local_capacity` allows one entry 4.0 MiB"), 1);
}

async fn a_value_too_large_for_a_local_copy_hits_in_redis(stage: Stage) {
    let app = stage.app_with(|builder| builder.local_capacity(16 << 10)).await;
    assert_eq!(twice!(&app, String, "x".repeat(20_000), local = "1m").2, HIT);
    assert_eq!(stage.logged("too large for a local copy"), 1);
}

async fn no_made_up_input_reaches_a_types_own_code(stage: Stage) {
    static MADE_UP: AtomicUsize = AtomicUsize::new(0);
    #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
    #[serde(from = "String")]
    struct Country(String);
    impl From<String> for Country {
        fn from(code: String) -> Self {
            MADE_UP.fetch_add(usize::from(code.len() != 2), SeqCst);
            assert_eq!(code.len(), 2);
            Self(code)
        }
    }
    #[derive(Clone, Debug, Serialize, Deserialize)]
    struct Wrapped(Box<Country>);
    #[derive(Clone, Debug, Serialize, Deserialize)]
    struct Address {
        country: Country,
    }
    let (app, se) = (&stage.app().await, || Country("SE".into()));
    assert_outcome!(HIT, app, BTreeMap<Country, u8>, [(se(), 1)].into());
    assert_outcome!(HIT, app, (Wrapped, u8), (Wrapped(se().into()), 1));
    assert_outcome!(HIT, app, (Address, u8), (Address { country: se() }, 1));
    assert_eq!(MADE_UP.load(SeqCst), 0);
}

async fn a_serialize_for_binary_formats_only_hits(stage: Stage) {
    #[derive(Clone, Debug, Deserialize)]
    #[serde(transparent)]
    struct Packed(u8);
    impl Serialize for Packed {
        fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
            assert!(!to.is_human_readable());
            self.0.serialize(to)
        }
    }
    let [binary, text] = &apps(&stage).await;
    assert_outcome!(HIT, binary, Packed, Packed(1), local = "1m");
    assert_outcome!(REFUSED, text, Packed, Packed(1));
}

async fn deep_garbage_is_a_miss(stage: Stage) {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    enum List {
        End,
        More(Box<List>),
    }
    #[cacheable(key = "list", cache = app.cache)]
    async fn list(app: &App) -> List {
        List::More(List::End.into())
    }
    for (app, level) in apps(&stage).await.iter().zip([&b"\x81\xa4More"[..], b"{\"More\":"]) {
        stage.flush();
        let right = list(app).await;
        let entry = [&stage.redis::<Vec<u8>>("GET t:{list}")[..36], &level.repeat(200_000)].concat();
        stage.server().try_run::<()>(&[&b"SET"[..], b"t:{list}", &entry]).unwrap();
        assert_eq!((list(app).await, app.cache.stats().unreadable), (right, 1));
    }
}
