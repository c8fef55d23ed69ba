//! Where a PostgreSQL server is, and as whom to log in.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::connection_string::Options;
use super::tls::Tls;
use crate::base::BoxError;

/// How long connecting, or one statement, may take.
pub(super) const TIMEOUT: Duration = Duration::from_secs(5);
pub(super) const APPLICATION_NAME: &str = "cacheable";
const METHODS: [&str; 7] = ["none", "password", "md5", "scram-sha-256", "gss", "sspi", "oauth"];

/// It is given a server's host and port.
pub(crate) type PasswordProvider =
    Arc<dyn Fn(String, u16) -> BoxFuture<'static, Result<String, BoxError>> + Send + Sync>;

#[derive(Clone)]
pub(super) struct Address {
    /// They are tried in order.
    pub hosts: Vec<Host>,
    pub user: String,
    pub database: String,
    pub password: Option<String>,
    pub provider: Option<PasswordProvider>,
    /// For the server's command line.
    pub options: String,
    pub tls: Option<Tls>,
    pub binding: Binding,
    /// The ways of logging in that the server may ask for.
    pub methods: Vec<&'static str>,
}

#[derive(Clone)]
pub(super) struct Host {
    /// A name, an address, or the folder of a Unix socket.
    pub name: String,
    /// It takes the place of DNS.
    pub address: Option<IpAddr>,
    pub port: u16,
}

/// Whether SCRAM proves that the server which knows the password is the one at the end of the TLS connection.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Binding {
    Disable,
    Prefer,
    Require,
}

impl Address {
    pub fn parse(text: &str) -> Result<Self, String> {
        let options = Options::parse(text, |name| std::env::var(name).ok())?;
        if options.get("gssencmode") == Some("require") {
            return Err("`gssencmode=require` is not supported: use TLS".to_owned());
        }
        let user = options.get("user").ok_or("the URL needs a user")?;
        Ok(Self {
            hosts: hosts(&options)?,
            user: user.to_owned(),
            database: options.get("dbname").unwrap_or(user).to_owned(),
            password: options.get("password").map(str::to_owned),
            provider: None,
            options: options.get("options").unwrap_or_default().to_owned(),
            tls: Tls::of(&options)?,
            binding: match options.get("channel_binding") {
                Some("disable") => Binding::Disable,
                Some("prefer") | None => Binding::Prefer,
                Some("require") => Binding::Require,
                Some(_) => return Err("`channel_binding` is not `disable`, `prefer` or `require`".to_owned()),
            },
            methods: methods(&options.list("require_auth"))?,
        })
    }

    /// One for each host.
    pub fn split(&self) -> impl Iterator<Item = Self> {
        self.hosts.iter().map(|host| Self { hosts: vec![host.clone()], ..self.clone() })
    }

    pub fn name(&self) -> String {
        self.hosts.iter().map(|host| format!("{}:{}", host.name, host.port)).collect::<Vec<_>>().join(",")
    }
}

fn hosts(options: &Options) -> Result<Vec<Host>, String> {
    let (names, addresses, ports) = (options.list("host"), options.list("hostaddr"), options.list("port"));
    let count = names.len().max(addresses.len());
    if count == 0 {
        return Err("the URL needs a host".to_owned());
    } else if [names.len(), addresses.len()].iter().any(|&given| given != 0 && given != count)
        || (ports.len() > 1 && ports.len() != count)
    {
        return Err("`host`, `hostaddr` and `port` list different numbers of servers".to_owned());
    }
    let host = |place: usize| {
        let (name, address) = (given(&names, place), given(&addresses, place));
        let port = given(&ports, if ports.len() == 1 { 0 } else { place });
        Ok(Host {
            name: name.or(address).ok_or("one of the hosts is empty")?.to_owned(),
            address: address.map(str::parse).transpose().map_err(|_| "`hostaddr` is not an IP address")?,
            port: port.map_or(Ok(5432), str::parse).map_err(|_| "`port` is not a number up to 65535")?,
        })
    };
    (0..count).map(host).collect()
}

fn given<'a>(list: &[&'a str], place: usize) -> Option<&'a str> {
    list.get(place).copied().filter(|item| !item.is_empty())
}

/// `require_auth` lists those that are allowed, or with `!` those that are not.
fn methods(listed: &[&str]) -> Result<Vec<&'static str>, String> {
    let is_negated = listed.iter().all(|method| method.starts_with('!'));
    let names: Vec<&str> = listed.iter().map(|method| if is_negated { &method[1..] } else { method }).collect();
    if !names.iter().all(|name| METHODS.contains(name)) {
        return Err(format!("`require_auth` lists some of {}, all with `!` or all without", METHODS.join(", ")));
    }
    Ok(METHODS.into_iter().filter(|method| names.contains(method) != is_negated).collect())
}
