//! One task that renews all of a cache's locks.

use std::sync::Arc;

use foldhash::HashMap;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{MissedTickBehavior, interval};

use super::script::script;
use super::{Part, Redis};
use crate::clock::{Moment, millis};
use crate::key::Key;

const LOCKS_PER_CALL: usize = 500;
/// Keeps a great many locks from crowding callers out of the queue.
const CALLS_AT_ONCE: usize = 256;

#[derive(Default)]
pub(super) struct Watchdog {
    /// By token: the key, and when renewal ends.
    locks: Mutex<HashMap<String, (Key, Moment)>>,
}

impl Watchdog {
    pub fn watch(&self, token: &str, key: &Key, give_up_at: Moment) {
        self.locks.lock().insert(token.to_owned(), (key.clone(), give_up_at));
    }

    pub fn forget(&self, token: &str) {
        self.locks.lock().remove(token);
    }

    pub fn take_all(&self) -> Vec<(String, Key)> {
        self.locks.lock().drain().map(|(token, (key, _))| (token, key)).collect()
    }
}

impl Redis {
    /// A round that fails changes nothing, and the lease outlasts the next one.
    pub(super) async fn renew_locks(self: Arc<Self>) {
        let mut rounds = interval(self.lease / 3);
        rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            rounds.tick().await;
            let now = Moment::now();
            let mut due: Vec<_> = {
                let mut locks = self.watchdog.locks.lock();
                locks.retain(|_, (_, give_up_at)| now < *give_up_at);
                let renewal = |(token, (key, give_up_at)): (&String, &(Key, Moment))| {
                    (
                        self.slot(key),
                        self.names.of(key, Part::Lock),
                        token.clone(),
                        give_up_at.since(now).min(self.lease),
                    )
                };
                locks.iter().map(renewal).collect()
            };
            due.sort_unstable_by_key(|(slot, ..)| *slot);
            let groups: Vec<_> =
                due.chunk_by(|one, other| one.0 == other.0).flat_map(|slot| slot.chunks(LOCKS_PER_CALL)).collect();
            for groups in groups.chunks(CALLS_AT_ONCE) {
                let calls = groups.iter().map(|group| {
                    let mut call = script!("renew").call(&group.iter().map(|(_, name, ..)| name).collect::<Vec<_>>());
                    for (_, _, token, lease) in *group {
                        call.arg(token).arg(millis(*lease));
                    }
                    self.topology.call::<()>(group[0].0, call)
                });
                // A silent node must not cost the locks on other nodes their next round.
                let _ = tokio::time::timeout(self.lease / 3, join_all(calls)).await;
            }
        }
    }
}
