//! The HTTP interface.

use std::collections::BTreeMap;

use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post, put};
use axum::{Json, Router};
use serde::Deserialize;

use crate::catalog::{Catalog, Refusal};
use crate::database::{NewProduct, Product};

const MAX_IDS: usize = 1000;

type Reply<T> = Result<Json<T>, Refusal>;

pub fn routes(catalog: Catalog) -> Router {
    Router::new()
        .route("/products", get(many).post(create))
        .route("/products/{id}", get(one))
        .route("/products/{id}/price", put(set_price))
        .route("/categories/{name}", get(category))
        .route("/orders", post(order))
        .with_state(catalog)
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let status = match &self {
            Self::Unknown(_) => StatusCode::NOT_FOUND,
            Self::OutOfStock(_) => StatusCode::CONFLICT,
            Self::Database(error) => {
                tracing::error!(%error, "a query failed");
                return StatusCode::INTERNAL_SERVER_ERROR.into_response();
            }
        };
        (status, self.to_string()).into_response()
    }
}

async fn one(State(catalog): State<Catalog>, Path(id): Path<i64>) -> Reply<Product> {
    catalog.find(id).await?.map(Json).ok_or(Refusal::Unknown(id))
}

#[derive(Deserialize)]
struct Ids {
    ids: String,
}

async fn many(State(catalog): State<Catalog>, Query(Ids { ids }): Query<Ids>) -> Result<Response, Refusal> {
    let ids: Result<Vec<i64>, _> = ids.split(',').map(str::trim).filter(|id| !id.is_empty()).map(str::parse).collect();
    let Some(ids) = ids.ok().filter(|ids| ids.len() <= MAX_IDS) else {
        return Ok((StatusCode::BAD_REQUEST, format!("`ids` is up to {MAX_IDS} numbers, like 1,2,3")).into_response());
    };
    let found = catalog.find_many(&ids).await?;
    Ok(Json(ids.iter().filter_map(|id| found.get(id)).collect::<Vec<_>>()).into_response())
}

#[derive(Deserialize)]
struct Page {
    #[serde(default)]
    page: u32,
}

async fn category(State(catalog): State<Catalog>, Path(name): Path<String>, query: Query<Page>) -> Reply<Vec<Product>> {
    Ok(Json(catalog.list(&name, query.page).await?))
}

async fn create(State(catalog): State<Catalog>, Json(new): Json<NewProduct>) -> Result<impl IntoResponse, Refusal> {
    Ok((StatusCode::CREATED, Json(catalog.create(&new).await?)))
}

async fn set_price(State(catalog): State<Catalog>, Path(id): Path<i64>, Json(price): Json<u32>) -> Reply<Product> {
    catalog.set_price(id, price).await?.map(Json).ok_or(Refusal::Unknown(id))
}

async fn order(State(catalog): State<Catalog>, Json(items): Json<BTreeMap<i64, u32>>) -> Result<StatusCode, Refusal> {
    catalog.order(items).await.map(|()| StatusCode::NO_CONTENT)
}
