//! What a read or a put is about, and how its value becomes an entry and back. Nothing here does I/O.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use crate::codec::{
    Candidate, Checks, Codec, Comparison, Encoded, Envelope, Erased, Header, Limit, MAX_VALUE_BYTES, Stored, Survey,
    TagTokens, ValueType, tag_names,
};
use crate::error::BoxError;
use crate::instance::Instance;
use crate::key::Key;
use crate::metrics::{Function, Warning};
use crate::namespace::{Namespace, qualify, tags_of_entry};
use crate::policy::{Policy, Ttls};
use crate::random::nonce;
use crate::size_estimate::SizeEstimate;
use crate::table::{Entry, EntryType, TagCells};
use crate::time::CoarseInstant;
use crate::tuning::Tuning;

const OTHER_INSTANCE: &str = "it was written for other type arguments of a generic `impl` or trait: put a constant such \
    as `<T::NAME>` in the key, or write `ignore(Self)` if they cannot change the answer";

/// What the attribute says of an entry. Generated code has this before it knows which cache it uses.
#[derive(Clone, Copy)]
pub(crate) struct Declared<'a> {
    pub key: &'a Key,
    pub tags: &'a [Key],
    pub policy: &'a Policy,
    pub value_type: &'static ValueType,
    /// The function can answer `None`.
    pub can_be_absent: bool,
}

impl Declared<'_> {
    /// The tags as the store knows them. `None`, with a warning, if the call cannot be cached.
    #[inline]
    pub fn all_tags(&self, namespace: Option<&Namespace>, function: &Function) -> Option<Vec<Key>> {
        if self.key.is_broken() || self.tags.iter().any(Key::is_broken) || namespace.is_some_and(Namespace::is_broken) {
            let reason = "an argument's Display or Serialize failed, or it is too deep";
            function.warn_once(Warning::BrokenKey, self.key, &reason);
            return None;
        }
        let tags = tags_of_entry(namespace, self.tags);
        if tags.is_none() {
            function.count_unstorable(self.key, &"a list gives it over 255 tags");
        }
        tags
    }
}

/// The key, tags, options and type of one entry.
#[derive(Clone)]
pub(crate) struct EntrySpec {
    pub key: Key,
    /// With the items of their lists, each once.
    pub tags: Vec<Key>,
    /// How many of them, at the end, came from the result.
    result_tag_count: usize,
    pub policy: Policy,
    pub value_type: &'static ValueType,
    pub entry_type: EntryType,
    pub instance: Option<Instance>,
    pub codec: Codec,
    envelope: Option<Arc<Envelope>>,
    /// How long a value lives in degraded mode, where other processes' evictions cannot reach it.
    pub outage_ttl: Duration,
    pub size: &'static SizeEstimate,
    default_ttl: Duration,
    /// By a setting, which also wins over a `ttl` expression.
    is_ttl_overridden: bool,
    can_be_absent: bool,
}

/// What a body produced, and what the `ttl` and `unless` options made of it.
pub(crate) struct Loaded {
    /// An error if the value is past a limit that makes it unsafe even to clone.
    pub value: Result<Option<(Survey, Erased)>, Limit>,
    pub comparison: Comparison,
    /// From a `ttl` expression.
    pub ttl: Option<Duration>,
    /// From a `ttl` closure.
    pub ttl_of_value: Option<Duration>,
    /// As the attribute gave them.
    pub result_tags: Vec<Key>,
    pub is_excluded: bool,
    /// A call inside the body answered with a backup. Storing the result would make that stale value look new.
    pub is_from_backup: bool,
    /// When the lock was granted, a replica could lack a write for this long yet.
    pub lag_left: Duration,
}

impl Loaded {
    pub fn stored(&self) -> Result<Stored, Limit> {
        Ok(self.value.as_ref().map_err(|limit| *limit)?.as_ref().map(|(_, value)| Erased::clone(value)))
    }
}

impl EntrySpec {
    /// `None`, with a warning, if the call cannot be cached.
    pub fn new(
        declared: Declared<'_>,
        namespace: Option<&Namespace>,
        function: &Function,
        tuning: &Tuning,
    ) -> Option<Self> {
        Some(Self::with_tags(declared, declared.all_tags(namespace, function)?, namespace, function, tuning))
    }

