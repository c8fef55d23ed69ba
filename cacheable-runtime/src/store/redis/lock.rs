//! The commands of a load or a put: read, lock, store and release. The watchdog renews the locks meanwhile.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{FutureExt, TryFutureExt};
use redis::Value;
use tokio::time::{MissedTickBehavior, interval, timeout};

use super::Redis;
use super::marks::markable;
use super::script::script;
use crate::base::{CoarseInstant, millis};
use crate::format::{FIXED_BYTES, TIMES_OFFSET};
use crate::function::Ttls;
use crate::key::Key;
use crate::redis_client::{Commands, Dialect, Operation, Priority, Read, ScriptCall, parse, pipelined};
use crate::store::held_locks::{HeldLocks, Renewal};
use crate::store::remote::{Claim, Grant, Granted, Server, or_script};
use crate::store::token::Token;
use crate::store::types::ttl_argument;
use crate::store::types::{LockAttempt, LockRequest, Part, Reply, StoreError, StoreResult, TagReading, Writer};

/// Keeps a great many renewals from crowding callers out of the queue.
const RENEWALS_AT_ONCE: usize = 1000;

impl Server for Redis {
    fn get(&self, key: &Key, part: Part, tags: &[Key], expected_bytes: usize) -> impl Reply<Read> + use<> {
        let others = tags.iter().map(|tag| self.names.of_tag(tag)).collect();
        let read = Operation::Get { name: self.names.of(key, part), others, expected_bytes };
        self.topology.send(key.as_bytes(), read, Priority::InOrder).map(|answer| Ok(answer?.into_read()))
    }

    fn claim(&self, key: &Key, token: Token, expected_bytes: usize) -> Option<impl Reply<Claim> + use<>> {
        if self.dialect(key) < Dialect::Plain {
            return None;
        }
        let [entry, hold, lock, backup] =
            [Part::Value, Part::Hold, Part::Lock, Part::Backup].map(|part| self.names.of(key, part));
        let mut lease = itoa::Buffer::new();
        let commands = Commands::with_capacity(4 * hold.len() + 128)
            .and(&[
                b"SET",
                &entry,
                token.bytes(),
                b"NX",
                b"GET",
                b"PX",
                lease.format(millis(self.held_locks.lease)).as_bytes(),
            ])
            .and(&[b"MGET", &hold, &lock, &backup]);
        Some(self.send(key, commands.reading(expected_bytes)).map_ok(|answers| match answers {
            [Value::BulkString(bytes), _] => Claim { occupant: Some(bytes), is_clear: false },
            [Value::Nil, Value::Array(others)] => {
                Claim { occupant: None, is_clear: others.iter().all(|other| *other == Value::Nil) }
            }
            _ => Claim { occupant: None, is_clear: false },
        }))
    }

    fn lock(
        &self,
        key: &Key,
        offered: Token,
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
        let call = call.arg(offered.name()).arg(request.rejected().unwrap_or_default()).arg(request.flags());
        self.call(key.as_bytes(), call.into()).map(|answer| parse_attempt(answer?))
    }

    fn swap(&self, key: &Key, token: Token, entry: &[u8], ttl: Duration) -> impl Reply<bool> + use<> {
        let (name, ttl) = (self.names.of(key, Part::Value), ttl_argument(ttl));
        let operation = if self.dialect(key) == Dialect::PlainWithIfEq {
            let mut digits = itoa::Buffer::new();
            let words: [&[u8]; 7] =
                [b"SET", &name, entry, b"IFEQ", token.bytes(), b"PX", digits.format(ttl).as_bytes()];
            Commands::with_capacity(name.len() + entry.len() + 128).and(&words[..if ttl == 0 { 5 } else { 7 }]).into()
        } else {
            script!("swap"; grouped).call(&[name]).arg(token.bytes()).arg(entry).arg(ttl).moving(entry.len()).into()
        };
        self.call(key.as_bytes(), operation).map_ok(|answer: Value| matches!(answer, Value::Okay | Value::Int(1)))
    }

    fn store(
        &self,
        key: &Key,
        (part, token): (Part, Token),
        entry: Option<(&[u8], Ttls)>,
        writer: Writer,
    ) -> impl Reply<bool> + use<> {
        let add_arguments = |call: ScriptCall| {
            let call = call.arg(token.bytes()).arg(match writer {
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
        let parts = [Part::Value, Part::Backup, part, Part::Used, Part::Tenants];
        let operation = match writer {
            Writer::Put => self.marking(script, key, &parts, Part::Lag, add_arguments),
            Writer::Refresh => add_arguments(script.plain.call(&self.names_of(key, &parts))).into(),
            // A load replaces nothing that was in use, so the hidden tags stay.
            Writer::Load { .. } => add_arguments(script.plain.call(&self.names_of(key, &parts[..3]))).into(),
        };
        self.call(key.as_bytes(), operation)
    }

    fn release(&self, key: &Key, part: Part, token: Token, cooldown: Duration) -> impl Reply<()> + use<> {
        let call = script!("layout", "group", "release"; grouped).call(&[self.names.of(key, part)]);
        self.call(key.as_bytes(), call.arg(token.name()).arg(millis(cooldown)).into())
    }

    fn tag<'a>(&'a self, tag: &'a Key, ttl: Duration, creates: bool) -> impl Reply<TagReading> + 'a {
        let (ttl, offered) = (ttl_argument(ttl), creates.then(|| Token::new(0)));
        or_script(self.plain_tag(tag, ttl, offered), move || self.tag_by_script(tag, ttl, offered))
    }

    async fn discard(&self, key: &Key, write_id: u64) -> StoreResult<bool> {
        let names = [Part::Value, Part::Backup, Part::Used].map(|part| self.names.of(key, part));
        let call = script!("layout", "group", "discard"; grouped).call(&names);
        self.call(key.as_bytes(), call.arg(&write_id.to_be_bytes()[..]).into()).await
    }

    fn time(&self, key: &Key) -> u64 {
        self.topology.with_owner(self.slot(key), |node| node.time()).unwrap_or(0)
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
        Value::BulkString(token) => {
            let (token, is_on_hold) = without_hold_mark(token);
            return Ok(LockAttempt::Granted(Granted {
                token: Token::parse(&token).ok_or(StoreError::BadReply)?,
                is_on_hold,
            }));
        }
        obstacle => parse(obstacle)?,
    };
    match kind.as_str() {
        "found" => Ok(LockAttempt::Found(parse(detail)?)),
        "held" => Ok(LockAttempt::Held(Duration::from_millis(parse(detail)?))),
        "cooling" => Ok(LockAttempt::CoolingDown(Duration::from_millis(parse(detail)?))),
        _ => Err(StoreError::BadReply),
    }
}

/// A script adds `!` to the token of a lock or a tag that is on hold.
pub(super) fn without_hold_mark(mut token: Vec<u8>) -> (Vec<u8>, bool) {
    let is_on_hold = token.pop_if(|last| *last == b'!').is_some();
    (token, is_on_hold)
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
        let call = call.arg(lock.token.bytes()).arg(millis(lock.lease));
        let answer = self.topology.send(lock.key.as_bytes(), call.into(), Priority::Urgent).await;
        lock.conclude(answer.and_then(|answer| parse(answer.into_value())).map_err(Into::into));
    }
}
