//! Connecting to one server and logging in. Every connection does it this way, so all keep the same rules.

use std::sync::Arc;

use bytes::{Buf, BytesMut};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256};
use postgres_protocol::message::frontend;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::FollowError;
use super::address::{APPLICATION_NAME, Address, Binding, Host, TIMEOUT};
use super::tls::{Tls, end_point};
use super::wire::{Socket, Wire, malformed};
use crate::base::ask_provider;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Queries,
    Replication,
}

pub(super) struct LoggedIn {
    pub wire: Wire,
    pub is_replica: bool,
}

struct Login<'a> {
    address: &'a Address,
    host: &'a Host,
    password: Option<String>,
    purpose: Purpose,
}

/// What the socket is like.
enum Channel {
    Plain,
    /// With the hash of the server's certificate.
    Encrypted(Option<Vec<u8>>),
}

pub(super) async fn log_in(address: &Address, host: &Host, purpose: Purpose) -> Result<LoggedIn, FollowError> {
    let password = match &address.provider {
        Some(provider) => {
            let (provider, name, port) = (Arc::clone(provider), host.name.clone(), host.port);
            let answer = ask_provider(async move { provider(name, port).await }).await;
            Some(answer.map_err(|problem| FollowError::Failed(format!("the password provider {problem}")))?)
        }
        None => address.password.clone(),
    };
    let login = Login { address, host, password, purpose };
    let attempts = async {
        let (socket, channel) = login.open(address.tls.as_ref()).await?;
        let may_do_without =
            matches!((&address.tls, &channel), (Some(Tls { is_required: false, .. }), Channel::Encrypted(_)));
        match login.authenticate(Wire::new(socket), channel).await {
            // The server may allow this user only without TLS.
            Err(FollowError::Refused(reason)) if may_do_without && reason.contains("pg_hba.conf") => {
                let (socket, channel) = login.open(None).await?;
                login.authenticate(Wire::new(socket), channel).await
            }
            result => result,
        }
    };
    timeout(TIMEOUT, attempts).await?
}

