//! The same functions with careful declared `reads`: rows and columns wherever they can be named.

use cacheable_runtime::cacheable;
use cacheable_sqlx::Pool;
use sqlx::Result;

use super::queries::{self, Article, Comments, Filters, Profile};

#[cacheable(key = "profile:<username>:<viewer>", reads = [
    users[username, bio](id = result.user_id),
    follows(follower_id = viewer, followee_id = result.user_id),
])]
pub async fn profile(db: &Pool, username: &str, viewer: i64) -> Result<Option<Profile>> {
    queries::profile(db, username, viewer).await
}

#[cacheable(key = "article:<slug>:<viewer>", reads = [
    articles(slug = slug),
    article_tags(article_id = result.id),
    favorites(article_id = result.id),
    users[username, bio](id = result.author.user_id),
    follows(follower_id = viewer, followee_id = result.author.user_id),
])]
pub async fn article(db: &Pool, slug: &str, viewer: i64) -> Result<Option<Article>> {
    queries::article(db, slug, viewer).await
}

#[cacheable(key = "comments:<slug>:<viewer>", reads = [
    articles[id](slug = slug),
    comments(article_id = result.article_id),
    users[username, bio](id in result.items.iter().map(|one| one.author.user_id)),
    follows(follower_id = viewer, followee_id in result.items.iter().map(|one| one.author.user_id)),
])]
pub async fn comments(db: &Pool, slug: &str, viewer: i64) -> Result<Option<Comments>> {
    queries::comments(db, slug, viewer).await
}

/// Only the lists of someone's favourites depend on all favourites.
pub async fn list(db: &Pool, filters: &Filters, viewer: i64) -> Result<Vec<Article>> {
    if filters.favorited_by.is_some() {
        favorited(db, filters, viewer).await
    } else {
        others(db, filters, viewer).await
    }
}

#[cacheable(key = "list:<#filters>:<viewer>", reads = [
    articles[id, author_id],
    article_tags,
    users[id, username],
    articles(id in result.iter().map(|one| one.id)),
    article_tags(article_id in result.iter().map(|one| one.id)),
    favorites(article_id in result.iter().map(|one| one.id)),
    users[username, bio](id in result.iter().map(|one| one.author.user_id)),
    follows(follower_id = viewer, followee_id in result.iter().map(|one| one.author.user_id)),
])]
async fn others(db: &Pool, filters: &Filters, viewer: i64) -> Result<Vec<Article>> {
    queries::list(db, filters, viewer).await
}

#[cacheable(key = "list:<#filters>:<viewer>", reads = [
    articles[id, author_id],
    article_tags,
    users[id, username],
    favorites,
    articles(id in result.iter().map(|one| one.id)),
    article_tags(article_id in result.iter().map(|one| one.id)),
    favorites(article_id in result.iter().map(|one| one.id)),
    users[username, bio](id in result.iter().map(|one| one.author.user_id)),
    follows(follower_id = viewer, followee_id in result.iter().map(|one| one.author.user_id)),
])]
async fn favorited(db: &Pool, filters: &Filters, viewer: i64) -> Result<Vec<Article>> {
    queries::list(db, filters, viewer).await
}

#[cacheable(key = "feed:<viewer>", reads = [
    articles[id, author_id],
    follows(follower_id = viewer),
    articles(id in result.iter().map(|one| one.id)),
    article_tags(article_id in result.iter().map(|one| one.id)),
    favorites(article_id in result.iter().map(|one| one.id)),
    users[username, bio](id in result.iter().map(|one| one.author.user_id)),
    follows(follower_id = viewer, followee_id in result.iter().map(|one| one.author.user_id)),
])]
pub async fn feed(db: &Pool, viewer: i64) -> Result<Vec<Article>> {
    queries::feed(db, viewer).await
}

#[cacheable(key = "tags", reads = [article_tags])]
pub async fn tags(db: &Pool) -> Result<Vec<String>> {
    queries::tags(db).await
}