    /// It cannot fail, so a read can build it in place.
    #[inline(always)]
    pub fn with_tags(
        declared: Declared<'_>,
        all_tags: Vec<Key>,
        namespace: Option<&Namespace>,
        function: &Function,
        tuning: &Tuning,
    ) -> Self {
        let Declared { key, tags, policy, value_type, can_be_absent } = declared;
        let entry_type = EntryType::new(value_type.id, policy.version, tags).with_result_tags(policy.result_tags);
        Self {
            instance: policy.instance.and_then(|path| function.instance(path)),
            key: if namespace.is_some() { qualify(namespace, key.clone()) } else { key.clone() },
            tags: all_tags,
            result_tag_count: 0,
            policy: function.overrides.apply(*policy),
            value_type,
            entry_type: if namespace.is_some() { entry_type.in_namespace() } else { entry_type },
            codec: tuning.codec,
            envelope: tuning.envelope.clone(),
            outage_ttl: policy.outage_ttl.unwrap_or(tuning.outage_ttl),
            size: function.entry_size,
            default_ttl: function.overrides.ttl.or(policy.ttl).unwrap_or(tuning.default_ttl),
            is_ttl_overridden: function.overrides.ttl.is_some(),
            can_be_absent,
        }
    }

    /// The names are as the store knows them, and are not among its other tags.
    pub fn with_result_tags(&self, names: &[Key]) -> Self {
        Self { tags: [&self.tags, names].concat(), result_tag_count: names.len(), ..self.clone() }
    }

    /// The `result_tags` of the writer's policy, and the tags' names.
    pub fn result_tags_in(&self, entry: &[u8]) -> Option<(u64, Vec<Key>)> {
        let (header, payload) = Header::decode(entry).filter(|(header, _)| header.has_result_tags)?;
        let payload = Envelope::open(self.envelope.as_deref(), &self.key, &header, payload).ok()?;
        let (digest, names, _) = tag_names::decode(&payload)?;
        Some((digest, names.into_iter().map(Key::verbatim).collect()))
    }

    /// Draws the entry's TTLs. `None` if the options say not to store the value, and an error if it cannot be stored.
    pub fn ttls(&self, loaded: &Loaded) -> Result<Option<Ttls>, BoxError> {
        let ttl = loaded.ttl.filter(|_| !self.is_ttl_overridden).unwrap_or(self.default_ttl);
        let ttls = match (&loaded.value, loaded.ttl_of_value) {
            _ if loaded.is_excluded || loaded.is_from_backup => None,
            (Err(limit), _) => return Err((*limit).into()),
            (Ok(None), _) => self.policy.ttls_of_absence(ttl),
            _ if self.value_type.is_result() => {
                return Err("the value is itself a `Result`, which could hold an error".into());
            }
            (_, Some(own)) if self.is_ttl_overridden => self.policy.ttls_within(own.min(ttl)),
            (_, Some(ttl)) => self.policy.ttls_within(ttl),
            (_, None) => self.policy.ttls_of_value(ttl),
        };
        Ok(ttls.map(|ttls| if loaded.lag_left.is_zero() { ttls } else { ttls.ending_with(loaded.lag_left) }))
    }

    /// Whether the reader needs to know when an entry expires.
    pub fn needs_expiry(&self) -> bool {
        !(self.policy.local.is_zero() && self.policy.refresh_ahead.is_zero())
    }

    /// When an entry stops being a plain hit. A stored `None` is never refreshed early.
    pub fn refresh_at(&self, value: &Stored, expires_at: CoarseInstant, ttl: Duration) -> CoarseInstant {
        if value.is_some() { expires_at - self.policy.refresh_lead(ttl) } else { expires_at }
    }

