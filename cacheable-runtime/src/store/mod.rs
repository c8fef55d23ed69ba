//! The storage interface. The read and write paths are written against it, and do not know which store they have.
//!
//! Every store keeps these rules, which `conformance` tests:
//!
//! 1. **The lock is the permit to write.** A value is stored only by the holder of its key's lock, and a removal takes
//!    the lock away. So a load that began before an eviction cannot store after it.
//! 2. **A tag works like the lock.** An entry is usable only while none of its tags has been removed since it was locked,
//!    and none of its dependencies since their tokens were taken. A removal or a put of a key removes its hidden tags.
//! 3. **A hold outlasts every removal.** Whoever locks the key, or takes the tag's token, is told of it.
//! 4. **Requests keep their order.** [`Store::remove`] and the drop of a [`Lock`] take effect before any later request
//!    of this process for that key, even if nobody awaits them.
//! 5. **With `replica_lag`, a removal or a put leaves a mark** for that time, in the same step.
//! 6. **A lease has one holder,** whose number is higher than the last one's. No removal or clear touches it.
//! 7. **A primary answers no read on a connection that is not trusted,** and no entry from before a loss of data is usable.

mod check_in;
#[cfg(test)]
mod conformance;
mod filter_layout;
mod heartbeat;
mod held_locks;
mod lease;
mod marks;
mod memory;
pub(crate) mod redis;
pub(crate) mod reload_message;
mod remote;
#[cfg(any(test, feature = "simulation"))]
#[cfg_attr(not(feature = "simulation"), allow(dead_code))]
pub mod simulated;
pub(crate) mod turns;
mod types;
mod waiters;

use std::convert::Infallible;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join, join_all, try_join_all};
use tokio::sync::Notify;

pub(crate) use self::check_in::{CheckIn, CheckInPurpose, Primary, Receipt, Trust};
pub use self::filter_layout::FilterStatus;
pub(crate) use self::filter_layout::{Layout, Members};
pub(crate) use self::heartbeat::TTL as HEARTBEAT_TTL;
pub(crate) use self::lease::Lease;
pub(crate) use self::memory::MemoryStore;
use self::redis::Redis;
#[cfg(any(test, feature = "simulation"))]
use self::simulated::Simulated;
pub(crate) use self::types::{
    Clearing, EntryId, Field, FilterRef, Flaw, Found, Health, Listener, LockAttempt, LockRequest, Membership, Part,
    QueuedReload, RecordCopy, RecordPart, Removal, Saved, Seen, StoreError, StoreResult, TTL_UNDER_HOLD, TagState,
    TtlChange, TtlHash, Writer,
};
pub(crate) use self::waiters::Waiter;
use crate::base::error::Error;
use crate::base::trace::Tier;
use crate::config::Mode;
use crate::entry::{EntrySpec, Loaded};
use crate::function::reason::Reason;
use crate::key::{HiddenTag, Key};
pub(crate) use crate::redis_client::pipelined::pipelined;
use crate::redis_client::pipelined::together;

/// It is an enum and not a trait object, so that a hit boxes no future.
#[derive(Clone)]
pub(crate) enum Store {
    Redis(Arc<Redis>),
    Memory(Arc<MemoryStore>),
    #[cfg(any(test, feature = "simulation"))]
    Simulated(Arc<Simulated>),
}

/// The lock on a key. Dropping it frees the lock.
pub(crate) enum Lock {
    Redis(remote::Lock<Redis>),
    Memory(memory::Lock),
    #[cfg(any(test, feature = "simulation"))]
    Simulated(remote::Lock<Simulated>),
}

/// The answer to a request to do a job that one process does for all.
pub(crate) enum Job {
    Leader(Lease),
    AskAgainIn(Duration),
}

/// The key under which a clear leaves its mark.
fn everything() -> Key {
    Key::verbatim("%clear")
}

/// Runs the same code for each kind of store, or other code for the one in `memory`.
macro_rules! dispatch {
    ($self:ident, $store:ident => $code:expr) => {
        dispatch!($self, $store => $code, memory => $code)
    };
    ($self:ident, $store:ident => $remote:expr, memory => $memory:expr) => {
        match $self {
            Self::Redis($store) => $remote,
            #[cfg(any(test, feature = "simulation"))]
            Self::Simulated($store) => $remote,
            #[allow(unused_variables)]
            Self::Memory($store) => $memory,
        }
    };
}

