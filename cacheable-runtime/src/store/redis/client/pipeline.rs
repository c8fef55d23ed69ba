//! A pipeline: requests that are sent together, in one write and with one deadline.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Instant;

use futures_util::future::{BoxFuture, MaybeDone, maybe_done};
use redis::aio::MultiplexedConnection;
use redis::{Cmd, Pipeline, RedisResult, Value};
use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::reply::parse_error;
use crate::store::types::{StoreError, StoreResult};
use crate::time::CoarseInstant;

/// A key's name in Redis.
pub(crate) type Name = SmallVec<[u8; 56]>;

type Reply = oneshot::Sender<StoreResult<Value>>;

#[derive(Clone)]
pub(crate) enum Operation {
    Get(Name),
    Command(Cmd),
}

pub(super) struct Request {
    pub operation: Operation,
    /// The request follows an `ASK` redirection.
    pub is_asking: bool,
    pub queued_at: CoarseInstant,
    /// Dropping it tells the caller that the node is unavailable.
    pub reply: Reply,
}

pub(super) struct InFlightPipeline {
    exchange: MaybeDone<BoxFuture<'static, RedisResult<Vec<Value>>>>,
    pub replies: Replies,
    pub deadline: Instant,
}

/// Who waits for each answer of a pipeline.
pub(super) struct Replies {
    /// One for each command.
    commands: Vec<Recipient>,
    /// One for each key of the closing `MGET`.
    reads: Vec<Reply>,
}

enum Recipient {
    OfCommand(Reply),
    OfGet(Reply),
    /// For an `ASKING`.
    Nobody,
}

impl InFlightPipeline {
    pub fn new(requests: Vec<Request>, connection: MultiplexedConnection, is_cluster: bool, deadline: Instant) -> Self {
        let (pipeline, replies) = pack(requests, is_cluster);
        // If Tokio's budget could put off the sending, a later pipeline might go first.
        let exchange = tokio::task::unconstrained(exchange(connection, pipeline));
        Self { exchange: maybe_done(Box::pin(exchange)), replies, deadline }
    }

    /// The first poll sends it. It is ready from when its answers arrive until they are taken.
    pub fn poll(&mut self, context: &mut Context<'_>) -> Poll<()> {
        Pin::new(&mut self.exchange).poll(context)
    }

    pub fn is_answered(&self) -> bool {
        matches!(self.exchange, MaybeDone::Done(_))
    }

    pub fn take_answers(&mut self) -> RedisResult<Vec<StoreResult<Value>>> {
        let answers = Pin::new(&mut self.exchange).take_output().transpose()?.unwrap_or_default();
        let outcome = |(index, answer)| match (answer, self.replies.commands.get(index)) {
            // As `MGET` has it.
            (Value::ServerError(error), Some(Recipient::OfGet(_))) if error.code() == "WRONGTYPE" => Ok(Value::Nil),
            (Value::ServerError(error), _) => Err(parse_error(&error)),
            (value, _) => Ok(value),
        };
        Ok(answers.into_iter().enumerate().map(outcome).collect())
    }
}

/// Commands keep their order. Merged reads go last, which can only make them newer.
fn pack(requests: Vec<Request>, is_cluster: bool) -> (Pipeline, Replies) {
    let count = requests.len();
    // Cluster refuses keys of several slots, and one key's answer is quicker to read outside a list.
    let merges_reads = !is_cluster && count > 1;
    let mut pipeline = Pipeline::new();
    let mut replies = Replies { commands: Vec::new(), reads: Vec::new() };
    let mut mget = Cmd::new();
    for Request { operation, is_asking, reply, .. } in requests {
        if is_asking {
            pipeline.cmd("ASKING");
            replies.commands.push(Recipient::Nobody);
        }
        match operation {
            Operation::Command(command) => {
                pipeline.add_command(command);
                replies.commands.push(Recipient::OfCommand(reply));
            }
            Operation::Get(name) if merges_reads => {
                if replies.reads.is_empty() {
                    mget = sized_command("MGET", count, &name);
                    replies.reads.reserve(count);
                }
                mget.arg(&name[..]);
                replies.reads.push(reply);
            }
            Operation::Get(name) => {
                pipeline.add_command(sized_command("GET", 1, &name)).arg(&name[..]);
                replies.commands.push(Recipient::OfGet(reply));
            }
        }
    }
    if !replies.reads.is_empty() {
        pipeline.add_command(mget);
    }
    (pipeline, replies)
}

/// With room for `count` names like this one.
fn sized_command(verb: &str, count: usize, name: &Name) -> Cmd {
    let mut command = Cmd::with_capacity(count + 1, count * (name.len() + 4));
    command.arg(verb);
    command
}

async fn exchange(mut connection: MultiplexedConnection, pipeline: Pipeline) -> RedisResult<Vec<Value>> {
    let first = pipeline.cmd_iter().next();
    match first {
        Some(command) if pipeline.len() == 1 => Ok(vec![connection.send_packed_command(command).await?]),
        _ => connection.send_packed_commands(&pipeline, 0, pipeline.len()).await,
    }
}

impl Recipient {
    fn reply(self) -> Option<Reply> {
        match self {
            Self::OfCommand(reply) | Self::OfGet(reply) => Some(reply),
            Self::Nobody => None,
        }
    }
}

impl Replies {
    pub fn deliver(self, answers: Vec<StoreResult<Value>>) {
        let mut answers = answers.into_iter();
        for (recipient, answer) in self.commands.into_iter().zip(&mut answers) {
            recipient.reply().map(|reply| reply.send(answer));
        }
        match answers.next() {
            Some(Ok(Value::Array(values))) if values.len() == self.reads.len() => {
                for (recipient, value) in self.reads.into_iter().zip(values) {
                    let _ = recipient.send(Ok(value));
                }
            }
            Some(Err(error)) => fail(self.reads, &error),
            _ => fail(self.reads, &StoreError::BadReply),
        }
    }

    pub fn fail(self, error: &StoreError) {
        fail(self.commands.into_iter().filter_map(Recipient::reply).chain(self.reads), error);
    }
}

fn fail(replies: impl IntoIterator<Item = Reply>, error: &StoreError) {
    for recipient in replies {
        let _ = recipient.send(Err(error.clone()));
    }
}
