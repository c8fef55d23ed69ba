//! The two errors that callers can see.

use std::error::Error as StdError;
use std::fmt::Display;
use std::time::Duration;

use crate::base::trace;

pub(crate) type BoxError = Box<dyn StdError + Send + Sync>;

/// A failure of set-up or of an explicit operation. Annotated functions never return one.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    #[source]
    source: Option<BoxError>,
    undelivered: Vec<String>,
}

/// What an [`Error`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting or an argument is wrong. The message names it.
    Setting,
    /// The process has a cache already.
    AlreadyInstalled,
    /// Redis did not confirm the operation, or the follower has not caught up. Evictions and admits are tried again.
    Unavailable,
    /// The followed database is out of reach, or has failed.
    Database,
    /// A check has found a mistake in a function's `reads`.
    Reads,
    /// The block and allow lists have no more room.
    Full,
    /// The operating system has refused a thread.
    System,
    /// A filter's source failed, or its rebuild was interrupted. The filter is as it was.
    Rebuild,
    /// The cache stopped with evictions or admits that Redis never received.
    Undelivered,
}

impl Error {
    /// What the error is about.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// After a failed shutdown, one line for each change that Redis never received, such as `evict user:1`.
    pub fn undelivered(&self) -> &[String] {
        &self.undelivered
    }

    pub(crate) fn with_undelivered(undelivered: Vec<String>, logs_keys: bool) -> Self {
        let first = undelivered[..undelivered.len().min(3)].join("; ");
        let first = trace::shown(logs_keys, &first);
        let message = format!("{} changes never reached Redis, among them: {first}", undelivered.len());
        Self { undelivered, ..Self::new(ErrorKind::Undelivered, message) }
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string(), source: None, undelivered: Vec::new() }
    }

    pub(crate) fn setting(name: &str, problem: impl Display) -> Self {
        Self::new(ErrorKind::Setting, format_args!("`{name}`: {problem}"))
    }

    pub(crate) fn of_cause(kind: ErrorKind, cause: impl Into<BoxError> + Display) -> Self {
        Self::new(kind, &cause).caused_by(cause.into())
    }

    pub(crate) fn caused_by(self, source: BoxError) -> Self {
        Self { source: Some(source), ..self }
    }
}

/// What `on_overload` receives: the call waited as long as it may, and its body did not run.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{function} is overloaded: no value within {waited:?}")]
#[non_exhaustive]
pub struct Overloaded {
    /// The path of the annotated function.
    pub function: &'static str,
    /// Its `wait`.
    pub waited: Duration,
}
