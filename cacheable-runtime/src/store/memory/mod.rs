//! A store in this process. It is the whole of an in-memory cache. With a cap on its TTLs, it also stands in for Redis
//! in degraded mode.
//!
//! Its entries are decoded values in a [`Table`], where a local hit finds them without coming through here.

mod filter;
mod queues;
mod record;
mod shared_map;

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::{Mutex, MutexGuard};

use self::filter::MemoryFilter;
use self::queues::Queues;
pub(super) use self::record::MemoryRecord;
pub(super) use self::shared_map::MemoryMap;
use super::lease::Turns;
use super::types::{
    EntryId, Flaw, Found, LockAttempt, LockRequest, Part, RecordPart, Removal, Saved, Seen, TagState, TtlChange, Writer,
};
use super::waiters::QueueSignals;
use super::{HEARTBEAT_TTL, marks};
use crate::base::{BoxError, Clock, CoarseInstant, millis, sweep};
use crate::config::Config;
use crate::entry::{EntrySpec, Loaded};
use crate::function::{Policy, Reason, Ttls};
use crate::inputs::TagCells;
use crate::key::Key;
use crate::table::{Entry, Lifetime, Table};

pub(crate) struct MemoryStore {
    pub table: Arc<Table>,
    /// A value then lives for its `outage_ttl` at most, counted from the start of its load.
    is_degraded: bool,
    replica_lag: Duration,
    /// A key's mutex is held while its entry changes, which makes the check of a lock and the store one step.
    guards: [Mutex<Guards>; 16],
    hasher: foldhash::fast::RandomState,
    next_id: AtomicU64,
    clock: Clock,
    max_hold: Duration,
    filters: Mutex<HashMap<String, Arc<MemoryFilter>>>,
    pub(super) turns: Turns,
    pub(super) queues: Queues,
    pub(super) queue_signals: QueueSignals,
    pub(super) maps: Mutex<[MemoryMap; 3]>,
    record: Mutex<MemoryRecord>,
}

/// What decides who may store.
#[derive(Default)]
struct Guards {
    /// The fencing token, and the time after which another load may take the lock.
    locks: HashMap<Key, (u64, CoarseInstant)>,
    /// On the table's clock, which a test can advance.
    cooldowns: HashMap<Key, CoarseInstant>,
    /// When each ends, on the table's clock.
    holds: HashMap<(Key, Part), CoarseInstant>,
    /// For `replica_lag`, on the table's clock: when each ends, oldest first.
    marks: HashMap<(Key, Part), VecDeque<CoarseInstant>>,
}

pub(crate) struct Lock {
    store: Arc<MemoryStore>,
    key: Key,
    token: u64,
    /// On the table's clock.
    granted_at: CoarseInstant,
    tags: TagCells,
    pub(super) is_on_hold: bool,
}

impl MemoryStore {
    pub fn new(table: Arc<Table>, config: &Config) -> Self {
        Self {
            table,
            is_degraded: false,
            replica_lag: config.replica_lag,
            guards: Default::default(),
            hasher: Default::default(),
            next_id: AtomicU64::new(0),
            clock: config.clock,
            max_hold: config.max_hold,
            filters: Mutex::default(),
            turns: Turns::default(),
            queues: Queues::default(),
            queue_signals: QueueSignals::default(),
            maps: Default::default(),
            record: Mutex::default(),
        }
    }

    /// One that stands in for Redis.
    pub fn degraded(table: Arc<Table>, config: &Config) -> Self {
        Self { is_degraded: true, ..Self::new(table, config) }
    }

