//! Keeping one caller's requests in one pipeline. A connection's task can run on another thread, and would otherwise
//! send the first of them alone.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::pin;

type Flush = fn();

thread_local! {
    /// `Some` inside [`pipelined`]. A store that holds requests back leaves the function that sends them.
    static SCOPE: RefCell<Option<Option<Flush>>> = const { RefCell::new(None) };
}

/// Runs the future so that the requests that it makes between two waits are sent together.
pub(crate) async fn pipelined<F: Future>(future: F) -> F::Output {
    // Tokio's budget would cut a poll short.
    let mut future = pin!(tokio::task::unconstrained(future));
    poll_fn(|context| {
        let _scope = Scope::unless_nested();
        future.as_mut().poll(context)
    })
    .await
}

/// The same for requests that are queued without a wait.
pub(crate) fn together<T>(queue: impl FnOnce() -> T) -> T {
    let _scope = Scope::unless_nested();
    queue()
}

/// Has `flush` called at the end of this poll. False outside [`pipelined`], where a request is to be sent at once.
pub(crate) fn hold_back(flush: Flush) -> bool {
    SCOPE.try_with(|scope| scope.borrow_mut().as_mut().map(|held| *held = Some(flush)).is_some()) == Ok(true)
}

struct Scope;

impl Scope {
    fn unless_nested() -> Option<Self> {
        let open = |scope: &RefCell<Option<Option<Flush>>>| {
            let is_outermost = scope.borrow().is_none();
            scope.borrow_mut().get_or_insert_default();
            is_outermost
        };
        if SCOPE.try_with(open) == Ok(true) { Some(Self) } else { None }
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        if let Some(flush) = SCOPE.take().flatten() {
            flush();
        }
    }
}
