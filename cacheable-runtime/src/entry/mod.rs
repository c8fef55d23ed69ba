//! What a read or a put is about, and how its value becomes an entry and back. Nothing here does I/O.

pub(crate) mod call_options;

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use self::call_options::{HidesErrors, Rules, WithRules};
use crate::base::{BoxError, CoarseInstant, nonce};
use crate::config::Config;
use crate::format::{DependencyList, Envelope, Format, Header, TagTokens};
use crate::function::{Function, Instance, Policy, SizeEstimate, Ttls, Warning};
use crate::inputs::{Dependencies, Inputs, TagCells};
use crate::key::{Key, Namespace, TagSet, qualify};
use crate::table::{Entry, EntryType};
use crate::value::{
    Candidate, Checks, Codec, Comparison, Encoded, Erased, Limit, MAX_VALUE_BYTES, Stored, Survey, ValueType,
};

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
    pub fn all_tags(&self, namespace: Option<&Namespace>, function: &Function) -> Option<TagSet> {
        if self.key.is_broken() || self.tags.iter().any(Key::is_broken) || namespace.is_some_and(Namespace::is_broken) {
            let reason = "an argument's Display or Serialize failed, or it is too deep";
            function.warn_once(Warning::BrokenKey, self.key, &reason);
            return None;
        }
        let tags = TagSet::new(namespace, Some(self.key), self.tags);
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
    pub tags: TagSet,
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
    /// From `reads = auto`. They are the same in every namespace.
    pub derived_tags: Vec<Key>,
    pub is_excluded: bool,
    pub inputs: Inputs,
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
        config: &Config,
    ) -> Option<Self> {
        Some(Self::with_tags(declared, declared.all_tags(namespace, function)?, namespace, function, config))
    }

    /// It cannot fail, so a read can build it in place.
    #[inline(always)]
    pub fn with_tags(
        declared: Declared<'_>,
        all_tags: TagSet,
        namespace: Option<&Namespace>,
        function: &Function,
        config: &Config,
    ) -> Self {
        let Declared { key, tags, policy, value_type, can_be_absent } = declared;
        let entry_type = EntryType::new(value_type.id, policy, tags);
        Self {
            instance: policy.instance.and_then(|path| function.instance(path)),
            key: if namespace.is_some() { qualify(namespace, key.clone()) } else { key.clone() },
            tags: all_tags,
            policy: function.overrides.apply(*policy),
            value_type,
            entry_type: if namespace.is_some() { entry_type.in_namespace() } else { entry_type },
            codec: config.codec,
            envelope: config.envelope.clone(),
            outage_ttl: policy.outage_ttl.unwrap_or(config.outage_ttl),
            size: function.entry_size,
            default_ttl: function.overrides.ttl.or(policy.ttl).unwrap_or(config.default_ttl),
            is_ttl_overridden: function.overrides.ttl.is_some(),
            can_be_absent,
        }
    }

    /// Draws the entry's TTLs. `None` if the options say not to store the value, and an error if it cannot be stored.
    pub fn ttls(&self, loaded: &Loaded) -> Result<Option<Ttls>, BoxError> {
        let ttl = loaded.ttl.filter(|_| !self.is_ttl_overridden).unwrap_or(self.default_ttl);
        let ttls = match (&loaded.value, loaded.ttl_of_value) {
            _ if loaded.is_excluded => None,
            (Err(limit), _) => return Err((*limit).into()),
            (Ok(None), _) => self.policy.ttls_of_absence(ttl),
            _ if self.value_type.is_result() => {
                return Err("the value is itself a `Result`, which could hold an error".into());
            }
            (_, Some(own)) if self.is_ttl_overridden => self.policy.ttls_within(own.min(ttl)),
            (_, Some(ttl)) => self.policy.ttls_within(ttl),
            (_, None) => self.policy.ttls_of_value(ttl),
        };
        Ok(ttls.map(|ttls| loaded.inputs.short_ttl.map_or(ttls, |ttl| ttls.provisional(ttl))))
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
        if !self.entry_type.accepts(&entry_type) || (value.is_none() && !self.can_be_absent) {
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
        if !header.has_dependencies {
            self.check_tags(&header, 0, 0)?;
        }
        let payload = Envelope::open(self.envelope.as_deref(), &self.key, &header, payload)?;
        Ok((header, payload))
    }

    /// Takes apart the payload of an entry that has dependencies.
    pub fn open_dependencies<'a>(&self, header: &Header, payload: &'a [u8]) -> Result<DependencyList<'a>, BoxError> {
        let list = DependencyList::decode(header.format, payload)?;
        let in_header = if header.format == Format::One { list.dependencies.tags.len() } else { 0 };
        // The digest changes with the follower's tokens, which is no fault. So here it only counts whether there is one.
        self.check_tags(header, list.digest, in_header)?;
        Ok(list)
    }

    #[inline(always)]
    fn check_tags(&self, header: &Header, digest: u64, more: usize) -> Result<(), &'static str> {
        let needs_none = header.is_absent && !self.policy.has_result_rows();
        let has_result_tags = needs_none || (digest != 0) == self.policy.has_result_tags();
        if has_result_tags && header.tag_tokens.len() == self.tag_count_in(header.format) + more {
            Ok(())
        } else {
            Err("it was written with other tags")
        }
    }

    /// How many of `tags`, from the start, have their token in a header.
    #[inline(always)]
    pub fn tag_count_in(&self, format: Format) -> usize {
        if format == Format::One { self.tags.own_count } else { self.tags.len() }
    }

    /// The server fills in the header's times.
    pub fn encode_entry(&self, loaded: &Loaded, mut tokens: TagTokens) -> Result<Vec<u8>, BoxError> {
        let encoded = match loaded.value.as_ref().map_err(|limit| *limit)? {
            Some((survey, value)) => Some(self.encode(value, *survey, loaded.comparison)?),
            None => None,
        };
        let field_names = encoded.as_ref().and_then(|encoded| encoded.field_names);
        let checks = Checks { field_names: field_names.unwrap_or(0), instance: self.instance.map_or(0, |own| own.id) };
        let has_checks = field_names.is_some() || self.instance.is_some();
        let has_dependencies =
            loaded.inputs.dependencies.is_some() || (self.policy.has_result_tags() && encoded.is_some());
        let is_provisional = loaded.inputs.short_ttl.is_some();
        let is_plain = !has_dependencies && !is_provisional && self.tags.len() == self.tags.own_count;
        tokens.sort_unstable();
        let header = Header {
            format: if is_plain { Format::One } else { Format::Two },
            encoding: encoded.as_ref().map_or(self.codec.into(), |encoded| encoded.encoding),
            is_compressed: false,
            is_encrypted: false,
            has_dependencies,
            is_provisional,
            is_absent: encoded.is_none(),
            version: self.policy.version,
            fingerprint: (self.value_type.fingerprint)().hash,
            write_id: if has_checks { checks.write_id(nonce()) } else { nonce() },
            written_at: 0,
            expires_at: 0,
            tag_tokens: tokens,
        };
        let mut payload = encoded.map(|encoded| encoded.bytes).unwrap_or_default();
        if has_dependencies {
            let dependencies = loaded.inputs.dependencies.clone().unwrap_or_default();
            payload = DependencyList::encode(self.policy.result_tags, &dependencies, &payload);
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
            return Ok(self.table_entry(None, 0, loaded.inputs.dependencies.clone()));
        };
        let value = if cfg!(debug_assertions) {
            // The value as Redis would give it back, so that tests in memory meet what production will.
            self.encode(value, *survey, loaded.comparison)?.decoded
        } else if survey.least_encoded_bytes > MAX_VALUE_BYTES {
            return Err(Limit::Size.into());
        } else {
            Erased::clone(value)
        };
        Ok(self.table_entry(Some(value), survey.bytes, loaded.inputs.dependencies.clone()))
    }

    /// An entry for the near cache, which adds its expiry and tags.
    pub fn local_copy(&self, value: &Stored, dependencies: Option<Arc<Dependencies>>) -> Result<Entry, Limit> {
        let survey = value.as_ref().map(|value| self.value_type.survey(&**value, self.codec)).transpose()?;
        Ok(self.table_entry(value.clone(), survey.map_or(0, |survey| survey.bytes), dependencies))
    }

    fn table_entry(&self, value: Stored, bytes: usize, dependencies: Option<Arc<Dependencies>>) -> Entry {
        Entry {
            shortcut: value.as_ref().and_then(|value| (self.value_type.shortcut)(&**value)),
            value,
            entry_type: self.entry_type,
            instance: self.instance,
            fresh_until: CoarseInstant::PAST,
            tags: TagCells::default(),
            dependencies,
            weight: u32::try_from(bytes).unwrap_or(u32::MAX),
            lifetime: None,
        }
    }
}
