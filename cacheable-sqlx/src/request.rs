//! A query, taken apart so that the cache can look at it, and put together again for sqlx.

use sqlx::error::BoxDynError;
use sqlx::postgres::{PgArguments, PgStatement};
use sqlx::{Execute, Postgres, SqlStr};

pub(crate) struct Request {
    pub sql: SqlStr,
    /// `None` for the simple protocol.
    pub arguments: Option<PgArguments>,
    statement: Option<PgStatement>,
    is_persistent: bool,
}

impl Request {
    pub fn of<'q>(mut query: impl Execute<'q, Postgres>) -> sqlx::Result<Self> {
        let (statement, is_persistent) = (query.statement().cloned(), query.persistent());
        let arguments = query.take_arguments().map_err(sqlx::Error::Encode)?;
        Ok(Self { sql: query.sql(), arguments, statement, is_persistent })
    }
}

impl Execute<'_, Postgres> for Request {
    fn sql(self) -> SqlStr {
        self.sql
    }

    fn statement(&self) -> Option<&PgStatement> {
        self.statement.as_ref()
    }

    fn take_arguments(&mut self) -> Result<Option<PgArguments>, BoxDynError> {
        Ok(self.arguments.take())
    }

    fn persistent(&self) -> bool {
        self.is_persistent
    }
}
