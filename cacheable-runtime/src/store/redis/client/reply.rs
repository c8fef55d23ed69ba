//! Reading Redis's replies and errors.

use redis::{FromRedisValue, ServerError, Value};

use crate::store::types::{StoreError, StoreResult};

pub(crate) fn parse<T: FromRedisValue>(value: Value) -> StoreResult<T> {
    T::from_redis_value(value).map_err(|_| StoreError::BadReply)
}

pub(super) fn parse_error(error: &ServerError) -> StoreError {
    let details = error.details().unwrap_or_default();
    match error.code() {
        code @ ("MOVED" | "ASK") => StoreError::Redirected {
            address: details.rsplit(' ').next().unwrap_or_default().to_owned(),
            is_lasting: code == "MOVED",
        },
        "TRYAGAIN" => StoreError::Moving,
        "CLUSTERDOWN" => StoreError::Unavailable,
        // Redis quotes the arguments of an unknown command, which hold keys and values.
        code => StoreError::Refused(format!("{code} {}", details.split(", with args").next().unwrap_or_default())),
    }
}

/// Whether an error says that the server is no working primary for now.
pub(super) fn is_temporary(message: &str) -> bool {
    // These can come inside a script's error.
    ["READONLY ", "MISCONF ", "NOREPLICAS ", "cluster is down"].iter().any(|code| message.contains(code))
        || ["LOADING ", "MASTERDOWN ", "BUSY "].iter().any(|code| message.starts_with(code))
}

/// Whether an error says that the server will never run the command, as opposed to a fault that may pass.
pub(crate) fn is_lasting_refusal(error: &StoreError) -> bool {
    let StoreError::Refused(message) = error else { return false };
    let message = message.to_lowercase();
    ["noperm", "unknown command", "supported", "not allowed"].iter().any(|words| message.contains(words))
}

/// Whether a new connection, with its login and its probe, must take the place of the one that gave this error.
pub(super) fn ends_connection(error: &StoreError, is_cluster: bool) -> bool {
    match error {
        StoreError::Refused(message) => {
            is_temporary(message) || ["NOAUTH ", "CROSSSLOT "].iter().any(|code| message.starts_with(code))
        }
        StoreError::Redirected { .. } => !is_cluster,
        _ => false,
    }
}
