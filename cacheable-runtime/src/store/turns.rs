//! The queue, in this process, for each lock of `Cache::lock`. Only its head asks the store.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};

use crate::key::Key;

#[derive(Default)]
pub(crate) struct Turns(Mutex<HashMap<Key, Queue>>);

#[derive(Default)]
struct Queue {
    head: Arc<AsyncMutex<()>>,
    places: usize,
}

/// The head of a queue. Dropping it lets the next one go.
pub(crate) struct Turn {
    _head: OwnedMutexGuard<()>,
    _place: Place,
}

/// The last one to go removes the queue.
struct Place {
    turns: Arc<Turns>,
    key: Key,
}

impl Turns {
    pub async fn wait_for(self: &Arc<Self>, key: &Key) -> Turn {
        let (queue, place) = self.join(key);
        Turn { _head: queue.lock_owned().await, _place: place }
    }

    pub fn try_take(self: &Arc<Self>, key: &Key) -> Option<Turn> {
        let (queue, place) = self.join(key);
        Some(Turn { _head: queue.try_lock_owned().ok()?, _place: place })
    }

    fn join(self: &Arc<Self>, key: &Key) -> (Arc<AsyncMutex<()>>, Place) {
        let mut queues = self.0.lock();
        let Queue { head, places } = queues.entry(key.clone()).or_default();
        *places += 1;
        (Arc::clone(head), Place { turns: Arc::clone(self), key: key.clone() })
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut queues = self.turns.0.lock();
        if let Some(Queue { places, .. }) = queues.get_mut(&self.key) {
            *places -= 1;
            if *places == 0 {
                queues.remove(&self.key);
            }
        }
    }
}