/// The same for what is not simulated. A simulated process keeps that in its own memory.
macro_rules! dispatch_unsimulated {
    ($self:ident, $store:ident => $redis:expr, memory => $memory:expr) => {
        match $self {
            Self::Redis($store) => $redis,
            Self::Memory($store) => $memory,
            #[cfg(any(test, feature = "simulation"))]
            Self::Simulated(simulated) => {
                let $store = &simulated.memory;
                $memory
            }
        }
    };
}

/// Entries.
impl Store {
    /// Reads an entry's `Value` or `Backup`, and checks it against its tags and the reader's type.
    pub async fn get(&self, spec: &EntrySpec, part: Part) -> StoreResult<Option<Seen>> {
        dispatch!(self, store => remote::get(&**store, spec, part).await, memory => Ok(store.get(spec, part)))
    }

    /// Why `get` finds nothing. Only a store in memory keeps an entry that has expired or lost a tag.
    pub fn why_absent(&self, spec: &EntrySpec) -> Option<Reason> {
        dispatch!(self, _store => None, memory => _store.why_absent(spec))
    }

    /// Tries for the key's lock, and notes the present state of its tags. It never waits for a holder.
    pub async fn lock(&self, spec: &EntrySpec, request: LockRequest<'_>) -> StoreResult<LockAttempt<Lock>> {
        Ok(match self {
            Self::Redis(store) => remote::lock(store, spec, request).await?.map(Lock::Redis, |seen| seen),
            Self::Memory(store) => store.lock(spec, request).map(Lock::Memory, |seen| seen),
            #[cfg(any(test, feature = "simulation"))]
            Self::Simulated(store) => remote::lock(store, spec, request).await?.map(Lock::Simulated, |seen| seen),
        })
    }

    /// A way to hear that another process has freed the key's lock. Make it before the attempt to lock, so that it
    /// misses no message. `None` if all holders are in this process, where single-flight does the waiting.
    pub fn waiter(&self, key: &Key) -> Option<Waiter> {
        dispatch!(self, store => Some(store.waiters.register(key)), memory => None)
    }

    /// Removes an entry with its lock, or a tag, and tells the other processes.
    pub fn remove(&self, key: &Key, removal: Removal) -> BoxFuture<'static, StoreResult<()>> {
        dispatch!(self, store => store.remove(key, removal).boxed(), memory => {
            store.remove(key, removal);
            std::future::ready(Ok(())).boxed()
        })
    }

    /// Gives each tag a token if it has none. In memory, capture the tags' cells first.
    pub async fn take_tokens(&self, tags: &[Key]) -> StoreResult<TagState> {
        dispatch!(self, store => together(|| remote::take_tokens(&**store, tags)).await, memory => Ok(store.tag_state(tags)))
    }

    /// Puts a hold on what this removal reaches, for at least `time`.
    pub async fn hold(&self, key: &Key, removal: Removal, time: Duration) -> StoreResult<()> {
        let hold = async |&part: &Part| {
            dispatch!(self, store => store.hold(key, part, time).await, memory => {
                store.hold(key, part, time);
                Ok(())
            })
        };
        try_join_all(removal.holds().iter().map(&hold).collect::<Vec<_>>()).await.map(drop)
    }

    pub async fn is_on_hold(&self, key: &Key) -> StoreResult<bool> {
        dispatch!(self, store => remote::is_on_hold(&**store, key).await, memory => Ok(store.is_on_hold(key, Part::Hold)))
    }

    /// Removes the entry if a reader would still get this very write of it.
    pub async fn remove_if_current(&self, spec: &EntrySpec, id: &EntryId) -> StoreResult<bool> {
        dispatch!(self, store => remote::remove_if_current(&**store, spec, id).await, memory => Ok(store.remove_if_current(&spec.key, id)))
    }

    /// The time until the first mark ends, of those on the key, on the tags and on the whole cache. `None` if none stands.
    pub async fn lag_left(&self, key: &Key, tags: &[Key], lag: Duration) -> Option<Duration> {
        let on = async |(key, part): &(Key, Part)| {
            let times_left =
                dispatch!(self, store => store.marks(key, *part).await?, memory => store.marks(key, *part));
            StoreResult::Ok(marks::first_to_end(&times_left))
        };
        let mut places = Vec::new();
        for (hidden, subject) in std::iter::once(key).chain(tags).map(Key::split_hidden) {
            if hidden != Some(HiddenTag::Tenants) && !subject.is_in_namespace() {
                places.push((Key::clone(&subject), Part::SharedLag));
            }
            places.push((subject.into_owned(), Part::Lag));
        }
        let own = join_all(places.iter().map(&on).collect::<Vec<_>>());
        let (own, of_all) = pipelined(join(own, on(&(everything(), Part::Lag)))).await;
        // One dead shard must not keep the others from storing.
        let all = own.into_iter().map(|left| left.unwrap_or(marks::UNKNOWN)).chain([of_all.unwrap_or(lag)]);
        all.filter(|left| !left.is_zero()).min().map(|left| left.min(lag))
    }

    /// False if there is no entry, or nothing to extend.
    pub async fn change_ttl(&self, key: &Key, change: TtlChange) -> StoreResult<bool> {
        dispatch!(self, store => store.change_ttl(key, change).await, memory => Ok(store.change_ttl(key, change)))
    }

    /// Makes those of the tags that exist last at least `ttl`. In memory, a tag lasts as long as its entries.
    pub async fn extend_tags(&self, tags: &[Key], ttl: Duration) -> StoreResult<()> {
        dispatch!(self, store => {
            let extended = remote::extend_tags(&**store, &mut tags.iter(), ttl, || None);
            extended.await.map(drop)
        }, memory => Ok(()))
    }

    /// Removes every entry and tag from the servers that own these slots.
    pub async fn clear(&self, slots: &[u16]) -> Clearing {
        dispatch!(self, store => {
            // Readers that cannot reach the mark's server assume a mark.
            let is_marked = store.mark(&everything(), Part::Lag).await.is_ok() || !store.is_reachable(store.slot(&everything()));
            if is_marked { store.clear(slots).await } else { Clearing::default() }
        }, memory => {
            store.clear();
            Clearing::of(slots.to_vec())
        })
    }
}

