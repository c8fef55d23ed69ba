//! Hashes with a TTL on each field. Redis before 7.4 has none of its own, so a field's value starts with its expiry.

use std::time::Duration;

use redis::{FromRedisValue, Value};

use super::Redis;
use super::script::script;
use crate::base::token;
use crate::redis_client::{Script, ScriptCall, parse};
use crate::store::types::ttl_argument;
use crate::store::types::{Field, SharedMap, StoreResult};

impl Redis {
    pub async fn read_map(&self, map: SharedMap, known: &str) -> StoreResult<Option<(String, Vec<Field>)>> {
        let script = script!("clock", "shared_map", "shared_map_read");
        let (version, fields): (String, Vec<Value>) = self.on_map(map, script, |call| call.arg(known)).await?;
        let field = |field| {
            let (name, left, text) = parse(field).ok()?;
            Some(Field { name, ttl: if left == 0 { Duration::MAX } else { Duration::from_millis(left) }, text })
        };
        Ok((version != known).then(|| (version, fields.into_iter().filter_map(field).collect())))
    }

    pub async fn write_field(&self, map: SharedMap, field: Field) -> StoreResult<Option<bool>> {
        let script = script!("clock", "shared_map", "shared_map_write");
        let answer: i8 = self
            .on_map(map, script, |call| {
                let call = call.arg(&field.name).arg(&field.text).arg(ttl_argument(field.ttl)).arg(map.capacity());
                call.arg(token()).arg(u8::from(map.announces_renewals())).arg(ttl_argument(map.ttl()))
            })
            .await?;
        Ok((answer >= 0).then_some(answer == 1))
    }

    async fn on_map<T: FromRedisValue>(
        &self,
        map: SharedMap,
        script: &'static Script,
        add_arguments: impl FnOnce(ScriptCall) -> ScriptCall,
    ) -> StoreResult<T> {
        let name = match map {
            SharedMap::Callers => "callers",
            SharedMap::Reports => "reports",
            SharedMap::Dependencies => "dependencies",
        };
        let call = script.call(&[self.names.own("board", name, "")]);
        self.call(name.as_bytes(), add_arguments(call).into()).await
    }
}
