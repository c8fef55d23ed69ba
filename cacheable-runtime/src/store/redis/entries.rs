//! Reading and removing entries and tags.

use std::sync::Arc;
use std::time::Duration;

use super::Redis;
use super::marks::markable;
use super::pubsub::event_of;
use super::script::{script, ttl_argument};
use crate::base::millis;
use crate::key::Key;
use crate::redis_client::ScriptCall;
use crate::store::remote::Server;
use crate::store::types::{Part, Removal, Reply, StoreError, StoreResult, TtlChange};

impl Redis {
    /// For the operator's tool.
    pub async fn read(&self, key: &Key, part: Part) -> StoreResult<Option<Vec<u8>>> {
        Ok(self.get(key, part, &[], 0).await?.value.map(|fetched| fetched.bytes().to_vec()))
    }

    /// The time that a key has left, if it exists: `Duration::MAX` for no expiry.
    pub async fn time_left(&self, key: &Key, part: Part) -> StoreResult<Option<Duration>> {
        let left: i64 =
            self.call(key.as_bytes(), redis::cmd("PTTL").arg(&self.names.of(key, part)[..]).take().into()).await?;
        Ok(if left == -1 { Some(Duration::MAX) } else { u64::try_from(left).ok().map(Duration::from_millis) })
    }

    /// Queued at once, ahead of any later read.
    pub fn remove(self: &Arc<Self>, key: &Key, removal: Removal) -> impl Reply<()> + use<> {
        let script = markable!("evict"; grouped, ordered);
        let call = self.marking(script, key, removal.parts(), removal.lag_mark(), announcing(removal));
        let at_once = self.call(key.as_bytes(), call);
        let (redis, key) = (Arc::clone(self), key.clone());
        async move {
            match at_once.await {
                // While a slot moves, Redis takes its keys one at a time only.
                Err(StoreError::Moving) => {
                    redis.mark(&key, removal.lag_mark()).await?;
                    for &part in removal.parts() {
                        let call = announcing(removal)(script.plain.call(&[redis.names.of(&key, part)]));
                        redis.call::<()>(key.as_bytes(), call.into()).await?;
                    }
                    Ok(())
                }
                result => result,
            }
        }
    }

    pub async fn hold(&self, key: &Key, part: Part, time: Duration) -> StoreResult<()> {
        let call = script!("group", "hold"; grouped).call(&[self.names.of(key, part)]);
        self.call(key.as_bytes(), call.arg(millis(time).max(1)).into()).await
    }

    pub async fn change_ttl(&self, key: &Key, change: TtlChange) -> StoreResult<bool> {
        let names = [Part::Value, Part::Backup].map(|part| self.names.of(key, part));
        let call = script!("layout", "clock", "group", "set_ttl"; grouped).call(&names);
        let call = match change {
            TtlChange::Set(ttl) => call.arg(ttl_argument(ttl)).arg(0),
            TtlChange::Extend { ttl, max_age } => call.arg(ttl_argument(ttl)).arg(millis(max_age)),
        };
        self.call(key.as_bytes(), call.into()).await
    }
}

/// Adds the argument with which a script announces the removal.
fn announcing(removal: Removal) -> impl Fn(ScriptCall) -> ScriptCall {
    move |call| call.arg(&[event_of(removal)][..])
}
