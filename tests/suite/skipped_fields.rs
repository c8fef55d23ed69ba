//! `#[serde(skip)]` in types that have neither `PartialEq` nor `Debug`.

use std::collections::{BTreeMap, HashMap};
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use cacheable_runtime::{Codec, Policy, cacheable};
use chrono::NaiveDate;
use rust_decimal::Decimal;
use serde::{Deserialize, Deserializer, Serialize};

use crate::app::App;
use crate::stage::Stage;
use crate::values::{HIT, REFUSED, day, twice};

run_on!([Memory, Single]:
    it_is_refused_inside_any_container,
    it_is_refused_whatever_the_other_fields_are,
    get_or_load_refuses_it_unless_it_is_lossy,
    partial_eq_stores_the_values_that_lose_nothing,
    types_that_skip_nothing_hit,
);

#[derive(Clone, Serialize, Deserialize)]
struct Invoice {
    cents: u64,
    #[serde(skip)]
    tenant: u64,
}

const INVOICE: Invoice = Invoice { cents: 100, tenant: 42 };

async fn apps(stage: &Stage) -> [App; 2] {
    [stage.app().await, stage.app_with(|builder| builder.codec(Codec::Json)).await]
}

async fn it_is_refused_inside_any_container(stage: Stage) {
    #[derive(Clone, Serialize, Deserialize)]
    enum Document {
        Bill { invoice: Invoice },
    }
    for app in &apps(&stage).await {
        let (_, [_, second], outcome) = twice!(app, Invoice, INVOICE);
        assert_eq!((second.tenant, outcome), (42, REFUSED));
        assert_eq!(twice!(app, Vec<Invoice>, vec![INVOICE]).2, REFUSED);
        assert_eq!(twice!(app, Box<Invoice>, INVOICE.into()).2, REFUSED);
        assert_eq!(twice!(app, Arc<Invoice>, INVOICE.into()).2, REFUSED);
        assert_eq!(twice!(app, (u8, Option<Invoice>), (1, Some(INVOICE))).2, REFUSED);
        assert_eq!(twice!(app, HashMap<String, Invoice>, [("a".into(), INVOICE)].into()).2, REFUSED);
        assert_eq!(twice!(app, BTreeMap<NaiveDate, Arc<Invoice>>, [(day(1), INVOICE.into())].into()).2, REFUSED);
        assert_eq!(twice!(app, Document, Document::Bill { invoice: INVOICE }).2, REFUSED);
        assert_eq!(twice!(app, Vec<Invoice>, Vec::new()).2, HIT);
    }
    // Once for each function and cache.
    for text in ["could not be stored", "skipped_fields::Invoice` has a field", "derive `PartialEq`", "lossy = true"] {
        assert_eq!(stage.logged(text), 16, "{text}: {}", stage.log());
    }
}

#[allow(dead_code, reason = "nothing reads the skipped fields")]
async fn it_is_refused_whatever_the_other_fields_are(stage: Stage) {
    #[derive(Clone, Default, Serialize, Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Sparse {
        #[serde(alias = "mail", alias = "address", default, skip_serializing_if = "Option::is_none")]
        email: Option<String>,
        #[serde(skip)]
        is_admin: bool,
    }
    /// It is as large as its written fields would be under `repr(C)`.
    #[derive(Clone, Default, Serialize, Deserialize)]
    struct Mixed {
        id: u32,
        name: String,
        is_active: bool,
        #[serde(skip)]
        tenant: u64,
    }
    #[derive(Clone, Default, Serialize, Deserialize)]
    struct Pair(#[serde(skip)] u8, u8);
    #[derive(Clone, Default, Serialize, Deserialize)]
    struct Generic<T> {
        id: u8,
        #[serde(skip)]
        extra: T,
    }
    for app in &apps(&stage).await {
        assert_eq!(twice!(app, Sparse, Sparse::default()).2, REFUSED);
        assert_eq!(twice!(app, Mixed, Mixed::default()).2, REFUSED);
        assert_eq!(twice!(app, Pair, Pair::default()).2, REFUSED);
        assert_eq!(twice!(app, Generic<()>, Generic::default()).2, HIT);
        assert_eq!(twice!(app, Generic<String>, Generic::default()).2, REFUSED);
    }
}

