//! One simulated server. Its commands do what those of the same names do in Redis.

use std::time::Duration;

use foldhash::HashMap;

use super::register::{Register, Run};
use crate::base::{millis, token};
use crate::config::Mode;
use crate::format::{FIXED_BYTES, Header};
use crate::function::Ttls;
use crate::key::Key;
use crate::store::marks;
use crate::store::memory::{MemoryMap, MemoryRecord};
use crate::store::remote::{Grant, Granted, parse_token};
use crate::store::token::{IS_AWAITED, Token, is_claim};
use crate::store::types::{LockAttempt, Part, Removal, TagReading, TtlChange, Writer};

const COOLING_DOWN: &[u8] = b"resting";

#[derive(Clone)]
pub(super) enum Message {
    Unlocked(Key),
    Removed(Key, Removal),
    Cleared,
}

#[derive(Clone, Default)]
pub(super) struct SimulatedServer {
    /// In milliseconds. The network sets it before each command.
    pub now: u64,
    /// What the last command has published.
    pub messages: Vec<Message>,
    pub fleet_mode: Mode,
    pub maps: [MemoryMap; 3],
    pub record: MemoryRecord,
    pub run: Run,
    pub register: Register,
    last_granted: u64,
    /// The bytes, and when they expire.
    items: HashMap<(Key, Part), (Vec<u8>, u64)>,
}

impl SimulatedServer {
    /// Another run of the server takes over, with this data.
    pub fn go_back(&mut self, data: Self, started_at: Option<u64>) {
        *self = Self { run: Run { id: self.run.id + 1, started_at }, last_granted: self.last_granted, ..data };
    }

    pub fn get(&self, key: &Key, part: Part) -> Option<&Vec<u8>> {
        self.items.get(&(key.clone(), part)).filter(|(_, expiry)| self.now < *expiry).map(|(bytes, _)| bytes)
    }

    fn item(&mut self, key: &Key, part: Part) -> Option<&mut (Vec<u8>, u64)> {
        self.items.get_mut(&(key.clone(), part)).filter(|(_, expiry)| self.now < *expiry)
    }

    fn set(&mut self, key: &Key, part: Part, bytes: Vec<u8>, ttl: Duration) {
        self.items.insert((key.clone(), part), (bytes, self.after(ttl)));
    }

    pub fn unlink(&mut self, key: &Key, parts: &[Part]) {
        for &part in parts {
            self.items.remove(&(key.clone(), part));
        }
    }

    fn after(&self, ttl: Duration) -> u64 {
        self.now.saturating_add(millis(ttl))
    }

    pub fn marks(&self, key: &Key, mark: Part) -> Vec<Duration> {
        let ends = self.get(key, mark).into_iter().flat_map(|ends| ends.as_chunks().0);
        ends.map(|end| Duration::from_millis(u64::from_be_bytes(*end).saturating_sub(self.now))).collect()
    }

    pub fn mark(&mut self, key: &Key, mark: Part, lag: Duration) {
        if !lag.is_zero() {
            let earlier = self.get(key, mark).map_or(&[][..], |ends| ends);
            let kept = &earlier[earlier.len().saturating_sub((marks::KEPT - 1) * size_of::<u64>())..];
            self.set(key, mark, [kept, &self.after(lag).to_be_bytes()].concat(), lag);
        }
    }

    pub fn hold(&mut self, key: &Key, part: Part, time: Duration) {
        let end = self.item(key, part).map_or(0, |(_, end)| *end).max(self.after(time));
        self.items.insert((key.clone(), part), (Vec::new(), end));
    }

    fn holds(&self, key: &Key, part: Part, token: &[u8]) -> bool {
        self.get(key, part).is_some_and(|holder| holder.starts_with(token))
    }

    fn is_awaited(&self, key: &Key, part: Part) -> bool {
        self.get(key, part).is_some_and(|holder| holder.ends_with(&[IS_AWAITED]))
    }

    fn obstacle(&mut self, key: &Key, part: Part, flags: &str) -> Option<Grant> {
        let now = self.now;
        let (holder, expiry) = self.item(key, part).filter(|_| !flags.contains('s'))?;
        let left = Duration::from_millis(*expiry - now);
        if holder == COOLING_DOWN {
            return flags.contains('r').then_some(LockAttempt::CoolingDown(left));
        }
        if flags.contains('w') && !holder.ends_with(&[IS_AWAITED]) {
            holder.push(IS_AWAITED);
        }
        Some(LockAttempt::Held(left))
    }

    pub fn claim(&mut self, key: &Key, token: Token, lease: Duration) -> Option<Vec<u8>> {
        let occupant = self.get(key, Part::Value).cloned();
        if occupant.is_none() {
            self.set(key, Part::Value, token.bytes().to_vec(), lease);
        }
        occupant
    }

    pub fn swap(&mut self, key: &Key, token: Token, entry: Vec<u8>, ttl: Duration) -> bool {
        let is_equal = self.get(key, Part::Value).is_some_and(|holder| holder == token.bytes());
        if is_equal {
            self.set(key, Part::Value, entry, ttl);
        }
        is_equal
    }

