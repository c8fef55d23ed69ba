//! A loader's reload queue: a stream with one consumer group.

use std::time::Duration;

use redis::{Cmd, Value};

use super::Redis;
use super::failure::{Failure, Outcome, parse};
use crate::clock::millis;

const GROUP: &str = "loaders";
/// Messages are taken over by idle time alone, so one name serves all workers and none is left behind.
const CONSUMER: &str = "worker";

pub(crate) struct Message {
    pub id: String,
    pub argument: Vec<u8>,
}

impl Redis {
    async fn on_queue<T: redis::FromRedisValue>(&self, queue: &str, build: impl FnOnce(&[u8]) -> Cmd) -> Outcome<T> {
        let stream = self.names.own("queue", queue, "");
        let outcome = self.call(queue.as_bytes(), build(&stream)).await;
        if matches!(&outcome, Err(Failure::Refused(text)) if text.starts_with("WRONGTYPE")) {
            self.call::<()>(queue.as_bytes(), redis::cmd("UNLINK").arg(&stream[..]).take()).await?;
        }
        outcome
    }

    /// Past `capacity`, the oldest messages are dropped.
    pub async fn post(&self, queue: &str, argument: &[u8], capacity: usize) -> Outcome<()> {
        self.on_queue(queue, |stream| {
            redis::cmd("XADD").arg(stream).arg("MAXLEN").arg(capacity).arg("*").arg("argument").arg(argument).take()
        })
        .await
    }

    /// Up to `count` messages: first those that a worker has held for `idle`, or else new ones.
    pub async fn take(&self, queue: &str, count: usize, idle: Duration) -> Outcome<Vec<Message>> {
        let claim = |stream: &[u8]| {
            redis::cmd("XAUTOCLAIM")
                .arg(stream)
                .arg(GROUP)
                .arg(CONSUMER)
                .arg(millis(idle))
                .arg(0)
                .arg("COUNT")
                .arg(count)
                .take()
        };
        let abandoned = match self.on_queue::<Vec<Value>>(queue, claim).await {
            Err(Failure::Refused(text)) if text.starts_with("NOGROUP") => {
                let create = |stream: &[u8]| {
                    redis::cmd("XGROUP").arg("CREATE").arg(stream).arg(GROUP).arg(0).arg("MKSTREAM").take()
                };
                self.on_queue::<()>(queue, create).await?;
                Vec::new()
            }
            answer => messages(answer?.into_iter().nth(1)),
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

    pub async fn acknowledge(&self, queue: &str, id: &str) -> Outcome<()> {
        self.on_queue::<()>(queue, |stream| redis::cmd("XACK").arg(stream).arg(GROUP).arg(id).take()).await?;
        self.on_queue(queue, |stream| redis::cmd("XDEL").arg(stream).arg(id).take()).await
    }
}

fn messages(entries: Option<Value>) -> Vec<Message> {
    let message = |entry| {
        let (id, mut fields): (String, Vec<Vec<u8>>) = parse(entry).ok()?;
        Some(Message { id, argument: fields.pop().unwrap_or_default() })
    };
    entries.and_then(|entries| entries.into_sequence().ok()).into_iter().flatten().filter_map(message).collect()
}
