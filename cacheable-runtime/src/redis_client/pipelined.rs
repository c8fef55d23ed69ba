//! Keeping one caller's requests in one pipeline. A connection's task can run on another thread, and would otherwise
//! send the first of them alone.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

use super::node::Node;
use super::request::Request;

type HeldBack = Vec<(Arc<Node>, Vec<Request>)>;

thread_local! {
    /// `Some` inside [`pipelined`]: the requests of this poll.
    static HELD_BACK: RefCell<Option<HeldBack>> = const { RefCell::new(None) };
}

/// Runs the future so that the requests that it makes between two waits are sent together.
pub(crate) async fn pipelined<F: Future>(future: F) -> F::Output {
    // Tokio's budget would cut a poll short.
    let mut future = pin!(tokio::task::unconstrained(future));
    poll_fn(|context| together(|| future.as_mut().poll(context))).await
}

/// The same for requests that are queued without a wait.
pub(crate) fn together<T>(queue: impl FnOnce() -> T) -> T {
    let is_outermost = HELD_BACK.try_with(|held| held.borrow().is_none() && held.replace(Some(Vec::new())).is_none());
    let _scope = if is_outermost == Ok(true) { Some(Scope) } else { None };
    queue()
}

/// Queues the request now, or at the end of [`together`]. Behind an open breaker it fails at once.
pub(super) fn send(node: &Arc<Node>, request: Request) {
    let mut unsent = Some(request);
    let _ = HELD_BACK.try_with(|held| {
        let Some(held) = &mut *held.borrow_mut() else { return };
        match held.iter_mut().find(|(known, _)| Arc::ptr_eq(known, node)) {
            Some((_, requests)) => requests.extend(unsent.take()),
            None if node.is_up() => held.push((Arc::clone(node), unsent.take().into_iter().collect())),
            None => {}
        }
    });
    unsent.into_iter().for_each(|request| node.queue.push([request]));
}

struct Scope;

impl Drop for Scope {
    fn drop(&mut self) {
        HELD_BACK.take().into_iter().flatten().for_each(|(node, requests)| node.queue.push(requests));
    }
}
