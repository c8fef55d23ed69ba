//! A shop whose repository is cached. `docs/internals/shop.md` describes it, and `followed` and `catalog` are the parts to read.

pub mod catalog;
pub mod database;
pub mod followed;
pub mod repository;
mod routes;

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::extract::ConnectInfo;
use axum::routing::get;
use cacheable_runtime::{Builder, Cache, Filter, GuardLayer, Monitor, Settings};
use futures_util::{TryFutureExt, stream};
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use self::catalog::Catalog;
use self::database::{Database, SEEDED};
use self::followed::FollowedCatalog;
use self::repository::Repository;

/// Starts the cache, warms it, and serves until the process is told to stop.
pub async fn run(database: Database, cache: Builder, listener: TcpListener) -> anyhow::Result<()> {
    let metrics = metrics_route()?;
    let source = database.clone();
    let all_ids = move || {
        let database = source.clone();
        async move { database.all_ids().await }.map_ok(|ids| stream::iter(ids.into_iter().map(Ok))).try_flatten_stream()
    };
    let products = Filter::bloom("products", SEEDED as u64, 0.01).source(all_ids);
    let mut cache = cache.prefix("shop").filter(products).monitor(Monitor::new());
    if let Some(url) = database.postgres_url() {
        cache = cache.follow(url);
    }
    let cache = cache.settings(&Settings::from_env()?)?.build().await?;
    cache.install()?;

    let routes = match database.postgres_url() {
        Some(url) => {
            warmed(FollowedCatalog { db: cacheable_sqlx::Pool::connect(url).await? }, &database, &cache).await?
        }
        None => warmed(Catalog { database: database.clone(), cache: cache.clone() }, &database, &cache).await?,
    };
    let guard = GuardLayer::new(&cache, |request| Some(request.extensions.get::<ConnectInfo<SocketAddr>>()?.ip()));
    serve(routes.layer(guard).merge(metrics), listener).await?;

    cache.shutdown().await?;
    database.close().await;
    Ok(())
}

/// Loads every product, and gives the routes.
async fn warmed(catalog: impl Repository, database: &Database, cache: &Cache) -> anyhow::Result<Router> {
    let (ids, shared) = (database.all_ids().await?, catalog.clone());
    let loader = cache.loader("products", move |ids: Vec<i64>| {
        let catalog = shared.clone();
        async move { catalog.find_many(&ids).await }
    })?;
    let report = loader.concurrency(2).warm(ids.chunks(100).map(<[i64]>::to_vec)).await;
    tracing::info!(batches = ?report.progress, "warmed up");
    Ok(routes::routes(catalog))
}

/// Installs the Prometheus recorder, and serves it at `/metrics`.
pub fn metrics_route() -> anyhow::Result<Router> {
    let recorder = PrometheusBuilder::new().install_recorder()?;
    let upkeep = recorder.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            upkeep.run_upkeep();
        }
    });
    Ok(Router::new().route("/metrics", get(move || std::future::ready(recorder.render()))))
}

/// Serves until SIGINT or SIGTERM, and then finishes the requests under way.
pub async fn serve(router: Router, listener: TcpListener) -> std::io::Result<()> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let stop = async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    };
    println!("listening on http://{}", listener.local_addr()?);
    axum::serve(listener, router.into_make_service_with_connect_info::<SocketAddr>()).with_graceful_shutdown(stop).await
}
