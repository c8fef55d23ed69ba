//! Taking a lock, and storing under it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, TryFutureExt};
use smallvec::SmallVec;
use tokio::time::Instant;

use super::read::{decode, decode_with_dependencies};
use super::tags::{extend_tags, take_tokens};
use super::{Claim, Granted, Server, or_script};
use crate::entry::{EntrySpec, Loaded};
use crate::format::{Header, TagTokens};
use crate::key::Key;
use crate::redis_client::{Fetched, together};
use crate::store::lease::{Certainty, Lease, Turn};
use crate::store::token::{Token, is_claim};
use crate::store::types::{
    LockAttempt, LockRequest, Part, Reply, Saved, StoreError, StoreResult, TagState, Writer, ttl_argument,
};

/// Tries for the lock and reads the tags, in one round trip.
pub(crate) async fn lock<S: Server>(
    server: &Arc<S>,
    spec: &EntrySpec,
    request: LockRequest<'_>,
) -> StoreResult<LockAttempt<Box<Lock<S>>>> {
    // A claim's holder stores no backup, so removing that one key is enough to stop it.
    let may_claim = request.is_first_try() && spec.policy.fallback.is_zero();
    let (attempt, tags) = together(|| {
        (lock_key(server, &spec.key, request, may_claim, spec.size.bytes()), take_tokens(&**server, &spec.tags))
    });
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

fn lock_key<'a, S: Server>(
    server: &'a Arc<S>,
    key: &'a Key,
    request: LockRequest<'a>,
    may_claim: bool,
    expected_bytes: usize,
) -> impl Reply<LockAttempt<Box<Lock<S>>, Vec<u8>>> + 'a {
    let schedule = server.held_locks().schedule(request);
    let time = server.time(key);
    let offered = Token::new(time.saturating_mul(1000));
    // Just after a loss of data, only the server's own time keeps a new entry from being void.
    let claim =
        if may_claim && server.void_until() <= time { server.claim(key, offered, expected_bytes) } else { None };
    // Made first, so that a lock is freed too if the call is dropped or times out before the reply.
    let mut lock = Box::new(Lock {
        server: Arc::clone(server),
        key: key.clone(),
        parts: claim.as_ref().map(|_| Part::Value).into_iter().chain([request.part()]).collect(),
        token: offered,
        asked_at: Instant::now(),
        tag_tokens: TagTokens::new(),
        is_on_hold: false,
        certainty: schedule.certainty.clone(),
    });
    let settle = move |Claim { occupant, is_clear }| match occupant {
        None => is_clear.then_some((Part::Value, LockAttempt::Granted(Granted { token: offered, is_on_hold: false }))),
        Some(bytes) => (!is_claim(&bytes)).then_some((Part::Value, LockAttempt::Found(bytes))),
    };
    let script =
        move || server.lock(key, offered, request, expected_bytes).map_ok(move |grant| (request.part(), grant));
    or_script(claim.map(|claim| claim.map_ok(settle)), script).map(move |answer| {
        // A script that was refused has taken no lock, but neither has it undone the claim.
        let (part, attempt) = answer
            .inspect_err(|error| lock.parts.retain(|part| *part == Part::Value || *error == StoreError::TimedOut))?;
        lock.parts.clear();
        let grant = |Granted { token, is_on_hold }| {
            lock.server.held_locks().insert(token, &lock.key, part, schedule);
            (lock.token, lock.is_on_hold) = (token, is_on_hold);
            lock.parts.push(part);
            lock
        };
        Ok(attempt.map(grant, |bytes| bytes))
    })
}

/// `erase` is the store's case of the lock. Without the lease, it gives the turn back, with the time until that lapses.
pub(crate) async fn lease<S: Server>(
    server: &Arc<S>,
    key: &Key,
    (will_wait, turn): (bool, Turn),
    erase: fn(Box<Lock<S>>) -> crate::store::Lock,
) -> StoreResult<Result<Lease, (Turn, Duration)>> {
    match lock_key(server, key, LockRequest::Lease { will_wait }, false, 0).await? {
        LockAttempt::Granted(mut lock) => {
            let certainty = lock.certainty.take().filter(|certainty| certainty.time_left().is_some());
            let (number, certainty) = (lock.token.number(), certainty.ok_or(StoreError::TimedOut)?);
            Ok(Ok(Lease { number, shared: Some((erase(lock), certainty)), _turn: turn }))
        }
        LockAttempt::Held(left) | LockAttempt::CoolingDown(left) => Ok(Err((turn, left + Duration::from_millis(1)))),
        LockAttempt::Found(_) => Err(StoreError::BadReply),
    }
}

