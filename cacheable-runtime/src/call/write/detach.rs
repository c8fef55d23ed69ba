//! `detach`: a write that finishes even if its caller hangs up.
//!
//! It runs in the caller's task, with all that task's locals, and moves to a task of its own only when it is dropped.

use std::future::poll_fn;
use std::task::Poll;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::runtime::Handle;
use tracing::Instrument;

use crate::state::{Cache, Context};

struct Detachable<T: Send + 'static> {
    /// `None` once it has ended, and while it is polled, so that a panic leaves nothing to finish.
    write: Option<BoxFuture<'static, Option<T>>>,
    /// The caller's, which the write's resources may need.
    runtime: Handle,
}

impl<T: Send + 'static> Drop for Detachable<T> {
    fn drop(&mut self) {
        if let Some(write) = self.write.take() {
            self.runtime.spawn(write);
        }
    }
}

pub(crate) async fn detach<F>(cache: Option<Cache>, write: F) -> F::Output
where
    F: Future<Output: Send> + Send + 'static,
{
    let write = Box::pin(write);
    let Ok(runtime) = Handle::try_current() else { return write.await };
    let write = Context::current().around(write).in_current_span();
    let write = match cache {
        Some(cache) => cache.inner.config.wrap_task(cache.inner.tasks.track_write(write)),
        None => write.map(Some).boxed(),
    };
    let mut detachable = Detachable { write: Some(write), runtime };
    poll_fn(|context| {
        // There is no output only if the application's `wrap_tasks` hook has dropped the write.
        let Some(mut write) = detachable.write.take() else { return Poll::Pending };
        match write.poll_unpin(context) {
            Poll::Ready(output) => output.map_or(Poll::Pending, Poll::Ready),
            Poll::Pending => {
                detachable.write = Some(write);
                Poll::Pending
            }
        }
    })
    .await
}
