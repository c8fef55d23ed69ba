//! One Redis server: its connection, the queue in front of it, and its circuit breaker.
//!
//! A single task owns the connection. While it has none the breaker is open, requests fail at once,
//! and the task alone pays for finding out whether the server is back.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{Cmd, ConnectionAddr, FromRedisValue, Value};
use tokio::sync::{oneshot, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::batch::{Operation, Request};
use super::dial::{Dialer, Obstacle};
use super::failure::{Failure, Outcome, parse};
use super::gather;
use super::line::{Dispatcher, Event, Line};
use super::names::Name;
use crate::clock::{AtomicMoment, Moment, Throttle};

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
    pub line: Line,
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
            line: Line::new(),
            state: watch::Sender::new(State::Starting),
            clock: Mutex::default(),
            retired: CancellationToken::new(),
            warnings: Throttle::default(),
        }
    }

    pub fn is_up(&self) -> bool {
        *self.state.borrow() == State::Up
    }

    /// A node that has yet to connect is neither up nor down.
    pub fn is_down(&self) -> bool {
        matches!(*self.state.borrow(), State::Down(_))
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
        let mut dispatcher = Dispatcher::new(&self.line, connection, network);
        loop {
            match dispatcher.next().await {
                Event::Ready(requests) => dispatcher.send(self.without_overdue(requests, network)),
                Event::Landed(mut batch) => match batch.take_answers() {
                    Ok(answers) => match self.inspect(&answers, network) {
                        Ok(()) => batch.recipients.deliver(answers),
                        Err(failure) => return self.lose(failure),
                    },
                    Err(error) => return self.lose(&error),
                },
                Event::TimedOut { batch, is_silent } => {
                    if is_silent {
                        return self.lose(&"no answer");
                    }
                    self.note_error(network, &Failure::TimedOut);
                    batch.recipients.fail(&Failure::TimedOut);
                }
            }
        }
    }

    /// Notes the failures among the answers, up to one that ends the connection.
    fn inspect<'a>(&self, answers: &'a [Outcome<Value>], network: &Network) -> Result<(), &'a Failure> {
        for failure in answers.iter().filter_map(|answer| answer.as_ref().err()) {
            if failure.ends_connection() {
                return Err(failure);
            } else if *failure == Failure::CutOff {
                network.cluster_down_until.set(Moment::now() + PING_INTERVAL);
            } else if matches!(failure, Failure::Refused(_)) {
                self.note_error(network, failure);
            }
        }
        Ok(())
    }

    /// Fails the requests that have waited a whole time-out in the queue.
    fn without_overdue(&self, mut requests: Vec<Request>, network: &Network) -> Vec<Request> {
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
        self.line.cut();
    }

    fn close_breaker(&self) {
        self.line.mend();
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
