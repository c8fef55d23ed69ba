//! One Redis server: its connection, the queue in front of it, and its circuit breaker.
//!
//! One task opens the connection and sends the queue. While it has no connection the breaker is open: requests fail at
//! once, and only that task waits to find out whether the server is back.

use std::future::pending;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::Mutex;
use redis::{Cmd, ConnectionAddr, FromRedisValue, Value};
use tokio::sync::{oneshot, watch};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::connect_error::ConnectError;
use super::dialect::Dialect;
use super::dispatcher::{Dispatcher, Event};
use super::error::parse;
use super::error::{Refusal, RefusalKind, RequestError, RequestResult};
use super::network::Network;
use super::packer::{Packer, Span};
use super::pipeline::Answers;
use super::probe::{PROBE, Time, tested_connection};
use super::request::{Answer, Name, Operation, Priority, Request};
use super::request_queue::{Batch, RequestQueue};
use super::upkeep::{End, PROBE_INTERVAL, Upkeep};
use super::wire::Wire;
use crate::base::{Backoff, CoarseInstant, Host, Throttle};

const LONGEST_RETRY_PAUSE: Duration = Duration::from_millis(400);
/// How many time-outs a request may spend in the queue of a server that keeps answering.
const LONGEST_QUEUE_WAIT: u32 = 40;

/// A connection that has passed its probe.
pub(super) struct Link {
    pub wire: Wire,
    pub span: Span,
    /// `None` if it is still to be found out.
    pub dialect: Option<Dialect>,
    pub peer: Option<SocketAddr>,
    pub login_valid_for: Option<Duration>,
}

/// Redis's clock showed `millis`, rounded up, at some moment between the other two.
#[derive(Clone, Copy, Default)]
struct ClockReading {
    sent_at: CoarseInstant,
    millis: u64,
    received_at: CoarseInstant,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum State {
    Starting,
    Up,
    Down(ConnectError),
}

pub(crate) struct Node {
    pub address: ConnectionAddr,
    pub(super) queue: RequestQueue,
    pub state: watch::Sender<State>,
    clock: Mutex<ClockReading>,
    dialect: AtomicU8,
    generation: AtomicU64,
    /// The connection on which reads may go. Any other may have reached a server that has lost writes.
    trusted_generation: AtomicU64,
    is_in_doubt: AtomicBool,
    pub retired: CancellationToken,
    /// A hash tag that belongs to this node.
    pub hash_tag: Mutex<String>,
    warnings: Throttle,
    /// Apart, since the wrong setting often comes just after an error that says less.
    setting_warnings: Throttle,
}

impl Node {
    pub fn new(address: ConnectionAddr) -> Self {
        Self {
            address,
            queue: RequestQueue::new(),
            state: watch::Sender::new(State::Starting),
            clock: Mutex::default(),
            dialect: AtomicU8::new(0),
            generation: AtomicU64::new(0),
            trusted_generation: AtomicU64::new(u64::MAX),
            is_in_doubt: AtomicBool::new(false),
            retired: CancellationToken::new(),
            hash_tag: Mutex::new("a".to_owned()),
            warnings: Throttle::default(),
            setting_warnings: Throttle::default(),
        }
    }

    pub fn is_up(&self) -> bool {
        *self.state.borrow() == State::Up
    }

    /// A node that has yet to connect is neither up nor down.
    pub fn is_down(&self) -> bool {
        matches!(*self.state.borrow(), State::Down(_))
    }

    /// Changes with each new connection, which may have reached another server under the same name. No two nodes share one.
    pub fn generation(&self) -> u64 {
        self.generation.load(Ordering::SeqCst)
    }

    pub fn is_trusted(&self) -> bool {
        self.trusted_generation.load(Ordering::SeqCst) == self.generation()
    }

    pub fn is_in_doubt(&self) -> bool {
        self.is_in_doubt.load(Ordering::SeqCst)
    }

    pub fn trust(&self, generation: u64) {
        self.trusted_generation.store(generation, Ordering::SeqCst);
        self.is_in_doubt.store(false, Ordering::SeqCst);
    }

