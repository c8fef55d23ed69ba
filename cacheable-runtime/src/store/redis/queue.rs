//! A loader's reload queue: a stream with one consumer group.

use std::time::Duration;

use redis::{Cmd, Value};

use super::Redis;
use crate::base::time::millis;
use crate::redis_client::{RefusalKind, parse};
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
        self.on_queue(queue, |stream| {
            redis::cmd("XADD")
                .arg(stream)
                .arg("MAXLEN")
                .arg(QUEUE_CAPACITY)
                .arg("*")
                .arg("argument")
                .arg(argument)
                .take()
        })
        .await
    }

    /// Redis looks at only ten pending messages for each that is asked for, so this follows its cursor.
    async fn claim_abandoned(&self, queue: &str, count: usize, timeout: Duration) -> StoreResult<Vec<QueuedReload>> {
        let mut cursor = START.to_owned();
        for _ in 0..QUEUE_CAPACITY {
            let claim = |stream: &[u8]| {
                let mut command = redis::cmd("XAUTOCLAIM");
                command.arg(stream).arg(GROUP).arg(CONSUMER).arg(millis(timeout)).arg(&cursor);
                command.arg("COUNT").arg(count).take()
            };
            let mut answer = self.on_queue::<Vec<Value>>(queue, claim).await?.into_iter();
            cursor = parse(answer.next().ok_or(StoreError::BadReply)?)?;
            let claimed = messages(answer.next());
            if !claimed.is_empty() || cursor == START {
                return Ok(claimed);
            }
        }
        Ok(Vec::new())
    }

    pub async fn take_reloads(&self, queue: &str, count: usize, timeout: Duration) -> StoreResult<Vec<QueuedReload>> {
        let abandoned = match self.claim_abandoned(queue, count, timeout).await {
            Err(StoreError::Refused(refusal)) if refusal.kind == RefusalKind::NoGroup => {
                let create = |stream: &[u8]| {
                    redis::cmd("XGROUP").arg("CREATE").arg(stream).arg(GROUP).arg(0).arg("MKSTREAM").take()
                };
                self.on_queue::<()>(queue, create).await?;
                Vec::new()
            }
            claimed => claimed?,
        };
        if !abandoned.is_empty() {
            return Ok(abandoned);
        }
        let read = |stream: &[u8]| {
            redis::cmd("XREADGROUP")
                .arg("GROUP")
                .arg(GROUP)
                .arg(CONSUMER)
                .arg("COUNT")
                .arg(count)
                .arg("STREAMS")
                .arg(stream)
                .arg(">")
                .take()
        };
        let streams: Vec<Value> = self.on_queue(queue, read).await?;
        Ok(messages(streams.into_iter().next().and_then(|stream| stream.into_sequence().ok()?.pop())))
    }

    pub async fn finish_reload(&self, queue: &str, id: &str) -> StoreResult<()> {
        self.on_queue::<()>(queue, |stream| redis::cmd("XACK").arg(stream).arg(GROUP).arg(id).take()).await?;
        self.on_queue(queue, |stream| redis::cmd("XDEL").arg(stream).arg(id).take()).await
    }
}

fn messages(entries: Option<Value>) -> Vec<QueuedReload> {
    let message = |entry| {
        let (id, mut fields): (String, Vec<Vec<u8>>) = parse(entry).ok()?;
        Some(QueuedReload { id, argument: fields.pop().unwrap_or_default() })
    };
    entries.and_then(|entries| entries.into_sequence().ok()).into_iter().flatten().filter_map(message).collect()
}
