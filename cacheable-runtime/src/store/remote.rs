//! The part of a store on another machine that runs in this process. It encodes and decodes entries, and joins the
//! server's commands, which each touch one key, into the operations of the storage interface.
//!
//! A lock is a random fencing token under the key. A tag is a random token too, which its entries carry in their headers.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use futures_util::future::try_join_all;
use parking_lot::Mutex;

use super::pipelined::pipelined;
use super::types::{EntryId, Found, LockAttempt, LockRequest, Part, Saved, Seen, StoreError, StoreResult, Writer};
use crate::codec::{FIXED_BYTES, Header, TagTokens};
use crate::entry::{EntrySpec, Loaded};
use crate::key::Key;
use crate::policy::Ttls;
use crate::random::token;
use crate::time::{Clock, CoarseInstant};
use crate::tuning::Tuning;

pub(super) const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(200);
/// How long local copies may be served after a heartbeat that has come back, counted from when it was sent.
pub(super) const HEARTBEAT_TTL: Duration = Duration::from_secs(1);

/// A server's commands. In Redis each but `get` is a Lua script of the same name.
pub(crate) trait Server: Send + Sync + 'static {
    fn get(&self, key: &Key, part: Part) -> impl Future<Output = StoreResult<Option<Vec<u8>>>> + Send;

    /// Grants a token that starts with `name`. The server adds the rest, so a request that runs twice cannot bring back
    /// a token that an eviction has revoked.
    fn lock(
        &self,
        key: &Key,
        name: &str,
        request: LockRequest<'_>,
    ) -> impl Future<Output = StoreResult<LockAttempt<String, Vec<u8>>>> + Send;

    /// With no entry, it removes the old one. True if the token held the lock and no fence stood.
    fn store(
        &self,
        key: &Key,
        token: &str,
        entry: Option<(&[u8], Ttls)>,
        writer: Writer,
    ) -> impl Future<Output = StoreResult<bool>> + Send;

    /// Frees a lock whose token starts with `token`. If this fails, the lease ends the lock.
    fn release(&self, key: &Key, token: &str, cooldown: Duration);

    /// Gives the tag's token, and makes it last at least `ttl`. A missing tag is created only if a token is `offered`.
    fn tag(
        &self,
        tag: &Key,
        ttl: Duration,
        offered: Option<String>,
    ) -> impl Future<Output = StoreResult<Option<Vec<u8>>>> + Send;

    /// Removes the entry if it has this write id.
    fn discard(&self, key: &Key, write_id: u64) -> impl Future<Output = StoreResult<bool>> + Send;

    /// When the clock of the key's server reaches `millis`, or a little before.
    fn local_time_of(&self, key: &Key, millis: u64) -> CoarseInstant;

    /// Whether an entry and its tags can be on different servers.
    fn is_sharded(&self) -> bool;

    fn held_locks(&self) -> &HeldLocks;
}

pub(super) async fn get(server: &impl Server, spec: &EntrySpec, part: Part) -> StoreResult<Option<Seen>> {
    let (bytes, tokens) = match &spec.tags[..] {
        [] => (server.get(&spec.key, part).await?, Some(TagTokens::new())),
        // Boxed to keep the future of a hit without tags small.
        tags => Box::pin(get_with_tags(server, &spec.key, part, tags)).await?,
    };
    Ok(bytes.map(|bytes| decode(server, spec, &bytes, tokens.as_ref(), None)))
}

/// In one round trip. The tokens are `None` if any of the tags is gone.
async fn get_with_tags(
    server: &impl Server,
    key: &Key,
    part: Part,
    tags: &[Key],
) -> StoreResult<(Option<Vec<u8>>, Option<TagTokens>)> {
    let mut values = pipelined(async {
        let mut reads: Vec<_> = tags.iter().map(|tag| server.get(tag, Part::Tag)).collect();
        reads.push(server.get(key, part));
        try_join_all(reads).await
    })
    .await?;
    Ok((values.pop().flatten(), parse_tokens(values)))
}

