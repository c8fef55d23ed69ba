//! Reading Redis's replies.

use redis::{FromRedisValue, Value};

use super::error::{RequestError, RequestResult};

pub(crate) fn parse<T: FromRedisValue>(value: Value) -> RequestResult<T> {
    T::from_redis_value(value).map_err(|_| RequestError::BadReply)
}
