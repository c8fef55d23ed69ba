//! Many requests whose misses one body loads. Each goes through the phases of a single read.
//!
//! The body runs once, so every lock has to be held by then. That cannot deadlock, because keys are locked in their
//! order, and a batch that has to wait for one first releases all that come after it.

use futures_util::future::{BoxFuture, join_all};
use futures_util::stream::{FuturesUnordered, StreamExt};

use super::miss::{Attempt, Miss, Waited};
use super::permit::{Load, LoadPermit};
use super::request::Request;
use super::search::{Lookup, Search};
use crate::base::Overloaded;
use crate::entry::Loaded;
use crate::limiter::{GaveUp, LimiterPermits};
use crate::state::Context;
use crate::store::pipelined;
use crate::value::Stored;

/// Requests that are sent together. More would hold up other callers, and risk the time-out.
const CHUNK: usize = 1000;
const CHUNK_AFTER_CONFLICT: usize = 4;

/// The position of an id in the batch.
pub(crate) type Place = usize;

#[derive(Default)]
pub(crate) struct Resolved {
    pub answers: Vec<(Place, Stored)>,
    /// Of the `permits`, in the same order.
    pub places: Vec<Place>,
    #[allow(clippy::vec_box, reason = "a single read hands on the same box")]
    pub permits: Vec<Box<LoadPermit>>,
    pub room: LimiterPermits,
    /// For a body that has no permit at all.
    pub bare_context: Option<Box<Context>>,
}

impl Resolved {
    fn add_permit(&mut self, place: Place, permit: Box<LoadPermit>) {
        self.places.push(place);
        self.permits.push(permit);
    }
}

/// The counterpart of [`read`](super::read).
pub(crate) fn read(requests: Vec<(Place, Box<Request>)>) -> BoxFuture<'static, Result<Resolved, Overloaded>> {
    Box::pin(async move {
        let mut resolved = Resolved::default();
        let misses = look_up_all(requests, &mut resolved).await;
        acquire_in_order(misses, &mut resolved).await?;
        match LoadPermit::wait_for_room(&mut resolved.permits).await {
            Ok(room) => resolved.room = room,
            Err(GaveUp) => {
                if let Some(permit) = resolved.permits.iter().find(|permit| !permit.search.can_serve_stale()) {
                    return Err(permit.search.request.shed());
                }
                for (place, permit) in resolved.places.drain(..).zip(resolved.permits.drain(..)) {
                    resolved.answers.extend(permit.search.serve_stale().map(|stale| (place, stale)));
                }
            }
        }
        Ok(resolved)
    })
}

async fn look_up_all(mut requests: Vec<(Place, Box<Request>)>, resolved: &mut Resolved) -> Vec<(Place, Box<Miss>)> {
    let mut misses = Vec::new();
    while !requests.is_empty() {
        let (places, chunk): (Vec<_>, Vec<_>) =
            requests.split_off(requests.len().saturating_sub(CHUNK)).into_iter().unzip();
        let lookups = pipelined(join_all(chunk.into_iter().map(Search::look_up))).await;
        for (place, lookup) in places.into_iter().zip(lookups) {
            match lookup {
                Lookup::Hit(value) => resolved.answers.push((place, value)),
                Lookup::Audit(search) => resolved.add_permit(place, LoadPermit::for_audit(*search)),
                Lookup::Nothing(context) => resolved.bare_context = context,
                Lookup::Miss(search) => misses.push((place, Miss::new(*search))),
            }
        }
        tokio::task::consume_budget().await;
    }
    misses
}

async fn acquire_in_order(mut pending: Vec<(Place, Box<Miss>)>, resolved: &mut Resolved) -> Result<(), Overloaded> {
    // Backwards, so that the next key is at the end.
    pending.sort_by(|(_, one), (_, other)| {
        other.search.request.spec.key.as_bytes().cmp(one.search.request.spec.key.as_bytes())
    });
    let mut deadline = None;
    let mut has_timed_out = false;
    // A conflict wastes the rest of its chunk. So chunks start small after one, and grow with the keys that were got.
    let mut chunk_size = CHUNK;
    while !pending.is_empty() {
        let (places, chunk): (Vec<_>, Vec<_>) = pending.drain(pending.len().saturating_sub(chunk_size)..).rev().unzip();
        chunk_size = (chunk_size * 2).min(CHUNK);
        let attempts = pipelined(join_all(chunk.into_iter().map(Miss::try_acquire))).await;
        let mut first_blocked = None;
        let mut released = Vec::new();
        for (place, attempt) in places.into_iter().zip(attempts) {
            match attempt {
                Attempt::Answer(value) => resolved.answers.push((place, value)),
                Attempt::Permit(permit) if first_blocked.is_none() => resolved.add_permit(place, permit),
                Attempt::Permit(permit) => released.push((place, Miss::from_permit(*permit))),
                Attempt::Blocked(miss, _) if has_timed_out => resolved.add_permit(place, miss.go_alone()),
                Attempt::Blocked(miss, blocker) if first_blocked.is_none() => {
                    first_blocked = Some((place, miss, blocker))
                }
                Attempt::Blocked(mut miss, _) => {
                    miss.release();
                    released.push((place, miss));
                }
            }
        }
        pending.extend(released.into_iter().rev());
        let Some((place, mut miss, blocker)) = first_blocked else { continue };
        chunk_size = CHUNK_AFTER_CONFLICT;
        // With `on_overload`, one `wait` covers the whole batch. Otherwise it goes on for as long as it gains keys.
        if miss.search.request.can_shed {
            miss.search.deadline = deadline;
        }
        let waited = miss.wait_for(blocker).await;
        deadline = miss.search.deadline;
        match waited {
            Waited::Answer(value) => {
                resolved.answers.push((place, value));
                continue;
            }
            Waited::TooLong if miss.search.request.can_shed => return Err(miss.search.request.shed()),
            Waited::TooLong => has_timed_out = true,
            Waited::TryAgain => {}
        }
        pending.push((place, miss));
    }
    Ok(())
}

pub(crate) fn finish_all(mut loads: Vec<(Load, Loaded)>) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        // Last key first: a batch that waits for the first of them then finds all the rest stored.
        while !loads.is_empty() {
            let chunk = loads.split_off(loads.len().saturating_sub(CHUNK));
            let stores: FuturesUnordered<_> =
                chunk.into_iter().rev().map(|(load, loaded)| load.finish(loaded)).collect();
            pipelined(stores.count()).await;
        }
    })
}
