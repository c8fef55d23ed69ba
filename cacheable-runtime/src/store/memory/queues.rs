//! Reload queues in memory. No worker can die without this process, so a reload is gone once it is taken.

use std::collections::VecDeque;

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::store::types::{QUEUE_CAPACITY, QueuedReload};

#[derive(Default)]
pub(crate) struct Queues(Mutex<HashMap<String, VecDeque<Vec<u8>>>>);

impl Queues {
    pub fn post(&self, queue: &str, argument: &[u8]) {
        let mut queues = self.0.lock();
        let arguments = queues.entry(queue.to_owned()).or_default();
        if arguments.len() == QUEUE_CAPACITY {
            arguments.pop_front();
        }
        arguments.push_back(argument.to_vec());
    }

    pub fn take(&self, queue: &str, count: usize) -> Vec<QueuedReload> {
        let mut queues = self.0.lock();
        let Some(arguments) = queues.get_mut(queue) else { return Vec::new() };
        let count = count.min(arguments.len());
        arguments.drain(..count).map(|argument| QueuedReload { id: String::new(), argument }).collect()
    }
}
