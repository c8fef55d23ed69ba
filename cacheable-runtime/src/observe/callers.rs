//! Who is calling, and the block and allow lists. Redis holds the lists, and each process checks its copy.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::sync::{Arc, Once};
use std::time::Duration;

use foldhash::HashMap;
use ipnet::IpNet;
use parking_lot::RwLock;
use serde::Serialize;

use crate::clock::Moment;
use crate::error::{Error, ErrorKind};
use crate::key::{Key, KeyBuilder, part};
use crate::redis::{Board, Note};
use crate::state::State;

const SYNC_INTERVAL: Duration = Duration::from_millis(250);

/// A name, an IP address or a range of addresses.
///
/// As text it is `10.0.0.7`, `10.0.0.0/8` or `name:alice`. Parsing also takes a bare `alice`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Caller(Identity);

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Identity {
    /// Escaped like a key's placeholder, and as bounded in length.
    Name(String),
    Network(IpNet),
}

impl Caller {
    /// A user, a tenant or an API key's id. It never counts as an address, whatever it looks like.
    pub fn named(name: &str) -> Self {
        let mut text = KeyBuilder::new();
        part(name).write(&mut text);
        Self(Identity::Name(text.finish().to_string()))
    }

    #[cfg(feature = "tower")]
    pub(crate) fn network(&self) -> Option<IpNet> {
        if let Identity::Network(network) = self.0 { Some(network) } else { None }
    }
}

impl From<IpAddr> for Caller {
    fn from(address: IpAddr) -> Self {
        // A dual-stack socket shows an IPv4 peer as `::ffff:a.b.c.d`.
        Self(Identity::Network(address.to_canonical().into()))
    }
}

impl FromStr for Caller {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        let is_like_address = |text: &str| {
            let host = text.split('/').next().unwrap_or_default();
            let is_made_of = |allowed: fn(char) -> bool| host.chars().all(allowed);
            (host.contains('.') && is_made_of(|c| c.is_ascii_digit() || ".*:".contains(c)))
                || (host.matches(':').count() > 1 && is_made_of(|c| c.is_ascii_hexdigit() || ".:[]".contains(c)))
        };
        let is_address = |text: &str| text.parse::<IpAddr>().is_ok() || text.parse::<IpNet>().is_ok();
        let is_separator = |c: char| c.is_whitespace() || matches!(c, ',' | ';');
        if let Some(escaped) = text.strip_prefix("name:").filter(|name| !name.is_empty()) {
            Ok(Self(Identity::Name(Key::verbatim(&escaped.replace(':', "%3A")).to_string())))
        } else if let Ok(address) = text.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(address.into())
        } else if let Ok(network) = text.parse::<IpNet>() {
            Ok(Self(Identity::Network(network.trunc())))
        } else if text.contains(is_separator) && text.split(is_separator).any(is_address) {
            let problem = format_args!(
                "{text:?} is a list of addresses: give one at a time; for a name, write `name:` before it"
            );
            Err(Error::setting("caller", problem))
        } else if text.is_empty() || text == "name:" || is_like_address(text) {
            let problem = format_args!(
                "{text:?} is not an address like 10.0.0.7 or a range like 10.0.0.0/8; for a name, write `name:` before it"
            );
            Err(Error::setting("caller", problem))
        } else {
            Ok(Self::named(text))
        }
    }
}

impl fmt::Display for Caller {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Identity::Name(name) => write!(formatter, "name:{name}"),
            Identity::Network(network) if network.prefix_len() == network.max_prefix_len() => {
                network.addr().fmt(formatter)
            }
            Identity::Network(network) => network.fmt(formatter),
        }
    }
}

/// The list that a caller is on. Where both apply, as to an address in two ranges, `Allowed` wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Listing {
    /// Refused by the guard.
    Blocked,
    /// Never refused, and never blocked automatically.
    Allowed,
}

pub(crate) struct CallerLists {
    copy: RwLock<Lists>,
    /// The stamp of the board that was last copied. Its lock keeps an older copy from replacing a newer.
    stamp: tokio::sync::Mutex<String>,
    follower: Once,
}

#[derive(Default)]
struct Lists {
    entries: HashMap<Caller, (Listing, Moment)>,
    /// An address is looked up once for each of these.
    prefix_lengths: BTreeSet<u8>,
}

