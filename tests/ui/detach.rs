#![allow(unused)]

use std::borrow::Cow;
use std::error::Error;
use std::fmt::Display;
use std::rc::Rc;
use std::sync::Arc;

use cacheable_runtime::{cache_evict, cache_put};

struct Connection;
struct Repo;

impl Repo {
    #[cache_evict(key = "user:<result>")]
    async fn exclusive_self(&mut self) -> u64 { 1 }

    #[cache_evict(key = "user:<result>")]
    async fn self_without_clone(&self) -> u64 { drop(self); 1 }
}

#[cache_evict(tags = "user:<result>")]
async fn exclusive(connection: &mut Connection) -> u64 { 1 }

#[cache_put(key = "user", admit("users", result))]
async fn without_clone(connection: &Connection) -> u64 { drop(connection); 1 }

#[cache_evict(key = "user:<result>")]
async fn generic<N: Display + Send>(name: N) -> usize { name.to_string().len() }

#[cache_evict(key = "user:<result>")]
async fn unnamed(name: impl Display + Send) -> usize { name.to_string().len() }

#[cache_evict(key = "user:<result>")]
async fn borrowed_unnamed(name: &impl Display) -> usize { name.to_string().len() }

#[cache_evict(key = "user:<result>")]
async fn lifetime(name: Cow<'_, str>) -> usize { name.len() }

#[cache_evict(key = "user:<result>")]
async fn inner_reference(names: &[&str]) -> usize { names.len() }

#[cache_evict(key = "user:<result>")]
async fn borrowed_result(name: &str) -> &str { name }

#[cache_evict(key = "user:<result>")]
async fn unsendable(id: Rc<u64>) -> u64 { *id }

#[cache_evict(key = "user:<result>")]
async fn unsendable_error() -> Result<u64, Box<dyn Error>> { Ok(1) }

// The rest compiles.

#[cache_evict(key = "user:<result>", detach = false)]
async fn attached(connection: &mut Connection) -> u64 { 1 }

#[cache_put(key = "user", tags = "team:<result>")]
async fn tagged_entry(connection: &mut Connection) -> u64 { 1 }

#[cache_evict(key = "user:<result>")]
async fn named_argument(connection: &mut Connection, result: u64) {}

#[cache_evict(key = "user:<result>")]
async fn copied<N>(name: &N, text: &str, plain: fn(&str) -> usize, boxed: Arc<dyn Fn(&str) + Send + Sync>) -> usize
where
    N: Display + Clone + Send + Sync + 'static,
{
    boxed(text);
    plain(&name.to_string())
}

fn main() {}