impl Lock {
    /// Stores what was loaded, or removes the old entry if that is not to be stored, and frees the lock.
    pub async fn store(self, spec: &EntrySpec, loaded: &Loaded, writer: Writer) -> StoreResult<Saved> {
        dispatch!(self, lock => lock.store(spec, loaded, writer).await, memory => Ok(lock.store(spec, loaded, writer)))
    }

    /// How long its entry may live, if its key or one of its tags was on hold.
    pub fn short_ttl(&self) -> Option<Duration> {
        dispatch!(self, lock => lock.is_on_hold).then_some(TTL_UNDER_HOLD)
    }

    /// Frees the lock, and keeps reloads off the key for a time.
    pub fn cool_down(self, time: Duration) {
        dispatch!(self, lock => lock.cool_down(time));
    }

    /// For a lease, which has no such lock in memory.
    async fn free(&mut self) -> StoreResult<()> {
        dispatch!(self, lock => lock.free().await, memory => Ok(()))
    }
}

/// Servers and connections.
impl Store {
    /// Whether other processes see this store. Only then does a process keep local copies of its entries.
    pub fn is_shared(&self) -> bool {
        !matches!(self, Self::Memory(_))
    }

    pub fn tier(&self) -> Tier {
        if self.is_shared() { Tier::Redis } else { Tier::Memory }
    }

    /// Starts to pass other processes' invalidations to the listener, and waits for the first attempt to subscribe.
    pub async fn subscribe(&self, listener: Weak<dyn Listener>) {
        dispatch!(self, store => store.subscribe(listener).await, memory => ());
    }

    /// Waits until the listener has heard of every invalidation so far, or has been told that it missed some. False if that
    /// does not happen in time.
    pub async fn hear_all(&self, limit: Duration) -> bool {
        // A heartbeat passes through only one of the shards.
        if self.as_redis().is_some_and(Redis::hides_shards) {
            return false;
        }
        dispatch!(self, store => store.waiters.is_subscribed() && store.waiters.heartbeats.wait_for_next(limit).await,
            memory => true)
    }

    /// A slot is a set of keys that one server holds. Outside Cluster there is only slot 0.
    pub fn slot(&self, key: &Key) -> u16 {
        dispatch!(self, store => store.slot(key), memory => 0)
    }

    pub fn slots(&self) -> Vec<u16> {
        (0..).take(dispatch!(self, store => store.slot_count(), memory => 1)).collect()
    }

    /// Whether the circuit breaker in front of this slot is closed.
    pub fn is_reachable(&self, slot: u16) -> bool {
        dispatch!(self, store => store.is_reachable(slot), memory => true)
    }

    pub fn is_any_reachable(&self) -> bool {
        dispatch!(self, store => store.is_any_reachable(), memory => true)
    }

