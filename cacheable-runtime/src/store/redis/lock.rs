//! The commands of a load or a put: read, lock, store and release. The watchdog renews the locks meanwhile.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use redis::Value;
use tokio::time::{MissedTickBehavior, interval, timeout};

use super::Redis;
use super::marks::markable;
use super::script::{script, ttl_argument};
use crate::base::{CoarseInstant, millis};
use crate::format::{FIXED_BYTES, TIMES_OFFSET};
use crate::function::Ttls;
use crate::key::Key;
use crate::redis_client::{Operation, Priority, Read, ScriptCall, parse, pipelined};
use crate::store::held_locks::{HeldLocks, Renewal};
use crate::store::remote::{Grant, Server};
use crate::store::types::{LockAttempt, LockRequest, Part, Reply, StoreError, StoreResult, Writer};

/// Keeps a great many renewals from crowding callers out of the queue.
const RENEWALS_AT_ONCE: usize = 1000;

impl Server for Redis {
    fn get(&self, key: &Key, part: Part, tags: &[Key], expected_bytes: usize) -> impl Reply<Read> + use<> {
        let others = tags.iter().map(|tag| self.names.of_tag(tag)).collect();
        let read = Operation::Get { name: self.names.of(key, part), others, expected_bytes };
        self.topology.send(key.as_bytes(), read, Priority::InOrder).map(|answer| Ok(answer?.into_read()))
    }

    fn lock(
        &self,
        key: &Key,
        name: &str,
        request: LockRequest<'_>,
        expected_bytes: usize,
    ) -> impl Reply<Grant> + use<> {
        let (script, parts): (_, &[Part]) = match request {
            LockRequest::Lease { .. } => {
                (script!("layout", "group", "obstacle", "lease"; grouped), &[Part::Lease, Part::Counter])
            }
            _ => (
                script!("layout", "group", "obstacle", "lock"; grouped, reading),
                &[Part::Value, Part::Hold, Part::Lock],
            ),
        };
        let call = script.call(&self.names_of(key, parts)).moving(expected_bytes);
        let call = call.arg(name).arg(request.rejected().unwrap_or_default()).arg(request.flags());
        self.call(key.as_bytes(), call.into()).map(|answer| parse_attempt(answer?))
    }

    fn store(&self, key: &Key, token: &str, entry: Option<(&[u8], Ttls)>, writer: Writer) -> impl Reply<bool> + use<> {
        let add_arguments = |call: ScriptCall| {
            let call = call.arg(token).arg(match writer {
                Writer::Load { .. } => "load",
                Writer::Refresh => "refresh",
                Writer::Put => "put",
            });
            let Some((bytes, ttls)) = entry else { return call.arg("").arg("").arg(0).arg(0) };
            let call = call.arg(&bytes[..TIMES_OFFSET]).arg(&bytes[FIXED_BYTES..]).moving(bytes.len());
            let ttl = ttl_argument(ttls.value).cast_signed();
            call.arg(if ttls.is_provisional { -ttl } else { ttl }).arg(millis(ttls.backup))
        };
        let script = markable!("layout", "clock", "group", "store"; grouped);
        let parts = [Part::Value, Part::Backup, Part::Lock, Part::Used, Part::Tenants];
        let operation = match writer {
            Writer::Put => self.marking(script, key, &parts, Part::Lag, add_arguments),
            Writer::Refresh => add_arguments(script.plain.call(&self.names_of(key, &parts))).into(),
            // A load replaces nothing that was in use, so the hidden tags stay.
            Writer::Load { .. } => add_arguments(script.plain.call(&self.names_of(key, &parts[..3]))).into(),
        };
        self.call(key.as_bytes(), operation)
    }

    fn release(&self, key: &Key, part: Part, token: &str, cooldown: Duration) -> impl Reply<()> + use<> {
        let call = script!("layout", "group", "release"; grouped).call(&[self.names.of(key, part)]);
        self.call(key.as_bytes(), call.arg(token).arg(millis(cooldown)).into())
    }

    fn tag(
        &self,
        subject: &Key,
        (token, hold): (Part, Part),
        ttl: Duration,
        offered: Option<String>,
    ) -> impl Reply<Option<Vec<u8>>> + use<> {
        let call =
            script!("group", "tag"; grouped, reading).call(&[token, hold].map(|part| self.names.of(subject, part)));
        self.call(subject.as_bytes(), call.arg(offered.unwrap_or_default()).arg(ttl_argument(ttl)).into())
    }

    async fn discard(&self, key: &Key, write_id: u64) -> StoreResult<bool> {
        let names = [Part::Value, Part::Backup, Part::Used].map(|part| self.names.of(key, part));
        let call = script!("layout", "group", "discard"; grouped).call(&names);
        self.call(key.as_bytes(), call.arg(&write_id.to_be_bytes()[..]).into()).await
    }

    fn local_time_of(&self, key: &Key, millis: u64) -> CoarseInstant {
        self.topology.with_owner(self.slot(key), |node| node.local_time_of(millis)).unwrap_or(CoarseInstant::PAST)
    }

    fn is_sharded(&self) -> bool {
        self.topology.network.is_sharded.load(Ordering::Relaxed)
    }

    fn void_until(&self) -> u64 {
        self.void_until.load(Ordering::SeqCst)
    }

    fn held_locks(&self) -> &HeldLocks {
        &self.held_locks
    }
}

fn parse_attempt(answer: Value) -> StoreResult<Grant> {
    let (kind, detail): (String, Value) = match answer {
        token @ Value::BulkString(_) => return Ok(LockAttempt::Granted(parse(token)?)),
        obstacle => parse(obstacle)?,
    };
    match kind.as_str() {
        "found" => Ok(LockAttempt::Found(parse(detail)?)),
        "held" => Ok(LockAttempt::Held(Duration::from_millis(parse(detail)?))),
        "cooling" => Ok(LockAttempt::CoolingDown(Duration::from_millis(parse(detail)?))),
        _ => Err(StoreError::BadReply),
    }
}

impl Redis {
    pub(super) async fn renew_locks(self: Arc<Self>) {
        let period = self.held_locks.watchdog_interval();
        let mut rounds = interval(period);
        rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            rounds.tick().await;
            let mut due = self.held_locks.take_due();
            while !due.is_empty() {
                let locks = due.split_off(due.len().saturating_sub(RENEWALS_AT_ONCE));
                let redis = Arc::clone(&self);
                let renewals = async move { pipelined(join_all(locks.iter().map(|lock| redis.renew(lock)))).await };
                // A silent node must not cost the locks on other nodes their renewal. In a task, a late answer still counts.
                let _ = timeout(period, tokio::spawn(renewals)).await;
            }
        }
    }

    async fn renew(&self, lock: &Renewal) {
        let call = script!("layout", "group", "renew"; grouped).call(&[self.names.of(&lock.key, lock.part)]);
        let call = call.arg(&lock.token).arg(millis(lock.lease));
        let answer = self.topology.send(lock.key.as_bytes(), call.into(), Priority::Urgent).await;
        lock.conclude(answer.and_then(|answer| parse(answer.into_value())).map_err(Into::into));
    }
}
