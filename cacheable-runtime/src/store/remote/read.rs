//! Reading an entry, and checking it against its tags.

use std::borrow::Cow;
use std::sync::Arc;

use futures_util::future::Either;

use super::Server;
use super::tags::parse_token;
use crate::base::CoarseInstant;
use crate::entry::EntrySpec;
use crate::format::{DependencyList, Format, Header, TagTokens};
use crate::key::Key;
use crate::redis_client::{Fetched, Read, together};
use crate::store::token::is_claim;
use crate::store::types::{EntryId, Flaw, Found, Part, Reply, Seen, StoreResult};

pub(crate) async fn get(server: &impl Server, spec: &EntrySpec, part: Part) -> StoreResult<Option<Seen>> {
    let Read { value, tags } = read(server, &spec.key, part, &spec.tags, spec.size.bytes()).await?;
    let Some(fetched) = value.filter(|fetched| !is_claim(fetched.bytes())) else { return Ok(None) };
    if Header::has_dependencies_in(fetched.bytes()) {
        // Boxed to keep the future of a plain hit small.
        let seen = Box::pin(decode_with_dependencies(server, spec, fetched, tokens_of(&tags), server.is_sharded()));
        return seen.await.map(Some);
    }
    Ok(Some(decode(server, spec, &fetched, &tokens_of(&tags), || server.is_sharded())))
}

