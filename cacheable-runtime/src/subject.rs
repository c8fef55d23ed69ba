//! The entry that a read or a put is about, and its values' way into and out of each tier.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use crate::clock::Moment;
use crate::codec::{Erased, Header, Stored, ValueType};
use crate::error::BoxError;
use crate::key::Key;
use crate::local::{Entry, Kind, Original, TagCells};
use crate::observe::{Count, Function, Site, Warning};
use crate::policy::{Life, Policy};
use crate::redis::{Attempt, Failure, Lock, LockRequest, Outcome, Redis, TagTokens, nonce, together};
use crate::state::{Cache, State};

pub(crate) struct Subject {
    pub cache: Cow<'static, Cache>,
    pub site: &'static Site,
    pub policy: Policy,
    pub value_type: &'static ValueType,
    pub key: Key,
    pub tags: Vec<Key>,
    pub kind: Kind,
}

/// What a body produced, and what `ttl` and `unless` made of it.
pub(crate) struct Loaded {
    pub value: Stored,
    pub ttl: Option<Duration>,
    pub is_excluded: bool,
}

/// The right to store in Redis, with the tags as they were before the body ran.
pub(crate) struct Grant {
    pub lock: Lock,
    pub tokens: TagTokens,
}

impl Subject {
    /// `None` if an argument could not be written into the key or a tag.
    pub fn new(
        cache: Cow<'static, Cache>,
        site: &'static Site,
        policy: &Policy,
        value_type: &'static ValueType,
        key: &Key,
        tags: &[Key],
    ) -> Option<Self> {
        if key.is_broken() || tags.iter().any(Key::is_broken) {
            cache.state.functions.of(site).warn_once(
                Warning::BrokenKey,
                key,
                &"an argument's Display or Serialize failed",
            );
            return None;
        }
        let distinct = tags.iter().enumerate().filter(|&(index, tag)| !tags[..index].contains(tag));
        Some(Self {
            kind: Kind::new(value_type.id, policy.version, tags),
            tags: distinct.map(|(_, tag)| tag.clone()).collect(),
            key: key.clone(),
            policy: *policy,
            cache,
            site,
            value_type,
        })
    }

    pub fn state(&self) -> &Arc<State> {
        &self.cache.state
    }

    pub fn function(&self) -> &Function {
        self.state().functions.of(self.site)
    }

    pub fn count(&self, count: Count) {
        self.function().count(count);
    }

    /// Counts an entry that this function cannot use, and explains the first.
    pub fn reject(&self, reason: &dyn std::fmt::Display) {
        self.count(Count::Unreadable);
        self.function().warn_once(Warning::Unreadable, &self.key, reason);
    }

    fn refuse(&self, reason: &dyn std::fmt::Display) {
        self.count(Count::Unstorable);
        self.function().warn_once(Warning::Unstorable, &self.key, reason);
    }

    /// `None` if nothing is to be stored.
    pub fn life(&self, loaded: &Loaded) -> Option<Life> {
        match loaded.value {
            _ if loaded.is_excluded => None,
            None => self.policy.life_of_absence(),
            Some(_) if self.value_type.is_result() => {
                self.refuse(&"the value is itself a `Result`, which could hold an error");
                None
            }
            Some(_) => {
                self.policy.life_of_value(loaded.ttl.or(self.policy.ttl).unwrap_or(self.state().tuning.default_ttl))
            }
        }
    }

    pub fn check_backlog(&self, redis: &Redis) -> Outcome<()> {
        if self.state().backlog.blocks(redis, &self.key, &self.tags) { Err(Failure::Owed) } else { Ok(()) }
    }

    /// Tries for the lock and captures the tags, in one round trip.
    pub async fn lock(&self, redis: &Arc<Redis>, request: LockRequest<'_>) -> Outcome<(Attempt, TagTokens)> {
        let tuning = &self.state().tuning;
        let attempt = redis.lock(&self.key, request, tuning.max_hold);
        let tokens = redis.hold_tags(&self.tags, tuning.max_hold + tuning.lease, true);
        let (attempt, tokens) = together(async { tokio::join!(attempt, tokens) }).await;
        Ok((attempt?, tokens?.ok_or(Failure::Garbled)?))
    }

