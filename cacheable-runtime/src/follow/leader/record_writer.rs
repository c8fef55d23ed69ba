//! Writing the record. Each write replaces exactly the one before, so a deposed leader or a server that has lost writes
//! ends the term. The next one replays from the oldest copy.

use std::collections::BTreeMap;

use super::{FollowError, FollowResult};
use crate::follow::record::{Answer, Answers, Reading, Record};
use crate::store::{RecordCopy, RecordPart, Store};

/// The server keeps this much of the past, up to twice as much, for a replay after a failover of Redis.
const REPLAY_MILLIS: u64 = 10_000;

pub(super) struct RecordWriter {
    store: Store,
    connections: u32,
    copies: Vec<RecordCopy>,
    /// For each copy, on its server's clock.
    complete_at: Vec<u64>,
    pub record: Record,
    answers_version: String,
}

/// A moment on the clock of each primary.
pub(super) struct Moment(Vec<u64>);

impl Moment {
    /// On the clock that is furthest ahead.
    pub fn latest(&self) -> u64 {
        self.0.iter().copied().max().unwrap_or(0)
    }
}

impl RecordWriter {
    /// Its record is the default one if the store has none that can be trusted.
    pub async fn open(store: &Store) -> FollowResult<(Self, Answers)> {
        let connections = store.connections();
        let copies = store.read_record(RecordPart::Changes("")).await?;
        let Reading { record, lag, answers } = Reading::of(&copies).unwrap_or_default();
        let complete_at = copies.iter().map(|copy| copy.now.saturating_sub(crate::base::time::millis(lag))).collect();
        let writer =
            Self { store: store.clone(), connections, copies, complete_at, record, answers_version: String::new() };
        Ok((writer, answers.unwrap_or_default()))
    }

    /// For a roster without tokens, so that nothing before `position` matters.
    pub fn start_afresh(&mut self, source: String, position: u64) {
        let epoch = crate::base::random::nonce();
        self.record = Record { epoch, source, position, acknowledged: position, ..Record::default() };
        self.complete_at = self.copies.iter().map(|copy| copy.now).collect();
    }

    /// A moment that has passed.
    pub async fn now(&self) -> FollowResult<Moment> {
        let copies = self.store.read_record(RecordPart::Head).await?;
        let is_unchanged = copies.iter().map(RecordCopy::version).eq(self.copies.iter().map(RecordCopy::version));
        if is_unchanged { Ok(Moment(copies.iter().map(|copy| copy.now).collect())) } else { Err(changed()) }
    }

    /// Every commit before the moment has been evicted.
    pub fn complete_until(&mut self, Moment(times): Moment) {
        let now = times.first().copied().unwrap_or(0);
        let (milestone, reached_at) = self.record.milestone;
        if now.abs_diff(reached_at) >= REPLAY_MILLIS {
            self.record.acknowledged = self.record.acknowledged.max(milestone);
            self.record.milestone = (self.record.position, now);
        }
        self.complete_at = times;
    }

    /// Without `answers`, those of the last write stay.
    pub async fn write(&mut self, answers: Option<BTreeMap<&str, &Answer>>) -> FollowResult<()> {
        // Evictions that the old server confirmed may be missing on a new one, whose copy is still the last that was written.
        if self.store.connections() != self.connections {
            return Err(FollowError::failed("a connection to Redis was replaced"));
        }
        self.record.serial += 1;
        if answers.is_some() {
            self.answers_version = crate::base::random::token();
        }
        let tail = answers.and_then(|answers| serde_json::to_vec(&answers).ok()).unwrap_or_default();
        let encode = |at: u64| [&self.record.encode_head(at, &self.answers_version)[..], &tail].concat();
        let changes = self.copies.iter().zip(&self.complete_at).map(|(copy, &at)| (copy, encode(at))).collect();
        self.copies = self.store.replace_record(changes).await?.ok_or_else(changed)?;
        Ok(())
    }
}

fn changed() -> FollowError {
    FollowError::failed("the follower's record in Redis was lost or changed")
}
