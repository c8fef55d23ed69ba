//! A pipeline: commands that are sent together, in one write and with one deadline, and whose answers are handed out.

use redis::Value;

use super::error::{RefusalKind, RequestError, RequestResult};
use super::packer::Recipients;
use super::reads::{Reads, is_wrong_type};
use super::request::{Answer, Operation, Priority, Reply, Request};

pub(super) struct InFlightPipeline {
    pub recipients: Vec<Recipients>,
    pub reads: Reads,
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
    pub fn with_answers(mut self, mut values: impl Iterator<Item = Value>) -> Answers {
        let pair = |recipients| {
            let answer = match (&recipients, values.next().unwrap_or(Value::Nil)) {
                (Recipients::Several(_, count), first) => {
                    let all: Vec<Value> = std::iter::once(first).chain(values.by_ref().take(count - 1)).collect();
                    match &all[0] {
                        Value::ServerError(error) if !is_wrong_type(error) => Err(RequestError::of_server(error)),
                        _ => Ok(Value::Array(all)),
                    }
                }
                (Recipients::Get(_), Value::ServerError(error)) if is_wrong_type(&error) => Ok(Value::Nil),
                (_, Value::ServerError(error)) => Err(RequestError::of_server(&error)),
                (_, value) => Ok(value),
            };
            (recipients, answer)
        };
        let commands = self.recipients.into_iter().map(pair).collect();
        self.reads.receive(values);
        Answers { commands, reads: self.reads }
    }

    pub fn fail(mut self, error: &RequestError) {
        self.recipients.into_iter().for_each(|recipients| fail(recipients, error));
        self.reads.fail(error.clone());
        self.reads.deliver();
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
        (Recipients::Command(reply) | Recipients::Several(reply, _) | Recipients::Get(reply), value) => {
            send(reply, value)
        }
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
        Recipients::Command(reply) | Recipients::Several(reply, _) | Recipients::Get(reply) => send(reply),
        Recipients::Script { requests, .. } => requests.into_iter().for_each(|request| send(request.reply)),
    }
}
