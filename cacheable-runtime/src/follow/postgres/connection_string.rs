//! The options of a connection, as libpq takes them from a URL or from `key=value` pairs, and from the environment.
//!
//! `tokio-postgres` reads the URL up to its parameters. It refuses most of those, so they are only split here.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;
use tokio_postgres::Config;
use tokio_postgres::config::Host;

use super::FollowError;

/// Those that are used, each with its variable.
const USED: &[(&str, &str)] = &[
    ("channel_binding", "PGCHANNELBINDING"),
    ("dbname", "PGDATABASE"),
    ("gssencmode", "PGGSSENCMODE"),
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("options", "PGOPTIONS"),
    ("password", "PGPASSWORD"),
    ("port", "PGPORT"),
    ("require_auth", "PGREQUIREAUTH"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
    ("sslcert", "PGSSLCERT"),
    ("sslcertmode", "PGSSLCERTMODE"),
    ("sslcrl", "PGSSLCRL"),
    ("sslkey", "PGSSLKEY"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslsni", "PGSSLSNI"),
    ("user", "PGUSER"),
];
/// Ignoring one of these could make the connection less safe than libpq's.
const REFUSED: &[(&str, &str)] =
    &[("requirepeer", "PGREQUIREPEER"), ("service", "PGSERVICE"), ("sslcrldir", "PGSSLCRLDIR")];
/// They tune an application's connections, or its driver, and mean nothing for the follower's.
const IGNORED: &str = "application_name client_encoding connect_timeout connection_limit fallback_application_name \
    gssdelegation gsslib keepalives keepalives_count keepalives_idle keepalives_interval keepalives_retries krbsrvname \
    load_balance_hosts max_protocol_version min_protocol_version passfile pool_timeout requiressl schema ssl_max_protocol_version \
    sslcompression sslnegotiation statement-cache-capacity supa target_session_attrs tcp_user_timeout";
/// As sqlx spells them.
const ALIASES: &[(&str, &str)] = &[
    ("ssl-ca", "sslrootcert"),
    ("ssl-cert", "sslcert"),
    ("ssl-key", "sslkey"),
    ("ssl-mode", "sslmode"),
    ("ssl-root-cert", "sslrootcert"),
];
const EXPECTED: &str =
    "expected a URL like `postgres://user:password@host/database`, or pairs like `host=db user=shop`";

#[derive(Default)]
pub(super) struct Options(BTreeMap<String, String>);

impl Options {
    /// No message quotes the text, which can hold a password.
    pub fn parse(text: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        let text = text.trim();
        let mut options = Self::default();
        if text.starts_with("postgres://") || text.starts_with("postgresql://") {
            options.add_url(text)?;
        } else {
            options.add_pairs(text)?;
        }
        for (name, variable_name) in USED.iter().chain(REFUSED) {
            if let Some(value) = variable(variable_name).filter(|_| !options.0.contains_key(*name)) {
                options.0.insert((*name).to_owned(), value);
            }
        }
        if variable("PGREQUIRESSL").as_deref() == Some("1") && options.get("sslmode").is_none() {
            options.add("requiressl", "1".to_owned())?;
        }
        match REFUSED.iter().find(|(name, _)| options.get(name).is_some()) {
            Some((name, variable_name)) => Err(format!("`{name}` and {variable_name} are not supported")),
            None => Ok(options),
        }
    }

    /// An empty one counts as missing.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn list(&self, name: &str) -> Vec<&str> {
        self.get(name).map(|value| value.split(',').map(str::trim).collect()).unwrap_or_default()
    }

    fn add(&mut self, name: &str, value: String) -> Result<(), String> {
        let name = ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, name)| name);
        if let Some(setting) = name.strip_prefix("options[").and_then(|rest| rest.strip_suffix(']')) {
            let escaped = value.replace('\\', "\\\\").replace(' ', "\\ ");
            *self.0.entry("options".to_owned()).or_default() += &format!(" -c {setting}={escaped}");
        } else if value.is_empty() && ["sslmode", "channel_binding"].contains(&name) {
            return Err(format!("`{name}` is empty"));
        } else if matches!((name, &*value), ("ssl", "true") | ("requiressl", "1")) {
            self.0.insert("sslmode".to_owned(), "require".to_owned());
        } else if name == "pgbouncer" {
            return Err("this URL leads to a pooler: give the database's direct address".to_owned());
        } else if USED.iter().chain(REFUSED).any(|(known, _)| *known == name) {
            self.0.insert(name.to_owned(), value);
        } else if !IGNORED.split(' ').any(|known| known == name) {
            return Err(format!("{name:?} is not an option of a connection"));
        }
        Ok(())
    }

    fn add_url(&mut self, url: &str) -> Result<(), String> {
        // A password may have a `?`, and a parameter an `@`.
        let is_in_parameters =
            |at: &usize| url[..*at].split_once('?').is_some_and(|(base, _)| base.matches('/').count() > 2);
        let after_login = url.find('@').filter(|at| !is_in_parameters(at)).unwrap_or(0);
        let (base, parameters) = url.split_at(url[after_login..].find('?').map_or(url.len(), |at| after_login + at));
        if base.matches('@').count() > 1 {
            return Err("the URL has more than one `@`: in a password, write it as `%40`".to_owned());
        }
        let config: Config = base.parse().map_err(|error| FollowError::from(error).to_string())?;
        let host = |host: &Host| match host {
            Host::Tcp(name) => name.clone(),
            #[cfg(unix)]
            Host::Unix(folder) => folder.display().to_string(),
        };
        let ports: Vec<String> = config.get_ports().iter().map(u16::to_string).collect();
        let has_ports = ports.iter().any(|port| base[after_login..].contains(&format!(":{port}")));
        let parts = [
            ("user", config.get_user().map(str::to_owned)),
            ("password", config.get_password().map(|bytes| String::from_utf8_lossy(bytes).into_owned())),
            ("dbname", config.get_dbname().map(str::to_owned)),
            ("host", Some(config.get_hosts().iter().map(host).collect::<Vec<_>>().join(","))),
            ("port", has_ports.then(|| ports.join(","))),
        ];
        let given = parts.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?)));
        self.0.extend(given.filter(|(_, value)| !value.is_empty()));
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        for pair in parameters.get(1..).unwrap_or_default().split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            self.add(&decode(name), decode(value))?;
        }
        Ok(())
    }

    fn add_pairs(&mut self, mut text: &str) -> Result<(), String> {
        loop {
            let is_name = |name: &str| name.trim().chars().all(|letter| letter.is_ascii_lowercase() || letter == '_');
            let (name, rest) = text.split_once('=').filter(|(name, _)| is_name(name)).ok_or(EXPECTED)?;
            let rest = rest.trim_start();
            let quoted = rest.strip_prefix('\'');
            let (mut letters, mut value) = (quoted.unwrap_or(rest).chars(), String::new());
            loop {
                match (letters.next(), quoted.is_some()) {
                    (Some('\\'), _) => value.extend(letters.next()),
                    (None, true) => return Err("a quote is not closed".to_owned()),
                    (None, false) | (Some('\''), true) => break,
                    (Some(letter), false) if letter.is_whitespace() => break,
                    (Some(letter), _) => value.push(letter),
                }
            }
            self.add(name.trim(), value)?;
            text = letters.as_str().trim_start();
            if text.is_empty() {
                return Ok(());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Options;

    fn parse(text: &str) -> Result<String, String> {
        let variable = |name: &str| {
            [("PGPORT", "7"), ("PGSSLMODE", "verify-full")]
                .iter()
                .find(|pair| pair.0 == name)
                .map(|pair| pair.1.to_owned())
        };
        let options = Options::parse(text, variable)?;
        Ok(options.0.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join("|"))
    }

    #[test]
    fn a_parameter_wins_over_the_url_and_both_over_the_environment() {
        for (text, expected) in [
            ("postgres://u@h/d", "dbname=d|host=h|port=7|sslmode=verify-full|user=u"),
            (
                "postgres://u@h:5432?ssl-mode=disable&statement-cache-capacity=9",
                "host=h|port=5432|sslmode=disable|user=u",
            ),
            (
                "postgres://u:a?b@h:1?port=2&hostaddr=::1&ssl=true",
                "host=h|hostaddr=::1|password=a?b|port=2|sslmode=require|user=u",
            ),
            (
                "postgresql://a:1,[::1]/d?user=me@x&target_session_attrs=primary",
                "dbname=d|host=a,::1|port=1,5432|sslmode=verify-full|user=me@x",
            ),
            (
                "postgres://%2Frun?options[search_path]=a%20b",
                "host=/run|options= -c search_path=a\\ b|port=7|sslmode=verify-full",
            ),
            ("host = h password='a \\' b'  sslmode=require\n", "host=h|password=a ' b|port=7|sslmode=require"),
        ] {
            assert_eq!(parse(text).as_deref(), Ok(expected));
        }
    }

    #[test]
    fn a_refusal_names_the_cause_and_no_password() {
        for (text, cause) in [
            ("", "expected a URL"),
            ("mysql://u:hunter2@h/d?a=b", "expected a URL"),
            ("password='hunter2", "not closed"),
            ("postgres://h?sslmode=", "is empty"),
            ("postgres://u:hunter2@h?sslcrldir=x", "not supported"),
            ("postgres://u:hunter2@h:6543?pgbouncer=true", "pooler"),
        ] {
            let message = parse(text).unwrap_err();
            assert!(message.contains(cause) && !message.contains("hunter2"), "{message}");
        }
    }
}
