//! A test's servers, and a table of counters that all start at 0.

use cacheable_runtime::{Cache, cacheable};
use testkit::postgres::Postgres;
use testkit::server::Server;
use tokio_postgres::{Client, NoTls};

pub const SELECT: &str = "SELECT n FROM counters WHERE id = $1";
pub const UPDATE: &str = "UPDATE counters SET n = $2 WHERE id = $1";

pub struct Stage {
    pub cache: Cache,
    pub postgres: Postgres,
    client: Client,
    _redis: Server,
}

impl Stage {
    pub async fn start() -> Self {
        let (postgres, (cache, redis)) = (Postgres::start(), start_cache().await);
        postgres.sql("CREATE TABLE counters AS SELECT id, 0 AS n FROM generate_series(1, 20) AS id");
        Self { cache, client: connect(&postgres.url()).await, postgres, _redis: redis }
    }

    /// Reads as another request would, outside every transaction.
    #[cacheable(key = "counter:<id>", cache = self.cache)]
    pub async fn read(&self, id: i32) -> i32 {
        self.committed(id).await
    }

    pub async fn committed(&self, id: i32) -> i32 {
        self.client.query_one(SELECT, &[&id]).await.unwrap().get(0)
    }

    /// Whether a read of a counter that is in the cache is a hit. If it is not, it must count as bypassed.
    pub async fn hits(&self, id: i32, read: impl Future<Output = i32> + Send) -> bool {
        let expected = self.read(id).await;
        let before = self.cache.stats();
        assert_eq!(self.cache.scope(read).await, expected);
        let after = self.cache.stats();
        let (hits, bypassed) = (after.hits - before.hits, after.bypassed - before.bypassed);
        assert_eq!(hits + bypassed, 1);
        hits == 1
    }
}

pub async fn start_cache() -> (Cache, Server) {
    let redis = Server::start();
    // A busy machine must not pass for an outage, in which reads skip the cache.
    let builder = Cache::builder().redis(redis.url()).redis_timeout(testkit::PATIENCE);
    (builder.build().await.unwrap(), redis)
}

pub async fn connect(url: &str) -> Client {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}
