//! The locks that this process holds, and when each is due for renewal. One task, the watchdog, renews them all.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::lease::Certainty;
use super::token::Token;
use super::types::{LockRequest, Part, Reply, StoreResult};
use crate::base::{Clock, CoarseInstant, Tasks};
use crate::config::Config;
use crate::key::Key;

pub(crate) struct HeldLocks {
    by_token: Mutex<HashMap<Token, (Key, Part, Schedule)>>,
    clock: Clock,
    pub lease: Duration,
    max_hold: Duration,
    tasks: Tasks,
}

/// Each lock has its own, so that renewals are spread out as the locks were, and a quick load needs none.
pub(super) struct Schedule {
    next: CoarseInstant,
    end: CoarseInstant,
    /// Only a lease has one.
    pub certainty: Option<Arc<Certainty>>,
}

pub(super) struct Renewal {
    pub key: Key,
    pub part: Part,
    pub token: Token,
    pub lease: Duration,
    taken_at: CoarseInstant,
    certainty: Option<Arc<Certainty>>,
}

impl Renewal {
    /// Takes the server's answer: whether the token still held the lock.
    pub fn conclude(&self, was_held: StoreResult<bool>) {
        match (&self.certainty, was_held) {
            (Some(certainty), Ok(true)) => certainty.confirm(self.taken_at),
            (Some(certainty), Ok(false)) => certainty.lose(),
            _ => {}
        }
    }
}

impl HeldLocks {
    pub fn new(config: &Config, tasks: Tasks) -> Self {
        Self { by_token: Mutex::default(), clock: config.clock, lease: config.lease, max_hold: config.max_hold, tasks }
    }

    /// How often the watchdog looks for locks that are due.
    pub fn watchdog_interval(&self) -> Duration {
        self.lease / 12
    }

    /// A lease outlasts one renewal that fails.
    fn renewal_interval(&self) -> Duration {
        self.lease / 3
    }

    pub(super) fn longest_life(&self) -> Duration {
        self.max_hold + self.lease
    }

    /// For a lock that is about to be requested.
    pub(super) fn schedule(&self, request: LockRequest<'_>) -> Schedule {
        let now = self.clock.now();
        let certainty = matches!(request, LockRequest::Lease { .. }).then(|| Certainty::new(self.lease, self.clock));
        let end = if certainty.is_some() { CoarseInstant::NEVER } else { now + self.max_hold };
        Schedule { next: now + self.renewal_interval(), end, certainty }
    }

    pub(super) fn insert(&self, token: Token, key: &Key, part: Part, schedule: Schedule) {
        self.by_token.lock().insert(token, (key.clone(), part, schedule));
    }

    pub(super) fn remove(&self, token: &Token) {
        self.by_token.lock().remove(token);
    }

    /// Has a shutdown wait for a release.
    pub(super) fn finish(&self, release: impl Reply<()> + 'static) {
        self.tasks.spawn_drained(async { drop(release.await) });
    }

    pub(super) fn take_due(&self) -> Vec<Renewal> {
        let now = self.clock.now();
        let mut due = Vec::new();
        self.by_token.lock().retain(|token, (key, part, Schedule { next, end, certainty })| {
            let is_wanted = now < *end && certainty.as_ref().is_none_or(|certainty| certainty.time_left().is_some());
            if is_wanted && *next <= now {
                *next = now + self.renewal_interval();
                due.push(Renewal {
                    key: key.clone(),
                    part: *part,
                    token: *token,
                    lease: end.since(now).min(self.lease),
                    taken_at: now,
                    certainty: certainty.clone(),
                });
            }
            is_wanted
        });
        due
    }

    /// Each token with its key. The holders of leases are told.
    pub(super) fn take_all(&self) -> impl Iterator<Item = (Token, Key, Part)> {
        std::mem::take(&mut *self.by_token.lock()).into_iter().map(|(token, (key, part, schedule))| {
            schedule.certainty.iter().for_each(|certainty| certainty.lose());
            (token, key, part)
        })
    }
}
