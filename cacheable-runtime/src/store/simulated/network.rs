//! The servers, and what is on its way to and from them. Time passes in ticks of a millisecond.
//!
//! As over TCP, one connection's requests arrive in order, and so do one server's messages. Nothing else keeps an order:
//! not replies, not a reply and a message, and not the requests of an old connection and a new one.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::time::{Instant, interval};

use super::server::{Message, SimulatedServer};
use crate::base::{Clock, CoarseInstant, millis};
use crate::store::types::Listener;
use crate::store::waiters::Waiters;

/// Simulated servers, and the wires between them and the processes.
#[derive(Clone)]
pub struct Network {
    state: Arc<Mutex<State>>,
    pub(super) server_count: usize,
    /// One seed in four has servers that take only scripts.
    pub(super) has_plain_commands: bool,
    pub(super) clock: Clock,
    started: Instant,
    started_on_clock: CoarseInstant,
}

pub(super) struct State {
    pub now: u64,
    pub random: fastrand::Rng,
    pub servers: Vec<SimulatedServer>,
    pub peers: Vec<Peer>,
    /// By time, and then in the order of their making.
    events: BTreeMap<(u64, u64), Event>,
    event_count: u64,
}

struct Event {
    /// The process that it reaches, if it does not reach a server.
    receiver: Option<usize>,
    action: Box<dyn FnOnce(&mut State) + Send>,
}

/// A process, as the network sees it.
#[derive(Default)]
pub(super) struct Peer {
    pub is_killed: bool,
    pub paused_until: u64,
    /// One for each server.
    pub links: Vec<Link>,
    pub subscription: Option<Arc<Subscription>>,
    pub outages: u64,
    pub has_reconnected: Arc<Notify>,
}

/// One server's data at some time.
pub struct Snapshot {
    server: usize,
    data: SimulatedServer,
}

/// How a server comes to have old data.
#[derive(Clone, Copy, PartialEq)]
pub enum Return {
    /// It restarts from a file.
    Restart,
    /// A replica that was behind takes its place.
    Failover,
}

#[derive(Clone, Default)]
pub(super) struct Link {
    /// Counts the cuts.
    pub connection: u64,
    /// The connection on which reads may go.
    pub trusted: Option<u64>,
    pub is_in_doubt: bool,
    pub cut_until: u64,
    pub slow_until: u64,
    pub drops_replies_until: u64,
    pub last_request_at: u64,
    last_message_at: u64,
}

impl Link {
    pub fn is_trusted(&self) -> bool {
        self.trusted == Some(self.connection)
    }
}

pub(super) struct Subscription {
    pub listener: Weak<dyn Listener>,
    pub waiters: Arc<Waiters>,
}

impl Network {
    /// Starts the task that delivers. The seed fixes every delay.
    pub fn start(seed: u64, server_count: usize) -> Self {
        crate::base::random::IDS.set(fastrand::Rng::with_seed(!seed));
        let state = State {
            now: 0,
            random: fastrand::Rng::with_seed(seed),
            servers: (0..server_count).map(|_| SimulatedServer::default()).collect(),
            peers: Vec::new(),
            events: BTreeMap::new(),
            event_count: 0,
        };
        let (state, clock) = (Arc::new(Mutex::new(state)), Clock::tokio());
        let network = Self {
            state,
            server_count,
            has_plain_commands: !seed.is_multiple_of(4),
            clock,
            started: Instant::now(),
            started_on_clock: clock.now(),
        };
        tokio::spawn(network.clone().deliver());
        network
    }

    /// The server's data as it is now.
    pub fn snapshot(&self, server: usize) -> Snapshot {
        Snapshot { server, data: self.state().servers[server].clone() }
    }

