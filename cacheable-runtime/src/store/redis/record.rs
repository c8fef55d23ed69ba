//! The follower's record, of which each primary has a copy.

use std::sync::atomic::Ordering;

use futures_util::future::try_join_all;

use super::Redis;
use super::script::script;
use crate::store::types::{RecordCopy, RecordPart, StoreError, StoreResult};

impl Redis {
    #[inline]
    pub fn connections(&self) -> u32 {
        self.topology.network.connections.load(Ordering::SeqCst)
    }

    fn record_places(&self) -> Vec<String> {
        self.topology.primaries().iter().map(|node| self.place_of(node)).collect()
    }

    pub async fn read_record(&self, part: RecordPart<'_>) -> StoreResult<Vec<RecordCopy>> {
        let places = Some(self.record_places()).filter(|places| !places.is_empty()).ok_or(StoreError::Unavailable)?;
        try_join_all(places.iter().map(|place| self.on_record(place, part, None)).collect::<Vec<_>>()).await
    }

    #[cfg(feature = "postgres")]
    pub async fn replace_record(&self, changes: Vec<(&RecordCopy, Vec<u8>)>) -> StoreResult<Option<Vec<RecordCopy>>> {
        if !self.topology.is_healthy() {
            return Err(StoreError::Unavailable);
        } else if !changes.iter().map(|(old, _)| &old.place).eq(&self.record_places()) {
            return Ok(None);
        }
        let swaps: Vec<_> =
            changes.iter().map(|(old, new)| self.on_record(&old.place, RecordPart::Head, Some((old, new)))).collect();
        let copies = try_join_all(swaps).await?;
        let is_written =
            |(copy, (_, new)): (&RecordCopy, &(_, Vec<u8>))| new.get(..RecordCopy::HEAD_BYTES) == Some(&copy.bytes);
        Ok(copies.iter().zip(&changes).all(is_written).then_some(copies))
    }

    /// Gives the copy as it is after the change.
    async fn on_record(
        &self,
        place: &str,
        part: RecordPart<'_>,
        change: Option<(&RecordCopy, &[u8])>,
    ) -> StoreResult<RecordCopy> {
        let mut call = script!("clock", "record").call(&[self.names.own("follow", place, "")]).arg(match part {
            RecordPart::Head => "*",
            RecordPart::Changes(known) => known,
        });
        if let Some((old, new)) = change {
            let news = format!("w{}{}", self.origin, RecordCopy::NEWS);
            call = call.arg(old.version()).arg(new).arg(&self.names.events).arg(news);
        }
        let (bytes, now) = self.call(place.as_bytes(), call.into()).await?;
        Ok(RecordCopy { place: place.to_owned(), bytes, now })
    }
}
