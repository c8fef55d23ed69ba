//! The part of a store that keeps entries, their locks and their tags.
//!
//! 1. **The lock is the permit to write.** A value is stored only by the holder of its key's lock, and a removal takes
//!    the lock away. So a load that began before an eviction cannot store after it.
//! 2. **A tag works like the lock.** An entry is usable only while none of its tags has been removed since it was locked,
//!    and none of its dependencies since their tokens were taken. A removal or a put of a key removes its hidden tags.
//! 3. **A hold outlasts every removal.** Whoever locks the key, or takes the tag's token, is told of it.
//! 4. **Requests keep their order.** [`Store::remove`] and the drop of a [`Lock`] take effect before any later request
//!    of this process for that key, even if nobody awaits them.
//! 5. **With `replica_lag`, a removal or a put leaves a mark** for that time, in the same step.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join, join_all, try_join_all};

use super::{
    Clearing, EntryId, Lock, LockAttempt, LockRequest, Part, Removal, Saved, Seen, Store, StoreResult, TTL_UNDER_HOLD,
    TagState, TtlChange, Waiter, Writer, dispatch, marks, remote,
};
use crate::entry::{EntrySpec, Loaded};
use crate::function::Reason;
use crate::key::{HiddenTag, Key};
use crate::redis_client::{pipelined, together};

/// The key under which a clear leaves its mark.
pub(super) fn everything() -> Key {
    Key::verbatim("%clear")
}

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
            Self::Memory(store) => store.lock(spec, request).map(|lock| Lock::Memory(lock.into()), |seen| seen),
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
            let extended = remote::extend_tags(&**store, &mut tags.iter(), ttl);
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
    pub(super) async fn free(&mut self) -> StoreResult<()> {
        dispatch!(self, lock => lock.free().await, memory => Ok(()))
    }
}