impl Default for CallerLists {
    fn default() -> Self {
        Self { copy: RwLock::default(), stamp: tokio::sync::Mutex::default(), follower: Once::new() }
    }
}

impl Lists {
    fn insert(&mut self, caller: Caller, listing: Listing, time: Duration) {
        if let Identity::Network(network) = caller.0 {
            self.prefix_lengths.insert(network.prefix_len());
        }
        self.entries.insert(caller, (listing, Moment::now() + time));
    }
}

impl CallerLists {
    pub fn listing(&self, caller: &Caller) -> Option<Listing> {
        let (lists, now) = (self.copy.read(), Moment::now());
        let listed =
            |caller: &Caller| lists.entries.get(caller).filter(|(_, until)| now < *until).map(|(listing, _)| *listing);
        let Identity::Network(network) = caller.0 else { return listed(caller) };
        let ranges = lists
            .prefix_lengths
            .range(..=network.prefix_len())
            .filter_map(|&length| IpNet::new(network.addr(), length).ok());
        ranges.filter_map(|range| listed(&Caller(Identity::Network(range.trunc())))).max()
    }

    /// With the time that each has left.
    pub fn all(&self) -> Vec<(Caller, Listing, Duration)> {
        let (lists, now) = (self.copy.read(), Moment::now());
        let time_left = |until: Moment| if until == Moment::NEVER { Duration::MAX } else { until.since(now) };
        let live = lists.entries.iter().filter(|(_, (_, until))| now < *until);
        let mut all: Vec<_> =
            live.map(|(caller, &(listing, until))| (caller.clone(), listing, time_left(until))).collect();
        all.sort();
        all
    }
}

impl State {
    /// Keeps the copy current from now on. Without Redis, the last copy stands.
    pub(crate) fn follow_caller_lists(self: &Arc<Self>) {
        if self.redis.is_some() {
            self.callers.follower.call_once(|| {
                self.tasks.repeat(self, |state| async move {
                    let _ = state.copy_caller_lists().await;
                    Some(SYNC_INTERVAL)
                });
            });
        }
    }

    pub(crate) async fn copy_caller_lists(&self) -> Result<(), Error> {
        let Some(redis) = &self.redis else { return Ok(()) };
        let mut seen = self.callers.stamp.lock().await;
        if let Some((stamp, notes)) = redis.read_board(Board::Callers, &seen).await? {
            let mut lists = Lists::default();
            for note in notes {
                match (note.field.parse(), note.text.as_str()) {
                    (Ok(caller), "block") => lists.insert(caller, Listing::Blocked, note.time_left),
                    (Ok(caller), "allow") => lists.insert(caller, Listing::Allowed, note.time_left),
                    _ => {}
                }
            }
            (*self.callers.copy.write(), *seen) = (lists, stamp);
        }
        Ok(())
    }

    /// Lists a caller for a time, or with `None` removes it. Returns whether it was listed.
    pub(crate) async fn set_listing(
        &self,
        caller: &Caller,
        listing: Option<(Listing, Duration)>,
    ) -> Result<bool, Error> {
        let full = || {
            Error::new(
                ErrorKind::Setting,
                format_args!("the lists are full: they hold {} callers", Board::Callers.capacity()),
            )
        };
        let Some(redis) = &self.redis else {
            let mut lists = self.callers.copy.write();
            lists.entries.retain(|_, (_, until)| Moment::now() < *until);
            let was_listed = lists.entries.remove(caller).is_some();
            match listing {
                Some(_) if lists.entries.len() >= Board::Callers.capacity() => return Err(full()),
                Some((listing, time)) => lists.insert(caller.clone(), listing, time),
                None => {}
            }
            return Ok(was_listed);
        };
        let (text, time_left) = match listing {
            Some((Listing::Blocked, time)) => ("block", time),
            Some((Listing::Allowed, time)) => ("allow", time),
            None => ("", Duration::MAX),
        };
        let was_listed = redis
            .write_note(Board::Callers, &Note { field: caller.to_string(), time_left, text: text.to_owned() })
            .await?;
        self.copy_caller_lists().await?;
        was_listed.ok_or_else(full)
    }
}
