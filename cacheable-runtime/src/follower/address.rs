//! Reaching a PostgreSQL server: its URL, its socket and TLS.

use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use percent_encoding::percent_decode_str;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_postgres::Config;
use tokio_postgres::config::{ChannelBinding, Host, SslMode};
use tokio_rustls::TlsConnector;

use super::Problem;
use crate::tls::{client_config, parse_roots, system_roots, trusting_any};

/// How long connecting, or one statement, may take.
pub(super) const TIMEOUT: Duration = Duration::from_secs(5);
pub(super) const APPLICATION_NAME: &str = "cacheable";

pub(super) trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send> Socket for S {}

pub(super) struct Address {
    /// It asks for no TLS, since [`open`](Self::open) has dealt with that.
    pub config: Config,
    tls: Option<TlsConnector>,
    needs_tls: bool,
}

/// The options of libpq that `tokio-postgres` does not read.
#[derive(Default)]
struct TlsOptions {
    mode: Option<String>,
    roots: Option<String>,
    certificate: Option<String>,
    key: Option<String>,
}

impl Address {
    /// No message quotes the URL, which can hold a password.
    pub fn parse(url: &str) -> Result<Self, String> {
        let url = url.trim();
        if !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
            return Err("expected a URL like `postgres://user:password@host/database`".to_owned());
        } else if url.matches('@').count() > 1 {
            return Err("the URL has more than one `@`: in a password, write it as `%40`".to_owned());
        }
        let (options, rest) = TlsOptions::take_from(url);
        let mut config: Config = rest.parse().map_err(|error| Problem::from(error).to_string())?;
        if config.get_hosts().len() != 1 || config.get_user().is_none() {
            return Err("the URL needs a user and exactly one host".to_owned());
        } else if config.get_channel_binding() == ChannelBinding::Require {
            return Err(
                "`channel_binding=require` is not supported: write `sslmode=verify-full` in its place".to_owned()
            );
        }
        config.ssl_mode(SslMode::Disable).application_name(APPLICATION_NAME);
        let mode = options.mode.as_deref().unwrap_or("prefer");
        let (needs_tls, verifies) = match mode {
            "disable" => return Ok(Self { config, tls: None, needs_tls: false }),
            "allow" | "prefer" => (false, options.roots.is_some()),
            "require" => (true, options.roots.is_some()),
            "verify-ca" | "verify-full" => (true, true),
            _ => return Err("`sslmode` is not `disable`, `prefer`, `require`, `verify-ca` or `verify-full`".to_owned()),
        };
        Ok(Self { config, tls: Some(options.connector(verifies)?), needs_tls })
    }

    pub fn user(&self) -> &str {
        self.config.get_user().unwrap_or_default()
    }

    pub fn database(&self) -> &str {
        self.config.get_dbname().unwrap_or(self.user())
    }

    fn port(&self) -> u16 {
        self.config.get_ports().first().copied().unwrap_or(5432)
    }

    pub fn name(&self) -> String {
        match self.config.get_hosts() {
            [Host::Tcp(host)] => format!("{host}:{}", self.port()),
            _ => format!("local socket {}", self.port()),
        }
    }

    pub async fn open(&self) -> Result<Box<dyn Socket>, Problem> {
        let host = match self.config.get_hosts() {
            [Host::Tcp(host)] => host,
            #[cfg(unix)]
            [Host::Unix(folder)] => {
                return Ok(Box::new(
                    tokio::net::UnixStream::connect(folder.join(format!(".s.PGSQL.{}", self.port()))).await?,
                ));
            }
            _ => return Err(Problem::Refused("the URL needs exactly one host".to_owned())),
        };
        let mut socket = TcpStream::connect((host.as_str(), self.port())).await?;
        socket.set_nodelay(true)?;
        let Some(tls) = &self.tls else { return Ok(Box::new(socket)) };
        let mut request = BytesMut::new();
        postgres_protocol::message::frontend::ssl_request(&mut request);
        socket.write_all(&request).await?;
        match socket.read_u8().await? {
            b'S' => {}
            b'N' if self.needs_tls => {
                return Err(Problem::Refused("PostgreSQL offers no TLS, which `sslmode` needs".to_owned()));
            }
            b'N' => return Ok(Box::new(socket)),
            _ => return Err(Problem::failed("the server did not answer as PostgreSQL does")),
        }
        let name = ServerName::try_from(host.clone())
            .map_err(|_| Problem::Refused("TLS cannot check that host".to_owned()))?;
        match tls.connect(name, socket).await {
            Ok(stream) => Ok(Box::new(stream)),
            Err(error) if error.get_ref().is_some_and(|cause| cause.is::<rustls::Error>()) => {
                Err(Problem::Refused(format!("TLS failed: {error}; give the server's CA as `sslrootcert`")))
            }
            Err(error) => Err(error.into()),
        }
    }
}

impl TlsOptions {
    /// Gives the URL without them too.
    fn take_from(url: &str) -> (Self, String) {
        let after_login = url.find('@').unwrap_or(0);
        let Some(at) = url[after_login..].find('?').map(|at| after_login + at) else {
            return (Self::default(), url.to_owned());
        };
        let mut options = Self::default();
        let mut others = Vec::new();
        for pair in url[at + 1..].split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let option = match name {
                "sslmode" => &mut options.mode,
                "sslrootcert" => &mut options.roots,
                "sslcert" => &mut options.certificate,
                "sslkey" => &mut options.key,
                _ => {
                    others.push(pair);
                    continue;
                }
            };
            *option = Some(percent_decode_str(value).decode_utf8_lossy().into_owned());
        }
        (options, format!("{}?{}", &url[..at], others.join("&")))
    }

    fn connector(&self, verifies: bool) -> Result<TlsConnector, String> {
        let read = |option: &str, path: &str| std::fs::read(path).map_err(|error| format!("`{option}`: {error}"));
        let roots = match self.roots.as_deref() {
            None | Some("system") if verifies => system_roots(),
            None => rustls::RootCertStore::empty(),
            Some(path) => {
                parse_roots(&read("sslrootcert", path)?).map_err(|_| "`sslrootcert` holds no PEM certificate")?
            }
        };
        let identity = match &self.certificate {
            Some(path) => Some((read("sslcert", path)?, read("sslkey", self.key.as_ref().unwrap_or(path))?)),
            None => None,
        };
        let config = client_config(roots, identity)
            .map_err(|_| "`sslcert` and `sslkey` are not a PEM certificate and its key")?;
        Ok(Arc::new(if verifies { config } else { trusting_any(&config) }).into())
    }
}
