//! `get`, `evict`, `expire` and `ttl`.

use std::time::{Duration, UNIX_EPOCH};

use cacheable_runtime::__private::admin::{self, Content, Inspection};
use cacheable_runtime::{Cache, Key};
use serde_json::{Value, json};

use crate::output::{Answer, Failure, Outcome, expiry, millis};

/// The first millisecond of the year 10000, which no timestamp can show.
const END_OF_CALENDAR: u64 = 253_402_300_800_000;

type Part = (Result<Content<rmpv::Value>, String>, Duration);

/// Takes `user:1`, or a name pasted from Redis such as `shop:{user:1}:backup`.
fn key_of(cache: &Cache, text: &str) -> Result<Key, Failure> {
    let (text, prefix) = (text.trim(), admin::prefix(cache)?);
    match text.split_once(":{").and_then(|(start, rest)| Some((start, rest.rsplit_once('}')?.0))) {
        Some((start, key)) if start == prefix => Ok(admin::key(key)),
        Some((start, _)) => Err(Failure::usage(format!(
            "{text} is not under the prefix `{prefix}`: give `--prefix {start}`, or write the key without braces"
        ))),
        None if text.is_empty() => Err(Failure::usage("the key is empty")),
        None => Ok(admin::key(text)),
    }
}

fn no_entry(cache: &Cache, key: &Key) -> Result<String, Failure> {
    Ok(format!("no entry at {}:{{{key}}}", admin::prefix(cache)?))
}

pub async fn get(cache: &Cache, key: &str) -> Outcome {
    let key = key_of(cache, key)?;
    let Inspection { primary, backup, lock } = admin::inspect(cache, &key).await?;
    let json = json!({
        "key": key.as_str(),
        "primary": primary.as_ref().map(part_as_json),
        "backup": backup.as_ref().map(part_as_json),
        "lock": lock.as_ref().map(|(token, left)| json!({ "token": token, "ttl_ms": millis(*left) })),
    });
    let shown = primary.as_ref().or(backup.as_ref());
    if shown.is_none() && lock.is_none() {
        return Ok(Answer::new([no_entry(cache, &key)?], json).succeeds_if(false));
    }
    let life = |part: &Option<Part>| part.as_ref().map_or("none".to_owned(), |(_, left)| expiry(*left));
    let lock = match lock {
        None => "free".to_owned(),
        Some((token, left)) if token == "resting" => format!("free, but reloads hold off; {}", expiry(left)),
        Some((_, left)) => format!("held by a load or a put; {} unless renewed", expiry(left)),
    };
    let mut lines = vec![
        format!("key      {key}"),
        format!("primary  {}", life(&primary)),
        format!("backup   {}", life(&backup)),
        format!("lock     {lock}"),
    ];
    match shown.map(|(content, _)| content) {
        Some(Ok(content)) => lines.extend(describe(content)),
        Some(Err(problem)) => lines.push(format!("value    unreadable: {problem}")),
        None => {}
    }
    Ok(Answer::new(lines, json).succeeds_if(shown.is_some()))
}

fn describe(Content { value, codec, version, tags, bytes, written_at }: &Content<rmpv::Value>) -> Vec<String> {
    let written_at = UNIX_EPOCH + Duration::from_millis((*written_at).min(END_OF_CALENDAR - 1));
    let value = value.as_ref().map_or("None".to_owned(), |value| format!("{:#}", as_json(value)));
    let facts = format!(
        "written  {}\nstored   {bytes} bytes, {codec:?}, version {version}, {tags} tags\nvalue    {value}",
        humantime::format_rfc3339_seconds(written_at)
    );
    facts.lines().map(str::to_owned).collect()
}

fn part_as_json((content, left): &Part) -> Value {
    match content {
        Err(problem) => json!({ "ttl_ms": millis(*left), "unreadable": problem }),
        Ok(content) => json!({
            "ttl_ms": millis(*left),
            "is_none": content.value.is_none(),
            "value": content.value.as_ref().map(as_json),
            "codec": format!("{:?}", content.codec).to_lowercase(),
            "version": content.version,
            "tags": content.tags,
            "bytes": content.bytes,
            "written_at_ms": content.written_at,
        }),
    }
}

/// What JSON lacks, such as NaN or a compound map key, becomes text.
fn as_json(value: &rmpv::Value) -> Value {
    match value {
        rmpv::Value::Array(items) => items.iter().map(as_json).collect(),
        rmpv::Value::Map(entries) => {
            let name = |key: &rmpv::Value| key.as_str().map_or_else(|| as_json(key).to_string(), str::to_owned);
            entries.iter().map(|(key, value)| (name(key), as_json(value))).collect()
        }
        _ if value.as_f64().is_some_and(|number| !number.is_finite()) => value.to_string().into(),
        _ => serde_json::to_value(value).unwrap_or_else(|_| value.to_string().into()),
    }
}

pub async fn evict(cache: &Cache, names: &[String], are_tags: bool) -> Outcome {
    let keys = names.iter().map(|name| key_of(cache, name)).collect::<Result<Vec<_>, _>>()?;
    if are_tags {
        for tag in &keys {
            cache.evict_tag(tag).await?;
        }
    } else {
        cache.evict_all(&keys).await?;
    }
    let (what, prefix) = (if are_tags { "the tag " } else { "" }, admin::prefix(cache)?);
    let json = json!({ "evicted": keys.iter().map(Key::as_str).collect::<Vec<_>>() });
    Ok(Answer::new(keys.iter().map(|key| format!("evicted {what}{prefix}:{{{key}}}")), json))
}

pub async fn expire(cache: &Cache, key: &str) -> Outcome {
    let key = key_of(cache, key)?;
    cache.expire(&key).await?;
    Ok(Answer::new([format!("expired {}:{{{key}}}", admin::prefix(cache)?)], json!({ "expired": key.as_str() })))
}

pub async fn ttl(cache: &Cache, key: &str, time: Option<Duration>) -> Outcome {
    let key = key_of(cache, key)?;
    let left = match time {
        Some(time) => cache.set_ttl(&key, time).await?.then_some(time),
        None => admin::inspect::<rmpv::Value>(cache, &key).await?.primary.map(|(_, left)| left),
    };
    let line = left.map_or(no_entry(cache, &key)?, |left| format!("{key} {}", expiry(left)));
    let json = json!({ "key": key.as_str(), "exists": left.is_some(), "ttl_ms": left.and_then(millis) });
    Ok(Answer::new([line], json).succeeds_if(left.is_some()))
}
