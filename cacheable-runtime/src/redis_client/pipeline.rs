//! A pipeline: commands that are sent together, in one write and with one deadline, and whose answers are handed out.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::future::{BoxFuture, MaybeDone, maybe_done};
use redis::aio::MultiplexedConnection;
use redis::{Pipeline, RedisResult, Value};

use super::error::{RefusalKind, RequestError, RequestResult};
use super::packer::{Packed, Recipients};
use super::reads::{Reads, is_wrong_type};
use super::request::{Answer, Operation, Priority, Reply, Request};

pub(super) struct InFlightPipeline {
    exchange: MaybeDone<BoxFuture<'static, RedisResult<Vec<Value>>>>,
    recipients: Vec<Recipients>,
    reads: Reads,
}

/// The answer to each command, and who waits for it.
pub(super) struct Answers {
    commands: Vec<(Recipients, RequestResult<Value>)>,
    reads: Reads,
}

/// Calls by hash that the server did not run.
#[derive(Default)]
pub(super) struct Unknown {
    pub requests: Vec<Request>,
    /// It refused `EVALSHA` itself.
    pub refuses_hashes: bool,
}

impl InFlightPipeline {
    pub fn new(Packed { commands, recipients, reads }: Packed, connection: MultiplexedConnection) -> Self {
        // If Tokio's budget could put off the sending, a later pipeline might go first.
        let exchange = tokio::task::unconstrained(exchange(connection, commands));
        Self { exchange: maybe_done(Box::pin(exchange)), recipients, reads }
    }

    /// The first poll sends it. It is ready from when its answers arrive until they are taken.
    pub fn poll(&mut self, context: &mut Context<'_>) -> Poll<()> {
        Pin::new(&mut self.exchange).poll(context)
    }

    pub fn is_answered(&self) -> bool {
        matches!(self.exchange, MaybeDone::Done(_))
    }

    /// After an error, the callers wait until the pipeline is dropped.
    pub fn take_answers(&mut self) -> RedisResult<Answers> {
        let mut values = Pin::new(&mut self.exchange).take_output().transpose()?.unwrap_or_default().into_iter();
        let pair = |(recipients, value)| match (recipients, value) {
            (get @ Recipients::Get(_), Value::ServerError(error)) if is_wrong_type(&error) => (get, Ok(Value::Nil)),
            (recipients, Value::ServerError(error)) => (recipients, Err(RequestError::of_server(&error))),
            (recipients, value) => (recipients, Ok(value)),
        };
        let commands = self.recipients.drain(..).zip(&mut values).map(pair).collect();
        self.reads.receive(values);
        Ok(Answers { commands, reads: std::mem::take(&mut self.reads) })
    }

    pub fn fail(mut self, error: &RequestError) {
        self.recipients.into_iter().for_each(|recipients| fail(recipients, error));
        self.reads.fail(error.clone());
        self.reads.deliver();
    }
}

async fn exchange(mut connection: MultiplexedConnection, pipeline: Pipeline) -> RedisResult<Vec<Value>> {
    let first = pipeline.cmd_iter().next();
    match first {
        Some(command) if pipeline.len() == 1 => Ok(vec![connection.send_packed_command(command).await?]),
        _ => connection.send_packed_commands(&pipeline, 0, pipeline.len()).await,
    }
}

impl Answers {
    /// Takes out the calls that must be sent again with their script's text.
    pub fn take_unknown_scripts(&mut self) -> Unknown {
        let mut unknown = Unknown::default();
        self.commands.retain_mut(|answer| {
            let (Recipients::Script { requests, is_by_hash: true, .. }, Err(error)) = answer else { return true };
            match error.refusal() {
                Some(RefusalKind::NoScriptHashes) => unknown.refuses_hashes = true,
                Some(RefusalKind::UnknownScript) => {}
                _ => return true,
            }
            unknown.requests.append(requests);
            false
        });
        for request in &mut unknown.requests {
            request.priority = Priority::Urgent;
            if let Operation::Script(call) = &mut request.operation {
                call.needs_text = true;
            }
        }
        unknown
    }

    pub fn errors(&self) -> impl Iterator<Item = &RequestError> {
        self.commands.iter().filter_map(|(_, answer)| answer.as_ref().err()).chain(self.reads.errors())
    }

    pub fn deliver(self) {
        for (recipients, answer) in self.commands {
            match answer {
                Ok(value) => deliver(recipients, value),
                Err(error) => fail(recipients, &error),
            }
        }
        self.reads.deliver();
    }
}

fn deliver(recipients: Recipients, value: Value) {
    let send = |reply: Reply, value| drop(reply.send(Ok(Answer::Value(value))));
    match (recipients, value) {
        (Recipients::Command(reply) | Recipients::Get(reply), value) => send(reply, value),
        (Recipients::Script { requests, is_grouped: false, .. }, value) => {
            requests.into_iter().zip([value]).for_each(|(request, value)| send(request.reply, value));
        }
        (Recipients::Script { requests, .. }, Value::Array(values)) if values.len() == requests.len() => {
            requests.into_iter().zip(values).for_each(|(request, value)| send(request.reply, value));
        }
        // A grouped script with nothing to tell.
        (Recipients::Script { requests, .. }, Value::Nil) => {
            requests.into_iter().for_each(|request| send(request.reply, Value::Nil));
        }
        (recipients, _) => fail(recipients, &RequestError::BadReply),
    }
}

fn fail(recipients: Recipients, error: &RequestError) {
    let send = |reply: Reply| drop(reply.send(Err(error.clone())));
    match recipients {
        Recipients::Nobody => {}
        Recipients::Command(reply) | Recipients::Get(reply) => send(reply),
        Recipients::Script { requests, .. } => requests.into_iter().for_each(|request| send(request.reply)),
    }
}
