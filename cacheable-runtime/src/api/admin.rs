//! What `cacheable-cli` needs beyond the public API. It may change in any release.

use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::FilterHandle;
pub use super::explain::Input;
pub use super::setting_values::{duration as parse_duration, mode as parse_mode};
use crate::base::Error;
use crate::config::Mode;
use crate::filter::{Filter, LiveFilter};
#[cfg(feature = "postgres")]
use crate::follow::dependency::TableName;
#[cfg(feature = "postgres")]
pub use crate::follow::postgres::migration::Migration;
#[cfg(feature = "postgres")]
use crate::follow::postgres::{PostgresConfig, doctor, migration};
use crate::format::{DependencyList, Envelope, Format, Header};
use crate::key::{Key, check_name};
pub use crate::observe::monitor::{Report, rank};
use crate::state::Cache;
use crate::store::redis::Redis;
pub use crate::store::redis::{Finding, Severity};
use crate::store::{Membership, Part, SharedMap};
use crate::value::Encoding;

/// What Redis holds for a key. A time of `Duration::MAX` is no expiry.
pub struct Inspection<T> {
    pub primary: Option<(Result<Content<T>, String>, Duration)>,
    pub backup: Option<(Result<Content<T>, String>, Duration)>,
    /// The lock's token, or `resting`.
    pub lock: Option<(String, Duration)>,
    /// Those of the primary, or else of the backup.
    pub inputs: Vec<Input>,
}

pub struct Content<T> {
    /// `None` for a stored absence.
    pub value: Option<T>,
    pub codec: &'static str,
    pub version: u32,
    pub tags: usize,
    pub bytes: usize,
    /// Milliseconds since 1970 on Redis's clock.
    pub written_at: u64,
}

/// A key as an operator sees it in Redis, with its escapes in place.
pub fn key(text: &str) -> Key {
    Key::verbatim(text)
}

fn redis(cache: &Cache) -> Result<&Redis, Error> {
    cache.inner.store.as_redis().ok_or_else(|| Error::setting("in_memory", "there is no Redis to look at"))
}

pub fn prefix(cache: &Cache) -> Result<&str, Error> {
    Ok(redis(cache)?.prefix())
}

pub fn name_in_redis(cache: &Cache, key: &Key) -> Result<String, Error> {
    Ok(format!("{}:{{{}}}", prefix(cache)?, cache.qualify(key.clone())))
}

pub async fn inspect<T: DeserializeOwned + Send>(cache: &Cache, key: &Key) -> Result<Inspection<T>, Error> {
    let (redis, key) = (redis(cache)?, &cache.qualify(key.clone()));
    let read = async |part| Ok::<_, Error>(redis.read(key, part).await?.zip(redis.time_left(key, part).await?));
    let decode = |(bytes, left): (Vec<u8>, Duration)| (content(cache, key, &bytes), left);
    let (mut primary, backup) = (read(Part::Value).await?, read(Part::Backup).await?);
    let lock = primary.take_if(|(bytes, _)| crate::store::is_claim(bytes)).or(read(Part::Lock).await?);
    let bytes = primary.as_ref().or(backup.as_ref()).map_or(&[][..], |(bytes, _)| bytes);
    Ok(Inspection {
        inputs: super::explain::inputs(cache, redis, key, bytes).await?,
        primary: primary.map(decode),
        backup: backup.map(decode),
        lock: lock.map(|(token, left)| (String::from_utf8_lossy(&token).into_owned(), left)),
    })
}