    fn guards(&self, key: &Key) -> MutexGuard<'_, Guards> {
        #[cfg(test)]
        crate::base::yield_point::here();
        self.guards[self.hasher.hash_one(key) as usize % self.guards.len()].lock()
    }

    fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    pub(super) fn get(&self, spec: &EntrySpec, part: Part) -> Option<Seen> {
        #[cfg(test)]
        crate::base::yield_point::here();
        self.read(spec, part)
    }

    fn read(&self, spec: &EntrySpec, part: Part) -> Option<Seen> {
        let entry = self.table.get(&spec.key)?;
        let lifetime = entry.lifetime.as_deref()?;
        let is_live = match part {
            Part::Backup => !lifetime.backup_ttl.is_zero() && self.table.now() < lifetime.backup_until,
            _ => self.table.now() < lifetime.expires_at,
        };
        // The function that stored it may allow an older value than this one does.
        let is_too_old = self.is_degraded && self.table.now() >= lifetime.written_at + spec.outage_ttl;
        if !is_live || is_too_old || !entry.tags.are_alive() {
            return None;
        }
        let mut id = EntryId::new(lifetime.write_id, &[]);
        id.dependencies.clone_from(&entry.dependencies);
        Some(match spec.check_decoded(&entry) {
            Ok(()) => {
                let (expires_at, ttl) = (lifetime.expires_at, lifetime.expires_at.since(lifetime.written_at));
                let is_provisional = lifetime.is_provisional;
                Seen::Usable(Found { id, value: entry.value, expires_at, ttl, is_provisional, is_from_memory: true })
            }
            // The tags of `reads` change with their tokens.
            Err(_) if spec.policy.has_reads() => Seen::Unusable { id, flaw: Flaw::NewToken },
            Err(reason) => Seen::Unusable { id, flaw: Flaw::Unreadable(reason) },
        })
    }

    pub(super) fn why_absent(&self, spec: &EntrySpec) -> Option<Reason> {
        let entry = self.table.get(&spec.key)?;
        // The cells of the entry's own tags come first. Those of its dependencies have no names.
        let Some(place) = entry.tags.first_evicted() else { return Some(Reason::Expired) };
        let reasons =
            entry.dependencies.iter().flat_map(|all| all.names()).map(|tag| Reason::of_evicted(tag, &spec.key));
        let own = spec.tags.get(place).map(|tag| Reason::of_evicted(tag, &spec.key));
        own.or_else(|| reasons.max_by_key(|&reason| reason == Reason::InnerEvicted))
    }

    pub(super) fn lock(self: &Arc<Self>, spec: &EntrySpec, request: LockRequest<'_>) -> LockAttempt<Lock> {
        let now = self.clock.now();
        // In this order: a hold is there before its tag is removed.
        let (tags, has_tag_on_hold) = (self.table.tags.capture(&spec.tags), self.tag_state(&spec.tags).is_on_hold);
        let mut guards = self.guards(&spec.key);
        if let LockRequest::Load { rejected, respects_cooldown, .. } = request {
            let is_new = |seen: &Seen| rejected.is_none_or(|rejected| rejected.write_id != seen.id().write_id);
            if let Some(seen) = self.read(spec, Part::Value).filter(is_new) {
                return LockAttempt::Found(seen);
            }
            if let Some((_, until)) = guards.locks.get(&spec.key).filter(|(_, until)| now < *until) {
                return LockAttempt::Held(until.since(now));
            }
            let cooldown = guards.cooldowns.get(&spec.key).map(|until| until.since(self.table.now()));
            if let Some(left) = cooldown.filter(|left| respects_cooldown && !left.is_zero()) {
                return LockAttempt::CoolingDown(left);
            }
        }
        let token = self.new_id();
        guards.cooldowns.remove(&spec.key);
        guards.locks.insert(spec.key.clone(), (token, now + self.max_hold));
        let granted_at = self.table.now();
        let is_on_hold = has_tag_on_hold || self.has_hold(&guards, &spec.key, Part::Hold);
        LockAttempt::Granted(Lock {
            store: Arc::clone(self),
            key: spec.key.clone(),
            token,
            granted_at,
            tags,
            is_on_hold,
        })
    }

    /// Cells take the place of tokens here, so the tokens are all alike.
    pub(super) fn tag_state(&self, tags: &[Key]) -> TagState {
        let mut subjects = tags.iter().map(Key::split_hidden);
        let is_on_hold = subjects.any(|(hidden, subject)| self.is_on_hold(&subject, Part::of_tag(hidden).1));
        TagState { tokens: tags.iter().map(|_| 0).collect(), is_on_hold }
    }

    pub(super) fn hold(&self, key: &Key, part: Part, time: Duration) {
        let (now, holds) = (self.table.now(), &mut self.guards(key).holds);
        sweep(holds, |end| now < *end);
        let end = holds.entry((key.clone(), part)).or_default();
        *end = (now + time).max(*end);
    }

    pub(super) fn is_on_hold(&self, key: &Key, part: Part) -> bool {
        self.has_hold(&self.guards(key), key, part)
    }

    fn has_hold(&self, guards: &Guards, key: &Key, part: Part) -> bool {
        !guards.holds.is_empty() && guards.holds.get(&(key.clone(), part)).is_some_and(|end| self.table.now() < *end)
    }

    pub fn remove(&self, key: &Key, removal: Removal) {
        self.table.tags.log.note(key, self.table.now());
        let mut guards = self.guards(key);
        self.mark(&mut guards, key, removal.lag_mark());
        if !removal.is_of_tag() {
            self.remove_entry(&mut guards, key, removal);
        }
        self.remove_tags(key, removal);
    }

    fn mark(&self, guards: &mut Guards, key: &Key, mark: Part) {
        if !self.replica_lag.is_zero() {
            let now = self.table.now();
            sweep(&mut guards.marks, |ends| ends.back().is_some_and(|end| now < *end));
            let ends = guards.marks.entry((key.clone(), mark)).or_default();
            if ends.len() == marks::KEPT {
                ends.pop_front();
            }
            ends.push_back(now + self.replica_lag);
        }
    }

    pub(super) fn marks(&self, key: &Key, mark: Part) -> Vec<Duration> {
        let guards = self.guards(key);
        guards.marks.get(&(key.clone(), mark)).into_iter().flatten().map(|end| end.since(self.table.now())).collect()
    }

    fn remove_entry(&self, guards: &mut Guards, key: &Key, removal: Removal) {
        guards.locks.remove(key);
        guards.cooldowns.remove(key);
        let keep_backup = |entry: &mut Entry| {
            let lifetime = entry.lifetime.as_mut().filter(|lifetime| !lifetime.backup_ttl.is_zero())?;
            lifetime.expires_at = CoarseInstant::PAST;
            entry.fresh_until = CoarseInstant::PAST;
            Some(())
        };
        if removal != Removal::Expire || self.table.update(key, keep_backup).is_none() {
            self.table.remove(key);
        }
    }

    fn remove_tags(&self, key: &Key, removal: Removal) {
        removal.tags(key).for_each(|tag| self.table.tags.evict(&tag));
    }

    pub(super) fn remove_if_current(&self, key: &Key, id: &EntryId) -> bool {
        let _guards = self.guards(key);
        let is_current = self.table.get(key).is_some_and(|entry| {
            let is_this =
                |lifetime: &Lifetime| lifetime.write_id == id.write_id && self.table.now() < lifetime.expires_at;
            entry.tags.are_alive() && entry.lifetime.as_deref().is_some_and(is_this)
        });
        if is_current {
            self.table.remove(key);
            self.remove_tags(key, Removal::SharedEntry);
        }
        is_current
    }

    pub(super) fn change_ttl(&self, key: &Key, change: TtlChange) -> bool {
        let now = self.table.now();
        let apply = |entry: &mut Entry| {
            let is_live = |lifetime: &&Lifetime| now < lifetime.expires_at && entry.tags.are_alive();
            let lifetime = entry.lifetime.as_deref().filter(is_live).filter(|lifetime| !lifetime.is_provisional)?;
            let expires_at = match change {
                TtlChange::Set(ttl) => now + ttl,
                TtlChange::Extend { ttl, max_age } => Some((now + ttl).min(lifetime.written_at + max_age))
                    .filter(|&extended| entry.value.is_some() && extended > lifetime.expires_at)?,
            };
            entry.set_expiry(expires_at);
            Some(())
        };
        self.table.update(key, apply).is_some()
    }

    /// No load can begin meanwhile, so none can refill a removed entry from one that is still to go.
    pub fn clear(&self) {
        self.mark(&mut self.guards(&super::entries::everything()), &super::entries::everything(), Part::Lag);
        let mut all_guards: Vec<_> = self.guards.iter().map(Mutex::lock).collect();
        for guards in &mut all_guards {
            guards.locks.clear();
            guards.cooldowns.clear();
        }
        let removed = self.table.take_all();
        // Freeing the values takes long, and nobody need wait for it.
        drop(all_guards);
        drop(removed);
    }

    pub(super) fn exchange_record(&self, part: RecordPart<'_>, change: Option<(&[u8], &[u8])>) -> (Vec<u8>, u64) {
        (self.record.lock().exchange(part, change), millis(self.clock.now().since(CoarseInstant::PAST)))
    }

    /// `None` until its first rebuild begins.
    pub(super) fn filter(&self, name: &str) -> Option<Arc<MemoryFilter>> {
        self.filters.lock().get(name).cloned()
    }

    pub(super) fn filter_to_rebuild(&self, name: &str) -> Arc<MemoryFilter> {
        Arc::clone(self.filters.lock().entry(name.to_owned()).or_default())
    }

    fn new_entry(
        &self,
        spec: &EntrySpec,
        loaded: &Loaded,
        writer: Writer,
        locked_at: CoarseInstant,
        tags: TagCells,
    ) -> Result<Option<(Entry, Ttls)>, BoxError> {
        let Some(mut ttls) = spec.ttls(loaded)? else { return Ok(None) };
        let mut written_at = if ttls.is_provisional { locked_at } else { self.table.now() };
        let mut entry = Entry { tags, ..spec.decoded_entry(loaded)? };
        let mut fresh_for = ttls.value;
        if let (true, Writer::Load { began_at }) = (self.is_degraded, writer) {
            let value = ttls.value.min(spec.outage_ttl.saturating_sub(CoarseInstant::LAG));
            ttls = Ttls { value, backup: Duration::ZERO, ..ttls };
            written_at = written_at.min(began_at);
            // A local hit does not ask whether Redis is back. And reloading early would only add to the database's load.
            fresh_for = value.min(HEARTBEAT_TTL - CoarseInstant::LAG);
        } else if entry.value.is_some() && ttls.value != Policy::NEVER {
            fresh_for -= spec.policy.refresh_lead(ttls.value);
        }
        let expires_at = written_at + ttls.value;
        entry.fresh_until = written_at + fresh_for;
        entry.lifetime = Some(Box::new(Lifetime {
            write_id: self.new_id(),
            written_at,
            expires_at,
            backup_ttl: ttls.backup,
            backup_until: expires_at + ttls.backup,
            is_provisional: ttls.is_provisional,
        }));
        self.table.check_room(&spec.key, &entry)?;
        Ok(Some((entry, ttls)))
    }
}

