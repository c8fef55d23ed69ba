//! The service's cached functions, with `key` and `reads = auto` and nothing else.

use cacheable_runtime::cacheable;
use cacheable_sqlx::Pool;
use sqlx::Result;

use super::queries::{self, Article, Comments, Filters, Profile};

#[cacheable(key = "profile:<username>:<viewer>", reads = auto)]
pub async fn profile(db: &Pool, username: &str, viewer: i64) -> Result<Option<Profile>> {
    queries::profile(db, username, viewer).await
}

#[cacheable(key = "article:<slug>:<viewer>", reads = auto)]
pub async fn article(db: &Pool, slug: &str, viewer: i64) -> Result<Option<Article>> {
    queries::article(db, slug, viewer).await
}

#[cacheable(key = "comments:<slug>:<viewer>", reads = auto)]
pub async fn comments(db: &Pool, slug: &str, viewer: i64) -> Result<Option<Comments>> {
    queries::comments(db, slug, viewer).await
}

#[cacheable(key = "list:<#filters>:<viewer>", reads = auto)]
pub async fn list(db: &Pool, filters: &Filters, viewer: i64) -> Result<Vec<Article>> {
    queries::list(db, filters, viewer).await
}

#[cacheable(key = "list:<#filters>:<viewer>", reads = auto)]
pub async fn list_at_once(db: &Pool, filters: &Filters, viewer: i64) -> Result<Vec<Article>> {
    queries::list_at_once(db, filters, viewer).await
}

#[cacheable(key = "feed:<viewer>", reads = auto)]
pub async fn feed(db: &Pool, viewer: i64) -> Result<Vec<Article>> {
    queries::feed(db, viewer).await
}

#[cacheable(key = "tags", reads = auto)]
pub async fn tags(db: &Pool) -> Result<Vec<String>> {
    queries::tags(db).await
}
