//! Which commands a server has that can take the place of a script. They are tried, since a version says little about a
//! proxy or another product.

use redis::Value;

use super::commands::Commands;
use super::error::RequestError;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum Dialect {
    ScriptsOnly,
    /// `SET … NX GET`, `PEXPIRE … GT`, and `PUBLISH` outside a script: Redis 7.0.
    Plain,
    /// Also `SET … IFEQ`: Valkey 8.1 and Redis 8.4.
    PlainWithIfEq,
}

impl Dialect {
    pub(super) const ALL: [Self; 3] = [Self::ScriptsOnly, Self::Plain, Self::PlainWithIfEq];

    /// `key` must be new. A Cluster has no proxy, and would carry the message to every node.
    pub(super) fn trial(key: &[u8], is_cluster: bool) -> Commands {
        let trial = Commands::default()
            .and(&[b"SET", key, b"a", b"NX", b"GET", b"PX", b"30000"])
            .and(&[b"SET", key, b"b", b"NX", b"GET", b"PX", b"30000"])
            .and(&[b"PEXPIRE", key, b"60000", b"GT"])
            .and(&[b"PEXPIRE", key, b"10000", b"GT"])
            .and(&[b"SET", key, b"c", b"IFEQ", b"b", b"PX", b"30000"])
            .and(&[b"SET", key, b"c", b"IFEQ", b"a", b"PX", b"30000"])
            .and(&[b"UNLINK", key]);
        if is_cluster { trial } else { trial.and(&[b"PUBLISH", key, b""]) }
    }

    /// From the answers to the trial. `None` if the key is not this node's, so that it must be made again.
    pub(super) fn of(answers: &[Value]) -> Option<Self> {
        use Value::{BulkString, Int, Nil, Okay, ServerError};
        let is_elsewhere = |error| !matches!(RequestError::of_server(error), RequestError::Refused(_));
        let publishes = |answer: &Value| match answer {
            ServerError(error) => error.code() == "NOPERM",
            answer => matches!(answer, Int(_)),
        };
        match answers {
            [ServerError(error), ..] if is_elsewhere(error) => None,
            [Nil, BulkString(first), Int(1), Int(0), other, same, Int(1), published @ ..]
                if first == b"a" && published.iter().all(publishes) =>
            {
                Some(if matches!((other, same), (Nil, Okay)) { Self::PlainWithIfEq } else { Self::Plain })
            }
            _ => Some(Self::ScriptsOnly),
        }
    }
}
