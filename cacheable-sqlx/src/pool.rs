//! The pool.

use std::pin::pin;
use std::sync::Arc;

use cacheable_runtime::driver::{Database, expected, note_bare_use, note_failure};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use sqlx::pool::CloseEvent;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions, PgQueryResult, PgRow, PgStatement, PgTypeInfo};
use sqlx::{Acquire, Describe, Either, Execute, Executor, PgPool, Postgres, SqlSafeStr, SqlStr};

use crate::connection::{Connection, PoolConnection, fetch_many, fetch_optional, without_rows};
use crate::request::Request;
use crate::transaction::Holder;
use crate::{PoolOptions, Transaction};

/// In place of [`PgPool`]. `&Pool` is an executor, and clones share the connections.
///
/// A write through it returns once the entries that read its rows are evicted, or after 250 ms. It never fails for the cache's
/// sake, and this process sees it in any case.
#[derive(Clone, Debug)]
pub struct Pool {
    pub(crate) inner: Arc<PgPool>,
    pub(crate) database: Database,
    pub(crate) waits: bool,
}

impl Pool {
    /// With sqlx's default options. [`PoolOptions`] has the others.
    ///
    /// # Errors
    /// As in sqlx.
    pub async fn connect(url: &str) -> sqlx::Result<Self> {
        PoolOptions::new().connect(url).await
    }

    /// The same with options in place of a URL.
    ///
    /// # Errors
    /// As in sqlx.
    pub async fn connect_with(options: PgConnectOptions) -> sqlx::Result<Self> {
        PoolOptions::new().connect_with(options).await
    }

    /// It connects when it is first used.
    ///
    /// # Errors
    /// If the URL is wrong.
    pub fn connect_lazy(url: &str) -> sqlx::Result<Self> {
        PoolOptions::new().connect_lazy(url)
    }

    /// The same with options in place of a URL.
    pub fn connect_lazy_with(options: PgConnectOptions) -> Self {
        PoolOptions::new().connect_lazy_with(options)
    }

    /// A handle for bulk jobs, whose writes return at once. Their evictions follow a moment later, as those of another
    /// application's writes do.
    #[must_use]
    pub fn without_waiting(&self) -> Self {
        Self { waits: false, ..self.clone() }
    }

    /// sqlx's own pool, for `PgListener` and other libraries. The cache does not see its statements: a body that uses it is not
    /// cached, and its writes do not wait.
    pub fn bare(&self) -> &PgPool {
        note_bare_use();
        &self.inner
    }

    fn lend(&self, inner: sqlx::pool::PoolConnection<Postgres>) -> Connection {
        Connection { session: self.database.session(self.waits), inner }
    }

    fn connection(&self) -> impl Future<Output = sqlx::Result<Connection>> + use<> {
        let pool = self.clone();
        async move {
            let inner = expected(pin!(pool.inner.acquire())).await.inspect_err(|_| note_failure())?;
            Ok(pool.lend(inner))
        }
    }

    /// Lends a connection.
    ///
    /// # Errors
    /// As in sqlx.
    pub fn acquire(&self) -> impl Future<Output = sqlx::Result<PoolConnection>> + use<> {
        self.connection().map(|connection| connection.map(PoolConnection))
    }

    /// Lends a connection if one is idle.
    pub fn try_acquire(&self) -> Option<PoolConnection> {
        self.inner.try_acquire().map(|inner| PoolConnection(self.lend(inner)))
    }

    /// Begins a transaction.
    ///
    /// # Errors
    /// As in sqlx.
    pub async fn begin(&self) -> sqlx::Result<Transaction<'static>> {
        Transaction::open(Holder::Owned(self.connection().await?), None).await
    }

    /// Begins a transaction with a statement of your own, such as `BEGIN ISOLATION LEVEL SERIALIZABLE`.
    ///
    /// # Errors
    /// As in sqlx.
    pub async fn begin_with(&self, statement: impl SqlSafeStr) -> sqlx::Result<Transaction<'static>> {
        let statement = statement.into_sql_str();
        Transaction::open(Holder::Owned(self.connection().await?), Some(statement)).await
    }

    /// Begins a transaction if a connection is idle.
    ///
    /// # Errors
    /// As in sqlx.
    pub async fn try_begin(&self) -> sqlx::Result<Option<Transaction<'static>>> {
        let Some(PoolConnection(connection)) = self.try_acquire() else { return Ok(None) };
        Transaction::open(Holder::Owned(connection), None).await.map(Some)
    }

    /// Closes all connections, the cache's own too.
    pub async fn close(&self) {
        self.inner.close().await;
        self.database.close().await;
    }

    /// As [`PgPool::is_closed`].
    pub fn is_closed(&self) -> bool {
        self.inner.is_closed()
    }

    /// As [`PgPool::close_event`].
    pub fn close_event(&self) -> CloseEvent {
        self.inner.close_event()
    }

    /// As [`PgPool::size`].
    pub fn size(&self) -> u32 {
        self.inner.size()
    }

    /// As [`PgPool::num_idle`].
    pub fn num_idle(&self) -> usize {
        self.inner.num_idle()
    }

    /// As [`PgPool::options`].
    pub fn options(&self) -> &PgPoolOptions {
        self.inner.options()
    }

    /// As [`PgPool::connect_options`].
    pub fn connect_options(&self) -> Arc<PgConnectOptions> {
        self.inner.connect_options()
    }

    /// As [`PgPool::set_connect_options`]. The cache's own connection uses the new options too.
    pub fn set_connect_options(&self, options: PgConnectOptions) {
        self.inner.set_connect_options(options);
    }
}

impl<'p> Executor<'p> for &'_ Pool {
    type Database = Postgres;

    fn fetch_many<'e, 'q: 'e, E>(self, query: E) -> BoxStream<'e, sqlx::Result<Either<PgQueryResult, PgRow>>>
    where
        E: 'q + Execute<'q, Postgres>,
    {
        fetch_many(self.connection(), Request::of(query))
    }

    fn fetch_optional<'e, 'q: 'e, E>(self, query: E) -> BoxFuture<'e, sqlx::Result<Option<PgRow>>>
    where
        E: 'q + Execute<'q, Postgres>,
    {
        fetch_optional(self.connection(), Request::of(query))
    }

    fn prepare_with<'e>(self, sql: SqlStr, parameters: &'e [PgTypeInfo]) -> BoxFuture<'e, sqlx::Result<PgStatement>>
    where
        'p: 'e,
    {
        without_rows(self.inner.prepare_with(sql, parameters)).boxed()
    }

    fn describe<'e>(self, sql: SqlStr) -> BoxFuture<'e, sqlx::Result<Describe<Postgres>>>
    where
        'p: 'e,
    {
        self.inner.describe(sql)
    }
}

/// For migrations. sqlx's trait can only give its own connection and transaction, so these are [bare](Pool::bare).
impl<'a> Acquire<'a> for &'_ Pool {
    type Database = Postgres;
    type Connection = sqlx::pool::PoolConnection<Postgres>;

    fn acquire(self) -> BoxFuture<'a, sqlx::Result<Self::Connection>> {
        Acquire::acquire(self.bare())
    }

    fn begin(self) -> BoxFuture<'a, sqlx::Result<sqlx::Transaction<'a, Postgres>>> {
        Acquire::begin(self.bare())
    }
}
