//! Requests that leave together, in one write and with one deadline.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::future::{BoxFuture, MaybeDone, maybe_done};
use redis::aio::MultiplexedConnection;
use redis::{Cmd, Pipeline, RedisResult, Value};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::failure::{Failure, Outcome};
use super::names::Name;
use crate::clock::Moment;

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
    pub reply: oneshot::Sender<Outcome<Value>>,
}

type Answers = RedisResult<Vec<Outcome<Value>>>;

pub(super) struct Batch {
    exchange: MaybeDone<BoxFuture<'static, Answers>>,
    pub recipients: Recipients,
    pub deadline: Instant,
}

/// Who waits for each answer of a pipeline.
pub(super) struct Recipients {
    /// One for each command, and `None` for an `ASKING`.
    commands: Vec<Option<oneshot::Sender<Outcome<Value>>>>,
    /// One for each key of the closing `MGET`.
    reads: Vec<oneshot::Sender<Outcome<Value>>>,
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

    pub fn take_answers(&mut self) -> Answers {
        Pin::new(&mut self.exchange).take_output().unwrap_or_else(|| Ok(Vec::new()))
    }
}

/// Commands keep their order. Reads go last, which can only make them newer.
fn pack(requests: Vec<Request>, is_cluster: bool) -> (Pipeline, Recipients) {
    let mut pipeline = Pipeline::new();
    let mut recipients = Recipients { commands: Vec::new(), reads: Vec::with_capacity(requests.len()) };
    let mut mget = Cmd::with_capacity(requests.len() + 1, requests.len() * 32);
    mget.arg("MGET");
    for Request { operation, is_asking, reply, .. } in requests {
        if is_asking {
            pipeline.cmd("ASKING");
            recipients.commands.push(None);
        }
        match operation {
            Operation::Command(command) => pipeline.add_command(command),
            // Cluster refuses keys of several slots. `GET` would refuse a key of the wrong type.
            Operation::Get(name) if is_cluster => pipeline.cmd("MGET").arg(&name[..]),
            Operation::Get(name) => {
                mget.arg(&name[..]);
                recipients.reads.push(reply);
                continue;
            }
        };
        recipients.commands.push(Some(reply));
    }
    if !recipients.reads.is_empty() {
        pipeline.add_command(mget);
    }
    (pipeline, recipients)
}

async fn exchange(mut connection: MultiplexedConnection, pipeline: Pipeline) -> Answers {
    let answers = connection.send_packed_commands(&pipeline, 0, pipeline.len()).await?;
    let outcome = |answer| match answer {
        Value::ServerError(error) => Err(Failure::from_reply(&error)),
        value => Ok(value),
    };
    Ok(answers.into_iter().map(outcome).collect())
}

impl Recipients {
    pub fn deliver(self, answers: Vec<Outcome<Value>>) {
        let mut answers = answers.into_iter();
        for (recipient, answer) in self.commands.into_iter().zip(&mut answers) {
            recipient.map(|recipient| recipient.send(answer));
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
        fail(self.commands.into_iter().flatten().chain(self.reads), failure);
    }
}

fn fail(recipients: impl IntoIterator<Item = oneshot::Sender<Outcome<Value>>>, failure: &Failure) {
    for recipient in recipients {
        let _ = recipient.send(Err(failure.clone()));
    }
}