    /// Whether a request for this key failed because its server is away, and not just slow or being replaced.
    pub fn is_outage(&self, key: &Key, error: &StoreError) -> bool {
        (*error == StoreError::Unavailable || !self.is_reachable(self.slot(key)))
            && dispatch!(self, store => store.has_outage(), memory => false)
    }

    /// Whether the key's server is known to be away.
    pub fn is_down(&self, key: &Key) -> bool {
        self.is_outage(key, &StoreError::TimedOut)
    }

    pub fn health(&self) -> Health {
        dispatch!(self, store => store.health(), memory => Health::default())
    }

    /// Frees every lock that this process holds.
    pub fn release_all_locks(&self) {
        dispatch!(self, store => remote::release_all(&**store), memory => ());
    }

    /// Ages every entry. False if the store's clock is not ours to move.
    pub fn advance(&self, time: Duration) -> bool {
        dispatch!(self, _store => false, memory => {
            _store.table.advance(time);
            true
        })
    }

    /// Entries that were locked before this time, on the server's clock, may have come back from an eviction.
    pub fn void_until(&self) -> u64 {
        dispatch!(self, store => remote::Server::void_until(&**store), memory => 0)
    }

    /// For the operator's tool.
    pub fn as_redis(&self) -> Option<&Redis> {
        if let Self::Redis(redis) = self { Some(redis) } else { None }
    }
}

/// Filters. Whenever one is in doubt, the member may exist.
impl Store {
    pub async fn filter_contains(&self, filter: FilterRef<'_>, code: u64) -> StoreResult<bool> {
        dispatch_unsimulated!(self, store => store.filter(filter).may_contain(code).await,
            memory => Ok(store.filter(filter.name).is_none_or(|own| own.may_contain(code, filter.max_age))))
    }

    pub async fn change_filter(&self, filter: FilterRef<'_>, code: u64, change: Membership) -> StoreResult<()> {
        dispatch_unsimulated!(self, store => store.filter(filter).change(code, change).await, memory => {
            if let Some(own) = store.filter(filter.name) {
                own.change(code, change);
            }
            Ok(())
        })
    }

    /// Makes the filter let everything through until its next rebuild.
    pub async fn reset_filter(&self, filter: FilterRef<'_>) -> StoreResult<()> {
        dispatch_unsimulated!(self, store => store.filter(filter).reset().await, memory => {
            if let Some(own) = store.filter(filter.name) {
                own.reset();
            }
            Ok(())
        })
    }

    pub async fn filter_status(&self, filter: FilterRef<'_>) -> StoreResult<FilterStatus> {
        dispatch_unsimulated!(self, store => store.filter(filter).status().await,
            memory => Ok(store.filter(filter.name).map(|own| own.status(filter.max_age)).unwrap_or_default()))
    }

    /// Replaces the members, and gives their number, or `None` if the store lost part of the rebuild.
    ///
    /// It starts to record added ids before it polls `members`. So each id is in `members` or in that record.
    pub async fn rebuild_filter(
        &self,
        filter: FilterRef<'_>,
        members: impl Future<Output = Result<Members, Error>>,
    ) -> Result<Option<u64>, Error> {
        dispatch_unsimulated!(self, store => store.filter(filter).rebuild(members).await,
            memory => store.filter_to_rebuild(filter.name).rebuild(filter.layout, members).await)
    }
}

/// Work and facts that processes share.
impl Store {
    /// The mode that an operator has set for all processes.
    pub async fn fleet_mode(&self) -> StoreResult<Mode> {
        dispatch!(self, store => store.fleet_mode().await, memory => Ok(Mode::Normal))
    }

    pub async fn set_fleet_mode(&self, mode: Mode) -> StoreResult<()> {
        dispatch!(self, store => store.set_fleet_mode(mode).await, memory => Ok(()))
    }

    /// Tries for a lease. It knows nothing of holders in this process, so in memory it is always granted.
    pub async fn try_lease(&self, key: &Key, will_wait: bool) -> StoreResult<LockAttempt<Lease, Infallible>> {
        let request = LockRequest::Lease { will_wait };
        match self {
            Self::Redis(store) => remote::lease(store, key, request, Lock::Redis).await,
            Self::Memory(_) => Ok(LockAttempt::Granted(Lease::unshared())),
            #[cfg(any(test, feature = "simulation"))]
            Self::Simulated(store) => remote::lease(store, key, request, Lock::Simulated).await,
        }
    }

