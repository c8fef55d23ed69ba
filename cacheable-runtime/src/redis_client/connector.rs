//! Opening a connection: the name, the transport and the login.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use redis::aio::{MultiplexedConnection, PubSub};
use redis::{AsyncConnectionConfig, ConnectionAddr, ConnectionInfo, ProtocolVersion, RedisConnectionInfo};
use tokio::net::lookup_host;
use tokio::time::timeout;

use super::connect_error::ConnectError;
use super::credentials::{Credentials, Login, Secret};
use super::location::Location;
use super::socket::{Flow, Lent, Socket, Stream, connect_tcp};
#[cfg(feature = "tls")]
use super::tls::{Tls, TlsSettings};
use super::wire::Wire;
use crate::base::{Error, Host};

/// Covers name resolution and a TLS handshake, which no caller waits for.
const LEAST_CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

/// Gives a host name's addresses.
pub(crate) type Resolver = Arc<dyn Fn(&str) -> Vec<SocketAddr> + Send + Sync>;

/// The builder's settings for getting in.
#[derive(Clone, Default)]
pub(crate) struct Access {
    /// In place of the URL's.
    pub credentials: Option<Credentials>,
    pub secret: Option<Secret>,
    #[cfg(feature = "tls")]
    pub tls: TlsSettings,
    /// In place of the system's, for tests.
    pub resolver: Option<Resolver>,
    pub allows_unsafe_server: bool,
}

pub(crate) struct Connector {
    /// The servers that the settings name: the primary, Cluster's seeds or the sentinels.
    pub seeds: Vec<ConnectionInfo>,
    /// The database and the kind of transport of every data node.
    template: ConnectionInfo,
    pub(super) login: Login,
    /// `None` if no seed uses TLS.
    #[cfg(feature = "tls")]
    tls: Option<Tls>,
    resolver: Option<Resolver>,
    pub timeout: Duration,
    pub(super) allows_unsafe_server: bool,
}

/// A connection has no task of its own. Its commands move only inside [`drive`](Self::drive).
pub(super) struct Connection {
    pub commands: MultiplexedConnection,
    stream: Lent,
    flow: Flow,
    /// `None` for a Unix socket.
    pub peer: Option<SocketAddr>,
    /// The time that its password had left at the login.
    pub login_valid_for: Option<Duration>,
    driver: BoxFuture<'static, Infallible>,
}

/// An open stream, before the login.
struct Transport {
    stream: Box<dyn Stream>,
    flow: Flow,
    peer: Option<SocketAddr>,
}

impl Connection {
    pub async fn drive<T>(&mut self, work: impl Future<Output = T>) -> T {
        tokio::select! {
            biased;
            output = work => output,
            never = &mut self.driver => match never {},
        }
    }

    /// Every command must have been answered.
    pub fn into_wire(self) -> Wire {
        Wire::new(self.stream.take_back(), self.flow)
    }
}

impl Connector {
    pub fn new(location: &Location, access: Access, timeout: Duration) -> Result<Self, Error> {
        let wrong = |problem: &str| Error::setting(location.setting(), problem);
        let seeds = location.seeds().map_err(|problem| wrong(&problem))?;
        let template = seeds.first().ok_or_else(|| wrong("give at least one URL"))?.clone();
        if matches!(location, Location::Cluster(_)) && template.redis_settings().db() != 0 {
            return Err(wrong("a Cluster has only database 0"));
        }
        let connector = Self {
            login: Login::new(template.redis_settings(), access.credentials, access.secret),
            #[cfg(feature = "tls")]
            tls: Tls::new(access.tls, &seeds)?,
            resolver: access.resolver,
            allows_unsafe_server: access.allows_unsafe_server,
            template,
            seeds,
            timeout,
        };
        for warning in connector.warnings() {
            tracing::warn!("{warning}");
        }
        Ok(connector)
    }

