//! The follower's record: how far it has got, and what it follows. Each Redis primary has a copy, written after the
//! evictions that it speaks of. So a server that has lost evictions has an old copy too.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::store::RecordCopy;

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
    /// The server may forget the WAL up to here.
    pub acknowledged: u64,
    /// The next position to acknowledge, and when it was reached.
    pub milestone: (u64, u64),
    pub retained_bytes: u64,
    /// By the dependency's name.
    pub answers: BTreeMap<String, Answer>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Answer {
    /// Of the table's entries in the catalog.
    pub fingerprint: u64,
    pub state: State,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum State {
    Starting,
    /// With its token.
    Followed(u64),
    /// With the reason.
    Refused(String),
}

impl Record {
    /// The oldest of the copies, and how long ago all commits had been evicted. `None` unless all are of one epoch.
    pub fn oldest_of(copies: &[RecordCopy]) -> Option<(Self, Duration)> {
        let all: Vec<(u64, Self)> = copies.iter().map(|copy| Self::decode(&copy.bytes)).collect::<Option<_>>()?;
        let lags = copies.iter().zip(&all).map(|(copy, (complete_at, _))| copy.now.saturating_sub(*complete_at));
        let lag = Duration::from_millis(lags.max()?);
        let (_, oldest) = all.iter().min_by_key(|(_, record)| record.serial)?;
        all.iter().all(|(_, record)| record.epoch == oldest.epoch).then(|| (oldest.clone(), lag))
    }

    /// Gives the time with it.
    pub fn decode(bytes: &[u8]) -> Option<(u64, Self)> {
        serde_json::from_slice(bytes.get(RecordCopy::VERSION_BYTES..)?).ok()
    }

    /// Every commit before `complete_at`, on the clock of the copy's server, has been evicted.
    #[cfg(feature = "postgres")]
    pub fn encode(&self, complete_at: u64) -> Vec<u8> {
        [crate::random::token().into_bytes(), serde_json::to_vec(&(complete_at, self)).unwrap_or_default()].concat()
    }
}