async fn get_or_load_refuses_it_unless_it_is_lossy(stage: Stage) {
    let app = stage.app().await;
    for (key, policy, tenants) in [("exact", Policy::new(), [42, 42]), ("lossy", Policy::new().lossy(true), [42, 0])] {
        for tenant in tenants {
            let invoice = app.cache.get_or_load(key, &policy, async || Ok::<_, ()>(Some(INVOICE))).await;
            assert_eq!(invoice.unwrap().unwrap().tenant, tenant);
        }
    }
    assert_eq!((app.cache.stats().unstorable, stage.logged("could not be stored")), (2, 1));
}

async fn partial_eq_stores_the_values_that_lose_nothing(stage: Stage) {
    #[derive(Clone, PartialEq, Serialize, Deserialize)]
    struct Score(f64, #[serde(skip)] u64);
    let app = &stage.app().await;
    assert_eq!(twice!(app, Score, Score(1.0, 0)).2, HIT);
    assert_eq!(twice!(app, Score, Score(1.0, 7)).2, REFUSED);
    assert_eq!(twice!(app, Score, Score(f64::NAN, 7)).2, REFUSED);
}

async fn types_that_skip_nothing_hit(stage: Stage) {
    #[derive(Clone, Default, Serialize, Deserialize)]
    #[serde(rename_all = "camelCase", tag = "type")]
    struct Profile {
        #[serde(alias = "a", alias = "z")]
        is_active: bool,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        old_names: Vec<String>,
        #[serde(with = "rust_decimal::serde::float")]
        balance: Decimal,
        #[serde(skip_deserializing)]
        constant: String,
        #[serde(skip)]
        marker: PhantomData<String>,
        boss: Option<Box<Profile>>,
    }
    #[derive(Clone, Default, Serialize, Deserialize)]
    #[repr(C)]
    struct Padded {
        first: u8,
        #[serde(with = "rust_decimal::serde::float")]
        price: Decimal,
        second: u8,
        wide: u128,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        last: Option<u8>,
    }
    #[derive(Clone, Default, Serialize, Deserialize)]
    #[repr(C)]
    struct PaddedTuple(u8, u64, u8);
    #[derive(Clone, Default, Serialize, Deserialize)]
    #[repr(align(64))]
    struct Aligned {
        count: u8,
    }
    #[derive(Clone, Serialize, Deserialize)]
    enum External {
        Small { id: u8 },
        Pair(u8, u8),
        Large([u64; 8]),
    }
    #[derive(Clone, Serialize, Deserialize)]
    #[serde(tag = "kind", content = "data")]
    enum Adjacent {
        Small { id: u8 },
        Pair(u8, u8),
        Large([u64; 8]),
    }
    /// Its own code takes no error from the struct inside.
    #[derive(Clone, Serialize, Deserialize)]
    struct Lenient(#[serde(deserialize_with = "or_none")] Option<Count>);
    #[derive(Clone, Serialize, Deserialize)]
    struct Count {
        count: u8,
    }
    fn or_none<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Count>, D::Error> {
        Ok(Option::deserialize(from).unwrap_or(None))
    }
    type Foreign = (Duration, SystemTime, Range<u8>, SocketAddr, NaiveDate, uuid::Uuid, serde_json::Value);

    for app in &apps(&stage).await {
        assert_eq!(twice!(app, Profile, Profile { boss: Some(Box::default()), ..Profile::default() }).2, HIT);
        assert_eq!(twice!(app, (Padded, PaddedTuple, Aligned), Default::default()).2, HIT);
        assert_eq!(twice!(app, [External; 2], [External::Small { id: 1 }, External::Pair(1, 2)]).2, HIT);
        assert_eq!(twice!(app, [Adjacent; 2], [Adjacent::Small { id: 1 }, Adjacent::Pair(1, 2)]).2, HIT);
        assert_eq!(twice!(app, Vec<Lenient>, vec![Lenient(Some(Count { count: 1 })); 2]).2, HIT);
        let address = SocketAddr::from(([127, 0, 0, 1], 80));
        let json = serde_json::json!({ "a": [1] });
        let foreign = (Duration::MAX, SystemTime::now(), 1..2, address, day(1), uuid::Uuid::nil(), json);
        assert_eq!(twice!(app, (Foreign, Aligned), (foreign, Aligned::default())).2, HIT);
    }
}
