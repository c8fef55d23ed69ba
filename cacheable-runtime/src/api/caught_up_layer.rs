//! A `tower` layer that lets a client read its own writes.

use std::sync::Arc;
use std::task::{self, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::Request;
use http::request::Parts;

use crate::state::Cache;

/// Holds back the response to each request that may have written until [`Cache::caught_up`] has returned, so that the
/// client's next request sees the write. It never fails a request.
///
/// ```
/// # let cache = cacheable_runtime::Cache::isolated();
/// let layer = cacheable_runtime::CaughtUpLayer::new(&cache);
/// ```
#[derive(Clone)]
#[must_use]
pub struct CaughtUpLayer {
    cache: Cache,
    timeout: Duration,
    may_write: Arc<dyn Fn(&Parts) -> bool + Send + Sync>,
}

/// The service that a [`CaughtUpLayer`] makes.
#[derive(Clone, Debug)]
pub struct CaughtUp<S> {
    layer: CaughtUpLayer,
    inner: S,
}

impl CaughtUpLayer {
    /// It waits 250 ms at most, after each request whose method is not `GET`, `HEAD`, `OPTIONS` or `TRACE`.
    pub fn new(cache: &Cache) -> Self {
        let may_write = Arc::new(|request: &Parts| !request.method.is_safe());
        Self { cache: cache.clone(), timeout: Duration::from_millis(250), may_write }
    }

    /// The longest wait. After that, this process does without its entries until the follower has caught up.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Chooses the requests that may write, in place of their method.
    pub fn when(self, may_write: impl Fn(&Parts) -> bool + Send + Sync + 'static) -> Self {
        Self { may_write: Arc::new(may_write), ..self }
    }
}

impl<S> tower_layer::Layer<S> for CaughtUpLayer {
    type Service = CaughtUp<S>;

    fn layer(&self, inner: S) -> CaughtUp<S> {
        CaughtUp { layer: self.clone(), inner }
    }
}

impl<S, Body> tower_service::Service<Request<Body>> for CaughtUp<S>
where
    S: tower_service::Service<Request<Body>, Future: Send + 'static, Response: Send, Error: Send>,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<S::Response, S::Error>>;

    fn poll_ready(&mut self, context: &mut task::Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let (parts, body) = request.into_parts();
        let wait = (self.layer.may_write)(&parts).then(|| (self.layer.cache.clone(), self.layer.timeout));
        let response = self.inner.call(Request::from_parts(parts, body));
        Box::pin(async move {
            // A request that fails may have committed too.
            let response = response.await;
            if let Some((cache, timeout)) = wait {
                let _ = tokio::time::timeout(timeout, cache.caught_up()).await;
            }
            response
        })
    }
}

crate::base::debug!(CaughtUpLayer, |this| timeout: this.timeout);