    /// Reads an entry from Redis. `tokens` is `None` if one of the tags is gone.
    pub fn open(&self, bytes: &[u8], tokens: Option<&TagTokens>, is_optional: bool) -> Option<(Stored, Header)> {
        let read = || -> Result<Option<(Stored, Header)>, BoxError> {
            let (header, payload) = Header::decode(bytes).ok_or("it is not an entry of a known format")?;
            if header.version != self.policy.version {
                return Err(format!("it has version {}", header.version).into());
            } else if header.fingerprint != (self.value_type.fingerprint)() || (header.is_absent && !is_optional) {
                return Err("it was written with another type".into());
            } else if header.tag_tokens.len() != self.tags.len() {
                return Err("it was written with other tags".into());
            } else if tokens != Some(&header.tag_tokens) {
                return Ok(None);
            }
            let value = (!header.is_absent).then(|| (self.value_type.decode)(header.codec, payload)).transpose()?;
            Ok(Some((value, header)))
        };
        read().inspect_err(|reason| self.reject(reason)).ok()?
    }

    /// Stores the value, or with no `life` removes the old one. True if the lock and the tags still held.
    pub async fn store(
        &self,
        redis: &Redis,
        grant: Grant,
        value: &Stored,
        life: &mut Option<Life>,
        is_put: bool,
    ) -> Outcome<bool> {
        let write_id = nonce();
        let bytes = life.and_then(|_| self.seal(value, write_id, &grant.tokens));
        *life = life.filter(|_| bytes.is_some());
        let is_accepted = grant.lock.store(bytes.as_deref().zip(*life), is_put).await?;
        if !is_accepted || self.tags.is_empty() {
            return Ok(is_accepted);
        }
        let longest = life.map_or(Duration::from_millis(1), |life| {
            life.primary.max(self.policy.hot_ttl).saturating_add(life.fallback)
        });
        let are_current = redis.hold_tags(&self.tags, longest, false).await? == Some(grant.tokens);
        if !are_current {
            // No reader would accept it, so this only frees the memory.
            redis.discard(&self.key, write_id).await?;
        }
        Ok(are_current)
    }

    fn seal(&self, value: &Stored, write_id: u64, tokens: &TagTokens) -> Option<Vec<u8>> {
        let codec = self.state().tuning.codec;
        let header = Header {
            codec,
            is_absent: value.is_none(),
            version: self.policy.version,
            fingerprint: (self.value_type.fingerprint)(),
            write_id,
            written_at: 0,
            expires_at: 0,
            tag_tokens: tokens.clone(),
        };
        let mut bytes = header.encode();
        if let Some(value) = value {
            self.value_type
                .encode_faithfully(value, codec, &mut bytes)
                .inspect_err(|reason| self.refuse(reason))
                .ok()?;
        }
        Some(bytes)
    }

    /// When an entry stops being a plain hit.
    pub fn refresh_point(&self, value: &Stored, expires_at: Moment, lifetime: Duration) -> Moment {
        if value.is_some() { expires_at - self.policy.refresh_lead(lifetime) } else { expires_at }
    }

    /// A local copy of an entry in Redis.
    pub fn copy(&self, value: &Stored, fresh_until: Moment, tags: &TagCells) -> Entry {
        let bytes = value.as_ref().map_or(0, |value| (self.value_type.survey)(&**value).bytes);
        Entry {
            value: value.clone(),
            shortcut: value.as_ref().and_then(|value| (self.value_type.shortcut)(&**value)),
            kind: self.kind,
            fresh_until,
            tags: tags.clone(),
            weight: u32::try_from(bytes).unwrap_or(u32::MAX),
            original: None,
        }
    }

    /// An entry for the local tier alone, whose life starts at `written_at`.
    pub fn original(&self, value: &Stored, life: Life, written_at: Moment, tags: &TagCells) -> Option<Entry> {
        let value = match value {
            Some(value) if cfg!(debug_assertions) => {
                Some(self.round_trip(value).inspect_err(|reason| self.refuse(reason)).ok()?)
            }
            _ => value.clone(),
        };
        let expires_at = written_at + life.primary;
        let original = Original {
            write_id: nonce(),
            written_at,
            expires_at,
            fallback: life.fallback,
            kept_until: expires_at + life.fallback,
            resting_until: Moment::PAST,
        };
        let fresh_until = self.refresh_point(&value, expires_at, life.primary);
        Some(Entry { original: Some(Box::new(original)), ..self.copy(&value, fresh_until, tags) })
    }

    /// The value as Redis would give it back, so that tests in memory meet what production will.
    fn round_trip(&self, value: &Erased) -> Result<Erased, BoxError> {
        let (codec, mut bytes) = (self.state().tuning.codec, Vec::new());
        self.value_type.encode_faithfully(value, codec, &mut bytes)?;
        (self.value_type.decode)(codec, &bytes).map_err(|error| format!("it does not read back: {error}").into())
    }
}
