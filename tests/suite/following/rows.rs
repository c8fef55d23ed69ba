//! From a changed row to its entries.

use std::collections::HashMap;

use cacheable_runtime::{Filter, cacheable, cacheable_batch, deferred_with_hits};
use testkit::until;
use uuid::Uuid;

use super::{BLOG, Blog, database, following};
use crate::filters::members;
use crate::stage::{MINUTE, Stage};

run_on!([Memory, Single, Cluster, Sentinel]: plain_sql_evicts_exactly_the_entries_that_read_the_row);
run_on!([Memory, Single]: a_join_reads_rows_that_the_result_names, an_insert_is_admitted_to_the_filter);
run_on!([Single]:
    a_process_without_the_database_follows_too,
    without_old_values_all_entries_go,
    each_allowed_type_is_written_as_postgresql_writes_it,
    other_types_and_generated_columns_are_refused,
    partitions_are_followed_under_their_own_names,
    a_huge_transaction_and_a_truncate_evict_all,
    namespaces_nested_calls_and_transactions,
);

async fn plain_sql_evicts_exactly_the_entries_that_read_the_row(stage: Stage) {
    let (blog, postgres) = Blog::start(&stage, BLOG).await;
    let (ada, bob) = (async || blog.profile(1).await, async || blog.profile(2).await);
    blog.cached(&bob).await;
    for statement in [
        "UPDATE users SET name = 'Ada L.' WHERE id = 1",
        "INSERT INTO posts VALUES (11, 1, 'More')",
        "UPDATE posts SET title = 'Less' WHERE id = 11",
        // This one is visible long before it would be flushed.
        "SET synchronous_commit = off; DELETE FROM posts WHERE id = 11",
    ] {
        blog.assert_follows(&postgres, &ada, statement).await;
    }
    postgres.sql("BEGIN; UPDATE users SET name = 'B.' WHERE id = 2; ROLLBACK");
    blog.cache.caught_up().await.unwrap();
    assert!(blog.is_hit(bob()).await);

    blog.assert_follows(&postgres, &ada, "UPDATE posts SET author_id = 2 WHERE id = 10").await;
    assert_eq!(bob().await, "Bob {Notes,Tales} {}");
    blog.assert_follows(&postgres, &bob, "INSERT INTO countries VALUES ('fr')").await;
    blog.assert_follows(&postgres, async || blog.name(3).await, "INSERT INTO users VALUES (3, 'Cy')").await;
    blog.assert_follows(&postgres, async || blog.name(3).await, "UPDATE users SET id = 4 WHERE id = 3").await;
    blog.assert_follows(&postgres, async || blog.titles(&[20]).await, "DELETE FROM users WHERE id = 2").await;
    postgres.sql(
        "CREATE FUNCTION rename() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN UPDATE users SET name = NEW.code WHERE id = 1; RETURN NEW; END';
         CREATE TRIGGER rename AFTER INSERT ON countries FOR EACH ROW EXECUTE FUNCTION rename()",
    );
    blog.assert_follows(&postgres, async || blog.name(1).await, "INSERT INTO countries VALUES ('de')").await;
    let stats = blog.cache.stats();
    assert!(stats.follow_lag.is_some() && stats.retained_wal_bytes > 0 && stats.unreadable == 0, "{stats:?}");
    assert!(stats.reasons_of("profile")["row_changed"] >= 5, "{stats:?}");
}

impl Blog {
    #[cacheable(key = "titles:<ids>", reads = posts(id in ids), cache = self.cache)]
    pub async fn titles(&self, ids: &[i64]) -> String {
        self.query(&format!("SELECT title FROM posts WHERE id = ANY (ARRAY{ids:?})")).await
    }

    #[cacheable(key = "article:<id>", reads = [posts(id = id), public.users(id = result.0)], local = "1h", cache = self.cache)]
    async fn article(&self, id: i64) -> (i64, String) {
        let row = self
            .query(&format!("SELECT u.id, name, title FROM posts p JOIN users u ON u.id = author_id WHERE p.id = {id}"))
            .await;
        row.split_once(' ').map(|(author, rest)| (author.parse().unwrap(), rest.to_owned())).unwrap()
    }

