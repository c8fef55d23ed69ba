//! What must hold in any driver's transactions, with no `deferred` around them.

use testkit::until;

use crate::stage::Stage;

/// How the annotated function names the type of the argument that holds the transaction.
#[derive(Clone, Copy, Debug)]
pub enum Signature {
    Concrete,
    Generic,
}

/// Each has a counter of its own.
const SIGNATURES: [(Signature, i32); 2] = [(Signature::Concrete, 1), (Signature::Generic, 2)];

pub trait Driver {
    async fn connect(url: &str) -> Self;
    async fn begin(&mut self) -> impl Transaction;
}

pub trait Transaction {
    /// An update that the cache does not hear of.
    async fn update(&mut self, id: i32, n: i32);
    /// Through `#[cacheable]`.
    async fn read(&mut self, signature: Signature, id: i32) -> i32;
    /// An update through `#[cache_evict]`.
    async fn evict(&mut self, signature: Signature, id: i32, n: i32);
    /// An update through `#[cache_put]`.
    async fn put(&mut self, signature: Signature, id: i32, n: i32);
    async fn commit(self);
    async fn roll_back(self);
}

/// Makes a test of each case for this driver.
macro_rules! transaction_tests {
    ($driver:ty) => {
        transaction_tests!($driver:
            a_read_neither_hits_nor_stores,
            a_put_that_is_rolled_back_leaves_nothing,
            no_increment_is_lost,
            a_reader_before_the_commit_leaves_no_old_value
        );
    };
    ($driver:ty: $($case:ident),*) => {$(
        #[tokio::test]
        async fn $case() {
            let stage = $crate::stage::Stage::start().await;
            let driver = <$driver as $crate::transactions::Driver>::connect(&stage.postgres.url()).await;
            stage.cache.scope($crate::transactions::$case(&stage, driver)).await;
        }
    )*};
}

pub async fn a_read_neither_hits_nor_stores(stage: &Stage, mut driver: impl Driver) {
    for (signature, id) in SIGNATURES {
        // The first round finds the cache empty, and the second finds the committed value there.
        for _ in 0..2 {
            let bypassed = stage.cache.stats().bypassed;
            let mut transaction = driver.begin().await;
            transaction.update(id, 7).await;
            let inside = transaction.read(signature, id).await;
            transaction.roll_back().await;
            assert_eq!((inside, stage.read(id).await), (7, 0), "{signature:?}");
            assert_eq!(stage.cache.stats().bypassed, bypassed + 1, "{signature:?}");
        }
    }
}

pub async fn a_put_that_is_rolled_back_leaves_nothing(stage: &Stage, mut driver: impl Driver) {
    for (signature, id) in SIGNATURES {
        let mut transaction = driver.begin().await;
        transaction.put(signature, id, 7).await;
        let before_the_end = stage.read(id).await;
        transaction.roll_back().await;
        assert_eq!((before_the_end, stage.read(id).await), (0, 0), "{signature:?}");
    }
}

pub async fn no_increment_is_lost(stage: &Stage, mut driver: impl Driver) {
    for (signature, id) in SIGNATURES {
        for _ in 0..200 {
            let mut transaction = driver.begin().await;
            let n = transaction.read(signature, id).await;
            transaction.evict(signature, id, n + 1).await;
            // This leaves the old value where the next transaction would find it.
            stage.read(id).await;
            transaction.commit().await;
        }
        assert_eq!(stage.committed(id).await, 200, "{signature:?}");
    }
}

pub async fn a_reader_before_the_commit_leaves_no_old_value(stage: &Stage, mut driver: impl Driver) {
    for (signature, id) in SIGNATURES {
        assert_eq!(stage.read(id).await, 0);
        let mut transaction = driver.begin().await;
        transaction.evict(signature, id, 7).await;
        let hits = stage.cache.stats().hits;
        assert_eq!((stage.read(id).await, stage.cache.stats().hits), (0, hits), "{signature:?}: evicted at once");
        transaction.commit().await;
        until("the old value is gone", async || stage.read(id).await == 7).await;
    }
}
