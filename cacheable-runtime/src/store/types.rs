//! The words of the storage interface: what its operations take and give.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;

use super::filter_layout::Layout;
use crate::base::{BoxError, CoarseInstant, Error, ErrorKind, millis};
use crate::format::{FIXED_BYTES, TagTokens};
use crate::function::{LONGEST, Ttls};
use crate::inputs::Dependencies;
use crate::key::{HiddenTag, Key};
use crate::redis_client::{Refusal, RequestError};
use crate::value::Stored;

pub(crate) type StoreResult<T> = Result<T, StoreError>;

/// The answer to a request that has been queued.
pub(crate) trait Reply<T>: Future<Output = StoreResult<T>> + Send {}

impl<T, F: Future<Output = StoreResult<T>> + Send> Reply<T> for F {}

/// Why a store gave no answer.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum StoreError {
    /// The circuit breaker is open.
    #[error("Redis is unreachable")]
    Unavailable,
    /// The server answers other requests, and this one may still run.
    #[error("Redis did not answer in time")]
    TimedOut,
    #[error("{0}")]
    Refused(Refusal),
    #[error("the key is in a slot that is moving")]
    Moving,
    #[error("Redis gave an answer of the wrong form")]
    BadReply,
    /// This process does not read a key while the store has not confirmed its eviction.
    #[error("an eviction of the key is still to be delivered")]
    InvalidationPending,
    /// Another build keeps storing entries that this one cannot use.
    #[error("the entry keeps changing")]
    Contended,
    #[error("a server is unreachable or a slot is moving, so part of the clear finishes in the background")]
    PartlyCleared,
}

impl From<RequestError> for StoreError {
    fn from(error: RequestError) -> Self {
        match error {
            RequestError::Unavailable => Self::Unavailable,
            RequestError::TimedOut => Self::TimedOut,
            RequestError::Refused(refusal) => Self::Refused(refusal),
            RequestError::Moving | RequestError::Redirected { .. } => Self::Moving,
            RequestError::BadReply => Self::BadReply,
        }
    }
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        Self::of_cause(ErrorKind::Unavailable, error)
    }
}

/// One of the things that a store keeps under a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Part {
    Value,
    Backup,
    /// A lock that is no claim. A claim is in `Value`.
    Lock,
    Tag,
    /// The token of the key's [`HiddenTag::Used`].
    Used,
    /// The token of the name's [`HiddenTag::Tenants`].
    Tenants,
    /// A transaction has evicted the key or tag, and may yet commit.
    Hold,
    /// The same for that name in every namespace.
    TenantsHold,
    /// For `replica_lag`: it lasts for that time after a removal or a put.
    Lag,
    /// The same after a tenant's removal of a shared name. It is apart, so that it does not slow the other tenants.
    SharedLag,
    /// The lock of `Cache::lock`.
    Lease,
    /// The last fencing token of a lease.
    Counter,
}

impl Part {
    /// Where a tag's token is kept, and the hold that applies to it.
    pub(super) fn of_tag(hidden: Option<HiddenTag>) -> (Self, Self) {
        match hidden {
            None => (Self::Tag, Self::Hold),
            Some(HiddenTag::Used) => (Self::Used, Self::Hold),
            Some(HiddenTag::Tenants) => (Self::Tenants, Self::TenantsHold),
        }
    }
}

/// How long an entry lives that is loaded under a hold. That is within 1 s, with room for the clocks' rounding.
pub(crate) const TTL_UNDER_HOLD: Duration = Duration::from_millis(900);

/// The present state of some tags.
#[derive(Default)]
pub(crate) struct TagState {
    /// In the order of the tags. Zero for one that is gone.
    pub tokens: TagTokens,
    pub is_on_hold: bool,
}

/// The present state of one tag.
#[derive(Clone, Copy)]
pub(crate) struct TagReading {
    /// Zero if it is gone.
    pub token: u64,
    pub is_on_hold: bool,
}

/// A TTL as a server takes it: milliseconds, and 0 for never.
pub(super) fn ttl_argument(ttl: Duration) -> u64 {
    if ttl > LONGEST * 2 { 0 } else { millis(ttl).max(1) }
}