    #[cacheable(key = "authors", reads = [posts, users(id in result.iter().map(|author| author.0))], cache = self.cache)]
    async fn authors(&self) -> Vec<(i64, String)> {
        let all = self.query("SELECT u.id || ':' || name FROM posts JOIN users u ON u.id = author_id ORDER BY 1").await;
        all.split(' ')
            .filter_map(|row| row.split_once(':'))
            .map(|(id, name)| (id.parse().unwrap(), name.into()))
            .collect()
    }

    #[cacheable_batch(each = id in ids, key = "known:<id>", reads = [users(id = id)], filter = "users", cache = self.cache)]
    async fn known(&self, ids: &[i64]) -> HashMap<i64, String> {
        let all = self.query(&format!("SELECT id || ':' || name FROM users WHERE id = ANY (ARRAY{ids:?})")).await;
        all.split(' ')
            .filter_map(|row| row.split_once(':'))
            .map(|(id, name)| (id.parse().unwrap(), name.into()))
            .collect()
    }

    #[cacheable(key = "greeting:<id>", reads = [users(id = id)], cache = self.cache)]
    async fn greeting(&self, id: i64) -> String {
        format!("Hello {}", self.name(id).await)
    }
}

async fn a_join_reads_rows_that_the_result_names(stage: Stage) {
    let (blog, postgres) = Blog::start(&stage, BLOG).await;
    let (article, authors) = (async || blog.article(10).await.1, async || format!("{:?}", blog.authors().await));
    blog.assert_follows(&postgres, &article, "UPDATE users SET name = 'A' WHERE id = 1").await;
    blog.assert_follows(&postgres, &authors, "UPDATE users SET name = 'B' WHERE id = 2").await;
    assert!(blog.is_hit(article()).await);
    blog.assert_follows(&postgres, &article, "UPDATE posts SET author_id = 2 WHERE id = 10").await;
    blog.assert_follows(&postgres, &article, "UPDATE users SET name = 'C' WHERE id = 2").await;
    // Only the token of the result's table changes.
    blog.assert_notices(&postgres, &article, "ALTER TABLE users ALTER name TYPE varchar USING lower(name)").await;
}

async fn an_insert_is_admitted_to_the_filter(stage: Stage) {
    let postgres = database(BLOG);
    let blog = Blog::leading(following(&stage, &postgres).filter(Filter::bitmap("users")), &postgres).await;
    let filter = blog.cache.filter("users").unwrap();
    filter.rebuild(|| members(1..2)).await.unwrap();
    blog.cached(&async || blog.known(&[1]).await).await;
    assert_eq!(blog.known(&[2]).await.len(), 1, "a row from before the following began is not hidden");

    filter.rebuild(|| members(1..3)).await.unwrap();
    assert!(blog.is_hit(blog.known(&[3, 4])).await && blog.cache.stats().filtered == 2);
    postgres.sql("INSERT INTO users VALUES (3, 'Cy')");
    blog.cache.caught_up().await.unwrap();
    assert_eq!((blog.known(&[3, 4]).await, blog.cache.stats().filtered), ([(3, "Cy".to_owned())].into(), 3));
    postgres.sql("INSERT INTO users SELECT generate_series(4, 20000), 'Many'");
    blog.cache.caught_up().await.unwrap();
    assert_eq!(blog.known(&[4, 20_000]).await.len(), 2);
}

async fn a_process_without_the_database_follows_too(stage: Stage) {
    let postgres = database(BLOG);
    let reader = Blog::of(stage.builder().max_lag(10 * MINUTE), &postgres).await;
    reader.assert_refused(&stage, async || reader.name(1).await, "no follower is running").await;
    assert_eq!(stage.logged("so it runs uncached"), 1);
    let _follower = Blog::leading(following(&stage, &postgres), &postgres).await;
    reader.assert_follows(&postgres, async || reader.profile(1).await, "UPDATE users SET name = 'A'").await;
}

async fn without_old_values_all_entries_go(stage: Stage) {
    let (blog, postgres) = Blog::start(&stage, &format!("{BLOG}; ALTER TABLE posts REPLICA IDENTITY DEFAULT")).await;
    let ada = async || blog.profile(1).await;
    blog.assert_follows(&postgres, &ada, "UPDATE posts SET author_id = 2 WHERE id = 10").await;
    blog.assert_follows(&postgres, &ada, "INSERT INTO posts VALUES (11, 1, 'More')").await;
    blog.assert_follows(&postgres, &ada, "DELETE FROM posts WHERE id = 11").await;
    assert_eq!(stage.logged("the replica identity lacks a column"), 1);
}