fn decode(
    server: &impl Server,
    spec: &EntrySpec,
    bytes: &[u8],
    tokens: Option<&TagTokens>,
    rejected: Option<&EntryId>,
) -> Seen {
    let header = bytes[..bytes.len().min(FIXED_BYTES)].into();
    let id = EntryId { write_id: Header::write_id_of(bytes), header, needs_recheck: false };
    match spec.decode_entry(bytes, tokens) {
        Ok(Some((value, header))) => {
            let expires_at = match header.expires_at {
                millis if millis != 0 && spec.needs_expiry() => server.local_time_of(&spec.key, millis),
                _ => CoarseInstant::NEVER,
            };
            Seen::Usable(Found { id, value, expires_at, ttl: header.ttl(), is_from_memory: false })
        }
        Ok(None) => {
            let is_first_look = rejected.is_none_or(|rejected| rejected.write_id != id.write_id);
            Seen::Unusable { id: EntryId { needs_recheck: server.is_sharded() && is_first_look, ..id }, reason: None }
        }
        Err(reason) => Seen::Unusable { id, reason: Some(reason) },
    }
}

/// Tries for the lock and reads the tags, in one round trip.
pub(super) async fn lock<S: Server>(
    server: &Arc<S>,
    spec: &EntrySpec,
    request: LockRequest<'_>,
) -> StoreResult<LockAttempt<Lock<S>>> {
    let attempt = lock_key(server, &spec.key, request);
    let tokens = hold_tags(&**server, &spec.tags, server.held_locks().longest_life(), || Some(token()));
    let (attempt, tokens) = pipelined(async { tokio::join!(attempt, tokens) }).await;
    let (attempt, tokens) = (attempt?, tokens?.ok_or(StoreError::BadReply)?);
    let rejected = if let LockRequest::Load { rejected, .. } = request { rejected } else { None };
    let with_tags = |mut lock: Lock<S>| {
        lock.tag_tokens.clone_from(&tokens);
        lock
    };
    Ok(attempt.map(with_tags, |bytes| decode(&**server, spec, &bytes, Some(&tokens), rejected)))
}

pub(super) async fn lock_key<S: Server>(
    server: &Arc<S>,
    key: &Key,
    request: LockRequest<'_>,
) -> StoreResult<LockAttempt<Lock<S>, Vec<u8>>> {
    // Made first, so that a lock is freed too if the call is dropped or times out before the reply.
    let mut lock = Lock { server: Arc::clone(server), key: key.clone(), token: token(), tag_tokens: TagTokens::new() };
    let renew_until = server.held_locks().renewal_end(request);
    let attempt = server.lock(key, &lock.token, request).await;
    if !matches!(attempt, Err(StoreError::TimedOut)) {
        lock.token.clear();
    }
    let grant = |token: String| {
        server.held_locks().insert(&token, key, renew_until);
        lock.token = token;
        lock
    };
    Ok(attempt?.map(grant, |bytes| bytes))
}

/// Makes the tags last at least `ttl`, and gives their tokens. `None` if one is gone and `offer` gives no new token.
async fn hold_tags(
    server: &impl Server,
    tags: &[Key],
    ttl: Duration,
    offer: fn() -> Option<String>,
) -> StoreResult<Option<TagTokens>> {
    let values = pipelined(async {
        let calls: Vec<_> = tags.iter().map(|tag| server.tag(tag, ttl, offer())).collect();
        try_join_all(calls).await
    });
    Ok(parse_tokens(values.await?))
}

fn parse_tokens(values: Vec<Option<Vec<u8>>>) -> Option<TagTokens> {
    let parse = |value: Option<Vec<u8>>| u64::from_str_radix(str::from_utf8(&value?).ok()?, 16).ok();
    let mut tokens: TagTokens = values.into_iter().map(parse).collect::<Option<_>>()?;
    tokens.sort_unstable();
    Some(tokens)
}