/// In one round trip.
fn read<'a>(
    server: &'a impl Server,
    key: &'a Key,
    part: Part,
    tags: &'a [Key],
    expected_bytes: usize,
) -> impl Reply<Read> {
    if tags.is_empty() || !server.is_sharded() {
        return Either::Left(server.get(key, part, tags, expected_bytes));
    }
    let (tags, entry): (Vec<_>, _) = together(|| {
        let read_tag = |(hidden, subject): (_, Cow<'_, Key>)| server.get(&subject, Part::of_tag(hidden).0, &[], 0);
        (tags.iter().map(Key::split_hidden).map(read_tag).collect(), server.get(key, part, &[], expected_bytes))
    });
    // Boxed to keep the future of other hits small.
    Either::Right(Box::pin(async {
        let mut read = entry.await?;
        for tag in tags {
            read.tags.push(tag.await?.value);
        }
        Ok(read)
    }))
}

/// `tokens` are the present ones of the reader's tags. If they are not the entry's, `needs_recheck` is asked.
#[inline(always)]
pub(super) fn decode(
    server: &impl Server,
    spec: &EntrySpec,
    fetched: &Fetched,
    tokens: &[u64],
    needs_recheck: impl FnOnce() -> bool,
) -> Seen {
    let mut id = identify(spec, fetched);
    match spec.open_entry(fetched.bytes()) {
        Ok((header, payload)) if has_tokens(&header, &tokens[..spec.tag_count_in(header.format)]) => {
            decode_value(server, spec, fetched, id, &header, &payload)
        }
        Ok((header, _)) => {
            id.needs_recheck = needs_recheck();
            Seen::Unusable { id, flaw: lost_tag(spec, &header, tokens).map_or(Flaw::NewToken, Flaw::Evicted) }
        }
        Err(reason) => Seen::Unusable { id, flaw: Flaw::Unreadable(reason) },
    }
}

/// The same for an entry that has dependencies. Reading their tokens takes another round trip.
pub(super) async fn decode_with_dependencies(
    server: &impl Server,
    spec: &EntrySpec,
    fetched: Fetched,
    mut tokens: TagTokens,
    needs_recheck: bool,
) -> StoreResult<Seen> {
    let mut id = identify(spec, &fetched);
    let (header, payload) = match spec.open_entry(fetched.bytes()) {
        Ok(opened) => opened,
        Err(reason) => return Ok(Seen::Unusable { id, flaw: Flaw::Unreadable(reason) }),
    };
    let DependencyList { digest, mut dependencies, value } = match spec.open_dependencies(&header, &payload) {
        Ok(list) => list,
        Err(reason) => return Ok(Seen::Unusable { id, flaw: Flaw::Unreadable(reason) }),
    };
    let present = read_tokens(server, &dependencies.names().cloned().collect::<Vec<_>>()).await?;
    tokens.truncate(spec.tag_count_in(header.format));
    if header.format == Format::One {
        dependencies.tags.iter_mut().zip(&present).for_each(|((_, token), present)| *token = *present);
        tokens.extend_from_slice(&present);
    }
    let has_its_tags = has_tokens(&header, &tokens);
    let has_its_dependencies = !present.contains(&0) && dependencies.tags.iter().map(|(_, token)| token).eq(&present);
    let has_its_digest = (header.is_absent && !spec.policy.has_result_rows()) || digest == spec.policy.result_tags;
    if !(has_its_tags && has_its_dependencies && has_its_digest) {
        id.needs_recheck = needs_recheck && !has_its_tags;
        let lost_dependency = || {
            let mut all = dependencies.tags.iter().zip(&present);
            all.find(|((_, token), present)| **present == 0 || token != *present).map(|((tag, _), _)| tag.clone())
        };
        let lost = lost_tag(spec, &header, &tokens).or_else(lost_dependency);
        return Ok(Seen::Unusable { id, flaw: lost.map_or(Flaw::NewToken, Flaw::Evicted) });
    }
    id.dependencies = Some(Arc::new(dependencies));
    Ok(decode_value(server, spec, &fetched, id, &header, value))
}

#[inline(always)]
fn identify(spec: &EntrySpec, fetched: &Fetched) -> EntryId {
    let bytes = fetched.bytes();
    spec.size.observe(bytes.len());
    EntryId::new(Header::write_id_of(bytes), bytes)
}

#[inline(always)]
fn decode_value(
    server: &impl Server,
    spec: &EntrySpec,
    fetched: &Fetched,
    id: EntryId,
    header: &Header,
    payload: &[u8],
) -> Seen {
    if header.written_at < server.void_until() {
        return Seen::Unusable { id, flaw: Flaw::Void };
    }
    let decode = || spec.value_type.decode_entry(&header.written(), payload, spec.policy.lossy);
    let value = match fetched.decode((spec.value_type.id, spec.policy.lossy), decode) {
        Ok(value) => value,
        Err(reason) => return Seen::Unusable { id, flaw: Flaw::Unreadable(reason) },
    };
    let expires_at = match header.expires_at {
        millis if millis != 0 && spec.needs_expiry() => server.local_time_of(&spec.key, millis),
        _ => CoarseInstant::NEVER,
    };
    let (ttl, is_provisional) = (header.ttl(), header.is_provisional);
    Seen::Usable(Found { id, value, expires_at, ttl, is_provisional, is_from_memory: false })
}

/// The first of the reader's tags whose present token the header lacks.
#[cold]
fn lost_tag(spec: &EntrySpec, header: &Header, tokens: &[u64]) -> Option<Key> {
    let mut own = spec.tags.iter().zip(tokens).take(spec.tag_count_in(header.format));
    own.find(|(_, token)| !header.tag_tokens.contains(token)).map(|(tag, _)| tag.clone())
}

/// Whether the header has these tokens, in any order.
#[inline(always)]
fn has_tokens(header: &Header, tokens: &[u64]) -> bool {
    if tokens.is_empty() {
        return header.tag_tokens.is_empty();
    }
    let mut sorted = TagTokens::from_slice(tokens);
    sorted.sort_unstable();
    sorted[0] != 0 && sorted == header.tag_tokens
}

/// In one round trip.
async fn read_tokens(server: &impl Server, tags: &[Key]) -> StoreResult<TagTokens> {
    let Some((first, others)) = tags.split_first() else { return Ok(TagTokens::new()) };
    let (hidden, subject) = first.split_hidden();
    let Read { value, mut tags } = read(server, &subject, Part::of_tag(hidden).0, others, 0).await?;
    tags.insert(0, value);
    Ok(tokens_of(&tags))
}

pub(crate) async fn is_on_hold(server: &impl Server, key: &Key) -> StoreResult<bool> {
    Ok(server.get(key, Part::Hold, &[], 0).await?.value.is_some())
}

pub(crate) async fn remove_if_current(server: &impl Server, spec: &EntrySpec, id: &EntryId) -> StoreResult<bool> {
    let is_usable = matches!(get(server, spec, Part::Value).await?, Some(Seen::Usable(_)));
    Ok(is_usable && server.discard(&spec.key, id.write_id).await?)
}

fn tokens_of(tags: &[Option<Fetched>]) -> TagTokens {
    tags.iter().map(|tag| tag.as_ref().map_or(0, |token| parse_token(token.bytes()))).collect()
}
