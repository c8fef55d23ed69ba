//! A `tower` layer that runs each request in its tenant's namespace.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};

use futures_util::future::BoxFuture;
use http::request::Parts;
use http::{Request, Response};
use http_body::{Body, Frame, SizeHint};

use crate::state::{Cache, Context};

type Tenant = Arc<dyn Fn(&Parts) -> Option<String> + Send + Sync>;

/// [Scopes](Cache::scope) each request to a [namespace](Cache::namespace), from the handler to the last byte of a streamed
/// response.
///
/// ```
/// #[derive(Clone)]
/// struct Tenant(String);
///
/// # let cache = cacheable_runtime::Cache::isolated();
/// // Your authentication puts the tenant into the request's extensions.
/// let layer = cacheable_runtime::NamespaceLayer::new(&cache, |request| {
///     request.extensions.get().map(|Tenant(name)| name.clone())
/// });
/// ```
#[derive(Clone)]
#[must_use]
pub struct NamespaceLayer {
    cache: Cache,
    tenant: Tenant,
}

/// The service that a [`NamespaceLayer`] makes.
#[derive(Clone, Debug)]
pub struct Namespaced<S> {
    layer: NamespaceLayer,
    inner: S,
}

/// The body of a [`Namespaced`] service's response.
pub struct NamespacedBody<B> {
    body: Pin<Box<B>>,
    /// The server polls a body after the handler's future has ended.
    context: Context,
}

impl NamespaceLayer {
    /// `tenant` gives the namespace's name. Take it from what has been authenticated. A request without one names no tenant,
    /// so only its shared entries are cached.
    pub fn new(cache: &Cache, tenant: impl Fn(&Parts) -> Option<String> + Send + Sync + 'static) -> Self {
        cache.inner.switch.note_tenants();
        Self { cache: cache.clone(), tenant: Arc::new(tenant) }
    }
}

impl<S> tower_layer::Layer<S> for NamespaceLayer {
    type Service = Namespaced<S>;

    fn layer(&self, inner: S) -> Namespaced<S> {
        Namespaced { layer: self.clone(), inner }
    }
}

impl<S, In, Out> tower_service::Service<Request<In>> for Namespaced<S>
where
    S: tower_service::Service<Request<In>, Response = Response<Out>, Future: Send + 'static>,
{
    type Response = Response<NamespacedBody<Out>>;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<Self::Response, S::Error>>;

    fn poll_ready(&mut self, context: &mut task::Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (NamespaceLayer { cache, tenant }, (parts, body)) = (&self.layer, request.into_parts());
        let cache = Some(tenant(&parts).map_or_else(|| cache.clone(), |name| cache.namespace(name)));
        let in_call = Context { cache: cache.clone(), ..Context::current() };
        let response = in_call.around_call(|| self.inner.call(Request::from_parts(parts, body)));
        Box::pin(async move {
            // An outer layer may have added to the context since the call.
            let context = Context { cache, ..Context::current() };
            let response = context.clone().around(response).await?;
            Ok(response.map(|body| NamespacedBody { body: Box::pin(body), context }))
        })
    }
}

impl<B: Body> Body for NamespacedBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        task: &mut task::Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let Self { body, context } = self.get_mut();
        context.clone().around_call(|| body.as_mut().poll_frame(task))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// A [`GuardLayer`](crate::GuardLayer) around it makes empty responses.
impl<B: Default> Default for NamespacedBody<B> {
    fn default() -> Self {
        Self { body: Box::pin(B::default()), context: Context::default() }
    }
}

crate::base::debug!(NamespacedBody<B>);

crate::base::debug!(NamespaceLayer);
