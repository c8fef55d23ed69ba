//! A node's requests on their way: the queue that callers fill, and the pipelines that Redis has yet to answer.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use tokio::sync::Notify;
use tokio::time::{Sleep, sleep};

use super::pipeline::{InFlightPipeline, Request};

const MAX_PIPELINE: usize = 1024;
/// Further requests wait and leave as one larger pipeline, which is cheaper for both sides.
const MAX_PIPELINES_IN_FLIGHT: usize = 4;
/// A pipeline of this size leaves without waiting for more, so that Redis works while other callers still run.
const WORTHWHILE_PIPELINE: usize = 64;

/// The callers' side.
pub(super) struct RequestQueue {
    /// `None` while the breaker is open.
    queue: Mutex<Option<Queue>>,
    has_work: Notify,
    has_enough_work: Notify,
}

#[derive(Default)]
struct Queue {
    requests: VecDeque<Request>,
    /// Set only while the node's task has nothing in flight.
    direct_send: Option<DirectSend>,
    /// What a caller has sent directly, until the node's task takes it over.
    sent: Option<InFlightPipeline>,
}

/// Lets a lone caller send its own request, which saves waking the node's task first.
struct DirectSend {
    sender: Sender,
    /// The answer wakes the node's task, which delivers it like any other.
    task: Waker,
}

#[derive(Clone)]
struct Sender {
    connection: MultiplexedConnection,
    is_cluster: bool,
    timeout: Duration,
}

/// The side of the node's task, for as long as one connection lasts.
pub(super) struct Dispatcher<'a> {
    queue: &'a RequestQueue,
    sender: Sender,
    /// Oldest first.
    in_flight: VecDeque<Sent>,
    answered: u64,
    /// One shared timer. It fires no later than the earliest deadline, so sending a pipeline sets no timer.
    timer: Pin<Box<Sleep>>,
    /// The last pipeline had one request, and none has timed out since.
    allows_direct_send: bool,
}

struct Sent {
    pipeline: InFlightPipeline,
    /// How many pipelines had been answered when it left. `None` if a caller sent it: a caller that then blocks its
    /// thread holds the request back, so its time-out says nothing about Redis.
    answered_before: Option<u64>,
}

pub(super) enum Event {
    /// The oldest pipeline has its answers, or the connection's error.
    Answered(InFlightPipeline),
    /// `is_silent` if Redis had a whole time-out, and answered no other pipeline either.
    TimedOut { pipeline: InFlightPipeline, is_silent: bool },
    /// Requests from the queue, for [`Dispatcher::send`].
    Ready(Vec<Request>),
}

impl RequestQueue {
    pub fn new() -> Self {
        Self { queue: Mutex::new(Some(Queue::default())), has_work: Notify::new(), has_enough_work: Notify::new() }
    }

    /// Drops the requests if the queue is closed.
    pub fn push(&self, requests: impl IntoIterator<Item = Request>) {
        let mut guard = self.queue.lock();
        let Some(queue) = &mut *guard else { return };
        let before = queue.requests.len();
        queue.requests.extend(requests);
        let after = queue.requests.len();
        if let Some(DirectSend { sender, task }) = queue.direct_send.take_if(|_| before == 0 && after <= MAX_PIPELINE) {
            // The first poll sends it. That is under the lock, so that no later request overtakes these.
            let pipeline = queue.sent.insert(sender.pack(queue.requests.drain(..).collect()));
            if pipeline.poll(&mut Context::from_waker(&task)).is_ready() {
                task.wake();
            }
            return;
        }
        drop(guard);
        if before == 0 {
            self.has_work.notify_one();
        }
        if (before + 1..=after).contains(&WORTHWHILE_PIPELINE) {
            self.has_enough_work.notify_one();
        }
    }

    /// Fails what waits, and all that comes until [`reopen`](Self::reopen).
    pub fn close(&self) {
        let queue = self.queue.lock().take();
        drop(queue);
    }

    pub fn reopen(&self) {
        self.queue.lock().get_or_insert_default();
    }
}

