//! How long entries live, and how callers share loads.

use std::time::Duration;

use crate::function::instance::InstancePath;

/// Anything longer counts as never, which keeps sums of times inside Redis's range.
pub(crate) const LONGEST: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
const DEFAULT_NULL_TTL: Duration = Duration::from_secs(30);

/// The options of an entry as a value: for [`Cache::get_or_load`](crate::Cache::get_or_load), or as
/// a constant that several functions share through `policy = USERS`.
///
/// Each method matches the attribute option of the same name.
///
/// ```
/// # use std::time::Duration;
/// # use cacheable_runtime::Policy;
/// const USERS: Policy = Policy::new().ttl(Duration::from_secs(600)).sync(true);
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Policy {
    pub(crate) ttl: Option<Duration>,
    pub(crate) jitter: Jitter,
    pub(crate) null_ttl: Option<Duration>,
    pub(crate) sync: bool,
    pub(crate) wait: Duration,
    pub(crate) fallback: Duration,
    pub(crate) refresh_ahead: Duration,
    pub(crate) hot_ttl: Duration,
    pub(crate) local: Duration,
    pub(crate) outage_ttl: Option<Duration>,
    pub(crate) version: u32,
    pub(crate) lossy: bool,
    pub(crate) instance: Option<InstancePath>,
    /// Zero unless tags come from the result. Then readers and writers must agree on it: it holds the tokens of `reads`.
    pub(crate) result_tags: u64,
    pub(crate) coverage: Coverage,
    /// A digest of the follower's tokens for all its `reads`, and of whether it has tags from its result.
    pub(crate) tokens: u64,
}

/// Whether one call may rely on the follower.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Coverage {
    /// The function has no `reads`.
    Unneeded,
    /// All is followed, within `max_lag`. That holds until the store's count of connections changes.
    Current { connections: u32 },
    /// The follower is behind, or has stopped.
    Lapsed,
    /// Something that the function reads is not followed.
    Unfollowed,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Jitter {
    /// A tenth of the `ttl`.
    Default,
    Range(Duration, Duration),
    Percent(u32),
}

/// The TTLs drawn for one entry.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Ttls {
    /// [`Policy::NEVER`] for no expiry.
    pub value: Duration,
    /// How much longer the backup lives. Zero for no backup.
    pub backup: Duration,
    /// The times count from when the lock was granted, and not from the store. So no delay can lengthen them.
    pub is_provisional: bool,
}

impl Default for Policy {
    fn default() -> Self {
        Self::new()
    }
}

impl Policy {
    /// The `ttl` of an entry that does not expire.
    pub const NEVER: Duration = Duration::MAX;

    /// The defaults: the cache's `default_ttl` with 10% jitter, and for a `None` 30 s, or the `ttl` if that is shorter.
    pub const fn new() -> Self {
        Self {
            ttl: None,
            jitter: Jitter::Default,
            null_ttl: None,
            sync: false,
            wait: Duration::from_secs(10),
            fallback: Duration::ZERO,
            refresh_ahead: Duration::ZERO,
            hot_ttl: Duration::ZERO,
            local: Duration::ZERO,
            outage_ttl: None,
            version: 0,
            lossy: false,
            instance: None,
            result_tags: 0,
            coverage: Coverage::Unneeded,
            tokens: 0,
        }
    }

    /// How long a value lives, before jitter. Zero stores nothing.
    pub const fn ttl(self, ttl: Duration) -> Self {
        Self { ttl: Some(ttl), ..self }
    }

    /// Adds to each TTL a random time between the two times.
    pub const fn jitter(self, least: Duration, most: Duration) -> Self {
        Self { jitter: Jitter::Range(least, most), ..self }
    }

    /// Adds to each TTL a random time of up to this share of it.
    pub const fn jitter_percent(self, percent: u32) -> Self {
        Self { jitter: Jitter::Percent(percent), ..self }
    }

    /// How long a `None` lives. Zero stores none.
    pub const fn null_ttl(self, null_ttl: Duration) -> Self {
        Self { null_ttl: Some(null_ttl), ..self }
    }

    /// Whether to wait for another process's load instead of loading too.
    pub const fn sync(self, sync: bool) -> Self {
        Self { sync, ..self }
    }

    /// The longest wait for someone else's load.
    pub const fn wait(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }

    /// Keeps a backup that outlives the value by this much.
    pub const fn fallback(self, fallback: Duration) -> Self {
        Self { fallback, ..self }
    }

    /// A hit this close to expiry starts one reload.
    pub const fn refresh_ahead(self, refresh_ahead: Duration) -> Self {
        Self { refresh_ahead, ..self }
    }

    /// While its key is hot, a value may live up to this long.
    pub const fn hot_ttl(self, hot_ttl: Duration) -> Self {
        Self { hot_ttl, ..self }
    }

    /// Also keeps the value in this process, this long at most.
    pub const fn local(self, local: Duration) -> Self {
        Self { local, ..self }
    }

    /// How old a value may be while Redis is down. The cache's own `outage_ttl` by default.
    pub const fn outage_ttl(self, outage_ttl: Duration) -> Self {
        Self { outage_ttl: Some(outage_ttl), ..self }
    }

    /// Entries of another version are misses.
    pub const fn version(self, version: u32) -> Self {
        Self { version, ..self }
    }

    /// Stores a value even if it reads back as another, such as one with a `#[serde(skip)]` field.
    pub const fn lossy(self, lossy: bool) -> Self {
        Self { lossy, ..self }
    }

    #[doc(hidden)]
    pub const fn instance(self, path: fn() -> &'static str) -> Self {
        Self { instance: Some(path), ..self }
    }

    #[doc(hidden)]
    pub const fn with_result_tags(self) -> Self {
        Self { result_tags: 1, ..self }
    }

    #[inline(always)]
    pub(crate) fn has_reads(&self) -> bool {
        self.coverage != Coverage::Unneeded
    }

    #[inline(always)]
    pub(crate) fn has_result_tags(&self) -> bool {
        self.result_tags != 0
    }

    /// Whether its result names rows. Even an absent value then has dependencies.
    pub(crate) fn has_result_rows(&self) -> bool {
        self.result_tags > 1
    }

    /// `None` if the value is not to be stored.
    pub(crate) fn ttls_of_value(&self, ttl: Duration) -> Option<Ttls> {
        let extra = match self.jitter {
            Jitter::Default => draw(ttl / 10),
            Jitter::Range(least, most) => least.min(most).saturating_add(draw(least.abs_diff(most))),
            Jitter::Percent(percent) => draw((ttl / 100).saturating_mul(percent)),
        };
        Ttls::new(ttl, extra, self.fallback)
    }

    /// For a `ttl` that comes from the value. That is often a deadline, so the default jitter shortens it.
    pub(crate) fn ttls_within(&self, ttl: Duration) -> Option<Ttls> {
        match self.jitter {
            Jitter::Default if ttl <= LONGEST => Ttls::new(ttl - draw(ttl / 10), Duration::ZERO, self.fallback),
            _ => self.ttls_of_value(ttl),
        }
    }

    /// A `None` gets neither jitter nor a backup: both would hide a new row for longer.
    pub(crate) fn ttls_of_absence(&self, ttl: Duration) -> Option<Ttls> {
        Ttls::new(self.null_ttl.unwrap_or(DEFAULT_NULL_TTL.min(ttl)), Duration::ZERO, Duration::ZERO)
    }

    /// How long before its expiry a value with this TTL is due for a reload.
    pub(crate) fn refresh_lead(&self, ttl: Duration) -> Duration {
        // An entry that is due from its start would be reloaded on every hit.
        if self.refresh_ahead < ttl { self.refresh_ahead } else { ttl / 2 }
    }
}

impl Ttls {
    fn new(ttl: Duration, extra: Duration, fallback: Duration) -> Option<Self> {
        let value = ttl.saturating_add(extra);
        (!ttl.is_zero()).then_some(Self {
            value: if value > LONGEST { Policy::NEVER } else { value },
            backup: fallback.min(LONGEST),
            is_provisional: false,
        })
    }

    /// For a value that may lack a write which has been announced.
    pub(crate) fn provisional(self, short_ttl: Duration) -> Self {
        Self { value: self.value.min(short_ttl), backup: Duration::ZERO, is_provisional: true }
    }
}

fn draw(most: Duration) -> Duration {
    Duration::from_millis(fastrand::u64(..=u64::try_from(most.as_millis()).unwrap_or(u64::MAX)))
}
