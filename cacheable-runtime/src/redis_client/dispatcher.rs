//! The pipelines of one connection: when the next may leave, and when one has waited too long.
//!
//! A pipeline has `redis_timeout`, and more time for as long as bytes flow at [`LEAST_RATE`] or faster.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};

use super::packer::{Packed, Packer};
use super::pipeline::{Answers, InFlightPipeline};
use super::request_queue::{Batch, RequestQueue};
use super::wire::Wire;

/// Further requests wait and leave as one larger pipeline, which is cheaper for both sides.
const MAX_PIPELINES_IN_FLIGHT: usize = 8;
/// A pipeline of this size leaves without waiting for more, so that Redis works while other callers still run.
const LEAST_WORTHWHILE_PIPELINE: usize = 16;
/// No more large reads leave while this much is expected. Redis holds an answer in memory until it has been taken.
const MAX_LARGE_READ_BYTES_IN_FLIGHT: usize = 1 << 20;
/// In bytes a second.
const LEAST_RATE: f64 = 1e6;
/// What the system may take for sending at once. Its progress cannot be seen, so it gets its time in advance.
const SEND_BUFFER: usize = 4 << 20;
/// A server that moves fewer bytes in a whole time-out counts as silent.
const LEAST_FLOW: u64 = 8 << 10;
/// The timer is on another thread than the socket, so after a pause of the process it can be the first to fire.
const SECOND_LOOK: Duration = Duration::from_millis(5);

pub(super) struct Dispatcher<'a> {
    queue: &'a RequestQueue,
    pub packer: Packer<'a>,
    wire: Wire,
    timeout: Duration,
    /// Oldest first.
    in_flight: VecDeque<Sent>,
    answered: u64,
    /// One shared timer. It fires no later than the earliest deadline, so sending a pipeline sets no timer.
    timer: Pin<Box<Sleep>>,
    /// The last pipeline had one request.
    has_lone_caller: bool,
    is_sending: bool,
}

struct Sent {
    pipeline: InFlightPipeline,
    requests: usize,
    commands: usize,
    request_bytes: usize,
    large_read_bytes: usize,
    #[cfg(feature = "metrics")]
    left_at: Instant,
    deadline: Instant,
    /// How many pipelines had been answered, and how many bytes had flowed, when it left.
    answered_before: u64,
    flowed_before: u64,
    /// How many bytes had flowed when its deadline was last extended.
    flowed_at_extension: Option<u64>,
}

pub(super) enum Event {
    /// Those of the oldest pipeline.
    Answered(Answers),
    /// The callers wait until the dispatcher is dropped.
    Broken(std::io::Error),
    /// `is_silent` if Redis had a whole time-out, and gave no other sign of life either.
    TimedOut { pipeline: InFlightPipeline, is_silent: bool },
    /// Requests from the queue, for [`Dispatcher::send`].
    Ready(Batch),
}

fn time_to_move(bytes: u64) -> Duration {
    Duration::from_secs_f64(bytes as f64 / LEAST_RATE)
}

impl<'a> Dispatcher<'a> {
    pub fn new(queue: &'a RequestQueue, packer: Packer<'a>, wire: Wire, timeout: Duration) -> Self {
        let timer = Box::pin(sleep(timeout));
        Self {
            queue,
            packer,
            wire,
            timeout,
            in_flight: VecDeque::new(),
            answered: 0,
            timer,
            has_lone_caller: true,
            is_sending: true,
        }
    }

    /// Leaves what is queued to another connection.
    pub fn stop_sending(&mut self) {
        self.is_sending = false;
    }

    pub fn is_finished(&self) -> bool {
        !self.is_sending && self.in_flight.is_empty()
    }

