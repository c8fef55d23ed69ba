//! What a caller asks of a node, and what it gets back.

use redis::{Cmd, Value};
use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::commands::Commands;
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
    Commands(Commands),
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
            Self::Commands(commands) => commands.bytes.len() + commands.expected_bytes,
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
        match self {
            Self::Get { .. } => true,
            Self::Commands(commands) => commands.is_reading,
            Self::Script(call) => call.script.is_reading,
        }
    }

    pub(super) fn is_large_read(&self) -> bool {
        matches!(self, Self::Get { expected_bytes: LARGE_REPLY.., .. })
    }
}

impl From<Cmd> for Operation {
    fn from(command: Cmd) -> Self {
        Self::Commands(command.into())
    }
}

impl From<Commands> for Operation {
    fn from(commands: Commands) -> Self {
        Self::Commands(commands)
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
