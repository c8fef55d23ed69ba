//! The pool's options, which are sqlx's.

use std::fmt;
use std::pin::pin;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use cacheable_runtime::driver::{Database, expected, note_bare_use};
use futures_util::future::BoxFuture;
use log::LevelFilter;
use sqlx::pool::PoolConnectionMetadata;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{PgConnection, PgPool};

use crate::Pool;
use crate::address::address_of;
use crate::link::Bare;

type Hook<T> =
    Arc<dyn for<'c> Fn(&'c mut PgConnection, PoolConnectionMetadata) -> BoxFuture<'c, sqlx::Result<T>> + Send + Sync>;

/// In place of [`PgPoolOptions`], whose documentation holds for each method.
#[derive(Clone, Default)]
#[must_use]
pub struct PoolOptions {
    inner: PgPoolOptions,
    after_connect: Option<Hook<()>>,
    before_acquire: Option<Hook<bool>>,
}

macro_rules! as_in_sqlx {
    ($($method:ident($type:ty)),*) => {$(
        #[doc = concat!("As [`PgPoolOptions::", stringify!($method), "`].")]
        pub fn $method(self, value: $type) -> Self {
            Self { inner: self.inner.$method(value), ..self }
        }
    )*};
}

impl PoolOptions {
    /// sqlx's defaults.
    pub fn new() -> Self {
        Self::default()
    }

    as_in_sqlx!(
        max_connections(u32),
        min_connections(u32),
        acquire_timeout(Duration),
        acquire_time_level(LevelFilter),
        acquire_slow_level(LevelFilter),
        acquire_slow_threshold(Duration),
        max_lifetime(impl Into<Option<Duration>>),
        idle_timeout(impl Into<Option<Duration>>),
        test_before_acquire(bool),
        parent(PgPool)
    );

    /// As [`PgPoolOptions::after_connect`]. The hook may set a role or a search path, which must be the same for all connections.
    pub fn after_connect<F>(self, hook: F) -> Self
    where
        F: for<'c> Fn(&'c mut PgConnection, PoolConnectionMetadata) -> BoxFuture<'c, sqlx::Result<()>>
            + Send
            + Sync
            + 'static,
    {
        Self { after_connect: Some(Arc::new(hook)), ..self }
    }

    /// As [`PgPoolOptions::before_acquire`].
    pub fn before_acquire<F>(self, hook: F) -> Self
    where
        F: for<'c> Fn(&'c mut PgConnection, PoolConnectionMetadata) -> BoxFuture<'c, sqlx::Result<bool>>
            + Send
            + Sync
            + 'static,
    {
        Self { before_acquire: Some(Arc::new(hook)), ..self }
    }

    /// As [`PgPoolOptions::after_release`].
    pub fn after_release<F>(self, hook: F) -> Self
    where
        F: for<'c> Fn(&'c mut PgConnection, PoolConnectionMetadata) -> BoxFuture<'c, sqlx::Result<bool>>
            + Send
            + Sync
            + 'static,
    {
        Self { inner: self.inner.after_release(hook), ..self }
    }

    /// Makes the pool, and opens one connection.
    ///
    /// # Errors
    /// As in sqlx.
    pub async fn connect(self, url: &str) -> sqlx::Result<Pool> {
        self.connect_with(url.parse()?).await
    }

    /// The same with options in place of a URL.
    ///
    /// # Errors
    /// As in sqlx.
    pub async fn connect_with(self, options: PgConnectOptions) -> sqlx::Result<Pool> {
        let (inner, finish) = self.with_hooks();
        expected(pin!(inner.connect_with(options))).await.map(finish)
    }

    /// Makes the pool, which connects when it is first used.
    ///
    /// # Errors
    /// If the URL is wrong.
    pub fn connect_lazy(self, url: &str) -> sqlx::Result<Pool> {
        Ok(self.connect_lazy_with(url.parse()?))
    }

    /// The same with options in place of a URL.
    pub fn connect_lazy_with(self, options: PgConnectOptions) -> Pool {
        let (inner, finish) = self.with_hooks();
        finish(inner.connect_lazy_with(options))
    }

    /// Also gives what makes a [`Pool`] of the pool that these options build.
    fn with_hooks(self) -> (PgPoolOptions, impl FnOnce(PgPool) -> Pool) {
        let Self { inner, after_connect, before_acquire } = self;
        // Weak, since the pool holds the hooks, which hold the database.
        let pool: Arc<OnceLock<Weak<PgPool>>> = Arc::default();
        let database = Database::new({
            let pool = Arc::clone(&pool);
            move || {
                pool.get().and_then(Weak::upgrade).map(|pool| address_of(&pool.connect_options())).unwrap_or_default()
            }
        });
        let of_hook = database.clone();
        // Both hooks run in the caller's task, so they show a body that uses the bare pool.
        let inner = inner.after_connect(move |connection, metadata| {
            note_bare_use();
            let (hook, database) = (after_connect.clone(), of_hook.clone());
            Box::pin(async move {
                if let Some(hook) = hook {
                    hook(connection, metadata).await?;
                }
                database.connected(&mut Bare(connection)).await;
                Ok(())
            })
        });
        let inner = inner.before_acquire(move |connection, metadata| {
            note_bare_use();
            match &before_acquire {
                Some(hook) => hook(connection, metadata),
                None => Box::pin(std::future::ready(Ok(true))),
            }
        });
        (inner, move |inner| {
            let inner = Arc::new(inner);
            pool.get_or_init(|| Arc::downgrade(&inner));
            Pool { inner, database, waits: true }
        })
    }
}

impl fmt::Debug for PoolOptions {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(formatter)
    }
}
