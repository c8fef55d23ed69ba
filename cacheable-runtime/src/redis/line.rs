//! A node's requests on their way: the queue that callers fill, and the batches that Redis has yet to answer.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use tokio::sync::Notify;
use tokio::time::{Sleep, sleep};

use super::batch::{Batch, Request};
use super::departure::Departure;
use super::node::Network;

const MAX_BATCH: usize = 1024;
/// Further requests wait and leave as one larger batch, which is cheaper for both sides.
const MAX_BATCHES_IN_FLIGHT: usize = 4;
/// A batch of this size leaves without waiting for more, so that Redis works while other callers still run.
const WORTHWHILE_BATCH: usize = 64;

/// The callers' side.
pub(super) struct Line {
    /// `None` while the breaker is open.
    queue: Arc<Mutex<Option<Queue>>>,
    has_work: Notify,
    has_enough_work: Notify,
    departure: Arc<Departure>,
}

#[derive(Default)]
struct Queue {
    requests: VecDeque<Request>,
    /// Set only while the node's task has nothing in flight.
    invitation: Option<Invitation>,
    /// What was sent on the invitation, until it is delivered or the node's task takes it over.
    sent: Option<Batch>,
}

/// Lets a lone caller send its own request. By way of the node's task, the chain of wake-ups would be one longer
/// than Tokio keeps on a thread, and each call would wait for another thread to wake.
struct Invitation {
    outlet: Outlet,
    courier: Waker,
}

/// Woken when a lone caller's answers arrive, it delivers them on the spot. A failure is for the node's task.
struct Courier {
    queue: Weak<Mutex<Option<Queue>>>,
    task: Waker,
}

#[derive(Clone)]
struct Outlet {
    connection: MultiplexedConnection,
    is_cluster: bool,
    timeout: Duration,
}

/// The side of the node's task, for as long as one connection lasts.
pub(super) struct Dispatcher<'a> {
    line: &'a Line,
    outlet: Outlet,
    /// Oldest first, each with the count of batches that had been answered when it left.
    in_flight: VecDeque<(Batch, u64)>,
    answered: u64,
    /// Rings by any deadline, even of a batch to come, so that sending one sets no timer.
    alarm: Pin<Box<Sleep>>,
    /// The last batch had several requests.
    had_company: bool,
}

pub(super) enum Event {
    /// The oldest batch has its answers, or the connection's error.
    Landed(Batch),
    /// `is_silent` if Redis had a whole time-out, and answered no other batch either.
    TimedOut { batch: Batch, is_silent: bool },
    /// Requests from the queue, for [`Dispatcher::send`].
    Ready(Vec<Request>),
}

impl Line {
    pub fn new() -> Self {
        Self {
            queue: Arc::new(Mutex::new(Some(Queue::default()))),
            has_work: Notify::new(),
            has_enough_work: Notify::new(),
            departure: Departure::new(),
        }
    }

    /// Drops the requests if the line is cut.
    pub fn enqueue(&self, requests: impl IntoIterator<Item = Request>) {
        let mut guard = self.queue.lock();
        let Some(queue) = &mut *guard else { return };
        let before = queue.requests.len();
        queue.requests.extend(requests);
        let after = queue.requests.len();
        if let Some(Invitation { outlet, courier }) = &queue.invitation
            && before == 0
            && queue.sent.is_none()
            && after <= MAX_BATCH
        {
            self.departure.expect();
            // Under the lock, so that no later request overtakes these.
            let batch = queue.sent.insert(outlet.clone().pack(queue.requests.drain(..).collect()));
            if batch.poll(&mut Context::from_waker(courier)).is_ready() {
                let courier = courier.clone();
                drop(guard);
                courier.wake();
            }
            return;
        }
        drop(guard);
        if before == 0 {
            self.has_work.notify_one();
        }
        if (before + 1..=after).contains(&WORTHWHILE_BATCH) {
            self.has_enough_work.notify_one();
        }
    }

    /// Fails what waits, and all that comes until [`mend`](Self::mend).
    pub fn cut(&self) {
        let queue = self.queue.lock().take();
        drop(queue);
    }

    pub fn mend(&self) {
        self.queue.lock().get_or_insert_default();
    }
}

