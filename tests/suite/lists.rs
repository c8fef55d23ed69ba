//! Lists in the keys and tags of evictions, and in readers' tags.

use cacheable_runtime::{cache_evict, cacheable, key};

use crate::app::*;
use crate::stage::Stage;

run_on!([Memory, Single, Cluster]: an_eviction_reaches_each_item_and_the_whole_list, a_reader_has_a_tag_for_each_item);
run_on!([Memory]: items_are_written_as_single_values_are, a_list_with_too_many_tags_is_not_cached);

#[cacheable(key = "user:<ids>", tags = "own:<ids>", local = "1h", cache = app.cache)]
async fn sum(app: &App, ids: &[u64]) -> u32 {
    let mut sum = 0;
    for &id in ids {
        sum += app.select(id).await.unwrap().unwrap();
    }
    sum
}

async fn an_eviction_reaches_each_item_and_the_whole_list(stage: Stage) {
    #[cache_evict(key = "user:<ids>", cache = app.cache)]
    async fn by_argument(app: &App, ids: &[u64], version: u32) {
        ids.iter().for_each(|&id| app.update(id, version));
    }
    #[cache_evict(key = "user:<result>", cache = app.cache)]
    async fn by_result(app: &App, version: u32) -> Vec<u64> {
        [1, 2].into_iter().inspect(|&id| app.update(id, version)).collect()
    }
    let (app, ids) = (stage.app().await, [1, 2]);
    for version in 1..=4 {
        match version {
            1 => {}
            2 => by_argument(&app, &ids, version).await,
            3 => drop(by_result(&app, version).await),
            _ => {
                ids.iter().for_each(|&id| app.update(id, version));
                app.cache.evict(key!("user:<ids>")).await.unwrap();
            }
        }
        assert_all(vec![find(&app, 1).await, find(&app, 2).await], Some(version));
        assert_eq!(sum(&app, &ids).await, 2 * version);
    }
}

async fn a_reader_has_a_tag_for_each_item(stage: Stage) {
    #[cache_evict(tags = "own:<ids>", cache = app.cache)]
    async fn touch(app: &App, ids: Vec<u64>) {}
    let app = stage.app().await;
    let loads_of_sum = async || (sum(&app, &[1, 2]).await, app.cache.stats().function("sum").loads).1;
    assert_eq!([loads_of_sum().await, loads_of_sum().await], [1, 1]);
    app.cache.evict_tag("own:2").await.unwrap();
    assert_eq!(loads_of_sum().await, 2);
    touch(&app, vec![3, 4]).await;
    assert_eq!(loads_of_sum().await, 2);
    touch(&app, vec![3, 1]).await;
    assert_eq!(loads_of_sum().await, 3);
    app.cache.evict_tag("own:1,2").await.unwrap();
    assert_eq!(loads_of_sum().await, 4);
}

async fn items_are_written_as_single_values_are(stage: Stage) {
    #[cacheable(key = "a,<shop>:<name>,b", cache = app.cache)]
    async fn read(app: &App, shop: u8, name: &str) {
        app.select(1).await.unwrap();
    }
    #[cache_evict(key = "a,<shops>:<result>,b", cache = app.cache)]
    async fn write(app: &App, shops: [u8; 2], names: Vec<String>) -> Vec<String> {
        names
    }
    let (app, long) = (stage.app().await, "é".repeat(2000));
    for names in [&["x,y"][..], &["", "%2C", "a:b", ",", &long]] {
        for _ in 0..2 {
            let before = app.loads();
            for (shop, name) in [1, 2].into_iter().flat_map(|shop| names.iter().map(move |name| (shop, name))) {
                read(&app, shop, name).await;
            }
            assert_eq!(app.loads() - before, 2 * names.len());
            write(&app, [1, 2], names.iter().map(ToString::to_string).collect()).await;
        }
    }
}

async fn a_list_with_too_many_tags_is_not_cached(stage: Stage) {
    let app = stage.app().await;
    for (count, hits, unstorable) in [(254, 1, 0), (255, 1, 2)] {
        let ids = Vec::from_iter(0..count);
        assert_eq!([sum(&app, &ids).await, sum(&app, &ids).await], [count as u32; 2]);
        assert_eq!((app.cache.stats().hits, app.cache.stats().unstorable), (hits, unstorable));
    }
}
