//! The mode that all processes follow.

use super::Redis;
use super::script::script;
use crate::config::Mode;
use crate::store::types::StoreResult;

const HASH_TAG: &str = "fleet";
const EVICT_ONLY: &str = "evict-only";

impl Redis {
    /// `GETRANGE` bounds the answer, whatever the key holds.
    pub async fn fleet_mode(&self) -> StoreResult<Mode> {
        let read = redis::cmd("GETRANGE").arg(&self.names.own("mode", HASH_TAG, "")[..]).arg(0).arg(31).take();
        let text: Vec<u8> = self.call(HASH_TAG.as_bytes(), read.into()).await?;
        Ok(if text == EVICT_ONLY.as_bytes() { Mode::EvictOnly } else { Mode::Normal })
    }

    pub async fn set_fleet_mode(&self, mode: Mode) -> StoreResult<()> {
        let names = [self.names.own("mode", HASH_TAG, "")];
        let text = if mode == Mode::EvictOnly { EVICT_ONLY } else { "" };
        self.call(HASH_TAG.as_bytes(), script!("mode").call(&names).arg(text).into()).await
    }
}
