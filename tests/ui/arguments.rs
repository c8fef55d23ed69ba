#![allow(unused)]

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use cacheable_runtime::{Cache, cache_evict, cacheable, cacheable_batch};

struct AuthUser;
struct ClientId;
struct Pool;
struct Transaction;
trait Executor {}
struct App { cache: Cache }

struct Client;
impl fmt::Display for Client {
    fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result { Ok(()) }
}

/// It is `Serialize`, and nothing else.
type BankTransaction = HashMap<u64, f32>;

#[derive(PartialEq, Eq, Hash)]
struct TalentPool;

#[cacheable(key = "list:<page>")]
async fn no_traits(auth: &AuthUser, page: u32) {}

#[cacheable(key = "list")]
async fn like_a_client(id: ClientId, pools: Vec<Pool>) {}

#[cacheable(key = "list")]
async fn rows(client: &Client, payment: BankTransaction, talents: &TalentPool) {}

#[cacheable(key = "list")]
async fn optional_row(client: Option<Arc<Client>>) {}

#[cacheable(key = "list:<left>")]
async fn in_a_pattern((left, right): (u8, u8)) {}

#[cacheable(key = "plan", condition = tenant != 0)]
async fn in_condition(tenant: u64) {}

#[cacheable_batch(each = id in ids, key = "user:<id>")]
async fn batch(auth: &AuthUser, ids: &[u64]) -> HashMap<u64, u64> { HashMap::new() }

// The rest compiles.

#[cacheable(key = "list", condition = !fresh, ignore(auth, fresh), cache = app.cache)]
async fn acknowledged(app: &App, auth: &AuthUser, fresh: bool, _trace: u64, #[cfg(any())] gone: u64) {}

#[cacheable(key = "list")]
async fn resources<E: Executor>(pool: Arc<Pool>, open: Option<&mut Transaction>, one: E, other: &dyn Executor) {}

#[cache_evict(key = "list")]
async fn write(auth: &AuthUser, transaction: &mut Transaction) {}

fn main() {}
