//! `cache.deferred`. The shop's tests try it with real transactions.

use cacheable_runtime::Filter;

use crate::app::*;
use crate::filters::{create, filtered, members};
use crate::stage::Stage;

run_on!([Memory, Single, Cluster]:
    changes_wait_for_the_outermost_end,
    reads_bypass_the_cache_and_puts_become_evictions,
    a_dropped_or_panicking_transaction_still_evicts,
    admits_wait_too,
);

async fn changes_wait_for_the_outermost_end(stage: Stage) {
    let (writer, reader) = stage.two_apps().await;
    let read = async || reader.crowd(2, async |app, id| find(&app, id).await).await;
    read().await;
    let transaction = async {
        writer.cache.deferred(update(&writer, 0, 2)).await;
        writer.update(1, 2);
        writer.cache.evict("user:1").await.unwrap();
        assert_all(read().await, Some(1));
        Err::<(), _>(Failure::Down)
    };
    assert_eq!(writer.cache.deferred(transaction).await, Err(Failure::Down));
    assert_all(read().await, Some(2));
}

async fn reads_bypass_the_cache_and_puts_become_evictions(stage: Stage) {
    let app = stage.app().await;
    find(&app, 1).await.unwrap();
    let rolled_back = async {
        save(&app, 1, 2).await.unwrap();
        app.update(2, 2);
        assert_all(vec![find(&app, 1).await, find(&app, 2).await], Some(2));
        [1, 2].into_iter().for_each(|id| app.update(id, 1));
    };
    app.cache.deferred(rolled_back).await;
    assert_all(vec![find(&app, 1).await, find(&app, 2).await], Some(1));
}

async fn a_dropped_or_panicking_transaction_still_evicts(stage: Stage) {
    let app = stage.app().await;
    for (version, is_dropped) in [(2, true), (3, false)] {
        find(&app, 1).await.unwrap();
        let transaction = async move |app: App| {
            let body = async {
                update(&app, 1, version).await;
                app.select(0).await.unwrap();
                std::panic::resume_unwind(Box::new(()));
            };
            app.cache.deferred(body).await
        };
        let (hold, task) = app.held(transaction).await;
        if is_dropped {
            task.abort()
        } else {
            drop(hold)
        }
        task.await.unwrap_err();
        assert_eq!(find(&app, 1).await, Ok(Some(version)));
    }
}

async fn admits_wait_too(stage: Stage) {
    let app = stage.app_with(|builder| builder.filter(Filter::bitmap("users"))).await;
    let filter = app.cache.filter("users").unwrap();
    let transaction = async {
        create(&app, ABSENT).await;
        // A rebuild that cannot see the uncommitted row must not lose it.
        filter.rebuild(|| members(0..1)).await.unwrap();
    };
    app.cache.deferred(transaction).await;
    assert_eq!(filtered(&app, ABSENT).await, Ok(Some(1)));
}