/// An entry that a store holds.
pub(crate) enum Seen {
    Usable(Found),
    Unusable { id: EntryId, flaw: Flaw },
}

/// Why a reader cannot use an entry.
pub(crate) enum Flaw {
    /// It has lost this tag.
    Evicted(Key),
    /// The follower has given a table that it reads a new token.
    NewToken,
    /// It is from before a loss of data.
    Void,
    Unreadable(BoxError),
}

impl Seen {
    pub(super) fn id(&self) -> &EntryId {
        match self {
            Self::Usable(Found { id, .. }) | Self::Unusable { id, .. } => id,
        }
    }
}

pub(crate) struct Found {
    pub id: EntryId,
    pub value: Stored,
    /// A store may say "never" to a reader that has no use for it: one without `local` and `refresh_ahead`.
    pub expires_at: CoarseInstant,
    /// From its write to its expiry.
    pub ttl: Duration,
    pub is_provisional: bool,
    pub is_from_memory: bool,
}

impl Found {
    /// A fresh value that another call has read.
    pub fn shared(value: Stored) -> Self {
        Self {
            id: EntryId::new(0, &[]),
            value,
            expires_at: CoarseInstant::NEVER,
            ttl: Duration::ZERO,
            is_provisional: false,
            is_from_memory: false,
        }
    }
}

/// Tells one write of an entry from another.
#[derive(Clone)]
pub(crate) struct EntryId {
    pub(super) write_id: u64,
    header: [u8; FIXED_BYTES],
    header_len: u8,
    /// Its tags looked evicted, but they were read apart from it, maybe before its load created them.
    pub(super) needs_recheck: bool,
    pub dependencies: Option<Arc<Dependencies>>,
}

impl EntryId {
    #[inline]
    pub(super) fn new(write_id: u64, stored: &[u8]) -> Self {
        let (mut header, len) = ([0; FIXED_BYTES], stored.len().min(FIXED_BYTES));
        header[..len].copy_from_slice(&stored[..len]);
        Self { write_id, header, header_len: len as u8, needs_recheck: false, dependencies: None }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum LockRequest<'a> {
    /// Gives the entry in place of the lock if there is one, other than the one that the caller has `rejected`.
    Load {
        rejected: Option<&'a EntryId>,
        /// Asks the holder, if there is one, to wake this process when it is done.
        will_wait: bool,
        /// The caller has a stale value to serve, so it can leave a key alone that is cooling down.
        respects_cooldown: bool,
    },
    /// Takes the lock from its holder.
    Put,
    /// A lock that guards no entry. It is renewed for as long as it is held.
    Lease { will_wait: bool },
}

impl<'a> LockRequest<'a> {
    /// The start of the stored bytes that the caller has rejected, which need not be an entry at all.
    pub(super) fn rejected(self) -> Option<&'a [u8]> {
        let Self::Load { rejected: Some(id), .. } = self else { return None };
        (!id.needs_recheck).then_some(&id.header[..usize::from(id.header_len)])
    }

    /// As `lock.lua` and `obstacle.lua` take them.
    pub(super) fn flags(self) -> &'static str {
        match self {
            Self::Load { will_wait, respects_cooldown, .. } => {
                [["l", "lr"], ["lw", "lwr"]][usize::from(will_wait)][usize::from(respects_cooldown)]
            }
            Self::Put => "s",
            Self::Lease { will_wait } => ["r", "wr"][usize::from(will_wait)],
        }
    }

    pub(super) fn part(self) -> Part {
        if matches!(self, Self::Lease { .. }) { Part::Lease } else { Part::Lock }
    }

    /// It expects to find the entry's key empty.
    pub(super) fn is_first_try(self) -> bool {
        matches!(self, Self::Load { rejected: None, will_wait: false, respects_cooldown: false })
    }
}

pub(crate) enum LockAttempt<Lock, Entry = Seen> {
    Granted(Lock),
    Found(Entry),
    /// With the time until the lock lapses, unless it is renewed.
    Held(Duration),
    /// A reload has just failed or been queued. With the time until the next may start.
    CoolingDown(Duration),
}

