//! A fixed number of permits, and the queue of calls that wait for one.
//!
//! A short queue is served in order. In a queue that stands, the oldest call is the one whose caller is about to give
//! up, and a permit is wasted on it. So the newest goes first then. This is known as adaptive LIFO.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::base::{Clock, CoarseInstant};

/// A queue stands once it has not been empty for this long.
const STANDS_AFTER: Duration = Duration::from_millis(100);
/// Past this length, each new call that can be shed takes the place of the oldest one.
const MAX_QUEUE: usize = 10_000;

pub(super) struct PermitPool {
    state: Mutex<State>,
    clock: Clock,
}

struct State {
    /// Zero while any call is queued.
    free: usize,
    queue: BTreeMap<Position, Queued>,
    next_number: u64,
    last_empty_at: CoarseInstant,
}

/// When the call began, and a number that tells apart the calls of one instant.
type Position = (CoarseInstant, u64);

struct Queued {
    grant: oneshot::Sender<Permit>,
    can_shed: bool,
}

/// Dropping it hands it to a queued call.
pub(crate) struct Permit(Option<Arc<PermitPool>>);

/// A place in the queue. Dropping it leaves the queue.
pub(super) struct Ticket {
    pool: Arc<PermitPool>,
    position: Position,
    grant: oneshot::Receiver<Permit>,
}

impl PermitPool {
    pub fn new(permits: usize, clock: Clock) -> Arc<Self> {
        let state = State { free: permits, queue: BTreeMap::new(), next_number: 0, last_empty_at: CoarseInstant::PAST };
        Arc::new(Self { state: Mutex::new(state), clock })
    }

    /// A free permit, or else a place in the queue.
    pub fn take(self: &Arc<Self>, began_at: CoarseInstant, can_shed: bool) -> Result<Permit, Ticket> {
        let mut state = self.state.lock();
        if state.free > 0 {
            state.free -= 1;
            return Ok(Permit(Some(Arc::clone(self))));
        }
        if state.queue.is_empty() {
            state.last_empty_at = self.clock.now();
        }
        let (sender, grant) = oneshot::channel();
        let position = state.push(began_at, Queued { grant: sender, can_shed });
        if can_shed && state.queue.len() > MAX_QUEUE {
            state.queue.extract_if(.., |_, queued| queued.can_shed).next();
        }
        Err(Ticket { pool: Arc::clone(self), position, grant })
    }

    pub fn queue_length(&self) -> usize {
        self.state.lock().queue.len()
    }

    fn release(self: Arc<Self>) {
        let mut state = self.state.lock();
        let stands = self.clock.now().since(state.last_empty_at) >= STANDS_AFTER;
        while let Some((_, next)) = if stands { state.queue.pop_last() } else { state.queue.pop_first() } {
            match next.grant.send(Permit(Some(Arc::clone(&self)))) {
                Ok(()) => return,
                Err(mut unwanted) => unwanted.0 = None,
            }
        }
        state.free += 1;
    }
}

impl State {
    fn push(&mut self, began_at: CoarseInstant, queued: Queued) -> Position {
        self.next_number += 1;
        self.queue.insert((began_at, self.next_number), queued);
        (began_at, self.next_number)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if let Some(pool) = self.0.take() {
            pool.release();
        }
    }
}

impl Ticket {
    /// `None` if the call is shed because the queue is full.
    pub async fn granted(&mut self) -> Option<Permit> {
        (&mut self.grant).await.ok()
    }

    /// Makes this the newest call, since a new caller waits for its result.
    pub fn renew(&mut self) {
        let mut state = self.pool.state.lock();
        // In a queue that does not stand yet, that would send it to the back.
        let now = self.pool.clock.now();
        if now.since(state.last_empty_at) >= STANDS_AFTER
            && let Some(queued) = state.queue.remove(&self.position)
        {
            self.position = state.push(now, queued);
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.pool.state.lock().queue.remove(&self.position);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn queue_up(pool: &Arc<PermitPool>, count: usize, can_shed: bool) -> Vec<Ticket> {
        (0..count).filter_map(|_| pool.take(pool.clock.now(), can_shed).err()).collect()
    }

    fn answered(tickets: &mut [Ticket]) -> Vec<(usize, Option<Permit>)> {
        let answer = |(index, ticket): (usize, &mut Ticket)| Some((index, ticket.granted().now_or_never()?));
        tickets.iter_mut().enumerate().filter_map(answer).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn the_oldest_goes_first_until_the_queue_stands() {
        let pool = PermitPool::new(1, Clock::tokio());
        let permit = pool.take(CoarseInstant::PAST, false).ok();
        let mut tickets = queue_up(&pool, 4, false);
        drop(permit);
        let (index, permit) = answered(&mut tickets).remove(0);
        assert_eq!(index, 0);
        tokio::time::advance(STANDS_AFTER * 2).await;
        drop(permit);
        let (index, permit) = answered(&mut tickets[1..]).remove(0);
        assert_eq!(index, 2);
        tickets[1].renew();
        drop(permit);
        assert_eq!(answered(&mut tickets[1..3]).remove(0).0, 0);
    }

    #[tokio::test(start_paused = true)]
    async fn a_full_queue_sheds_the_oldest_call_that_can_be_shed() {
        let pool = PermitPool::new(0, Clock::tokio());
        let _patient = queue_up(&pool, 1, false);
        let mut tickets = queue_up(&pool, MAX_QUEUE, true);
        assert!(matches!(answered(&mut tickets)[..], [(0, None)]));
        assert_eq!(pool.queue_length(), MAX_QUEUE);
        drop(tickets);
        assert_eq!(pool.queue_length(), 1);
    }
}
