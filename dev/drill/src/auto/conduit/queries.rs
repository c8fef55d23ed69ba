//! The service's reads, which know nothing of the cache. A `viewer` of 0 is nobody.

use cacheable_sqlx::Pool;
use serde::{Deserialize, Serialize};
use sqlx::{FromRow, Result};

#[derive(Clone, Serialize, Deserialize, FromRow)]
pub struct Profile {
    pub user_id: i64,
    pub username: String,
    pub bio: String,
    pub following: bool,
}

#[derive(Clone, Serialize, Deserialize, FromRow)]
pub struct Article {
    pub id: i64,
    pub title: String,
    pub body: String,
    pub tags: Vec<String>,
    pub favorited: bool,
    pub favorites: i64,
    #[sqlx(flatten)]
    pub author: Profile,
}

#[derive(Clone, Serialize, Deserialize, FromRow)]
pub struct Comment {
    pub id: i64,
    pub body: String,
    #[sqlx(flatten)]
    pub author: Profile,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Comments {
    pub article_id: i64,
    pub items: Vec<Comment>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Filters {
    pub tag: Option<String>,
    pub author: Option<String>,
    pub favorited_by: Option<String>,
    pub page: i64,
}

/// `$1` is the viewer in all of them.
macro_rules! profile {
    () => {
        "u.id AS user_id, username, bio, EXISTS (SELECT FROM follows WHERE follower_id = $1 AND followee_id = u.id) AS following"
    };
}

macro_rules! articles {
    ($($rest:expr),*) => {
        concat!(
            "SELECT a.id, title, body, ARRAY(SELECT tag FROM article_tags WHERE article_id = a.id ORDER BY tag) AS tags,
                EXISTS (SELECT FROM favorites WHERE article_id = a.id AND user_id = $1) AS favorited,
                (SELECT count(*) FROM favorites WHERE article_id = a.id) AS favorites, ",
            profile!(),
            " FROM articles a JOIN users u ON u.id = a.author_id ",
            $($rest),*
        )
    };
}

macro_rules! page_of_list {
    () => {
        "WHERE ($2 IS NULL OR EXISTS (SELECT FROM article_tags WHERE article_id = a.id AND tag = $2))
            AND ($3 IS NULL OR a.author_id IN (SELECT id FROM users WHERE username = $3))
            AND ($4 IS NULL OR a.id IN (SELECT article_id FROM favorites JOIN users ON users.id = user_id WHERE username = $4))
         ORDER BY a.id DESC LIMIT 10 OFFSET $5 * 10"
    };
}

pub async fn profile(db: &Pool, username: &str, viewer: i64) -> Result<Option<Profile>> {
    sqlx::query_as(concat!("SELECT ", profile!(), " FROM users u WHERE username = $2"))
        .bind(viewer)
        .bind(username)
        .fetch_optional(db)
        .await
}

pub async fn article(db: &Pool, slug: &str, viewer: i64) -> Result<Option<Article>> {
    sqlx::query_as(articles!("WHERE slug = $2")).bind(viewer).bind(slug).fetch_optional(db).await
}

pub async fn comments(db: &Pool, slug: &str, viewer: i64) -> Result<Option<Comments>> {
    let id = sqlx::query_scalar("SELECT id FROM articles WHERE slug = $1").bind(slug).fetch_optional(db).await?;
    let Some(article_id) = id else { return Ok(None) };
    let query = concat!(
        "SELECT c.id, body, ",
        profile!(),
        " FROM comments c JOIN users u ON u.id = author_id WHERE article_id = $2 ORDER BY c.id"
    );
    Ok(Some(Comments { article_id, items: sqlx::query_as(query).bind(viewer).bind(article_id).fetch_all(db).await? }))
}

/// First the page's ids, and then their articles.
pub async fn list(
    db: &Pool,
    Filters { tag, author, favorited_by, page }: &Filters,
    viewer: i64,
) -> Result<Vec<Article>> {
    let ids = sqlx::query_scalar(concat!("SELECT id FROM articles a ", page_of_list!()));
    with_ids(db, ids.bind(viewer).bind(tag).bind(author).bind(favorited_by).bind(page).fetch_all(db).await?, viewer)
        .await
}

/// The same list. Nothing in the one statement says which articles are on the page.
pub async fn list_at_once(
    db: &Pool,
    Filters { tag, author, favorited_by, page }: &Filters,
    viewer: i64,
) -> Result<Vec<Article>> {
    sqlx::query_as(articles!(page_of_list!()))
        .bind(viewer)
        .bind(tag)
        .bind(author)
        .bind(favorited_by)
        .bind(page)
        .fetch_all(db)
        .await
}

pub async fn feed(db: &Pool, viewer: i64) -> Result<Vec<Article>> {
    let ids = "SELECT a.id FROM follows JOIN articles a ON author_id = followee_id WHERE follower_id = $1 ORDER BY a.id DESC LIMIT 10";
    with_ids(db, sqlx::query_scalar(ids).bind(viewer).fetch_all(db).await?, viewer).await
}

async fn with_ids(db: &Pool, ids: Vec<i64>, viewer: i64) -> Result<Vec<Article>> {
    sqlx::query_as(articles!("WHERE a.id = ANY ($2) ORDER BY a.id DESC")).bind(viewer).bind(ids).fetch_all(db).await
}

pub async fn tags(db: &Pool) -> Result<Vec<String>> {
    sqlx::query_scalar("SELECT DISTINCT tag FROM article_tags ORDER BY tag").fetch_all(db).await
}
