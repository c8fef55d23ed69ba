//! Keeping one caller's requests in one batch. A node's task runs on another thread, and would otherwise
//! leave with the first of them.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

use super::batch::Request;
use super::node::Node;

type Gathered = Vec<(Arc<Node>, Vec<Request>)>;

thread_local!(static GATHERED: RefCell<Option<Gathered>> = const { RefCell::new(None) });

/// Runs the future so that what it asks of a node between two waits is queued in one piece.
pub(crate) async fn together<F: Future>(future: F) -> F::Output {
    // Tokio's budget would cut a poll short.
    let mut future = pin!(tokio::task::unconstrained(future));
    poll_fn(|context| {
        let _gathering = Gathering::unless_nested();
        future.as_mut().poll(context)
    })
    .await
}

/// Queues the request: now, or inside [`together`] at the end of this poll.
pub(super) fn enqueue(node: &Arc<Node>, request: Request) {
    let mut request = Some(request);
    let _ = GATHERED.try_with(|gathered| {
        let Some(gathered) = &mut *gathered.borrow_mut() else { return };
        match gathered.iter_mut().find(|(known, _)| Arc::ptr_eq(known, node)) {
            Some((_, requests)) => requests.extend(request.take()),
            // Behind an open breaker it fails at once.
            None if !node.is_up() => {}
            None => gathered.push((Arc::clone(node), request.take().into_iter().collect())),
        }
    });
    if let Some(request) = request {
        node.line.enqueue([request]);
    }
}

struct Gathering;

impl Gathering {
    fn unless_nested() -> Option<Self> {
        let start = |gathered: &RefCell<Option<Gathered>>| {
            let is_outermost = gathered.borrow().is_none();
            gathered.borrow_mut().get_or_insert_default();
            is_outermost
        };
        if GATHERED.try_with(start) == Ok(true) { Some(Self) } else { None }
    }
}

impl Drop for Gathering {
    fn drop(&mut self) {
        for (node, requests) in GATHERED.take().into_iter().flatten() {
            node.line.enqueue(requests);
        }
    }
}
