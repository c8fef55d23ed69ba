//! `detach = true`: a write that finishes even if its caller hangs up.

use std::panic::resume_unwind;

use tokio::runtime::Handle;
use tracing::Instrument;

use crate::context::Context;
use crate::inner::Cache;

/// Runs the write in a task on the caller's runtime, which its resources may need.
pub(crate) async fn detach<F>(cache: Option<Cache>, write: F) -> F::Output
where
    F: Future<Output: Send> + Send + 'static,
{
    let write = Box::pin(write);
    let Ok(runtime) = Handle::try_current() else { return write.await };
    let write = Context::current().around(write).in_current_span();
    let task = match cache {
        Some(cache) => runtime.spawn(cache.inner.tasks.track_write(write)),
        None => runtime.spawn(write),
    };
    match task.await.map_err(|error| error.try_into_panic()) {
        Ok(output) => output,
        Err(Ok(panic)) => resume_unwind(panic),
        // The runtime is shutting down, and is about to drop the caller too.
        Err(Err(_)) => std::future::pending().await,
    }
}
