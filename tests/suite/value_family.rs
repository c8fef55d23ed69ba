//! Seeded values from a family of types with serde's attributes: a hit equals the miss, or the value is not stored.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;

use cacheable_runtime::{Codec, cacheable};
use chrono::NaiveDate;
use fastrand::Rng;
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::app::App;
use crate::stage::Stage;
use crate::values::{day, times_100, twice};

run_on!([Memory, Single]: with_partial_eq, with_debug_only);

/// Defines `Tree`, which nests every attribute in every other, and `grow`, which makes one.
macro_rules! family {
    ($($extra:ident)?) => {
        #[derive(Clone, Debug, Serialize, Deserialize $(, $extra)?)]
        enum Tree {
            Unit,
            Number(i64),
            Wide(u128),
            Float(f64),
            Text(String),
            Address(IpAddr),
            Id(Uuid),
            Set(HashSet<u8>),
            Patch(Option<Option<u8>>),
            Cents(#[serde(deserialize_with = "times_100")] u32),
            Amount(#[serde(with = "rust_decimal::serde::float")] Decimal),
            List(Vec<Tree>),
            ByNumber(HashMap<u8, Tree>),
            ByDay(BTreeMap<NaiveDate, Tree>),
            ByPair(BTreeMap<(u8, u8), Tree>),
            Fields(Box<Fields>),
            Flat(Box<Flat>),
            Internal(Box<Internal>),
            Adjacent(Box<Adjacent>),
            Untagged(Box<Untagged>),
        }

        #[derive(Clone, Debug, Serialize, Deserialize $(, $extra)?)]
        struct Fields {
            #[serde(alias = "old_child")]
            child: Tree,
            #[serde(default, skip_serializing_if = "Option::is_none")]
            optional: Option<u8>,
            #[serde(rename(serialize = "deletedAt"))]
            deleted_at: Option<u8>,
            #[serde(skip)]
            skipped: u8,
            #[serde(skip_deserializing)]
            unread: u8,
        }

        #[derive(Clone, Debug, Serialize, Deserialize $(, $extra)?)]
        struct Flat {
            #[serde(skip_serializing)]
            secret: Option<u8>,
            #[serde(flatten)]
            fields: Option<Fields>,
        }

        #[derive(Clone, Debug, Serialize, Deserialize $(, $extra)?)]
        #[serde(tag = "kind")]
        enum Internal {
            Struct { child: Tree },
        }

        #[derive(Clone, Debug, Serialize, Deserialize $(, $extra)?)]
        #[serde(tag = "kind", content = "data")]
        enum Adjacent {
            Unit,
            Newtype(Tree),
        }

        #[derive(Clone, Debug, Serialize, Deserialize $(, $extra)?)]
        #[serde(untagged)]
        enum Untagged {
            Short { child: Tree },
            Long { child: Tree, more: u8 },
        }

        fn fields(random: &mut Rng, depth: u8) -> Fields {
            let (child, optional) = (grow(random, depth), random.bool().then_some(1));
            let mut seldom = || u8::from(random.u8(..8) == 0);
            Fields { child, optional, deleted_at: (seldom() == 1).then_some(1), skipped: seldom(), unread: seldom() }
        }

        fn grow(random: &mut Rng, depth: u8) -> Tree {
            let (below, count) = (depth.saturating_sub(1), random.u8(..3));
            match random.u8(if depth == 0 { 0..11 } else { 9..20 }) {
                0 => Tree::Unit,
                1 => Tree::Number(random.i64(..) >> random.u32(..64)),
                2 => Tree::Wide(random.u128(..) >> random.u32(..128)),
                3 => Tree::Float([random.f64(), f64::NAN, f64::INFINITY, -0.0][random.usize(..4)]),
                4 => Tree::Text(random.char(..).to_string()),
                5 => Tree::Address(random.u32(..).to_be_bytes().into()),
                6 => Tree::Id(Uuid::from_u128(random.u128(..))),
                7 => Tree::Set((0..count * 4).collect()),
                8 => Tree::Patch([None, Some(None), Some(Some(1))][usize::from(count)]),
                9 => Tree::Cents(count.into()),
                10 => Tree::Amount(Decimal::new([25, 1_234_567_890_123_456_789][random.usize(..2)], 2)),
                11 => Tree::List((0..count).map(|_| grow(random, below)).collect()),
                12 => Tree::ByNumber((0..count).map(|key| (key, grow(random, below))).collect()),
                13 => Tree::ByDay((1..=count).map(|key| (day(key.into()), grow(random, below))).collect()),
                14 => Tree::ByPair((0..count).map(|key| ((key, 0), grow(random, below))).collect()),
                15 => Tree::Fields(fields(random, below).into()),
                16 => Tree::Flat(Flat { secret: (count == 0).then_some(1), fields: Some(fields(random, below)) }.into()),
                17 => Tree::Internal(Internal::Struct { child: grow(random, below) }.into()),
                18 if count == 0 => Tree::Adjacent(Adjacent::Unit.into()),
                18 => Tree::Adjacent(Adjacent::Newtype(grow(random, below)).into()),
                _ if count == 0 => Tree::Untagged(Untagged::Long { child: grow(random, below), more: 1 }.into()),
                _ => Tree::Untagged(Untagged::Short { child: grow(random, below) }.into()),
            }
        }

        async fn check(stage: Stage) {
            for codec in [Codec::MessagePack, Codec::Json] {
                let (app, mut random) = (stage.app_with(|builder| builder.codec(codec)).await, Rng::with_seed(12));
                for _ in 0..400 {
                    let depth = random.u8(..4);
                    let (value, [miss, second], outcome) = twice!(&app, Tree, grow(&mut random, depth));
                    assert!([(1, 0), (0, 2)].contains(&outcome), "{outcome:?} for {value:?}");
                    assert_eq!([lines(&miss), lines(&second)], [lines(&value), lines(&value)]);
                }
                let stats = app.cache.stats();
                assert!(stats.hits > 150 && stats.unstorable > 150 && stats.unreadable == 0, "{stats:?}");
            }
        }
    };
}

/// All of a value, with its nesting, whatever the order of its maps.
fn lines(value: &impl std::fmt::Debug) -> Vec<String> {
    let mut lines: Vec<String> = format!("{value:#?}").lines().map(str::to_owned).collect();
    lines.sort_unstable();
    lines
}

async fn with_partial_eq(stage: Stage) {
    family!(PartialEq);
    check(stage).await;
}

#[allow(dead_code, reason = "only `Debug` reads the skipped fields")]
async fn with_debug_only(stage: Stage) {
    family!();
    check(stage).await;
}
