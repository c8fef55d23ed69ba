//! Why following has stopped.

use std::error::Error as _;

use crate::store::StoreError;

#[derive(Debug, thiserror::Error)]
pub(crate) enum FollowError {
    /// It will stay so until someone changes a setting.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Failed(String),
    #[error("PostgreSQL is starting or shutting down")]
    NotRunning,
}

impl FollowError {
    pub(super) fn failed(reason: &str) -> Self {
        Self::Failed(reason.to_owned())
    }

    pub(super) fn refused(reason: &str) -> Self {
        Self::Refused(reason.to_owned())
    }

    /// From an error that the server sent.
    pub(super) fn of_server(code: &str, message: &str) -> Self {
        if code == "57P03" {
            return Self::NotRunning;
        }
        // A wrong login, a database that does not exist, or a missing right.
        let is_lasting = code.starts_with("28") || code == "3D000" || code == "42501";
        let reason = format!("PostgreSQL: {message}");
        if is_lasting { Self::Refused(reason) } else { Self::Failed(reason) }
    }
}

impl From<tokio_postgres::Error> for FollowError {
    fn from(error: tokio_postgres::Error) -> Self {
        match (error.as_db_error(), error.source()) {
            (Some(error), _) => Self::of_server(error.code().code(), error.message()),
            (None, Some(cause)) => Self::Failed(format!("PostgreSQL: {error}: {cause}")),
            (None, None) => Self::Failed(format!("PostgreSQL: {error}")),
        }
    }
}

impl From<std::io::Error> for FollowError {
    fn from(error: std::io::Error) -> Self {
        Self::Failed(format!("PostgreSQL: {error}"))
    }
}

impl From<tokio::time::error::Elapsed> for FollowError {
    fn from(_: tokio::time::error::Elapsed) -> Self {
        Self::failed("PostgreSQL did not answer in time")
    }
}

impl From<StoreError> for FollowError {
    fn from(error: StoreError) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<FollowError> for crate::Error {
    fn from(problem: FollowError) -> Self {
        match problem {
            FollowError::Refused(reason) => Self::setting("follow", reason),
            passing => Self::new(crate::ErrorKind::Unavailable, passing),
        }
    }
}
