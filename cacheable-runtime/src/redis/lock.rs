//! The lock on a key, which is also the permit to write it.

use std::sync::Arc;
use std::time::Duration;

use redis::Value;

use super::failure::{Failure, Outcome, parse};
use super::script::script;
use super::subscriber::Event;
use super::{Part, Redis, token};
use crate::clock::{Moment, millis};
use crate::key::Key;
use crate::policy::{LONGEST, Life};

#[derive(Default)]
pub(crate) struct LockRequest<'a> {
    /// Return the primary instead, unless it starts with these bytes, which were rejected before.
    pub unless_found: Option<&'a [u8]>,
    /// Ask the holder, if there is one, for a wake-up.
    pub will_wait: bool,
    /// Hold off while a recent reload has left the key resting.
    pub respects_rest: bool,
    /// Take the lock from its holder.
    pub seizes: bool,
}

pub(crate) enum Attempt {
    Granted(Lock),
    Found(Vec<u8>),
    /// With the time until the lock lapses, unless it is renewed.
    Held(Duration),
    Resting(Duration),
}

/// Dropping it frees the lock.
pub(crate) struct Lock {
    redis: Arc<Redis>,
    key: Key,
    /// Our half of the token until Redis has added its own. Empty once there is nothing to free.
    token: String,
}

impl Redis {
    /// The watchdog renews a granted lock for `max_hold` at most.
    pub async fn lock(self: &Arc<Self>, key: &Key, request: LockRequest<'_>, max_hold: Duration) -> Outcome<Attempt> {
        let flags = [
            (request.unless_found.is_some(), 'l'),
            (request.will_wait, 'w'),
            (request.respects_rest, 'r'),
            (request.seizes, 's'),
        ];
        let flags: String = flags.into_iter().filter_map(|(is_set, flag)| is_set.then_some(flag)).collect();
        // Made first, so that a grant whose reply nobody reads is freed too.
        let mut lock = Lock { redis: Arc::clone(self), key: key.clone(), token: token() };
        let mut call = script!("lock").call(&[&self.names.of(key, Part::Primary), &self.names.of(key, Part::Lock)]);
        call.arg(&lock.token).arg(millis(self.lease)).arg(request.unless_found.unwrap_or_default()).arg(flags);
        let give_up_at = Moment::now() + max_hold;
        let answer = self.call::<(String, Value)>(key.as_bytes(), call).await;
        if !matches!(answer, Err(Failure::TimedOut)) {
            lock.token.clear();
        }
        let (kind, detail) = answer?;
        match kind.as_str() {
            "granted" => {
                lock.token = parse(detail)?;
                self.watchdog.watch(&lock.token, key, give_up_at);
                Ok(Attempt::Granted(lock))
            }
            "found" => Ok(Attempt::Found(parse(detail)?)),
            "held" => Ok(Attempt::Held(Duration::from_millis(parse(detail)?))),
            "resting" => Ok(Attempt::Resting(Duration::from_millis(parse(detail)?))),
            _ => Err(Failure::Garbled),
        }
    }

    /// Frees every lock that this cache holds.
    pub fn release_all(&self) {
        for (token, key) in self.watchdog.take_all() {
            self.release(&key, &token, Duration::ZERO);
        }
    }

    fn release(&self, key: &Key, token: &str, rest: Duration) {
        let mut call = script!("release").call(&[&self.names.of(key, Part::Lock)]);
        call.arg(token).arg(millis(rest));
        self.announce(&mut call, Event::Unlocked, key);
        let released = self.call::<()>(key.as_bytes(), call);
        // If this fails, the lease ends the lock.
        self.tasks.chore(async { drop(released.await) });
    }
}

impl Lock {
    /// Stores the entry, or with `None` removes the old one, and frees the lock. False if the lock was
    /// lost or a fence stands: nothing is stored then, and a put evicts the key.
    pub async fn store(mut self, entry: Option<(&[u8], Life)>, is_put: bool) -> Outcome<bool> {
        let (redis, key) = (&self.redis, &self.key);
        let names = [Part::Primary, Part::Backup, Part::Lock, Part::Fence].map(|part| redis.names.of(key, part));
        let mut call = script!("clock", "store").call(&names.each_ref());
        match entry {
            Some((bytes, life)) => {
                call.arg(&self.token).arg(bytes).arg(expiry(life.primary)).arg(millis(life.fallback))
            }
            None => call.arg(&self.token).arg("").arg(0).arg(0),
        };
        redis.announce(&mut call, if is_put { Event::Evicted } else { Event::Unlocked }, key);
        call.arg(is_put);
        let is_accepted = redis.call(key.as_bytes(), call).await?;
        redis.watchdog.forget(&self.token);
        self.token.clear();
        Ok(is_accepted)
    }

    /// Frees the lock, and keeps reloads off the key for `rest`.
    pub fn rest(mut self, rest: Duration) {
        self.release(rest);
    }

    fn release(&mut self, rest: Duration) {
        let token = std::mem::take(&mut self.token);
        if !token.is_empty() {
            self.redis.watchdog.forget(&token);
            self.redis.release(&self.key, &token, rest);
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        self.release(Duration::ZERO);
    }
}

/// A lifetime as the scripts take it: milliseconds, and 0 for never.
pub(super) fn expiry(life: Duration) -> u64 {
    if life > LONGEST * 2 { 0 } else { millis(life).max(1) }
}
