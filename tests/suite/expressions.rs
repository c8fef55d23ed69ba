//! What options and placeholders can be written as.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use cacheable_runtime::{Cache, Policy, cache_evict, cacheable, key};
use serde::{Deserialize, Serialize};

use crate::app::App;
use crate::stage::{MINUTE, SECOND, Stage};
use crate::values::{Peer, Session, twice};

run_on!([Memory, Single]: lossy_accepts_a_difference_but_no_loss_that_can_be_avoided);

async fn lossy_accepts_a_difference_but_no_loss_that_can_be_avoided(stage: Stage) {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Visit {
        session: Session,
        #[serde(skip)]
        scratch: u8,
    }
    #[derive(Clone, Debug, Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Price {
        Cents {
            #[serde(deserialize_with = "crate::values::times_100")]
            cents: u32,
        },
    }
    let (app, session) = (stage.app().await, Session { peer: Some(Peer { address: [10, 0, 0, 1].into() }) });
    let (_, [_, hit], outcome) = twice!(&app, Visit, Visit { session: session.clone(), scratch: 1 }, lossy = true);
    assert_eq!((hit.session, outcome), (session, (1, 0)));
    assert_eq!(twice!(&app, Price, Price::Cents { cents: 1 }, lossy = true).2, (1, 0));
    let load = || async { Ok::<_, ()>(Some(Price::Cents { cents: 1 })) };
    app.cache.get_or_load("price", &Policy::new().lossy(true), load).await.unwrap();
    assert_eq!((app.cache.stats().unstorable, stage.log()), (0, String::new()));
}

/// Expects the call's entry to live for two minutes.
async fn assert_lives_two_minutes<T>(call: impl AsyncFn() -> T) {
    let cache = Cache::isolated();
    for (time, loads) in [(Duration::ZERO, 1), (100 * SECOND, 1), (40 * SECOND, 2)] {
        cache.advance(time).unwrap();
        cache.scope(call()).await;
        assert_eq!(cache.stats().loads, loads);
    }
}

/// It has no `Clone`.
struct Config {
    ttl: Duration,
    name: String,
}

fn config() -> Config {
    Config { ttl: 2 * MINUTE, name: "shop".into() }
}

#[tokio::test]
async fn a_ttl_is_any_duration_or_function() {
    const TWO_MINUTES: Duration = Duration::from_secs(120);
    fn by_value(minutes: &u32) -> Duration {
        *minutes * MINUTE
    }
    macro_rules! with_ttl {
        ($($ttl:expr),*) => {$({
            #[cacheable(key = "k", ttl = $ttl)]
            async fn load() -> u32 {
                2
            }
            assert_lives_two_minutes(load).await;
        })*};
    }
    with_ttl!("2m", TWO_MINUTES, 2 * MINUTE, config().ttl, by_value, |minutes| *minutes * MINUTE, {
        let unit = MINUTE;
        move |minutes| *minutes * unit
    });

    #[cacheable(key = "k", ttl = config.ttl, ignore(config))]
    async fn absent(config: Config) -> Option<u8> {
        drop(config);
        None
    }
    let cache = Cache::isolated();
    for _ in 0..2 {
        cache.scope(absent(Config { ttl: SECOND, ..config() })).await;
        cache.advance(2 * SECOND).unwrap();
    }
    assert_eq!(cache.stats().loads, 2);
}

#[tokio::test]
async fn a_closure_uses_arguments_that_the_body_takes() {
    type Shared = Arc<Config>;
    #[cacheable(key = "k", ttl = |_| config.ttl, unless = |name| *name != config.name, ignore(config))]
    async fn consumed(config: Arc<Config>) -> String {
        tokio::spawn(async move { config.name.clone() }).await.unwrap()
    }
    #[cacheable(key = "k", ttl = |_| config.ttl, ignore(config))]
    async fn aliased(config: Shared) -> usize {
        config.name.len()
    }
    #[cacheable(key = "<name>", ttl = "2m", unless = |found| *found != name)]
    async fn owned(name: String) -> String {
        name
    }
    #[cacheable(key = "k", ttl = |_| pair.0.ttl, ignore(pair))]
    async fn disjoint(pair: (Config, Config)) -> String {
        pair.1.name
    }
    #[cacheable(key = "k", ttl = |_| config.ttl, fallback = "1ms", background = true, ignore(config))]
    async fn in_background(config: Arc<Config>) -> usize {
        config.name.len()
    }
    assert_lives_two_minutes(async || consumed(config().into()).await).await;
    assert_lives_two_minutes(async || aliased(config().into()).await).await;
    assert_lives_two_minutes(async || owned("a".into()).await).await;
    assert_lives_two_minutes(async || disjoint((config(), config())).await).await;
    assert_lives_two_minutes(async || in_background(config().into()).await).await;
}

#[tokio::test]
async fn a_body_can_come_from_a_macro() {
    macro_rules! cached {
        ($name:ident $body:block) => {
            #[cacheable(key = "k", ttl = "2m")]
            async fn $name() -> u8 $body
        };
    }
    cached!(from_block { 1 });
    assert_lives_two_minutes(from_block).await;
}

#[tokio::test]
async fn placeholders_call_methods() {
    #[cacheable(key = "user:<name.trim().to_lowercase()>", local = "1m")]
    async fn find(name: &str) -> Arc<str> {
        name.into()
    }
    #[cache_evict(key = "user:<result.to_lowercase()>")]
    async fn rename() -> String {
        "ADA".into()
    }
    let calls = async { [find("Ada").await, find(" ada ").await, rename().await.into(), find("aDa").await] };
    assert_eq!(Cache::isolated().scope(calls).await, ["Ada", "Ada", "ADA", "aDa"].map(Arc::from));
    let (mail, pair, most) = ("a.b@c", ((0, 9),), 5);
    assert_eq!(key!("<mail.replace('.', \":\")>:<pair.0.1.min(most)>:<#mail.len()>").as_str()[..10], *"a%3Ab@c:5:");
}

#[tokio::test]
async fn ignoring_self_lets_instantiations_share() {
    struct Repo<Database>(PhantomData<Database>);
    impl<Database> Repo<Database> {
        #[cacheable(key = "k", ignore(Self))]
        async fn size() -> usize {
            size_of::<Database>()
        }
    }
    assert_eq!(Cache::isolated().scope(async { [Repo::<u8>::size().await, Repo::<u16>::size().await] }).await, [1, 1]);
}

#[tokio::test]
async fn a_value_can_hold_an_impl_trait() {
    #[derive(Clone, Serialize, Deserialize)]
    struct Row;
    #[cacheable(key = "k", ttl = "2m")]
    async fn rows() -> Vec<impl Serialize + serde::de::DeserializeOwned + Clone + Send + Sync + 'static> {
        vec![Row]
    }
    assert_lives_two_minutes(rows).await;
}
