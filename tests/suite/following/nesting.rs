//! Nested calls, where the inner function, the outer one or both have `reads`.

use cacheable_runtime::cacheable;
use testkit::until;

use super::{BLOG, Blog};
use crate::stage::Stage;

run_on!([Memory, Single, Cluster]: an_outer_function_without_reads_follows_the_inner_ones);
run_on!([Single]:
    inside_reads_only_a_function_with_reads_is_cached,
    a_new_process_takes_the_outer_entry_and_follows_it,
    nothing_is_built_on_reads_that_are_not_followed,
);

impl Blog {
    #[cacheable(key = "page:<id>", local = "1h", cache = self.cache)]
    async fn page(&self, id: i64) -> String {
        format!("{} {}", self.name(id).await, self.written_by(id).await.len())
    }

    #[cacheable(key = "written:<id>", reads = [posts(id in result.iter())], cache = self.cache)]
    async fn written_by(&self, id: i64) -> Vec<i64> {
        let ids = self.query(&format!("SELECT id FROM posts WHERE author_id = {id}")).await;
        ids.split_whitespace().map(|id| id.parse().unwrap()).collect()
    }

    #[cacheable(key = "welcome:<id>", reads = [countries], cache = self.cache)]
    async fn welcome(&self, id: i64) -> String {
        format!("{} {}", self.name(id).await, self.undeclared_countries().await)
    }

    #[cacheable(key = "countries", cache = self.cache)]
    async fn undeclared_countries(&self) -> String {
        self.query("SELECT code FROM countries").await
    }
}

async fn an_outer_function_without_reads_follows_the_inner_ones(stage: Stage) {
    let (blog, postgres) = Blog::start(&stage, BLOG).await;
    let page = async || blog.page(1).await;
    blog.assert_follows(&postgres, &page, "UPDATE users SET name = 'A' WHERE id = 1").await;
    blog.assert_follows(&postgres, &page, "DELETE FROM posts WHERE id = 10").await;
    // This evicts no row. The tables get new tokens.
    blog.assert_follows(&postgres, &page, "TRUNCATE users CASCADE").await;
}

async fn inside_reads_only_a_function_with_reads_is_cached(stage: Stage) {
    let (blog, postgres) = Blog::start(&stage, BLOG).await;
    let welcome = async || blog.welcome(1).await;
    blog.undeclared_countries().await;
    blog.cached(&welcome).await;
    let loads_of_name = blog.cache.stats().function("name").loads;
    blog.assert_follows(&postgres, &welcome, "INSERT INTO countries VALUES ('fr')").await;
    assert_eq!(blog.cache.stats().function("name").loads, loads_of_name);
    assert!(blog.cache.stats().function("undeclared_countries").bypassed >= 2);
    assert_eq!(stage.logged("give it `reads` too"), 1);
    blog.assert_follows(&postgres, &welcome, "UPDATE users SET name = 'A' WHERE id = 1").await;
}

async fn a_new_process_takes_the_outer_entry_and_follows_it(stage: Stage) {
    let (blog, postgres) = Blog::start(&stage, BLOG).await;
    blog.cached(&async || blog.page(1).await).await;
    let newcomer = Blog::of(stage.builder().max_lag(10 * crate::stage::MINUTE), &postgres).await;
    assert!(newcomer.is_hit(newcomer.page(1)).await);
    postgres.sql("TRUNCATE users CASCADE");
    until("the page is empty", async || newcomer.page(1).await == " 0").await;
}

async fn nothing_is_built_on_reads_that_are_not_followed(stage: Stage) {
    let postgres = super::database(BLOG);
    let blog = Blog::of(stage.builder(), &postgres).await;
    assert_eq!(blog.page(1).await, "Ada 1");
    postgres.sql("UPDATE users SET name = 'A' WHERE id = 1");
    assert_eq!(blog.page(1).await, "A 1");
    assert_eq!(
        (blog.cache.stats().function("page").unstorable, stage.logged("whose `reads` are not followed")),
        (2, 1)
    );
}
