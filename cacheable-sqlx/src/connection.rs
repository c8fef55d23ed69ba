//! One connection. Every statement of the crate goes through [`fetch_optional`] or [`fetch_many`].

use std::borrow::BorrowMut;
use std::ops::{Deref, DerefMut};
use std::pin::pin;

use cacheable_runtime::driver::{Running, Session, Transactional, expected, poll_expected};
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use sqlx::postgres::{PgQueryResult, PgRow, PgStatement, PgTypeInfo};
use sqlx::{Describe, Either, Execute, Executor, PgConnection, Postgres, SqlSafeStr, SqlStr};

use crate::Transaction;
use crate::link::Bare;
use crate::request::Request;
use crate::transaction::Holder;

/// In a body with `reads = auto`, `poll_expected` costs more than a row does. So one call takes the rows that have come.
const ROWS_AT_ONCE: usize = 64;

/// A connection whose statements the cache sees. `&mut Connection` is an executor, in place of `&mut PgConnection`.
#[derive(Debug)]
pub struct Connection {
    pub(crate) session: Session,
    pub(crate) inner: sqlx::pool::PoolConnection<Postgres>,
}

/// A connection that a [`Pool`](crate::Pool) has lent. Dropping it gives it back.
#[derive(Debug)]
pub struct PoolConnection(pub(crate) Connection);

impl Connection {
    /// Begins a transaction, or a savepoint if one is open.
    ///
    /// # Errors
    /// As in sqlx.
    pub async fn begin(&mut self) -> sqlx::Result<Transaction<'_>> {
        Transaction::open(Holder::Borrowed(self), None).await
    }

    /// Begins a transaction with a statement of your own, such as `BEGIN ISOLATION LEVEL SERIALIZABLE`.
    ///
    /// # Errors
    /// As in sqlx.
    pub async fn begin_with(&mut self, statement: impl SqlSafeStr) -> sqlx::Result<Transaction<'_>> {
        Transaction::open(Holder::Borrowed(self), Some(statement.into_sql_str())).await
    }

    /// Whether a transaction is open, also one that began with `BEGIN` as text.
    pub fn is_in_transaction(&self) -> bool {
        self.session.is_in_transaction()
    }

    /// sqlx's own connection, for `COPY`, advisory locks and other libraries. The cache does not see its statements: a body that
    /// uses it is not cached, and a write through it is waited for only at the commit of a [`Transaction`].
    pub fn bare(&mut self) -> &mut PgConnection {
        self.session.note_bare_use();
        &mut self.inner
    }

    pub(crate) async fn before(&mut self, sql: &str, arguments: Option<&mut sqlx::postgres::PgArguments>) -> Running {
        self.session.before(&mut Bare(&mut self.inner), sql, arguments).await
    }
}

/// Gives a connection back before it waits for the evictions, if `holder` owns it.
pub(crate) async fn finish<T>(
    mut holder: impl BorrowMut<Connection>,
    running: Running,
    outcome: sqlx::Result<T>,
) -> sqlx::Result<T> {
    let Connection { session, inner } = holder.borrow_mut();
    let evictions = session.after(&mut Bare(inner), running, outcome.is_ok()).await;
    drop(holder);
    evictions.wait().await;
    outcome
}

pub(crate) fn fetch_optional<'e, H: BorrowMut<Connection> + Send + 'e>(
    connect: impl Future<Output = sqlx::Result<H>> + Send + 'e,
    request: sqlx::Result<Request>,
) -> BoxFuture<'e, sqlx::Result<Option<PgRow>>> {
    Box::pin(async move {
        let fetch = pin!(async move {
            let (mut request, mut holder) = (request?, connect.await?);
            let connection = holder.borrow_mut();
            let running = connection.before(request.sql.as_str(), request.arguments.as_mut()).await;
            let row = connection.inner.fetch_optional(request).await;
            finish(holder, running, row).await
        });
        expected(fetch).await
    })
}

pub(crate) fn fetch_many<'e, H: BorrowMut<Connection> + Send + 'e>(
    connect: impl Future<Output = sqlx::Result<H>> + Send + 'e,
    request: sqlx::Result<Request>,
) -> BoxStream<'e, sqlx::Result<Either<PgQueryResult, PgRow>>> {
    let steps = sqlx_core::try_stream! {
        let (mut request, mut holder) = (request?, connect.await?);
        let connection = holder.borrow_mut();
        let running = connection.before(request.sql.as_str(), request.arguments.as_mut()).await;
        let mut steps = connection.inner.fetch_many(request);
        let outcome = loop {
            match steps.next().await {
                Some(Ok(step)) => r#yield!(step),
                Some(Err(error)) => break Err(error),
                None => break Ok(()),
            }
        };
        drop(steps);
        finish(holder, running, outcome).await
    };
    let mut chunks = steps.ready_chunks(ROWS_AT_ONCE);
    let chunks = stream::poll_fn(move |context| poll_expected(context, |context| chunks.poll_next_unpin(context)));
    chunks.flat_map(stream::iter).boxed()
}

/// For a future of sqlx that gives no rows.
pub(crate) async fn without_rows<T>(mut future: BoxFuture<'_, T>) -> T {
    expected(future.as_mut()).await
}

impl<'c> Executor<'c> for &'c mut Connection {
    type Database = Postgres;

    fn fetch_many<'e, 'q: 'e, E>(self, query: E) -> BoxStream<'e, sqlx::Result<Either<PgQueryResult, PgRow>>>
    where
        'c: 'e,
        E: 'q + Execute<'q, Postgres>,
    {
        fetch_many(std::future::ready(Ok(self)), Request::of(query))
    }

    fn fetch_optional<'e, 'q: 'e, E>(self, query: E) -> BoxFuture<'e, sqlx::Result<Option<PgRow>>>
    where
        'c: 'e,
        E: 'q + Execute<'q, Postgres>,
    {
        fetch_optional(std::future::ready(Ok(self)), Request::of(query))
    }

    fn prepare_with<'e>(self, sql: SqlStr, parameters: &'e [PgTypeInfo]) -> BoxFuture<'e, sqlx::Result<PgStatement>>
    where
        'c: 'e,
    {
        without_rows(self.inner.prepare_with(sql, parameters)).boxed()
    }

    fn describe<'e>(self, sql: SqlStr) -> BoxFuture<'e, sqlx::Result<Describe<Postgres>>>
    where
        'c: 'e,
    {
        self.inner.describe(sql)
    }
}

impl Transactional for Connection {
    fn is_in_transaction(&self) -> bool {
        self.session.is_in_transaction()
    }
}

impl PoolConnection {
    /// Closes the connection when it is dropped, and does not give it back.
    pub fn close_on_drop(&mut self) {
        self.0.inner.close_on_drop();
    }
}

impl Transactional for PoolConnection {
    fn is_in_transaction(&self) -> bool {
        self.0.is_in_transaction()
    }
}

impl Deref for PoolConnection {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.0
    }
}

impl DerefMut for PoolConnection {
    fn deref_mut(&mut self) -> &mut Connection {
        &mut self.0
    }
}
