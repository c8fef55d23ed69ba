//! The queue in front of a node, which callers fill and the node's task takes pipelines from.

use std::collections::VecDeque;

use foldhash::HashSet;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::request::{Name, Operation, Priority, Request};

const MAX_PIPELINE: usize = 1024;
/// A pipeline is full once it has this many bytes to send or to fetch.
const MAX_PIPELINE_BYTES: usize = 512 << 10;

pub(super) struct RequestQueue {
    /// `None` while the breaker is open.
    lanes: Mutex<Option<Lanes>>,
    has_work: Notify,
    has_enough_work: Notify,
}

#[derive(Default)]
struct Lanes {
    urgent: Vec<Request>,
    ordinary: VecDeque<Request>,
    /// They come through `ordinary`, so that they pass no other request. Then they leave in pipelines of their own, so
    /// that others can pass them.
    large_reads: VecDeque<Request>,
    /// The two kinds of pipeline take turns.
    was_last_large: bool,
    /// The length that [`RequestQueue::wait_for_length`] waits for.
    awaited_length: usize,
}

/// The requests of one pipeline.
#[derive(Default)]
pub(super) struct Batch {
    pub requests: Vec<Request>,
    /// Zero unless these are large reads.
    pub large_read_bytes: usize,
}

impl RequestQueue {
    pub fn new() -> Self {
        Self { lanes: Mutex::new(Some(Lanes::default())), has_work: Notify::new(), has_enough_work: Notify::new() }
    }

    /// Drops the requests if the queue is closed.
    pub fn push(&self, requests: impl IntoIterator<Item = Request>) {
        let mut guard = self.lanes.lock();
        let Some(lanes) = &mut *guard else { return };
        let before = lanes.ordinary.len();
        for request in requests {
            match request.priority {
                Priority::Urgent => lanes.urgent.push(request),
                Priority::InOrder => lanes.ordinary.push_back(request),
            }
        }
        let has_enough = (before + 1..=lanes.ordinary.len()).contains(&lanes.awaited_length);
        drop(guard);
        if before == 0 {
            self.has_work.notify_one();
        }
        if has_enough {
            self.has_enough_work.notify_one();
        }
    }

    pub async fn wait_for_work(&self, takes_large_reads: bool) {
        let has_work =
            |lanes: &Lanes| lanes.has_small_requests() || (takes_large_reads && !lanes.large_reads.is_empty());
        while !self.lanes.lock().as_ref().is_some_and(has_work) {
            self.has_work.notified().await;
        }
    }

    pub async fn wait_for_length(&self, length: usize) {
        let has_enough = |lanes: &mut Lanes| {
            lanes.awaited_length = length;
            lanes.ordinary.len() >= length
        };
        while !self.lanes.lock().as_mut().is_some_and(has_enough) {
            self.has_enough_work.notified().await;
        }
    }

    pub fn take(&self, takes_large_reads: bool) -> Batch {
        let mut guard = self.lanes.lock();
        let Some(lanes) = &mut *guard else { return Batch::default() };
        let is_turn_of_large = !lanes.was_last_large || !lanes.has_small_requests();
        lanes.was_last_large = takes_large_reads && is_turn_of_large && !lanes.large_reads.is_empty();
        if lanes.was_last_large { lanes.take_large_reads() } else { lanes.take_small_requests() }
    }

    /// Fails what waits, and all that comes until [`reopen`](Self::reopen).
    pub fn close(&self) {
        let lanes = self.lanes.lock().take();
        drop(lanes);
    }

    pub fn reopen(&self) {
        self.lanes.lock().get_or_insert_default();
    }
}

impl Lanes {
    fn has_small_requests(&self) -> bool {
        !(self.urgent.is_empty() && self.ordinary.is_empty())
    }

    fn take_small_requests(&mut self) -> Batch {
        let (mut bytes, mut has_large_reads) = (0, false);
        let has_room = |request: &&Request| {
            let bytes_before = bytes;
            match request.operation.is_large_read() {
                true => has_large_reads = true,
                false => bytes += request.operation.bytes(),
            }
            bytes_before < MAX_PIPELINE_BYTES
        };
        let count = self.ordinary.iter().take(MAX_PIPELINE).take_while(has_room).count();
        let mut requests: Vec<Request> = if self.urgent.is_empty() && count == self.ordinary.len() {
            // Swapped, since callers would wait while it is copied.
            std::mem::replace(&mut self.ordinary, VecDeque::with_capacity(count)).into()
        } else {
            self.urgent.drain(..).chain(self.ordinary.drain(..count)).collect()
        };
        if has_large_reads {
            self.large_reads.extend(requests.extract_if(.., |request| request.operation.is_large_read()));
        }
        Batch { requests, large_read_bytes: 0 }
    }

    /// The oldest keys that fit, each with all its readers.
    fn take_large_reads(&mut self) -> Batch {
        let mut batch = Batch::default();
        let mut names = HashSet::<Name>::default();
        // Bounded, since callers wait meanwhile.
        let oldest: Vec<Request> = self.large_reads.drain(..self.large_reads.len().min(MAX_PIPELINE)).collect();
        let mut left = Vec::new();
        for request in oldest {
            let Operation::Get { name, expected_bytes, .. } = &request.operation else { continue };
            if batch.large_read_bytes < MAX_PIPELINE_BYTES && names.insert(name.clone()) {
                batch.large_read_bytes += expected_bytes;
            }
            if names.contains(name) { batch.requests.push(request) } else { left.push(request) }
        }
        left.into_iter().rev().for_each(|request| self.large_reads.push_front(request));
        batch
    }
}
