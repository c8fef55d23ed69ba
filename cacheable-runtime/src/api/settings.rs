//! The builder's settings as text: from the environment, or a section of an application's own file.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{self, Deserialize, Deserializer, MapAccess, Visitor};

use super::Builder;
use super::setting_values::{bytes, codec, count, duration, flag, list, mode, share};
use crate::base::Error;
use crate::function::Overrides;
use crate::observe::monitor::Monitor;

const ENV_PREFIX: &str = "CACHEABLE_";

type Apply = fn(Builder, &str, &Settings) -> Result<Builder, String>;

/// A setting that is refused unless the crate has this feature.
macro_rules! with_feature {
    ($feature:literal, $apply:expr) => {{
        #[cfg(feature = $feature)]
        let apply: Apply = $apply;
        #[cfg(not(feature = $feature))]
        let apply: Apply = |_, _, _| Err(concat!("needs the `", $feature, "` feature of cacheable-runtime").into());
        apply
    }};
}

/// Each setting, and what it does to the builder. Some only serve another.
#[rustfmt::skip]
const TABLE: &[(&str, Apply)] = &[
    ("in_memory",          |b, v, _| Ok(if flag(v)? { b.in_memory() } else { b })),
    ("redis",              |b, v, _| Ok(b.redis(v))),
    ("redis_cluster",      |b, v, _| Ok(b.redis_cluster(list(v)))),
    ("redis_sentinel",     |b, v, s| Ok(b.redis_sentinel(list(v), s.get("sentinel_name").ok_or("needs `sentinel_name`")?))),
    ("sentinel_name",      |b, _, s| s.get("redis_sentinel").map(|_| b).ok_or("needs `redis_sentinel`".into())),
    ("password",           |b, v, s| Ok(b.credentials(s.get("user").unwrap_or_default().trim(), v))),
    ("password_file",      password_file),
    ("user",               |b, _, s| s.get("password").or(s.get("password_file")).map(|_| b).ok_or("needs `password` or `password_file`".into())),
    ("root_certificate",   with_feature!("tls", tls::root_certificate)),
    ("client_certificate", with_feature!("tls", tls::client_certificate)),
    ("client_key",         |b, _, s| s.get("client_certificate").map(|_| b).ok_or("needs `client_certificate`".into())),
    ("tls_server_name",    with_feature!("tls", tls::server_name)),
    ("allow_unsafe_server", |b, v, _| Ok(b.allow_unsafe_server(flag(v)?))),
    ("follow",             with_feature!("postgres", |b, v, _| Ok(b.follow(v)))),
    ("replicas",           with_feature!("postgres", |b, v, _| Ok(b.replicas(list(v))))),
    ("publication",        with_feature!("postgres", |b, v, _| Ok(b.publication(v)))),
    ("slot",               with_feature!("postgres", |b, v, _| Ok(b.slot(v)))),
    ("allow_unlimited_wal", with_feature!("postgres", |b, v, _| Ok(b.allow_unlimited_wal(flag(v)?)))),
    ("max_lag",            |b, v, _| Ok(b.max_lag(duration(v)?))),
    ("tenants_share_database", |b, v, _| Ok(b.tenants_share_database(flag(v)?))),
    ("prefix",             |b, v, _| Ok(b.prefix(v))),
    ("mode",               |b, v, _| Ok(b.mode(mode(v)?))),
    ("functions",          functions),
    ("log_keys",           |b, v, _| Ok(b.log_keys(flag(v)?))),
    ("default_ttl",        |b, v, _| Ok(b.default_ttl(duration(v)?))),
    ("lease",              |b, v, _| Ok(b.lease(duration(v)?))),
    ("max_hold",           |b, v, _| Ok(b.max_hold(duration(v)?))),
    ("redis_timeout",      |b, v, _| Ok(b.redis_timeout(duration(v)?))),
    ("outage_ttl",         |b, v, _| Ok(b.outage_ttl(duration(v)?))),
    ("replica_lag",        |b, v, _| Ok(b.replica_lag(duration(v)?))),
    ("max_unlocked_loads", |b, v, _| Ok(b.max_unlocked_loads(count(v)?))),
    ("local_capacity",     |b, v, _| Ok(b.local_capacity(bytes(v)?))),
    ("codec",              |b, v, _| Ok(b.codec(codec(v)?))),
    ("compress_above",     with_feature!("compression", |b, v, _| Ok(b.compress_above(bytes(v)?.try_into().unwrap_or(usize::MAX))))),
    ("encryption_keys",    with_feature!("encryption", encryption_keys)),
    ("audit",              |b, v, _| Ok(b.audit(share(v)?))),
    ("hot_rate",           |b, v, _| Ok(b.hot_rate(count(v)?))),
    ("monitor",            |b, v, _| Ok(if flag(v)? { b.monitor_by_default() } else { b.without_monitor() })),
];

