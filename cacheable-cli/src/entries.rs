//! `get`, `evict`, `expire`, `clear` and `ttl`.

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
        Some(_) if cache.namespace_name().is_some() => {
            Err(Failure::usage("a name from Redis holds its namespace: leave out `--namespace`"))
        }
        Some((start, key)) if start == prefix => Ok(admin::key(key)),
        Some((start, _)) => Err(Failure::usage(format!(
            "{text} is not under the prefix `{prefix}`: give `--prefix {start}`, or write the key without braces"
        ))),
        None if text.is_empty() => Err(Failure::usage("the key is empty")),
        None => Ok(admin::key(text)),
    }
}

/// As [`key_of`], but refuses text that names nothing in Redis and was probably meant another way. A key can hold a
/// `*` or start with the prefix, so Redis has to be asked.
async fn checked_key_of(cache: &Cache, text: &str, is_tag: bool) -> Result<Key, Failure> {
    let (key, prefix) = (key_of(cache, text)?, admin::prefix(cache)?);
    let after_prefix = key.as_str().strip_prefix(prefix).and_then(|rest| rest.strip_prefix(':'));
    let is_like_reads = is_tag && text.ends_with(')') && crate::follow::parse_item(text).is_ok();
    let is_doubtful = !text.contains(":{") && (text.contains('*') || is_like_reads || after_prefix.is_some());
    if !is_doubtful || admin::exists(cache, &key, is_tag).await? {
        return Ok(key);
    }
    let problem = match after_prefix {
        _ if is_like_reads => "an item of `reads` is no tag: evict the entry's key, or update the row".to_owned(),
        _ if text.contains('*') => {
            "`*` is no wildcard: name each key, or give the entries a tag and use `evict --tag`".to_owned()
        }
        Some(rest) if admin::exists(cache, &admin::key(rest), is_tag).await? => {
            format!("there is one at {rest}: write it without the prefix")
        }
        _ => return Ok(key),
    };
    Err(Failure::usage(format!(
        "nothing is stored at {key}, and {problem}. For exactly this name, write {prefix}:{{{key}}}"
    )))
}

fn no_entry(cache: &Cache, key: &Key) -> Result<String, Failure> {
    Ok(format!("no entry at {}", admin::name_in_redis(cache, key)?))
}

pub async fn get(cache: &Cache, key: &str) -> Outcome {
    let key = checked_key_of(cache, key, false).await?;
    let Inspection { primary, backup, lock, inputs } = admin::inspect(cache, &key).await?;
    let is_evicted = inputs.iter().any(|input| input.is_evicted);
    let json = json!({
        "key": key.as_str(),
        "is_evicted": is_evicted,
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
    lines.extend(is_evicted.then(|| "evicted  no reader accepts this entry: `cacheable explain` says why".to_owned()));
    let is_readable = shown.is_some_and(|(content, _)| content.as_ref().is_ok() || is_sealed(content));
    Ok(Answer::new(lines, json).succeeds_if(is_readable && !is_evicted))
}

/// The application can have a key that the tool lacks.
fn is_sealed(content: &Result<Content<rmpv::Value>, String>) -> bool {
    content.as_ref().is_err_and(|problem| problem.contains("encrypted"))
}

pub async fn explain(cache: &Cache, key: &str) -> Outcome {
    let key = checked_key_of(cache, key, false).await?;
    let Inspection::<rmpv::Value> { primary, backup, lock, inputs } = admin::inspect(cache, &key).await?;
    let (state, detail) = match (&primary, &backup) {
        _ if inputs.iter().any(|input| input.is_evicted) => {
            ("evicted", "something that it depends on was evicted".to_owned())
        }
        (Some((content @ Err(problem), _)), _) if !is_sealed(content) => ("unreadable", problem.clone()),
        (Some((_, left)), _) => ("live", expiry(*left)),
        (None, Some((_, left))) => ("expired", format!("only its backup is left, which {}", expiry(*left))),
        (None, None) if lock.is_some() => ("absent", "it is locked, by a load or after a failed one".to_owned()),
        (None, None) => ("absent", "it was never stored, has expired, or its key was evicted".to_owned()),
    };
    let mut lines = vec![format!("key      {key}"), format!("state    {state}: {detail}")];
    lines.extend(
        inputs.iter().map(|input| format!("{}  {}", if input.is_evicted { "EVICTED" } else { "intact " }, input.name)),
    );
    Ok(Answer::new(lines, json!({ "key": key.as_str(), "state": state, "depends_on": inputs }))
        .succeeds_if(state == "live"))
}

fn describe(Content { value, codec, version, tags, bytes, written_at }: &Content<rmpv::Value>) -> Vec<String> {
    let written_at = UNIX_EPOCH + Duration::from_millis((*written_at).min(END_OF_CALENDAR - 1));
    let value = value.as_ref().map_or("None".to_owned(), |value| format!("{:#}", as_json(value)));
    let facts = format!(
        "written  {}\nstored   {bytes} bytes, {codec}, version {version}, {tags} tags\nvalue    {value}",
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
            "codec": content.codec.to_lowercase(),
            "version": content.version,
            "tags": content.tags,
            "bytes": content.bytes,
            "written_at_ms": content.written_at,
        }),
    }
}

