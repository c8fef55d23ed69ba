//! The entry that a read or a put is about, and its values' way into and out of each tier.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use crate::clock::Moment;
use crate::codec::{
    Candidate, Checks, Comparison, Encoded, Erased, Header, Limit, MAX_VALUE_BYTES, Stored, Survey, ValueType,
};
use crate::error::BoxError;
use crate::instance::Instance;
use crate::key::{Key, distinct_tags};
use crate::local::{Entry, Kind, Original, TagCells};
use crate::observe::{Count, Function, Site, Warning};
use crate::policy::{Life, Policy};
use crate::redis::{Attempt, Failure, Lock, LockRequest, Outcome, Redis, TagTokens, nonce, together};
use crate::state::{Cache, State};

pub(crate) const OTHER_INSTANCE: &str = "it was written for other type arguments of a generic `impl` or trait: put a \
    constant such as `<T::NAME>` in the key, or write `ignore(Self)` if they cannot change the answer";

pub(crate) struct Subject {
    pub cache: Cow<'static, Cache>,
    pub site: &'static Site,
    pub policy: Policy,
    pub value_type: &'static ValueType,
    pub key: Key,
    pub tags: Vec<Key>,
    pub kind: Kind,
    pub instance: Option<Instance>,
}

/// What a body produced, and what `ttl` and `unless` made of it.
pub(crate) struct Loaded {
    /// An error if the value could not even be cloned.
    pub value: Result<Option<(Survey, Erased)>, Limit>,
    pub comparison: Comparison,
    pub ttl: Option<Duration>,
    pub ttl_of_value: Option<Duration>,
    pub is_excluded: bool,
    /// A call inside the body answered with a backup. Storing the result would make that old value look new.
    pub is_from_backup: bool,
}

impl Loaded {
    /// `None` if the value could not be cloned.
    pub fn stored(&self) -> Option<Stored> {
        self.value.as_ref().ok().map(|value| value.as_ref().map(|(_, value)| Erased::clone(value)))
    }
}

/// The right to store in Redis, with the tags as they were before the body ran.
pub(crate) struct Grant {
    pub lock: Lock,
    pub tokens: TagTokens,
}

