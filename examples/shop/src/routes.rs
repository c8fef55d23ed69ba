//! The HTTP interface.

use std::collections::BTreeMap;

use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post, put};
use axum::{Json, Router};
use serde::Deserialize;

use crate::database::{NewProduct, Product};
use crate::repository::{Refusal, Repository};

const MAX_IDS: usize = 1000;

type Reply<T> = Result<Json<T>, Refusal>;

pub fn routes<R: Repository>(catalog: R) -> Router {
    Router::new()
        .route("/products", get(many::<R>).post(create::<R>))
        .route("/products/{id}", get(one::<R>))
        .route("/products/{id}/price", put(set_price::<R>))
        .route("/categories/{name}", get(category::<R>))
        .route("/orders", post(order::<R>))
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

async fn one<R: Repository>(State(catalog): State<R>, Path(id): Path<i64>) -> Reply<Product> {
    catalog.find(id).await?.map(Json).ok_or(Refusal::Unknown(id))
}

#[derive(Deserialize)]
struct Ids {
    ids: String,
}

async fn many<R: Repository>(State(catalog): State<R>, Query(Ids { ids }): Query<Ids>) -> Result<Response, Refusal> {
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

async fn category<R: Repository>(
    State(catalog): State<R>,
    Path(name): Path<String>,
    query: Query<Page>,
) -> Reply<Vec<Product>> {
    Ok(Json(catalog.list(&name, query.page).await?))
}

async fn create<R: Repository>(
    State(catalog): State<R>,
    Json(new): Json<NewProduct>,
) -> Result<impl IntoResponse, Refusal> {
    Ok((StatusCode::CREATED, Json(catalog.create(&new).await?)))
}

async fn set_price<R: Repository>(
    State(catalog): State<R>,
    Path(id): Path<i64>,
    Json(price): Json<u32>,
) -> Reply<Product> {
    catalog.set_price(id, price).await?.map(Json).ok_or(Refusal::Unknown(id))
}

async fn order<R: Repository>(
    State(catalog): State<R>,
    Json(items): Json<BTreeMap<i64, u32>>,
) -> Result<StatusCode, Refusal> {
    catalog.order(items).await.map(|()| StatusCode::NO_CONTENT)
}
