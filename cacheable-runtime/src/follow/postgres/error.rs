//! What PostgreSQL's errors mean for the follower.

use std::error::Error as _;

use super::FollowError;

impl FollowError {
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
            (None, Some(cause)) => Self::Lost(format!("PostgreSQL: {error}: {cause}"), error.into()),
            (None, None) => Self::Failed(format!("PostgreSQL: {error}")),
        }
    }
}

impl From<std::io::Error> for FollowError {
    fn from(error: std::io::Error) -> Self {
        Self::Lost(format!("PostgreSQL: {error}"), error.into())
    }
}

impl From<tokio::time::error::Elapsed> for FollowError {
    fn from(_: tokio::time::error::Elapsed) -> Self {
        Self::failed("PostgreSQL did not answer in time")
    }
}
