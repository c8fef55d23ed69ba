//! Keeping entries warm: warm-up, schedules and the reload queue, which all work through a [`Loader`].

mod queue;
mod schedule;
mod warm;

use std::fmt::Display;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

pub use self::warm::{Progress, WarmUp};
use crate::base::{Error, trace};
use crate::config::Mode;
use crate::key::check_name;
use crate::state::{Cache, Context, LoaderCall};

type Load<A> = Arc<dyn Fn(A) -> BoxFuture<'static, Result<(), String>> + Send + Sync>;

/// A named way to call an annotated function with one argument. Make one with [`Cache::loader`].
///
/// The function decides the key and the options, as on any call. Called by a loader, it waits for
/// other processes as if it had `sync = true`, and takes no backup for an answer.
///
/// ```
/// #[cacheable_runtime::cacheable(key = "price:<id>")]
/// async fn price(id: u64) -> std::io::Result<u32> {
///     Ok(100)
/// }
///
/// # async fn start(cache: cacheable_runtime::Cache) -> Result<(), cacheable_runtime::Error> {
/// let report = cache.loader("prices", price)?.concurrency(16).warm(1..=10_000).await;
/// println!("{:?}", report.progress);
/// # Ok(())
/// # }
/// ```
#[must_use]
pub struct Loader<A> {
    cache: Cache,
    runner: Runner<A>,
    on_progress: Option<Arc<dyn Fn(Progress) + Send + Sync>>,
    /// Numbers this loader's schedules, so that each has its own turn.
    schedules: Arc<AtomicUsize>,
}

/// The part of a loader that tasks hold. It does not keep the cache alive.
struct Runner<A> {
    name: Arc<str>,
    load: Load<A>,
    concurrency: usize,
}

impl<A> Clone for Runner<A> {
    fn clone(&self) -> Self {
        Self { name: Arc::clone(&self.name), load: Arc::clone(&self.load), concurrency: self.concurrency }
    }
}

impl<A> Clone for Loader<A> {
    fn clone(&self) -> Self {
        Self {
            cache: self.cache.clone(),
            runner: self.runner.clone(),
            on_progress: self.on_progress.clone(),
            schedules: Arc::clone(&self.schedules),
        }
    }
}

crate::base::debug!(Loader<A>, |this| name: this.runner.name);

impl<A: Send + 'static> Loader<A> {
    pub(crate) fn new<Call, T, E>(
        cache: Cache,
        name: &str,
        call: impl Fn(A) -> Call + Send + Sync + 'static,
    ) -> Result<Self, Error>
    where
        Call: Future<Output = Result<T, E>> + Send + 'static,
        E: Display,
    {
        check_name("loader", name)?;
        let load: Load<A> = Arc::new(move |argument| {
            call(argument).map(|result| result.map(drop).map_err(|error| error.to_string())).boxed()
        });
        Ok(Self {
            cache,
            runner: Runner { name: name.into(), load, concurrency: 8 },
            on_progress: None,
            schedules: Arc::default(),
        })
    }

    /// How many calls it makes at once, for each warm-up, schedule or queue. 8 by default, and 1 at least.
    pub fn concurrency(mut self, calls: usize) -> Self {
        self.runner.concurrency = calls.max(1);
        self
    }
}

/// What a loader's call does if the entry is there.
#[derive(Clone, Copy, PartialEq)]
enum IfFresh {
    Skip,
    Reload,
}

/// Whose task a loader's call runs in.
#[derive(Clone, Copy)]
enum Task {
    Callers,
    Own,
}

impl<A> Runner<A> {
    /// Makes one call, and says whether it ran the body.
    async fn call(&self, cache: &Cache, argument: A, fresh: IfFresh, task: Task) -> Result<bool, String> {
        // It could store nothing.
        if cache.inner.switch.mode() == Mode::EvictOnly {
            return Ok(false);
        }
        let loader_call = Arc::new(LoaderCall { is_refresh: fresh == IfFresh::Reload, ..LoaderCall::default() });
        let context =
            Context { cache: Some(cache.clone()), loader_call: Some(Arc::clone(&loader_call)), ..Context::current() };
        let call = AssertUnwindSafe(context.around(async {
            let load = (self.load)(argument);
            match task {
                Task::Callers => load.await,
                Task::Own => cache.inner.config.wrap_task(load).await.unwrap_or(Ok(())),
            }
        }));
        call.catch_unwind().await.map_err(|_| "the loader panicked")??;
        Ok(loader_call.has_loaded.load(Ordering::Relaxed))
    }

    /// For work with nobody to report to, or to cancel it. After `max_hold` a load could store nothing anyway.
    async fn call_and_log(&self, cache: &Cache, argument: A, fresh: IfFresh) {
        let call = tokio::time::timeout(cache.inner.config.max_hold, self.call(cache, argument, fresh, Task::Own));
        if let Err(error) = call.await.unwrap_or_else(|_| Err("it took longer than `max_hold`".to_owned())) {
            let error = trace::shown(cache.inner.config.logs_keys, &error).to_string();
            tracing::warn!(loader = &*self.name, ?error, "a reload failed");
        }
    }
}
