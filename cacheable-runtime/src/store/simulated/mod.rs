//! A simulated store, in Tokio's time. A cache uses it through the same code in `remote` as it uses Redis.
//!
//! This file is one process's client. `server` does what Redis does, and `network` lies between the two.

mod network;
mod process;
mod register;
mod server;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::{Either, OptionFuture, join_all};
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use self::network::Link;
pub use self::network::{Network, Return, Snapshot};
pub use self::process::Process;
use self::server::{Message, SimulatedServer};
use super::check_in::{CheckIn, Primary, Receipt, Trust};
use super::heartbeat::{Continuity, Heartbeat, Subscription};
use super::held_locks::HeldLocks;
use super::remote::{Claim, Grant, Server};
use super::token::Token;
use super::types::{Reply, TagReading};
use super::waiters::Waiters;
use super::{
    Clearing, Field, Health, Listener, LockRequest, MemoryStore, Part, RecordCopy, RecordPart, Removal, SharedMap,
    StoreError, StoreResult, TtlChange, Writer,
};
use crate::base::{CoarseInstant, Tasks, millis};
use crate::config::{Config, Mode};
use crate::function::Ttls;
use crate::key::Key;
use crate::redis_client::{Fetched, Read};
use crate::table::Table;

const RESUBSCRIBE_PAUSE: Duration = Duration::from_millis(100);

trait Command<T>: FnOnce(&mut SimulatedServer, &Key) -> T + Send + 'static {}

impl<T, F: FnOnce(&mut SimulatedServer, &Key) -> T + Send + 'static> Command<T> for F {}

pub(crate) struct Simulated {
    process: Process,
    timeout: Duration,
    held_locks: HeldLocks,
    replica_lag: Duration,
    void_until: AtomicU64,
    has_reconnected: Arc<Notify>,
    pub(super) waiters: Arc<Waiters>,
    /// Filters and queues, which are not simulated.
    pub(super) memory: MemoryStore,
    tasks: Tasks,
}

impl Simulated {
    pub fn connect(process: &Process, config: &Config, tasks: &Tasks) -> Arc<Self> {
        let no_table = Arc::new(Table::new(0, config.clock, Default::default()));
        let store = Arc::new(Self {
            process: process.clone(),
            timeout: config.redis_timeout,
            held_locks: HeldLocks::new(config, tasks.clone()),
            replica_lag: config.replica_lag,
            void_until: AtomicU64::new(0),
            has_reconnected: process.change(|peer, _| Arc::clone(&peer.has_reconnected)),
            waiters: Arc::default(),
            memory: MemoryStore::new(no_table, config),
            tasks: tasks.clone(),
        });
        tasks.repeat(&store, |store| async move {
            let mut renewals = store.held_locks.take_due();
            // A hash map's order differs from run to run.
            renewals.sort_by(|one, other| (one.key.as_str(), one.lease).cmp(&(other.key.as_str(), other.lease)));
            for renewal in renewals {
                let (part, token, lease) = (renewal.part, renewal.token, renewal.lease);
                let answer = store.call(&renewal.key, move |server, key| server.renew(key, part, token, lease));
                store.tasks.spawn_background(async move { renewal.conclude(answer.await) });
            }
            Some(store.held_locks.watchdog_interval())
        });
        store
    }

