//! Why a connection could not be made, and whether trying again can help.

use std::io;

use redis::RedisError;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum ConnectError {
    /// Temporary: try again.
    #[error("{0}")]
    Outage(String),
    /// It will fail until the settings change. The text gives the remedy.
    #[error("{0}")]
    Setting(String),
}

impl ConnectError {
    pub(super) fn no_answer() -> Self {
        Self::Outage("no answer".into())
    }
}

impl From<io::Error> for ConnectError {
    fn from(error: io::Error) -> Self {
        Self::Outage(error.to_string())
    }
}

impl From<RedisError> for ConnectError {
    fn from(error: RedisError) -> Self {
        let text = error.to_string().escape_debug().to_string().replace("\\'", "'");
        let problem = match error.code() {
            // It comes in place of any answer, that to `AUTH` too.
            _ if is_crowded(&text) => return Self::Outage(text),
            _ if error.kind() == redis::ErrorKind::AuthenticationFailed => "Redis refused the user or password".into(),
            Some("WRONGPASS") => "Redis refused the user or password".into(),
            Some("NOAUTH") => "Redis asks for a password".into(),
            Some("NOPERM") => format!("the user lacks a right that the cache needs: {text}"),
            Some("MOVED") => "the server is part of a Cluster: use `redis_cluster`".into(),
            _ if text.contains("DB index") || text.contains("SELECT is not allowed") => {
                "the server lacks that database".into()
            }
            _ if text.contains("unknown command") => format!("the server is of another kind: {text}"),
            _ => return Self::Outage(text),
        };
        Self::Setting(problem)
    }
}

/// Whether an error says that the server is at its `maxclients`.
pub(crate) fn is_crowded(text: &str) -> bool {
    text.contains("max number of clients")
}