const TYPES: &str = "
    CREATE TYPE mood AS ENUM ('calm', 'tense'); CREATE DOMAIN small AS int2;
    CREATE TABLE \"Things\" (n int, code char(5), flag bool, id uuid, \"Mood\" mood, rank small, body text);
    ALTER TABLE \"Things\" REPLICA IDENTITY FULL, ALTER body SET STORAGE EXTERNAL;
    INSERT INTO \"Things\" VALUES (0, 'a:%', true, '00000000-0000-0000-0000-0000000000AB', 'calm', -5, repeat('é{', 5000)),
        (100, null, false, null, null, null, null);
    CREATE PUBLICATION cacheable FOR ALL TABLES";

impl Blog {
    #[cacheable(
        key = "thing:<code>:<flag>",
        reads = ["Things"(code = code, FLAG = flag, id = rest.0, "Mood" = rest.1, rank = rest.2, body = rest.3)],
        ignore(rest),
        cache = self.cache
    )]
    async fn thing(&self, code: Option<&str>, flag: bool, rest: Rest) -> String {
        self.query(&format!("SELECT n FROM \"Things\" WHERE flag = {flag}")).await
    }
}

type Rest = (Option<Uuid>, Option<String>, Option<i16>, Option<String>);

async fn each_allowed_type_is_written_as_postgresql_writes_it(stage: Stage) {
    let (blog, postgres) = Blog::start(&stage, TYPES).await;
    // The body is stored apart, so an update that leaves it alone sends it only in the old row.
    let full = (Some(Uuid::from_u128(0xab)), Some("calm".to_owned()), Some(-5), Some("é{".repeat(5000)));
    let reads = [(Some("a:%"), true, full.clone()), (Some("a:% "), true, full.clone()), (None, false, Rest::default())];
    for (code, flag, rest) in reads {
        let other = async || blog.thing(Some("other"), flag, full.clone()).await;
        blog.cached(&other).await;
        blog.assert_follows(
            &postgres,
            async || blog.thing(code, flag, rest.clone()).await,
            "UPDATE \"Things\" SET n = n + 1",
        )
        .await;
        assert!(blog.is_hit(other()).await, "the token is the same");
    }
}

macro_rules! refused {
    ($blog:ident, $stage:ident, $reason:literal: $($read:tt)+) => {{
        #[cacheable(key = "refused", reads = [$($read)+], cache = blog.cache)]
        async fn read(blog: &Blog) -> String {
            blog.query("SELECT 1").await
        }
        $blog.assert_refused(&$stage, async || read(&$blog).await, $reason).await;
    }};
}

