//! TLS for `rediss://` URLs.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use redis::{ConnectionAddr, ConnectionInfo};
use rustls::pki_types::ServerName;
use rustls::{AlertDescription, CertificateError};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::connect_error::{ConnectError, is_crowded};
use super::socket::{Socket, Stream};
use crate::base::Error;
use crate::base::tls::{client_config, parse_roots, system_roots, trusting_any};

const NO_TLS: &str = "the server does not speak TLS on that port: use `redis://`, or its TLS port";

/// Certificates and keys are in PEM.
#[derive(Clone, Default)]
pub(crate) struct TlsSettings {
    pub roots: Option<Vec<u8>>,
    /// The client's chain, and its key.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
    pub server_name: Option<String>,
}

pub(super) struct Tls {
    verifying: TlsConnector,
    /// For a URL that ends in `#insecure`.
    trusting: TlsConnector,
    /// In place of each server's own name or address.
    server_name: Option<ServerName<'static>>,
}

impl Tls {
    /// `None` if no seed uses TLS.
    pub fn new(settings: TlsSettings, seeds: &[ConnectionInfo]) -> Result<Option<Self>, Error> {
        let roots = settings.roots.as_deref().map(parse_roots).transpose()?;
        if !seeds.iter().any(|seed| matches!(seed.addr(), ConnectionAddr::TcpTls { .. })) {
            if roots.is_some() {
                tracing::warn!("`root_certificate` has no effect, because the URL does not start with `rediss://`");
            }
            let given =
                settings.identity.map(|_| "client_certificate").or(settings.server_name.map(|_| "tls_server_name"));
            return given.map_or(Ok(None), |setting| Err(Error::setting(setting, "needs a `rediss://` URL")));
        }
        let server_name = settings.server_name.map(ServerName::try_from).transpose();
        let server_name = server_name
            .map_err(|_| Error::setting("tls_server_name", "expected a host name, with no scheme or port"))?;
        let verifying = client_config(roots.unwrap_or_else(system_roots), settings.identity)?;
        let trusting = trusting_any(&verifying);
        Ok(Some(Self { verifying: Arc::new(verifying).into(), trusting: Arc::new(trusting).into(), server_name }))
    }

    pub async fn handshake(
        &self,
        socket: Socket,
        peer: SocketAddr,
        name: &str,
        is_insecure: bool,
        limit: Duration,
    ) -> Result<Box<dyn Stream>, ConnectError> {
        let name = match &self.server_name {
            Some(name) => name.clone(),
            None => ServerName::try_from(name.to_owned())
                .map_err(|_| ConnectError::Setting(format!("TLS cannot check {name:?}: set `tls_server_name`")))?,
        };
        let connector = if is_insecure { &self.trusting } else { &self.verifying };
        let handshake = async {
            let mut stream = connector.connect(name, socket).await?;
            // In TLS 1.3 a server refuses the client's certificate after the handshake. Only a read shows that.
            Ok((ping(&mut stream).await?, stream))
        };
        match timeout(limit, handshake).await {
            Ok(Ok((answer, _))) if is_crowded(&answer) => Err(ConnectError::Outage(answer.escape_debug().to_string())),
            Ok(Ok((_, stream))) => Ok(Box::new(stream)),
            Ok(Err(error)) => Err(explain(error)),
            // Without TLS, Redis takes the handshake for the start of a command, and waits for the rest.
            Err(_) => match timeout(limit, async { ping(&mut TcpStream::connect(peer).await?).await }).await {
                Ok(Ok(answer)) if answer.starts_with("+PONG") || answer.starts_with("-NOAUTH") => {
                    Err(ConnectError::Setting(NO_TLS.into()))
                }
                _ => Err(ConnectError::no_answer()),
            },
        }
    }
}

/// Gives the answer's one line, which can be an error.
async fn ping(stream: &mut impl Stream) -> io::Result<String> {
    const LONGEST_LINE: u64 = 4096;
    let sent = stream.write_all(b"*1\r\n$4\r\nPING\r\n").await.and(stream.flush().await);
    let mut line = String::new();
    // A read gives the reason for a refusal, where a write gives only a broken pipe.
    BufReader::new(stream.take(LONGEST_LINE)).read_line(&mut line).await?;
    sent.map(|()| line)
}

fn explain(error: io::Error) -> ConnectError {
    use {AlertDescription as Alert, CertificateError as Certificate};
    let remedy = match error.get_ref().and_then(|inner| inner.downcast_ref::<rustls::Error>()) {
        Some(rustls::Error::InvalidCertificate(
            Certificate::NotValidForName | Certificate::NotValidForNameContext { .. },
        )) => "give the name in the server's certificate as `tls_server_name`",
        Some(rustls::Error::InvalidCertificate(_)) => {
            "give the server's CA as `root_certificate`, or end the URL in `#insecure` to check nothing"
        }
        Some(rustls::Error::AlertReceived(
            Alert::CertificateRequired
            | Alert::BadCertificate
            | Alert::UnsupportedCertificate
            | Alert::CertificateExpired
            | Alert::CertificateRevoked
            | Alert::CertificateUnknown
            | Alert::UnknownCA
            | Alert::DecryptError
            | Alert::HandshakeFailure,
        )) => "the server may need a `client_certificate` that its CA has signed",
        Some(rustls::Error::AlertReceived(Alert::ProtocolVersion) | rustls::Error::PeerIncompatible(_)) => {
            "the server must offer TLS 1.2 or 1.3"
        }
        Some(rustls::Error::AlertReceived(Alert::UnrecognisedName)) => "set `tls_server_name`",
        Some(rustls::Error::InvalidMessage(_)) => NO_TLS,
        _ => return error.into(),
    };
    ConnectError::Setting(format!("TLS failed: {error}; {remedy}"))
}