impl Lock {
    pub fn store(self, spec: &EntrySpec, loaded: &Loaded, writer: Writer) -> Saved {
        let store = &self.store;
        let dependencies = loaded.inputs.dependencies.as_ref();
        let tags = dependencies.map_or_else(|| self.tags.clone(), |dependencies| self.tags.and(&dependencies.cells));
        let (new, refusal) = match store.new_entry(spec, loaded, writer, self.granted_at, tags.clone()) {
            Ok(new) => (new, None),
            Err(reason) => (None, Some(reason)),
        };
        let ttls = new.as_ref().map(|(_, ttls)| *ttls);
        let mut guards = store.guards(&self.key);
        if writer == Writer::Put {
            store.mark(&mut guards, &self.key, Part::Lag);
        }
        let holds = self.holds(&guards);
        let is_accepted = holds && tags.are_alive();
        match new.filter(|_| is_accepted) {
            Some((entry, _)) => {
                guards.locks.remove(&self.key);
                store.table.insert(&self.key, entry);
            }
            None if holds || writer == Writer::Put => store.remove_entry(&mut guards, &self.key, Removal::Evict),
            None => {}
        }
        if writer == Writer::Put || (writer == Writer::Refresh && holds) {
            store.remove_tags(&self.key, Removal::Evict);
        }
        Saved { is_accepted, ttls, refusal }
    }

    pub fn cool_down(self, time: Duration) {
        let now = self.store.table.now();
        let mut guards = self.store.guards(&self.key);
        if self.holds(&guards) {
            sweep(&mut guards.cooldowns, |until| now < *until);
            guards.cooldowns.insert(self.key.clone(), now + time);
        }
    }

    fn holds(&self, guards: &Guards) -> bool {
        guards.locks.get(&self.key).is_some_and(|(token, _)| *token == self.token)
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let mut guards = self.store.guards(&self.key);
        if self.holds(&guards) {
            guards.locks.remove(&self.key);
        }
    }
}
