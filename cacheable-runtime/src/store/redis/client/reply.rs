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
        code => StoreError::Refused(format!("{code} {details}")),
    }
}

/// Whether the server that gave this error is no longer a working primary.
pub(super) fn ends_connection(error: &StoreError) -> bool {
    let StoreError::Refused(message) = error else { return false };
    // Redis 6 wraps a script's READONLY in a plain ERR.
    message.contains("READONLY ")
        || ["LOADING ", "MASTERDOWN ", "BUSY ", "NOAUTH "].iter().any(|code| message.starts_with(code))
}
