//! A shop whose repository is cached. `docs/shop.md` describes it, and `catalog` is the part to read.

pub mod catalog;
pub mod database;
mod routes;

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::extract::ConnectInfo;
use axum::routing::get;
use cacheable_runtime::{Builder, Filter, GuardLayer, Monitor, Settings};
use futures_util::{TryFutureExt, stream};
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use self::catalog::Catalog;
use self::database::{Database, SEEDED};

/// Starts the cache, warms it, and serves until the process is told to stop.
pub async fn run(database: Database, cache: Builder, listener: TcpListener) -> anyhow::Result<()> {
    let metrics = metrics_route()?;
    let source = database.clone();
    let all_ids = move || {
        let database = source.clone();
        async move { database.all_ids().await }.map_ok(|ids| stream::iter(ids.into_iter().map(Ok))).try_flatten_stream()
    };
    let products = Filter::bloom("products", SEEDED as u64, 0.01).source(all_ids);
    let cache = cache.prefix("shop").filter(products).monitor(Monitor::new());
    let cache = cache.settings(&Settings::from_env()?)?.build().await?;
    cache.install()?;

    let catalog = Catalog { database: database.clone(), cache: cache.clone() };
    warm_up(&catalog).await?;

    let guard = GuardLayer::new(&cache, |request| Some(request.extensions.get::<ConnectInfo<SocketAddr>>()?.ip()));
    serve(routes::routes(catalog).layer(guard).merge(metrics), listener).await?;

    cache.shutdown().await?;
    database.close().await;
    Ok(())
}

async fn warm_up(catalog: &Catalog) -> anyhow::Result<()> {
    let (ids, shared) = (catalog.database.all_ids().await?, catalog.clone());
    let loader = catalog.cache.loader("products", move |ids: Vec<i64>| {
        let catalog = shared.clone();
        async move { catalog.find_many(&ids).await }
    })?;
    let report = loader.concurrency(2).warm(ids.chunks(100).map(<[i64]>::to_vec)).await;
    tracing::info!(batches = ?report.progress, "warmed up");
    Ok(())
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
