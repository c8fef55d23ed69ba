//! What a caller asks of a node, and what it gets back.

use redis::{Arg, Cmd, Value};
use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::error::RequestResult;
use super::fetched::{Fetched, Read};
use super::script::ScriptCall;
use crate::base::CoarseInstant;

/// A read of this many bytes can hold up others, so it is sent apart from them.
const LARGE_REPLY: usize = 32 << 10;

/// A key's name in Redis.
pub(crate) type Name = SmallVec<[u8; 56]>;

/// Dropping it tells the caller that the node is unavailable.
pub(super) type Reply = oneshot::Sender<RequestResult<Answer>>;

#[derive(Clone)]
pub(crate) enum Operation {
    /// A key of the wrong type reads as missing.
    Get {
        name: Name,
        /// They are read in the same pipeline, from the same node.
        others: Vec<Name>,
        expected_bytes: usize,
    },
    Command(Cmd),
    Script(ScriptCall),
}

/// How a request joins the queue.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Priority {
    InOrder,
    /// Ahead of those that wait. For what keeps locks and local copies alive, which a long queue must not delay.
    Urgent,
}

pub(super) struct Request {
    pub operation: Operation,
    pub priority: Priority,
    /// The request follows an `ASK` redirection.
    pub is_asking: bool,
    pub queued_at: CoarseInstant,
    pub reply: Reply,
}

pub(crate) enum Answer {
    /// For a `Get`.
    Read(Read),
    Value(Value),
}

impl Operation {
    /// About how many bytes it sends or fetches.
    pub(super) fn bytes(&self) -> usize {
        match self {
            Self::Get { name, expected_bytes, .. } => name.len() + expected_bytes,
            Self::Command(command) => command_bytes(command),
            Self::Script(call) => call.bytes,
        }
    }

    pub(super) fn names_to_read(&self) -> impl Iterator<Item = &[u8]> {
        let (first, others) = match self {
            Self::Get { name, others, .. } => (Some(name), &others[..]),
            _ => (None, &[][..]),
        };
        first.into_iter().chain(others).map(|name| &name[..])
    }

    pub(super) fn is_reading(&self) -> bool {
        matches!(self, Self::Get { .. }) || matches!(self, Self::Script(call) if call.script.is_reading)
    }

    pub(super) fn is_large_read(&self) -> bool {
        matches!(self, Self::Get { expected_bytes: LARGE_REPLY.., .. })
    }
}

pub(super) fn command_bytes(command: &Cmd) -> usize {
    command.args_iter().map(|word| if let Arg::Simple(bytes) = word { bytes.len() } else { 0 }).sum()
}

impl From<Cmd> for Operation {
    fn from(command: Cmd) -> Self {
        Self::Command(command)
    }
}

impl From<ScriptCall> for Operation {
    fn from(call: ScriptCall) -> Self {
        Self::Script(call)
    }
}

impl Answer {
    pub fn into_value(self) -> Value {
        if let Self::Value(value) = self { value } else { Value::Nil }
    }

    pub fn into_read(self) -> Read {
        match self {
            Self::Read(read) => read,
            Self::Value(Value::BulkString(bytes)) => Read { value: Some(Fetched::Own(bytes)), tags: Vec::new() },
            Self::Value(_) => Read::default(),
        }
    }
}
