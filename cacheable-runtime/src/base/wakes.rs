//! Noticing that a future has awaited something that we do not know of, such as another pool or an HTTP call.
//!
//! A watched future is polled with a waker that notes each wake-up. Something that is ready at once, such as a task that has
//! ended, causes no wake-up. But most of tokio's resources then spend a unit of the task's budget, so the watch counts that too.
//! Our own futures inside it mark their wake-ups and their units as expected.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::LocalKey;

use tokio::task::coop::{has_budget_remaining, poll_proceed};

/// Tokio gives a task 128 units. Inside `unconstrained` they never end.
const MAX_BUDGET: usize = 256;

thread_local! {
    /// The address of the watch whose future this thread is polling. Zero inside one of our own futures.
    static WATCH: Cell<usize> = const { Cell::new(0) };
    static IS_EXPECTED_WAKE: Cell<bool> = const { Cell::new(false) };
    /// What our own futures have spent in the watch's present poll.
    static EXPECTED_UNITS: Cell<usize> = const { Cell::new(0) };
}

#[derive(Default)]
pub(crate) struct WakeWatch {
    has_strayed: AtomicBool,
    has_spent_budget: AtomicBool,
    /// Tokio wakes a task that has used up its budget, though it has waited for nothing. That can come after a later poll.
    has_run_out_of_budget: AtomicBool,
}

struct WatchingWaker {
    watch: Arc<WakeWatch>,
    inner: Waker,
}

struct ExpectedWaker(Waker);

impl WakeWatch {
    pub fn poll<F: Future>(self: &Arc<Self>, future: Pin<&mut F>, context: &Context<'_>) -> Poll<F::Output> {
        let waker = Waker::from(Arc::new(WatchingWaker { watch: Arc::clone(self), inner: context.waker().clone() }));
        let poll = || while_set(&WATCH, Arc::as_ptr(self).addr(), || future.poll(&mut Context::from_waker(&waker)));
        while_set(&EXPECTED_UNITS, 0, || {
            let (poll, units) = count_units(poll);
            self.has_spent_budget.fetch_or(units > EXPECTED_UNITS.get(), Relaxed);
            self.has_run_out_of_budget.fetch_or(!has_budget_remaining(), Relaxed);
            poll
        })
    }

    pub fn note_strayed(&self) {
        self.has_strayed.store(true, Relaxed);
    }

    /// Something else has woken it. Another run may find that thing ready, and so not show this.
    pub fn has_strayed(&self) -> bool {
        self.has_strayed.load(Relaxed)
    }

    /// It has awaited a task, a channel, a lock, a timer or a socket of tokio's, whether or not that was ready.
    pub fn has_spent_budget(&self) -> bool {
        self.has_spent_budget.load(Relaxed)
    }
}

impl Wake for WatchingWaker {
    fn wake(self: Arc<Self>) {
        // A combinator such as `join_all` wakes itself while it is polled.
        let is_from_inside = WATCH.get() == Arc::as_ptr(&self.watch).addr();
        if !(IS_EXPECTED_WAKE.get() || is_from_inside || self.watch.has_run_out_of_budget.load(Relaxed)) {
            self.watch.note_strayed();
        }
        self.inner.wake_by_ref();
    }
}

impl Wake for ExpectedWaker {
    fn wake(self: Arc<Self>) {
        while_set(&IS_EXPECTED_WAKE, true, || self.0.wake_by_ref());
    }
}

/// Whether this code runs in a watched future, and in none of our own.
#[inline(always)]
pub(crate) fn is_watched() -> bool {
    WATCH.get() != 0
}

/// Polls something that a body with `reads = auto` may wait for. Any other wait stops the caching of that function.
#[inline(always)]
pub fn poll_expected<T>(context: &mut Context<'_>, poll: impl FnOnce(&mut Context<'_>) -> Poll<T>) -> Poll<T> {
    if !is_watched() {
        return poll(context);
    }
    let waker = Waker::from(Arc::new(ExpectedWaker(context.waker().clone())));
    let (poll, units) = count_units(|| while_set(&WATCH, 0, || poll(&mut Context::from_waker(&waker))));
    EXPECTED_UNITS.set(EXPECTED_UNITS.get() + units);
    poll
}

/// [`poll_expected`] for a whole future.
#[inline(always)]
pub fn expected<F: Future + ?Sized>(mut future: Pin<&mut F>) -> impl Future<Output = F::Output> {
    poll_fn(move |context| poll_expected(context, |context| future.as_mut().poll(context)))
}

/// Also gives the units of the task's budget that `act` has spent.
fn count_units<Output>(act: impl FnOnce() -> Output) -> (Output, usize) {
    let before = budget_left();
    (act(), before.saturating_sub(budget_left()))
}

/// Tokio does not tell the number, so this takes every unit. Dropping the first one then restores them all.
fn budget_left() -> usize {
    let mut context = Context::from_waker(Waker::noop());
    let take = || match has_budget_remaining().then(|| poll_proceed(&mut context))? {
        Poll::Ready(unit) => Some(unit),
        Poll::Pending => None,
    };
    let mut units = std::iter::from_fn(take).take(MAX_BUDGET);
    let Some(_first) = units.next() else { return 0 };
    units.fold(1, |count, unit| {
        unit.made_progress();
        count + 1
    })
}

fn while_set<T: Copy, Output>(cell: &'static LocalKey<Cell<T>>, value: T, act: impl FnOnce() -> Output) -> Output {
    struct Restore<T: Copy + 'static>(&'static LocalKey<Cell<T>>, T);

    impl<T: Copy> Drop for Restore<T> {
        fn drop(&mut self) {
            self.0.set(self.1);
        }
    }

    let _restore = Restore(cell, cell.replace(value));
    act()
}