    /// Sends a command to the key's server at once.
    fn call<T: Send + 'static, C: Command<T>>(&self, key: &Key, command: C) -> impl Reply<T> + use<T, C> {
        let (slot, key) = (self.slot(key), key.clone());
        self.call_slot(slot, move |server| command(server, &key))
    }

    fn call_slot<T: Send + 'static, C: FnOnce(&mut SimulatedServer) -> T + Send + 'static>(
        &self,
        slot: u16,
        command: C,
    ) -> impl Reply<T> + use<T, C> {
        let reply = timeout(self.timeout, self.process.send(slot.into(), command));
        async { reply.await.map_err(|_| StoreError::TimedOut)?.map_err(|_| StoreError::Unavailable)? }
    }

    /// The same for a command that only a trusted server may answer.
    fn call_reading<T: Send + 'static, C: Command<T>>(&self, key: &Key, command: C) -> impl Reply<T> + use<T, C> {
        if self.process.change(|peer, _| peer.links[usize::from(self.slot(key))].is_trusted()) {
            Either::Left(self.call(key, command))
        } else {
            Either::Right(std::future::ready(Err(StoreError::Unavailable)))
        }
    }

    /// The same for a command that also marks the key.
    fn call_marking<T: Send + 'static, C: Command<T>>(
        &self,
        key: &Key,
        mark: Part,
        command: C,
    ) -> impl Reply<T> + use<T, C> {
        let lag = self.replica_lag;
        self.call(key, move |server, key| {
            server.mark(key, mark, lag);
            command(server, key)
        })
    }

    pub async fn mark(&self, key: &Key, mark: Part) -> StoreResult<()> {
        if self.replica_lag.is_zero() { Ok(()) } else { self.call_marking(key, mark, |_, _| ()).await }
    }

    pub async fn marks(&self, key: &Key, mark: Part) -> StoreResult<Vec<Duration>> {
        self.call(key, move |server, key| server.marks(key, mark)).await
    }

    pub fn remove(&self, key: &Key, removal: Removal) -> impl Reply<()> + use<> {
        let is_plain = self.process.network.has_plain_commands && self.replica_lag.is_zero() && !removal.is_of_tag();
        let announce =
            move |server: &mut SimulatedServer, key: &Key| server.messages.push(Message::Removed(key.clone(), removal));
        let removed = self.call_marking(key, removal.lag_mark(), move |server, key| {
            server.unlink(key, removal.parts());
            if !is_plain {
                announce(server, key);
            }
        });
        let announced = is_plain.then(|| self.call(key, announce));
        async { removed.await.and(OptionFuture::from(announced).await.unwrap_or(Ok(()))) }
    }

    pub async fn hold(&self, key: &Key, part: Part, time: Duration) -> StoreResult<()> {
        self.call(key, move |server, key| server.hold(key, part, time)).await
    }

    pub async fn change_ttl(&self, key: &Key, change: TtlChange) -> StoreResult<bool> {
        self.call(key, move |server, key| server.change_ttl(key, change)).await
    }

    pub async fn clear(&self, slots: &[u16]) -> Clearing {
        let results = join_all(slots.iter().map(|&slot| self.call_slot(slot, SimulatedServer::clear))).await;
        Clearing::of(slots.iter().zip(results).filter_map(|(&slot, result)| result.ok().map(|()| slot)).collect())
    }

    pub async fn fleet_mode(&self) -> StoreResult<Mode> {
        self.call_slot(0, |server| server.fleet_mode).await
    }

    pub async fn set_fleet_mode(&self, mode: Mode) -> StoreResult<()> {
        self.call_slot(0, move |server| server.fleet_mode = mode).await
    }

    pub async fn read_map(&self, map: SharedMap, known: &str) -> StoreResult<Option<(String, Vec<Field>)>> {
        let known = known.to_owned();
        self.call_slot(0, move |server| server.maps[map as usize].read(&known)).await
    }

    pub async fn write_field(&self, map: SharedMap, field: Field) -> StoreResult<Option<bool>> {
        self.call_slot(0, move |server| server.maps[map as usize].write(field, map.capacity())).await
    }

    pub async fn exchange_record(
        &self,
        place: &str,
        part: RecordPart<'_>,
        change: Option<(&[u8], &[u8])>,
    ) -> StoreResult<(Vec<u8>, u64)> {
        let known = if let RecordPart::Changes(known) = part { Some(known.to_owned()) } else { None };
        let change = change.map(|(expected, new)| (expected.to_vec(), new.to_vec()));
        self.call_slot(place.parse().unwrap_or(0), move |server| {
            server.messages.extend(change.is_some().then(|| Message::Unlocked(Key::verbatim(RecordCopy::NEWS))));
            let change = change.as_ref().map(|(expected, new)| (&expected[..], &new[..]));
            (server.record.exchange(known.as_deref().map_or(RecordPart::Head, RecordPart::Changes), change), server.now)
        })
        .await
    }

    /// Each server has one slot.
    pub fn slot(&self, key: &Key) -> u16 {
        (usize::from(crc16::State::<crc16::XMODEM>::calculate(key.as_bytes())) % self.slot_count()) as u16
    }

    pub fn slot_count(&self) -> usize {
        self.process.network.server_count
    }

    pub fn is_reachable(&self, slot: u16) -> bool {
        self.process.reachable_servers().contains(&slot.into())
    }

    pub fn is_any_reachable(&self) -> bool {
        !self.process.reachable_servers().is_empty()
    }

    pub fn has_outage(&self) -> bool {
        self.process.change(|peer, now| peer.links.iter().any(|link| now < link.cut_until || link.is_in_doubt))
    }

    pub fn health(&self) -> Health {
        let is_subscribed = self.waiters.is_subscribed();
        let is_degraded = self.process.change(|peer, _| !peer.links.iter().all(Link::is_trusted));
        Health { is_degraded, is_subscribed, errors: 0, outages: self.process.outages() }
    }

    pub async fn subscribe(self: &Arc<Self>, listener: Weak<dyn Listener>) {
        let process = self.process.clone();
        let heartbeat = Heartbeat { listener, waiters: Arc::clone(&self.waiters), clock: process.clock() };
        self.tasks.spawn_background(async move {
            loop {
                process.subscribe(heartbeat.listener.clone(), Arc::clone(&heartbeat.waiters));
                let _ = heartbeat.run(&Echoes { process: &process, covered: Mutex::default() }).await;
                heartbeat.stop();
                sleep(RESUBSCRIBE_PAUSE).await;
            }
        });
        self.waiters.has_tried_subscribing.wait().await;
    }
}

