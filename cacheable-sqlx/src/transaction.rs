//! A transaction, or a savepoint inside one.

use std::borrow::{Borrow, BorrowMut};
use std::ops::{Deref, DerefMut};
use std::pin::pin;

use cacheable_runtime::driver::{Transactional, expected};
use sqlx::SqlStr;
use sqlx::postgres::PgTransactionManager as Manager;
use sqlx_core::transaction::TransactionManager;

use crate::connection::{Connection, finish};

/// As sqlx's `Transaction`: `&mut *transaction` is an executor, and dropping it rolls back.
///
/// While it is open, the cached calls of each task that has used it run their bodies, and store nothing.
#[derive(Debug)]
pub struct Transaction<'c> {
    holder: Holder<'c>,
    is_open: bool,
    is_savepoint: bool,
}

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "most transactions own their connection")]
pub(crate) enum Holder<'c> {
    Owned(Connection),
    Borrowed(&'c mut Connection),
}

impl<'c> Transaction<'c> {
    /// It is not named `begin`, which must reach the connection's.
    pub(crate) async fn open(holder: Holder<'c>, statement: Option<SqlStr>) -> sqlx::Result<Self> {
        // It is not open yet: if `BEGIN` fails or is dropped, sqlx rolls back by itself.
        let mut transaction = Self { holder, is_open: false, is_savepoint: false };
        transaction.is_savepoint = Manager::get_transaction_depth(&transaction.inner) > 0;
        let begin = pin!(async move {
            let text = statement.as_ref().map_or("BEGIN", SqlStr::as_str);
            let text = if transaction.is_savepoint { "SAVEPOINT" } else { text };
            let running = transaction.before(text, None).await;
            let outcome = Manager::begin(&mut transaction.inner, statement).await;
            transaction.is_open = outcome.is_ok();
            finish(&mut *transaction, running, outcome).await.map(|()| transaction)
        });
        expected(begin).await
    }

    /// Commits, and then waits until the entries that read its rows are evicted, for 250 ms at most.
    ///
    /// # Errors
    /// Only the database's.
    pub async fn commit(mut self) -> sqlx::Result<()> {
        let commit = pin!(async move {
            let text = if self.is_savepoint { "RELEASE" } else { "COMMIT" };
            let running = self.before(text, None).await;
            let outcome = Manager::commit(&mut self.inner).await;
            self.is_open = outcome.is_err();
            finish(self, running, outcome).await
        });
        expected(commit).await
    }

    /// Rolls back.
    ///
    /// # Errors
    /// As in sqlx.
    pub async fn rollback(mut self) -> sqlx::Result<()> {
        expected(pin!(Manager::rollback(&mut self.inner))).await?;
        self.is_open = false;
        Ok(())
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        if self.is_open {
            Manager::start_rollback(&mut self.inner);
        }
        if !self.is_savepoint {
            self.session.rolled_back();
        }
    }
}

impl Transactional for Transaction<'_> {
    fn is_in_transaction(&self) -> bool {
        self.session.is_in_transaction()
    }
}

impl Deref for Transaction<'_> {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        match &self.holder {
            Holder::Owned(connection) => connection,
            Holder::Borrowed(connection) => connection,
        }
    }
}

impl DerefMut for Transaction<'_> {
    fn deref_mut(&mut self) -> &mut Connection {
        match &mut self.holder {
            Holder::Owned(connection) => connection,
            Holder::Borrowed(connection) => connection,
        }
    }
}

impl Borrow<Connection> for Transaction<'_> {
    fn borrow(&self) -> &Connection {
        self
    }
}

impl BorrowMut<Connection> for Transaction<'_> {
    fn borrow_mut(&mut self) -> &mut Connection {
        self
    }
}
