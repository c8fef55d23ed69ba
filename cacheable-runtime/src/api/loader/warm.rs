//! Loading many keys ahead of the traffic.

use std::pin::pin;
use std::sync::Arc;

use futures_util::{Stream, StreamExt, stream};

use super::{IfFresh, Loader, Task};

const MAX_REPORTED_FAILURES: usize = 100;

/// How many of a warm-up's arguments have ended in each way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// This process ran the body.
    pub loaded: u64,
    /// The entry was there, another process loaded it, a filter ruled it out, or the cache only evicts.
    pub skipped: u64,
    /// The call returned an error.
    pub failed: u64,
}

/// The report of a warm-up.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WarmUp<A> {
    /// The final counts.
    pub progress: Progress,
    /// The first 100 arguments that failed, each with its error's text.
    pub failures: Vec<(A, String)>,
}

impl<A: Clone + Send + 'static> Loader<A> {
    /// Called after each argument of a warm-up.
    pub fn on_progress(self, hook: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { on_progress: Some(Arc::new(hook)), ..self }
    }

    /// Loads each argument whose entry is missing. Processes that warm up together share the work.
    pub async fn warm(&self, arguments: impl IntoIterator<Item = A>) -> WarmUp<A> {
        self.warm_stream(stream::iter(arguments)).await
    }

    /// As [`warm`](Self::warm), taking arguments only as fast as they are loaded.
    pub async fn warm_stream(&self, arguments: impl Stream<Item = A>) -> WarmUp<A> {
        let calls = arguments.map(|argument| async move {
            (argument.clone(), self.runner.call(&self.cache, argument, IfFresh::Skip, Task::Callers).await)
        });
        let mut outcomes = pin!(calls.buffer_unordered(self.runner.concurrency));
        let mut report = WarmUp { progress: Progress::default(), failures: Vec::new() };
        while let Some((argument, outcome)) = outcomes.next().await {
            match outcome {
                Ok(true) => report.progress.loaded += 1,
                Ok(false) => report.progress.skipped += 1,
                Err(error) => {
                    report.progress.failed += 1;
                    if report.failures.len() < MAX_REPORTED_FAILURES {
                        report.failures.push((argument, error));
                    }
                }
            }
            if let Some(hook) = &self.on_progress {
                hook(report.progress);
            }
            tokio::task::consume_budget().await;
        }
        report
    }
}