/// Checking in. A primary's place is its number.
impl Simulated {
    pub fn connections(&self) -> u32 {
        self.process.change(|peer, _| peer.links.iter().map(|link| link.connection as u32).sum())
    }

    pub fn primaries(&self) -> Vec<Primary> {
        self.process.change(|peer, now| {
            let describe = |(server, link): (usize, &Link)| Primary {
                place: server.to_string(),
                connection: (link.cut_until <= now).then_some(link.connection),
                is_trusted: link.is_trusted(),
            };
            peer.links.iter().enumerate().map(describe).collect()
        })
    }

    pub fn primaries_changed(&self) -> &Notify {
        &self.has_reconnected
    }

    pub fn is_kept_by(&self, key: &Key, primary: &Primary) -> bool {
        self.slot(key) == slot_of(primary)
    }

    pub async fn check_in(&self, primary: &Primary, check_in: CheckIn) -> StoreResult<Receipt> {
        let (process, void_until) = (self.process.id, self.void_until());
        let command = move |server: &mut SimulatedServer| {
            server.register.check_in(process, check_in, void_until, server.run, server.now)
        };
        let receipt = self.call_slot(slot_of(primary), command).await?;
        self.void_until.fetch_max(receipt.void_until, Ordering::SeqCst);
        Ok(receipt)
    }

    pub fn set_trust(&self, primary: &Primary, trust: Trust) {
        self.process.change(|peer, _| {
            let link = &mut peer.links[usize::from(slot_of(primary))];
            let is_in_doubt = trust == Trust::InDoubt;
            link.trusted = if is_in_doubt { None } else { primary.connection };
            peer.outages += u64::from(is_in_doubt && !link.is_in_doubt);
            link.is_in_doubt = is_in_doubt;
        });
    }
}

fn slot_of(primary: &Primary) -> u16 {
    primary.place.parse().unwrap_or(0)
}

struct Echoes<'a> {
    process: &'a Process,
    covered: Mutex<SmallVec<[usize; 4]>>,
}

impl Subscription for Echoes<'_> {
    type Error = ();

    async fn cover_primaries(&self) -> Result<Continuity, ()> {
        let servers = Some(self.process.reachable_servers()).filter(|servers| !servers.is_empty()).ok_or(())?;
        let before = std::mem::replace(&mut *self.covered.lock(), servers.clone());
        Ok(if before == servers { Continuity::Unbroken } else { Continuity::New })
    }

    async fn heartbeat(&self) -> Result<(), ()> {
        let servers = self.covered.lock().clone();
        join_all(servers.into_iter().map(|server| self.process.echo(server))).await;
        Ok(())
    }

    async fn rest(&self) -> Result<(), ()> {
        self.covered.lock().clear();
        Ok(())
    }
}

