//! The follower's record, of which each primary has a copy.

use std::sync::atomic::Ordering;

use futures_util::future::try_join_all;

use super::Redis;
use super::script::script;
use crate::store::types::{RecordCopy, StoreError, StoreResult};

impl Redis {
    #[inline]
    pub fn connections(&self) -> u32 {
        self.topology.network.connections.load(Ordering::SeqCst)
    }

    fn record_places(&self) -> Vec<String> {
        self.topology.primaries().iter().map(|node| self.place_of(node)).collect()
    }

    pub async fn read_record(&self) -> StoreResult<Vec<RecordCopy>> {
        let places = Some(self.record_places()).filter(|places| !places.is_empty()).ok_or(StoreError::Unavailable)?;
        try_join_all(places.into_iter().map(|place| self.swap_record(place, &[], &[]))).await
    }

    #[cfg(feature = "postgres")]
    pub async fn replace_record(&self, changes: Vec<(&RecordCopy, Vec<u8>)>) -> StoreResult<Option<Vec<RecordCopy>>> {
        if !self.topology.is_healthy() {
            return Err(StoreError::Unavailable);
        } else if !changes.iter().map(|(old, _)| &old.place).eq(&self.record_places()) {
            return Ok(None);
        }
        let swaps: Vec<_> =
            changes.iter().map(|(old, new)| self.swap_record(old.place.clone(), &old.bytes, new)).collect();
        let copies = try_join_all(swaps).await?;
        Ok(copies.iter().zip(&changes).all(|(copy, (_, new))| copy.bytes == *new).then_some(copies))
    }

    /// Gives the copy as it is afterwards. With no `new` bytes, it only reads.
    async fn swap_record(&self, place: String, old: &[u8], new: &[u8]) -> StoreResult<RecordCopy> {
        let call = script!("clock", "record").call(&[self.names.own("follow", &place, "")]);
        let call = call.arg(&old[..old.len().min(RecordCopy::VERSION_BYTES)]).arg(new);
        let (bytes, now) = self.call(place.as_bytes(), call.into()).await?;
        Ok(RecordCopy { place, bytes, now })
    }
}