    /// It counts as an outage, though writes go on.
    pub fn doubt(&self, network: &Network) {
        self.trusted_generation.store(u64::MAX, Ordering::SeqCst);
        if !self.is_in_doubt.swap(true, Ordering::SeqCst) {
            network.outages.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Queues the request now. It runs even if the future is dropped.
    pub fn submit(
        self: &Arc<Self>,
        operation: Operation,
        priority: Priority,
    ) -> impl Future<Output = RequestResult<Answer>> + use<> {
        self.submit_redirected(operation, priority, false)
    }

    /// `is_asking` if it follows an `ASK`.
    pub fn submit_redirected(
        self: &Arc<Self>,
        operation: Operation,
        priority: Priority,
        is_asking: bool,
    ) -> impl Future<Output = RequestResult<Answer>> + use<> {
        let (reply, answer) = oneshot::channel();
        let request = Request { operation, priority, is_asking, queued_at: CoarseInstant::now(), reply };
        super::pipelined::send(self, request);
        answer.map(|answer| answer.unwrap_or(Err(RequestError::Unavailable)))
    }

    /// Runs a command on this very node, following no redirection.
    pub async fn ask<T: FromRedisValue>(self: &Arc<Self>, operation: impl Into<Operation>) -> RequestResult<T> {
        parse(self.submit(operation.into(), Priority::InOrder).await?.into_value())
    }

    /// The same on a connection of its own, since some proxies close the connection on a command that they do not know.
    pub async fn ask_apart(&self, command: &Cmd, network: &Network) -> RequestResult<Value> {
        // Twice, since a connection can also break by chance.
        for _ in 0..2 {
            let connector = &network.connector;
            let mut connection = connector.connect(&self.address, None).await.map_err(|_| RequestError::Unavailable)?;
            let mut commands = connection.commands.clone();
            let exchange = async {
                redis::cmd("GET").arg(&self.probe_key(network)[..]).exec_async(&mut commands).await?;
                Ok::<_, ConnectError>(commands.send_packed_command(command).await)
            };
            match connection.drive(connector.in_time(exchange)).await.map_err(|_| RequestError::Unavailable)? {
                Ok(Value::ServerError(error)) => return Err(RequestError::of_server(&error)),
                Ok(value) => return Ok(value),
                Err(_) => {}
            }
        }
        Err(RequestError::Refused(Refusal {
            kind: RefusalKind::Unsupported,
            text: "it is not supported, and closes the connection".into(),
        }))
    }

    pub(super) fn probe_key(&self, network: &Network) -> Name {
        network.probe_key(&self.hash_tag.lock(), "")
    }

    /// Tries a write, and reads the server's clock.
    pub(super) fn probe(self: &Arc<Self>, network: &Network) -> impl Future<Output = RequestResult<Answer>> + use<> {
        self.submit(PROBE.call(&[self.probe_key(network)]).into(), Priority::Urgent)
    }

    /// When Redis's clock reaches `millis`, or a little before.
    pub fn local_time_of(&self, millis: u64) -> CoarseInstant {
        let ClockReading { sent_at: moment, millis: time, .. } = *self.clock.lock();
        let distance = Duration::from_millis(millis.abs_diff(time));
        (if millis < time { moment - distance } else { moment + distance }) - CoarseInstant::LAG
    }

    /// A time in milliseconds that Redis's clock has reached.
    pub fn time(&self) -> u64 {
        let ClockReading { millis, received_at, .. } = *self.clock.lock();
        let since = received_at.elapsed().saturating_sub(CoarseInstant::LAG);
        millis.saturating_sub(1).saturating_add(since.as_millis() as u64)
    }

    pub fn dialect(&self) -> Dialect {
        Dialect::ALL[usize::from(self.dialect.load(Ordering::Relaxed))]
    }

    pub(super) fn set_dialect(&self, dialect: Dialect) {
        self.dialect.store(dialect as u8, Ordering::Relaxed);
    }

    pub(super) fn trial_of_dialect(&self, network: &Network) -> super::Commands {
        Dialect::trial(&network.probe_key(&self.hash_tag.lock(), &crate::base::token()), network.is_cluster())
    }

    pub fn run(self: Arc<Self>, network: Arc<Network>, host: Arc<Host>) -> impl Future<Output = ()> {
        // The task can be cancelled even before it starts. Callers must not wait for it then.
        let node = OpenOnDrop(self);
        async move {
            node.0.retired.run_until_cancelled(node.0.keep_connected(&network, &host)).await;
        }
    }

    async fn keep_connected(self: &Arc<Self>, network: &Arc<Network>, host: &Arc<Host>) {
        let mut backoff = Backoff::new(Duration::ZERO, LONGEST_RETRY_PAUSE);
        loop {
            // Calls wait for a new node, but not for as long as a provider of credentials may take.
            let fail_waiting_calls = async {
                sleep(network.connector.connect_timeout()).await;
                self.queue.close();
                pending().await
            };
            let attempt = tokio::select! {
                attempt = self.connect(network, host) => attempt,
                never = fail_waiting_calls => never,
            };
            let error = match attempt {
                Ok(link) => {
                    let connected_at = CoarseInstant::now();
                    let reason = self.serve_with_successors(link, network, host).await;
                    if connected_at.elapsed() > Duration::from_secs(1) {
                        backoff.reset();
                    }
                    network.outages.fetch_add(1, Ordering::Relaxed);
                    ConnectError::Outage(reason)
                }
                Err(error) => error,
            };
            let warnings =
                if matches!(error, ConnectError::Setting(_)) { &self.setting_warnings } else { &self.warnings };
            if warnings.allows() {
                tracing::warn!(server = %self.address, reason = %error, "Redis is unavailable; calls go on without it");
            }
            self.open_breaker(error);
            sleep(backoff.next_pause()).await;
        }
    }

    pub(super) async fn connect(&self, network: &Network, host: &Arc<Host>) -> Result<Link, ConnectError> {
        let link = tested_connection(self, network, host).await?;
        // It is never taken back, since a read that is under way may have been split.
        network.is_sharded.fetch_or(link.span != Span::AnyKeys, Ordering::Relaxed);
        Ok(link)
    }

    /// Sends pipelines until a connection fails, and says why.
    async fn serve_with_successors(
        self: &Arc<Self>,
        mut link: Link,
        network: &Arc<Network>,
        host: &Arc<Host>,
    ) -> String {
        loop {
            let generation = network.connections.fetch_add(1, Ordering::SeqCst).wrapping_add(1);
            self.generation.store(generation.into(), Ordering::SeqCst);
            self.set_dialect(link.dialect.unwrap_or(Dialect::ScriptsOnly));
            self.close_breaker();
            network.primaries_changed.notify_one();
            match self.serve(link, network, host).await {
                End::Failed(reason) => return self.fail_connection(&reason),
                End::Replaced(successor) => link = *successor,
            }
        }
    }

    async fn serve(
        self: &Arc<Self>,
        Link { wire, span, dialect, peer, login_valid_for }: Link,
        network: &Arc<Network>,
        host: &Arc<Host>,
    ) -> End {
        let upkeep = Upkeep {
            node: Arc::clone(self),
            network: Arc::clone(network),
            host: Arc::clone(host),
            peer,
            login_valid_for,
            knows_dialect: dialect.is_some(),
        };
        // In a task, so that its timers are not polled with each pipeline.
        let upkeep = AbortOnDropHandle::new(tokio::spawn(upkeep.run()));
        let packer = Packer::new(span, &network.group_arguments);
        let mut dispatcher = Dispatcher::new(&self.queue, packer, wire, network.connector.timeout);
        let end = tokio::select! {
            biased;
            Err(reason) = self.dispatch(&mut dispatcher, network) => End::Failed(reason),
            end = upkeep => end.unwrap_or_else(|error| End::Failed(error.to_string())),
        };
        if matches!(end, End::Replaced(_)) {
            dispatcher.stop_sending();
            // The successor goes on even if these last answers are lost.
            let _ = self.dispatch(&mut dispatcher, network).await;
        }
        end
    }

    async fn dispatch(self: &Arc<Self>, dispatcher: &mut Dispatcher<'_>, network: &Network) -> Result<(), String> {
        let mut timed_out_at = CoarseInstant::PAST;
        while !dispatcher.is_finished() {
            match dispatcher.next().await {
                Event::Ready(mut batch) => {
                    if !self.is_trusted() {
                        // Dropping a request tells its caller that the node is unavailable.
                        batch.requests.retain(|request| !request.operation.is_reading());
                    }
                    dispatcher.send(self.without_overdue(batch, timed_out_at, network));
                }
                Event::Broken(error) => return Err(self.fail_connection(&error)),
                Event::Answered(mut answers) => {
                    self.resend_unknown_scripts(&mut answers, &mut dispatcher.packer);
                    match self.inspect(&answers, network) {
                        Ok(()) => answers.deliver(),
                        Err(error) => return Err(self.fail_connection(error)),
                    }
                }
                Event::TimedOut { pipeline, is_silent } => {
                    if is_silent {
                        return Err(self.fail_connection(&"no answer"));
                    }
                    timed_out_at = CoarseInstant::now();
                    self.note_error(network, &RequestError::TimedOut);
                    pipeline.fail(&RequestError::TimedOut);
                    // If the server is silent, this opens the breaker without waiting for another caller.
                    drop(self.probe(network));
                }
            }
        }
        Ok(())
    }

    fn resend_unknown_scripts(&self, answers: &mut Answers, packer: &mut Packer<'_>) {
        let unknown = answers.take_unknown_scripts();
        if unknown.refuses_hashes {
            packer.stop_using_hashes();
        }
        if !unknown.requests.is_empty() {
            self.queue.push(unknown.requests);
        }
    }

    /// Notes the failures among the answers, up to one that ends the connection.
    fn inspect<'a>(&self, answers: &'a Answers, network: &Network) -> Result<(), &'a RequestError> {
        for error in answers.errors() {
            if error.ends_connection(network.is_cluster()) {
                return Err(error);
            } else if *error == RequestError::Unavailable {
                network.cluster_down_until.set(CoarseInstant::now() + PROBE_INTERVAL);
            } else if matches!(error, RequestError::Refused(_)) {
                self.note_error(network, error);
            }
        }
        Ok(())
    }