    pub fn lock(&mut self, key: &Key, offered: Token, rejected: Option<&[u8]>, flags: &str, lease: Duration) -> Grant {
        let obstacle = match self.get(key, Part::Value).cloned() {
            Some(claim) if is_claim(&claim) && (flags.contains('s') || claim.starts_with(offered.name())) => {
                self.unlink(key, &[Part::Value]);
                self.messages.extend(claim.ends_with(&[IS_AWAITED]).then(|| Message::Unlocked(key.clone())));
                None
            }
            Some(claim) if is_claim(&claim) => {
                self.obstacle(key, Part::Lock, flags).or_else(|| self.obstacle(key, Part::Value, flags))
            }
            entry => entry
                .filter(|entry| flags.contains('l') && entry.get(..FIXED_BYTES) != rejected)
                .map(LockAttempt::Found),
        };
        obstacle
            .or_else(|| self.obstacle(key, Part::Lock, flags))
            .unwrap_or_else(|| self.grant(key, Part::Lock, offered, lease))
    }

    pub fn lease(&mut self, key: &Key, offered: Token, flags: &str, lease: Duration) -> Grant {
        self.obstacle(key, Part::Lease, flags).unwrap_or_else(|| self.grant(key, Part::Lease, offered, lease))
    }

    /// The token ends in the time in microseconds, which also rises within one millisecond.
    fn grant(&mut self, key: &Key, part: Part, offered: Token, lease: Duration) -> Grant {
        self.last_granted = (self.last_granted + 1).max(self.now * 1000);
        let token = offered.with_number(self.last_granted);
        self.set(key, part, token.bytes().to_vec(), lease);
        LockAttempt::Granted(Granted { token, is_on_hold: part != Part::Lease && self.get(key, Part::Hold).is_some() })
    }

    pub fn renew(&mut self, key: &Key, part: Part, token: Token, lease: Duration) -> bool {
        let (holds, renewed) = (self.holds(key, part, token.bytes()), self.after(lease));
        if let Some((_, expiry)) = self.item(key, part).filter(|_| holds) {
            *expiry = renewed;
        }
        holds
    }

    pub fn store(
        &mut self,
        key: &Key,
        (part, token): (Part, Token),
        entry: Option<(Vec<u8>, Ttls)>,
        writer: Writer,
    ) -> bool {
        let holds_lock = self.holds(key, part, token.bytes());
        if writer == Writer::Put || (writer == Writer::Refresh && holds_lock) {
            self.messages.push(Message::Removed(key.clone(), Removal::Evict));
        } else if !holds_lock {
            return false;
        } else if self.is_awaited(key, part) {
            self.messages.push(Message::Unlocked(key.clone()));
        }
        self.unlink(key, &[Part::Value, Part::Backup, part]);
        if !matches!(writer, Writer::Load { .. }) {
            self.unlink(key, &[Part::Used, Part::Tenants]);
        }
        if let Some((bytes, mut ttls)) = entry.filter(|_| holds_lock)
            && let Some((header, payload)) = Header::decode(&bytes)
        {
            let written_at = self.now.min(token.number() / 1000);
            if ttls.is_provisional {
                ttls.value = ttls.value.saturating_sub(Duration::from_millis(self.now - written_at));
            }
            let bytes = Header { written_at, expires_at: self.after(ttls.value), ..header }.encode(payload);
            if !ttls.backup.is_zero() {
                self.set(key, Part::Backup, bytes.clone(), ttls.value.saturating_add(ttls.backup));
            }
            self.set(key, Part::Value, bytes, ttls.value);
        }
        holds_lock
    }

    pub fn release(&mut self, key: &Key, part: Part, token: Token, cooldown: Duration) {
        if self.holds(key, part, token.name()) {
            if self.is_awaited(key, part) {
                self.messages.push(Message::Unlocked(key.clone()));
            }
            self.set(key, part, COOLING_DOWN.to_vec(), cooldown);
        }
    }

    pub fn tag(&mut self, key: &Key, parts: (Part, Part), ttl: Duration, creates: bool) -> TagReading {
        let ((part, hold), least_expiry) = (parts, self.after(ttl));
        match self.item(key, part) {
            Some((_, expiry)) => *expiry = least_expiry.max(*expiry),
            None if creates => self.set(key, part, token().into_bytes(), ttl),
            None => {}
        }
        let token = self.get(key, part).map_or(0, |token| parse_token(token));
        TagReading { token, is_on_hold: creates && self.get(key, hold).is_some() }
    }

    pub fn discard(&mut self, key: &Key, write_id: u64) -> bool {
        let is_current = self.get(key, Part::Value).is_some_and(|entry| Header::write_id_of(entry) == write_id);
        if is_current {
            self.unlink(key, &[Part::Value, Part::Backup, Part::Used]);
            self.messages.push(Message::Removed(key.clone(), Removal::Evict));
        }
        is_current
    }

    pub fn change_ttl(&mut self, key: &Key, change: TtlChange) -> bool {
        let entry = self.get(key, Part::Value).and_then(|entry| Header::decode(entry));
        let Some((header, payload)) = entry.filter(|(header, _)| !header.is_provisional) else { return false };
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
        self.items.retain(|(_, part), _| !Removal::Evict.parts().contains(part) && *part != Part::Tag);
        self.messages.push(Message::Cleared);
    }
}
