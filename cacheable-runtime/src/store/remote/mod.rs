//! The part of a store on another machine that runs in this process. It encodes and decodes entries, and joins the
//! server's commands, which each touch one key, into the operations of the storage interface.
//!
//! A lock is a random token. That of a plain first load is a *claim*, in the entry's own key. Any other is in a key beside it.
//! A tag is a random token too, which its entries carry in their headers.

mod lock;
mod read;
mod tags;

use std::time::Duration;

use futures_util::future::Either;

pub(super) use self::lock::{Lock, lease, lock, release_all};
pub(super) use self::read::{get, is_on_hold, remove_if_current};
pub(super) use self::tags::{extend_tags, parse_token, take_tokens};
use super::held_locks::HeldLocks;
use super::token::Token;
use super::types::{LockAttempt, LockRequest, Part, Reply, StoreError, TagReading, Writer};
use crate::base::CoarseInstant;
use crate::function::Ttls;
use crate::key::Key;
use crate::redis_client::Read;

/// The lock, or the bytes of the entry that is in the way.
pub(super) type Grant = LockAttempt<Granted, Vec<u8>>;

pub(crate) struct Granted {
    pub token: Token,
    pub is_on_hold: bool,
}

/// The answer to [`Server::claim`].
pub(crate) struct Claim {
    /// What the key had, and still has.
    pub occupant: Option<Vec<u8>>,
    /// Just after that, the key had no hold, no lock beside it and no backup.
    pub is_clear: bool,
}

/// A server's commands. `claim` and `swap` are the plain commands of a first load. Each can fail to settle the matter,
/// and `lock` and `store` then do all of it in a script. Those that are not `async` are queued by the call, and not by the
/// first poll.
pub(crate) trait Server: Send + Sync + 'static {
    /// Reads the key and the tags at the same moment. A sharded server can be given no tags.
    fn get(&self, key: &Key, part: Part, tags: &[Key], expected_bytes: usize) -> impl Reply<Read> + use<Self>;

    /// Puts the token in the entry's key if that is empty. `None` if the server has no such command.
    fn claim(&self, key: &Key, token: Token, expected_bytes: usize) -> Option<impl Reply<Claim> + use<Self>>;

    /// Grants a lock beside the key, with the name of `offered`. It first undoes a claim of that name.
    fn lock(
        &self,
        key: &Key,
        offered: Token,
        request: LockRequest<'_>,
        expected_bytes: usize,
    ) -> impl Reply<Grant> + use<Self>;

    /// Puts the entry in place of exactly this token. False if the key has anything else.
    fn swap(&self, key: &Key, token: Token, entry: &[u8], ttl: Duration) -> impl Reply<bool> + use<Self>;

    /// With no entry, it removes the old one. True if the token held the lock in that part.
    fn store(
        &self,
        key: &Key,
        lock: (Part, Token),
        entry: Option<(&[u8], Ttls)>,
        writer: Writer,
    ) -> impl Reply<bool> + use<Self>;

    /// Frees a lock with this token's name. If this fails, the lease ends the lock.
    fn release(&self, key: &Key, part: Part, token: Token, cooldown: Duration) -> impl Reply<()> + use<Self>;

    /// Reads a tag, and makes it last at least `ttl`. Only if it `creates` does a missing tag get a token, and is its
    /// hold looked at.
    fn tag<'a>(&'a self, tag: &'a Key, ttl: Duration, creates: bool) -> impl Reply<TagReading> + 'a;

    /// Removes the entry if it has this write id.
    fn discard(&self, key: &Key, write_id: u64) -> impl Reply<bool>;

    /// A time in milliseconds that the clock of the key's server has reached.
    fn time(&self, key: &Key) -> u64;

    /// When the clock of the key's server reaches `millis`, or a little before.
    fn local_time_of(&self, key: &Key, millis: u64) -> CoarseInstant;

    /// Whether an entry and its tags can be on different servers.
    fn is_sharded(&self) -> bool;

    /// Entries that were locked before this time may have come back from an eviction.
    fn void_until(&self) -> u64;

    fn held_locks(&self) -> &HeldLocks;
}

/// Sends the script if there are no `plain` commands, or once they have answered `None`. A full server refuses them even
/// where they would only read.
pub(super) fn or_script<T: Send, Script: Reply<T>>(
    plain: Option<impl Reply<Option<T>>>,
    script: impl FnOnce() -> Script + Send,
) -> impl Reply<T> {
    // Boxed to keep the future of a plain load small.
    let Some(plain) = plain else { return Either::Left(Box::pin(script())) };
    Either::Right(async {
        match plain.await {
            Ok(None) | Err(StoreError::Refused(_)) => {}
            Ok(Some(answer)) => return Ok(answer),
            Err(error) => return Err(error),
        }
        Box::pin(script()).await
    })
}
