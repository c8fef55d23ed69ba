//! Starts PostgreSQL, Redis and two shops, changes a price with plain SQL, and shows both follow. `scripts/follow` runs it.

use std::process::Command;
use std::time::Instant;

use anyhow::Context;
use serde_json::Value;
use testkit::postgres::{FOLLOWABLE, Postgres};
use testkit::process::Process;
use testkit::server::Server;
use testkit::until;

const UPDATE: &str = "UPDATE products SET price = 42 WHERE id = 7";

struct Shop {
    _process: Process,
    url: String,
    client: reqwest::Client,
}

impl Shop {
    fn start(database: &Postgres, redis: &Server) -> anyhow::Result<Self> {
        let program =
            std::env::current_exe()?.parent().and_then(|folder| folder.parent()).context("no folder")?.join("shop");
        let variables =
            [("DATABASE_URL", database.url()), ("REDIS_URL", redis.url()), ("LISTEN", "127.0.0.1:0".to_owned())];
        let mut process =
            Process::converse(Command::new(program).env_clear().envs(variables).stderr(std::process::Stdio::null()));
        let url = process.read_line().trim().strip_prefix("listening on ").context("a shop did not start")?.to_owned();
        Ok(Self { _process: process, url, client: reqwest::Client::builder().no_proxy().build()? })
    }

    async fn get(&self, path: &str) -> anyhow::Result<String> {
        Ok(self.client.get(format!("{}{path}", self.url)).send().await?.text().await?)
    }

    /// The price on the product's page and in its list.
    async fn prices(&self) -> anyhow::Result<[Value; 2]> {
        let product: Value = serde_json::from_str(&self.get("/products/7").await?)?;
        let list: Value = serde_json::from_str(&self.get("/categories/aisle-0").await?)?;
        Ok([product["price"].clone(), list[6]["price"].clone()])
    }

    async fn queries(&self) -> anyhow::Result<u64> {
        let page = self.get("/metrics").await?;
        Ok(page.lines().find_map(|line| line.strip_prefix("shop_queries_total ")).context("no count")?.parse()?)
    }

    async fn show(&self) -> anyhow::Result<()> {
        let ([product, list], before) = (self.prices().await?, self.queries().await?);
        for _ in 0..100 {
            self.prices().await?;
        }
        let queries = self.queries().await? - before;
        println!("  {}: price {product}, and {list} in its list; 200 more requests made {queries} queries", self.url);
        Ok(())
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    println!("Starting PostgreSQL, Redis and two shops");
    let (database, redis) = (Postgres::with(FOLLOWABLE), Server::start());
    let shops = [Shop::start(&database, &redis)?, Shop::start(&database, &redis)?];
    for shop in &shops {
        shop.show().await?;
    }
    println!("psql -c '{UPDATE}'");
    database.sql(UPDATE);
    let committed = Instant::now();
    for shop in &shops {
        until("the shop has the new price", async || shop.prices().await.is_ok_and(|prices| prices == [42, 42])).await;
    }
    println!("Both had the new price {:.0?} later", committed.elapsed());
    for shop in &shops {
        shop.show().await?;
    }
    Ok(())
}
