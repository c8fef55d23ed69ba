//! The part of a store on another machine that runs in this process. It encodes and decodes entries, and joins the
//! server's commands, which each touch one key, into the operations of the storage interface.
//!
//! A lock is a random fencing token under the key. A tag is a random token too, which its entries carry in their headers.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::Either;

use super::held_locks::HeldLocks;
use super::lease::{Certainty, Lease, Turn};
use super::types::{
    EntryId, Flaw, Found, LockAttempt, LockRequest, Part, Reply, Saved, Seen, StoreError, StoreResult, TagState, Writer,
};
use crate::base::{CoarseInstant, token};
use crate::entry::{EntrySpec, Loaded};
use crate::format::{DependencyList, Format, Header, TagTokens};
use crate::function::{Policy, Ttls};
use crate::key::{Key, is_row_tag};
use crate::redis_client::{Fetched, Read, together};

/// A server adds this to the token of a lock or a tag that is on hold.
pub(super) const ON_HOLD: u8 = b'!';
/// For entries that never expire. Nobody removes a row's tag once the follower has replaced its token.
const LONGEST_ROW_TAG: Duration = Duration::from_secs(7 * 24 * 3600);

/// The token, or the bytes of the entry that is in the way.
pub(super) type Grant = LockAttempt<String, Vec<u8>>;

/// A server's commands. In Redis each but `get` is a Lua script of the same name. Those whose futures borrow nothing are
/// queued by the call, and not by the first poll.
pub(crate) trait Server: Send + Sync + 'static {
    /// Reads the key and the tags at the same moment. A sharded server can be given no tags.
    fn get(&self, key: &Key, part: Part, tags: &[Key], expected_bytes: usize) -> impl Reply<Read> + use<Self>;

    /// Grants a token that starts with `name`. The server adds the rest, so a request that runs twice cannot bring back
    /// a token that an eviction has revoked.
    fn lock(
        &self,
        key: &Key,
        name: &str,
        request: LockRequest<'_>,
        expected_bytes: usize,
    ) -> impl Reply<Grant> + use<Self>;

    /// With no entry, it removes the old one. True if the token held the lock.
    fn store(
        &self,
        key: &Key,
        token: &str,
        entry: Option<(&[u8], Ttls)>,
        writer: Writer,
    ) -> impl Reply<bool> + use<Self>;

    /// Frees a lock whose token starts with `token`. If this fails, the lease ends the lock.
    fn release(&self, key: &Key, part: Part, token: &str, cooldown: Duration) -> impl Reply<()> + use<Self>;

    /// Gives a tag's token, and makes it last at least `ttl`. A missing tag is created only if a token is `offered`.
    /// `parts` are the token's and the hold's.
    fn tag(
        &self,
        subject: &Key,
        parts: (Part, Part),
        ttl: Duration,
        offered: Option<String>,
    ) -> impl Reply<Option<Vec<u8>>> + use<Self>;

    /// Removes the entry if it has this write id.
    fn discard(&self, key: &Key, write_id: u64) -> impl Reply<bool>;

    /// When the clock of the key's server reaches `millis`, or a little before.
    fn local_time_of(&self, key: &Key, millis: u64) -> CoarseInstant;

    /// Whether an entry and its tags can be on different servers.
    fn is_sharded(&self) -> bool;

    /// Entries that were locked before this time may have come back from an eviction.
    fn void_until(&self) -> u64;

    fn held_locks(&self) -> &HeldLocks;
}