impl Courier {
    fn deliver(&self) -> Option<()> {
        let queue = self.queue.upgrade()?;
        let mut context = Context::from_waker(&self.task);
        let has_succeeded = |batch: &mut Batch| batch.poll(&mut context).is_ready() && batch.has_only_values();
        // A waker can be called from anywhere, so it waits for nothing.
        let mut batch = queue.try_lock()?.as_mut()?.sent.take_if(has_succeeded)?;
        let answers = batch.take_answers().ok()?;
        batch.recipients.deliver(answers);
        Some(())
    }
}

impl Wake for Courier {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.deliver().is_none() {
            self.task.wake_by_ref();
        }
    }
}

impl Outlet {
    fn pack(self, requests: Vec<Request>) -> Batch {
        Batch::new(requests, self.connection, self.is_cluster, Instant::now() + self.timeout)
    }
}

impl<'a> Dispatcher<'a> {
    pub fn new(line: &'a Line, connection: MultiplexedConnection, network: &Network) -> Self {
        let timeout = network.dialer.timeout;
        Self {
            line,
            outlet: Outlet { connection, is_cluster: network.is_cluster, timeout },
            in_flight: VecDeque::new(),
            answered: 0,
            alarm: Box::pin(sleep(timeout)),
            had_company: false,
        }
    }

    pub async fn next(&mut self) -> Event {
        let (line, has_room) = (self.line, self.in_flight.len() < MAX_BATCHES_IN_FLIGHT);
        tokio::select! {
            biased;
            event = std::future::poll_fn(|context| self.poll_in_flight(context)) => return event,
            () = line.has_work.notified(), if has_room => {}
        }
        // Callers that are ready to run get their requests into this batch. For a lone caller, the yield would
        // only wake another thread.
        if self.had_company || !self.in_flight.is_empty() {
            tokio::select! {
                biased;
                () = line.has_enough_work.notified() => {}
                () = tokio::task::yield_now() => {}
            }
        }
        let mut queue = line.queue.lock();
        let Some(queue) = &mut *queue else { return Event::Ready(Vec::new()) };
        self.take_over(queue);
        let length = queue.requests.len();
        if length > MAX_BATCH {
            line.has_work.notify_one();
            return Event::Ready(queue.requests.drain(..MAX_BATCH).collect());
        }
        // Swapped, since callers would wait while it is copied.
        Event::Ready(std::mem::replace(&mut queue.requests, VecDeque::with_capacity(length)).into())
    }

    /// They leave at the next call of [`next`](Self::next).
    pub fn send(&mut self, requests: Vec<Request>) {
        self.had_company = requests.len() > 1;
        if !requests.is_empty() {
            self.in_flight.push_back((self.outlet.clone().pack(requests), self.answered));
        }
    }

    fn take_over(&mut self, queue: &mut Queue) {
        queue.invitation = None;
        self.in_flight.extend(queue.sent.take().map(|batch| (batch, self.answered)));
    }

    fn poll_in_flight(&mut self, context: &mut Context<'_>) -> Poll<Event> {
        if self.in_flight.is_empty()
            && let Some(queue) = &mut *self.line.queue.lock()
        {
            self.take_over(queue);
            if self.in_flight.is_empty() && queue.requests.is_empty() && !self.had_company {
                let courier = Courier { queue: Arc::downgrade(&self.line.queue), task: context.waker().clone() };
                queue.invitation = Some(Invitation { outlet: self.outlet.clone(), courier: Arc::new(courier).into() });
            }
        }
        // The first poll of each sends it, so all get one, in order.
        for (batch, _) in &mut self.in_flight {
            let _ = batch.poll(context);
        }
        if let Some((batch, _)) = self.in_flight.pop_front_if(|(batch, _)| batch.has_landed()) {
            self.answered += 1;
            return Poll::Ready(Event::Landed(batch));
        }
        while self.alarm.as_mut().poll(context).is_ready() {
            let (now, timeout) = (Instant::now(), self.outlet.timeout);
            let excused_until = self.line.departure.time() + timeout;
            let deadline = match self.in_flight.front() {
                Some((batch, _)) if now < batch.deadline => batch.deadline,
                Some((batch, _)) => excused_until.min(batch.deadline + timeout),
                None => now + timeout,
            };
            if let Some((batch, answered_before)) = self.in_flight.pop_front_if(|_| deadline <= now) {
                let is_silent = answered_before == self.answered && excused_until <= now;
                return Poll::Ready(Event::TimedOut { batch, is_silent });
            }
            // Deadlines are on the system's clock, since a caller's runtime can have a clock of its own.
            self.alarm.as_mut().reset(tokio::time::Instant::now() + (deadline - now));
        }
        Poll::Pending
    }
}
