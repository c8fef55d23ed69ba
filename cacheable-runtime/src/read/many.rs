//! Many lookups whose misses one body loads.
//!
//! The body runs once, so every lock has to be held by then. That cannot deadlock, because keys are
//! taken in their order, and a batch that has to wait for one first lets go of all that come after it.

use futures_util::future::{BoxFuture, join_all};
use futures_util::stream::{FuturesUnordered, StreamExt};

use super::Lookup;
use super::contend::{Step, Waited};
use super::slots::{Need, Slots};
use crate::codec::Stored;
use crate::error::Overloaded;
use crate::redis::together;
use crate::subject::Loaded;

/// Lookups that go to Redis together. More would hold up other callers, and risk the time-out.
const CHUNK: usize = 1000;

/// A lookup, with its id's place in the batch.
pub(super) type Item = (usize, Box<Lookup>);

#[derive(Default)]
pub(super) struct Resolved {
    pub answers: Vec<(usize, Stored)>,
    pub to_load: Vec<Item>,
    pub slots: Slots,
}

pub(super) fn resolve(items: Vec<Item>) -> BoxFuture<'static, Result<Resolved, Overloaded>> {
    Box::pin(async move {
        let mut resolved = Resolved::default();
        let missed = find_all(items, &mut resolved).await;
        contend_in_order(missed, &mut resolved).await?;
        let need = Need {
            is_unlocked: resolved.to_load.iter().any(|(_, lookup)| lookup.is_unlocked()),
            can_do_without: resolved.to_load.iter().all(|(_, lookup)| lookup.can_serve_old()),
        };
        if let Some((_, first)) = resolved.to_load.first_mut() {
            match first.take_slots(need).await {
                Some(slots) => resolved.slots = slots,
                None if need.can_do_without => {
                    resolved
                        .answers
                        .extend(resolved.to_load.drain(..).map(|(place, mut lookup)| (place, lookup.serve_old())));
                }
                None => return Err(first.shed()),
            }
        }
        Ok(resolved)
    })
}

async fn find_all(mut items: Vec<Item>, resolved: &mut Resolved) -> Vec<Item> {
    let mut missed = Vec::new();
    while !items.is_empty() {
        let mut chunk = items.split_off(items.len().saturating_sub(CHUNK));
        let hits = together(join_all(chunk.iter_mut().map(|(_, lookup)| lookup.find()))).await;
        for (item, hit) in chunk.into_iter().zip(hits) {
            match hit {
                Some(value) => resolved.answers.push((item.0, value)),
                None => missed.push(item),
            }
        }
        tokio::task::consume_budget().await;
    }
    missed
}

async fn contend_in_order(mut pending: Vec<Item>, resolved: &mut Resolved) -> Result<(), Overloaded> {
    // Backwards, so that the next key is at the end.
    pending.sort_by(|one, other| other.1.subject.key.as_bytes().cmp(one.1.subject.key.as_bytes()));
    let (mut waiting_since, mut is_overdue) = (None, false);
    while !pending.is_empty() {
        let mut chunk = pending.split_off(pending.len().saturating_sub(CHUNK));
        chunk.reverse();
        let steps = together(join_all(chunk.iter_mut().map(|(_, lookup)| lookup.contend()))).await;
        let (mut blocked, mut after) = (None, Vec::new());
        for ((place, mut lookup), step) in chunk.into_iter().zip(steps) {
            match step {
                Step::Answer(value) => resolved.answers.push((place, value)),
                _ if blocked.is_some() => {
                    lookup.let_go();
                    after.push((place, lookup));
                }
                Step::Load => resolved.to_load.push((place, lookup)),
                Step::Blocked(_) if is_overdue => {
                    lookup.go_alone();
                    resolved.to_load.push((place, lookup));
                }
                Step::Blocked(obstacle) => blocked = Some((place, lookup, obstacle)),
            }
        }
        pending.extend(after.into_iter().rev());
        let Some((place, mut lookup, obstacle)) = blocked else { continue };
        // One `wait` covers the whole batch.
        lookup.waiting_since = waiting_since;
        let waited = lookup.wait(obstacle).await;
        waiting_since = lookup.waiting_since;
        match waited {
            Waited::Answer(value) => {
                resolved.answers.push((place, value));
                continue;
            }
            Waited::TooLong if lookup.sheds => return Err(lookup.shed()),
            Waited::TooLong => is_overdue = true,
            Waited::TryAgain => {}
        }
        pending.push((place, lookup));
    }
    Ok(())
}

pub(super) fn finish_all(mut loads: Vec<(Box<Lookup>, Loaded)>) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        // Last key first: a batch that waits for the first of them then finds all the rest stored.
        while !loads.is_empty() {
            let chunk = loads.split_off(loads.len().saturating_sub(CHUNK));
            let stores: FuturesUnordered<_> =
                chunk.into_iter().rev().map(|(lookup, loaded)| lookup.finish(loaded)).collect();
            together(stores.count()).await;
        }
    })
}