/// What JSON lacks, such as NaN or a compound map key, becomes text. Sixteen bytes are most likely a UUID.
fn as_json(value: &rmpv::Value) -> Value {
    match value {
        rmpv::Value::Array(items) => items.iter().map(as_json).collect(),
        rmpv::Value::Map(entries) => {
            let name = |key: &rmpv::Value| key.as_str().map_or_else(|| as_json(key).to_string(), str::to_owned);
            entries.iter().map(|(key, value)| (name(key), as_json(value))).collect()
        }
        rmpv::Value::Binary(bytes) if let Ok(uuid) = uuid::Uuid::from_slice(bytes) => uuid.to_string().into(),
        _ if value.as_f64().is_some_and(|number| !number.is_finite()) => value.to_string().into(),
        _ => serde_json::to_value(value).unwrap_or_else(|_| value.to_string().into()),
    }
}

pub async fn evict(cache: &Cache, names: &[String], are_tags: bool) -> Outcome {
    let mut keys = Vec::new();
    for name in names {
        keys.push(checked_key_of(cache, name, are_tags).await?);
    }
    if are_tags {
        for tag in &keys {
            cache.evict_tag(tag).await?;
        }
    } else {
        cache.evict_all(&keys).await?;
    }
    let what = if are_tags { "the tag " } else { "" };
    let names = keys.iter().map(|key| admin::name_in_redis(cache, key)).collect::<Result<Vec<_>, _>>()?;
    let json = json!({ "evicted": keys.iter().map(Key::as_str).collect::<Vec<_>>() });
    Ok(Answer::new(names.iter().map(|name| format!("evicted {what}{name}")), json))
}

pub async fn expire(cache: &Cache, key: &str) -> Outcome {
    let key = checked_key_of(cache, key, false).await?;
    cache.expire(&key).await?;
    Ok(Answer::new([format!("expired {}", admin::name_in_redis(cache, &key)?)], json!({ "expired": key.as_str() })))
}

pub async fn clear(cache: &Cache) -> Outcome {
    cache.clear().await?;
    let (prefix, namespace) = (admin::prefix(cache)?, cache.namespace_name());
    let part = namespace.map(|name| format!("the namespace {name:?} of ")).unwrap_or_default();
    Ok(Answer::new([format!("cleared {part}`{prefix}`")], json!({ "cleared": prefix, "namespace": namespace })))
}

pub async fn ttl(cache: &Cache, key: &str, time: Option<Duration>) -> Outcome {
    let key = checked_key_of(cache, key, false).await?;
    let left = match time {
        Some(time) => cache.set_ttl(&key, time).await?.then_some(time),
        None => admin::inspect::<rmpv::Value>(cache, &key).await?.primary.map(|(_, left)| left),
    };
    let line = left.map_or(no_entry(cache, &key)?, |left| format!("{key} {}", expiry(left)));
    let json = json!({ "key": key.as_str(), "exists": left.is_some(), "ttl_ms": left.and_then(millis) });
    Ok(Answer::new([line], json).succeeds_if(left.is_some()))
}