impl<Lock, Entry> LockAttempt<Lock, Entry> {
    pub(super) fn map<L, E>(self, lock: impl FnOnce(Lock) -> L, entry: impl FnOnce(Entry) -> E) -> LockAttempt<L, E> {
        match self {
            Self::Granted(granted) => LockAttempt::Granted(lock(granted)),
            Self::Found(found) => LockAttempt::Found(entry(found)),
            Self::Held(left) => LockAttempt::Held(left),
            Self::CoolingDown(left) => LockAttempt::CoolingDown(left),
        }
    }
}

/// Who stores a value.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Writer {
    /// If it has lost its lock, it changes nothing.
    Load { began_at: CoarseInstant },
    /// The same, but all that was made of the entry that it replaces goes: copies, and the entries that depend on it.
    Refresh,
    /// If it has lost its lock, it cannot know whose value is newer, so it evicts the key.
    Put,
}

/// The result of storing under a lock.
pub(crate) struct Saved {
    /// The lock, the tags and the dependencies still held. So no write has named the entry since it was locked.
    pub is_accepted: bool,
    /// `None` if there was nothing to store. The old entry is then removed instead.
    pub ttls: Option<Ttls>,
    /// Why the value could not be stored.
    pub refusal: Option<BoxError>,
}

/// The first three also reach that name in every namespace, if they are given a name outside all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Removal {
    Evict,
    /// Leaves the backup.
    Expire,
    Tag,
    /// What a tenant's `Evict` or `Expire` does outside all namespaces. It leaves the other tenants alone.
    SharedEntry,
    /// The same for a tenant's `Tag`.
    SharedTag,
}

impl Removal {
    pub fn name(self) -> &'static str {
        match self {
            Self::Evict => "evict",
            Self::Expire => "expire",
            Self::Tag => "evict tag",
            Self::SharedEntry => "evict shared",
            Self::SharedTag => "evict shared tag",
        }
    }

    pub fn is_of_tag(self) -> bool {
        matches!(self, Self::Tag | Self::SharedTag)
    }

    pub fn is_shared(self) -> bool {
        matches!(self, Self::SharedEntry | Self::SharedTag)
    }

    /// The locks come first: once they are gone, no earlier load can store. The hidden tags come last: whoever takes a new
    /// token for one must not find the old value.
    pub(super) fn parts(self) -> &'static [Part] {
        match self {
            Self::Evict => &[Part::Lock, Part::Value, Part::Backup, Part::Used, Part::Tenants],
            Self::Expire => &[Part::Lock, Part::Value, Part::Used, Part::Tenants],
            Self::Tag => &[Part::Tag, Part::Tenants],
            Self::SharedEntry => &[Part::Lock, Part::Value, Part::Backup, Part::Used],
            Self::SharedTag => &[Part::Tag],
        }
    }

    /// All tags that go with a removal of `name`.
    pub fn tags(self, name: &Key) -> impl Iterator<Item = Key> {
        self.parts().iter().filter_map(|part| match part {
            Part::Tag => Some(name.clone()),
            Part::Used => Some(HiddenTag::Used.of(name)),
            Part::Tenants => Some(HiddenTag::Tenants.of(name)),
            _ => None,
        })
    }

    pub(super) fn holds(self) -> &'static [Part] {
        if self.is_shared() { &[Part::Hold] } else { &[Part::Hold, Part::TenantsHold] }
    }

    pub(super) fn lag_mark(self) -> Part {
        if self.is_shared() { Part::SharedLag } else { Part::Lag }
    }
}

/// How an entry's expiry is to change. That of a provisional entry never does.
#[derive(Clone, Copy)]
pub(crate) enum TtlChange {
    /// It expires this long from now.
    Set(Duration),
    /// A value lives at least `ttl` from now, but not past `max_age` from its write.
    Extend { ttl: Duration, max_age: Duration },
}

