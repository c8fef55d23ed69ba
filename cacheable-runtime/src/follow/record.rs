//! The follower's record: how far it has got, and what it follows. Each Redis primary has a copy, written after the
//! evictions that it speaks of. So a server that has lost evictions has an old copy too.
//!
//! A copy is a head of fixed size, and then the answers. Most reads and writes touch only the head.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::store::RecordCopy;

const VERSION_BYTES: usize = RecordCopy::VERSION_BYTES;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Record {
    /// It changes whenever the follower starts afresh.
    pub epoch: u64,
    /// It rises with each write.
    pub serial: u64,
    /// The run of the server and the publication that `position` belongs to.
    pub source: String,
    /// Every commit up to this point in the WAL has been evicted.
    pub position: u64,
    /// The highest id among those commits.
    pub newest_transaction: Option<u32>,
    /// The server may forget the WAL up to here.
    pub acknowledged: u64,
    /// The next position to acknowledge, and when it was reached.
    pub milestone: (u64, u64),
    pub retained_bytes: u64,
    /// A stamp of what is published, and a transaction that began after that was so.
    pub published: (u64, u64),
    /// Another database of the server has been in use.
    pub has_neighbours: bool,
    pub servers: Servers,
}

/// Where queries can see the followed database, beside its primary.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Servers {
    /// The primary and all its replicas share it. `None` if the server does not tell it.
    pub cluster: Option<i64>,
    /// The replicas that evictions wait for, each as the [`stamp`](Self::stamp) of its run.
    pub replicas: Vec<u32>,
}

#[cfg(feature = "postgres")]
impl Servers {
    /// The head has no room for more.
    pub const MAX_REPLICAS: usize = 32;

    pub fn stamp(run: &str) -> u32 {
        xxhash_rust::xxh3::xxh3_64(run.as_bytes()) as u32
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
pub(crate) struct Answers {
    /// It is new with each change.
    #[serde(skip)]
    pub version: String,
    /// By the dependency's name.
    #[serde(rename = "answers")]
    pub by_name: BTreeMap<String, Answer>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Answer {
    /// Of the table's entries in the catalog.
    pub fingerprint: u64,
    pub state: State,
    /// When it got its token, on Redis's clock.
    #[serde(default)]
    pub issued_at: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum State {
    Starting,
    /// For the open transactions that this describes.
    Waiting(String),
    /// With its token.
    #[serde(rename = "hashed")]
    Followed(u64),
    /// With a token from d5db1f5. It lasts until the table first changes, since evicting its tags would reveal the values.
    #[serde(rename = "followed")]
    Unhashed(u64),
    /// With the reason.
    Refused(String),
}

/// What the oldest of the copies says.
#[derive(Default)]
pub(crate) struct Reading {
    pub record: Record,
    /// How long ago all commits had been evicted.
    pub lag: Duration,
    /// `None` if only the head was read.
    pub answers: Option<Answers>,
}

impl State {
    pub fn token(&self) -> Option<u64> {
        match *self {
            Self::Followed(token) | Self::Unhashed(token) => Some(token),
            Self::Starting | Self::Waiting(_) | Self::Refused(_) => None,
        }
    }
}

impl Reading {
    /// `None` unless all are of one epoch.
    pub fn of(copies: &[RecordCopy]) -> Option<Self> {
        let all: Vec<(u64, Record)> = copies.iter().map(|copy| decode_head(&copy.bytes)).collect::<Option<_>>()?;
        let lags = copies.iter().zip(&all).map(|(copy, (complete_at, _))| copy.now.saturating_sub(*complete_at));
        let lag = Duration::from_millis(lags.max()?);
        let (copy, (_, oldest)) = copies.iter().zip(&all).min_by_key(|(_, (_, record))| record.serial)?;
        if all.iter().any(|(_, record)| record.epoch != oldest.epoch) {
            return None;
        }
        let answers = match as_one_document(&copy.bytes) {
            Some(json) => Some(serde_json::from_slice::<(u64, Answers)>(json).ok()?.1),
            None if copy.bytes.len() == RecordCopy::HEAD_BYTES => None,
            None => Some(Answers {
                version: String::from_utf8_lossy(copy.answers_version()).into_owned(),
                by_name: serde_json::from_slice(copy.bytes.get(RecordCopy::HEAD_BYTES..)?).ok()?,
            }),
        };
        Some(Self { record: oldest.clone(), lag, answers })
    }
}

/// d5db1f5 wrote the answers inside the record.
fn as_one_document(bytes: &[u8]) -> Option<&[u8]> {
    bytes.get(VERSION_BYTES..).filter(|json| json.starts_with(b"["))
}

fn decode_head(bytes: &[u8]) -> Option<(u64, Record)> {
    serde_json::from_slice(as_one_document(bytes).or(bytes.get(2 * VERSION_BYTES..RecordCopy::HEAD_BYTES))?).ok()
}

impl Record {
    /// Of the server.
    pub fn run(&self) -> &str {
        self.source.rsplit_once(' ').map_or("", |(run, _publication)| run)
    }

    /// Whether this transaction, or one that began after it, has been evicted. Ids wrap around.
    pub fn has_reached(&self, transaction: u32) -> bool {
        self.newest_transaction.is_some_and(|newest| newest.wrapping_sub(transaction).cast_signed() >= 0)
    }

    /// Every commit before `complete_at`, on the clock of the copy's server, has been evicted.
    pub fn encode_head(&self, complete_at: u64, answers_version: &str) -> Vec<u8> {
        let json = serde_json::to_string(&(complete_at, self)).unwrap_or_default();
        let mut head = format!("{}{answers_version}{json}", crate::base::random::token()).into_bytes();
        head.resize(RecordCopy::HEAD_BYTES, b' ');
        head
    }
}
