//! Requests that leave together, in one write and with one deadline.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Instant;

use futures_util::future::{BoxFuture, MaybeDone, maybe_done};
use redis::aio::MultiplexedConnection;
use redis::{Cmd, Pipeline, RedisResult, Value};
use tokio::sync::oneshot;

use super::failure::{Failure, Outcome};
use super::names::Name;
use crate::clock::Moment;

type Reply = oneshot::Sender<Outcome<Value>>;

#[derive(Clone)]
pub(super) enum Operation {
    Get(Name),
    Command(Cmd),
}

pub(super) struct Request {
    pub operation: Operation,
    /// The request follows an `ASK` redirection.
    pub is_asking: bool,
    pub queued_at: Moment,
    /// Dropping it tells the caller that the node is cut off.
    pub reply: Reply,
}

pub(super) struct Batch {
    exchange: MaybeDone<BoxFuture<'static, RedisResult<Vec<Value>>>>,
    pub recipients: Recipients,
    pub deadline: Instant,
}

/// Who waits for each answer of a pipeline.
pub(super) struct Recipients {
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

impl Batch {
    pub fn new(requests: Vec<Request>, connection: MultiplexedConnection, is_cluster: bool, deadline: Instant) -> Self {
        let (pipeline, recipients) = pack(requests, is_cluster);
        // If Tokio's budget could put off the sending, a later batch might go first.
        let exchange = tokio::task::unconstrained(exchange(connection, pipeline));
        Self { exchange: maybe_done(Box::pin(exchange)), recipients, deadline }
    }

    /// The first poll sends it. Ready from when it has landed, until its answers are taken.
    pub fn poll(&mut self, context: &mut Context<'_>) -> Poll<()> {
        Pin::new(&mut self.exchange).poll(context)
    }

    pub fn has_landed(&self) -> bool {
        matches!(self.exchange, MaybeDone::Done(_))
    }

    /// It has landed, and nothing in it failed.
    pub fn has_only_values(&self) -> bool {
        let is_value = |answer: &Value| !matches!(answer, Value::ServerError(_));
        matches!(&self.exchange, MaybeDone::Done(Ok(answers)) if answers.iter().all(is_value))
    }

    pub fn take_answers(&mut self) -> RedisResult<Vec<Outcome<Value>>> {
        let answers = Pin::new(&mut self.exchange).take_output().transpose()?.unwrap_or_default();
        let outcome = |(index, answer)| match (answer, self.recipients.commands.get(index)) {
            // As `MGET` has it.
            (Value::ServerError(error), Some(Recipient::OfGet(_))) if error.code() == "WRONGTYPE" => Ok(Value::Nil),
            (Value::ServerError(error), _) => Err(Failure::from_reply(&error)),
            (value, _) => Ok(value),
        };
        Ok(answers.into_iter().enumerate().map(outcome).collect())
    }
}

/// Commands keep their order. Merged reads go last, which can only make them newer.
fn pack(requests: Vec<Request>, is_cluster: bool) -> (Pipeline, Recipients) {
    let count = requests.len();
    // Cluster refuses keys of several slots, and one key's answer is quicker to read outside a list.
    let merges_reads = !is_cluster && count > 1;
    let mut pipeline = Pipeline::new();
    let mut recipients = Recipients { commands: Vec::new(), reads: Vec::new() };
    let mut mget = Cmd::new();
    for Request { operation, is_asking, reply, .. } in requests {
        if is_asking {
            pipeline.cmd("ASKING");
            recipients.commands.push(Recipient::Nobody);
        }
        match operation {
            Operation::Command(command) => {
                pipeline.add_command(command);
                recipients.commands.push(Recipient::OfCommand(reply));
            }
            Operation::Get(name) if merges_reads => {
                if recipients.reads.is_empty() {
                    mget = sized_command("MGET", count, &name);
                    recipients.reads.reserve(count);
                }
                mget.arg(&name[..]);
                recipients.reads.push(reply);
            }
            Operation::Get(name) => {
                pipeline.add_command(sized_command("GET", 1, &name)).arg(&name[..]);
                recipients.commands.push(Recipient::OfGet(reply));
            }
        }
    }
    if !recipients.reads.is_empty() {
        pipeline.add_command(mget);
    }
    (pipeline, recipients)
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

impl Recipients {
    pub fn deliver(self, answers: Vec<Outcome<Value>>) {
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
            Some(Err(failure)) => fail(self.reads, &failure),
            _ => fail(self.reads, &Failure::Garbled),
        }
    }

    pub fn fail(self, failure: &Failure) {
        fail(self.commands.into_iter().filter_map(Recipient::reply).chain(self.reads), failure);
    }
}

fn fail(recipients: impl IntoIterator<Item = Reply>, failure: &Failure) {
    for recipient in recipients {
        let _ = recipient.send(Err(failure.clone()));
    }
}