impl Subject {
    /// `None` if an argument could not be written into the key or a tag, or there are too many tags.
    pub fn new(
        cache: Cow<'static, Cache>,
        site: &'static Site,
        policy: &Policy,
        value_type: &'static ValueType,
        key: &Key,
        tags: &[Key],
    ) -> Option<Self> {
        let function = cache.state.functions.of(site);
        if key.is_broken() || tags.iter().any(Key::is_broken) {
            function.warn_once(
                Warning::BrokenKey,
                key,
                &"an argument's Display or Serialize failed, or it is too deep",
            );
            return None;
        }
        let Some(distinct) = distinct_tags(tags) else {
            function.count(Count::Unstorable);
            function.warn_once(Warning::Unstorable, key, &"a list gives it over 255 tags");
            return None;
        };
        Some(Self {
            kind: Kind::new(value_type.id, policy.version, tags),
            instance: policy.instance.and_then(|path| function.instance(path)),
            tags: distinct,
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

    pub fn refuse(&self, reason: &dyn std::fmt::Display) {
        self.count(Count::Unstorable);
        self.function().warn_once(Warning::Unstorable, &self.key, reason);
    }

    /// `None` if nothing is to be stored.
    pub fn life(&self, loaded: &Loaded) -> Option<Life> {
        let ttl = loaded.ttl.or(self.policy.ttl).unwrap_or(self.state().tuning.default_ttl);
        match (&loaded.value, loaded.ttl_of_value) {
            _ if loaded.is_excluded || loaded.is_from_backup => None,
            (Err(limit), _) => {
                self.refuse(limit);
                None
            }
            (Ok(None), _) => self.policy.life_of_absence(ttl),
            _ if self.value_type.is_result() => {
                self.refuse(&"the value is itself a `Result`, which could hold an error");
                None
            }
            (_, Some(ttl)) => self.policy.life_within(ttl),
            (_, None) => self.policy.life_of_value(ttl),
        }
    }

    /// Whether this call may use a value that was loaded by `writer`.
    pub fn is_served_by(&self, writer: Option<u16>) -> bool {
        self.instance.zip(writer).is_none_or(|(own, writer)| own.id == writer)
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
            } else if header.is_absent && !is_optional {
                return Err("it was written with another type".into());
            } else if !self.is_served_by(header.checks().map(|checks| checks.instance).filter(|&id| id != 0)) {
                return Err(OTHER_INSTANCE.into());
            } else if header.tag_tokens.len() != self.tags.len() {
                return Err("it was written with other tags".into());
            } else if tokens != Some(&header.tag_tokens) {
                return Ok(None);
            }
            let value = self.value_type.decode_entry(&header, payload, self.policy.lossy)?;
            Ok(Some((value, header)))
        };
        read().inspect_err(|reason| self.reject(reason)).ok()?
    }

    /// Stores the value, or with no `life` removes the old one. True if the lock and the tags still held.
    pub async fn store(
        &self,
        redis: &Redis,
        grant: Grant,
        loaded: &Loaded,
        life: &mut Option<Life>,
        is_put: bool,
    ) -> Outcome<bool> {
        let sealed = life.and_then(|_| self.seal(loaded, &grant.tokens));
        *life = life.filter(|_| sealed.is_some());
        let is_accepted = grant.lock.store(sealed.as_ref().map(|(bytes, _)| &bytes[..]).zip(*life), is_put).await?;
        if !is_accepted || self.tags.is_empty() {
            return Ok(is_accepted);
        }
        let longest = life.map_or(Duration::from_millis(1), |life| {
            life.primary.max(self.policy.hot_ttl).saturating_add(life.fallback)
        });
        let are_current = redis.hold_tags(&self.tags, longest, false).await? == Some(grant.tokens);
        if let Some((_, write_id)) = sealed.filter(|_| !are_current) {
            // No reader would accept it, so this only frees the memory.
            redis.discard(&self.key, write_id).await?;
        }
        Ok(are_current)
    }

    /// The entry's bytes and its write id.
    fn seal(&self, loaded: &Loaded, tokens: &TagTokens) -> Option<(Vec<u8>, u64)> {
        let encoded = match loaded.value.as_ref().ok()? {
            Some((survey, value)) => Some(self.encode(value, *survey, loaded.comparison)?),
            None => None,
        };
        let field_names = encoded.as_ref().and_then(|encoded| encoded.field_names);
        let checks = Checks { field_names: field_names.unwrap_or(0), instance: self.instance.map_or(0, |own| own.id) };
        let has_checks = field_names.is_some() || self.instance.is_some();
        let header = Header {
            encoding: encoded.as_ref().map_or(self.state().tuning.codec.into(), |encoded| encoded.encoding),
            is_absent: encoded.is_none(),
            version: self.policy.version,
            fingerprint: (self.value_type.fingerprint)().hash,
            write_id: if has_checks { checks.write_id(nonce()) } else { nonce() },
            written_at: 0,
            expires_at: 0,
            tag_tokens: tokens.clone(),
        };
        Some((header.encode(encoded.as_ref().map_or(&[], |encoded| &encoded.bytes)), header.write_id))
    }

    fn encode(&self, value: &Erased, survey: Survey, comparison: Comparison) -> Option<Encoded> {
        let candidate = Candidate { value, survey, comparison, is_lossy: self.policy.lossy };
        let encoded = self.value_type.encode_faithfully(&candidate, self.state().tuning.codec);
        encoded.inspect_err(|reason| self.refuse(reason)).ok()
    }

    /// When an entry stops being a plain hit.
    pub fn refresh_point(&self, value: &Stored, expires_at: Moment, lifetime: Duration) -> Moment {
        if value.is_some() { expires_at - self.policy.refresh_lead(lifetime) } else { expires_at }
    }

    /// A local copy of an entry in Redis, unless it is too large for that.
    pub fn copy(&self, value: &Stored, fresh_until: Moment, tags: &TagCells) -> Option<Entry> {
        let survey = value.as_ref().map(|value| self.value_type.survey(&**value, self.state().tuning.codec));
        let entry = self.entry(value, survey.transpose().ok()?.unwrap_or_default().bytes, fresh_until, tags);
        let room = self.state().local.check_room(&self.key, &entry);
        room.inspect_err(|reason| self.function().warn_once(Warning::NoLocalCopy, &self.key, reason)).ok()?;
        Some(entry)
    }

    fn entry(&self, value: &Stored, bytes: usize, fresh_until: Moment, tags: &TagCells) -> Entry {
        Entry {
            value: value.clone(),
            shortcut: value.as_ref().and_then(|value| (self.value_type.shortcut)(&**value)),
            kind: self.kind,
            instance: self.instance,
            fresh_until,
            tags: tags.clone(),
            weight: u32::try_from(bytes).unwrap_or(u32::MAX),
            original: None,
        }
    }

    /// An entry for the local tier alone, whose life starts at `written_at`.
    pub fn original(&self, loaded: &Loaded, life: Life, written_at: Moment, tags: &TagCells) -> Option<Entry> {
        let (value, bytes) = match loaded.value.as_ref().ok()? {
            None => (None, 0),
            // The value as Redis would give it back, so that tests in memory meet what production will.
            Some((survey, value)) if cfg!(debug_assertions) => {
                (Some(self.encode(value, *survey, loaded.comparison)?.decoded), survey.bytes)
            }
            Some((survey, _)) if survey.least_encoded_bytes > MAX_VALUE_BYTES => {
                self.refuse(&Limit::Size);
                return None;
            }
            Some((survey, value)) => (Some(Erased::clone(value)), survey.bytes),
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
        let entry = Entry { original: Some(Box::new(original)), ..self.entry(&value, bytes, fresh_until, tags) };
        self.state().local.check_room(&self.key, &entry).inspect_err(|reason| self.refuse(reason)).ok()?;
        Some(entry)
    }
}