    /// The settings that work, but at a risk.
    pub fn warnings(&self) -> impl Iterator<Item = &'static str> {
        let is_insecure = |seed: &ConnectionInfo| matches!(seed.addr(), ConnectionAddr::TcpTls { insecure: true, .. });
        let insecure = "the Redis URL ends in `#insecure`, so the server's certificate is not checked";
        let token = "the password looks like a token that expires: give it through `credentials_provider`";
        let warnings = [(self.seeds.iter().any(is_insecure), insecure), (self.login.has_fixed_token(), token)];
        warnings.into_iter().filter_map(|(applies, warning)| applies.then_some(warning))
    }

    pub fn database(&self) -> i64 {
        self.template.redis_settings().db()
    }

    /// For each step of connecting.
    pub fn connect_timeout(&self) -> Duration {
        self.timeout.max(LEAST_CONNECT_TIMEOUT)
    }

    /// A data node's address, over the same kind of transport as the first seed.
    pub fn address(&self, host: &str, port: u16) -> ConnectionAddr {
        let mut address = self.template.addr().clone();
        match &mut address {
            ConnectionAddr::TcpTls { host: tls_host, port: tls_port, .. } => {
                (*tls_host, *tls_port) = (host.to_owned(), port)
            }
            _ => address = ConnectionAddr::Tcp(host.to_owned(), port),
        }
        address
    }

    pub(super) async fn resolve(&self, name: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        match &self.resolver {
            Some(resolver) => Ok(resolver(name)),
            None => Ok(lookup_host((name, port)).await?.collect()),
        }
    }

    /// To a data node. Give the `host` of a roaming task.
    pub(super) async fn connect(
        &self,
        address: &ConnectionAddr,
        host: Option<Arc<Host>>,
    ) -> Result<Connection, ConnectError> {
        // In this order, so that an outage does not keep a provider busy.
        let transport = self.open(address, host).await?;
        let credentials = self.login.credentials().await?;
        let connection = self.log_in(transport, &self.settings_with(credentials.as_ref())).await?;
        Ok(Connection { login_valid_for: credentials.and_then(|credentials| credentials.valid_for), ..connection })
    }

    /// A sentinel has the credentials of its own URL, and no database.
    pub(super) async fn connect_sentinel(&self, sentinel: &ConnectionInfo) -> Result<Connection, ConnectError> {
        self.log_in(self.open(sentinel.addr(), None).await?, &in_resp2(sentinel.redis_settings().clone().set_db(0)))
            .await
    }

    /// It cannot send `AUTH` once it has subscribed. When the server ends its login, it is replaced.
    pub async fn connect_subscriber(&self, address: &ConnectionAddr) -> Result<PubSub, ConnectError> {
        let transport = self.open(address, None).await?;
        let settings = self.settings_with(self.login.credentials().await?.as_ref());
        self.in_time(PubSub::new(&settings, transport.stream)).await
    }

    pub async fn in_time<T, E: Into<ConnectError>>(
        &self,
        step: impl Future<Output = Result<T, E>>,
    ) -> Result<T, ConnectError> {
        timeout(self.connect_timeout(), step).await.map_err(|_| ConnectError::no_answer())?.map_err(Into::into)
    }

    fn settings_with(&self, credentials: Option<&Credentials>) -> RedisConnectionInfo {
        let settings = in_resp2(RedisConnectionInfo::default().set_db(self.database()));
        match credentials {
            Some(credentials) => credentials.add_to(settings),
            None => settings,
        }
    }

    async fn log_in(&self, transport: Transport, settings: &RedisConnectionInfo) -> Result<Connection, ConnectError> {
        let Transport { stream, flow, peer } = transport;
        let stream = Lent::new(stream);
        let config = AsyncConnectionConfig::new().set_response_timeout(None);
        let (commands, driver) =
            self.in_time(MultiplexedConnection::new_with_config(settings, stream.clone(), config)).await?;
        // The driver's end fails every command, which is how its owner hears of it.
        let driver = Box::pin(async {
            driver.await;
            std::future::pending().await
        });
        Ok(Connection { commands, stream, flow, peer, login_valid_for: None, driver })
    }

    async fn open(&self, address: &ConnectionAddr, host: Option<Arc<Host>>) -> Result<Transport, ConnectError> {
        let flow = Flow::default();
        let socket = |stream| Socket::new(stream, host, flow.clone());
        let tcp = |name, port| self.in_time(async move { connect_tcp(self.resolve(name, port).await?).await });
        let (stream, peer): (Box<dyn Stream>, _) = match address {
            ConnectionAddr::Tcp(name, port) => {
                let (stream, peer) = tcp(name, *port).await?;
                (Box::new(socket(stream)), Some(peer))
            }
            #[cfg(feature = "tls")]
            ConnectionAddr::TcpTls { host: name, port, insecure, .. } if let Some(tls) = &self.tls => {
                let (stream, peer) = tcp(name, *port).await?;
                (tls.handshake(socket(stream), peer, name, *insecure, self.connect_timeout()).await?, Some(peer))
            }
            #[cfg(unix)]
            ConnectionAddr::Unix(path) => {
                (Box::new(socket(Box::new(self.in_time(tokio::net::UnixStream::connect(path)).await?))), None)
            }
            _ => return Err(ConnectError::Setting("this build cannot use that kind of address".into())),
        };
        Ok(Transport { stream, flow, peer })
    }
}

fn in_resp2(settings: RedisConnectionInfo) -> RedisConnectionInfo {
    settings.set_protocol(ProtocolVersion::RESP2).set_skip_set_lib_name()
}
