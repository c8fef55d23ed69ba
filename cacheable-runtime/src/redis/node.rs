//! One Redis server: its connection, the queue in front of it, and its circuit breaker.
//!
//! A single task owns the connection. While it has none the breaker is open, requests fail at once,
//! and the task alone pays for finding out whether the server is back.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::stream::FuturesOrdered;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{Cmd, ConnectionAddr, FromRedisValue, Value};
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::batch::{self, Operation, Request};
use super::dial::{Dialer, Obstacle};
use super::failure::{Failure, Outcome, parse};
use super::gather;
use super::names::Name;
use crate::clock::{AtomicMoment, Moment, Throttle};

const MAX_BATCH: usize = 1024;
/// Further requests wait and leave as one larger batch, which is cheaper for both sides.
const MAX_BATCHES_IN_FLIGHT: usize = 4;
/// A batch of this size leaves without waiting for more, so that Redis works while other callers still run.
const WORTHWHILE_BATCH: usize = 32;
/// Notices a silent server when no caller would, and keeps Redis's time.
const PING_INTERVAL: Duration = Duration::from_millis(500);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_millis(400);

/// What all nodes of one cache have in common.
pub(super) struct Network {
    pub dialer: Dialer,
    pub is_cluster: bool,
    /// Two keys that never exist. Deleting them shows a server to be a primary outside any Cluster.
    pub probe_keys: [Name; 2],
    pub errors: AtomicU64,
    pub outages: AtomicU64,
    /// A Cluster that is down still answers, so no breaker shows it. It counts as down until then.
    pub cluster_down_until: AtomicMoment,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum State {
    Starting,
    Up,
    Down(Obstacle),
}

pub(super) struct Node {
    pub address: ConnectionAddr,
    /// `None` while the breaker is open.
    queue: Mutex<Option<VecDeque<Request>>>,
    has_work: Notify,
    has_enough_work: Notify,
    pub state: watch::Sender<State>,
    /// A moment here, and a time in milliseconds that Redis's clock had not passed by then.
    clock: Mutex<(Moment, u64)>,
    pub retired: CancellationToken,
    warnings: Throttle,
}

impl Node {
    pub fn new(address: ConnectionAddr) -> Self {
        Self {
            address,
            queue: Mutex::new(Some(VecDeque::new())),
            has_work: Notify::new(),
            has_enough_work: Notify::new(),
            state: watch::Sender::new(State::Starting),
            clock: Mutex::default(),
            retired: CancellationToken::new(),
            warnings: Throttle::default(),
        }
    }

    pub fn is_up(&self) -> bool {
        *self.state.borrow() == State::Up
    }

    /// Queues the request now, ahead of any made later. It runs even if the future is dropped.
    pub fn submit(
        self: &Arc<Self>,
        operation: Operation,
        is_asking: bool,
    ) -> impl Future<Output = Outcome<Value>> + use<> {
        let (reply, answer) = oneshot::channel();
        gather::enqueue(self, Request { operation, is_asking, queued_at: Moment::now(), reply });
        answer.map(|answer| answer.unwrap_or(Err(Failure::CutOff)))
    }

    /// Runs a command on this very node, following no redirection.
    pub async fn ask<T: FromRedisValue>(self: &Arc<Self>, command: Cmd) -> Outcome<T> {
        parse(self.submit(Operation::Command(command), false).await?)
    }

    pub fn enqueue(&self, requests: impl IntoIterator<Item = Request>) {
        let lengths = self.queue.lock().as_mut().map(|queue| {
            let before = queue.len();
            queue.extend(requests);
            (before, queue.len())
        });
        let Some((before, after)) = lengths else { return };
        if before == 0 {
            self.has_work.notify_one();
        }
        if (before + 1..=after).contains(&WORTHWHILE_BATCH) {
            self.has_enough_work.notify_one();
        }
    }

    /// When Redis's clock reaches `millis`, or a little before.
    pub fn moment_of(&self, millis: u64) -> Moment {
        let (moment, time) = *self.clock.lock();
        let distance = Duration::from_millis(millis.abs_diff(time));
        (if millis < time { moment - distance } else { moment + distance }) - Moment::LAG
    }

    pub fn run(self: Arc<Self>, network: Arc<Network>) -> impl Future<Output = ()> {
        // The task can also end with its runtime, even before it starts. Callers must not wait for it then.
        let node = OpenOnDrop(self);
        async move {
            node.0.retired.run_until_cancelled(node.0.keep_connected(&network)).await;
        }
    }

    async fn keep_connected(self: &Arc<Self>, network: &Network) {
        let mut pause = Duration::ZERO;
        loop {
            let obstacle = match timeout(network.dialer.connect_timeout(), self.connect(network)).await {
                Ok(Ok(connection)) => {
                    let connected_at = Moment::now();
                    self.close_breaker();
                    let reason = tokio::select! {
                        reason = self.serve(connection, network) => reason,
                        never = self.keep_time() => never,
                    };
                    if connected_at.elapsed() > Duration::from_secs(1) {
                        pause = Duration::ZERO;
                    }
                    network.outages.fetch_add(1, Ordering::Relaxed);
                    Obstacle::Outage(reason)
                }
                Ok(Err(obstacle)) => obstacle,
                Err(_) => Obstacle::Outage("no answer".into()),
            };
            if self.warnings.allows() {
                let (Obstacle::Outage(reason) | Obstacle::Setting(reason)) = &obstacle;
                tracing::warn!(server = %self.address, %reason, "Redis is unavailable; calls go on without it");
            }
            self.open_breaker(obstacle);
            sleep(pause.mul_f32(0.5 + fastrand::f32() / 2.0)).await;
            pause = (pause * 2).clamp(Duration::from_millis(25), LONGEST_RETRY_PAUSE);
        }
    }

