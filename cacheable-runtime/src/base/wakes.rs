//! Noticing that a future has waited for something that we do not know of, such as another pool or an HTTP call.
//!
//! A watched future is polled with a waker that notes each wake-up. Our own futures inside it mark theirs as expected.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::LocalKey;

thread_local! {
    /// The address of the watch whose future this thread is polling. Zero inside one of our own futures.
    static WATCH: Cell<usize> = const { Cell::new(0) };
    static IS_EXPECTED_WAKE: Cell<bool> = const { Cell::new(false) };
}

#[derive(Default)]
pub(crate) struct WakeWatch {
    has_strayed: AtomicBool,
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
        let poll = while_set(&WATCH, Arc::as_ptr(self).addr(), || future.poll(&mut Context::from_waker(&waker)));
        self.has_run_out_of_budget.fetch_or(!tokio::task::coop::has_budget_remaining(), Relaxed);
        poll
    }

    pub fn note_strayed(&self) {
        self.has_strayed.store(true, Relaxed);
    }

    pub fn has_strayed(&self) -> bool {
        self.has_strayed.load(Relaxed)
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
    while_set(&WATCH, 0, || poll(&mut Context::from_waker(&waker)))
}

/// [`poll_expected`] for a whole future.
#[inline(always)]
pub fn expected<F: Future + ?Sized>(mut future: Pin<&mut F>) -> impl Future<Output = F::Output> {
    poll_fn(move |context| poll_expected(context, |context| future.as_mut().poll(context)))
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
