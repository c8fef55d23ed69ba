//! Columns in brackets, values that are `None`, dates and case, and what Redis sees of the values.

use cacheable_runtime::{Filter, cacheable};
use testkit::until;

use super::{BLOG, Blog, database, following};
use crate::filters::members;
use crate::stage::Stage;

run_on!([Memory, Single]: a_none_depends_on_the_whole_table);
run_on!([Single]:
    only_the_columns_in_brackets_count,
    dates_and_citext_are_compared_and_reach_redis_as_hashes,
    a_custom_filter_is_not_asked,
    a_filter_outlives_updates_without_old_values_and_shares_entries,
);

impl Blog {
    #[cacheable(key = "by:<author>", reads = [posts(author_id = author)], cache = self.cache)]
    async fn posts_by(&self, author: Option<i64>) -> String {
        let author = author.map_or("author_id".to_owned(), |id| id.to_string());
        self.query(&format!("SELECT title FROM posts WHERE author_id = {author} ORDER BY id")).await
    }

    #[cacheable(key = "id:<name>", reads = [users(id = result.0)], cache = self.cache)]
    async fn id_of(&self, name: &str) -> Option<(i64,)> {
        self.query(&format!("SELECT id FROM users WHERE name = '{name}'")).await.parse().ok().map(|id| (id,))
    }

    #[cacheable(key = "bio:<id>", reads = [people[name, bio](id = id)], cache = self.cache)]
    async fn bio(&self, id: i64) -> String {
        self.query(&format!("SELECT name, length(bio) FROM people WHERE id = {id}")).await
    }

    #[cacheable(key = "visits:<#mail>:<day>", reads = [visits(mail = mail, day = day)], cache = self.cache)]
    async fn visits(&self, mail: &str, day: chrono::NaiveDate) -> String {
        self.query(&format!("SELECT count(*) FROM visits WHERE mail = '{mail}' AND day = '{day}'")).await
    }

    #[cacheable(key = "visits:<day>", reads = [visits(day = day)], cache = self.cache)]
    async fn visits_on(&self, day: time::Date) -> String {
        self.query(&format!("SELECT count(*) FROM visits WHERE day = '{day}'")).await
    }

    #[cacheable(key = "by:<id>", reads = [posts(author_id = id)], filter = "authors", cache = self.cache)]
    async fn filtered_titles(&self, id: i64) -> Option<String> {
        self.titles_of(id).await
    }

    #[cacheable(key = "by:<id>", reads = [posts(author_id = id)], cache = self.cache)]
    async fn unfiltered_titles(&self, id: i64) -> Option<String> {
        self.titles_of(id).await
    }

    async fn titles_of(&self, id: i64) -> Option<String> {
        Some(self.query(&format!("SELECT title FROM posts WHERE author_id = {id}")).await).filter(|all| !all.is_empty())
    }
}

async fn a_none_depends_on_the_whole_table(stage: Stage) {
    let (blog, postgres) = Blog::start(&stage, BLOG).await;
    blog.cached(&async || (blog.posts_by(Some(2)).await, blog.id_of("Ada").await)).await;
    blog.assert_follows(&postgres, async || blog.posts_by(None).await, "INSERT INTO posts VALUES (11, 1, 'More')")
        .await;
    let id_of = async |name| format!("{:?}", blog.id_of(name).await);
    blog.assert_follows(&postgres, async || id_of("Cy").await, "INSERT INTO users VALUES (3, 'Cy')").await;
    assert!(blog.is_hit(blog.posts_by(Some(2))).await && blog.is_hit(blog.id_of("Ada")).await);
    let statement = "ALTER TABLE users ALTER name TYPE text USING lower(name)";
    blog.assert_notices(&postgres, async || id_of("bob").await, statement).await;
}

