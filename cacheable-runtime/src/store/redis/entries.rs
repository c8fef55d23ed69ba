//! Reading and removing entries and tags.

use std::sync::Arc;
use std::time::Duration;

use futures_util::TryFutureExt;
use redis::{Cmd, Value};
use smallvec::SmallVec;

use super::Redis;
use super::client::Operation;
use super::pubsub::Event;
use super::script::{Script, script, ttl_argument};
use crate::key::Key;
use crate::store::types::{Fence, Part, Removal, StoreError, StoreResult, TtlChange};
use crate::time::millis;

impl Redis {
    /// Joins the next pipeline's `MGET`. A key of the wrong type reads as missing.
    pub fn read(&self, key: &Key, part: Part) -> impl Future<Output = StoreResult<Option<Vec<u8>>>> + use<> {
        self.topology
            .send(self.slot(key), Operation::Get(self.names.of(key, part)))
            .map_ok(|answer| if let Value::BulkString(bytes) = answer { Some(bytes) } else { None })
    }

    /// The time that a key has left, if it exists: `Duration::MAX` for no expiry.
    pub async fn time_left(&self, key: &Key, part: Part) -> StoreResult<Option<Duration>> {
        let left: i64 = self.call(key.as_bytes(), redis::cmd("PTTL").arg(&self.names.of(key, part)[..]).take()).await?;
        Ok(if left == -1 { Some(Duration::MAX) } else { u64::try_from(left).ok().map(Duration::from_millis) })
    }

    /// Queued at once, ahead of any later read.
    pub fn remove(self: &Arc<Self>, key: &Key, removal: Removal) -> impl Future<Output = StoreResult<()>> + use<> {
        let at_once = self.call(key.as_bytes(), self.removing(script!("evict"), key, removal, removal.parts()));
        let (redis, key) = (Arc::clone(self), key.clone());
        async move {
            match at_once.await {
                // While a slot moves, Redis takes its keys one at a time only.
                Err(StoreError::Moving) => {
                    for part in removal.parts().chunks(1) {
                        redis.call::<()>(key.as_bytes(), redis.removing(script!("evict"), &key, removal, part)).await?;
                    }
                    Ok(())
                }
                result => result,
            }
        }
    }

    pub async fn raise_fence(self: &Arc<Self>, fence: &Fence, key: &Key, removal: Removal) -> StoreResult<()> {
        match self.change_fence(fence, fence.ttl, key, removal, removal.parts()).await {
            Err(StoreError::Moving) => {
                self.change_fence(fence, fence.ttl, key, removal, &[]).await?;
                self.remove(key, removal).await
            }
            result => result.map(drop),
        }
    }

    pub async fn lower_fence(self: &Arc<Self>, fence: &Fence, key: &Key, removal: Removal) -> StoreResult<bool> {
        match self.change_fence(fence, Duration::ZERO, key, removal, removal.parts()).await {
            Err(StoreError::Moving) => {
                self.remove(key, removal).await?;
                self.change_fence(fence, Duration::ZERO, key, removal, &[]).await
            }
            result => result,
        }
    }

    /// A `ttl` of zero lowers the fence.
    async fn change_fence(
        &self,
        fence: &Fence,
        ttl: Duration,
        key: &Key,
        removal: Removal,
        parts: &[Part],
    ) -> StoreResult<bool> {
        let mut call = self.removing(script!("fence"), key, removal, &[&[Part::Fence], parts].concat());
        call.arg(&fence.writer).arg(millis(ttl));
        self.call(key.as_bytes(), call).await
    }

    /// A call of a script that takes these parts and announces the removal.
    fn removing(&self, script: &Script, key: &Key, removal: Removal, parts: &[Part]) -> Cmd {
        let names: SmallVec<[_; 4]> = parts.iter().map(|&part| self.names.of(key, part)).collect();
        let mut call = script.call(&names.iter().collect::<SmallVec<[_; 4]>>());
        self.add_message(&mut call, if removal == Removal::Tag { Event::TagEvicted } else { Event::Evicted }, key);
        call
    }

    pub async fn change_ttl(&self, key: &Key, change: TtlChange) -> StoreResult<bool> {
        let names = [Part::Value, Part::Backup].map(|part| self.names.of(key, part));
        let mut call = script!("layout", "clock", "set_ttl").call(&names.each_ref());
        match change {
            TtlChange::Set(ttl) => call.arg(ttl_argument(ttl)).arg(0),
            TtlChange::Extend { ttl, max_age } => call.arg(ttl_argument(ttl)).arg(millis(max_age)),
        };
        self.add_message(&mut call, Event::Evicted, key);
        self.call(key.as_bytes(), call).await
    }
}
