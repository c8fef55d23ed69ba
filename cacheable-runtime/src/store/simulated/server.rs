//! One simulated server. Its commands do what the Lua scripts of the same names do.

use std::time::Duration;

use foldhash::HashMap;

use crate::codec::{FIXED_BYTES, Header};
use crate::key::Key;
use crate::policy::Ttls;
use crate::random::token;
use crate::store::types::{LockAttempt, Part, Removal, TtlChange, Writer};
use crate::time::millis;
use crate::tuning::Mode;

const COOLING_DOWN: &[u8] = b"resting";
/// A waiter adds this to the lock's token.
const IS_AWAITED: u8 = b'+';

#[derive(Clone)]
pub(super) enum Message {
    Unlocked(Key),
    Removed(Key, Removal),
    Cleared,
}

#[derive(Default)]
pub(super) struct SimulatedServer {
    /// In milliseconds. The network sets it before each command.
    pub now: u64,
    /// What the last command has published.
    pub messages: Vec<Message>,
    pub fleet_mode: Mode,
    /// The bytes, and when they expire.
    items: HashMap<(Key, Part), (Vec<u8>, u64)>,
}

impl SimulatedServer {
    pub fn get(&self, key: &Key, part: Part) -> Option<&Vec<u8>> {
        self.items.get(&(key.clone(), part)).filter(|(_, expiry)| self.now < *expiry).map(|(bytes, _)| bytes)
    }

    fn item(&mut self, key: &Key, part: Part) -> Option<&mut (Vec<u8>, u64)> {
        self.items.get_mut(&(key.clone(), part)).filter(|(_, expiry)| self.now < *expiry)
    }

    fn set(&mut self, key: &Key, part: Part, bytes: Vec<u8>, ttl: Duration) {
        self.items.insert((key.clone(), part), (bytes, self.after(ttl)));
    }

    fn unlink(&mut self, key: &Key, parts: &[Part]) {
        for &part in parts {
            self.items.remove(&(key.clone(), part));
        }
    }

    fn after(&self, ttl: Duration) -> u64 {
        self.now.saturating_add(millis(ttl))
    }

    fn holds(&self, key: &Key, token: &str) -> bool {
        self.get(key, Part::Lock).is_some_and(|holder| holder.starts_with(token.as_bytes()))
    }

    fn is_awaited(&self, key: &Key) -> bool {
        self.get(key, Part::Lock).is_some_and(|holder| holder.ends_with(&[IS_AWAITED]))
    }

    /// The first half of `lock`. `None` if the lock is to be granted.
    pub fn obstacle_to_load(
        &mut self,
        key: &Key,
        rejected: Option<&[u8]>,
        will_wait: bool,
        respects_cooldown: bool,
    ) -> Option<LockAttempt<String, Vec<u8>>> {
        if let Some(entry) = self.get(key, Part::Value).filter(|entry| entry.get(..FIXED_BYTES) != rejected) {
            return Some(LockAttempt::Found(entry.clone()));
        }
        let now = self.now;
        let (holder, expiry) = self.item(key, Part::Lock)?;
        let left = Duration::from_millis(*expiry - now);
        if holder == COOLING_DOWN {
            return respects_cooldown.then_some(LockAttempt::CoolingDown(left));
        }
        if will_wait && !holder.ends_with(&[IS_AWAITED]) {
            holder.push(IS_AWAITED);
        }
        Some(LockAttempt::Held(left))
    }

    pub fn grant(&mut self, key: &Key, name: &str, lease: Duration) -> String {
        let token = format!("{name}{}", token());
        self.set(key, Part::Lock, token.clone().into_bytes(), lease);
        token
    }

    pub fn renew(&mut self, key: &Key, token: &str, lease: Duration) {
        let (holds, renewed) = (self.holds(key, token), self.after(lease));
        if let Some((_, expiry)) = self.item(key, Part::Lock).filter(|_| holds) {
            *expiry = renewed;
        }
    }

