//! A loader's reload queue: a stream with one consumer group.

use std::time::Duration;

use redis::Cmd;
use redis::streams::{
    StreamAutoClaimOptions, StreamAutoClaimReply, StreamId, StreamMaxlen, StreamReadOptions, StreamReadReply,
};

use super::Redis;
use crate::base::millis;
use crate::redis_client::RefusalKind;
use crate::store::types::{QUEUE_CAPACITY, QueuedReload, StoreError, StoreResult};

const GROUP: &str = "loaders";
/// Messages are taken over by idle time alone, so one name serves all workers and none is left behind.
const CONSUMER: &str = "worker";
/// The cursor before the first pending message, and after the last.
const START: &str = "0-0";

impl Redis {
    async fn on_queue<T: redis::FromRedisValue>(
        &self,
        queue: &str,
        build: impl FnOnce(&[u8]) -> Cmd,
    ) -> StoreResult<T> {
        let stream = self.names.own("queue", queue, "");
        let outcome = self.call(queue.as_bytes(), build(&stream).into()).await;
        if matches!(&outcome, Err(StoreError::Refused(refusal)) if refusal.kind == RefusalKind::WrongType) {
            self.call::<()>(queue.as_bytes(), redis::cmd("UNLINK").arg(&stream[..]).take().into()).await?;
        }
        outcome
    }

    pub async fn post_reload(&self, queue: &str, argument: &[u8]) -> StoreResult<()> {
        let limit = StreamMaxlen::Equals(QUEUE_CAPACITY);
        self.on_queue(queue, |stream| Cmd::xadd_maxlen(stream, limit, "*", &[("argument", argument)])).await
    }

    /// Redis looks at only ten pending messages for each that is asked for, so this follows its cursor.
    async fn claim_abandoned(&self, queue: &str, count: usize, timeout: Duration) -> StoreResult<Vec<QueuedReload>> {
        let mut cursor = START.to_owned();
        for _ in 0..QUEUE_CAPACITY {
            let options = StreamAutoClaimOptions::default().count(count);
            let claim =
                |stream: &[u8]| Cmd::xautoclaim_options(stream, GROUP, CONSUMER, millis(timeout), &cursor, options);
            let StreamAutoClaimReply { next_stream_id, claimed, .. } = self.on_queue(queue, claim).await?;
            if !claimed.is_empty() || next_stream_id == START {
                return Ok(claimed.into_iter().map(reload).collect());
            }
            cursor = next_stream_id;
        }
        Ok(Vec::new())
    }

    pub async fn take_reloads(&self, queue: &str, count: usize, timeout: Duration) -> StoreResult<Vec<QueuedReload>> {
        let abandoned = match self.claim_abandoned(queue, count, timeout).await {
            Err(StoreError::Refused(refusal)) if refusal.kind == RefusalKind::NoGroup => {
                self.on_queue::<()>(queue, |stream| Cmd::xgroup_create_mkstream(stream, GROUP, 0)).await?;
                Vec::new()
            }
            claimed => claimed?,
        };
        if !abandoned.is_empty() {
            return Ok(abandoned);
        }
        let options = StreamReadOptions::default().group(GROUP, CONSUMER).count(count);
        let StreamReadReply { keys } =
            self.on_queue(queue, |stream| Cmd::xread_options(&[stream], &[">"], &options)).await?;
        Ok(keys.into_iter().flat_map(|stream| stream.ids).map(reload).collect())
    }

    pub async fn finish_reload(&self, queue: &str, id: &str) -> StoreResult<()> {
        self.on_queue::<()>(queue, |stream| Cmd::xack(stream, GROUP, &[id])).await?;
        self.on_queue(queue, |stream| Cmd::xdel(stream, &[id])).await
    }
}

fn reload(message: StreamId) -> QueuedReload {
    QueuedReload { argument: message.get("argument").unwrap_or_default(), id: message.id }
}
