//! Reload queues of an in-memory cache, and the signal that spares a worker its next poll.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// How many reloads a queue holds, here or in Redis. A dropped one is posted again by a later call.
pub(crate) const QUEUE_CAPACITY: usize = 10_000;

#[derive(Default)]
pub(crate) struct Queues(Mutex<HashMap<String, Arc<Queue>>>);

#[derive(Default)]
pub(crate) struct Queue {
    arguments: Mutex<VecDeque<Vec<u8>>>,
    pub posted: Notify,
}

impl Queues {
    pub fn named(&self, name: &str) -> Arc<Queue> {
        Arc::clone(self.0.lock().entry(name.to_owned()).or_default())
    }
}

impl Queue {
    pub fn push(&self, argument: Vec<u8>) {
        let mut arguments = self.arguments.lock();
        if arguments.len() == QUEUE_CAPACITY {
            arguments.pop_front();
        }
        arguments.push_back(argument);
    }

    pub fn take(&self, count: usize) -> Vec<Vec<u8>> {
        let mut arguments = self.arguments.lock();
        let count = count.min(arguments.len());
        arguments.drain(..count).collect()
    }
}
