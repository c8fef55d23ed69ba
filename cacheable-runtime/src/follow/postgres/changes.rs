//! From the stream's messages to batches of tags. Memory stays bounded, however large a transaction is.

use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::FollowError;
use super::control::MESSAGE_PREFIX;
use super::pgoutput::{self, Column, Message, Row, RowChange, Value};
use super::replication::Frames;
use super::wire::malformed;
use crate::follow::dependency::Dependency;

/// Past this many tags in one transaction, a dependency gets a new token instead.
const MAX_TAGS_OF_TRANSACTION: usize = 10_000;
/// If this many tags wait, the follower is behind, and the dependency with the most gets a new token instead. The stream is
/// not read while this many transactions wait.
const FULL_BATCH: usize = 10_000;
/// The same for the text of the tags' values.
const MAX_BYTES: usize = 4 << 20;
/// For this long, each further change gives such a dependency a new token too. Its tags would only hold up the others again.
const FLOOD_TIME: Duration = Duration::from_secs(2);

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
    /// For a dependency with a filter, only those that may be new to the table.
    Rows(HashSet<Values>),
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

impl Effect {
    fn tags(&self) -> usize {
        if let Self::Rows(rows) = self { rows.len() } else { 0 }
    }
}

fn bytes_of(values: &Values) -> usize {
    values.iter().flatten().map(String::len).sum()
}

impl Batch {
    fn add_row(&mut self, id: DependencyId, values: Values) {
        if let Effect::Rows(rows) = self.effects.entry(id).or_insert_with(|| Effect::Rows(HashSet::default())) {
            let bytes = bytes_of(&values);
            self.bytes += if rows.insert(values) { bytes } else { 0 };
        }
    }

    fn evict_all(&mut self, id: DependencyId) {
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

    fn add_change(&mut self, id: DependencyId, dependency: &Dependency, columns: &[Column], change: &RowChange<'_>) {
        let effect = self.effects.get(&id);
        if matches!(effect, Some(Effect::All)) || leaves_selection_alone(dependency, columns, change) {
            return;
        }
        let has_room = effect.map_or(0, Effect::tags) < MAX_TAGS_OF_TRANSACTION && self.bytes < MAX_BYTES;
        match affected(dependency, columns, change) {
            Some(rows) if has_room => rows.into_iter().flatten().for_each(|values| self.add_row(id, values)),
            _ => self.evict_all(id),
        }
    }
}

fn place_of(name: &str, columns: &[Column]) -> Option<usize> {
    columns.iter().position(|column| column.name == name)
}

/// Whether the message shows that an update has changed none of the columns that the dependency reads.
fn leaves_selection_alone(dependency: &Dependency, columns: &[Column], change: &RowChange<'_>) -> bool {
    let RowChange::Update { old, new } = change else { return false };
    let is_unchanged = |name: &String| {
        place_of(name, columns).is_some_and(|place| match (old.as_ref().unwrap_or(new).get(place), new.get(place)) {
            (_, Some(Value::Unchanged)) => true,
            (before, after) => columns[place].is_identity && before == after,
        })
    };
    let compared = dependency.columns.iter().map(|(name, _)| name);
    !dependency.selected.is_empty() && dependency.selected.iter().chain(compared).all(is_unchanged)
}

/// The dependency's values before and after. `None` if the message does not hold those that it needs.
fn affected(dependency: &Dependency, columns: &[Column], change: &RowChange<'_>) -> Option<[Option<Values>; 2]> {
    let places: Vec<usize> =
        dependency.columns.iter().map(|(name, _)| place_of(name, columns)).collect::<Option<_>>()?;
    let values = |row: &Row<'_>, earlier: &Row<'_>| {
        let value =
            |&place: &usize| match row.get(place).filter(|value| **value != Value::Unchanged).or(earlier.get(place))? {
                Value::Null => Some(None),
                Value::Text(text) => Some(Some(String::from_utf8_lossy(text).into_owned())),
                Value::Unchanged => None,
            };
        places.iter().map(value).collect::<Option<Values>>()
    };
    let has_old = places.iter().all(|&place| columns[place].is_identity);
    Some(match (change, dependency.filter.is_some()) {
        (RowChange::Insert { new }, _) => [None, Some(values(new, new)?)],
        (RowChange::Update { old, new }, true) => {
            let old = old.as_ref().unwrap_or(new);
            [None, values(new, new).filter(|new| !has_old || values(old, old).as_ref() != Some(new))]
        }
        (RowChange::Delete { .. }, true) => [None, None],
        _ if !has_old => return None,
        (RowChange::Update { old, new }, false) => {
            let old = old.as_ref().unwrap_or(new);
            [Some(values(old, old)?), Some(values(new, old)?)]
        }
        (RowChange::Delete { old }, false) => [Some(values(old, old)?), None],
    })
}

impl Feed {
    /// Reads the stream until it fails.
    pub async fn fill(&self, frames: &mut Frames) -> Result<std::convert::Infallible, FollowError> {
        let mut relations: HashMap<u32, Vec<Column>> = HashMap::default();
        let mut open = Batch::default();
        let mut plan = Arc::default();
        let mut flooded_until: HashMap<DependencyId, Instant> = HashMap::default();
        loop {
            let bytes = frames.next_change().await?;
            match pgoutput::decode(&bytes).ok_or_else(malformed)? {
                Message::Begin { transaction } => {
                    plan = Arc::clone(&self.plan.lock());
                    open.transactions.push(transaction);
                    flooded_until.retain(|_, until| Instant::now() < *until);
                }
                Message::Relation { table, columns } => drop(relations.insert(table, columns)),
                Message::Row { table, change } => {
                    let columns = relations.get(&table).ok_or_else(malformed)?;
                    for (id, dependency) in plan.get(&table).into_iter().flatten() {
                        if flooded_until.contains_key(id) && !leaves_selection_alone(dependency, columns, &change) {
                            open.evict_all(*id);
                        } else {
                            open.add_change(*id, dependency, columns, &change);
                        }
                    }
                }
                Message::Truncate { tables } => {
                    let ids = tables.iter().filter_map(|table| plan.get(table)).flatten();
                    ids.for_each(|(id, _)| open.evict_all(*id));
                }
                // One outside a transaction is not ours.
                Message::Emitted { prefix, content }
                    if prefix == MESSAGE_PREFIX.as_bytes() && !open.transactions.is_empty() =>
                {
                    open.messages.insert(content[..content.len().min(32)].to_vec());
                }
                Message::Commit { end } => {
                    let flooded = self.push(Batch { end, ..std::mem::take(&mut open) }).await;
                    flooded_until.extend(flooded.into_iter().map(|id| (id, Instant::now() + FLOOD_TIME)));
                }
                Message::Emitted { .. } | Message::Other => {}
            }
            tokio::task::consume_budget().await;
        }
    }

    /// Gives the dependencies that the follower has fallen behind on.
    async fn push(&self, transaction: Batch) -> Vec<DependencyId> {
        while self.batch.lock().transactions.len() >= FULL_BATCH {
            self.was_taken.notified().await;
        }
        let (mut batch, mut flooded) = (self.batch.lock(), Vec::new());
        let is_behind = !batch.effects.is_empty();
        batch.append(transaction);
        while let Some(id) = batch.overflowing().filter(|_| is_behind) {
            batch.evict_all(id);
            flooded.push(id);
        }
        self.was_filled.notify_one();
        flooded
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
