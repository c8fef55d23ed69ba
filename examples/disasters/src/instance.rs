//! One process of the shop: as it is, or with plain cache-aside in place of its cache.

use std::time::Duration;

use axum::extract::{Path, State};
use axum::routing::get;
use axum::{Json, Router};
use cacheable_runtime::Cache;
use redis::AsyncTypedCommands;
use redis::aio::MultiplexedConnection;
use serde_json::{from_str, to_string};
use shop::database::{Database, Product};
use shop::repository::Refusal;
use tokio::net::TcpListener;

/// Each query keeps one of its process's ten connections for this long.
pub const QUERY_TIME: Duration = Duration::from_millis(20);
const PLAIN_TTL_SECONDS: u64 = 600;

#[derive(Clone, Copy, PartialEq)]
pub enum Caching {
    Plain,
    Protected,
    /// The same, with an `outage_ttl` of a minute.
    Tolerant,
}

impl Caching {
    pub const ALL: [Self; 3] = [Self::Plain, Self::Protected, Self::Tolerant];

    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "cache-aside",
            Self::Protected => "protected",
            Self::Tolerant => "outage_ttl 1m",
        }
    }
}

/// The name that the shop's cache gives a product, so that one script stages both.
pub fn key(id: i64) -> String {
    format!("shop:{{product:{id}}}")
}

pub async fn run(caching: &str, database: &str, redis: &str) -> anyhow::Result<()> {
    let database = Database::open(database).await?.slowed_by(QUERY_TIME);
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let cache = Cache::builder().redis(redis);
    if caching == Caching::Protected.name() {
        return shop::run(database, cache, listener).await;
    } else if caching == Caching::Tolerant.name() {
        return shop::run(database, cache.outage_ttl(Duration::from_secs(60)), listener).await;
    }
    let metrics = shop::metrics_route()?;
    let mut redis = redis::Client::open(redis)?.get_multiplexed_async_connection().await?;
    for ids in database.all_ids().await?.chunks(1000) {
        let mut stores = redis::pipe();
        for product in database.by_ids(ids).await? {
            stores.set_ex(key(product.id), to_string(&product)?, PLAIN_TTL_SECONDS);
        }
        stores.exec_async(&mut redis).await?;
    }
    let routes = Router::new().route("/products/{id}", get(cache_aside)).with_state((database, redis));
    Ok(shop::serve(routes.merge(metrics), listener).await?)
}

/// At its best: it shares one connection, and takes a Redis error for a miss.
async fn cache_aside(
    State((database, mut redis)): State<(Database, MultiplexedConnection)>,
    Path(id): Path<i64>,
) -> Result<Json<Product>, Refusal> {
    if let Some(product) = redis.get(key(id)).await.ok().flatten().and_then(|text| from_str(&text).ok()) {
        return Ok(Json(product));
    }
    let product = database.by_id(id).await?.ok_or(Refusal::Unknown(id))?;
    if let Ok(text) = to_string(&product) {
        let _ = redis.set_ex(key(id), text, PLAIN_TTL_SECONDS).await;
    }
    Ok(Json(product))
}
