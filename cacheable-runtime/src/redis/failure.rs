//! Why a call to Redis gave no answer.

use redis::{FromRedisValue, ServerError, Value};

use crate::error::{Error, ErrorKind};

pub(crate) type Outcome<T> = Result<T, Failure>;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum Failure {
    /// The breaker is open.
    #[error("Redis is unreachable")]
    CutOff,
    /// Redis answers others, and this call may still run.
    #[error("Redis did not answer in time")]
    TimedOut,
    #[error("Redis refused: {}", .0.escape_debug())]
    Refused(String),
    #[error("the key is in a slot that is moving")]
    Moving,
    #[error("the key is on another node")]
    Redirected { address: String, is_lasting: bool },
    #[error("Redis gave an answer of the wrong form")]
    Garbled,
    /// Redis is not asked about a key until it has heard of that key's eviction.
    #[error("an eviction of the key is still to be delivered")]
    Owed,
}

impl Failure {
    pub(super) fn from_reply(error: &ServerError) -> Self {
        let details = error.details().unwrap_or_default();
        match error.code() {
            code @ ("MOVED" | "ASK") => Self::Redirected {
                address: details.rsplit(' ').next().unwrap_or_default().to_owned(),
                is_lasting: code == "MOVED",
            },
            "TRYAGAIN" => Self::Moving,
            "CLUSTERDOWN" => Self::CutOff,
            code => Self::Refused(format!("{code} {details}")),
        }
    }

    /// Whether the server behind this connection is no longer a working primary.
    pub(super) fn ends_connection(&self) -> bool {
        let Self::Refused(message) = self else { return false };
        // Redis 6 wraps a script's READONLY in a plain ERR.
        message.contains("READONLY ")
            || ["LOADING ", "MASTERDOWN ", "BUSY ", "NOAUTH "].iter().any(|code| message.starts_with(code))
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::new(ErrorKind::Unavailable, failure)
    }
}

pub(super) fn parse<T: FromRedisValue>(value: Value) -> Outcome<T> {
    T::from_redis_value(value).map_err(|_| Failure::Garbled)
}