impl Server for Simulated {
    fn get(&self, key: &Key, part: Part, tags: &[Key], _: usize) -> impl Reply<Read> + use<> {
        let tags = tags.to_vec();
        self.call_reading(key, move |server, key| {
            let get = |key: &Key, part: Part| server.get(key, part).cloned().map(Fetched::Own);
            let tags =
                tags.iter().map(Key::split_hidden).map(|(hidden, subject)| get(&subject, Part::of_tag(hidden).0));
            Read { value: get(key, part), tags: tags.collect() }
        })
    }

    fn claim(&self, key: &Key, token: Token, _: usize) -> Option<impl Reply<Claim> + use<>> {
        if !self.process.network.has_plain_commands {
            return None;
        }
        let lease = self.held_locks.lease;
        let occupant = self.call_reading(key, move |server, key| server.claim(key, token, lease));
        let is_clear = self.call_reading(key, |server, key| {
            [Part::Hold, Part::Lock, Part::Backup].iter().all(|&part| server.get(key, part).is_none())
        });
        Some(async { Ok(Claim { occupant: occupant.await?, is_clear: is_clear.await? }) })
    }

    fn lock(&self, key: &Key, offered: Token, request: LockRequest<'_>, _: usize) -> impl Reply<Grant> + use<> {
        let (lease, is_lease) = (self.held_locks.lease, matches!(request, LockRequest::Lease { .. }));
        let (rejected, flags) = (request.rejected().map(<[u8]>::to_vec), request.flags());
        self.call_reading(key, move |server, key| match is_lease {
            true => server.lease(key, offered, flags, lease),
            false => server.lock(key, offered, rejected.as_deref(), flags, lease),
        })
    }

    fn swap(&self, key: &Key, token: Token, entry: &[u8], ttl: Duration) -> impl Reply<bool> + use<> {
        let entry = entry.to_vec();
        self.call(key, move |server, key| server.swap(key, token, entry, ttl))
    }

    fn store(
        &self,
        key: &Key,
        lock: (Part, Token),
        entry: Option<(&[u8], Ttls)>,
        writer: Writer,
    ) -> impl Reply<bool> + use<> {
        let entry = entry.map(|(bytes, ttls)| (bytes.to_vec(), ttls));
        let lag = if writer == Writer::Put { self.replica_lag } else { Duration::ZERO };
        self.call(key, move |server, key| {
            server.mark(key, Part::Lag, lag);
            server.store(key, lock, entry, writer)
        })
    }

    fn release(&self, key: &Key, part: Part, token: Token, cooldown: Duration) -> impl Reply<()> + use<> {
        self.call(key, move |server, key| server.release(key, part, token, cooldown))
    }

    fn tag<'a>(&'a self, tag: &'a Key, ttl: Duration, creates: bool) -> impl Reply<TagReading> + 'a {
        let (hidden, subject) = tag.split_hidden();
        self.call_reading(&subject, move |server, subject| server.tag(subject, Part::of_tag(hidden), ttl, creates))
    }

    async fn discard(&self, key: &Key, write_id: u64) -> StoreResult<bool> {
        self.call(key, move |server, key| server.discard(key, write_id)).await
    }

    fn time(&self, _: &Key) -> u64 {
        self.process.change(|_, now| now.saturating_sub(fastrand::u64(..=millis(CoarseInstant::LAG))))
    }

    fn local_time_of(&self, _: &Key, millis: u64) -> CoarseInstant {
        self.process.network.local_time_of(millis)
    }

    fn is_sharded(&self) -> bool {
        self.slot_count() > 1
    }

    fn void_until(&self) -> u64 {
        self.void_until.load(Ordering::SeqCst)
    }

    fn held_locks(&self) -> &HeldLocks {
        &self.held_locks
    }
}