async fn only_the_columns_in_brackets_count(stage: Stage) {
    let schema = "CREATE TABLE people (id int8 PRIMARY KEY, name text, bio text, logins int);
        ALTER TABLE people REPLICA IDENTITY FULL, ALTER bio SET STORAGE EXTERNAL;
        INSERT INTO people VALUES (1, 'Ada', repeat('a', 9000), 0); CREATE PUBLICATION cacheable FOR TABLE people";
    let (blog, postgres) = Blog::start(&stage, schema).await;
    let bio = async || blog.bio(1).await;
    let is_kept_by_a_login = async || {
        blog.heartbeat().await;
        blog.cached(&bio).await;
        postgres.sql("UPDATE people SET logins = logins + 1");
        blog.cache.caught_up().await.unwrap();
        blog.is_hit(bio()).await
    };
    assert!(is_kept_by_a_login().await);
    for statement in [
        "UPDATE people SET name = NULL",
        "UPDATE people SET bio = bio || 'b'",
        "UPDATE people SET id = 2",
        "INSERT INTO people VALUES (1)",
    ] {
        blog.assert_follows(&postgres, &bio, statement).await;
    }
    postgres.sql("ALTER TABLE people ENABLE ROW LEVEL SECURITY");
    assert!(!is_kept_by_a_login().await, "a policy can read any column");
    postgres.sql("ALTER TABLE people DISABLE ROW LEVEL SECURITY, REPLICA IDENTITY DEFAULT");
    blog.heartbeat().await;
    blog.assert_follows(&postgres, &bio, "UPDATE people SET name = 'Unknown before'").await;
    postgres.sql("ALTER TABLE people RENAME bio TO story");
    blog.assert_refused(&stage, &bio, "there is no column bio").await;
}

async fn dates_and_citext_are_compared_and_reach_redis_as_hashes(stage: Stage) {
    let schema = "CREATE EXTENSION citext; CREATE TABLE visits (mail citext, day date);
        ALTER TABLE visits REPLICA IDENTITY FULL; CREATE PUBLICATION cacheable FOR TABLE visits;
        ALTER ROLE test SET DateStyle = German";
    let (blog, postgres) = Blog::start(&stage, schema).await;
    let mut listener = stage.server().connect().unwrap();
    let mut messages = listener.as_pubsub();
    messages.subscribe("t:#events:0").unwrap();
    let (day, same_day) = ("0999-02-03".parse().unwrap(), time::Date::from_ordinal_date(999, 34).unwrap());
    blog.cached(&async || blog.visits("bob@secret.example", day).await).await;
    let insert = "INSERT INTO visits VALUES ('ADA@Secret.example', '0999-02-03')";
    blog.assert_follows(&postgres, async || blog.visits("Ada@secret.example", day).await, insert).await;
    blog.assert_follows(&postgres, async || blog.visits_on(same_day).await, insert).await;
    assert!(blog.is_hit(blog.visits("bob@secret.example", day)).await);

    let mut texts = std::iter::repeat_with(|| messages.get_message().unwrap().get_payload::<String>().unwrap());
    let seen = format!("{:?} {:?}", texts.find(|text| text.contains("%row:")), stage.keys("*")).to_lowercase();
    assert!(!seen.contains("secret"), "{seen}");
}

async fn a_custom_filter_is_not_asked(stage: Stage) {
    let postgres = database(BLOG);
    let filter = Filter::custom("authors", |_| false);
    let blog = Blog::leading(following(&stage, &postgres).filter(filter), &postgres).await;
    assert_eq!(blog.cached(&async || blog.filtered_titles(1).await).await.unwrap(), "Notes");
}

async fn a_filter_outlives_updates_without_old_values_and_shares_entries(stage: Stage) {
    let postgres =
        database(&format!("{BLOG}; ALTER TABLE posts REPLICA IDENTITY DEFAULT; INSERT INTO users VALUES (3)"));
    let blog = Blog::leading(following(&stage, &postgres).filter(Filter::bitmap("authors")), &postgres).await;
    blog.cached(&async || blog.filtered_titles(1).await).await;
    until("both have one entry", async || blog.is_hit(blog.unfiltered_titles(1)).await).await;
    assert!(blog.is_hit(blog.filtered_titles(1)).await);

    blog.cache.filter("authors").unwrap().rebuild(|| members(1..3)).await.unwrap();
    postgres.sql("UPDATE posts SET author_id = 3 WHERE id = 10");
    blog.cache.caught_up().await.unwrap();
    assert_eq!(blog.filtered_titles(3).await.unwrap(), "Notes");
    assert!(blog.is_hit(blog.filtered_titles(4)).await, "the filter was reset");
}
