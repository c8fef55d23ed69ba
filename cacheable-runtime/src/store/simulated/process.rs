//! One simulated process: its requests, and the faults that can strike it.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::time::Duration;

use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::network::{Link, Network, Peer, State, Subscription};
use super::server::SimulatedServer;
use crate::base::{Clock, millis};
use crate::store::types::{Listener, StoreError, StoreResult};
use crate::store::waiters::Waiters;

/// Far past any time-out.
const NEVER_MILLIS: u64 = 60_000;

/// A process on a [`Network`]. `Builder::simulated` gives it a cache.
#[derive(Clone)]
pub struct Process {
    pub(super) network: Network,
    pub(super) id: usize,
}

/// Faults.
impl Process {
    /// A new process, which reaches every server.
    pub fn start(network: &Network) -> Self {
        let mut state = network.state();
        state.peers.push(Peer { links: vec![Link::default(); network.server_count], ..Peer::default() });
        Self { network: network.clone(), id: state.peers.len() - 1 }
    }

    /// Breaks the connection to a server. Requests on their way may still run, but get no reply.
    pub fn cut(&self, server: usize, time: Duration) {
        self.network.state().cut(self.id, server, time);
    }

    /// Delays all that passes between it and a server, often past the time-out.
    pub fn slow_down(&self, server: usize, time: Duration) {
        self.change(|peer, now| peer.links[server].slow_until = now + millis(time));
    }

    /// The server runs its requests, and does not reply.
    pub fn drop_replies(&self, server: usize, time: Duration) {
        self.change(|peer, now| peer.links[server].drops_replies_until = now + millis(time));
    }

    /// No message reaches it, and it is not told, until it subscribes again.
    pub fn drop_messages(&self) {
        self.change(|peer, _| peer.subscription = None);
    }

    /// Nothing leaves or reaches it, and the work in [`run`](Self::run) stands still.
    pub fn pause(&self, time: Duration) {
        self.change(|peer, now| peer.paused_until = peer.paused_until.max(now + millis(time)));
    }

    /// Nothing leaves it any more, so it frees no lock. The work in [`run`](Self::run) is dropped.
    pub fn kill(&self) {
        self.change(|peer, _| {
            peer.is_killed = true;
            peer.subscription = None;
        });
    }

    /// Runs work as a part of this process.
    pub async fn run(self, work: impl Future<Output = ()>) {
        let mut work = pin!(work);
        loop {
            let pause = poll_fn(|context| {
                match self.change(|peer, now| (peer.is_killed, peer.paused_until.saturating_sub(now))) {
                    (true, _) => Poll::Ready(None),
                    (false, 0) => work.as_mut().poll(context).map(|()| None),
                    (false, left) => Poll::Ready(Some(Duration::from_millis(left))),
                }
            });
            let Some(pause) = pause.await else { return };
            tokio::time::sleep(pause).await;
        }
    }

    pub(super) fn change<T>(&self, change: impl FnOnce(&mut Peer, u64) -> T) -> T {
        let state = &mut *self.network.state();
        change(&mut state.peers[self.id], state.now)
    }
}

/// What its cache does.
impl Process {
    pub(crate) fn clock(&self) -> Clock {
        self.network.clock
    }

    pub(super) fn reachable_servers(&self) -> SmallVec<[usize; 4]> {
        self.change(|peer, now| (0..peer.links.len()).filter(|&server| peer.links[server].cut_until <= now).collect())
    }

    pub(super) fn outages(&self) -> u64 {
        self.change(|peer, _| peer.outages)
    }

    pub(super) fn subscribe(&self, listener: Weak<dyn Listener>, waiters: Arc<Waiters>) {
        self.change(|peer, _| peer.subscription = Some(Arc::new(Subscription { listener, waiters })));
    }

    /// The channel closes if the request is lost.
    pub(super) fn send<T: Send + 'static>(
        &self,
        server: usize,
        command: impl FnOnce(&mut SimulatedServer) -> T + Send + 'static,
    ) -> oneshot::Receiver<StoreResult<T>> {
        let (id, (reply, receiver)) = (self.id, oneshot::channel());
        self.transmit(server, move |state, connection| {
            state.servers[server].now = state.now;
            let answer = command(&mut state.servers[server]);
            state.publish(server, id);
            let is_dropped = state.now < state.peers[id].links[server].drops_replies_until;
            let arrival = state.now + if is_dropped { NEVER_MILLIS } else { state.delay(id, server) };
            state.schedule(arrival, Some(id), move |state| {
                let is_open = state.peers[id].links[server].connection == connection;
                let _ = reply.send(if is_open { Ok(answer) } else { Err(StoreError::Unavailable) });
            });
        });
        receiver
    }

    /// A heartbeat, which comes back as a message. Its loss shows only by the time that passes.
    pub(super) fn echo(&self, server: usize) -> impl Future<Output = ()> + use<> {
        let (id, (echo, receiver)) = (self.id, oneshot::channel());
        self.transmit(server, move |state, _| state.send_message(server, id, |_| echo.send(()).unwrap_or_default()));
        async {
            if receiver.await.is_err() {
                std::future::pending::<()>().await;
            }
        }
    }

    /// `arrive` runs at the server, and is told which connection brought it.
    fn transmit(&self, server: usize, arrive: impl FnOnce(&mut State, u64) + Send + 'static) {
        let (id, state) = (self.id, &mut *self.network.state());
        let delay = state.delay(id, server);
        let peer = &mut state.peers[id];
        let link = &mut peer.links[server];
        if peer.is_killed || state.now < link.cut_until {
            return;
        }
        link.last_request_at = link.last_request_at.max(state.now.max(peer.paused_until) + delay);
        let (arrival, connection, run) = (link.last_request_at, link.connection, state.servers[server].run);
        state.schedule(arrival, None, move |state| {
            let is_open = state.peers[id].links[server].connection == connection;
            if is_open || (state.servers[server].run == run && state.random.bool()) {
                arrive(state, connection);
            }
        });
    }
}