const PLACES: [&str; 4] = ["in_memory", "redis", "redis_cluster", "redis_sentinel"];

/// Settings for [`Builder::settings`], read from the environment or deserialized as part of an application's
/// own configuration. The names are those of the builder's methods, and `docs/reference/settings.md` lists them.
///
/// ```
/// # use cacheable_runtime::{Cache, Settings};
/// let settings: Settings = serde_json::from_str(r#"{"in_memory": true, "default_ttl": "5 min"}"#)?;
/// let builder = Cache::builder().settings(&settings)?.settings(&Settings::from_env()?)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Default)]
pub struct Settings(BTreeMap<&'static str, String>);

impl Settings {
    /// Reads each variable whose name is `CACHEABLE_` and a setting's, such as `CACHEABLE_DEFAULT_TTL`. An
    /// empty one counts as unset. Those that Kubernetes sets for a Service, such as `CACHEABLE_REDIS_SERVICE_HOST`, are
    /// passed over.
    ///
    /// # Errors
    /// If a variable with that beginning is unknown, or has a wrong value.
    pub fn from_env() -> Result<Self, Error> {
        let mut pairs = Vec::new();
        for (variable, value) in std::env::vars_os() {
            if let Some(variable) = variable.to_str().filter(|variable| variable.starts_with(ENV_PREFIX)) {
                let value = value.into_string().map_err(|_| Error::setting(variable, "is not valid text"))?;
                if !is_from_kubernetes(variable, &value) {
                    pairs.push((variable.to_owned(), value));
                }
            }
        }
        Self::from_pairs(pairs, ENV_PREFIX)
    }

    fn from_pairs(pairs: Vec<(String, String)>, prefix: &str) -> Result<Self, Error> {
        let (mut settings, mut spellings) = (Self::default(), BTreeMap::new());
        for (written, value) in pairs {
            let name = written.strip_prefix(prefix).unwrap_or(&written).trim().to_lowercase().replace('-', "_");
            let written = written.escape_debug().to_string();
            let Some((name, _)) = TABLE.iter().find(|(known, _)| *known == name) else {
                let known: Vec<&str> = TABLE.iter().map(|(known, _)| *known).collect();
                return Err(Error::setting(&written, format_args!("no such setting; there are {}", known.join(", "))));
            };
            if spellings.insert(*name, written.clone()).is_some() {
                return Err(Error::setting(&written, "is given twice"));
            } else if !value.trim().is_empty() {
                settings.0.insert(name, if *name == "password" { value } else { value.trim().to_owned() });
            }
        }
        let spelling = |name: &str| spellings.get(name).map_or("", String::as_str);
        let mut places =
            PLACES.into_iter().filter(|place| settings.get(place).is_some_and(|value| flag(value) != Ok(false)));
        if let (Some(one), Some(other)) = (places.next(), places.next()) {
            return Err(Error::setting(spelling(one), format_args!("cannot go with `{}`", spelling(other))));
        }
        match settings.apply(Builder::new()) {
            Ok(_) => Ok(settings),
            Err((name, problem)) => Err(Error::setting(spelling(name), problem)),
        }
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    fn apply(&self, builder: Builder) -> Result<Builder, (&'static str, String)> {
        let mut given = TABLE.iter().filter_map(|(name, apply)| Some((*name, apply, self.get(name)?)));
        given.try_fold(builder, |builder, (name, apply, value)| {
            apply(builder, value, self).map_err(|problem| (name, problem))
        })
    }
}

/// Shows names only, since a URL can hold a password.
impl fmt::Debug for Settings {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Settings").field(&self.0.keys()).finish()
    }
}

/// Kubernetes gives each pod variables for every Service in its namespace, named after the Service.
fn is_from_kubernetes(variable: &str, value: &str) -> bool {
    const PROTOCOLS: [&str; 3] = ["TCP", "UDP", "SCTP"];
    let is_protocol = |word: &str| PROTOCOLS.iter().any(|protocol| protocol.eq_ignore_ascii_case(word));
    let words: Vec<&str> = variable.split('_').collect();
    words.windows(2).any(|words| matches!(words, ["SERVICE", "HOST" | "PORT"]))
        || words.windows(3).any(|words| words[0] == "PORT" && words[1].parse::<u16>().is_ok() && is_protocol(words[2]))
        || (words.ends_with(&["PORT"]) && value.split_once("://").is_some_and(|(scheme, _)| is_protocol(scheme)))
}

/// Reads a list such as `find.ttl=5m, Reports::daily.off=true`.
fn functions(builder: Builder, text: &str, _: &Settings) -> Result<Builder, String> {
    let mut items = text.split([',', ';', '\n']).map(str::trim).filter(|item| !item.is_empty());
    items.try_fold(builder, |builder, item| {
        let parts = item.split_once('=').and_then(|(left, value)| Some((left.rsplit_once('.')?, value.trim())));
        let ((function, option), value) = parts.ok_or_else(|| format!("{item:?} is not like `find.ttl=5m`"))?;
        let overrides = match option.trim().to_lowercase().replace('-', "_").as_str() {
            "ttl" => Overrides::new().ttl(duration(value)?),
            "null_ttl" => Overrides::new().null_ttl(duration(value)?),
            "fallback" => Overrides::new().fallback(duration(value)?),
            "off" => Overrides::new().off(flag(value)?),
            _ => return Err(format!("{option:?} is not `ttl`, `null_ttl`, `fallback` or `off`")),
        };
        Ok(builder.function(function, overrides))
    })
}

fn password_file(builder: Builder, path: &str, settings: &Settings) -> Result<Builder, String> {
    match (settings.get("password"), settings.get("user")) {
        (Some(_), _) => Err("cannot go with `password`".into()),
        (None, Some(user)) => Ok(builder.credentials(user, "").password_file(path)),
        (None, None) => Ok(builder.password_file(path)),
    }
}

/// The message quotes nothing, since the text is a secret.
#[cfg(feature = "encryption")]
fn encryption_keys(builder: Builder, keys: &str, _: &Settings) -> Result<Builder, String> {
    let parse = |key: &str| {
        let (id, digits) = key.split_once(':')?;
        Some((id.trim().parse().ok()?, hex::FromHex::from_hex(digits.trim()).ok()?))
    };
    let keys: Option<Vec<_>> = keys.split([',', '\n']).filter(|key| !key.trim().is_empty()).map(parse).collect();
    Ok(builder.encryption_keys(keys.ok_or("expected keys like `2:<64 hex digits>,1:<64 hex digits>`")?))
}

#[cfg(feature = "tls")]
mod tls {
    use super::{Builder, Settings};

    /// The message leaves the path out, since a key itself may have been given in its place.
    fn read(path: &str) -> Result<Vec<u8>, String> {
        std::fs::read(path).map_err(|error| format!("expected the path of a PEM file: {error}"))
    }

    pub fn root_certificate(builder: Builder, path: &str, _: &Settings) -> Result<Builder, String> {
        Ok(builder.root_certificate(read(path)?))
    }

    /// Without `client_key`, one file holds both.
    pub fn client_certificate(builder: Builder, path: &str, settings: &Settings) -> Result<Builder, String> {
        let key =
            settings.get("client_key").map(|path| read(path).map_err(|problem| format!("for `client_key`, {problem}")));
        let key = key.unwrap_or_else(|| read(path))?;
        Ok(builder.client_certificate(read(path)?, key))
    }

    pub fn server_name(builder: Builder, name: &str, _: &Settings) -> Result<Builder, String> {
        Ok(builder.tls_server_name(name))
    }
}

impl Builder {
    /// Applies each setting that is present, over what has been set so far.
    ///
    /// # Errors
    /// If a certificate's file can no longer be read.
    pub fn settings(self, settings: &Settings) -> Result<Self, Error> {
        settings.apply(self).map_err(|(name, problem)| Error::setting(name, problem))
    }

    fn monitor_by_default(mut self) -> Self {
        self.monitor.get_or_insert_with(Monitor::new);
        self
    }

    fn without_monitor(mut self) -> Self {
        self.monitor = None;
        self
    }
}

impl<'de> Deserialize<'de> for Settings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Section)
    }
}

