//! Working with the block and allow lists.

use std::sync::Arc;
use std::time::Duration;

use crate::base::Error;
use crate::control::{Caller, Listing};
use crate::state::{Cache, Context};

/// The block and allow lists that all processes share, from [`Cache::callers`]. Together they hold
/// 10,000 callers.
///
/// Each change returns whether the caller was listed before, and reaches other processes within 250 ms.
#[derive(Clone, Debug)]
pub struct Callers {
    pub(super) cache: Cache,
}

impl Callers {
    /// Blocks a caller for a time, or for good with `Duration::MAX`.
    pub async fn block(&self, caller: &Caller, time: Duration) -> Result<bool, Error> {
        self.cache.inner.callers.set(caller, Some((Listing::Blocked, time))).await
    }

    /// Exempts a caller from every block for a time, or for good with `Duration::MAX`.
    pub async fn allow(&self, caller: &Caller, time: Duration) -> Result<bool, Error> {
        self.cache.inner.callers.set(caller, Some((Listing::Allowed, time))).await
    }

    /// Takes exactly this name, address or range off its list.
    pub async fn remove(&self, caller: &Caller) -> Result<bool, Error> {
        self.cache.inner.callers.set(caller, None).await
    }

    /// The list that covers the caller, from this process's copy.
    pub fn listing(&self, caller: &Caller) -> Option<Listing> {
        self.cache.inner.callers.listing(caller)
    }

    /// Refreshes the copy, and returns every entry with the time that it has left.
    pub async fn all(&self) -> Result<Vec<(Caller, Listing, Duration)>, Error> {
        self.cache.inner.callers.refresh().await?;
        Ok(self.cache.inner.callers.all())
    }
}

impl Caller {
    /// Runs the future, and counts its misses against this caller. It does not reach spawned tasks.
    pub fn scope<F: Future>(self, future: F) -> impl Future<Output = F::Output> {
        let future = Box::pin(future);
        async move { Context { caller: Some(Arc::new(self)), ..Context::current() }.around(future).await }
    }
}
