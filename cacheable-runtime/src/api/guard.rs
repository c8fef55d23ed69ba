//! A `tower` layer that refuses blocked callers, and counts misses against the others.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::request::Parts;
use http::{Request, Response, StatusCode};
use ipnet::IpNet;

use super::Callers;
use crate::base::Error;
use crate::control::{Caller, Listing};
use crate::state::Cache;

type Extract<T> = Arc<dyn Fn(&Parts) -> Option<T> + Send + Sync>;

/// Answers `403 Forbidden` if a request's name or address is blocked and neither is allowed. Other requests
/// run as their name, or else as their address.
///
/// ```
/// use std::net::SocketAddr;
///
/// # let cache = cacheable_runtime::Cache::isolated();
/// # let _ = || {
/// // Your server puts the peer's address into the request's extensions.
/// let layer = cacheable_runtime::GuardLayer::new(&cache, |request| request.extensions.get().map(SocketAddr::ip));
/// # };
/// ```
#[derive(Clone)]
#[must_use]
pub struct GuardLayer {
    callers: Callers,
    peer: Extract<IpAddr>,
    name: Option<Extract<String>>,
    proxies: Arc<[IpNet]>,
}

/// The service that a [`GuardLayer`] makes.
#[derive(Clone, Debug)]
pub struct Guard<S> {
    layer: GuardLayer,
    inner: S,
}

impl GuardLayer {
    /// `peer` gives the address of the request's socket, which each server keeps in an extension of its own.
    pub fn new(cache: &Cache, peer: impl Fn(&Parts) -> Option<IpAddr> + Send + Sync + 'static) -> Self {
        Self { callers: cache.callers(), peer: Arc::new(peer), name: None, proxies: Arc::default() }
    }

    /// Also knows callers by name. Take it from what has been authenticated, or anyone can get another blocked.
    pub fn name(self, name: impl Fn(&Parts) -> Option<String> + Send + Sync + 'static) -> Self {
        Self { name: Some(Arc::new(name)), ..self }
    }

    /// Believes `X-Forwarded-For` as far as these addresses or ranges wrote it. By default it is ignored.
    ///
    /// # Errors
    /// If one is not an address or a range.
    pub fn trust_proxies(self, proxies: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, Error> {
        let parse = |text: &str| {
            let network = text.parse::<Caller>().ok().and_then(|caller| caller.network());
            network
                .ok_or_else(|| Error::setting("trust_proxies", format_args!("{text:?} is not an address or a range")))
        };
        Ok(Self { proxies: proxies.into_iter().map(|text| parse(text.as_ref())).collect::<Result<_, _>>()?, ..self })
    }

    /// Walks back from the socket. Each trusted proxy vouches for the hop before it, and nothing further. If a proxy
    /// does not know that hop, there is no address: its own would stand for many callers.
    fn address(&self, request: &Parts) -> Option<IpAddr> {
        let mut address = (self.peer)(request)?.to_canonical();
        let headers = request.headers.get_all("x-forwarded-for").into_iter().rev();
        let mut hops = headers.flat_map(|header| header.as_bytes().rsplit(|&byte| byte == b','));
        while self.proxies.iter().any(|proxy| proxy.contains(&address))
            && let Some(hop) = hops.next()
        {
            address = parse_hop(hop)?.to_canonical();
        }
        Some(address)
    }
}

fn parse_hop(hop: &[u8]) -> Option<IpAddr> {
    let hop = str::from_utf8(hop).ok()?.trim();
    hop.trim_matches(['[', ']']).parse().ok().or_else(|| Some(hop.parse::<SocketAddr>().ok()?.ip()))
}

impl<S> tower_layer::Layer<S> for GuardLayer {
    type Service = Guard<S>;

    fn layer(&self, inner: S) -> Guard<S> {
        Guard { layer: self.clone(), inner }
    }
}

impl<S, In, Out> tower_service::Service<Request<In>> for Guard<S>
where
    S: tower_service::Service<Request<In>, Response = Response<Out>, Future: Send + 'static>,
    Out: Default,
{
    type Response = Response<Out>;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<Response<Out>, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (parts, body) = request.into_parts();
        let name = self.layer.name.as_ref().and_then(|name| name(&parts)).map(|name| Caller::named(&name));
        let address = self.layer.address(&parts).map(Caller::from);
        if name.iter().chain(&address).filter_map(|caller| self.layer.callers.listing(caller)).max()
            == Some(Listing::Blocked)
        {
            return Box::pin(async {
                let mut refusal = Response::new(Out::default());
                *refusal.status_mut() = StatusCode::FORBIDDEN;
                Ok(refusal)
            });
        }
        let response = self.inner.call(Request::from_parts(parts, body));
        match name.or(address) {
            Some(caller) => Box::pin(caller.scope(response)),
            None => Box::pin(response),
        }
    }
}

crate::base::debug!(GuardLayer, |this| proxies: this.proxies);
