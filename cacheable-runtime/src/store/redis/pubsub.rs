//! Hearing other processes: their invalidations, and the locks that they free.
//!
//! One connection, to any primary, hears all messages. On Cluster they reach it over the bus, which can lose some without a
//! sign. So there an invalidation goes to the channel of its range of slots, and a process with local copies also hears each
//! range on the primary that owns it. Neither that message nor its heartbeat needs the bus.

use std::future::poll_fn;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use redis::Msg;
use redis::aio::{PubSubSink, PubSubStream};
use tokio::sync::watch;
use tokio::task::unconstrained;
use tokio::time::sleep;

use super::Redis;
use super::key_names::RANGES;
use super::script::script;
use crate::base::{Backoff, Clock, Throttle, token};
use crate::key::Key;
use crate::redis_client::{ConnectError, Node, Priority, RequestError, is_crowded, parse, range_of};
use crate::store::heartbeat::{Continuity, Heartbeat, Lost, Subscription};
use crate::store::types::{Listener, Removal};

const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(10);

/// A message is a letter, the sender's origin, and a key. The scripts also send `w`, for a lock that is free.
const CLEARED: u8 = b'c';

pub(super) fn event_of(removal: Removal) -> u8 {
    match removal {
        Removal::Evict | Removal::Expire => b'e',
        Removal::Tag => b't',
        Removal::SharedEntry => b's',
        Removal::SharedTag => b'u',
    }
}

fn removal_in(event: u8) -> Option<Removal> {
    let all = [Removal::Evict, Removal::Tag, Removal::SharedEntry, Removal::SharedTag];
    all.into_iter().find(|&removal| event_of(removal) == event)
}

impl Redis {
    /// Starts the subscriber, and waits for the end of its first attempt.
    pub async fn subscribe(self: &Arc<Self>, listener: Weak<dyn Listener>) {
        let heartbeat = Heartbeat { listener, waiters: Arc::clone(&self.waiters), clock: Clock::Coarse };
        self.tasks.spawn_background(Arc::clone(self).stay_subscribed(heartbeat));
        self.waiters.has_tried_subscribing.wait().await;
    }

    async fn stay_subscribed(self: Arc<Self>, heartbeat: Heartbeat) {
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));
        let (warnings, mut was_refused) = (Throttle::default(), false);
        loop {
            let problem = self.subscribe_once(&heartbeat).await;
            let had_worked = self.waiters.is_subscribed();
            let is_refused = matches!(problem, ConnectError::Setting(_));
            // An outage has a warning of its own.
            let is_news =
                if is_refused { !was_refused } else { !had_worked && !self.has_outage() && warnings.allows() };
            if is_news {
                tracing::warn!(reason = %problem, "no message comes through Redis: waiters will poll, and `local` copies are off");
            }
            was_refused = is_refused;
            *self.subscription_problem.lock() = problem.to_string();
            heartbeat.stop();
            // Without a primary nothing was tried.
            if had_worked || !self.is_any_reachable() {
                backoff.reset();
            }
            sleep(if is_refused { PAUSE_AFTER_REFUSAL } else { backoff.next_pause() }).await;
        }
    }

    /// Says why it has ended.
    async fn subscribe_once(&self, heartbeat: &Heartbeat) -> ConnectError {
        let Some(node) = fastrand::choice(self.reachable_primaries()) else { return no_primary() };
        let mut channels = vec![self.names.events.clone(), self.names.heartbeat(&self.origin)];
        channels.extend((0..if self.is_cluster() { RANGES } else { 0 }).map(|range| self.names.range_events(range)));
        let subscriber = match self.open_link(Arc::clone(&node), channels).await {
            Ok(link) => Subscriber::new(self, heartbeat.listener.clone(), link),
            Err(problem) => return problem,
        };
        tokio::select! {
            biased;
            Err(lost) = heartbeat.run(&subscriber) => match lost {
                Lost::Failed(problem) => problem,
                Lost::NoHeartbeat | Lost::NoListener => ConnectError::Outage("a heartbeat did not come back".into()),
            },
            problem = unconstrained(poll_fn(|context| subscriber.poll_messages(context))) => problem,
            () = node.retired.cancelled() => no_primary(),
        }
    }

    fn reachable_primaries(&self) -> Vec<Arc<Node>> {
        self.topology.primaries().into_iter().filter(|node| node.is_up()).collect()
    }

    async fn open_link(&self, node: Arc<Node>, channels: Vec<String>) -> Result<Link, ConnectError> {
        let generation = node.generation();
        // A login that is refused may work a moment later, while a password is being changed.
        let connection = self.topology.network.connector.connect_subscriber(&node.address).await;
        let (sink, messages) = connection.map_err(|error| ConnectError::Outage(error.to_string()))?.split();
        self.send_subscribe(sink.clone(), &channels).await?;
        Ok(Link { node, generation, channels, sink, messages })
    }

    async fn send_subscribe(&self, mut sink: PubSubSink, channels: &[String]) -> Result<(), ConnectError> {
        let subscribe = async {
            sink.subscribe(channels).await.map_err(|error| match error.code() {
                Some("NOPERM" | "ERR") if !is_crowded(&error.to_string()) => {
                    ConnectError::Setting(format!("SUBSCRIBE is refused: {}", error.to_string().escape_debug()))
                }
                _ => ConnectError::Outage(error.to_string()),
            })
        };
        self.topology.network.connector.in_time(subscribe).await
    }

    /// The channels of the ranges in which a primary of a Cluster has a slot.
    fn range_channels(&self, node: &Arc<Node>) -> Vec<String> {
        let runs = self.topology.slots_of(node);
        let mut ranges: Vec<usize> =
            runs.iter().flat_map(|slots| range_of(*slots.start(), RANGES)..=range_of(*slots.end(), RANGES)).collect();
        ranges.dedup();
        ranges.into_iter().map(|range| self.names.range_events(range)).collect()
    }
}

