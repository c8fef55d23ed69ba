//! The part of a store on another machine that runs in this process. It encodes and decodes entries, and joins the
//! server's commands, which each touch one key, into the operations of the storage interface.
//!
//! A lock is a random fencing token under the key. A tag is a random token too, which its entries carry in their headers.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{Either, try_join_all};

use super::fetched::{Fetched, Read};
use super::held_locks::HeldLocks;
use super::lease::{Certainty, Lease};
use super::pipelined::together;
use super::types::{EntryId, Found, LockAttempt, LockRequest, Part, Saved, Seen, StoreError, StoreResult, Writer};
use crate::codec::{Header, TagTokens};
use crate::entry::{EntrySpec, Loaded};
use crate::error::BoxError;
use crate::key::Key;
use crate::policy::Ttls;
use crate::random::token;
use crate::time::CoarseInstant;

/// A server's commands. In Redis each but `get` is a Lua script of the same name. Those whose futures borrow nothing are
/// queued by the call, and not by the first poll.
pub(crate) trait Server: Send + Sync + 'static {
    /// Reads the key and the tags at the same moment. A sharded server can be given no tags.
    fn get(
        &self,
        key: &Key,
        part: Part,
        tags: &[Key],
        expected_bytes: usize,
    ) -> impl Future<Output = StoreResult<Read>> + Send + use<Self>;

    /// Grants a token that starts with `name`. The server adds the rest, so a request that runs twice cannot bring back
    /// a token that an eviction has revoked.
    fn lock(
        &self,
        key: &Key,
        name: &str,
        request: LockRequest<'_>,
        expected_bytes: usize,
    ) -> impl Future<Output = StoreResult<LockAttempt<String, Vec<u8>>>> + Send + use<Self>;

    /// With no entry, it removes the old one. True if the token held the lock and no fence stood.
    fn store(
        &self,
        key: &Key,
        token: &str,
        entry: Option<(&[u8], Ttls)>,
        writer: Writer,
    ) -> impl Future<Output = StoreResult<bool>> + Send + use<Self>;

    /// Frees a lock whose token starts with `token`. If this fails, the lease ends the lock.
    fn release(&self, key: &Key, part: Part, token: &str, cooldown: Duration);

    /// Gives the tag's token, and makes it last at least `ttl`. A missing tag is created only if a token is `offered`.
    fn tag(
        &self,
        tag: &Key,
        ttl: Duration,
        offered: Option<String>,
    ) -> impl Future<Output = StoreResult<Option<Vec<u8>>>> + Send + use<Self>;

    /// Removes the entry if it has this write id.
    fn discard(&self, key: &Key, write_id: u64) -> impl Future<Output = StoreResult<bool>> + Send;

    /// When the clock of the key's server reaches `millis`, or a little before.
    fn local_time_of(&self, key: &Key, millis: u64) -> CoarseInstant;

    /// Whether an entry and its tags can be on different servers.
    fn is_sharded(&self) -> bool;

    fn held_locks(&self) -> &HeldLocks;
}

pub(super) async fn get(server: &impl Server, spec: &EntrySpec, part: Part) -> StoreResult<Option<Seen>> {
    if spec.policy.result_tags != 0 {
        // Boxed to keep the future of a plain hit small.
        return Box::pin(get_with_result_tags(server, spec, part)).await;
    }
    let Read { value, tags } = read(server, &spec.key, part, &spec.tags, spec.size.bytes()).await?;
    Ok(value.map(|fetched| decode(server, spec, &fetched, tokens_of(&tags).as_ref(), |_| server.is_sharded())))
}

async fn get_with_result_tags(server: &impl Server, spec: &EntrySpec, part: Part) -> StoreResult<Option<Seen>> {
    let Read { value, tags } = read(server, &spec.key, part, &spec.tags, spec.size.bytes()).await?;
    let Some(fetched) = value else { return Ok(None) };
    decode_with_result_tags(server, spec, &fetched, tokens_of(&tags), |_| server.is_sharded()).await.map(Some)
}

