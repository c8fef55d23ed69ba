//! From the stream's messages to batches of tags. Memory stays bounded, however large a transaction is.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Problem;
use super::control::MESSAGE_PREFIX;
use super::pgoutput::{self, Column, Message, Row, RowChange, Value};
use super::replication::{Frames, malformed};
use crate::dependency::Dependency;

/// Past this many tags in one transaction, a dependency gets a new token instead.
const MAX_TAGS_OF_TRANSACTION: usize = 10_000;
/// The stream is not read while a batch with this many tags or transactions waits.
const FULL_BATCH: usize = 10_000;
/// The same for the text of their values.
const MAX_BYTES: usize = 4 << 20;

pub(super) type DependencyId = u32;
/// The dependencies on each table that has rows of its own.
pub(super) type Plan = HashMap<u32, Vec<(DependencyId, Arc<Dependency>)>>;

/// The values of a dependency's columns in one row.
pub(super) type Values = Vec<Option<String>>;

/// What whole transactions have done.
#[derive(Default)]
pub(super) struct Batch {
    pub transactions: Vec<u32>,
    /// Where the last of them ends in the WAL.
    pub end: u64,
    pub effects: HashMap<DependencyId, Effect>,
    /// The content of each of our own messages, such as heartbeats.
    pub messages: HashSet<Vec<u8>>,
    bytes: usize,
}

pub(super) enum Effect {
    /// For each: whether it may be new to the table.
    Rows(HashMap<Values, bool>),
    /// Any row may have changed.
    All,
}

/// Between the reading of the stream and the session.
#[derive(Default)]
pub(super) struct Feed {
    pub plan: Mutex<Arc<Plan>>,
    batch: Mutex<Batch>,
    was_filled: Notify,
    was_taken: Notify,
}

impl Batch {
    fn add_row(&mut self, id: DependencyId, values: Values, is_new: bool) {
        if let Effect::Rows(rows) = self.effects.entry(id).or_insert_with(|| Effect::Rows(HashMap::default())) {
            if !rows.contains_key(&values) {
                self.bytes += values.iter().flatten().map(String::len).sum::<usize>();
            }
            *rows.entry(values).or_default() |= is_new;
        }
    }

    fn tags_of(&self, id: DependencyId) -> usize {
        if let Some(Effect::Rows(rows)) = self.effects.get(&id) { rows.len() } else { 0 }
    }

    fn is_full(&self) -> bool {
        let tags: usize = self.effects.keys().map(|&id| self.tags_of(id)).sum();
        tags.max(self.transactions.len()) >= FULL_BATCH || self.bytes >= MAX_BYTES
    }

    fn append(&mut self, later: Self) {
        self.transactions.extend(later.transactions);
        self.messages.extend(later.messages);
        self.end = later.end;
        for (id, effect) in later.effects {
            match effect {
                Effect::Rows(rows) => rows.into_iter().for_each(|(values, is_new)| self.add_row(id, values, is_new)),
                Effect::All => drop(self.effects.insert(id, Effect::All)),
            }
        }
    }

    fn add_change(&mut self, id: DependencyId, dependency: &Dependency, columns: &[Column], change: &RowChange<'_>) {
        if matches!(self.effects.get(&id), Some(Effect::All)) {
            return;
        }
        let has_room = self.tags_of(id) < MAX_TAGS_OF_TRANSACTION && self.bytes < MAX_BYTES;
        let Some([old, new]) = old_and_new(dependency, columns, change).filter(|_| has_room) else {
            self.effects.insert(id, Effect::All);
            return;
        };
        let is_new = new != old;
        old.into_iter().for_each(|values| self.add_row(id, values, false));
        new.into_iter().for_each(|values| self.add_row(id, values, is_new));
    }
}

/// The dependency's values before and after. `None` if the message does not hold them.
fn old_and_new(dependency: &Dependency, columns: &[Column], change: &RowChange<'_>) -> Option<[Option<Values>; 2]> {
    let place = |(name, _): &(String, _)| columns.iter().position(|column| column.name == *name);
    let places: Vec<usize> = dependency.columns.iter().map(place).collect::<Option<_>>()?;
    let values = |row: &Row<'_>, earlier: &Row<'_>| {
        let value =
            |&place: &usize| match row.get(place).filter(|value| **value != Value::Unchanged).or(earlier.get(place))? {
                Value::Null => Some(None),
                Value::Text(text) => Some(Some(String::from_utf8_lossy(text).into_owned())),
                Value::Unchanged => None,
            };
        places.iter().map(value).collect::<Option<Values>>()
    };
    Some(match change {
        RowChange::Insert { new } => [None, Some(values(new, new)?)],
        _ if !places.iter().all(|&place| columns[place].is_identity) => return None,
        RowChange::Update { old, new } => {
            let old = old.as_ref().unwrap_or(new);
            [Some(values(old, old)?), Some(values(new, old)?)]
        }
        RowChange::Delete { old } => [Some(values(old, old)?), None],
    })
}

impl Feed {
    /// Reads the stream until it fails.
    pub async fn fill(&self, frames: &mut Frames) -> Result<std::convert::Infallible, Problem> {
        let mut relations: HashMap<u32, Vec<Column>> = HashMap::default();
        let mut open = Batch::default();
        let mut plan = Arc::default();
        loop {
            let bytes = frames.next_change().await?;
            match pgoutput::decode(&bytes).ok_or_else(malformed)? {
                Message::Begin { transaction } => {
                    plan = Arc::clone(&self.plan.lock());
                    open.transactions.push(transaction);
                }
                Message::Relation { table, columns } => drop(relations.insert(table, columns)),
                Message::Row { table, change } => {
                    let columns = relations.get(&table).ok_or_else(malformed)?;
                    for (id, dependency) in plan.get(&table).into_iter().flatten() {
                        open.add_change(*id, dependency, columns, &change);
                    }
                }
                Message::Truncate { tables } => {
                    let ids = tables.iter().filter_map(|table| plan.get(table)).flatten();
                    open.effects.extend(ids.map(|(id, _)| (*id, Effect::All)));
                }
                // One outside a transaction is not ours.
                Message::Emitted { prefix, content }
                    if prefix == MESSAGE_PREFIX.as_bytes() && !open.transactions.is_empty() =>
                {
                    open.messages.insert(content[..content.len().min(32)].to_vec());
                }
                Message::Commit { end } => self.push(Batch { end, ..std::mem::take(&mut open) }).await,
                Message::Emitted { .. } | Message::Other => {}
            }
            tokio::task::consume_budget().await;
        }
    }

    async fn push(&self, transaction: Batch) {
        while self.batch.lock().is_full() {
            self.was_taken.notified().await;
        }
        self.batch.lock().append(transaction);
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
