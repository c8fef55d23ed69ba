//! The marks of `replica_lag`. A script that removes or puts sets its own, so no reader can come between the two.

use std::time::Duration;

use smallvec::SmallVec;

use super::Redis;
use super::script::script;
use crate::key::Key;
use crate::redis_client::{Name, Operation, Script, ScriptCall};
use crate::store::types::ttl_argument;
use crate::store::types::{Part, StoreResult};

/// A grouped script, without and with `lag.lua` in front.
#[derive(Clone, Copy)]
pub(super) struct Markable {
    pub plain: &'static Script,
    pub marking: &'static Script,
}

/// Takes what [`script`] takes.
macro_rules! markable {
    ($($script:tt)+) => {
        $crate::store::redis::marks::Markable { plain: script!($($script)+), marking: script!("clock", "lag", $($script)+) }
    };
}
pub(super) use markable;

impl Redis {
    /// A call on these parts of the key, which also sets its `mark` if there is a `replica_lag`.
    pub(super) fn marking(
        &self,
        script: Markable,
        key: &Key,
        parts: &[Part],
        mark: Part,
        add_arguments: impl FnOnce(ScriptCall) -> ScriptCall,
    ) -> Operation {
        let mut names = self.names_of(key, parts);
        if self.replica_lag.is_zero() {
            return add_arguments(script.plain.call(&names)).into();
        }
        names.push(self.names.of(key, mark));
        add_arguments(script.marking.call(&names)).arg(ttl_argument(self.replica_lag)).into()
    }

    pub(super) fn names_of(&self, key: &Key, parts: &[Part]) -> SmallVec<[Name; 6]> {
        parts.iter().map(|&part| self.names.of(key, part)).collect()
    }

    /// Only marks the key.
    pub async fn mark(&self, key: &Key, mark: Part) -> StoreResult<()> {
        if self.replica_lag.is_zero() {
            return Ok(());
        }
        let call = script!("clock", "lag"; grouped).call(&[self.names.of(key, mark)]);
        self.call(key.as_bytes(), call.arg(ttl_argument(self.replica_lag)).into()).await
    }

    pub async fn marks(&self, key: &Key, mark: Part) -> StoreResult<Vec<Duration>> {
        let call = script!("clock", "group", "lag_left"; grouped).call(&[self.names.of(key, mark)]);
        let times_left: Vec<u64> = self.call(key.as_bytes(), call.into()).await?;
        Ok(times_left.into_iter().map(Duration::from_millis).collect())
    }
}
