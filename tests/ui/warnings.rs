use cacheable_runtime::cacheable;

struct Pool;

#[cacheable(key = "unused")]
async fn unused() {}

#[cacheable(key = "used")]
async fn used(pool: &Pool) { let _ = pool; }

fn main() {
    let _ = used(&Pool);
}