pub(super) async fn get(server: &impl Server, spec: &EntrySpec, part: Part) -> StoreResult<Option<Seen>> {
    let Read { value, tags } = read(server, &spec.key, part, &spec.tags, spec.size.bytes()).await?;
    let Some(fetched) = value else { return Ok(None) };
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
fn decode(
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
async fn decode_with_dependencies(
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

pub(super) async fn is_on_hold(server: &impl Server, key: &Key) -> StoreResult<bool> {
    Ok(server.get(key, Part::Hold, &[], 0).await?.value.is_some())
}

/// Tries for the lock and reads the tags, in one round trip.
pub(super) async fn lock<S: Server>(
    server: &Arc<S>,
    spec: &EntrySpec,
    request: LockRequest<'_>,
) -> StoreResult<LockAttempt<Lock<S>>> {
    let (attempt, tags) =
        together(|| (lock_key(server, &spec.key, request, spec.size.bytes()), take_tokens(&**server, &spec.tags)));
    let attempt = attempt.await?;
    let TagState { tokens, is_on_hold } = tags.await?;
    Ok(match attempt {
        LockAttempt::Granted(mut lock) => {
            lock.tag_tokens = tokens;
            lock.is_on_hold |= is_on_hold;
            LockAttempt::Granted(lock)
        }
        LockAttempt::Found(bytes) => {
            let is_rejected = matches!(request, LockRequest::Load { rejected: Some(id), .. } if id.write_id == Header::write_id_of(&bytes));
            let (needs_recheck, fetched) = (server.is_sharded() && !is_rejected, Fetched::Own(bytes));
            LockAttempt::Found(if Header::has_dependencies_in(fetched.bytes()) {
                Box::pin(decode_with_dependencies(&**server, spec, fetched, tokens, needs_recheck)).await?
            } else {
                decode(&**server, spec, &fetched, &tokens, || needs_recheck)
            })
        }
        LockAttempt::Held(left) => LockAttempt::Held(left),
        LockAttempt::CoolingDown(left) => LockAttempt::CoolingDown(left),
    })
}

fn lock_key<S: Server>(
    server: &Arc<S>,
    key: &Key,
    request: LockRequest<'_>,
    expected_bytes: usize,
) -> impl Reply<LockAttempt<Lock<S>, Vec<u8>>> + use<S> {
    // Made first, so that a lock is freed too if the call is dropped or times out before the reply.
    let schedule = server.held_locks().schedule(request);
    let mut lock = Lock {
        server: Arc::clone(server),
        key: key.clone(),
        part: request.part(),
        token: token(),
        tag_tokens: TagTokens::new(),
        is_on_hold: false,
        certainty: schedule.certainty.clone(),
    };
    server.lock(key, &lock.token, request, expected_bytes).map(move |attempt| {
        if !matches!(attempt, Err(StoreError::TimedOut)) {
            lock.token.clear();
        }
        let grant = |mut token: String| {
            lock.is_on_hold = token.ends_with(char::from(ON_HOLD));
            token.truncate(token.len() - usize::from(lock.is_on_hold));
            lock.server.held_locks().insert(&token, &lock.key, schedule);
            lock.token = token;
            lock
        };
        Ok(attempt?.map(grant, |bytes| bytes))
    })
}

/// `erase` is the store's case of the lock. Without the lease, it gives the turn back, with the time until that lapses.
pub(super) async fn lease<S: Server>(
    server: &Arc<S>,
    key: &Key,
    (will_wait, turn): (bool, Turn),
    erase: fn(Lock<S>) -> super::Lock,
) -> StoreResult<Result<Lease, (Turn, Duration)>> {
    match lock_key(server, key, LockRequest::Lease { will_wait }, 0).await? {
        LockAttempt::Granted(mut lock) => {
            let certainty = lock.certainty.take().filter(|certainty| certainty.time_left().is_some());
            let (number, certainty) = (number_in(&lock.token), certainty.ok_or(StoreError::TimedOut)?);
            Ok(Ok(Lease { number, shared: Some((erase(lock).into(), certainty)), _turn: turn }))
        }
        LockAttempt::Held(left) | LockAttempt::CoolingDown(left) => Ok(Err((turn, left + Duration::from_millis(1)))),
        LockAttempt::Found(_) => Err(StoreError::BadReply),
    }
}

/// The server's half of a token.
pub(super) fn number_in(token: &str) -> u64 {
    token.get(token.len() / 2..).and_then(|digits| digits.parse().ok()).unwrap_or(0)
}

/// Gives each tag a token that lasts as long as a load may.
pub(super) fn take_tokens<S: Server>(server: &S, tags: &[Key]) -> impl Reply<TagState> + use<S> {
    let state = extend_tags(server, &mut tags.iter(), server.held_locks().longest_life(), || Some(token()));
    state.map(|state| {
        state.and_then(|state| if state.tokens.contains(&0) { Err(StoreError::BadReply) } else { Ok(state) })
    })
}

/// Makes the tags last at least `ttl`. One that is gone takes the token that `offer` gives, if any.
pub(super) fn extend_tags<S: Server>(
    server: &S,
    tags: &mut dyn Iterator<Item = &Key>,
    ttl: Duration,
    offer: fn() -> Option<String>,
) -> impl Reply<TagState> + use<S> {
    let extend = |(hidden, subject): (_, Cow<'_, Key>)| {
        let ttl = if ttl >= Policy::NEVER && is_row_tag(&subject) { LONGEST_ROW_TAG } else { ttl };
        server.tag(&subject, Part::of_tag(hidden), ttl, offer())
    };
    state_in(tags.map(Key::split_hidden).map(extend).collect())
}

async fn state_in(answers: Vec<impl Future<Output = StoreResult<Option<Vec<u8>>>>>) -> StoreResult<TagState> {
    let mut state = TagState::default();
    for answer in answers {
        let mut token = answer.await?.unwrap_or_default();
        state.is_on_hold |= token.pop_if(|last| *last == ON_HOLD).is_some();
        state.tokens.push(parse_token(&token));
    }
    Ok(state)
}

fn tokens_of(tags: &[Option<Fetched>]) -> TagTokens {
    tags.iter().map(|tag| tag.as_ref().map_or(0, |token| parse_token(token.bytes()))).collect()
}

/// Zero for anything but a token.
pub(super) fn parse_token(bytes: &[u8]) -> u64 {
    str::from_utf8(bytes).ok().and_then(|text| u64::from_str_radix(text, 16).ok()).unwrap_or(0)
}

pub(super) async fn remove_if_current(server: &impl Server, spec: &EntrySpec, id: &EntryId) -> StoreResult<bool> {
    let is_usable = matches!(get(server, spec, Part::Value).await?, Some(Seen::Usable(_)));
    Ok(is_usable && server.discard(&spec.key, id.write_id).await?)
}

pub(super) fn release_all(server: &impl Server) {
    for (token, key, part) in server.held_locks().take_all() {
        server.held_locks().finish(server.release(&key, part, &token, Duration::ZERO));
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
    pub(super) is_on_hold: bool,
    certainty: Option<Arc<Certainty>>,
}

impl<S: Server> Lock<S> {
    pub async fn store(mut self, spec: &EntrySpec, loaded: &Loaded, writer: Writer) -> StoreResult<Saved> {
        let encoded = spec.ttls(loaded).and_then(|ttls| {
            ttls.map(|ttls| Ok((spec.encode_entry(loaded, self.tag_tokens.clone())?, ttls))).transpose()
        });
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
        let dependencies = loaded.inputs.tags();
        let (stored, tags) = together(|| {
            let stored = self.server.store(&self.key, &self.token, bytes.zip(ttls), writer);
            let mut tags = spec.tags.iter().chain(dependencies.iter().map(|(tag, _)| tag));
            (stored, extend_tags(&*self.server, &mut tags, longest, || None))
        });
        let is_stored = stored.await?;
        self.server.held_locks().remove(&std::mem::take(&mut self.token));
        let taken = self.tag_tokens.iter().chain(dependencies.iter().map(|(_, token)| token));
        let is_accepted = is_stored && taken.eq(&tags.await?.tokens);
        if let Some(bytes) = bytes.filter(|_| is_stored && !is_accepted) {
            // No reader would use it, so this only frees the memory.
            self.server.discard(&self.key, Header::write_id_of(bytes)).await?;
        }
        Ok(Saved { is_accepted, ttls, refusal })
    }

    /// The token stays until the server has answered, so that a drop tries again after an error or a cancellation.
    pub async fn free(&mut self) -> StoreResult<()> {
        self.server.release(&self.key, self.part, &self.token, Duration::ZERO).await?;
        self.server.held_locks().remove(&std::mem::take(&mut self.token));
        Ok(())
    }

    pub fn cool_down(mut self, time: Duration) {
        self.release(time);
    }

    fn release(&mut self, cooldown: Duration) {
        let token = std::mem::take(&mut self.token);
        if !token.is_empty() {
            self.server.held_locks().remove(&token);
            self.server.held_locks().finish(self.server.release(&self.key, self.part, &token, cooldown));
        }
    }
}

impl<S: Server> Drop for Lock<S> {
    fn drop(&mut self) {
        self.release(Duration::ZERO);
    }
}
