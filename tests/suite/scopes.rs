//! The attributes among names that the user's module already has.

use cacheable_runtime::{Cache, cache_evict, cacheable};

use crowded::Posts;

/// A module of its own, since `#[tokio::test]` also has a variable named `body`.
mod crowded {
    use std::collections::HashMap;
    use std::sync::Arc;

    use cacheable_runtime::{Key, cache_evict, cache_put, cacheable, cacheable_batch, key};

    /// Diesel's `dsl::*` imports such a unit struct for each column, and a `let` cannot shadow one.
    macro_rules! columns {
        ($($name:ident)*) => {$(
            #[allow(non_camel_case_types, dead_code)]
            struct $name;
        )*};
    }
    columns!(batch body call changes key missing output overloaded permit policy put reader result shape site);
    columns!(fragment_1 owned_title);

    #[derive(Clone)]
    pub struct Posts(pub u8);

    impl Posts {
        #[cacheable(key = "post:<id>", local = "1m", on_overload = |_| Arc::new(0))]
        pub async fn find(&self, id: u8) -> Arc<u8> {
            Arc::new(id)
        }

        #[cacheable(key = "title:<title>", fallback = "1h", background = true)]
        pub async fn by_title(&self, title: &str) -> usize {
            title.len() + usize::from(self.0)
        }

        #[cacheable_batch(each = id in ids, key = "post:<id>")]
        pub async fn many(&self, ids: &[u8]) -> HashMap<u8, Arc<u8>> {
            ids.iter().map(|&id| (id, Arc::new(id))).collect()
        }

        #[cache_put(key = "post:<id>")]
        pub async fn save(&self, id: u8) -> Arc<u8> {
            Arc::new(id + 1)
        }

        #[cache_evict(key = ["post:<result>", "post:<id>:<result>"], admit("posts", id))]
        pub async fn delete(&self, id: u8) -> u8 {
            id
        }

        #[cache_evict(key = "post:<result>", admit = "posts")]
        pub async fn create(&self) -> u8 {
            2
        }
    }

    pub fn key_of(id: u8) -> Key {
        key!("post:<id>")
    }
}

#[tokio::test]
async fn unit_structs_with_the_names_of_generated_variables_are_no_obstacle() {
    let (cache, posts, id) = (Cache::isolated(), Posts(1), 1);
    let calls = async {
        let saved = (*posts.find(id).await, *posts.save(id).await, *posts.many(&[id]).await[&id]);
        (saved, posts.delete(id).await, *posts.find(id).await, posts.create().await, posts.by_title("one").await)
    };
    assert_eq!(cache.scope(calls).await, ((1, 2, 2), 1, 1, 2, 4));
    assert_eq!(crowded::key_of(id).as_str(), "post:1");
}

#[tokio::test]
async fn a_cache_can_be_chosen_by_any_expression_that_lends_one() {
    async fn first(caches: &[Cache; 2]) -> &Cache {
        &caches[0]
    }
    #[cacheable(key = "awaited", cache = first(caches).await)]
    async fn awaited(caches: &[Cache; 2]) -> u8 {
        1
    }
    #[cacheable(key = "chosen:<is_first>", cache = if is_first { &caches[0] } else { &caches[1] })]
    async fn chosen(caches: &[Cache; 2], is_first: bool) -> u8 {
        2
    }
    #[cache_evict(key = "chosen:false", cache = match caches { [_, second] => second })]
    async fn forget(caches: &[Cache; 2]) {}

    let caches = [Cache::isolated(), Cache::isolated()];
    for _ in 0..2 {
        assert_eq!((awaited(&caches).await, chosen(&caches, true).await, chosen(&caches, false).await), (1, 2, 2));
        forget(&caches).await;
    }
    assert_eq!(caches.map(|cache| (cache.stats().loads, cache.stats().hits)), [(2, 2), (2, 0)]);
}

#[tokio::test(start_paused = true)]
async fn an_isolated_cache_follows_the_paused_clock() {
    #[cacheable(key = "answer", ttl = "1h", jitter = "0s")]
    async fn answer() -> u8 {
        42
    }

    let cache = Cache::isolated();
    for (minutes, loads) in [(0, 1), (59, 1), (2, 2)] {
        tokio::time::sleep(std::time::Duration::from_secs(minutes * 60)).await;
        cache.scope(answer()).await;
        assert_eq!(cache.stats().loads, loads);
    }
}
