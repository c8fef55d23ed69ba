//! The commands of a load or a put: read, lock, store and release. The watchdog renews the locks meanwhile.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use redis::Value;
use tokio::time::{MissedTickBehavior, interval, timeout};

use super::Redis;
use super::client::parse;
use super::pubsub::Event;
use super::script::{script, ttl_argument};
use crate::key::Key;
use crate::policy::Ttls;
use crate::store::remote::{HeldLocks, Renewal, Server};
use crate::store::types::{LockAttempt, LockRequest, Part, StoreError, StoreResult, Writer};
use crate::time::{CoarseInstant, millis};

const RENEWALS_PER_CALL: usize = 500;
/// Keeps a great many renewals from crowding callers out of the queue.
const RENEWAL_CALLS_AT_ONCE: usize = 256;

impl Server for Redis {
    fn get(&self, key: &Key, part: Part) -> impl Future<Output = StoreResult<Option<Vec<u8>>>> + Send {
        self.read(key, part)
    }

    async fn lock(&self, key: &Key, name: &str, request: LockRequest<'_>) -> StoreResult<LockAttempt<String, Vec<u8>>> {
        let (rejected, flags) = match request {
            LockRequest::Load { rejected, will_wait, respects_cooldown } => {
                let flags = ["l", if will_wait { "w" } else { "" }, if respects_cooldown { "r" } else { "" }];
                (rejected.filter(|id| !id.needs_recheck), flags.concat())
            }
            LockRequest::Put => (None, "s".to_owned()),
            LockRequest::Job => (None, "r".to_owned()),
        };
        let mut call =
            script!("layout", "lock").call(&[&self.names.of(key, Part::Value), &self.names.of(key, Part::Lock)]);
        call.arg(name).arg(millis(self.held_locks.lease)).arg(rejected.map_or(&[][..], |id| &id.header)).arg(flags);
        let (kind, detail): (String, Value) = self.call(key.as_bytes(), call).await?;
        match kind.as_str() {
            "granted" => Ok(LockAttempt::Granted(parse(detail)?)),
            "found" => Ok(LockAttempt::Found(parse(detail)?)),
            "held" => Ok(LockAttempt::Held(Duration::from_millis(parse(detail)?))),
            "cooling" => Ok(LockAttempt::CoolingDown(Duration::from_millis(parse(detail)?))),
            _ => Err(StoreError::BadReply),
        }
    }

    async fn store(&self, key: &Key, token: &str, entry: Option<(&[u8], Ttls)>, writer: Writer) -> StoreResult<bool> {
        let names = [Part::Value, Part::Backup, Part::Lock, Part::Fence].map(|part| self.names.of(key, part));
        let mut call = script!("layout", "clock", "store").call(&names.each_ref());
        match entry {
            Some((bytes, ttls)) => call.arg(token).arg(bytes).arg(ttl_argument(ttls.value)).arg(millis(ttls.backup)),
            None => call.arg(token).arg("").arg(0).arg(0),
        };
        self.add_message(&mut call, if writer == Writer::Put { Event::Evicted } else { Event::Unlocked }, key);
        call.arg(writer == Writer::Put);
        self.call(key.as_bytes(), call).await
    }

    fn release(&self, key: &Key, token: &str, cooldown: Duration) {
        let mut call = script!("layout", "release").call(&[&self.names.of(key, Part::Lock)]);
        call.arg(token).arg(millis(cooldown));
        self.add_message(&mut call, Event::Unlocked, key);
        let released = self.call::<()>(key.as_bytes(), call);
        self.tasks.spawn_drained(async { drop(released.await) });
    }

    async fn tag(&self, tag: &Key, ttl: Duration, offered: Option<String>) -> StoreResult<Option<Vec<u8>>> {
        let mut call = script!("tag").call(&[&self.names.of(tag, Part::Tag), &self.names.of(tag, Part::Fence)]);
        call.arg(offered.unwrap_or_default()).arg(ttl_argument(ttl));
        self.call(tag.as_bytes(), call).await
    }

    async fn discard(&self, key: &Key, write_id: u64) -> StoreResult<bool> {
        let mut call =
            script!("layout", "discard").call(&[&self.names.of(key, Part::Value), &self.names.of(key, Part::Backup)]);
        call.arg(&write_id.to_be_bytes()[..]);
        self.add_message(&mut call, Event::Evicted, key);
        self.call(key.as_bytes(), call).await
    }

    fn local_time_of(&self, key: &Key, millis: u64) -> CoarseInstant {
        self.topology.with_owner(self.slot(key), |node| node.local_time_of(millis)).unwrap_or(CoarseInstant::PAST)
    }

    fn is_sharded(&self) -> bool {
        self.is_cluster()
    }

    fn held_locks(&self) -> &HeldLocks {
        &self.held_locks
    }
}

impl Redis {
    pub(super) async fn renew_locks(self: Arc<Self>) {
        let period = self.held_locks.renewal_interval();
        let mut rounds = interval(period);
        rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            rounds.tick().await;
            let mut due: Vec<_> =
                self.held_locks.renewals().into_iter().map(|one| (self.slot(&one.key), one)).collect();
            due.sort_unstable_by_key(|(slot, _)| *slot);
            let by_slot = due.chunk_by(|one, other| one.0 == other.0);
            let groups: Vec<_> = by_slot.flat_map(|slot| slot.chunks(RENEWALS_PER_CALL)).collect();
            for groups in groups.chunks(RENEWAL_CALLS_AT_ONCE) {
                // A silent node must not cost the locks on other nodes their next round.
                let _ = timeout(period, join_all(groups.iter().map(|group| self.renew(group)))).await;
            }
        }
    }

    /// The locks are all in one slot.
    fn renew(&self, locks: &[(u16, Renewal)]) -> impl Future<Output = StoreResult<()>> + use<> {
        let names: Vec<_> = locks.iter().map(|(_, lock)| self.names.of(&lock.key, Part::Lock)).collect();
        let mut call = script!("layout", "renew").call(&names.iter().collect::<Vec<_>>());
        for (_, lock) in locks {
            call.arg(&lock.token).arg(millis(lock.lease));
        }
        self.topology.call(locks[0].0, call)
    }
}
