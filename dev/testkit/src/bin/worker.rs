//! See `testkit::worker`.

#[tokio::main(worker_threads = 2)]
async fn main() {
    testkit::worker::serve().await;
}
