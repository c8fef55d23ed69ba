use cacheable_runtime::cacheable;

#[derive(Clone)]
struct Connection;

#[cacheable(key = "user:<id>")]
fn not_async(id: u64) -> u64 { id }

trait Users {
    #[cacheable(key = "user:<id>")]
    async fn no_body(&self, id: u64) -> u64;
}

#[cacheable(key = "user")]
struct NotAFunction;

#[cacheable(key = "value", ignore(T))]
async fn bare_generic<T: Default>() -> T { T::default() }

#[cacheable(key = "connection")]
async fn not_a_value() -> Connection { Connection }

#[cacheable(key = "user:<id>", null_ttl = "5m")]
async fn never_none(id: u64) -> Result<u64, ()> { Ok(id) }

#[cacheable(key = "user:<id>")]
async fn wrong_body(id: u64) -> String {
    id
}

fn main() {}