/// Whether Redis holds the tag, or else the entry, its backup or its lock.
pub async fn exists(cache: &Cache, key: &Key, is_tag: bool) -> Result<bool, Error> {
    let key = &cache.qualify(key.clone());
    let parts: &[Part] = if is_tag { &[Part::Tag] } else { &[Part::Value, Part::Backup, Part::Lock] };
    for &part in parts {
        if redis(cache)?.time_left(key, part).await?.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

fn content<T: DeserializeOwned + Send>(cache: &Cache, key: &Key, bytes: &[u8]) -> Result<Content<T>, String> {
    let (header, payload) =
        Header::decode(bytes).ok_or_else(|| format!("{} bytes that are not an entry", bytes.len()))?;
    let payload = Envelope::open(cache.inner.config.envelope.as_deref(), key, &header, payload)
        .map_err(|error| error.to_string())?;
    let list = header.has_dependencies.then(|| DependencyList::decode(header.format, &payload)).transpose()?;
    let value = list.as_ref().map_or(&*payload, |list| list.value);
    Ok(Content {
        value: (!header.is_absent)
            .then(|| header.encoding.decode(value))
            .transpose()
            .map_err(|error| format!("does not decode: {error}"))?,
        codec: if header.encoding == Encoding::Json { "Json" } else { "MessagePack" },
        version: header.version,
        tags: header.tag_tokens.len()
            + list.filter(|_| header.format == Format::Two).map_or(0, |list| list.dependencies.tags.len()),
        bytes: bytes.len(),
        written_at: header.written_at,
    })
}

/// The latest report of each process that has a monitor, by its cache's id.
pub async fn reports(cache: &Cache) -> Result<Vec<(String, Report)>, Error> {
    let fields = redis(cache)?.read_map(SharedMap::Reports, "").await?.map(|(_, fields)| fields).unwrap_or_default();
    Ok(fields.into_iter().filter_map(|field| Some((field.name, serde_json::from_str(&field.text).ok()?))).collect())
}

/// The filter of this name in Redis, of whichever kind has been built. Its size is read from there.
pub async fn filter(cache: &Cache, name: &str) -> Result<Option<(&'static str, FilterHandle)>, Error> {
    check_name("filter", name)?;
    let name = &*cache.qualify_name(name);
    for (kind, spec) in [("bloom", Filter::bloom(name, 1, 0.01)), ("bitmap", Filter::bitmap(name))] {
        let handle =
            FilterHandle { cache: cache.clone(), filter: Arc::new(LiveFilter::new(spec, cache.inner.store.clone())) };
        let status = handle.status().await?;
        if status.is_ready || !status.age.is_zero() {
            return Ok(Some((kind, handle)));
        }
    }
    Ok(None)
}

/// Adds to a filter that the cache was not built with, without the replay of `FilterHandle::add`.
pub async fn add_member(filter: &FilterHandle, member: &str) -> Result<(), Error> {
    let member = filter.text(member)?;
    Ok(filter.filter.change(&member, Membership::Add).await?)
}

/// The mode that all processes follow.
pub async fn fleet_mode(cache: &Cache) -> Result<Mode, Error> {
    Ok(cache.inner.store.fleet_mode().await?)
}

pub async fn set_fleet_mode(cache: &Cache, mode: Mode) -> Result<(), Error> {
    Ok(cache.inner.store.set_fleet_mode(mode).await?)
}

pub async fn diagnose(cache: &Cache) -> Result<Vec<Finding>, Error> {
    Ok(redis(cache)?.diagnose().await)
}

/// The database of a builder's `follow`, for commands that look at it without following it.
#[cfg(feature = "postgres")]
pub struct Database {
    source: Option<PostgresConfig>,
    publication: String,
}

#[cfg(feature = "postgres")]
impl Database {
    /// Gives the builder back without `follow`.
    pub fn take_from(mut builder: super::Builder) -> Result<(super::Builder, Self), Error> {
        let database = Self { source: builder.source()?, publication: builder.follow.publication().to_owned() };
        builder.follow.url = None;
        Ok((builder, database))
    }

    pub fn is_given(&self) -> bool {
        self.source.is_some()
    }

    pub async fn diagnose(&self, cache: &Cache) -> Vec<Finding> {
        let Some(source) = &self.source else { return Vec::new() };
        doctor::diagnose(source, &cache.inner.store).await
    }

    /// For the items that are given, and for those that processes have asked for. `role` is the follower's.
    pub async fn migration(&self, cache: &Cache, role: Option<&str>, given: Vec<Item>) -> Result<Migration, Error> {
        let mut wanted = migration::Wanted::new();
        for Item { schema, table, selected, compared } in given {
            let columns = wanted.entry(TableName { schema, name: table }).or_default();
            columns.selected.extend(selected);
            columns.compared.extend(compared);
        }
        migration::add_requested(&cache.inner.store, &mut wanted).await?;
        match &self.source {
            Some(source) => Ok(migration::fitted(source, role, &wanted).await?),
            None => Ok(migration::in_general(&self.publication, &wanted)),
        }
    }
}

/// An item of `reads`, without its values.
#[derive(Clone, Default)]
pub struct Item {
    pub schema: Option<String>,
    pub table: String,
    pub selected: Vec<String>,
    pub compared: Vec<String>,
}
