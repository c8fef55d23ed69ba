//! Why a request has no answer. A server's refusal is classified once, here.

use std::fmt;

use redis::{FromRedisValue, ServerError, Value};

pub(crate) type RequestResult<T> = Result<T, RequestError>;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum RequestError {
    /// The circuit breaker is open.
    #[error("Redis is unreachable")]
    Unavailable,
    /// The server answers other requests, and this one may still run.
    #[error("Redis did not answer in time")]
    TimedOut,
    #[error("{0}")]
    Refused(Refusal),
    #[error("the key is in a slot that is moving")]
    Moving,
    #[error("the key is on another node")]
    Redirected { address: String, is_lasting: bool },
    #[error("Redis gave an answer of the wrong form")]
    BadReply,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Refusal {
    pub kind: RefusalKind,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RefusalKind {
    /// The server is no working primary for now.
    NotPrimary,
    NeedsLogin,
    CrossSlot,
    UnknownScript,
    /// It will never run `EVALSHA`, though it may run `EVAL`.
    NoScriptHashes,
    NoPermission,
    Unsupported,
    NoCluster,
    WrongType,
    NoGroup,
    Other,
}

impl RefusalKind {
    /// Scripts put a code inside their own error, and proxies have no codes, so some kinds go by their words.
    pub fn of(text: &str) -> Self {
        let lower = text.to_lowercase();
        let says = |phrases: &[&str]| phrases.iter().any(|phrase| lower.contains(phrase));
        match text.split(' ').next().unwrap_or_default() {
            "LOADING" | "MASTERDOWN" | "BUSY" => Self::NotPrimary,
            _ if ["READONLY ", "MISCONF ", "NOREPLICAS ", "cluster is down"].iter().any(|code| text.contains(code)) => {
                Self::NotPrimary
            }
            "NOAUTH" => Self::NeedsLogin,
            "CROSSSLOT" => Self::CrossSlot,
            "NOSCRIPT" => Self::UnknownScript,
            "WRONGTYPE" => Self::WrongType,
            "NOGROUP" => Self::NoGroup,
            _ if says(&["evalsha"]) => Self::NoScriptHashes,
            _ if says(&["noperm"]) => Self::NoPermission,
            _ if says(&["cluster support disabled"]) => Self::NoCluster,
            _ if says(&["unknown command", "supported", "not allowed"]) => Self::Unsupported,
            _ => Self::Other,
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Redis refused: {}", self.text.escape_debug())
    }
}

impl RequestError {
    pub(super) fn of_server(error: &ServerError) -> Self {
        let details = error.details().unwrap_or_default();
        match error.code() {
            code @ ("MOVED" | "ASK") => Self::Redirected {
                address: details.rsplit(' ').next().unwrap_or_default().to_owned(),
                is_lasting: code == "MOVED",
            },
            "TRYAGAIN" => Self::Moving,
            "CLUSTERDOWN" => Self::Unavailable,
            code => {
                // Redis quotes the arguments of an unknown command, which hold keys and values.
                let text = format!("{code} {}", details.split(", with args").next().unwrap_or_default());
                Self::Refused(Refusal { kind: RefusalKind::of(&text), text })
            }
        }
    }

    pub fn refusal(&self) -> Option<RefusalKind> {
        if let Self::Refused(refusal) = self { Some(refusal.kind) } else { None }
    }

    /// Whether the server will never run the command, as opposed to a fault that may pass.
    pub fn is_lasting(&self) -> bool {
        use RefusalKind::{NoPermission, NoScriptHashes, Unsupported};
        matches!(self.refusal(), Some(NoPermission | NoScriptHashes | Unsupported))
    }

    /// Whether a new connection, with its login and its probe, must take the place of the one that gave this error.
    pub(super) fn ends_connection(&self, is_cluster: bool) -> bool {
        use RefusalKind::{CrossSlot, NeedsLogin, NotPrimary};
        matches!(self.refusal(), Some(CrossSlot | NeedsLogin | NotPrimary))
            || (matches!(self, Self::Redirected { .. }) && !is_cluster)
    }
}

pub(crate) fn parse<T: FromRedisValue>(value: Value) -> RequestResult<T> {
    T::from_redis_value(value).map_err(|_| RequestError::BadReply)
}