    /// No user's lock has such a name, since `%` is escaped there.
    pub async fn try_lead(&self, job: &str) -> StoreResult<Job> {
        match self.try_lease(&Key::verbatim(&format!("%job:{job}")), false).await? {
            LockAttempt::Granted(lease) => Ok(Job::Leader(lease)),
            LockAttempt::CoolingDown(left) => Ok(Job::AskAgainIn(left + Duration::from_millis(1))),
            LockAttempt::Held(_) => Err(StoreError::Contended),
        }
    }

    /// Adds a reload to a queue. A full queue drops its oldest.
    pub async fn post_reload(&self, queue: &str, argument: &[u8]) -> StoreResult<()> {
        dispatch_unsimulated!(self, store => store.post_reload(queue, argument).await, memory => {
            store.queues.post(queue, argument);
            Ok(())
        })
    }

    /// Up to `count` reloads: first those that a worker took `timeout` ago and has not finished, or else new ones.
    pub async fn take_reloads(&self, queue: &str, count: usize, timeout: Duration) -> StoreResult<Vec<QueuedReload>> {
        dispatch_unsimulated!(self, store => store.take_reloads(queue, count, timeout).await,
            memory => Ok(store.queues.take(queue, count)))
    }

    pub async fn finish_reload(&self, queue: &str, id: &str) -> StoreResult<()> {
        dispatch_unsimulated!(self, _store => _store.finish_reload(queue, id).await, memory => Ok(()))
    }

    /// Spares a worker in this process the wait for its next poll.
    pub fn queue_signal(&self, queue: &str) -> Arc<Notify> {
        dispatch_unsimulated!(self, store => store.queue_signals.of(queue), memory => store.queue_signals.of(queue))
    }

    /// The hash's version and its fields, or `None` if the version is still `known`.
    pub async fn read_hash(&self, hash: TtlHash, known: &str) -> StoreResult<Option<(String, Vec<Field>)>> {
        dispatch_unsimulated!(self, store => store.read_hash(hash, known).await,
            memory => Ok(store.hashes[hash as usize].read(known)))
    }

    /// Gives whether the field existed, or `None` if the hash is full.
    pub async fn write_field(&self, hash: TtlHash, field: Field) -> StoreResult<Option<bool>> {
        dispatch_unsimulated!(self, store => store.write_field(hash, &field).await,
            memory => Ok(store.hashes[hash as usize].write(field, hash.capacity())))
    }
}

/// Noticing that a server has gone back in time. A store in memory never does, and has no primaries.
impl Store {
    /// Counts the connections to primaries so far. A new one may have reached a server that lacks writes.
    #[inline]
    pub fn connections(&self) -> u32 {
        dispatch!(self, store => store.connections(), memory => 0)
    }

    pub fn primaries(&self) -> Vec<Primary> {
        dispatch!(self, store => store.primaries(), memory => Vec::new())
    }

    /// Ends once there is a new connection, or has been one since the last call.
    pub async fn primaries_changed(&self) {
        dispatch!(self, store => store.primaries_changed().notified().await, memory => std::future::pending().await);
    }

    pub fn is_kept_by(&self, key: &Key, primary: &Primary) -> bool {
        dispatch!(self, store => store.is_kept_by(key, primary), memory => true)
    }

    pub async fn check_in(&self, primary: &Primary, check_in: CheckIn) -> StoreResult<Receipt> {
        dispatch!(self, store => store.check_in(primary, check_in).await, memory => Err(StoreError::Unavailable))
    }

    /// It holds for the primary's present connection only.
    pub fn set_trust(&self, primary: &Primary, trust: Trust) {
        dispatch!(self, store => store.set_trust(primary, trust), memory => ());
    }
}

/// The follower's record.
impl Store {
    /// One for each primary.
    pub async fn read_record(&self, part: RecordPart<'_>) -> StoreResult<Vec<RecordCopy>> {
        dispatch_unsimulated!(self, store => store.read_record(part).await, memory => Ok(vec![store.record_copy(part)]))
    }

    /// `None` if any of the copies is no longer as it was read, or the primaries have changed.
    #[cfg(feature = "postgres")]
    pub async fn replace_record(&self, changes: Vec<(&RecordCopy, Vec<u8>)>) -> StoreResult<Option<Vec<RecordCopy>>> {
        dispatch_unsimulated!(self, store => store.replace_record(changes).await,
            memory => Ok(Some(changes.into_iter().map(|(_, new)| store.replace_record(new)).collect())))
    }
}
