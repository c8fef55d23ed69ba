//! What transactions have done to the dependencies. Memory stays bounded, however large or many they are.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

/// Past this many tags in one transaction, a dependency gets a new token instead.
const MAX_TAGS_OF_TRANSACTION: usize = 10_000;
/// If this many tags wait, the follower is behind, and the dependency with the most gets a new token instead. The stream is
/// not read while this many transactions wait.
const FULL_BATCH: usize = 10_000;
/// The same for the text of the tags' values.
const MAX_BYTES: usize = 4 << 20;
/// For this long, each further change gives such a dependency a new token too. Its tags would only hold up the others again.
const FLOOD_TIME: Duration = Duration::from_secs(2);

pub type DependencyId = u32;
/// The values of a dependency's columns in one row.
pub type Values = Vec<Option<String>>;

/// What whole transactions have done.
#[derive(Default)]
pub struct Batch {
    pub transactions: Vec<u32>,
    /// Where the last of them ends in the stream.
    pub end: u64,
    /// The content of each of our own messages, such as beats.
    pub messages: BTreeSet<Vec<u8>>,
    pub(super) effects: BTreeMap<DependencyId, Effect>,
    bytes: usize,
}

pub(super) enum Effect {
    /// For a dependency with a filter, only those that may be new to the table.
    Rows(BTreeSet<Values>),
    /// Any row may have changed.
    All,
}

/// Between the reading of the stream and the leader.
#[derive(Default)]
pub struct Feed {
    batch: Mutex<Batch>,
    flooded_until: Mutex<BTreeMap<DependencyId, Instant>>,
    was_filled: Notify,
    was_taken: Notify,
}

impl Effect {
    pub fn tags(&self) -> usize {
        if let Self::Rows(rows) = self { rows.len() } else { 0 }
    }
}

fn bytes_of(values: &Values) -> usize {
    values.iter().flatten().map(String::len).sum()
}

impl Batch {
    fn add_row(&mut self, id: DependencyId, values: Values) {
        if let Effect::Rows(rows) = self.effects.entry(id).or_insert_with(|| Effect::Rows(BTreeSet::new())) {
            let bytes = bytes_of(&values);
            self.bytes += if rows.insert(values) { bytes } else { 0 };
        }
    }

    pub fn evict_all(&mut self, id: DependencyId) {
        if let Some(Effect::Rows(rows)) = self.effects.insert(id, Effect::All) {
            self.bytes -= rows.iter().map(bytes_of).sum::<usize>();
        }
    }

    /// The dependency with the most tags, if there are too many in all.
    fn overflowing(&self) -> Option<DependencyId> {
        let is_full = self.effects.values().map(Effect::tags).sum::<usize>() >= FULL_BATCH || self.bytes >= MAX_BYTES;
        self.effects.iter().filter(|_| is_full).max_by_key(|(_, effect)| effect.tags()).map(|(&id, _)| id)
    }

    fn append(&mut self, later: Self) {
        self.transactions.extend(later.transactions);
        self.messages.extend(later.messages);
        self.end = later.end;
        for (id, effect) in later.effects {
            match effect {
                Effect::Rows(rows) => rows.into_iter().for_each(|values| self.add_row(id, values)),
                Effect::All => self.evict_all(id),
            }
        }
    }

    /// For one transaction. `rows` gives the dependency's values before and after a change, or `None` if they are not known.
    pub fn add_change(&mut self, id: DependencyId, rows: impl FnOnce() -> Option<[Option<Values>; 2]>) {
        let effect = self.effects.get(&id);
        let has_room = effect.map_or(0, Effect::tags) < MAX_TAGS_OF_TRANSACTION && self.bytes < MAX_BYTES;
        match (has_room && !matches!(effect, Some(Effect::All))).then(rows).flatten() {
            Some(rows) => rows.into_iter().flatten().for_each(|values| self.add_row(id, values)),
            None => self.evict_all(id),
        }
    }
}

impl Feed {
    /// Takes one transaction that has committed.
    pub async fn push(&self, mut transaction: Batch) {
        while self.batch.lock().transactions.len() >= FULL_BATCH {
            self.was_taken.notified().await;
        }
        let (mut batch, mut flooded_until) = (self.batch.lock(), self.flooded_until.lock());
        flooded_until.retain(|_, until| Instant::now() < *until);
        for id in flooded_until.keys() {
            if transaction.effects.contains_key(id) {
                transaction.evict_all(*id);
            }
        }
        let is_behind = !batch.effects.is_empty();
        batch.append(transaction);
        while is_behind && let Some(id) = batch.overflowing() {
            batch.evict_all(id);
            flooded_until.insert(id, Instant::now() + FLOOD_TIME);
        }
        self.was_filled.notify_one();
    }

    /// All that has been committed since the last call. It is safe to cancel.
    pub async fn take(&self) -> Batch {
        while self.batch.lock().transactions.is_empty() {
            self.was_filled.notified().await;
        }
        self.was_taken.notify_one();
        std::mem::take(&mut *self.batch.lock())
    }
}
