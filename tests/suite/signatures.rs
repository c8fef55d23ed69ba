//! The functions that the attributes go on. Each test has a runtime and a cache of its own.

#![warn(clippy::pedantic)]
#![allow(clippy::unused_async, reason = "these bodies stand in for queries")]

use std::cell::Cell;
use std::fmt::Display;
use std::rc::Rc;
use std::sync::Arc;

use async_trait::async_trait;
use cacheable_runtime::{Cache, cache_evict, cache_put, cacheable};

/// Awaits the call twice, and expects one load and one hit.
macro_rules! assert_cached {
    ($call:expr, $expected:expr) => {{
        let cache = Cache::isolated();
        assert_eq!(cache.scope(async { ($call.await, $call.await) }).await, ($expected, $expected));
        assert_eq!((cache.stats().loads, cache.stats().hits), (1, 1), stringify!($call));
    }};
}

#[derive(Clone)]
struct Repo {
    tenant: u8,
}

impl Repo {
    #[cacheable(key = "<self.tenant>:<id>")]
    async fn shared(&self, id: u8) -> u8 {
        self.tenant + id
    }

    #[cacheable(key = "k")]
    async fn exclusive(&mut self) -> u8 {
        self.tenant += 1;
        self.tenant
    }

    #[cacheable(key = "k", fallback = "1h", background = true)]
    async fn counted(self: Arc<Self>) -> u8 {
        self.tenant
    }

    #[cacheable(key = "<name>:<ids>", fallback = "1h", background = true)]
    async fn borrowing(&self, name: &str, ids: &[u8]) -> String {
        format!("{name}{}{}", self.tenant, ids.len())
    }
}

#[tokio::test]
async fn any_receiver() {
    let mut repo = Repo { tenant: 1 };
    assert_cached!(repo.shared(2), 3);
    assert_cached!(repo.exclusive(), 2);
    assert_cached!(Arc::new(repo.clone()).counted(), 2);
    assert_cached!(repo.borrowing(&String::from("a"), &[1]), String::from("a21"));
}

trait Native {
    async fn required(&self, id: u8) -> u8;

    #[cacheable(key = "<id>")]
    async fn provided(&self, id: u8) -> Option<u8> {
        Some(id)
    }
}

impl Native for Repo {
    #[cacheable(key = "<id>")]
    async fn required(&self, id: u8) -> u8 {
        id
    }
}

#[async_trait]
trait Boxed {
    async fn boxed(&self, id: u8, pair: (u8, u8)) -> Result<u8, ()>;
    async fn boxed_write(&self, id: u8);
}

#[async_trait]
impl Boxed for Repo {
    #[cacheable(key = "<id>:<left>:<right>")]
    async fn boxed(&self, mut id: u8, (left, right): (u8, u8)) -> Result<u8, ()> {
        id += Ok(left + right)?;
        Ok(id)
    }

    #[cache_evict(key = "<id>")]
    async fn boxed_write(&self, id: u8) {}
}

#[async_trait(?Send)]
trait Unsendable {
    #[cacheable(key = "k", ignore(pool))]
    async fn unsendable(&self, pool: Rc<Cell<u8>>) -> u8 {
        tokio::task::yield_now().await;
        pool.get()
    }
}

impl Unsendable for Repo {}

#[tokio::test]
async fn trait_methods() {
    let repo = Repo { tenant: 1 };
    assert_cached!(repo.required(1), 1);
    assert_cached!(repo.provided(1), Some(1));
    assert_cached!((&repo as &dyn Boxed).boxed(1, (2, 3)), Ok(6));
    assert_cached!(repo.unsendable(Rc::new(Cell::new(4))), 4);
    repo.boxed_write(1).await;
}

trait Table {
    const NAME: &str;
}

impl Table for u8 {
    const NAME: &str = "bytes";
}

struct Connection;

#[cacheable(key = "<T::NAME>:<name>:<suffix>")]
async fn generic<'a, T, S>(
    connection: &mut Connection,
    name: &'a S,
    other: &'a Connection,
    suffix: impl Display,
) -> String
where
    T: Table,
    S: Display + ?Sized,
{
    let _ = (connection, other);
    format!("{}{name}{suffix}", T::NAME)
}

#[cacheable(key = "<id>:<type>:<first>")]
async fn patterns(mut id: u8, r#type: u8, [first, _]: [u8; 2], #[cfg(any())] gone: u8, _trace: u8) -> u8 {
    id += r#type + first;
    id
}

#[cacheable(key = "<key>:<call>:<permit>:<body>:<shape>:<policy>:<site>")]
async fn like_locals(key: u8, call: u8, permit: u8, body: u8, shape: u8, policy: u8, site: u8) -> u8 {
    key + call + permit + body + shape + policy + site
}