struct Section;

impl<'de> Visitor<'de> for Section {
    type Value = Settings;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a table of cache settings")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Settings, M::Error> {
        let mut pairs = Vec::new();
        while let Some((name, value)) = map.next_entry::<String, serde_json::Value>()? {
            let text = if name.eq_ignore_ascii_case("functions") { functions_as_text(value) } else { as_text(value) };
            let text = text.ok_or_else(|| {
                de::Error::custom(Error::setting(&name.escape_debug().to_string(), "cannot be a table"))
            })?;
            pairs.push((name, text));
        }
        Settings::from_pairs(pairs, "").map_err(de::Error::custom)
    }
}

/// A table for each function, as the list that the environment would give.
fn functions_as_text(value: serde_json::Value) -> Option<String> {
    let serde_json::Value::Object(functions) = value else { return as_text(value) };
    let mut items = Vec::new();
    for (function, options) in functions {
        match options {
            serde_json::Value::Object(options) => {
                for (option, value) in options {
                    items.push(format!("{function}.{option}={}", as_text(value)?));
                }
            }
            value => items.push(format!("{function}={}", as_text(value)?)),
        }
    }
    Some(items.join(","))
}

/// A file's value as the environment would give it.
fn as_text(value: serde_json::Value) -> Option<String> {
    use serde_json::Value;
    match value {
        Value::Null => Some(String::new()),
        Value::String(text) => Some(text),
        Value::Array(items) => Some(items.into_iter().map(as_text).collect::<Option<Vec<_>>>()?.join(",")),
        Value::Object(_) => None,
        scalar => Some(scalar.to_string()),
    }
}
