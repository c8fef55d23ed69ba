//! Who is calling, and the block and allow lists. The store holds the lists, and each process checks its copy.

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

use crate::base::{CoarseInstant, Error, ErrorKind, Tasks};
use crate::key::{Key, KeyBuilder, part};
use crate::store::{Field, SharedMap, Store};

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

    /// All addresses that one subscriber can use. In IPv6 that is a /64.
    pub(crate) fn widened(&self) -> Self {
        const SUBNET_BITS: u8 = 64;
        match self.0 {
            Identity::Network(IpNet::V6(network)) if network.prefix_len() > SUBNET_BITS => {
                Self(Identity::Network(IpNet::new_assert(network.addr().into(), SUBNET_BITS).trunc()))
            }
            _ => self.clone(),
        }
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
    /// The version that was last copied. Its lock keeps an older copy from replacing a newer.
    version: tokio::sync::Mutex<String>,
    first_use: Once,
    store: Store,
    tasks: Tasks,
}

#[derive(Default)]
struct Lists {
    entries: HashMap<Caller, (Listing, CoarseInstant)>,
    /// An address is looked up once for each of these.
    prefix_lengths: BTreeSet<u8>,
}

impl Lists {
    fn insert(&mut self, caller: Caller, listing: Listing, time: Duration) {
        if let Identity::Network(network) = caller.0 {
            self.prefix_lengths.insert(network.prefix_len());
        }
        self.entries.insert(caller, (listing, CoarseInstant::now() + time));
    }
}

impl CallerLists {
    pub fn new(store: Store, tasks: Tasks) -> Self {
        Self { copy: RwLock::default(), version: Default::default(), first_use: Once::new(), store, tasks }
    }

    pub fn listing(&self, caller: &Caller) -> Option<Listing> {
        let (lists, now) = (self.copy.read(), CoarseInstant::now());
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
        let (lists, now) = (self.copy.read(), CoarseInstant::now());
        let time_left =
            |until: CoarseInstant| if until == CoarseInstant::NEVER { Duration::MAX } else { until.since(now) };
        let live = lists.entries.iter().filter(|(_, (_, until))| now < *until);
        let mut all: Vec<_> =
            live.map(|(caller, &(listing, until))| (caller.clone(), listing, time_left(until))).collect();
        all.sort();
        all
    }

    /// Reads the lists now, and has the poller keep the copy current.
    pub fn keep_in_sync(self: &Arc<Self>) {
        let lists = Arc::clone(self);
        self.first_use.call_once(|| self.tasks.spawn_background(async move { drop(lists.refresh().await) }));
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.first_use.is_completed()
    }

    pub async fn refresh(&self) -> Result<(), Error> {
        let mut known = self.version.lock().await;
        let Some((version, fields)) = self.store.read_map(SharedMap::Callers, &known).await? else { return Ok(()) };
        let mut lists = Lists::default();
        for field in fields {
            match (field.name.parse(), field.text.as_str()) {
                (Ok(caller), "block") => lists.insert(caller, Listing::Blocked, field.ttl),
                (Ok(caller), "allow") => lists.insert(caller, Listing::Allowed, field.ttl),
                _ => {}
            }
        }
        *self.copy.write() = lists;
        *known = version;
        Ok(())
    }

    /// Lists a caller for a time, or with `None` removes it. Returns whether it was listed.
    pub async fn set(&self, caller: &Caller, listing: Option<(Listing, Duration)>) -> Result<bool, Error> {
        let (text, ttl) = match listing {
            Some((Listing::Blocked, time)) => ("block", time),
            Some((Listing::Allowed, time)) => ("allow", time),
            None => ("", Duration::MAX),
        };
        let field = Field { name: caller.to_string(), ttl, text: text.to_owned() };
        let was_listed = self.store.write_field(SharedMap::Callers, field).await?;
        self.refresh().await?;
        let capacity = SharedMap::Callers.capacity();
        was_listed.ok_or_else(|| {
            Error::new(ErrorKind::Full, format_args!("the lists are full: they hold {capacity} callers"))
        })
    }
}