fn no_primary() -> ConnectError {
    ConnectError::Outage("its primary is out of reach".into())
}

/// One connection that has subscribed.
struct Link {
    node: Arc<Node>,
    /// The node's, when this was opened.
    generation: u64,
    channels: Vec<String>,
    sink: PubSubSink,
    messages: PubSubStream,
}

struct Subscriber<'a> {
    redis: &'a Redis,
    listener: Weak<dyn Listener>,
    /// The first hears all messages. The others hear ranges of slots.
    links: Mutex<Vec<Link>>,
    /// The last heartbeat that has come back as a message.
    echo: watch::Sender<Option<String>>,
}

impl<'a> Subscriber<'a> {
    fn new(redis: &'a Redis, listener: Weak<dyn Listener>, link: Link) -> Self {
        Self { redis, listener, links: Mutex::new(vec![link]), echo: watch::Sender::new(None) }
    }

    /// Passes on all messages that have arrived. It is ready if a connection has closed.
    fn poll_messages(&self, context: &mut Context<'_>) -> Poll<ConnectError> {
        for link in &mut *self.links.lock() {
            while let Poll::Ready(message) = link.messages.poll_next_unpin(context) {
                let Some(message) = message else {
                    return Poll::Ready(ConnectError::Outage("the connection closed".into()));
                };
                self.dispatch(&message);
            }
        }
        Poll::Pending
    }

    fn dispatch(&self, message: &Msg) -> Option<()> {
        let text = str::from_utf8(message.get_payload_bytes()).ok()?;
        if text.len() == self.redis.origin.len() {
            self.echo.send_replace(Some(text.to_owned()));
        }
        let (origin, key) = text.get(1..)?.split_at_checked(self.redis.origin.len())?;
        let key = Key::verbatim(Some(key).filter(|key| !key.is_empty())?);
        let (event, is_own) = (text.as_bytes()[0], origin == self.redis.origin);
        match removal_in(event) {
            // The sender has dealt with its own copies, and a late echo would drop newer ones.
            Some(removal) if is_own => self.listener.upgrade()?.own_removal_returned(&key, removal),
            Some(removal) => self.listener.upgrade()?.removed(&key, removal),
            None if event == CLEARED && !is_own => self.listener.upgrade()?.cleared(),
            None => {}
        }
        self.redis.waiters.wake(&key);
        Some(())
    }

