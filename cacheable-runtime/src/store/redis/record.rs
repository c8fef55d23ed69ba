//! The follower's record, of which each primary has a copy.

use std::sync::atomic::Ordering;

use super::Redis;
use super::script::script;
use crate::store::types::{RecordCopy, RecordPart, StoreError, StoreResult};

impl Redis {
    #[inline]
    pub fn connections(&self) -> u32 {
        self.topology.network.connections.load(Ordering::SeqCst)
    }

    pub async fn exchange_record(
        &self,
        place: &str,
        part: RecordPart<'_>,
        change: Option<(&[u8], &[u8])>,
    ) -> StoreResult<(Vec<u8>, u64)> {
        let mut call = script!("clock", "record").call(&[self.names.own("follow", place, "")]).arg(match part {
            RecordPart::Head => "*",
            RecordPart::Changes(known) => known,
        });
        if let Some((expected, new)) = change {
            if !self.topology.is_healthy() {
                return Err(StoreError::Unavailable);
            }
            call = call.arg(expected).arg(new).arg(&self.names.events).arg(format!(
                "w{}{}",
                self.origin,
                RecordCopy::NEWS
            ));
        }
        self.call(place.as_bytes(), call.into()).await
    }
}
