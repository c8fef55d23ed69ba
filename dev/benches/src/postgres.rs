//! Bodies that query PostgreSQL by primary key, among writes that update a row and then evict it.

use std::time::Duration;

use cacheable_runtime::{cache_evict, cacheable};
use cached::{AsyncRedisCache, ConcurrentCachedAsync};
use deadpool_postgres::tokio_postgres::NoTls;
use deadpool_postgres::{Manager, Pool};
use futures_util::{StreamExt, stream};
use redis::AsyncCommands;
use redis::aio::MultiplexedConnection;
use testkit::postgres::Postgres;

use crate::Bench;
use crate::remote::{KEYS, run};
use crate::rounds::{alternate, row, table};
use crate::user::User;

const TASKS: usize = 64;
const CONNECTIONS: usize = 16;
const TTL_SECONDS: u64 = 1800;

#[derive(Clone, Copy)]
enum Contender {
    Ours,
    CacheAside,
    Cached,
    NoCache,
}

struct Service {
    pool: Pool,
    redis: MultiplexedConnection,
    cached: AsyncRedisCache<u64, User>,
}

impl Service {
    async fn select(&self, id: u64) -> User {
        let client = self.pool.get().await.expect("a connection");
        let query = "SELECT name, email, about, is_active FROM users WHERE id = $1";
        let statement = client.prepare_cached(query).await.expect("a statement");
        let row = client.query_one(&statement, &[&id.cast_signed()]).await.expect("a row");
        User { id, name: row.get(0), email: row.get(1), about: row.get(2), is_active: row.get(3) }
    }

    async fn update(&self, id: u64) {
        let client = self.pool.get().await.expect("a connection");
        let query = "UPDATE users SET is_active = NOT is_active WHERE id = $1";
        let statement = client.prepare_cached(query).await.expect("a statement");
        client.execute(&statement, &[&id.cast_signed()]).await.expect("an update");
    }

    #[cacheable(key = "row:<id>", sync = true)]
    async fn find(&self, id: u64) -> User {
        self.select(id).await
    }

    #[cache_evict(key = "row:<id>")]
    async fn save(&self, id: u64) {
        self.update(id).await;
    }

    async fn read(&self, contender: Contender, id: u64) -> User {
        match contender {
            Contender::Ours => self.find(id).await,
            Contender::CacheAside => {
                let (key, mut redis) = (format!("hand:row:{id}"), self.redis.clone());
                if let Some(bytes) = redis.get::<_, Option<Vec<u8>>>(&key).await.expect("Redis") {
                    return rmp_serde::from_slice(&bytes).expect("a user");
                }
                let user = self.select(id).await;
                let bytes = rmp_serde::to_vec_named(&user).expect("bytes");
                redis.set_ex::<_, _, ()>(key, bytes, TTL_SECONDS).await.expect("Redis");
                user
            }
            Contender::Cached => {
                if let Some(user) = self.cached.async_cache_get(&id).await.expect("Redis") {
                    return user;
                }
                let user = self.select(id).await;
                self.cached.async_cache_set(id, user.clone()).await.expect("Redis");
                user
            }
            Contender::NoCache => self.select(id).await,
        }
    }

    async fn write(&self, contender: Contender, id: u64) {
        if matches!(contender, Contender::Ours) {
            return self.save(id).await;
        }
        self.update(id).await;
        match contender {
            Contender::CacheAside => self.redis.clone().del(format!("hand:row:{id}")).await.expect("Redis"),
            Contender::Cached => drop(self.cached.async_cache_delete(&id).await.expect("Redis")),
            Contender::Ours | Contender::NoCache => {}
        }
    }

    async fn connect(redis_url: &str, postgres: &Postgres) -> Self {
        let manager = Manager::new(postgres.url().parse().expect("a URL"), NoTls);
        let client = redis::Client::open(redis_url).expect("a URL");
        let cached = AsyncRedisCache::builder("row").ttl(Duration::from_secs(TTL_SECONDS)).connection_string(redis_url);
        Self {
            pool: Pool::builder(manager).max_size(CONNECTIONS).build().expect("a pool"),
            redis: client.get_multiplexed_async_connection().await.expect("Redis"),
            cached: cached.build().await.expect("Redis"),
        }
    }
}

pub fn measure(bench: &Bench) -> String {
    let postgres = Postgres::with(&["fsync=off"]);
    postgres.sql(&format!(
        "CREATE TABLE users AS SELECT n::int8 AS id, format('User %8s', n) AS name, format('%8s@example.com', n) AS email,
            repeat('x', 125) AS about, true AS is_active FROM generate_series(0, {KEYS}) AS n;
         ALTER TABLE users ADD PRIMARY KEY (id)"
    ));
    let service: &Service =
        Box::leak(Box::new(bench.runtime.block_on(Service::connect(&bench.server.url(), &postgres))));
    let contenders = [Contender::Ours, Contender::CacheAside, Contender::Cached, Contender::NoCache];
    let note = "64 tasks read 10,000 rows by primary key, through a pool of 16 connections. A write updates a row and \
        evicts it. PostgreSQL shares the cores, and does not wait for the disk.";
    let mut text = table("With PostgreSQL", note, &["Case", "Ours, thousand/s", "Cache-aside", "cached", "No cache"]);
    for percent in [1, 10] {
        let rounds = contenders.map(|contender| {
            let fill = async |id| drop(service.read(contender, id).await);
            bench.runtime.block_on(stream::iter(0..KEYS).for_each_concurrent(TASKS, fill));
            let call = move |id| async move {
                if fastrand::u8(..100) < percent {
                    service.write(contender, id).await;
                } else {
                    std::hint::black_box(service.read(contender, id).await);
                }
            };
            move || run(bench, TASKS, || fastrand::u64(..KEYS), call).rate
        });
        let rounds = rounds.each_ref().map(|round| round as &dyn Fn() -> f64);
        // A full cache would have more hits than the writes allow for long.
        alternate(3, &rounds);
        text += &row(&format!("{percent}% writes"), &alternate(bench.rounds, &rounds), 1e3);
    }
    text
}