    /// Checks a value that another call in this process has loaded.
    pub fn check_value(
        &self,
        value: &Stored,
        entry_type: EntryType,
        instance: Option<u16>,
    ) -> Result<(), &'static str> {
        if entry_type != self.entry_type || (value.is_none() && !self.can_be_absent) {
            return Err("it was written with another type, version or tags");
        }
        self.check_instance(instance)
    }

    pub fn check_decoded(&self, entry: &Entry) -> Result<(), BoxError> {
        Ok(self.check_value(&entry.value, entry.entry_type, entry.instance.map(|writer| writer.id))?)
    }

    fn check_instance(&self, writer: Option<u16>) -> Result<(), &'static str> {
        if self.instance.zip(writer).is_none_or(|(own, writer)| own.id == writer) {
            Ok(())
        } else {
            Err(OTHER_INSTANCE)
        }
    }

    /// Checks that an entry is for this reader, and gives its header and its payload.
    #[inline(always)]
    pub fn open_entry<'a>(&self, bytes: &'a [u8]) -> Result<(Header, Cow<'a, [u8]>), BoxError> {
        let (header, payload) = Header::decode(bytes).ok_or("it is not an entry of a known format")?;
        if header.version != self.policy.version {
            return Err(format!("it has version {}", header.version).into());
        }
        if header.is_absent && !self.can_be_absent {
            return Err("it was written with another type".into());
        }
        self.check_instance(header.checks().map(|checks| checks.instance).filter(|&id| id != 0))?;
        let needs_result_tags = self.policy.result_tags != 0 && !header.is_absent;
        if header.tag_tokens.len() != self.tags.len() || header.has_result_tags != needs_result_tags {
            return Err("it was written with other tags".into());
        }
        let payload = Envelope::open(self.envelope.as_deref(), &self.key, &header, payload)?;
        // A separate return, so that a plain hit does not move its payload again.
        if header.has_result_tags {
            return Ok((header, tag_names::value_in(payload)?));
        }
        Ok((header, payload))
    }

    /// The server fills in the header's times.
    pub fn encode_entry(&self, loaded: &Loaded, tokens: &TagTokens) -> Result<Vec<u8>, BoxError> {
        let encoded = match loaded.value.as_ref().map_err(|limit| *limit)? {
            Some((survey, value)) => Some(self.encode(value, *survey, loaded.comparison)?),
            None => None,
        };
        let field_names = encoded.as_ref().and_then(|encoded| encoded.field_names);
        let checks = Checks { field_names: field_names.unwrap_or(0), instance: self.instance.map_or(0, |own| own.id) };
        let has_checks = field_names.is_some() || self.instance.is_some();
        let header = Header {
            encoding: encoded.as_ref().map_or(self.codec.into(), |encoded| encoded.encoding),
            is_compressed: false,
            is_encrypted: false,
            has_result_tags: self.policy.result_tags != 0 && encoded.is_some(),
            is_absent: encoded.is_none(),
            version: self.policy.version,
            fingerprint: (self.value_type.fingerprint)().hash,
            write_id: if has_checks { checks.write_id(nonce()) } else { nonce() },
            written_at: 0,
            expires_at: 0,
            tag_tokens: tokens.clone(),
        };
        let mut payload = encoded.map(|encoded| encoded.bytes).unwrap_or_default();
        if header.has_result_tags {
            let names = &self.tags[self.tags.len() - self.result_tag_count..];
            payload = tag_names::encode(self.policy.result_tags, names, &payload);
        }
        match &self.envelope {
            Some(envelope) => envelope.seal(&self.key, header, &payload),
            None => Ok(header.encode(&payload)),
        }
    }

    fn encode(&self, value: &Erased, survey: Survey, comparison: Comparison) -> Result<Encoded, BoxError> {
        let candidate = Candidate { value, survey, comparison, is_lossy: self.policy.lossy };
        self.value_type.encode_faithfully(&candidate, self.codec)
    }

    /// An entry for the memory store, which adds its times and tags.
    pub fn decoded_entry(&self, loaded: &Loaded) -> Result<Entry, BoxError> {
        let Some((survey, value)) = loaded.value.as_ref().map_err(|limit| *limit)? else {
            return Ok(self.table_entry(None, 0));
        };
        let value = if cfg!(debug_assertions) {
            // The value as Redis would give it back, so that tests in memory meet what production will.
            self.encode(value, *survey, loaded.comparison)?.decoded
        } else if survey.least_encoded_bytes > MAX_VALUE_BYTES {
            return Err(Limit::Size.into());
        } else {
            Erased::clone(value)
        };
        Ok(self.table_entry(Some(value), survey.bytes))
    }

    /// An entry for the near cache, which adds its expiry and tags.
    pub fn local_copy(&self, value: &Stored) -> Result<Entry, Limit> {
        let survey = value.as_ref().map(|value| self.value_type.survey(&**value, self.codec)).transpose()?;
        Ok(self.table_entry(value.clone(), survey.map_or(0, |survey| survey.bytes)))
    }

    fn table_entry(&self, value: Stored, bytes: usize) -> Entry {
        Entry {
            shortcut: value.as_ref().and_then(|value| (self.value_type.shortcut)(&**value)),
            value,
            entry_type: self.entry_type,
            instance: self.instance,
            fresh_until: CoarseInstant::PAST,
            tags: TagCells::default(),
            weight: u32::try_from(bytes).unwrap_or(u32::MAX),
            lifetime: None,
        }
    }
}
