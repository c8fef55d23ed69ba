//! Why following has stopped.

use crate::base::{BoxError, Error, ErrorKind};
use crate::store::StoreError;

pub type FollowResult<T> = Result<T, FollowError>;

#[derive(Debug, thiserror::Error)]
pub enum FollowError {
    /// It will stay so until someone changes a setting.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Failed(String),
    /// The connection has failed.
    #[error("{0}")]
    Lost(String, #[source] BoxError),
    #[error("the database is starting or shutting down")]
    NotRunning,
}

impl FollowError {
    pub fn failed(reason: &str) -> Self {
        Self::Failed(reason.to_owned())
    }

    pub fn refused(reason: &str) -> Self {
        Self::Refused(reason.to_owned())
    }
}

impl From<StoreError> for FollowError {
    fn from(error: StoreError) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<FollowError> for Error {
    fn from(problem: FollowError) -> Self {
        match problem {
            FollowError::Refused(reason) => Self::setting("follow", reason),
            passing => Self::of_cause(ErrorKind::Database, passing),
        }
    }
}
