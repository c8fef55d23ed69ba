//! The names of keys and channels. `docs/internals/format.md` lists them.

use crate::key::Key;
use crate::redis_client::Name;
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
            Part::Used => b"}:used",
            Part::Tenants => b"}:tenants",
            Part::Hold => return self.own("hold", key.as_str(), ""),
            Part::TenantsHold => return self.own("hold", key.as_str(), ":tenants"),
            Part::SharedLag => return self.own("lag", key.as_str(), ":shared"),
            Part::Lag => return self.own("lag", key.as_str(), ""),
            Part::Lease => return self.own("lock", key.as_str(), ""),
            Part::Counter => return self.own("lock", key.as_str(), ":count"),
        };
        joined([self.prefix.as_bytes(), b":{", key.as_bytes(), suffix])
    }

    pub fn of_tag(&self, tag: &Key) -> Name {
        let (hidden, subject) = tag.split_hidden();
        self.of(&subject, Part::of_tag(hidden).0)
    }

    /// A key that is no entry, and that `clear` leaves alone. No prefix can hold a `#`.
    pub fn own(&self, kind: &str, name: &str, suffix: &str) -> Name {
        joined([&self.prefix, ":#", kind, ":{", name, "}", suffix].map(str::as_bytes))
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

#[inline(always)]
fn joined<const N: usize>(pieces: [&[u8]; N]) -> Name {
    let mut name = Name::from_elem(0, pieces.iter().map(|piece| piece.len()).sum());
    let mut rest = &mut name[..];
    for piece in pieces {
        let (room, after) = rest.split_at_mut(piece.len());
        room.copy_from_slice(piece);
        rest = after;
    }
    name
}
