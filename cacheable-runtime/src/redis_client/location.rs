//! Where Redis is.

use redis::{ConnectionInfo, IntoConnectionInfo};

/// The builder's description of the servers. It holds passwords, so it is not `Debug`.
#[derive(Clone)]
pub(crate) enum Location {
    Url(String),
    Pool(deadpool_redis::Config),
    Cluster(Vec<String>),
    Sentinel(Vec<String>, String),
}

impl Location {
    /// The builder's method, for error messages.
    pub fn setting(&self) -> &'static str {
        match self {
            Self::Url(_) => "redis",
            Self::Pool(_) => "redis_config",
            Self::Cluster(_) => "redis_cluster",
            Self::Sentinel(..) => "redis_sentinel",
        }
    }

    pub(super) fn seeds(&self) -> Result<Vec<ConnectionInfo>, String> {
        match self {
            Self::Url(url) => Ok(vec![parse_url(url)?]),
            Self::Sentinel(_, name) if name.trim().is_empty() => Err("the primary's name is empty".into()),
            Self::Cluster(urls) | Self::Sentinel(urls, _) => urls.iter().map(|url| parse_url(url)).collect(),
            Self::Pool(config) => match (&config.url, &config.connection) {
                (Some(_), Some(_)) => Err("give `url` or `connection`, not both".into()),
                (Some(url), None) => Ok(vec![parse_url(url)?]),
                (None, connection) => Ok(vec![connection.clone().unwrap_or_default().into()]),
            },
        }
    }
}

/// No message quotes the URL, since any part of a wrong one could be its password.
fn parse_url(url: &str) -> Result<ConnectionInfo, String> {
    let url = url.trim();
    if cfg!(not(feature = "tls")) && url.starts_with("rediss:") {
        return Err("a `rediss://` URL needs the `tls` feature of cacheable-runtime".into());
    }
    let info = url.into_connection_info().map_err(|_| {
        "expected a URL like `redis://user:password@host:6379/0`, `rediss://host` or `unix:///path/redis.sock`, \
         with any `@`, `/`, `?` or `#` in the password percent-escaped"
    })?;
    check_query(url, &info)?;
    Ok(info)
}

/// The client crate ignores the parameters that it does not know, though other clients take them.
fn check_query(url: &str, info: &ConnectionInfo) -> Result<(), String> {
    let Some(url) = redis::parse_redis_url(url) else { return Ok(()) };
    let known: &[&str] =
        if url.scheme().ends_with("unix") { &["protocol", "db", "user", "pass"] } else { &["protocol"] };
    let database = info.redis_settings().db();
    for (name, value) in url.query_pairs().filter(|(name, _)| !known.contains(&&**name)) {
        if !["db", "database"].contains(&&*name.to_lowercase()) {
            tracing::warn!("the Redis URL has a parameter after `?` that has no effect");
        } else if value.trim().parse() != Ok(database) {
            // Following it could split a fleet, whose other processes use the database of the path.
            return Err(format!(
                "`?db=` does not choose the database, and this URL would use number {database}: \
                 write the number as the path, like `redis://host/1`"
            ));
        }
    }
    Ok(())
}