    pub async fn next(&mut self) -> Event {
        let queue = self.queue;
        let has_room = self.is_sending && self.in_flight.len() < MAX_PIPELINES_IN_FLIGHT;
        let large_read_bytes: usize = self.in_flight.iter().map(|sent| sent.large_read_bytes).sum();
        let takes_large_reads = large_read_bytes < MAX_LARGE_READ_BYTES_IN_FLIGHT;
        tokio::select! {
            biased;
            event = std::future::poll_fn(|context| self.poll_in_flight(context)) => return event,
            () = queue.wait_for_work(takes_large_reads), if has_room => {}
        }
        // Callers that are ready to run get their requests into this pipeline. For a lone caller, the yield would
        // only wake another thread.
        if !self.has_lone_caller || !self.in_flight.is_empty() {
            // The more work Redis already has, the longer the next pipeline can grow.
            let unanswered: usize = self.in_flight.iter().map(|sent| sent.requests).sum();
            tokio::select! {
                biased;
                () = queue.wait_for_length(LEAST_WORTHWHILE_PIPELINE.max(unanswered / 2)) => {}
                () = tokio::task::yield_now() => {}
            }
        }
        Event::Ready(queue.take(takes_large_reads))
    }

    /// They leave at the next call of [`next`](Self::next).
    pub fn send(&mut self, Batch { requests, large_read_bytes }: Batch) {
        self.has_lone_caller = requests.len() <= 1;
        if requests.is_empty() {
            return;
        }
        let count = requests.len();
        let Packed { commands, recipients, reads } = self.packer.pack(requests);
        let request_bytes = commands.bytes.len();
        let unanswered = request_bytes + self.in_flight.iter().map(|sent| sent.request_bytes).sum::<usize>();
        let now = Instant::now();
        self.in_flight.push_back(Sent {
            pipeline: InFlightPipeline { recipients, reads },
            commands: commands.count,
            requests: count,
            request_bytes,
            large_read_bytes,
            #[cfg(feature = "metrics")]
            left_at: now,
            deadline: now + self.timeout + time_to_move(SEND_BUFFER.min(unanswered) as u64),
            answered_before: self.answered,
            flowed_before: self.wire.flow.bytes(),
            flowed_at_extension: None,
        });
        self.wire.send(commands);
    }

    fn poll_in_flight(&mut self, context: &mut Context<'_>) -> Poll<Event> {
        let end = self.wire.poll(context);
        if let Some(sent) = self.in_flight.pop_front_if(|sent| self.wire.has_answers(sent.commands)) {
            self.answered += 1;
            #[cfg(feature = "metrics")]
            metrics::histogram!("cacheable_redis_seconds").record(sent.left_at.elapsed());
            return Poll::Ready(Event::Answered(sent.pipeline.with_answers(self.wire.take(sent.commands))));
        } else if end.is_ready() {
            return end.map(Event::Broken);
        }
        while self.timer.as_mut().poll(context).is_ready() {
            let (now, flowed) = (Instant::now(), self.wire.flow.bytes());
            if let Some(sent) = self.in_flight.pop_front_if(|sent| sent.has_timed_out(now, flowed, self.timeout)) {
                self.wire.skip(sent.commands);
                let is_silent = sent.answered_before == self.answered && flowed - sent.flowed_before < LEAST_FLOW;
                return Poll::Ready(Event::TimedOut { pipeline: sent.pipeline, is_silent });
            }
            let latest = now + self.timeout;
            self.timer.as_mut().reset(self.in_flight.front().map_or(latest, |sent| sent.deadline.min(latest)));
        }
        Poll::Pending
    }
}

impl Sent {
    /// Extends a deadline that has passed, by the time that the bytes since the last extension have earned.
    fn has_timed_out(&mut self, now: Instant, flowed: u64, timeout: Duration) -> bool {
        if now < self.deadline {
            return false;
        }
        let extension = match self.flowed_at_extension.replace(flowed) {
            None => time_to_move(flowed - self.flowed_before).max(SECOND_LOOK),
            Some(before) if flowed - before >= LEAST_FLOW => time_to_move(flowed - before),
            Some(_) => return true,
        };
        self.deadline = now + extension.min(timeout.max(SECOND_LOOK));
        false
    }
}