    /// Fails the requests that have waited a whole time-out behind a pipeline that timed out. While the server answers
    /// in time, they wait much longer: failing them would send a burst of calls to the database.
    fn without_overdue(&self, mut batch: Batch, timed_out_at: CoarseInstant, network: &Network) -> Batch {
        let (now, limit) = (CoarseInstant::now() - CoarseInstant::LAG, network.connector.timeout);
        let too_old = (now - limit).min(timed_out_at).max(now - limit * LONGEST_QUEUE_WAIT);
        for request in batch.requests.extract_if(.., |request| request.queued_at < too_old) {
            self.note_error(network, &RequestError::TimedOut);
            let _ = request.reply.send(Err(RequestError::TimedOut));
        }
        batch
    }

    pub(super) fn set_clock(&self, sent_at: CoarseInstant, (seconds, micros): Time) {
        let millis = seconds.saturating_mul(1000).saturating_add(micros.div_ceil(1000));
        *self.clock.lock() = ClockReading { sent_at, millis, received_at: CoarseInstant::now() };
    }

    fn note_error(&self, network: &Network, error: &RequestError) {
        network.errors.fetch_add(1, Ordering::Relaxed);
        if self.warnings.allows() {
            tracing::warn!(server = %self.address, %error, "a call to Redis failed");
        }
    }

    /// Opens the breaker before any caller hears of the error, so that none tries again and waits twice.
    fn fail_connection(&self, reason: &dyn std::fmt::Display) -> String {
        let reason = reason.to_string();
        self.open_breaker(ConnectError::Outage(reason.clone()));
        reason
    }

    fn open_breaker(&self, error: ConnectError) {
        self.state.send_replace(State::Down(error));
        self.queue.close();
    }

    fn close_breaker(&self) {
        self.queue.reopen();
        if matches!(self.state.send_replace(State::Up), State::Down(_)) {
            tracing::info!(server = %self.address, "Redis is back");
        }
    }
}

struct OpenOnDrop(Arc<Node>);

impl Drop for OpenOnDrop {
    fn drop(&mut self) {
        self.0.open_breaker(ConnectError::Outage("the cache has stopped".into()));
    }
}