    async fn connect(&self, network: &Network) -> Result<MultiplexedConnection, Obstacle> {
        let mut connection = network.dialer.connect(&network.dialer.data_node(&self.address)?).await?;
        let probe = async {
            if !network.is_cluster {
                let [one, other] = &network.probe_keys;
                redis::cmd("UNLINK").arg(&one[..]).arg(&other[..]).exec_async(&mut connection).await?;
            }
            let sent_at = Moment::now();
            // As a script, this also fails while Redis loads its data, or if the user may run none.
            let time = redis::cmd("EVAL").arg("return redis.call('TIME')").arg(0).query_async(&mut connection).await?;
            self.set_clock(sent_at, time);
            Ok::<(), Obstacle>(())
        };
        timeout(network.dialer.timeout * 2, probe)
            .await
            .map_err(|_| Obstacle::Outage("answers are too slow".into()))??;
        Ok(connection)
    }

    /// Sends batches until the connection is no good, and says why.
    async fn serve(&self, connection: MultiplexedConnection, network: &Network) -> String {
        let mut in_flight = FuturesOrdered::new();
        let mut answered = 0_u64;
        let mut had_company = false;
        loop {
            tokio::select! {
                biased;
                Some((result, recipients, answered_before)) = in_flight.next() => {
                    let recipients: batch::Recipients = recipients;
                    let answers: Vec<Outcome<Value>> = match result {
                        Ok(Ok(answers)) => answers,
                        Ok(Err(error)) => return self.lose(&error),
                        Err(_) if answered == answered_before => return self.lose(&"no answer"),
                        Err(_) => {
                            self.note_error(network, &Failure::TimedOut);
                            recipients.fail(&Failure::TimedOut);
                            continue;
                        }
                    };
                    answered += 1;
                    for failure in answers.iter().filter_map(|answer| answer.as_ref().err()) {
                        if failure.ends_connection() {
                            return self.lose(failure);
                        } else if *failure == Failure::CutOff {
                            network.cluster_down_until.set(Moment::now() + PING_INTERVAL);
                        } else if matches!(failure, Failure::Refused(_)) {
                            self.note_error(network, failure);
                        }
                    }
                    recipients.deliver(answers);
                }
                () = self.has_work.notified(), if in_flight.len() < MAX_BATCHES_IN_FLIGHT => {
                    // Callers that are ready to run get their requests into this batch. For a lone caller, the
                    // yield would only wake another thread.
                    if had_company || !in_flight.is_empty() {
                        tokio::select! {
                            biased;
                            () = self.has_enough_work.notified() => {}
                            () = tokio::task::yield_now() => {}
                        }
                    }
                    let requests = self.next_batch(network);
                    had_company = requests.len() > 1;
                    if !requests.is_empty() {
                        let (pipeline, recipients) = batch::pack(requests, network.is_cluster);
                        let exchange = timeout(network.dialer.timeout, batch::exchange(connection.clone(), pipeline));
                        in_flight.push_back(async move { (exchange.await, recipients, answered) });
                    }
                }
            }
        }
    }

    /// Takes requests from the queue, and fails those that have waited a whole time-out in it.
    fn next_batch(&self, network: &Network) -> Vec<Request> {
        let mut requests: Vec<Request> = {
            let mut queue = self.queue.lock();
            let Some(queue) = queue.as_mut() else { return Vec::new() };
            if queue.len() > MAX_BATCH {
                self.has_work.notify_one();
            }
            queue.drain(..queue.len().min(MAX_BATCH)).collect()
        };
        let too_old = Moment::now() - network.dialer.timeout - Moment::LAG;
        for request in requests.extract_if(.., |request| request.queued_at < too_old) {
            self.note_error(network, &Failure::TimedOut);
            let _ = request.reply.send(Err(Failure::TimedOut));
        }
        requests
    }

    async fn keep_time(self: &Arc<Self>) -> String {
        loop {
            sleep(PING_INTERVAL).await;
            let sent_at = Moment::now();
            if let Ok(time) = self.ask(redis::cmd("TIME")).await {
                self.set_clock(sent_at, time);
            }
        }
    }

    fn set_clock(&self, sent_at: Moment, (seconds, micros): (u64, u64)) {
        *self.clock.lock() = (sent_at, seconds.saturating_mul(1000).saturating_add(micros.div_ceil(1000)));
    }

    fn note_error(&self, network: &Network, failure: &Failure) {
        network.errors.fetch_add(1, Ordering::Relaxed);
        if self.warnings.allows() {
            tracing::warn!(server = %self.address, %failure, "a call to Redis failed");
        }
    }

    /// Opens the breaker before any caller hears of the failure, so that none tries again and waits twice.
    fn lose(&self, reason: &dyn std::fmt::Display) -> String {
        let reason = reason.to_string();
        self.open_breaker(Obstacle::Outage(reason.clone()));
        reason
    }

    fn open_breaker(&self, obstacle: Obstacle) {
        self.state.send_replace(State::Down(obstacle));
        let waiting = self.queue.lock().take();
        drop(waiting);
    }

    fn close_breaker(&self) {
        self.queue.lock().get_or_insert_default();
        if self.state.send_replace(State::Up) != State::Starting {
            tracing::info!(server = %self.address, "Redis is back");
        }
    }
}

struct OpenOnDrop(Arc<Node>);

impl Drop for OpenOnDrop {
    fn drop(&mut self) {
        self.0.open_breaker(Obstacle::Outage("the cache has stopped".into()));
    }
}
