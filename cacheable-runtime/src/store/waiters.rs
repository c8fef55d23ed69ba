//! Calls in this process that wait for a lock in another, and workers that wait for a reload.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce};
use tokio::time::timeout;

use super::heartbeat::HeartbeatRequests;
use super::lease::Turns;
use crate::key::Key;

#[derive(Default)]
pub(super) struct Waiters {
    by_key: Mutex<HashMap<Key, Vec<Arc<Notify>>>>,
    /// Messages from other processes are arriving.
    is_subscribed: AtomicBool,
    /// Set when the first attempt to subscribe has ended.
    pub has_tried_subscribing: SetOnce<()>,
    pub heartbeats: HeartbeatRequests,
    pub turns: Turns,
}

/// Hears that a key's lock was freed.
pub(crate) struct Waiter {
    waiters: Arc<Waiters>,
    key: Key,
    notify: Arc<Notify>,
}

impl Waiters {
    pub fn register(self: &Arc<Self>, key: &Key) -> Waiter {
        let notify = Arc::new(Notify::new());
        self.by_key.lock().entry(key.clone()).or_default().push(Arc::clone(&notify));
        Waiter { waiters: Arc::clone(self), key: key.clone(), notify }
    }

    pub fn is_empty(&self) -> bool {
        self.by_key.lock().is_empty()
    }

    pub fn is_subscribed(&self) -> bool {
        self.is_subscribed.load(Ordering::Relaxed)
    }

    pub fn set_subscribed(&self, is_subscribed: bool) {
        self.is_subscribed.store(is_subscribed, Ordering::Relaxed);
        let _ = self.has_tried_subscribing.set(());
    }

    pub fn wake(&self, key: &Key) {
        for waiter in self.by_key.lock().get(key).into_iter().flatten() {
            waiter.notify_one();
        }
    }
}

impl Waiter {
    /// Returns on a message, or after `at_most`. It also returns now and then in case a message was lost.
    pub async fn wait(&self, at_most: Duration) {
        let poll_millis = if self.waiters.is_subscribed() { 400..600 } else { 25..75 };
        let _ = timeout(at_most.min(Duration::from_millis(fastrand::u64(poll_millis))), self.notify.notified()).await;
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        let mut by_key = self.waiters.by_key.lock();
        if let Some(waiters) = by_key.get_mut(&self.key) {
            waiters.retain(|waiter| !Arc::ptr_eq(waiter, &self.notify));
            if waiters.is_empty() {
                by_key.remove(&self.key);
            }
        }
    }
}

/// One signal for each reload queue.
#[derive(Default)]
pub(super) struct QueueSignals(Mutex<HashMap<String, Arc<Notify>>>);

impl QueueSignals {
    pub fn of(&self, queue: &str) -> Arc<Notify> {
        Arc::clone(self.0.lock().entry(queue.to_owned()).or_default())
    }
}