pub(crate) fn release_all(server: &impl Server) {
    for (token, key, part) in server.held_locks().take_all() {
        server.held_locks().finish(server.release(&key, part, token, Duration::ZERO));
    }
}

pub(crate) struct Lock<S: Server> {
    server: Arc<S>,
    key: Key,
    /// Where it is, or may be until the server has answered. Empty once there is nothing to free.
    parts: SmallVec<[Part; 2]>,
    token: Token,
    asked_at: Instant,
    /// As they were when the lock was granted.
    tag_tokens: TagTokens,
    pub is_on_hold: bool,
    certainty: Option<Arc<Certainty>>,
}

impl<S: Server> Lock<S> {
    pub async fn store(mut self: Box<Self>, spec: &EntrySpec, loaded: &Loaded, writer: Writer) -> StoreResult<Saved> {
        let encoded = spec.ttls(loaded).and_then(|ttls| {
            ttls.map(|ttls| Ok((spec.encode_entry(loaded, self.tag_tokens.clone())?, ttls))).transpose()
        });
        let (mut entry, refusal) = match encoded {
            Ok(entry) => (entry, None),
            Err(reason) => (None, Some(reason)),
        };
        let ttls = entry.as_ref().map(|(_, ttls)| *ttls);
        let (part, token) = (self.parts.first().copied().unwrap_or(Part::Value), self.token);
        let plain_ttl = ttls.filter(|ttls| part == Part::Value && !ttls.is_provisional);
        if let Some((bytes, ttls)) = entry.as_mut().filter(|_| plain_ttl.is_some()) {
            self.write_times(bytes, ttls.value);
        }
        let bytes = entry.as_ref().map(|(bytes, _)| &bytes[..]);
        if let Some(bytes) = bytes {
            spec.size.observe(bytes.len());
        }
        let longest = ttls
            .map_or(Duration::from_millis(1), |ttls| ttls.value.max(spec.policy.hot_ttl).saturating_add(ttls.backup));

        // The tags may be on other servers, so the script cannot check them. Readers check them anyway.
        let dependencies = loaded.inputs.tags();
        let (stored, tags) = together(|| {
            // A swap fails too if a waiter has marked the token.
            let swap = bytes.zip(plain_ttl).map(|(bytes, ttls)| self.server.swap(&self.key, token, bytes, ttls.value));
            let swap = swap.map(|swap| swap.map_ok(|is_stored| is_stored.then_some(true)));
            let stored = or_script(swap, || self.server.store(&self.key, (part, token), bytes.zip(ttls), writer));
            let mut tags = spec.tags.iter().chain(dependencies.iter().map(|(tag, _)| tag));
            (stored, extend_tags(&*self.server, &mut tags, longest))
        });
        let is_stored = stored.await?;
        self.server.held_locks().remove(&token);
        self.parts.clear();
        let taken = self.tag_tokens.iter().chain(dependencies.iter().map(|(_, token)| token));
        let is_accepted = is_stored && taken.eq(&tags.await?.tokens);
        if let Some(bytes) = bytes.filter(|_| is_stored && !is_accepted) {
            // No reader would use it, so this only frees the memory.
            Box::pin(self.server.discard(&self.key, Header::write_id_of(bytes))).await?;
        }
        Ok(Saved { is_accepted, ttls, refusal })
    }

    /// What `store.lua` would write.
    fn write_times(&self, entry: &mut [u8], ttl: Duration) {
        let locked_at = self.token.number() / 1000;
        let expires_at = match ttl_argument(ttl) {
            0 => 0,
            millis => (locked_at + self.asked_at.elapsed().as_millis() as u64).saturating_add(millis),
        };
        Header::set_times(entry, locked_at, expires_at);
    }

    /// It counts as held until the server has answered, so that a drop tries again after an error or a cancellation.
    pub async fn free(&mut self) -> StoreResult<()> {
        while let Some(&part) = self.parts.last() {
            self.server.release(&self.key, part, self.token, Duration::ZERO).await?;
            self.server.held_locks().remove(&self.token);
            self.parts.pop();
        }
        Ok(())
    }

    pub fn cool_down(mut self, time: Duration) {
        self.release(time);
    }

    fn release(&mut self, cooldown: Duration) {
        for part in self.parts.drain(..) {
            self.server.held_locks().remove(&self.token);
            self.server.held_locks().finish(self.server.release(&self.key, part, self.token, cooldown));
        }
    }
}

impl<S: Server> Drop for Lock<S> {
    fn drop(&mut self) {
        self.release(Duration::ZERO);
    }
}
