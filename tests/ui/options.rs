use cacheable_runtime::{cache_evict, cache_put, cacheable, cacheable_batch};

#[cacheable(key = "user:<id>", nul_ttl = "5m")]
async fn misspelt(id: u64) -> Option<u64> { Some(id) }

#[cacheable(sync = true)]
async fn no_key() -> u64 { 1 }

#[cacheable(key = "user:<id>", sync = true, sync = false)]
async fn twice(id: u64) -> u64 { id }

#[cacheable(key = "user:<id>", sync = "true")]
async fn quoted_flag(id: u64) -> u64 { id }

#[cacheable(key = "user:<id>", condition = "id > 0")]
async fn quoted_code(id: u64) -> u64 { id }

#[cacheable(key = "user:<id>", ttl = "5 minuts")]
async fn unknown_unit(id: u64) -> u64 { id }

#[cacheable(key = "user:<id>", ttl = 300)]
async fn no_unit(id: u64) -> u64 { id }

#[cacheable(key = "user:<id>", ttl = "0s")]
async fn no_life(id: u64) -> u64 { id }

#[cacheable(key = "user:<id>", jitter = "5..1m")]
async fn backwards(id: u64) -> u64 { id }

#[cacheable(key = "user:<id>", ttl = "1m", refresh_ahead = "5m")]
async fn born_due(id: u64) -> u64 { id }

#[cacheable(key = "user:<id>", background = true)]
async fn nothing_to_serve(id: u64) -> u64 { id }

#[cacheable(key = "user:<id>", max_loads = 0)]
async fn no_loads(id: u64) -> u64 { id }

#[cacheable(key = "user:<shop>:<id>", filter = "users")]
async fn which_member(shop: u64, id: u64) -> Option<u64> { Some(shop + id) }

#[cache_evict(key = "user:<id>", ttl = "5m")]
async fn foreign_option(id: u64) { drop(id.to_string()) }

#[cache_put(key = "user:<result>")]
async fn key_from_result() -> u64 { 1 }

#[cacheable_batch(key = "user:<id>")]
async fn no_each(ids: &[u64]) -> usize { ids.len() }

#[cacheable(key = "user:<id>", ttl = id)]
async fn not_a_time(id: u64) -> u64 { id }

#[cache_evict(key = "user", detach = true)]
async fn borrowed(name: &mut String) { name.clear() }

// Each function is still emitted, so its callers raise no second error.
fn main() {
    let _ = (misspelt(1), no_key(), twice(1), unknown_unit(1), key_from_result());
}

#[cacheable(key = "a", soft_timeout = "1s")]
async fn soft_timeout_without_backup() {}

#[cacheable(key = "a", fallback = "1h", background, soft_timeout = "1s")]
async fn soft_timeout_in_background() {}

#[cacheable(key = "a", fallback_if = |_| true)]
async fn fallback_if_without_backup() {}

#[cacheable(key = "a", fallback = "1h", fallback_if = |_| true)]
async fn fallback_if_without_error() -> u8 {
    1
}

#[cacheable(key = "a:<price>", reads = [products(price = price)])]
async fn reads_by_a_float(price: f64) {}

#[cacheable(key = "a:<id>", reads = [products(id > id)])]
async fn reads_a_range(_id: i64) {}

#[cacheable(key = "a:<id>", reads = ["products(id = id)"])]
async fn reads_in_quotes(_id: i64) {}

#[cacheable(key = "a", tags = "b:<result.0[]>:<result.1[]>")]
async fn tags_of_two_lists() {}

#[cacheable(key = "a:<_id>", reads = [users], filter = "users")]
async fn filter_without_admits(_id: i64) -> Option<u8> {
    None
}

#[cacheable(key = "a:<_name>", reads = [texts(id = result + _name.len())])]
async fn result_with_a_borrow(_name: &str) -> usize {
    1
}

#[cacheable(key = "a", reads = [users], trusts = [now])]
async fn trusts_without_auto() {}

#[cacheable(key = "a", reads = auto, trusts = [])]
async fn trusts_nothing() {}

#[cacheable_runtime::cacheable_batch(each = id in ids, key = "a:<id>", reads = auto)]
async fn auto_in_a_batch(ids: &[u8]) -> std::collections::HashMap<u8, u8> {
    ids.iter().map(|&id| (id, id)).collect()
}