    fn has_had_echo(&self) -> bool {
        self.echo.borrow().is_some()
    }

    /// Sends a message to itself from inside a script, as invalidations are sent. Some servers refuse only that.
    async fn await_echo(&self) -> Result<(), ConnectError> {
        let redis = self.redis;
        let (beat, node) = (token(), Arc::clone(&self.links.lock()[0].node));
        // Behind one endpoint, each heartbeat tries another shard.
        let hash_tag = if redis.is_cluster() { node.hash_tag.lock().clone() } else { beat.clone() };
        let call = script!("heartbeat"; ordered).call(&[redis.topology.network.probe_key(&hash_tag, "")]);
        let call = call.arg(redis.names.heartbeat(&redis.origin)).arg(&beat);
        let answer = redis.topology.send(hash_tag.as_bytes(), call.into(), Priority::Urgent).await;
        match answer.and_then(|answer| parse::<Option<String>>(answer.into_value())) {
            // Only the answer may be late.
            Ok(None) | Err(RequestError::TimedOut) => {}
            Ok(Some(refusal)) => {
                return Err(ConnectError::Setting(format!(
                    "PUBLISH in a script is refused: {}",
                    refusal.escape_debug()
                )));
            }
            Err(error) => return Err(ConnectError::Outage(error.to_string())),
        }
        let _ = self.echo.subscribe().wait_for(|echo| echo.as_ref() == Some(&beat)).await;
        Ok(())
    }

    /// Subscribes each connection again, which changes nothing, and needs no right as `PING` would. The answer comes
    /// after all earlier messages.
    async fn await_answers(&self) -> Result<(), ConnectError> {
        let links: Vec<_> =
            self.links.lock().iter().map(|link| (link.sink.clone(), link.channels[..1].to_vec())).collect();
        try_join_all(links.iter().map(|(sink, channel)| self.redis.send_subscribe(sink.clone(), channel))).await?;
        match unconstrained(poll_fn(|context| Poll::Ready(self.poll_messages(context)))).await {
            Poll::Ready(problem) => Err(problem),
            Poll::Pending => Ok(()),
        }
    }
}

impl Subscription for Subscriber<'_> {
    type Error = ConnectError;

    async fn cover_primaries(&self) -> Result<Continuity, ConnectError> {
        let redis = self.redis;
        let primaries = Some(redis.reachable_primaries()).filter(|all| !all.is_empty()).ok_or_else(no_primary)?;
        let mut missing: Vec<(Arc<Node>, Vec<String>)> = primaries
            .into_iter()
            .filter(|_| redis.is_cluster())
            .map(|node| (Arc::clone(&node), redis.range_channels(&node)))
            .filter(|(_, channels)| !channels.is_empty())
            .collect();
        let mut is_unbroken = self.has_had_echo();
        let is_obsolete = |link: &mut Link| {
            let place =
                missing.iter().position(|(node, channels)| Arc::ptr_eq(node, &link.node) && *channels == link.channels);
            place.map(|place| missing.swap_remove(place)).is_none()
        };
        is_unbroken &= self.links.lock().extract_if(1.., is_obsolete).count() == 0 && missing.is_empty();
        let opened = try_join_all(missing.into_iter().map(|(node, channels)| redis.open_link(node, channels))).await?;
        self.links.lock().extend(opened);
        Ok(if is_unbroken { Continuity::Unbroken } else { Continuity::New })
    }

    async fn heartbeat(&self) -> Result<(), ConnectError> {
        if !self.redis.is_cluster() {
            return self.await_echo().await;
        }
        // An echo goes to every node of the Cluster, so there is only one.
        if !self.has_had_echo() {
            self.await_echo().await?;
        }
        self.await_answers().await
    }

    async fn rest(&self) -> Result<(), ConnectError> {
        self.links.lock().truncate(1);
        if self.links.lock().iter().any(|link| link.generation != link.node.generation()) {
            return Err(ConnectError::Outage("the server may have changed".into()));
        }
        if self.redis.waiters.is_empty() { Ok(()) } else { self.await_answers().await }
    }
}
