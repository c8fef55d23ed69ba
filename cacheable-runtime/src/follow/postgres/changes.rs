//! From the stream's messages to what each transaction has done to the dependencies.

use std::convert::Infallible;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::control::MESSAGE_PREFIX;
use super::pgoutput::{self, Column, Message, Row, RowChange, Value};
use super::replication::Frames;
use super::wire::malformed;
use crate::follow::dependency::Dependency;
use crate::follow::leader::FollowResult;
use crate::follow::leader::batch::{Batch, DependencyId, Feed, Values};

/// The dependencies on each table that has rows of its own.
pub(super) type Plan = HashMap<u32, Vec<(DependencyId, Arc<Dependency>)>>;

/// Reads the stream until it fails. A transaction goes by the plan that is `current` when it begins.
pub(super) async fn read(frames: &mut Frames, current: &Mutex<Arc<Plan>>, feed: &Feed) -> FollowResult<Infallible> {
    let mut relations: HashMap<u32, Vec<Column>> = HashMap::default();
    let (mut open, mut plan) = (Batch::default(), Arc::default());
    loop {
        let bytes = frames.next_change().await?;
        match pgoutput::decode(&bytes).ok_or_else(malformed)? {
            Message::Begin { transaction } => {
                plan = Arc::clone(&current.lock());
                open.transactions.push(transaction);
            }
            Message::Relation { table, columns } => drop(relations.insert(table, columns)),
            Message::Row { table, change } => {
                let columns = relations.get(&table).ok_or_else(malformed)?;
                for (id, dependency) in plan.get(&table).into_iter().flatten() {
                    if !leaves_selection_alone(dependency, columns, &change) {
                        open.add_change(*id, || affected(dependency, columns, &change));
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
                open.end = end;
                feed.push(std::mem::take(&mut open)).await;
            }
            Message::Emitted { .. } | Message::Other => {}
        }
        tokio::task::consume_budget().await;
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
