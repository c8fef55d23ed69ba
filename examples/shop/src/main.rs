//! Runs the shop on a temporary SQLite file and the in-memory cache, unless `DATABASE_URL` or `REDIS_URL` is set.

use anyhow::Context;
use cacheable_runtime::Cache;
use shop::database::Database;
use tokio::net::TcpListener;

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let address = variable("LISTEN").unwrap_or_else(|| "127.0.0.1:3000".to_owned());
    let listener =
        TcpListener::bind(&address).await.with_context(|| format!("LISTEN: cannot listen on {address:?}"))?;

    let folder = tempfile::tempdir()?;
    let url = variable("DATABASE_URL").unwrap_or_else(|| format!("sqlite://{}/shop?mode=rwc", folder.path().display()));
    let database = Database::open(&url).await.context("DATABASE_URL: cannot open the database")?;

    let cache = match variable("REDIS_URL") {
        Some(url) => Cache::builder().redis(url),
        None => Cache::builder().in_memory(),
    };
    shop::run(database, cache, listener).await
}
