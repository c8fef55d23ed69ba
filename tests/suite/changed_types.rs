//! A type that gains a field between deploys does not read the old entries.

use std::collections::BTreeMap;

use cacheable_runtime::{Codec, cacheable};
use chrono::NaiveDate;
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};

use crate::app::App;
use crate::stage::Stage;
use crate::values::day;

run_on!([Single]: a_new_field_is_a_miss_wherever_it_is);

#[derive(Clone, Serialize, Deserialize)]
struct Stamp {
    at: u32,
}

/// One build of an application. `$refunded` is its new field, if it has one.
macro_rules! build {
    ($name:ident $(, #[$attribute:meta] $refunded:ident)?) => {
        mod $name {
            use super::*;

            #[derive(Clone, Serialize, Deserialize)]
            struct Row {
                cents: u32,
                $(#[$attribute] $refunded: Option<u32>,)?
            }

            #[derive(Clone, Serialize, Deserialize)]
            struct Flat {
                #[serde(flatten)]
                stamp: Stamp,
                $(#[serde(default)] $refunded: Option<u32>,)?
            }

            #[derive(Clone, Serialize, Deserialize)]
            #[serde(tag = "kind")]
            enum Tagged {
                Sale { cents: u32, $(#[$attribute] $refunded: Option<u32>,)? },
            }

            const ROW: Row = Row { cents: 1, $($refunded: Some(1),)? };

            #[cacheable(key = "map", cache = app.cache)]
            async fn map(app: &App) -> BTreeMap<NaiveDate, Row> {
                [(day(1), ROW)].into()
            }

            #[cacheable(key = "list", cache = app.cache)]
            async fn list(app: &App) -> Vec<(NaiveDate, Row)> {
                vec![(day(1), ROW)]
            }

            #[cacheable(key = "pair", cache = app.cache)]
            async fn pair(app: &App) -> (Decimal, Row) {
                (Decimal::ONE, ROW)
            }

            #[cacheable(key = "flat", cache = app.cache)]
            async fn flat(app: &App) -> Flat {
                Flat { stamp: Stamp { at: 1 }, $($refunded: Some(1),)? }
            }

            #[cacheable(key = "tagged", cache = app.cache)]
            async fn tagged(app: &App) -> Tagged {
                Tagged::Sale { cents: 1, $($refunded: Some(1),)? }
            }

            /// Gives the number of misses.
            pub async fn read_all(app: &App) -> u64 {
                let before = app.cache.stats().misses;
                let _ = (map(app).await, list(app).await, pair(app).await, flat(app).await, tagged(app).await);
                app.cache.stats().misses - before
            }
        }
    };
}
build!(old);
build!(
    new,
    #[serde(default)]
    refunded
);
build!(
    sparse,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    refunded
);

async fn a_new_field_is_a_miss_wherever_it_is(stage: Stage) {
    for codec in [Codec::MessagePack, Codec::Json] {
        let app = stage.app_with(|builder| builder.codec(codec)).await;
        stage.flush();
        assert_eq!([old::read_all(&app).await, old::read_all(&app).await], [5, 0]);
        assert_eq!([new::read_all(&app).await, new::read_all(&app).await], [5, 0]);
        assert_eq!(old::read_all(&app).await, 5, "a removed field too");
        assert_eq!([sparse::read_all(&app).await, sparse::read_all(&app).await], [5, 0]);

        // Without the checks in their write ids, these are entries of the first release.
        old::read_all(&app).await;
        for key in stage.keys("*") {
            stage.redis::<()>(&format!("SETRANGE {key} 16 00000000"));
        }
        assert_eq!([old::read_all(&app).await, new::read_all(&app).await], [0, 5]);
    }
}