impl Login<'_> {
    async fn open(&self, tls: Option<&Tls>) -> Result<(Box<dyn Socket>, Channel), FollowError> {
        let Host { name, address, port } = self.host;
        let mut socket = match address {
            Some(address) => TcpStream::connect((*address, *port)).await?,
            #[cfg(unix)]
            None if name.starts_with('/') => {
                let socket = tokio::net::UnixStream::connect(format!("{name}/.s.PGSQL.{port}")).await?;
                return Ok((Box::new(socket), Channel::Plain));
            }
            None => TcpStream::connect((name.as_str(), *port)).await?,
        };
        socket.set_nodelay(true)?;
        let Some(tls) = tls else { return Ok((Box::new(socket), Channel::Plain)) };
        let mut request = BytesMut::new();
        frontend::ssl_request(&mut request);
        socket.write_all(&request).await?;
        match socket.read_u8().await? {
            b'S' => {}
            b'N' if tls.is_required => {
                return Err(FollowError::refused("PostgreSQL offers no TLS, which `sslmode` needs"));
            }
            b'N' => return Ok((Box::new(socket), Channel::Plain)),
            _ => return Err(FollowError::failed("the server did not answer as PostgreSQL does")),
        }
        let name =
            ServerName::try_from(name.clone()).map_err(|_| FollowError::refused("TLS cannot check that host"))?;
        let stream = tls.connector.connect(name, socket).await.map_err(handshake_problem)?;
        let hash = stream.get_ref().1.peer_certificates().and_then(<[_]>::first).and_then(end_point);
        Ok((Box::new(stream), Channel::Encrypted(hash)))
    }

    async fn authenticate(&self, mut wire: Wire, channel: Channel) -> Result<LoggedIn, FollowError> {
        let Address { user, database, options, .. } = self.address;
        let mut parameters = vec![
            ("user", &**user),
            ("database", database),
            ("application_name", APPLICATION_NAME),
            ("client_encoding", "UTF8"),
        ];
        parameters.extend((!options.is_empty()).then_some(("options", &**options)));
        parameters.extend((self.purpose == Purpose::Replication).then_some(("replication", "database")));
        wire.output.send(|out| frontend::startup_message(parameters, out)).await?;

        let (request, mut body) = next_request(&mut wire).await?;
        let method = match request {
            0 => "none",
            3 => "password",
            5 => "md5",
            10 => "scram-sha-256",
            _ => return Err(FollowError::refused("PostgreSQL asks for a login other than a password")),
        };
        if !self.address.methods.contains(&method) {
            return Err(FollowError::Refused(format!(
                "PostgreSQL asks for the login `{method}`, which `require_auth` forbids"
            )));
        } else if self.address.binding == Binding::Require && method != "scram-sha-256" {
            return Err(unbound());
        }
        if method != "none" {
            let password =
                self.password.as_ref().ok_or_else(|| FollowError::refused("PostgreSQL asks for a password"))?;
            let password = password.as_bytes();
            match method {
                "password" => wire.output.send(|out| frontend::password_message(password, out)).await?,
                "md5" => {
                    let hash =
                        md5_hash(user.as_bytes(), password, body.try_get_u32().map_err(|_| malformed())?.to_be_bytes());
                    wire.output.send(|out| frontend::password_message(hash.as_bytes(), out)).await?;
                }
                _ => self.scram(&mut wire, password, &body, channel).await?,
            }
            expect_request(&mut wire, 0).await?;
        }
        let mut is_replica = false;
        loop {
            match wire.input.next().await? {
                (b'S', setting) => is_replica |= setting == "in_hot_standby\0on\0",
                (b'Z', _) => return Ok(LoggedIn { wire, is_replica }),
                _ => {}
            }
        }
    }

    async fn scram(
        &self,
        wire: &mut Wire,
        password: &[u8],
        offered: &[u8],
        channel: Channel,
    ) -> Result<(), FollowError> {
        let offers_binding = offered.split(|&byte| byte == 0).any(|name| name == SCRAM_SHA_256_PLUS.as_bytes());
        let (mechanism, binding) = match (channel, self.address.binding) {
            (Channel::Encrypted(Some(hash)), Binding::Prefer | Binding::Require) if offers_binding => {
                (SCRAM_SHA_256_PLUS, ChannelBinding::tls_server_end_point(hash))
            }
            (_, Binding::Require) => return Err(unbound()),
            // This tells a server that did offer it that its offer was removed on the way.
            (Channel::Encrypted(Some(_)), Binding::Prefer) => (SCRAM_SHA_256, ChannelBinding::unrequested()),
            _ => (SCRAM_SHA_256, ChannelBinding::unsupported()),
        };
        let mut scram = ScramSha256::new(password, binding);
        wire.output.send(|out| frontend::sasl_initial_response(mechanism, scram.message(), out)).await?;
        scram.update(&expect_request(wire, 11).await?)?;
        wire.output.send(|out| frontend::sasl_response(scram.message(), out)).await?;
        Ok(scram.finish(&expect_request(wire, 12).await?)?)
    }
}

/// The number and the rest of the server's next message about the login.
async fn next_request(wire: &mut Wire) -> Result<(i32, bytes::Bytes), FollowError> {
    match wire.input.next().await? {
        (b'R', mut body) => Ok((body.try_get_i32().map_err(|_| malformed())?, body)),
        _ => Err(malformed()),
    }
}

async fn expect_request(wire: &mut Wire, expected: i32) -> Result<bytes::Bytes, FollowError> {
    let (request, body) = next_request(wire).await?;
    if request == expected { Ok(body) } else { Err(malformed()) }
}

fn unbound() -> FollowError {
    FollowError::refused("`channel_binding=require` needs TLS and a SCRAM password, which PostgreSQL does not offer")
}

fn handshake_problem(error: std::io::Error) -> FollowError {
    use rustls::CertificateError::{NotValidForName, NotValidForNameContext};
    let advice = match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        None => return error.into(),
        Some(rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. })) => {
            "; connect by a name in the certificate, or write `sslmode=verify-ca` with `sslrootcert`"
        }
        Some(rustls::Error::General(_)) => "; give the server's CA as `sslrootcert`",
        Some(_) => "",
    };
    FollowError::Refused(format!("TLS failed: {error}{advice}"))
}
