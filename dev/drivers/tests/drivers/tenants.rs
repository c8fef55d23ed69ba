//! Frameworks run a request's code outside its handler: in a response's body, or in a task of their own.

use std::collections::HashMap;
use std::convert::Infallible;

use async_graphql::dataloader::{DataLoader, Loader};
use axum::body::Body;
use axum::extract::Request;
use axum::http::HeaderMap;
use axum::http::request::Parts;
use axum::middleware::{Next, from_fn};
use axum::{Router, routing};
use cacheable_runtime::{Cache, NamespaceLayer, cacheable};

use crate::stage::start_cache;
use crate::web::{get, serve};

/// One tenant's rows. Only the namespace keeps the tenants' entries apart.
struct Invoices(String);

impl Invoices {
    #[cacheable(key = "invoice:<id>")]
    async fn find(&self, id: u32) -> String {
        format!("invoice {id} of {}", self.0)
    }
}

impl Loader<u32> for Invoices {
    type Value = String;
    type Error = Infallible;

    async fn load(&self, ids: &[u32]) -> Result<HashMap<u32, String>, Infallible> {
        let finds = ids.iter().map(async |&id| (id, self.find(id).await));
        Ok(futures_util::future::join_all(finds).await.into_iter().collect())
    }
}

fn tenant(headers: &HeaderMap) -> Option<String> {
    Some(headers.get("tenant")?.to_str().ok()?.to_owned())
}

/// The server polls the body after the handler has returned.
fn streaming_router() -> Router {
    let handler = async |headers: HeaderMap| {
        let invoices = Invoices(tenant(&headers).unwrap());
        Body::from_stream(futures_util::stream::once(async move { Ok::<_, Infallible>(invoices.find(1).await) }))
    };
    Router::new().route("/", routing::get(handler))
}

/// A process can install one cache, so both cases are one test.
#[tokio::test]
async fn a_call_that_has_lost_its_scope_gets_no_other_tenants_value() {
    let (cache, _redis) = start_cache().await;
    cache.install().unwrap();
    let handle = cache.clone();
    let scope_handler = move |request: Request, next: Next| {
        handle.namespace(tenant(request.headers()).unwrap()).scope(next.run(request))
    };
    let server = serve(streaming_router().layer(from_fn(scope_handler))).await;

    let mut answers = Vec::new();
    for tenant in ["a", "b"] {
        answers.push(get(server, tenant).await);
        let request = async { DataLoader::new(Invoices(tenant.to_owned()), tokio::spawn).load_one(2).await };
        answers.push(cache.namespace(tenant).scope(request).await.unwrap().unwrap());
    }
    assert_eq!(answers, ["invoice 1 of a", "invoice 2 of a", "invoice 1 of b", "invoice 2 of b"]);
    assert_eq!((cache.stats().hits, cache.stats().bypassed), (0, 4));
}

#[tokio::test]
async fn the_layer_scopes_a_streaming_body() {
    let (cache, _redis) = start_cache().await;
    let layer = NamespaceLayer::new(&cache, |parts: &Parts| tenant(&parts.headers));
    let server = serve(streaming_router().layer(layer)).await;
    for tenant in ["a", "b", "a", "b"] {
        assert_eq!(get(server, tenant).await, format!("invoice 1 of {tenant}"));
    }
    assert_eq!((cache.stats().loads, cache.stats().hits), (2, 2));
}

#[tokio::test]
async fn a_data_loaders_spawner_can_carry_the_scope() {
    let (cache, _redis) = start_cache().await;
    for tenant in ["a", "b", "a", "b"] {
        let loader = DataLoader::new(Invoices(tenant.to_owned()), |load| tokio::spawn(Cache::in_current_scope(load)));
        let invoice = cache.namespace(tenant).scope(loader.load_one(1)).await;
        assert_eq!(invoice, Ok(Some(format!("invoice 1 of {tenant}"))));
    }
    assert_eq!((cache.stats().loads, cache.stats().hits), (2, 2));
}
