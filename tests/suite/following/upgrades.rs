//! Upgrading PostgreSQL, and taking over from d5db1f5.

use cacheable_runtime::{Filter, cacheable};
use serde_json::{Value, json};
use testkit::until;

use super::{BLOG, Blog, database, following};
use crate::stage::Stage;

run_on!([Single]: a_clean_stop_does_not_block_pg_upgrade, the_record_and_the_entries_of_d5db1f5_still_serve);

async fn a_clean_stop_does_not_block_pg_upgrade(stage: Stage) {
    let (blog, mut postgres) = Blog::start(&stage, BLOG).await;
    blog.assert_follows(&postgres, async || blog.name(1).await, "UPDATE users SET name = 'A'").await;
    blog.cache.shutdown().await.unwrap();
    until("the slot is free", async || postgres.sql("SELECT active FROM pg_replication_slots") == "f").await;
    let unread = "SELECT count(*) FROM pg_replication_slots,
        pg_logical_slot_peek_binary_changes(slot_name, NULL, NULL, 'proto_version', '1', 'publication_names', 'cacheable', 'messages', 'true')";
    assert_eq!(postgres.sql(unread), "0");

    // Now the server stops first. From 17 on, `pg_upgrade` looks at the slots.
    let blog = Blog::leading(following(&stage, &postgres), &postgres).await;
    blog.assert_follows(&postgres, async || blog.name(1).await, "UPDATE users SET name = 'B'").await;
    postgres.stop();
    blog.cache.shutdown().await.unwrap();
    assert!(postgres.can_be_upgraded());
}

impl Blog {
    /// An entry holds only the tokens of its tags, so this one has the bytes that d5db1f5 gave that of `name`.
    #[cacheable(key = "name:1", tags = "stand-in", cache = self.cache)]
    async fn released_name(&self) -> String {
        "Stored by d5db1f5".to_owned()
    }

    #[cacheable(key = "title:<id>", reads = [posts(id = id)], filter = "posts", cache = self.cache)]
    async fn filtered_title(&self, id: i64) -> Option<String> {
        Some(self.query(&format!("SELECT title FROM posts WHERE id = {id}")).await)
    }
}

async fn the_record_and_the_entries_of_d5db1f5_still_serve(stage: Stage) {
    let postgres = database(BLOG);
    let builder = following(&stage, &postgres).filter(Filter::bitmap("posts"));
    let first = Blog::leading(builder.clone(), &postgres).await;
    first.cached(&async || (first.name(2).await, first.filtered_title(20).await)).await;
    first.released_name().await;
    first.cache.shutdown().await.unwrap();
    until("the slot is free", async || postgres.sql("SELECT active FROM pg_replication_slots") == "f").await;
    let text: String = stage.redis("GET t:#follow:{0}");
    let (head, answers): (Value, Value) = (text[32..1024].parse().unwrap(), text[1024..].parse().unwrap());
    let (name, now) =
        (r#"{"table":{"schema":null,"name":"users"},"columns":[["id","integer"]],"filter":null}"#, &head[1]);
    let filtered = r#"{"table":{"schema":null,"name":"posts"},"columns":[["id","integer"]],"filter":{"name":"posts","is_bitmap":true}}"#;
    let answer =
        |name: &str, token: u64| json!({ "fingerprint": answers[name]["fingerprint"], "state": { "followed": token } });
    let released = json!([head[0], {
        "epoch": 7, "serial": 9, "source": now["source"], "position": now["position"], "acknowledged": now["acknowledged"],
        "milestone": [0, 0], "retained_bytes": 0,
        "answers": { name: answer(name, 42), filtered: answer(filtered, 43) },
    }]);
    stage.server().try_run::<()>(&["SET", "t:#follow:{0}", &format!("0123456789abcdef{released}")]).unwrap();
    stage.redis::<()>("RENAME t:{stand-in}:tag t:{%row:42:1}:tag");

    let blog = Blog::leading(builder, &postgres).await;
    blog.heartbeat().await;
    assert_eq!(blog.name(1).await, "Stored by d5db1f5");
    blog.assert_follows(&postgres, async || blog.name(1).await, "UPDATE users SET name = 'A' WHERE id = 1").await;
    assert_eq!(blog.cache.stats().evictions, 0, "it has replaced the token, and has sent no value");
    blog.assert_follows(&postgres, async || blog.name(1).await, "UPDATE users SET name = 'B' WHERE id = 1").await;
    blog.assert_follows(&postgres, async || blog.filtered_title(10).await.unwrap(), "UPDATE posts SET title = 'New'")
        .await;
}