macro_rules! generated {
    ($name:ident($argument:ident) -> $output:ty, $key:literal) => {
        #[cacheable(key = $key)]
        async fn $name($argument: u8) -> $output {
            Some($argument)
        }
    };
}
generated!(from_macro(id) -> Option<u8>, "<id>");

#[tokio::test]
async fn generics_patterns_and_hygiene() {
    assert_cached!(generic::<u8, _>(&mut Connection, "a", &Connection, 1), String::from("bytesa1"));
    assert_cached!(patterns(1, 2, [3, 0], 0), 6);
    assert_cached!(like_locals(1, 1, 1, 1, 1, 1, 1), 7);
    assert_cached!(from_macro(1), Some(1));
}

mod own_names {
    use std::cell::Cell;

    /// Neither `Clone` nor `Sync`.
    #[derive(Debug, PartialEq)]
    pub struct Error(pub Cell<u8>);
    pub type Result<T> = std::result::Result<Option<T>, Error>;

    #[cacheable_runtime::cacheable(key = "<id>", null_ttl = "1m")]
    pub async fn exits(id: u8) -> Result<u8> {
        if id == 0 {
            return Ok(None);
        }
        Ok(Some(id.checked_add(200).ok_or(Error(Cell::new(id)))?))
    }
}

#[tokio::test]
async fn an_aliased_result_with_every_kind_of_exit() {
    use own_names::exits;
    assert_cached!(exits(0), Ok(None));
    assert_cached!(exits(1), Ok(Some(201)));
    let cache = Cache::isolated();
    for _ in 0..2 {
        assert!(tokio::spawn(cache.scope(exits(99))).await.unwrap().is_err());
    }
    assert_eq!(cache.stats().loads, 2);
}

#[tracing::instrument]
#[cacheable(key = "<id>")]
async fn traced_above(id: u8) -> u8 {
    id
}

#[cacheable(key = "<id>")]
#[tracing::instrument]
async fn traced_below(id: u8) -> u8 {
    id
}

#[cache_put(key = "<id>")]
#[cache_evict(key = "list")]
async fn stacked(id: u8) -> u8 {
    id + 1
}

#[cacheable(key = "list")]
async fn list() -> Vec<u8> {
    Vec::new()
}

#[tokio::test]
async fn stacked_attributes() {
    assert_cached!(traced_above(1), 1);
    assert_cached!(traced_below(1), 1);
    let cache = Cache::isolated();
    assert_eq!(cache.scope(async { (list().await, stacked(1).await, traced_above(1).await, list().await) }).await.2, 2);
    assert_eq!(cache.stats().function("list").loads, 2);
}

#[tokio::test]
async fn the_lower_attribute_is_the_outer_one() {
    #[cache_evict(key = "list")]
    #[cacheable(key = "k")]
    async fn evicts_on_a_miss() {}
    #[cacheable(key = "k")]
    #[cache_evict(key = "list")]
    async fn evicts_always() {}
    let cache = Cache::isolated();
    cache.scope(async { (evicts_on_a_miss().await, list().await, evicts_on_a_miss().await, list().await) }).await;
    assert_eq!(cache.stats().function("list").loads, 1);
    cache.scope(async { (evicts_always().await, list().await) }).await;
    assert_eq!(cache.stats().function("list").loads, 2);
}

#[test]
#[allow(clippy::large_futures)]
fn a_large_body_is_not_multiplied() {
    async fn large() -> u8 {
        let buffer = [1_u8; 16 << 10];
        tokio::task::yield_now().await;
        std::hint::black_box(&buffer)[0]
    }
    #[cacheable(key = "k")]
    async fn read() -> u8 {
        large().await
    }
    #[cache_put(key = "k")]
    async fn write() -> u8 {
        large().await
    }
    for size in [size_of_val(&read()), size_of_val(&write())] {
        assert!(size < size_of_val(&large()) + 2048, "{size}");
    }
}

#[cacheable(key = "text")]
async fn shared_text() -> Arc<str> {
    "text".into()
}

#[cacheable(key = "number")]
async fn shared_number() -> Option<Arc<u8>> {
    Some(Arc::new(1))
}

#[tokio::test]
async fn an_arc_is_shared_with_a_caller_that_cannot_see_it_is_one() {
    #[cache_put(key = "number")]
    async fn put<T: serde::Serialize + serde::de::DeserializeOwned + Clone + Send + Sync + 'static>(
        value: T,
    ) -> Option<T> {
        Some(value)
    }
    assert_cached!(shared_text(), Arc::<str>::from("text"));
    assert_cached!(shared_number(), Some(Arc::new(1)));
    let cache = Cache::isolated();
    let [first, _, second, third] = cache
        .scope(async {
            [shared_number().await, put(Arc::new(2_u8)).await, shared_number().await, shared_number().await]
        })
        .await
        .map(Option::unwrap);
    assert_eq!((*first, *second, Arc::ptr_eq(&second, &third), cache.stats().loads), (1, 2, true, 1));
}
