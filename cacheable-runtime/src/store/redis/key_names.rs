//! The names of keys and channels. `docs/format.md` lists them.

use super::client::Name;
use crate::key::Key;
use crate::store::types::Part;

/// On Cluster, each of this many equal ranges of slots has a channel.
pub(super) const RANGES: usize = 128;

pub(super) struct KeyNames {
    pub prefix: String,
    /// Carries the database's number, because channels ignore it.
    pub events: String,
}

impl KeyNames {
    pub fn new(prefix: &str, database: i64) -> Self {
        Self { prefix: prefix.to_owned(), events: format!("{prefix}:#events:{database}") }
    }

    pub fn of(&self, key: &Key, part: Part) -> Name {
        let suffix: &[u8] = match part {
            Part::Value => b"}",
            Part::Backup => b"}:backup",
            Part::Lock => b"}:lock",
            Part::Tag => b"}:tag",
            Part::Fence => b"}:fence",
            Part::Lag => return self.own("lag", key.as_str(), ""),
            Part::Lease => return self.own("lock", key.as_str(), ""),
            Part::Counter => return self.own("lock", key.as_str(), ":count"),
        };
        let pieces = [self.prefix.as_bytes(), b":{", key.as_bytes(), suffix];
        let mut name = Name::from_elem(0, pieces.iter().map(|piece| piece.len()).sum());
        let mut rest = &mut name[..];
        for piece in pieces {
            let (room, after) = rest.split_at_mut(piece.len());
            room.copy_from_slice(piece);
            rest = after;
        }
        name
    }

    /// A key that is no entry, and that `clear` leaves alone. No prefix can hold a `#`.
    pub fn own(&self, kind: &str, name: &str, suffix: &str) -> Name {
        Name::from_vec(format!("{}:#{kind}:{{{name}}}{suffix}", self.prefix).into_bytes())
    }

    pub fn pattern(&self, suffix: &str) -> String {
        format!("{}:{{*{suffix}", self.prefix)
    }

    pub fn probe_prefix(&self) -> String {
        format!("{}:#probe:", self.prefix)
    }

    pub fn range_events(&self, range: usize) -> String {
        format!("{}:{range}", self.events)
    }

    pub fn heartbeat(&self, origin: &str) -> String {
        format!("{}:#heartbeat:{origin}", self.prefix)
    }
}
