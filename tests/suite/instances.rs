//! Instantiations of a generic `impl`, and implementors of a trait's default function.

use std::marker::PhantomData;
use std::sync::Arc;

use cacheable_runtime::{cache_put, cacheable};

use crate::app::App;
use crate::stage::Stage;

run_on!([Memory, Single]: two_instantiations_never_get_each_others_value, entries_are_shared_where_that_is_right);

trait Table {
    const NAME: &str;

    #[cacheable(key = "name", cache = app.cache)]
    async fn name(app: &App) -> String {
        Self::NAME.into()
    }
}

struct Users;
struct Orders;

impl Table for Users {
    const NAME: &str = "users";
}

impl Table for Orders {
    const NAME: &str = "orders";
}

impl Table for () {
    const NAME: &str = "none";
}

struct Repo<T>(PhantomData<T>);

impl<T: Table> Repo<T> {
    #[cacheable(key = "table:1", local = "1h", cache = app.cache)]
    async fn table(app: &App) -> Arc<str> {
        tokio::task::yield_now().await;
        T::NAME.into()
    }

    #[cacheable(key = "<T::NAME>:size", local = "1h", cache = app.cache)]
    async fn size<Executor>(app: &App, _executor: Executor) -> usize {
        T::NAME.len()
    }

    #[cache_put(key = "<T::NAME>:size", cache = app.cache)]
    async fn resize(app: &App, size: usize) -> usize {
        size
    }
}

async fn two_instantiations_never_get_each_others_value(stage: Stage) {
    let (one, other) = stage.two_apps().await;
    assert_eq!(&*Repo::<()>::table(&one).await, "none");
    for (users, orders) in [(&one, &other), (&one, &one), (&other, &other)] {
        let (user, order) = tokio::join!(Repo::<Users>::table(users), Repo::<Orders>::table(orders));
        assert_eq!([user, order, Repo::<Users>::table(users).await], ["users", "orders", "users"].map(Arc::from));
        assert_eq!([Users::name(users).await, Orders::name(orders).await], ["users", "orders"]);
    }
    assert!(other.cache.stats().unreadable > 0 && stage.logged("ignore(Self)") >= 2, "{}", stage.log());
}

async fn entries_are_shared_where_that_is_right(stage: Stage) {
    #[cache_put(key = "users:size", cache = app.cache)]
    async fn plain_put(app: &App) -> usize {
        8
    }
    let app = stage.app().await;
    assert_eq!([Repo::<Users>::size(&app, ()).await, Repo::<Orders>::size(&app, ()).await], [5, 6]);
    assert_eq!([Repo::<Users>::size(&app, [()]).await, Repo::<Orders>::size(&app, [()]).await], [5, 6]);
    Repo::<Users>::resize(&app, 7).await;
    assert_eq!(Repo::<Users>::size(&app, ()).await, 7);
    plain_put(&app).await;
    assert_eq!(Repo::<Users>::size(&app, ()).await, 8);
    assert_eq!((app.cache.stats().loads, app.cache.stats().unreadable), (2, 0));
}
