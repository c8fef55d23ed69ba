//! Spans, and `log_keys`.

use std::sync::Arc;

use cacheable_runtime::{Codec, cacheable, deferred, key};
use serde::{Deserialize, Serialize, Serializer};
use tracing::instrument::WithSubscriber;
use tracing_subscriber::fmt::format::FmtSpan;

use crate::app::*;
use crate::local::until_local;
use crate::stage::Stage;
use crate::values::twice;

run_on!([Memory, Single]:
    each_call_and_eviction_has_a_span_with_its_outcome,
    keys_are_in_logs_and_spans_only_on_request,
    a_warning_gives_its_reason_and_quotes_a_value_only_on_request,
);

/// A line for each event, and for each span when it closes.
async fn trace_of(work: impl Future<Output = ()>) -> String {
    let log = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE).with_span_events(FmtSpan::CLOSE);
    work.with_subscriber(subscriber.with_writer(Arc::new(log.reopen().unwrap())).finish()).await;
    std::fs::read_to_string(log.path()).unwrap()
}

async fn each_call_and_eviction_has_a_span_with_its_outcome(stage: Stage) {
    let app = stage.app_with(|builder| builder.log_keys(true)).await;
    let trace = trace_of(async {
        find(&app, 1).await.unwrap();
        find(&app, 1).await.unwrap();
        until_local(&app, 2).await;
        deferred(find(&app, 3)).await.unwrap();
        update(&app, 4, 2).await;
        save(&app, 5, 2).await.unwrap();
        app.cache.evict_tag("users").await.unwrap();
    })
    .await;
    let store = if stage.is_in_memory() { "memory" } else { "redis" };
    for (span, key, outcome, tier) in [
        ("call", "user:1", "miss", "body"),
        ("call", "user:1", "hit", store),
        ("call", "user:2", "hit", "memory"),
        ("call", "user:3", "bypass", "body"),
        ("evict", "user:4", "delivered", store),
        ("put", "user:5", "stored", store),
        ("evict", "users", "delivered", store),
    ] {
        let (name, ending) = (format!("cache.{span}{{"), format!("outcome={outcome:?} tier={tier:?}"));
        let fields = match outcome {
            "miss" => format!(r#"key={key} {ending} reason="cold"}}"#),
            "bypass" => format!(r#"key={key} reason="deferred" {ending}}}"#),
            _ => format!("key={key} {ending}}}"),
        };
        assert!(trace.lines().any(|line| line.contains(&name) && line.contains(&fields)), "{fields} in {trace}");
    }
    assert!(trace.contains("}:cache.load{") && app.cache.stats().evictions == 2, "{trace}");
}

#[cacheable(key = "mail:<address>", cache = app.cache)]
async fn as_text(app: &App, address: &str) -> String {
    address.to_owned()
}

#[cacheable(key = "mail:<address>", cache = app.cache)]
async fn as_length(app: &App, address: &str) -> usize {
    address.len()
}

async fn app_that_logs_keys(stage: &Stage, log_keys: bool) -> App {
    // JSON's errors quote the most.
    stage.app_with(|builder| if log_keys { builder.log_keys(true) } else { builder }.codec(Codec::Json)).await
}

async fn keys_are_in_logs_and_spans_only_on_request(stage: Stage) {
    for log_keys in [true, false] {
        let (app, address) = (app_that_logs_keys(&stage, log_keys).await, "ada@example.com");
        let trace = trace_of(async {
            as_text(&app, address).await;
            as_text(&app, address).await;
            as_length(&app, address).await;
            app.cache.entry(key!("mail:<address>"), &Default::default()).put(Some(1)).await;
            app.cache.evict(key!("mail:<address>")).await.unwrap();
        })
        .await;
        assert!(trace.contains("written with another type") && trace.contains("cache.evict"), "{trace}");
        assert_eq!(trace.contains(address), log_keys, "{trace}");
    }
}

async fn a_warning_gives_its_reason_and_quotes_a_value_only_on_request(stage: Stage) {
    /// It is written as text and read as a number, so the decoder's error quotes it.
    #[derive(Clone, Serialize, Deserialize)]
    struct Unreadable(#[serde(serialize_with = "as_secret")] u8);
    #[derive(Clone, Serialize, Deserialize)]
    struct Unwritable(#[serde(serialize_with = "fail")] u8);
    fn as_secret<S: Serializer>(_: &u8, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str("s3cret")
    }
    fn fail<S: Serializer>(_: &u8, _: S) -> Result<S::Ok, S::Error> {
        Err(serde::ser::Error::custom("s3cret is too short"))
    }
    for log_keys in [true, false] {
        let app = &app_that_logs_keys(&stage, log_keys).await;
        let trace = trace_of(async {
            twice!(app, Unreadable, Unreadable(1));
            twice!(app, Unwritable, Unwritable(1));
        })
        .await;
        assert!(trace.contains("it does not read back") && trace.contains("The likely cause"), "{trace}");
        assert_eq!(trace.matches("s3cret").count(), if log_keys { 2 } else { 0 }, "{trace}");
    }
}
