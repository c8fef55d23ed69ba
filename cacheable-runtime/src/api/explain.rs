//! Whether a reader would accept a stored entry, and what that depends on. It is for the operator's tool.

use serde::Serialize;

use crate::base::Error;
use crate::follow::{Dependency, Reading};
use crate::format::{DependencyList, Envelope, Format, Header};
use crate::key::{HiddenTag, Key, tokens_in};
use crate::state::Cache;
use crate::state::derivation::FUNCTION_TAG;
use crate::store::RecordPart;
use crate::store::redis::Redis;

/// One thing that an entry depends on.
#[derive(Serialize)]
pub struct Input {
    /// What it is, in words.
    pub name: String,
    /// If so, no reader accepts the entry.
    pub is_evicted: bool,
}

/// The follower's tokens, each with its dependency.
struct Followed(Vec<(u64, Dependency)>);

impl Followed {
    async fn read(cache: &Cache) -> Result<Self, Error> {
        let copies = cache.inner.store.read_record(RecordPart::Changes("")).await?;
        let answers = Reading::of(&copies).and_then(|reading| reading.answers).unwrap_or_default().by_name;
        let named =
            answers.iter().filter_map(|(name, answer)| Some((answer.state.token()?, Dependency::from_name(name)?)));
        Ok(Self(named.collect()))
    }

    fn rows(&self, token: u64, is_evicted: bool) -> Input {
        match self.0.iter().find(|(known, _)| *known == token) {
            Some((_, table)) if table.columns.is_empty() => Input { name: format!("all rows of {table}"), is_evicted },
            Some((_, dependency)) => Input { name: format!("rows of {dependency}"), is_evicted },
            None => Input {
                name: "rows of a table that was evicted as a whole, or changed by DDL".to_owned(),
                is_evicted: true,
            },
        }
    }

    fn input(&self, tag: &Key, is_evicted: bool) -> Input {
        let name = match (tag.split_hidden(), tokens_in(std::slice::from_ref(tag)).first()) {
            (_, Some(&token)) => return self.rows(token, is_evicted),
            ((Some(HiddenTag::Used), key), _) => format!("the entry {key}"),
            ((Some(HiddenTag::Tenants), name), _) => format!("{name} in all namespaces"),
            ((None, _), _) if let Some(function) = tag.as_str().strip_prefix(FUNCTION_TAG) => {
                format!("the guard of {function}, which evicts if its body gets data in another way")
            }
            ((None, tag), _) => format!("the tag {tag}"),
        };
        Input { name, is_evicted }
    }
}

/// Empty for bytes that are no entry. Of an entry that cannot be decrypted, it knows only the own tags.
pub(super) async fn inputs(cache: &Cache, redis: &Redis, key: &Key, bytes: &[u8]) -> Result<Vec<Input>, Error> {
    let Some((header, payload)) = Header::decode(bytes) else { return Ok(Vec::new()) };
    let payload = Envelope::open(cache.inner.config.envelope.as_deref(), key, &header, payload).ok();
    let list = payload
        .as_deref()
        .filter(|_| header.has_dependencies)
        .and_then(|all| DependencyList::decode(header.format, all).ok());
    let named = list.map(|list| list.dependencies).unwrap_or_default();
    let followed = Followed::read(cache).await?;

    let (mut inputs, mut own_tokens) = (Vec::new(), header.tag_tokens.to_vec());
    for (tag, stored) in &named.tags {
        let present = redis.token_of(tag).await?;
        // Format 1 has their tokens among those of the entry's own tags.
        let is_kept = if header.format == Format::One { own_tokens.contains(&present) } else { present == *stored };
        own_tokens.retain(|&token| header.format == Format::Two || token != present);
        inputs.push(followed.input(tag, !is_kept));
    }
    inputs.extend(named.followed.iter().map(|&token| followed.rows(token, false)).filter(|rows| rows.is_evicted));
    let found = redis.tags_with(&own_tokens).await?;
    inputs.extend(own_tokens.iter().map(|own| match found.iter().find(|(_, token)| token == own) {
        Some((tag, _)) => followed.input(tag, false),
        None => {
            Input { name: "one of its own tags or rows, whose name Redis no longer has".to_owned(), is_evicted: true }
        }
    }));
    if header.written_at < cache.inner.store.void_until() {
        inputs
            .push(Input { name: "the data of Redis from before a restart or a failover".to_owned(), is_evicted: true });
    }
    Ok(inputs)
}