/// Hears of other processes' invalidations.
pub(crate) trait Listener: Send + Sync {
    fn removed(&self, key: &Key, removal: Removal);
    /// The message of a removal that this process sent.
    fn own_removal_returned(&self, _key: &Key, _removal: Removal) {}
    /// Everything was evicted, or messages may have been lost.
    fn cleared(&self);
    /// Whether it has local copies, or is likely to have some soon. Otherwise it needs no heartbeat.
    fn has_copies(&self) -> bool;
    /// A heartbeat has proved that no message is missing. Local copies may be served until this time.
    fn coherent_until(&self, until: CoarseInstant);
}

/// What became of a request to clear some slots. Those in neither list can be tried again.
#[derive(Default)]
pub(crate) struct Clearing {
    pub cleared: Vec<u16>,
    /// Slots whose server will never allow it, with its reason.
    pub refused: Vec<(Vec<u16>, StoreError)>,
}

impl Clearing {
    pub fn of(cleared: Vec<u16>) -> Self {
        Self { cleared, refused: Vec::new() }
    }

    /// The slots for which nothing more can be done.
    pub fn settled(&self) -> HashSet<u16> {
        self.refused.iter().flat_map(|(slots, _)| slots).chain(&self.cleared).copied().collect()
    }
}

/// The state of the connections.
#[derive(Default)]
pub(crate) struct Health {
    pub is_degraded: bool,
    pub is_subscribed: bool,
    pub errors: u64,
    pub outages: u64,
}

/// A filter that a store keeps.
#[derive(Clone, Copy)]
pub(crate) struct FilterRef<'a> {
    pub name: &'a str,
    pub layout: Layout,
    pub max_age: Duration,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Membership {
    Add,
    Remove,
}

/// A reload that a worker has taken from a queue.
pub(crate) struct QueuedReload {
    pub id: String,
    pub argument: Vec<u8>,
}

/// How many reloads a queue holds. A dropped one is posted again by a later call.
pub(super) const QUEUE_CAPACITY: usize = 10_000;

/// A small map that all processes share, with a TTL on each field.
#[derive(Clone, Copy)]
pub(crate) enum SharedMap {
    /// The block and allow lists.
    Callers,
    /// Each process's report for `top`.
    Reports,
    /// What processes ask the follower to follow.
    Dependencies,
}

impl SharedMap {
    pub const fn capacity(self) -> usize {
        match self {
            Self::Callers => 10_000,
            Self::Reports | Self::Dependencies => 1_000,
        }
    }

    /// Whether its readers must see each write, and not only new fields.
    pub const fn announces_renewals(self) -> bool {
        !matches!(self, Self::Dependencies)
    }

    /// How long the whole hash lasts after a write. It is longer than any of its fields.
    pub const fn ttl(self) -> Duration {
        match self {
            Self::Callers => Duration::MAX,
            Self::Reports | Self::Dependencies => Duration::from_secs(3600),
        }
    }
}

pub(crate) struct Field {
    pub name: String,
    /// `Duration::MAX` for no expiry.
    pub ttl: Duration,
    /// Writing an empty one removes the field.
    pub text: String,
}

/// How much of the follower's record to read.
#[derive(Clone, Copy)]
pub(crate) enum RecordPart<'a> {
    Head,
    /// All of it, unless its answers have this version.
    Changes(&'a str),
}

/// The follower's record as one primary has it.
pub(crate) struct RecordCopy {
    /// A hash tag that leads to that primary.
    pub place: String,
    /// They start with a version, which is new in each write.
    pub bytes: Vec<u8>,
    /// Milliseconds on the primary's clock.
    pub now: u64,
}

impl RecordCopy {
    pub const VERSION_BYTES: usize = 16;
    /// A write of just this many bytes keeps the answers that follow them. `record.lua` has the same numbers.
    pub const HEAD_BYTES: usize = 1024;
    /// The key of the message that announces each write.
    pub const NEWS: &str = "%follow";

    pub fn version(&self) -> &[u8] {
        self.bytes.get(..Self::VERSION_BYTES).unwrap_or(&self.bytes)
    }

    pub fn answers_version(&self) -> &[u8] {
        self.bytes.get(Self::VERSION_BYTES..2 * Self::VERSION_BYTES).unwrap_or_default()
    }
}
