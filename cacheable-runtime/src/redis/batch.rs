//! Requests that leave together, in one write and with one deadline.

use redis::aio::MultiplexedConnection;
use redis::{Cmd, Pipeline, Value};
use tokio::sync::oneshot;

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

/// Who waits for each answer of a pipeline.
pub(super) struct Recipients {
    /// One for each command, and `None` for an `ASKING`.
    commands: Vec<Option<oneshot::Sender<Outcome<Value>>>>,
    /// One for each key of the closing `MGET`.
    reads: Vec<oneshot::Sender<Outcome<Value>>>,
}

/// Commands keep their order. Reads go last, which can only make them newer.
pub(super) fn pack(requests: Vec<Request>, is_cluster: bool) -> (Pipeline, Recipients) {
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

pub(super) async fn exchange(
    mut connection: MultiplexedConnection,
    pipeline: Pipeline,
) -> redis::RedisResult<Vec<Outcome<Value>>> {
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
