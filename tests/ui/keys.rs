use cacheable_runtime::{Cache, cacheable};

struct Query;

#[cacheable(key = "user:<user_di>")]
async fn misspelt(user_id: u64) -> u64 { user_id }

#[cacheable(key = "user:{id}")]
async fn braces(id: u64) -> u64 { id }

#[cacheable(key = "user:#id")]
async fn spring(id: u64) -> u64 { id }

#[cacheable(key = "user:<id")]
async fn unclosed(id: u64) -> u64 { id }

#[cacheable(key = "user:<shop>-<id>")]
async fn ambiguous(shop: &str, id: &str) -> usize { shop.len() + id.len() }

#[cacheable(key = "user:<id>")]
async fn forgotten(tenant: &str, id: usize) -> usize { tenant.len() + id }

#[cacheable(key = "search:<query>")]
async fn not_text(query: Query) -> u64 { 1 }

#[cacheable(key = "count")]
async fn count<Row>() -> usize { size_of::<Row>() }

fn main() {
    let _ = Cache::isolated().evict(format!("user:{}", 1));
}
