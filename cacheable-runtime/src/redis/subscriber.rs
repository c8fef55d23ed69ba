//! The one subscription: it wakes waiters, passes on invalidations, and proves that none is missed.
//!
//! The proof is a heartbeat that this process publishes through every primary. It returns on the same
//! path as invalidations, so its echo shows that all earlier ones have arrived.

use std::sync::{Arc, Weak};
use std::time::Duration;

use foldhash::HashMap;
use futures_util::StreamExt;
use parking_lot::Mutex;
use redis::aio::PubSubStream;
use redis::{Cmd, Msg};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Redis;
use super::batch::Operation;
use super::node::Node;
use crate::clock::Moment;
use crate::key::Key;

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(200);
/// How long a heartbeat vouches for local copies, counted from when it was sent.
const HEARTBEAT_LIFE: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
const RETRY_PAUSE_WITHOUT_RIGHTS: Duration = Duration::from_secs(10);

/// A message is one of these bytes, the sender's origin, and a key.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum Event {
    Unlocked = b'w',
    Evicted = b'e',
    TagEvicted = b't',
    Cleared = b'c',
}

/// What must hear of other processes' invalidations.
pub(crate) trait Listener: Send + Sync {
    fn evicted(&self, key: &Key);
    fn tag_evicted(&self, tag: &Key);
    /// Everything was evicted, or messages may have been lost.
    fn cleared(&self);
    fn heard_until(&self, until: Moment);
}

#[derive(Default)]
pub(super) struct Subscription {
    waiting: Mutex<HashMap<Key, Vec<Arc<Notify>>>>,
    /// `None` until the first attempt has ended.
    is_live: watch::Sender<Option<bool>>,
}

/// Hears that a key's lock was freed. Made before the attempt to lock, it misses no message.
pub(crate) struct Wake {
    redis: Arc<Redis>,
    key: Key,
    notify: Arc<Notify>,
}

impl Wake {
    /// Returns on a message, or after `at_most`, or when it is time to look in case one was lost.
    pub async fn wait(&self, at_most: Duration) {
        let poll = if self.redis.is_subscribed() { fastrand::u64(400..600) } else { fastrand::u64(25..75) };
        let _ = timeout(at_most.min(Duration::from_millis(poll)), self.notify.notified()).await;
    }
}

impl Drop for Wake {
    fn drop(&mut self) {
        let mut waiting = self.redis.subscription.waiting.lock();
        if let Some(waiters) = waiting.get_mut(&self.key) {
            waiters.retain(|waiter| !Arc::ptr_eq(waiter, &self.notify));
            if waiters.is_empty() {
                waiting.remove(&self.key);
            }
        }
    }
}

impl Redis {
    pub fn wake_for(self: &Arc<Self>, key: &Key) -> Wake {
        let notify = Arc::new(Notify::new());
        self.subscription.waiting.lock().entry(key.clone()).or_default().push(Arc::clone(&notify));
        Wake { redis: Arc::clone(self), key: key.clone(), notify }
    }

    pub fn is_subscribed(&self) -> bool {
        *self.subscription.is_live.borrow() == Some(true)
    }

    /// Adds the channel and the message to a script's arguments.
    pub(super) fn announce(&self, call: &mut Cmd, event: Event, key: &Key) {
        call.arg(&self.names.events).arg([&[event as u8], self.origin.as_bytes(), key.as_bytes()].concat());
    }

    /// Starts the subscriber, and waits for the end of its first attempt.
    pub async fn subscribe(self: &Arc<Self>, listener: Weak<dyn Listener>) {
        self.tasks.service(Arc::clone(self).stay_subscribed(listener));
        let _ = self.subscription.is_live.subscribe().wait_for(Option::is_some).await;
    }