impl Sender {
    fn pack(self, requests: Vec<Request>) -> InFlightPipeline {
        InFlightPipeline::new(requests, self.connection, self.is_cluster, Instant::now() + self.timeout)
    }
}

impl<'a> Dispatcher<'a> {
    pub fn new(
        queue: &'a RequestQueue,
        connection: MultiplexedConnection,
        is_cluster: bool,
        timeout: Duration,
    ) -> Self {
        Self {
            queue,
            sender: Sender { connection, is_cluster, timeout },
            in_flight: VecDeque::new(),
            answered: 0,
            timer: Box::pin(sleep(timeout)),
            allows_direct_send: true,
        }
    }

    pub async fn next(&mut self) -> Event {
        let shared = self.queue;
        let has_room = self.in_flight.len() < MAX_PIPELINES_IN_FLIGHT;
        tokio::select! {
            biased;
            event = std::future::poll_fn(|context| self.poll_in_flight(context)) => return event,
            () = shared.has_work.notified(), if has_room => {}
        }
        // Callers that are ready to run get their requests into this pipeline. For a lone caller, the yield would
        // only wake another thread.
        if !self.allows_direct_send || !self.in_flight.is_empty() {
            tokio::select! {
                biased;
                () = shared.has_enough_work.notified() => {}
                () = tokio::task::yield_now() => {}
            }
        }
        let mut queue = shared.queue.lock();
        let Some(queue) = &mut *queue else { return Event::Ready(Vec::new()) };
        self.take_over(queue);
        let length = queue.requests.len();
        if length > MAX_PIPELINE {
            shared.has_work.notify_one();
            return Event::Ready(queue.requests.drain(..MAX_PIPELINE).collect());
        }
        // Swapped, since callers would wait while it is copied.
        Event::Ready(std::mem::replace(&mut queue.requests, VecDeque::with_capacity(length)).into())
    }

    /// They leave at the next call of [`next`](Self::next).
    pub fn send(&mut self, requests: Vec<Request>) {
        self.allows_direct_send = requests.len() <= 1;
        if !requests.is_empty() {
            let pipeline = self.sender.clone().pack(requests);
            self.in_flight.push_back(Sent { pipeline, answered_before: Some(self.answered) });
        }
    }

    fn take_over(&mut self, queue: &mut Queue) {
        queue.direct_send = None;
        self.in_flight.extend(queue.sent.take().map(|pipeline| Sent { pipeline, answered_before: None }));
    }

    fn poll_in_flight(&mut self, context: &mut Context<'_>) -> Poll<Event> {
        if self.in_flight.is_empty()
            && let Some(queue) = &mut *self.queue.queue.lock()
        {
            self.take_over(queue);
            if self.in_flight.is_empty() && queue.requests.is_empty() && self.allows_direct_send {
                queue.direct_send = Some(DirectSend { sender: self.sender.clone(), task: context.waker().clone() });
            }
        }
        // The first poll of each sends it, so all get one, in order.
        for sent in &mut self.in_flight {
            let _ = sent.pipeline.poll(context);
        }
        if let Some(sent) = self.in_flight.pop_front_if(|sent| sent.pipeline.is_answered()) {
            self.answered += 1;
            return Poll::Ready(Event::Answered(sent.pipeline));
        }
        while self.timer.as_mut().poll(context).is_ready() {
            let now = Instant::now();
            if let Some(Sent { pipeline, answered_before }) =
                self.in_flight.pop_front_if(|sent| sent.pipeline.deadline <= now)
            {
                self.allows_direct_send = false;
                return Poll::Ready(Event::TimedOut { pipeline, is_silent: answered_before == Some(self.answered) });
            }
            let wait = self.in_flight.front().map_or(self.sender.timeout, |sent| sent.pipeline.deadline - now);
            // Deadlines are on the system's clock, since a caller's runtime can have a clock of its own.
            self.timer.as_mut().reset(tokio::time::Instant::now() + wait);
        }
        Poll::Pending
    }
}