pub(super) async fn remove_if_current(
    server: &impl Server,
    key: &Key,
    tags: &[Key],
    id: &EntryId,
) -> StoreResult<bool> {
    let (bytes, tokens) = get_with_tags(server, key, Part::Value, tags).await?;
    let header = bytes.as_deref().and_then(Header::decode);
    let has_its_tags = header.is_some_and(|(header, _)| Some(header.tag_tokens) == tokens);
    Ok(has_its_tags && server.discard(key, id.write_id).await?)
}

pub(super) fn release_all(server: &impl Server) {
    for (token, (key, _)) in std::mem::take(&mut *server.held_locks().by_token.lock()) {
        server.release(&key, &token, Duration::ZERO);
    }
}

pub(crate) struct Lock<S: Server> {
    server: Arc<S>,
    key: Key,
    /// Our half of the token until the server has added its own. Empty once there is nothing to free.
    token: String,
    /// As they were when the lock was granted.
    tag_tokens: TagTokens,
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
        let mut is_accepted = self.server.store(&self.key, &self.token, bytes.zip(ttls), writer).await?;
        self.server.held_locks().remove(&std::mem::take(&mut self.token));

        // The tags may be on other servers, so they are checked afterwards. Until then, readers check them anyway.
        if is_accepted && !spec.tags.is_empty() {
            let longest = ttls.map_or(Duration::from_millis(1), |ttls| {
                ttls.value.max(spec.policy.hot_ttl).saturating_add(ttls.backup)
            });
            is_accepted =
                hold_tags(&*self.server, &spec.tags, longest, || None).await?.as_ref() == Some(&self.tag_tokens);
            if let Some(bytes) = bytes.filter(|_| !is_accepted) {
                // No reader would use it, so this only frees the memory.
                self.server.discard(&self.key, Header::write_id_of(bytes)).await?;
            }
        }
        Ok(Saved { is_accepted, ttls, refusal })
    }

    pub fn cool_down(mut self, time: Duration) {
        self.release(time);
    }

    fn release(&mut self, cooldown: Duration) {
        let token = std::mem::take(&mut self.token);
        if !token.is_empty() {
            self.server.held_locks().remove(&token);
            self.server.release(&self.key, &token, cooldown);
        }
    }
}

impl<S: Server> Drop for Lock<S> {
    fn drop(&mut self) {
        self.release(Duration::ZERO);
    }
}

/// The locks that this process holds. One task, the watchdog, renews them all.
pub(crate) struct HeldLocks {
    /// The key, and when renewal ends.
    by_token: Mutex<HashMap<String, (Key, CoarseInstant)>>,
    clock: Clock,
    pub lease: Duration,
    max_hold: Duration,
}

pub(super) struct Renewal {
    pub key: Key,
    pub token: String,
    pub lease: Duration,
}

impl HeldLocks {
    pub fn new(tuning: &Tuning) -> Self {
        Self { by_token: Mutex::default(), clock: tuning.clock, lease: tuning.lease, max_hold: tuning.max_hold }
    }

    /// A lease outlasts one round that fails.
    pub fn renewal_interval(&self) -> Duration {
        self.lease / 3
    }

    pub(super) fn renewals(&self) -> Vec<Renewal> {
        let now = self.clock.now();
        let mut locks = self.by_token.lock();
        locks.retain(|_, (_, end)| now < *end);
        let renewal = |(token, (key, end)): (&String, &(Key, CoarseInstant))| Renewal {
            key: key.clone(),
            token: token.clone(),
            lease: end.since(now).min(self.lease),
        };
        locks.iter().map(renewal).collect()
    }

    fn longest_life(&self) -> Duration {
        self.max_hold + self.lease
    }

    fn renewal_end(&self, request: LockRequest<'_>) -> CoarseInstant {
        if matches!(request, LockRequest::Job) { CoarseInstant::NEVER } else { self.clock.now() + self.max_hold }
    }

    fn insert(&self, token: &str, key: &Key, end: CoarseInstant) {
        self.by_token.lock().insert(token.to_owned(), (key.clone(), end));
    }

    fn remove(&self, token: &str) {
        self.by_token.lock().remove(token);
    }
}
