//! The shop as a process, over HTTP, on both pairs of database and cache.

use std::process::Command;

use cacheable_runtime::Cache;
use reqwest::{Client, Method};
use rustix::process::Signal;
use serde_json::{Value, json};
use testkit::postgres::{FOLLOWABLE, Postgres};
use testkit::process::Process;
use testkit::server::Server;
use testkit::{PATIENCE, until};

struct Shop {
    process: Process,
    url: String,
    client: Client,
}

impl Shop {
    fn start(variables: &[(&str, String)]) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_shop"));
        command.env_clear().env("LISTEN", "127.0.0.1:0").envs(variables.iter().cloned());
        // A busy machine must cost no lock and no reply.
        let mut process =
            Process::converse(command.env("CACHEABLE_REDIS_TIMEOUT", "20s").env("CACHEABLE_LEASE", "10s"));
        let url = process.read_line().trim().strip_prefix("listening on ").expect("a shop that starts").to_owned();
        Self { process, url, client: Client::builder().no_proxy().timeout(PATIENCE).build().unwrap() }
    }

    async fn send(&self, method: Method, path: &str, body: Value) -> (u16, Value) {
        let request = self.client.request(method, format!("{}{path}", self.url));
        let response = if body.is_null() { request } else { request.json(&body) }.send().await.unwrap();
        let (status, text) = (response.status().as_u16(), response.text().await.unwrap());
        (status, serde_json::from_str(&text).unwrap_or(text.into()))
    }

    async fn get(&self, path: &str) -> (u16, Value) {
        self.send(Method::GET, path, Value::Null).await
    }

    async fn metric(&self, name: &str) -> u64 {
        let (_, page) = self.get("/metrics").await;
        let lines = page.as_str().unwrap().lines().filter(|line| line.starts_with(name));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    }

    async fn queries(&self) -> u64 {
        self.metric("shop_queries_total").await
    }

    /// A list is a local copy, which hears of another process's write a moment late.
    async fn lists(&self, category: &str, test: impl Fn(&Value) -> bool) {
        until("the list is new", async || test(&self.get(&format!("/categories/{category}")).await.1)).await;
    }

    fn stop(mut self) {
        self.process.signal(Signal::TERM);
        assert!(self.process.succeeded());
    }
}

async fn reads_spare_the_database(shop: &Shop) {
    let mut unknown = 1_000_000;
    until("the filter is built", async || {
        let before = shop.queries().await;
        for id in unknown..unknown + 300 {
            assert_eq!(shop.get(&format!("/products/{id}")).await.0, 404);
        }
        unknown += 300;
        shop.queries().await - before < 15
    })
    .await;

    until("lists are cached", async || {
        let before = shop.queries().await;
        shop.get("/categories/aisle-6").await.0 == 200 && shop.queries().await == before
    })
    .await;

    let before = shop.queries().await;
    assert_eq!(shop.get("/products/7").await.1["name"], "Product 7");
    let (_, batch) = shop.get("/products?ids=9,%208,9,").await;
    assert_eq!(batch.as_array().unwrap().iter().map(|product| &product["id"]).collect::<Vec<_>>(), [9, 8, 9]);
    assert_eq!(shop.queries().await, before, "the warm-up loaded these");

    assert_eq!(shop.get("/categories/aisle-5").await, shop.get("/categories/aisle-5?page=0").await);
    assert_eq!(shop.queries().await, before + 1);
    assert_eq!((shop.get("/products?ids=one").await.0, shop.get("/products?ids=").await.1), (400, json!([])));
    until("hits are exported", async || shop.metric("cacheable_hits_total").await >= 4).await;
}

async fn writes_are_seen(writer: &Shop, reader: &Shop) {
    assert_eq!(reader.get("/categories/aisle-1").await.1[0]["price"], 110);
    assert_eq!(writer.send(Method::PUT, "/products/10/price", json!(5)).await.0, 200);
    assert_eq!(reader.get("/products/10").await.1["price"], 5);
    reader.lists("aisle-1", |list| list[0]["price"] == 5).await;

    assert_eq!(writer.send(Method::POST, "/orders", json!({"10": 3, "11": 101})).await.0, 409);
    assert_eq!(reader.get("/products/10").await.1["stock"], 100);
    assert_eq!(writer.send(Method::POST, "/orders", json!({"10": 3, "11": 100})).await.0, 204);
    let (_, batch) = reader.get("/products?ids=10,11").await;
    assert_eq!([&batch[0]["stock"], &batch[1]["stock"]], [97, 0]);
    reader.lists("aisle-1", |list| list[0]["stock"] == 97).await;

    assert_eq!((reader.get("/products/10001").await.0, reader.get("/categories/a:%7Bb%7D").await.1), (404, json!([])));
    let new = json!({"name": "Kettle", "category": "a:{b}", "price": 30, "stock": 1});
    assert_eq!(writer.send(Method::POST, "/products", new).await.1["id"], 10_001);
    assert_eq!(reader.get("/products/10001").await.1["name"], "Kettle");
    reader.lists("a:%7Bb%7D", |list| list[0]["name"] == "Kettle").await;
}

#[tokio::test]
async fn on_sqlite_and_memory() {
    let shop = Shop::start(&[]);
    reads_spare_the_database(&shop).await;
    writes_are_seen(&shop, &shop).await;
    shop.send(Method::PUT, "/products/12/price", json!(5)).await;
    let before = shop.queries().await;
    assert_eq!(shop.get("/products/12").await.1["price"], 5);
    assert_eq!(shop.queries().await, before, "the put stored it");
    shop.stop();
}

#[tokio::test]
async fn on_postgresql_and_redis() {
    let (database, mut redis) = (Postgres::with(FOLLOWABLE), Server::start());
    let variables =
        [("DATABASE_URL", database.url()), ("REDIS_URL", redis.url()), ("CACHEABLE_MAX_LAG", "10m".to_owned())];
    let one = Shop::start(&variables);
    until("it is cached", async || {
        one.get("/products/1").await.0 == 200 && one.metric("cacheable_hits_total").await > 0
    })
    .await;
    let other = Shop::start(&variables);
    reads_spare_the_database(&other).await;
    writes_are_seen(&one, &other).await;
    database.sql("UPDATE products SET price = 6 WHERE id = 10");
    for shop in [&one, &other] {
        until("plain SQL is followed", async || shop.get("/products/10").await.1["price"] == 6).await;
        shop.lists("aisle-1", |list| list[0]["price"] == 6).await;
    }

    let operator = Cache::builder().redis(redis.url()).prefix("shop").redis_timeout(PATIENCE).build().await.unwrap();
    let caller = "127.0.0.0/8".parse().unwrap();
    operator.callers().block(&caller, PATIENCE * 10).await.unwrap();
    until("both refuse", async || one.get("/products/1").await.0 == 403 && other.get("/products/1").await.0 == 403)
        .await;
    operator.callers().remove(&caller).await.unwrap();
    until("the block ends", async || other.get("/products/1").await.0 == 200).await;
    one.stop();

    redis.process.kill();
    assert_eq!(other.get("/products/10").await.1["stock"], 97);
    other.stop();
}