async fn other_types_and_generated_columns_are_refused(stage: Stage) {
    let schema = "
        CREATE COLLATION loose (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
        CREATE TABLE t (id uuid PRIMARY KEY, name text COLLATE loose, price numeric, at timestamptz, size float8,
            n int, twice int GENERATED ALWAYS AS (n * 2) STORED);
        CREATE UNLOGGED TABLE scratch (); CREATE MATERIALIZED VIEW summary AS SELECT 1; CREATE VIEW shown AS SELECT 1;
        CREATE TABLE unlisted (); CREATE TABLE filtered (id int PRIMARY KEY); CREATE TABLE narrow (id int PRIMARY KEY, n int);
        CREATE PUBLICATION cacheable FOR TABLE t, filtered WHERE (id > 0), narrow (id)";
    let (blog, _postgres) = Blog::start(&stage, schema).await;
    refused!(blog, stage, "name is text with a collation that is not deterministic": t(name = "a"));
    refused!(blog, stage, "price is numeric, which cannot": t(price = 1));
    refused!(blog, stage, "at is timestamp with time zone, which cannot": t(at = "2026"));
    refused!(blog, stage, "size is double precision, which cannot": t(size = 1));
    refused!(blog, stage, "id is uuid, but the function gives Text": t(id = "AB"));
    refused!(blog, stage, "twice is generated": t(twice = 2));
    refused!(blog, stage, "there is no column nothing": t(nothing = 1));
    refused!(blog, stage, "missing: there is no such table": t, missing);
    refused!(blog, stage, "scratch is a view, or a foreign or unlogged table": scratch);
    refused!(blog, stage, "summary is a view": summary);
    refused!(blog, stage, "shown is a view": shown);
    refused!(blog, stage, "unlisted is not in the publication": unlisted);
    refused!(blog, stage, "filtered is published with a row filter": filtered);
    refused!(blog, stage, "narrow is published with a row filter or a column list": narrow);
}

pub const EVENTS: &str = "
    CREATE TABLE events (id int, year int, kind text, PRIMARY KEY (id, year)) PARTITION BY LIST (year);
    CREATE TABLE old PARTITION OF events FOR VALUES IN (1);
    CREATE TABLE new (kind text, year int NOT NULL, id int NOT NULL);
    ALTER TABLE events ATTACH PARTITION new FOR VALUES IN (2); ALTER TABLE events REPLICA IDENTITY FULL;
    INSERT INTO events VALUES (1, 1, 'a'), (2, 2, 'a');
    CREATE PUBLICATION cacheable FOR TABLE events";

impl Blog {
    #[cacheable(key = "events:<kind>", reads = [events(kind = kind)], cache = self.cache)]
    pub async fn events(&self, kind: &str) -> String {
        self.query(&format!("SELECT id, year FROM events WHERE kind = '{kind}' ORDER BY id")).await
    }
}

async fn partitions_are_followed_under_their_own_names(stage: Stage) {
    let (blog, postgres) = Blog::start(&stage, EVENTS).await;
    let events = async || blog.events("a").await;
    // Only the root's identity is FULL, so the leaves send no old kind.
    blog.assert_follows(&postgres, &events, "UPDATE events SET kind = 'b' WHERE id = 2").await;
    blog.assert_notices(
        &postgres,
        &events,
        "ALTER TABLE old REPLICA IDENTITY FULL; ALTER TABLE new REPLICA IDENTITY FULL;
        INSERT INTO new VALUES ('a', 2, 3)",
    )
    .await;
    blog.assert_follows(&postgres, &events, "UPDATE events SET year = 2 WHERE id = 1").await;
    blog.assert_follows(&postgres, &events, "TRUNCATE new").await;
}

async fn a_huge_transaction_and_a_truncate_evict_all(stage: Stage) {
    let (blog, postgres) = Blog::start(&stage, BLOG).await;
    let statement = "INSERT INTO users SELECT generate_series(3, 50000), 'Many'";
    blog.assert_follows(&postgres, async || blog.name(50_000).await, statement).await;
    assert_eq!(blog.cache.stats().evictions, 0);
    blog.assert_follows(&postgres, async || blog.titles(&[10]).await, "TRUNCATE users CASCADE").await;
}

async fn namespaces_nested_calls_and_transactions(stage: Stage) {
    let (blog, postgres) = Blog::start(&stage, BLOG).await;
    let tenant = Blog { cache: blog.cache.namespace("a"), ..blog.clone() };
    tenant.assert_follows(&postgres, async || tenant.name(1).await, "UPDATE users SET name = 'A'").await;

    let blog = Blog { cache: blog.cache.shared(), ..blog };
    blog.cached(&async || blog.name(1).await).await;
    until("the outer one is cached", async || blog.is_hit(blog.greeting(1)).await).await;
    blog.cached(&async || blog.profile(1).await).await;
    assert!(
        !blog.is_hit(deferred_with_hits(blog.name(1))).await && !blog.is_hit(deferred_with_hits(blog.profile(1))).await
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_local_copy_is_not_given_to_a_call_that_reads_other_rows() {
    #[cacheable(key = "me", reads = users(id = id), local = "1h", ignore(blog, id), cache = blog.cache)]
    async fn me(blog: &Blog, id: i64) -> String {
        blog.query(&format!("SELECT name FROM users WHERE id = {id}")).await
    }
    let postgres = database(BLOG);
    let blog = Blog::leading(cacheable_runtime::Cache::builder().in_memory().follow(postgres.url()), &postgres).await;
    assert_eq!(blog.cached(&async || me(&blog, 1).await).await, "Ada");
    assert_eq!(me(&blog, 2).await, "Bob");
}