    async fn stay_subscribed(self: Arc<Self>, listener: Weak<dyn Listener>) {
        let mut has_warned = false;
        loop {
            let mut pause = RETRY_PAUSE;
            if let Some(node) = fastrand::choice(self.reachable_primaries()) {
                match timeout(self.topology.network.dialer.connect_timeout(), self.open_subscription(&node)).await {
                    Ok(Ok(messages)) => drop(node.retired.run_until_cancelled(self.listen(messages, &listener)).await),
                    Ok(Err(error)) if !error.is_io_error() && matches!(error.code(), Some("NOPERM" | "ERR")) => {
                        if !std::mem::replace(&mut has_warned, true) {
                            tracing::warn!(%error, "Redis refuses to subscribe: waiters will poll, and `local` copies are off");
                        }
                        pause = RETRY_PAUSE_WITHOUT_RIGHTS;
                    }
                    _ => {}
                }
            }
            listener.upgrade().inspect(|listener| listener.heard_until(Moment::PAST));
            self.subscription.is_live.send_replace(Some(false));
            sleep(pause).await;
        }
    }

    fn reachable_primaries(&self) -> Vec<Arc<Node>> {
        self.topology.primaries().into_iter().filter(|node| node.is_up()).collect()
    }

    async fn open_subscription(&self, node: &Node) -> redis::RedisResult<PubSubStream> {
        let mut pubsub = self.topology.network.dialer.data_node(&node.address)?.get_async_pubsub().await?;
        pubsub.subscribe(&self.names.events).await?;
        pubsub.subscribe(self.names.heartbeat(&self.origin)).await?;
        Ok(pubsub.into_on_message())
    }

    /// Ends when the connection does, or when a heartbeat is lost.
    async fn listen(&self, mut messages: PubSubStream, listener: &Weak<dyn Listener>) -> Option<()> {
        let channel = self.names.heartbeat(&self.origin);
        let mut heard_from: Vec<Arc<Node>> = Vec::new();
        loop {
            let (primaries, beat) = (self.reachable_primaries(), super::token());
            let (sent_at, started) = (Moment::now(), Instant::now());
            for node in &primaries {
                drop(node.submit(Operation::Command(redis::cmd("PUBLISH").arg(&channel).arg(&beat).take()), false));
            }
            let mut missing = primaries.len().max(1);
            let mut deadline = std::pin::pin!(sleep_until(started + HEARTBEAT_LIFE));
            loop {
                let message = tokio::select! {
                    message = messages.next() => message?,
                    () = &mut deadline => if missing == 0 { break } else { return None },
                };
                if message.get_payload_bytes() != beat.as_bytes() {
                    self.dispatch(&message, &*listener.upgrade()?);
                    continue;
                }
                missing = missing.saturating_sub(1);
                if missing == 0 {
                    let listener = listener.upgrade()?;
                    // Copies made before now may have missed a message from a node that was not being checked.
                    if !primaries.iter().map(Arc::as_ptr).eq(heard_from.iter().map(Arc::as_ptr)) {
                        listener.cleared();
                        heard_from.clone_from(&primaries);
                    }
                    listener.heard_until(sent_at + HEARTBEAT_LIFE - Moment::LAG);
                    self.subscription.is_live.send_if_modified(|is_live| is_live.replace(true) != Some(true));
                    deadline.as_mut().reset(started + HEARTBEAT_INTERVAL);
                }
            }
        }
    }

    fn dispatch(&self, message: &Msg, listener: &dyn Listener) -> Option<()> {
        let (&event, rest) = message.get_payload_bytes().split_first()?;
        let (origin, key) = rest.split_at_checked(self.origin.len())?;
        let key = Key::verbatim(str::from_utf8(key).ok().filter(|key| !key.is_empty())?);
        match event {
            // The sender has dealt with its own copies, and a late echo would drop newer ones.
            _ if origin == self.origin.as_bytes() => {}
            event if event == Event::Evicted as u8 => listener.evicted(&key),
            event if event == Event::TagEvicted as u8 => listener.tag_evicted(&key),
            event if event == Event::Cleared as u8 => listener.cleared(),
            _ => {}
        }
        self.subscription.waiting.lock().get(&key)?.iter().for_each(|waiter| waiter.notify_one());
        Some(())
    }
}