/// In one round trip.
fn read<'a>(
    server: &'a impl Server,
    key: &'a Key,
    part: Part,
    tags: &'a [Key],
    expected_bytes: usize,
) -> impl Future<Output = StoreResult<Read>> {
    if tags.is_empty() || !server.is_sharded() {
        return Either::Left(server.get(key, part, tags, expected_bytes));
    }
    let (tags, entry): (Vec<_>, _) = together(|| {
        (
            tags.iter().map(|tag| server.get(tag, Part::Tag, &[], 0)).collect(),
            server.get(key, part, &[], expected_bytes),
        )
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

/// `tokens` are the tags' present ones, or `None` if any is gone. If they are not the entry's, `needs_recheck` is asked
/// with its write id.
#[inline(always)]
fn decode(
    server: &impl Server,
    spec: &EntrySpec,
    fetched: &Fetched,
    tokens: Option<&TagTokens>,
    needs_recheck: impl FnOnce(u64) -> bool,
) -> Seen {
    let bytes = fetched.bytes();
    spec.size.observe(bytes.len());
    let mut id = EntryId::new(Header::write_id_of(bytes), bytes);
    let open = || -> Result<_, BoxError> {
        let (header, payload) = spec.open_entry(bytes)?;
        let has_its_tags = tokens == Some(&header.tag_tokens);
        Ok(if has_its_tags { Some((fetched.decode(spec, &header, &payload)?, header)) } else { None })
    };
    match open() {
        Ok(Some((value, header))) => {
            let expires_at = match header.expires_at {
                millis if millis != 0 && spec.needs_expiry() => server.local_time_of(&spec.key, millis),
                _ => CoarseInstant::NEVER,
            };
            Seen::Usable(Found { id, value, expires_at, ttl: header.ttl(), is_from_memory: false })
        }
        Ok(None) => {
            id.needs_recheck = needs_recheck(id.write_id);
            Seen::Unusable { id, reason: None }
        }
        Err(reason) => Seen::Unusable { id, reason: Some(reason) },
    }
}

/// The same for an entry that names more tags itself. Reading those takes another round trip.
async fn decode_with_result_tags(
    server: &impl Server,
    spec: &EntrySpec,
    fetched: &Fetched,
    tokens: Option<TagTokens>,
    needs_recheck: impl FnOnce(u64) -> bool,
) -> StoreResult<Seen> {
    let (digest, names) = spec.result_tags_in(fetched.bytes()).unwrap_or((spec.policy.result_tags, Vec::new()));
    let tokens = match tokens.filter(|_| digest == spec.policy.result_tags) {
        Some(tokens) => {
            let reads: Vec<_> = together(|| names.iter().map(|tag| server.get(tag, Part::Tag, &[], 0)).collect());
            let values: Vec<_> = try_join_all(reads).await?.into_iter().map(|read| read.value).collect();
            tokens_of(&values).map(|more| joined(tokens, more))
        }
        None => None,
    };
    let mut seen = decode(server, &spec.with_result_tags(&names), fetched, tokens.as_ref(), needs_recheck);
    if let Seen::Usable(found) = &mut seen {
        found.id.result_tags = Some(Arc::new(names));
    }
    Ok(seen)
}

fn joined(mut tokens: TagTokens, more: TagTokens) -> TagTokens {
    tokens.extend(more);
    tokens.sort_unstable();
    tokens
}

/// Tries for the lock and reads the tags, in one round trip.
pub(super) async fn lock<S: Server>(
    server: &Arc<S>,
    spec: &EntrySpec,
    request: LockRequest<'_>,
) -> StoreResult<LockAttempt<Lock<S>>> {
    let ttl = server.held_locks().longest_life();
    let (attempt, tags) = together(|| {
        (
            lock_key(server, &spec.key, request, spec.size.bytes()),
            hold_tags(&**server, &spec.tags, ttl, || Some(token())),
        )
    });
    let attempt = attempt.await?;
    let tokens = tags.await?.ok_or(StoreError::BadReply)?;
    let rejected = if let LockRequest::Load { rejected, .. } = request { rejected } else { None };
    let with_tags = |mut lock: Lock<S>| {
        lock.tag_tokens.clone_from(&tokens);
        lock
    };
    let needs_recheck = |write_id| server.is_sharded() && rejected.is_none_or(|rejected| rejected.write_id != write_id);
    if spec.policy.result_tags != 0
        && let LockAttempt::Found(bytes) = attempt
    {
        let fetched = Fetched::Own(bytes);
        let seen = decode_with_result_tags(&**server, spec, &fetched, Some(tokens), needs_recheck).await?;
        return Ok(LockAttempt::Found(seen));
    }
    Ok(attempt.map(with_tags, |bytes| decode(&**server, spec, &Fetched::Own(bytes), Some(&tokens), needs_recheck)))
}

fn lock_key<S: Server>(
    server: &Arc<S>,
    key: &Key,
    request: LockRequest<'_>,
    expected_bytes: usize,
) -> impl Future<Output = StoreResult<LockAttempt<Lock<S>, Vec<u8>>>> + use<S> {
    // Made first, so that a lock is freed too if the call is dropped or times out before the reply.
    let schedule = server.held_locks().schedule(request);
    let mut lock = Lock {
        server: Arc::clone(server),
        key: key.clone(),
        part: request.part(),
        token: token(),
        tag_tokens: TagTokens::new(),
        certainty: schedule.certainty.clone(),
    };
    server.lock(key, &lock.token, request, expected_bytes).map(move |attempt| {
        if !matches!(attempt, Err(StoreError::TimedOut)) {
            lock.token.clear();
        }
        let grant = |token: String| {
            lock.server.held_locks().insert(&token, &lock.key, schedule);
            lock.token = token;
            lock
        };
        Ok(attempt?.map(grant, |bytes| bytes))
    })
}

/// `erase` is the store's case of the lock.
pub(super) async fn lease<S: Server>(
    server: &Arc<S>,
    key: &Key,
    request: LockRequest<'_>,
    erase: fn(Lock<S>) -> super::Lock,
) -> StoreResult<LockAttempt<Lease, Infallible>> {
    Ok(match lock_key(server, key, request, 0).await? {
        LockAttempt::Granted(mut lock) => {
            let certainty = lock.certainty.take().filter(|certainty| certainty.time_left().is_some());
            let certainty = certainty.ok_or(StoreError::TimedOut)?;
            LockAttempt::Granted(Lease {
                number: number_in(&lock.token),
                shared: Some((erase(lock).into(), certainty)),
            })
        }
        LockAttempt::Held(left) => LockAttempt::Held(left),
        LockAttempt::CoolingDown(left) => LockAttempt::CoolingDown(left),
        LockAttempt::Found(_) => return Err(StoreError::BadReply),
    })
}

/// The server's half of a token.
pub(super) fn number_in(token: &str) -> u64 {
    token.get(token.len() / 2..).and_then(|digits| digits.parse().ok()).unwrap_or(0)
}

/// Makes the tags last at least `ttl`, and gives their tokens. `None` if one is gone and `offer` gives no new token.
pub(super) fn hold_tags<S: Server>(
    server: &S,
    tags: &[Key],
    ttl: Duration,
    offer: fn() -> Option<String>,
) -> impl Future<Output = StoreResult<Option<TagTokens>>> + use<S> {
    let calls: Vec<_> = tags.iter().map(|tag| server.tag(tag, ttl, offer())).collect();
    async move {
        let mut values = Vec::with_capacity(calls.len());
        for call in calls {
            values.push(call.await?);
        }
        Ok(parse_tokens(values.iter().map(Option::as_deref)))
    }
}

/// `None` if any of the tags is gone.
fn tokens_of(tags: &[Option<Fetched>]) -> Option<TagTokens> {
    parse_tokens(tags.iter().map(|tag| tag.as_ref().map(Fetched::bytes)))
}

fn parse_tokens<'a>(values: impl Iterator<Item = Option<&'a [u8]>>) -> Option<TagTokens> {
    let parse = |value: Option<&[u8]>| u64::from_str_radix(str::from_utf8(value?).ok()?, 16).ok();
    let mut tokens: TagTokens = values.map(parse).collect::<Option<_>>()?;
    tokens.sort_unstable();
    Some(tokens)
}

pub(super) async fn remove_if_current(
    server: &impl Server,
    key: &Key,
    tags: &[Key],
    id: &EntryId,
) -> StoreResult<bool> {
    let tags: Vec<Key> = tags.iter().chain(id.result_tags.iter().flat_map(|more| more.iter())).cloned().collect();
    let read = read(server, key, Part::Value, &tags, 0).await?;
    let header = read.value.as_ref().and_then(|fetched| Header::decode(fetched.bytes()));
    let has_its_tags = header.is_some_and(|(header, _)| Some(header.tag_tokens) == tokens_of(&read.tags));
    Ok(has_its_tags && server.discard(key, id.write_id).await?)
}

pub(super) fn release_all(server: &impl Server) {
    for (token, key, part) in server.held_locks().take_all() {
        server.release(&key, part, &token, Duration::ZERO);
    }
}

pub(crate) struct Lock<S: Server> {
    server: Arc<S>,
    key: Key,
    part: Part,
    /// Our half of the token until the server has added its own. Empty once there is nothing to free.
    token: String,
    /// As they were when the lock was granted.
    tag_tokens: TagTokens,
    certainty: Option<Arc<Certainty>>,
}

impl<S: Server> Lock<S> {
    pub async fn store(mut self, spec: &EntrySpec, loaded: &Loaded, writer: Writer) -> StoreResult<Saved> {
        let encoded = spec
            .ttls(loaded)
            .and_then(|ttls| ttls.map(|ttls| Ok((spec.encode_entry(loaded, &self.tag_tokens)?, ttls))).transpose());
        let (entry, refusal) = match encoded {
            Ok(entry) => (entry, None),
            Err(reason) => (None, Some(reason)),
        };
        let ttls = entry.as_ref().map(|(_, ttls)| *ttls);
        let bytes = entry.as_ref().map(|(bytes, _)| &bytes[..]);
        if let Some(bytes) = bytes {
            spec.size.observe(bytes.len());
        }
        let longest = ttls
            .map_or(Duration::from_millis(1), |ttls| ttls.value.max(spec.policy.hot_ttl).saturating_add(ttls.backup));

        // The tags may be on other servers, so the script cannot check them. Readers check them anyway.
        let (stored, tags) = together(|| {
            let stored = self.server.store(&self.key, &self.token, bytes.zip(ttls), writer);
            (stored, hold_tags(&*self.server, &spec.tags, longest, || None))
        });
        let is_stored = stored.await?;
        self.server.held_locks().remove(&std::mem::take(&mut self.token));
        let is_accepted = is_stored && tags.await?.as_ref() == Some(&self.tag_tokens);
        if let Some(bytes) = bytes.filter(|_| is_stored && !is_accepted) {
            // No reader would use it, so this only frees the memory.
            self.server.discard(&self.key, Header::write_id_of(bytes)).await?;
        }
        Ok(Saved { is_accepted, ttls, refusal })
    }

    pub async fn add_tags(&mut self, tags: &[Key]) -> StoreResult<()> {
        let ttl = self.server.held_locks().longest_life();
        let tokens = together(|| hold_tags(&*self.server, tags, ttl, || Some(token()))).await?;
        self.tag_tokens = joined(std::mem::take(&mut self.tag_tokens), tokens.ok_or(StoreError::BadReply)?);
        Ok(())
    }

    pub fn cool_down(mut self, time: Duration) {
        self.release(time);
    }

    fn release(&mut self, cooldown: Duration) {
        let token = std::mem::take(&mut self.token);
        if !token.is_empty() {
            self.server.held_locks().remove(&token);
            self.server.release(&self.key, self.part, &token, cooldown);
        }
    }
}

impl<S: Server> Drop for Lock<S> {
    fn drop(&mut self) {
        self.release(Duration::ZERO);
    }
}
