//! See `cacheable_suite::worker`.

#[tokio::main(worker_threads = 2)]
async fn main() {
    cacheable_suite::worker::serve().await;
}
