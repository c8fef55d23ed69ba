//! What the builder is told of the database, and what is made of that.

use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64;

use super::address::{Address, PasswordProvider};
use crate::base::Error;

#[derive(Clone, Default)]
pub(crate) struct FollowSettings {
    pub url: Option<String>,
    pub replicas: Vec<String>,
    pub password_provider: Option<PasswordProvider>,
    pub publication: Option<String>,
    pub slot: Option<String>,
    pub allows_unlimited_wal: bool,
}

#[derive(Clone)]
pub(crate) struct PostgresConfig {
    pub(super) primary: Address,
    pub(super) replicas: Vec<Address>,
    pub(super) publication: String,
    pub(super) slot: String,
    /// An in-memory cache has a slot of its own, which ends with its connection.
    pub(super) is_temporary: bool,
    pub(super) allows_unlimited_wal: bool,
    pub(super) max_lag: Duration,
}

impl FollowSettings {
    pub fn publication(&self) -> &str {
        self.publication.as_deref().unwrap_or("cacheable")
    }

    /// `None` without a URL. An in-memory cache has no `prefix`.
    pub fn source(&self, prefix: Option<&str>, max_lag: Duration) -> Result<Option<PostgresConfig>, Error> {
        check_name("publication", self.publication())?;
        let Some(url) = &self.url else { return Ok(None) };
        let address = |url: &String| Ok(Address { provider: self.password_provider.clone(), ..Address::parse(url)? });
        let primary = address(url).map_err(|problem: String| Error::setting("follow", problem))?;
        let replicas: Result<Vec<Address>, String> = self.replicas.iter().map(address).collect();
        let replicas = replicas.map_err(|problem| Error::setting("replicas", problem))?;
        // Slots have one set of names for all databases of a server.
        let slot = match prefix {
            Some(prefix) => self.slot.clone().unwrap_or_else(|| {
                format!("cacheable_{:016x}", xxh3_64(format!("{prefix} {}", primary.database).as_bytes()))
            }),
            None => temporary_slot(),
        };
        check_name("slot", &slot)?;
        Ok(Some(PostgresConfig {
            primary,
            // A body can read any of the hosts.
            replicas: replicas.iter().flat_map(Address::split).collect(),
            publication: self.publication().to_owned(),
            slot,
            is_temporary: prefix.is_none(),
            allows_unlimited_wal: self.allows_unlimited_wal,
            max_lag,
        }))
    }
}

impl PostgresConfig {
    pub(super) fn with_temporary_slot(&self) -> Self {
        Self { slot: temporary_slot(), is_temporary: true, ..self.clone() }
    }
}

fn temporary_slot() -> String {
    format!("cacheable_memory_{}", crate::base::random::token())
}

/// Such a name needs no escaping in a command.
fn check_name(setting: &str, name: &str) -> Result<(), Error> {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'_';
    if (1..=63).contains(&name.len()) && name.bytes().all(is_allowed) {
        return Ok(());
    }
    Err(Error::setting(setting, format_args!("{name:?} must be 1 to 63 lower-case letters, digits and `_`")))
}
