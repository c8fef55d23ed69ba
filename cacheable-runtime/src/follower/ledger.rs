//! Writing the record. Each write replaces exactly the one before, so a deposed leader or a server that has lost writes
//! ends the session. The next one replays from the oldest copy.

use super::Problem;
use crate::dependency::Record;
use crate::store::{RecordCopy, Store};

/// The server keeps this much of the past, up to twice as much, for a replay after a failover of Redis.
const REPLAY_MILLIS: u64 = 10_000;

pub(super) struct Ledger {
    store: Store,
    connections: u32,
    copies: Vec<RecordCopy>,
    /// For each copy, on its server's clock.
    complete_at: Vec<u64>,
    pub record: Record,
}

/// A moment on the clock of each primary.
pub(super) struct Moment(Vec<u64>);

impl Ledger {
    /// Its record is the default one if the store has none that can be trusted.
    pub async fn open(store: &Store) -> Result<Self, Problem> {
        let connections = store.connections();
        let copies = store.read_record().await?;
        let (record, lag) = Record::oldest_of(&copies).unwrap_or_default();
        let complete_at = copies.iter().map(|copy| copy.now.saturating_sub(crate::time::millis(lag))).collect();
        Ok(Self { store: store.clone(), connections, copies, complete_at, record })
    }

    /// Gives up every token, so that nothing before `position` matters.
    pub fn start_afresh(&mut self, source: String, position: u64) {
        self.record =
            Record { epoch: crate::random::nonce(), source, position, acknowledged: position, ..Record::default() };
        self.complete_at = self.copies.iter().map(|copy| copy.now).collect();
    }

    /// A moment that has passed.
    pub async fn now(&self) -> Result<Moment, Problem> {
        let copies = self.store.read_record().await?;
        let is_unchanged = copies.iter().map(|copy| &copy.bytes).eq(self.copies.iter().map(|copy| &copy.bytes));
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

    pub async fn write(&mut self) -> Result<(), Problem> {
        // Evictions that the old server confirmed may be missing on a new one, whose copy is still the last that was written.
        if self.store.connections() != self.connections {
            return Err(Problem::failed("a connection to Redis was replaced"));
        }
        self.record.serial += 1;
        let changes =
            self.copies.iter().zip(&self.complete_at).map(|(copy, &at)| (copy, self.record.encode(at))).collect();
        self.copies = self.store.replace_record(changes).await?.ok_or_else(changed)?;
        Ok(())
    }
}

fn changed() -> Problem {
    Problem::failed("the follower's record in Redis was lost or changed")
}
