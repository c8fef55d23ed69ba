//! One instance of the service, as a process that takes commands on its input. Its writes know nothing of the cache.

use cacheable_sqlx::Pool;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use testkit::topology::builder;
use testkit::until;

use super::requests::{Action, Page, Read, Request, Write};
use super::{declared, derived, queries};

const CLIENTS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Caching {
    Declared,
    Derived,
    /// With each list in one statement.
    DerivedAtOnce,
    Off,
}

#[derive(Serialize, Deserialize)]
pub enum Command {
    /// With several clients at once. Each looks for its own write at once. Answers with how many missed it.
    Serve(Vec<Request>),
    /// Answers with how many differ from the uncached answer.
    Compare(Vec<Read>),
    /// Answers with its `Stats`.
    Report,
}

pub async fn serve(settings: &str) -> anyhow::Result<()> {
    let (settings, caching): (Value, Caching) = serde_json::from_str(settings)?;
    let db = &Pool::connect(settings["follow"].as_str().unwrap_or_default()).await?;
    let cache = builder(settings).build().await?;
    cache.install()?;
    until("there is a follower", async || cache.caught_up().await.is_ok()).await;
    let is_missed = async |request: Request| match request {
        Request::Read(page) => read(db, &page, caching).await.map(|_| false),
        Request::Write(own) => {
            write(db, own).await.and(read(db, &own.page(), caching).await).map(|page| !own.shows_in(&page))
        }
    };
    let differs =
        async |page: Read| anyhow::Ok(read(db, &page, caching).await? != read(db, &page, Caching::Off).await?);
    for line in std::io::stdin().lines() {
        let faults: Vec<bool> = match serde_json::from_str(&line?)? {
            Command::Serve(requests) => {
                stream::iter(requests).map(&is_missed).buffer_unordered(CLIENTS).try_collect().await?
            }
            Command::Compare(pages) => {
                stream::iter(pages).map(&differs).buffer_unordered(CLIENTS).try_collect().await?
            }
            Command::Report => {
                println!("{}", json!(cache.stats()));
                continue;
            }
        };
        println!("{}", faults.into_iter().filter(|&is_fault| is_fault).count());
    }
    Ok(())
}

async fn read(db: &Pool, (page, viewer): &Read, caching: Caching) -> sqlx::Result<Value> {
    let viewer = *viewer;
    macro_rules! through {
        ($module:ident) => {
            match page {
                Page::Profile(user) => json!($module::profile(db, &format!("user{user}"), viewer).await?),
                Page::Article(id) => json!($module::article(db, &format!("article-{id}"), viewer).await?),
                Page::Comments(id) => json!($module::comments(db, &format!("article-{id}"), viewer).await?),
                Page::List(filters) => json!($module::list(db, filters, viewer).await?),
                Page::Feed => json!($module::feed(db, viewer).await?),
                Page::Tags => json!($module::tags(db).await?),
            }
        };
    }
    Ok(match (caching, page) {
        (Caching::DerivedAtOnce, Page::List(filters)) => json!(derived::list_at_once(db, filters, viewer).await?),
        (Caching::Derived | Caching::DerivedAtOnce, _) => through!(derived),
        (Caching::Declared, _) => through!(declared),
        (Caching::Off, _) => through!(queries),
    })
}

async fn write(db: &Pool, Write { user, serial, action }: Write) -> sqlx::Result<()> {
    let (statement, subject) = match action {
        Action::Favorite { article, is_on: true } => {
            ("INSERT INTO favorites VALUES ($3, $1) ON CONFLICT DO NOTHING", article)
        }
        Action::Favorite { article, .. } => ("DELETE FROM favorites WHERE article_id = $3 AND user_id = $1", article),
        Action::Follow { followee, is_on: true } => {
            ("INSERT INTO follows VALUES ($1, $3) ON CONFLICT DO NOTHING", followee)
        }
        Action::Follow { followee, .. } => {
            ("DELETE FROM follows WHERE follower_id = $1 AND followee_id = $3", followee)
        }
        Action::Comment { article } => ("INSERT INTO comments VALUES ($2, $3, $1, 'Comment')", article),
        Action::Edit { article } => ("UPDATE articles SET body = $2::text WHERE id = $3", article),
        Action::Delete { article } => ("DELETE FROM articles WHERE id = $3", article),
        Action::EditBio => ("UPDATE users SET bio = $2::text WHERE id = $1", 0),
        Action::LogIn => ("UPDATE users SET last_seen = now() WHERE id = $1", 0),
        Action::Publish => {
            let mut transaction = db.begin().await?;
            let article = sqlx::query("INSERT INTO articles VALUES ($2, 'article-' || $2, $1, 'Title', 'Body')");
            article.bind(user).bind(serial).execute(&mut *transaction).await?;
            sqlx::query("INSERT INTO article_tags VALUES ($1, 'tag' || $1 % 31)")
                .bind(serial)
                .execute(&mut *transaction)
                .await?;
            return transaction.commit().await;
        }
    };
    sqlx::query(statement).bind(user).bind(serial).bind(subject).execute(db).await.map(drop)
}
