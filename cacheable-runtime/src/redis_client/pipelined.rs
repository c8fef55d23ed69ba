//! Keeping one caller's requests in one pipeline. A connection's task can run on another thread, and would otherwise
//! send the first of them alone.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

use super::node::Node;
use super::request::Request;

/// The requests of one poll. The list keeps its room from one to the next.
#[derive(Default)]
struct HeldBack {
    is_open: bool,
    requests: Vec<(Arc<Node>, Request)>,
}

/// A list that has grown past this is given back.
const KEPT_REQUESTS: usize = 64;

thread_local! {
    static HELD_BACK: RefCell<HeldBack> = RefCell::default();
}

/// Runs the future so that the requests that it makes between two waits are sent together.
pub(crate) async fn pipelined<F: Future>(future: F) -> F::Output {
    // Tokio's budget would cut a poll short.
    let mut future = pin!(tokio::task::unconstrained(future));
    poll_fn(|context| together(|| future.as_mut().poll(context))).await
}

/// The same for requests that are queued without a wait.
pub(crate) fn together<T>(queue: impl FnOnce() -> T) -> T {
    let was_open = HELD_BACK.try_with(|held| std::mem::replace(&mut held.borrow_mut().is_open, true));
    let _scope = if was_open == Ok(false) { Some(Scope) } else { None };
    queue()
}

/// Queues the request now, or at the end of [`together`]. Behind an open breaker it fails at once.
pub(super) fn send(node: &Arc<Node>, request: Request) {
    let mut unsent = Some(request);
    let _ = HELD_BACK.try_with(|held| {
        let HeldBack { is_open: true, requests } = &mut *held.borrow_mut() else { return };
        if requests.iter().rev().take(KEPT_REQUESTS).any(|(known, _)| Arc::ptr_eq(known, node)) || node.is_up() {
            requests.extend(unsent.take().map(|request| (Arc::clone(node), request)));
        }
    });
    unsent.into_iter().for_each(|request| node.queue.push([request]));
}

struct Scope;

impl Drop for Scope {
    fn drop(&mut self) {
        let mut requests = HELD_BACK.take().requests;
        while let Some(node) = requests.first().map(|(node, _)| Arc::clone(node)) {
            let mut own = requests.extract_if(.., |(known, _)| Arc::ptr_eq(known, &node)).map(|(_, request)| request);
            node.queue.push(&mut own);
            // A closed queue takes none.
            own.for_each(drop);
        }
        requests.shrink_to(KEPT_REQUESTS);
        HELD_BACK.with_borrow_mut(|held| held.requests = requests);
    }
}
