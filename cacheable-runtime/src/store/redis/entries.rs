//! Reading and removing entries and tags.

use std::sync::Arc;
use std::time::Duration;

use futures_util::TryFutureExt;
use futures_util::future::Either;

use super::Redis;
use super::marks::markable;
use super::pubsub::event_of;
use super::script::script;
use crate::base::millis;
use crate::key::Key;
use crate::redis_client::{Commands, Dialect, ScriptCall, range_of};
use crate::store::remote::Server;
use crate::store::types::ttl_argument;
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
        // A mark must come in the same step. So must a tag's message, for loads whose tags come from their result.
        let at_once = if self.replica_lag.is_zero() && !removal.is_of_tag() && self.dialect(key) >= Dialect::Plain {
            Either::Left(self.send::<2>(key, self.plain_removal(key, removal)).map_ok(drop))
        } else {
            let call = self.marking(script, key, removal.parts(), removal.lag_mark(), announcing(removal));
            Either::Right(self.call(key.as_bytes(), call))
        };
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

    /// A user without channel rights can still evict, since only the first command's error counts.
    fn plain_removal(&self, key: &Key, removal: Removal) -> Commands {
        let mut commands = Commands::with_capacity(6 * key.as_bytes().len() + 256);
        commands.begin(1 + removal.parts().len());
        commands.word(b"UNLINK");
        removal.parts().iter().for_each(|&part| commands.word(&self.names.of(key, part)));
        let channel = &self.range_channels[range_of(self.slot(key), self.range_channels.len())];
        commands.and(&[
            b"PUBLISH",
            channel.as_bytes(),
            &[&[event_of(removal)], self.origin.as_bytes(), key.as_bytes()].concat(),
        ])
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
