//! Proving that no invalidation is missing, which is what lets a process serve its local copies.
//!
//! A heartbeat returns on the same connections as the invalidations. So its return shows that all earlier ones have
//! arrived.

use std::convert::Infallible;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout, timeout_at};

use super::types::Listener;
use super::waiters::Waiters;
use crate::base::tasks::until;
use crate::base::{Clock, CoarseInstant};

const INTERVAL: Duration = Duration::from_millis(200);
/// How long local copies may be served after a heartbeat that has come back, counted from when it was sent.
pub(crate) const TTL: Duration = Duration::from_secs(1);

/// A way to hear a store's messages. After an error it is given up.
pub(super) trait Subscription {
    type Error;

    /// Gets ready to hear from every primary in reach.
    async fn cover_primaries(&self) -> Result<Continuity, Self::Error>;

    /// Ends once every message that those primaries had published before the call has been passed on.
    async fn heartbeat(&self) -> Result<(), Self::Error>;

    /// Called in place of the other two while the process has no local copies.
    async fn rest(&self) -> Result<(), Self::Error>;
}

#[derive(PartialEq)]
pub(super) enum Continuity {
    Unbroken,
    /// A primary's messages may have been missed until now.
    New,
}

/// Why a subscription has ended.
pub(super) enum Lost<Error> {
    Failed(Error),
    NoHeartbeat,
    NoListener,
}

/// Callers that wait for a heartbeat. After the first, heartbeats never rest.
#[derive(Default)]
pub(super) struct HeartbeatRequests {
    asked: AtomicU64,
    answered: AtomicU64,
    was_answered: Notify,
    is_wanted: Notify,
}

impl HeartbeatRequests {
    /// False if no heartbeat that was sent after this call comes back in time.
    pub async fn wait_for_next(&self, limit: Duration) -> bool {
        let own = self.asked.fetch_add(1, Ordering::SeqCst) + 1;
        self.is_wanted.notify_one();
        timeout(limit, until(&self.was_answered, || self.answered.load(Ordering::SeqCst) >= own)).await.is_ok()
    }
}

pub(super) struct Heartbeat {
    pub listener: Weak<dyn Listener>,
    pub waiters: Arc<Waiters>,
    pub clock: Clock,
}

impl Heartbeat {
    /// Runs until the subscription is lost. Call [`stop`](Self::stop) then.
    pub async fn run<S: Subscription>(&self, subscription: &S) -> Result<Infallible, Lost<S::Error>> {
        let listener = || self.listener.upgrade().ok_or(Lost::NoListener);
        loop {
            let next = Instant::now() + INTERVAL;
            let requests = &self.waiters.heartbeats;
            let asked = requests.asked.load(Ordering::SeqCst);
            if self.waiters.is_subscribed() && asked == 0 && !listener()?.has_copies() {
                subscription.rest().await.map_err(Lost::Failed)?;
            } else {
                let coverage = subscription.cover_primaries().await.map_err(Lost::Failed)?;
                let sent_at = self.clock.now();
                timeout(TTL, subscription.heartbeat()).await.map_err(|_| Lost::NoHeartbeat)?.map_err(Lost::Failed)?;
                if coverage == Continuity::New {
                    listener()?.cleared();
                }
                listener()?.coherent_until(sent_at + TTL - CoarseInstant::LAG);
                self.waiters.set_subscribed(true);
                requests.answered.store(asked, Ordering::SeqCst);
                requests.was_answered.notify_waiters();
            }
            let _ = timeout_at(next, requests.is_wanted.notified()).await;
        }
    }

    pub fn stop(&self) {
        if let Some(listener) = self.listener.upgrade() {
            listener.coherent_until(CoarseInstant::PAST);
        }
        self.waiters.set_subscribed(false);
    }
}