    pub fn store(&mut self, key: &Key, token: &str, entry: Option<(Vec<u8>, Ttls)>, writer: Writer) -> bool {
        let holds_lock = self.holds(key, token);
        if writer == Writer::Put || (writer == Writer::Refresh && holds_lock) {
            self.messages.push(Message::Removed(key.clone(), Removal::Evict));
        } else if !holds_lock {
            return false;
        } else if self.is_awaited(key) {
            self.messages.push(Message::Unlocked(key.clone()));
        }
        self.unlink(key, Removal::Evict.parts());
        let is_accepted = holds_lock && self.get(key, Part::Fence).is_none();
        if let Some((bytes, ttls)) = entry.filter(|_| is_accepted)
            && let Some((header, payload)) = Header::decode(&bytes)
        {
            let bytes = Header { written_at: self.now, expires_at: self.after(ttls.value), ..header }.encode(payload);
            if !ttls.backup.is_zero() {
                self.set(key, Part::Backup, bytes.clone(), ttls.value.saturating_add(ttls.backup));
            }
            self.set(key, Part::Value, bytes, ttls.value);
        }
        is_accepted
    }

    pub fn release(&mut self, key: &Key, token: &str, cooldown: Duration) {
        if self.holds(key, token) {
            if self.is_awaited(key) {
                self.messages.push(Message::Unlocked(key.clone()));
            }
            self.set(key, Part::Lock, COOLING_DOWN.to_vec(), cooldown);
        }
    }

    pub fn tag(&mut self, tag: &Key, ttl: Duration, offered: Option<String>) -> Option<Vec<u8>> {
        let least_expiry = self.after(ttl);
        if let Some((token, expiry)) = self.item(tag, Part::Tag) {
            *expiry = least_expiry.max(*expiry);
            return Some(token.clone());
        }
        let offered = offered?.into_bytes();
        if self.get(tag, Part::Fence).is_some() {
            return Some(offered);
        }
        self.set(tag, Part::Tag, token().into_bytes(), ttl);
        self.get(tag, Part::Tag).cloned()
    }

    pub fn remove(&mut self, key: &Key, removal: Removal) {
        self.unlink(key, removal.parts());
        self.messages.push(Message::Removed(key.clone(), removal));
    }

    pub fn discard(&mut self, key: &Key, write_id: u64) -> bool {
        let is_current = self.get(key, Part::Value).is_some_and(|entry| Header::write_id_of(entry) == write_id);
        if is_current {
            self.unlink(key, &[Part::Value, Part::Backup]);
            self.messages.push(Message::Removed(key.clone(), Removal::Evict));
        }
        is_current
    }

    pub fn raise_fence(&mut self, key: &Key, removal: Removal, writer: &str, ttl: Duration) {
        self.remove(key, removal);
        match self.item(key, Part::Fence) {
            Some((writers, _)) => writers.extend(writer.bytes()),
            None => self.set(key, Part::Fence, writer.into(), ttl),
        }
    }

    pub fn lower_fence(&mut self, key: &Key, removal: Removal, writer: &str) -> bool {
        self.remove(key, removal);
        let Some((writers, _)) = self.item(key, Part::Fence) else { return false };
        let Some(share) = writers.chunks(writer.len()).position(|other| other == writer.as_bytes()) else {
            return false;
        };
        writers.drain(share * writer.len()..(share + 1) * writer.len());
        if writers.is_empty() {
            self.unlink(key, &[Part::Fence]);
        }
        true
    }

    pub fn change_ttl(&mut self, key: &Key, change: TtlChange) -> bool {
        let Some((header, payload)) = self.get(key, Part::Value).and_then(|entry| Header::decode(entry)) else {
            return false;
        };
        let (old, payload) = (header.expires_at, payload.to_vec());
        let new = match change {
            TtlChange::Set(ttl) => {
                self.messages.push(Message::Removed(key.clone(), Removal::Evict));
                self.after(ttl)
            }
            TtlChange::Extend { ttl, max_age } => {
                let extended = self.after(ttl).min(header.written_at.saturating_add(millis(max_age)));
                if header.is_absent || extended <= old {
                    return false;
                }
                extended
            }
        };
        if let Some((_, expiry)) = self.item(key, Part::Backup) {
            *expiry = new.saturating_add(expiry.saturating_sub(old));
        }
        self.items.insert((key.clone(), Part::Value), (Header { expires_at: new, ..header }.encode(&payload), new));
        true
    }

    pub fn clear(&mut self) {
        self.items.clear();
        self.messages.push(Message::Cleared);
    }
}
