//! Hashes with a TTL on each field. Redis before 7.4 has none of its own, so a field's value starts with its expiry.

use std::time::Duration;

use redis::{FromRedisValue, Value};

use super::Redis;
use super::script::{script, ttl_argument};
use crate::base::random::token;
use crate::redis_client::{Script, ScriptCall, parse};
use crate::store::types::{Field, StoreResult, TtlHash};

impl Redis {
    pub async fn read_hash(&self, hash: TtlHash, known: &str) -> StoreResult<Option<(String, Vec<Field>)>> {
        let script = script!("clock", "ttl_hash", "ttl_hash_read");
        let (version, fields): (String, Vec<Value>) = self.on_hash(hash, script, |call| call.arg(known)).await?;
        let field = |field| {
            let (name, left, text) = parse(field).ok()?;
            Some(Field { name, ttl: if left == 0 { Duration::MAX } else { Duration::from_millis(left) }, text })
        };
        Ok((version != known).then(|| (version, fields.into_iter().filter_map(field).collect())))
    }

    pub async fn write_field(&self, hash: TtlHash, field: &Field) -> StoreResult<Option<bool>> {
        let script = script!("clock", "ttl_hash", "ttl_hash_write");
        let answer: i8 = self
            .on_hash(hash, script, |call| {
                let call = call.arg(&field.name).arg(&field.text).arg(ttl_argument(field.ttl)).arg(hash.capacity());
                call.arg(token()).arg(u8::from(hash.announces_renewals())).arg(ttl_argument(hash.ttl()))
            })
            .await?;
        Ok((answer >= 0).then_some(answer == 1))
    }

    async fn on_hash<T: FromRedisValue>(
        &self,
        hash: TtlHash,
        script: &'static Script,
        add_arguments: impl FnOnce(ScriptCall) -> ScriptCall,
    ) -> StoreResult<T> {
        let name = match hash {
            TtlHash::Callers => "callers",
            TtlHash::Reports => "reports",
            TtlHash::Dependencies => "dependencies",
        };
        let call = script.call(&[self.names.own("board", name, "")]);
        self.call(name.as_bytes(), add_arguments(call).into()).await
    }
}