    /// The server dies, and is back after `downtime` with the snapshot's data.
    pub fn go_back(&self, Snapshot { server, data }: Snapshot, how: Return, downtime: Duration) {
        let state = &mut *self.state();
        let started_at = (how == Return::Restart).then_some(state.now);
        state.servers[server].go_back(data, started_at);
        for peer in 0..state.peers.len() {
            state.cut(peer, server, downtime);
            state.peers[peer].subscription = None;
        }
    }

    async fn deliver(self) {
        let mut ticks = interval(Duration::from_millis(1));
        loop {
            ticks.tick().await;
            self.state().deliver_what_is_due();
        }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        state.now = self.started.elapsed().as_millis() as u64;
        state
    }

    pub(super) fn local_time_of(&self, millis: u64) -> CoarseInstant {
        self.started_on_clock + Duration::from_millis(millis)
    }
}

impl State {
    fn deliver_what_is_due(&mut self) {
        while let Some(next) = self.events.first_entry().filter(|next| next.key().0 <= self.now) {
            let ((_, number), event) = next.remove_entry();
            match event.receiver.map(|receiver| self.peers[receiver].paused_until) {
                Some(resumed) if self.now < resumed => drop(self.events.insert((resumed, number), event)),
                _ => (event.action)(self),
            }
        }
    }

    pub fn schedule(&mut self, time: u64, receiver: Option<usize>, action: impl FnOnce(&mut Self) + Send + 'static) {
        self.event_count += 1;
        self.events.insert((time, self.event_count), Event { receiver, action: Box::new(action) });
    }

    pub fn cut(&mut self, peer: usize, server: usize, time: Duration) {
        let Peer { links, outages, has_reconnected, .. } = &mut self.peers[peer];
        let link = &mut links[server];
        link.connection += 1;
        link.cut_until = link.cut_until.max(self.now + millis(time));
        link.last_request_at = self.now;
        *outages += 1;
        let (ends, has_reconnected) = (link.cut_until, Arc::clone(has_reconnected));
        self.schedule(ends, Some(peer), move |_| has_reconnected.notify_one());
    }

    /// For one way between a process and a server.
    pub fn delay(&mut self, peer: usize, server: usize) -> u64 {
        let longest = match self.random.u8(..) {
            _ if self.now < self.peers[peer].links[server].slow_until => 300,
            0 => 30,
            1..32 => 4,
            _ => 1,
        };
        self.random.u64(..=longest)
    }

    /// Sends what the server's last command has published to every subscriber.
    pub fn publish(&mut self, server: usize, sender: usize) {
        for message in std::mem::take(&mut self.servers[server].messages) {
            for peer in 0..self.peers.len() {
                let message = message.clone();
                self.send_message(server, peer, move |subscription| subscription.dispatch(&message, peer == sender));
            }
        }
    }

    /// It is lost unless the subscription that is open now is still open when it arrives.
    pub fn send_message(&mut self, server: usize, peer: usize, receive: impl FnOnce(&Subscription) + Send + 'static) {
        let Some(subscription) = self.peers[peer].subscription.as_ref().map(Arc::downgrade) else { return };
        let arrival = self.now + self.delay(peer, server);
        let link = &mut self.peers[peer].links[server];
        link.last_message_at = link.last_message_at.max(arrival);
        let arrival = link.last_message_at;
        self.schedule(arrival, Some(peer), move |_| {
            if let Some(subscription) = subscription.upgrade() {
                receive(&subscription);
            }
        });
    }
}

impl Subscription {
    fn dispatch(&self, message: &Message, is_own: bool) {
        match (message, self.listener.upgrade()) {
            (Message::Removed(key, removal), Some(listener)) if is_own => listener.own_removal_returned(key, *removal),
            (Message::Removed(key, removal), Some(listener)) => listener.removed(key, *removal),
            (Message::Cleared, Some(listener)) if !is_own => listener.cleared(),
            _ => {}
        }
        if let Message::Unlocked(key) | Message::Removed(key, _) = message {
            self.waiters.wake(key);
        }
    }
}
