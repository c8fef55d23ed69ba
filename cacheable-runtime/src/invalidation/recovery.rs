//! Keeping evicted values from coming back when a server goes back in time, as after a failover or a restart from a snapshot.
//!
//! Each process checks in with each primary twice a second. If the server's register lacks its last check-in, the process
//! replays what it has evicted since the one before. Nobody reads from that server until every process has done so. If one
//! cannot, all older entries become misses.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::base::{AtomicInstant, Clock, Tasks, Throttle, millis};
use crate::config::Config;
use crate::invalidation::{Invalidation, Invalidator};
use crate::near::NearCache;
use crate::store::{CheckIn, CheckInPurpose, Primary, Receipt, Store, StoreError, StoreResult, Trust};

const INTERVAL: Duration = Duration::from_millis(500);
const INTERVAL_IN_DOUBT: Duration = Duration::from_millis(25);
/// How far a server may go back before all that it holds is void.
const LONGEST_REPLAY: Duration = Duration::from_secs(10);

pub(crate) struct Recovery {
    store: Store,
    invalidator: Arc<Invalidator>,
    near: Arc<NearCache>,
    /// `None` once the process has left the registers. It is locked for a whole round.
    standings: Mutex<Option<Vec<Standing>>>,
    /// The entries that a loss has cost are being loaded again until then.
    refills_until: AtomicInstant,
    refill_time: Duration,
    clock: Clock,
    warnings: Throttle,
}

/// What one primary's register last said.
struct Standing {
    place: String,
    /// `None` before the first check-in.
    era: Option<String>,
    server: String,
    connection: Option<u64>,
    /// The server has all that this process saw confirmed before this.
    position: u64,
    void_until: u64,
}

impl Recovery {
    pub fn new(store: Store, invalidator: Arc<Invalidator>, near: Arc<NearCache>, config: &Config) -> Self {
        Self {
            store,
            invalidator,
            near,
            standings: Mutex::new(Some(Vec::new())),
            refills_until: AtomicInstant::default(),
            refill_time: config.max_hold,
            clock: config.clock,
            warnings: Throttle::default(),
        }
    }

    /// Waits for the first round, since no read is answered before it.
    pub async fn start(self: &Arc<Self>, tasks: &Tasks) {
        let mut pause = self.round().await;
        let recovery = Arc::clone(self);
        tasks.spawn_background(async move {
            loop {
                let _ = timeout(pause, recovery.store.primaries_changed()).await;
                pause = recovery.round().await;
            }
        });
    }

    /// Whether the store has just lost data, so that loads must keep within `max_unlocked_loads`.
    pub fn is_refilling(&self) -> bool {
        self.clock.now() < self.refills_until.get()
    }

    /// After this, a failover does not wait for this process. Call it when the last eviction has been delivered.
    pub async fn leave(&self) {
        let (primaries, standings) = (self.store.primaries(), self.standings.lock().await.take().unwrap_or_default());
        let leave = async |primary: &Primary| {
            let standing = standings.iter().find(|standing| standing.place == primary.place)?;
            let check_in = standing.check_in(primary, self.invalidator.journal.position());
            self.store.check_in(primary, CheckIn { purpose: CheckInPurpose::Leave, ..check_in }).await.ok()
        };
        join_all(primaries.iter().filter(|primary| primary.connection.is_some()).map(&leave).collect::<Vec<_>>()).await;
    }

    /// Gives the time until the next one.
    async fn round(&self) -> Duration {
        let mut guard = self.standings.lock().await;
        let Some(standings) = guard.as_mut() else { return INTERVAL };
        let (primaries, journal) = (self.store.primaries(), &self.invalidator.journal);
        let mut known = std::mem::take(standings);
        for Primary { place, .. } in &primaries {
            let found = known.iter().position(|standing| standing.place == *place).map(|at| known.swap_remove(at));
            standings.push(found.unwrap_or_else(|| Standing::new(place, journal.position())));
        }
        let visits =
            primaries.iter().zip(standings.iter_mut()).map(|(primary, standing)| self.visit(primary, standing));
        join_all(visits.collect::<Vec<_>>()).await;
        // A primary that is away keeps the journal from moving on, however long that takes.
        if let Some(oldest) = standings.iter().map(|standing| standing.position).min() {
            journal.forget_until(oldest.saturating_sub(millis(LONGEST_REPLAY)));
        }
        let is_waiting = |primary: &Primary| primary.connection.is_some() && !primary.is_trusted;
        if self.store.primaries().iter().any(is_waiting) { INTERVAL_IN_DOUBT } else { INTERVAL }
    }

    async fn visit(&self, primary: &Primary, standing: &mut Standing) {
        if primary.connection.is_none() {
            return;
        }
        let position = self.invalidator.journal.position();
        match self.check_in(primary, standing, position).await {
            Ok(receipt) => {
                self.note_loss(&receipt, standing);
                let Receipt { era, server, void_until, .. } = receipt;
                let place = primary.place.clone();
                *standing =
                    Standing { place, era: Some(era), server, connection: primary.connection, position, void_until };
                self.store.set_trust(primary, if receipt.awaits_others { Trust::InDoubt } else { Trust::Trusted });
            }
            // Without a register, each process can only answer for its own evictions.
            Err(refusal @ (StoreError::Refused(_) | StoreError::BadReply)) => {
                if self.warnings.allows() {
                    tracing::warn!(%refusal, "the cache cannot check whether Redis has lost writes: run `cacheable doctor`");
                }
                if primary.is_trusted || self.replay(primary, self.invalidator.journal.since(None).0).await.is_ok() {
                    standing.position = position;
                    self.store.set_trust(primary, Trust::Trusted);
                }
            }
            Err(_) => {}
        }
    }

    /// Gives a receipt that is in step.
    async fn check_in(&self, primary: &Primary, standing: &Standing, position: u64) -> StoreResult<Receipt> {
        let receipt = self.store.check_in(primary, standing.check_in(primary, position)).await?;
        if receipt.is_in_step {
            return Ok(receipt);
        }
        let (journal, mut purpose) = (&self.invalidator.journal, CheckInPurpose::Stay);
        let (lost, is_complete) = journal.since(receipt.position);
        // The same run of a server has lost only the register, to a flush or for lack of memory.
        if receipt.position.is_some() || !standing.is_of_same_run(&receipt) {
            if primary.is_trusted {
                self.store.set_trust(primary, Trust::InDoubt);
            }
            self.replay(primary, lost).await?;
            self.near.clear();
            let is_new_era = standing.era.as_ref() != Some(&receipt.era);
            if !(is_complete || (is_new_era && receipt.is_void)) {
                purpose = CheckInPurpose::ReportLoss;
            }
        }
        // A transaction can be open for longer than the journal reaches back.
        if receipt.position.is_none() || !is_complete {
            self.replay(primary, journal.holds()).await?;
        }
        let receipt =
            self.store.check_in(primary, CheckIn { era: Some(receipt.era), expected: 0, position, purpose }).await?;
        if receipt.is_in_step { Ok(receipt) } else { Err(StoreError::Unavailable) }
    }

    async fn replay(&self, primary: &Primary, mut lost: Vec<Invalidation>) -> StoreResult<()> {
        lost.retain(|one| one.removal().is_none_or(|(_, key)| self.store.is_kept_by(key, primary)));
        // A refusal must not pass for the register's own.
        self.invalidator.replay(&lost).await.map_err(|_| StoreError::Unavailable)
    }

    fn note_loss(&self, receipt: &Receipt, before: &Standing) {
        let is_new_era = before.era.as_ref().is_some_and(|era| *era != receipt.era);
        let age = if receipt.void_until > before.void_until {
            Duration::from_millis(receipt.now.saturating_sub(receipt.void_until))
        } else if is_new_era && receipt.is_void && !before.is_of_same_run(receipt) {
            Duration::ZERO
        } else {
            return;
        };
        let Some(time_left) = self.refill_time.checked_sub(age) else { return };
        if !self.is_refilling() {
            tracing::warn!("Redis has lost data, so the entries from before are loaded again, a few at a time");
        }
        self.refills_until.raise(self.clock.now() + time_left);
        self.near.clear();
    }
}

impl Standing {
    fn new(place: &str, position: u64) -> Self {
        Self { place: place.to_owned(), era: None, server: String::new(), connection: None, position, void_until: 0 }
    }

    fn check_in(&self, primary: &Primary, position: u64) -> CheckIn {
        // A server that does not say who it is may be another one on each connection.
        let may_be_another = self.server.is_empty() && self.connection != primary.connection;
        let era = self.era.clone().map(|era| if may_be_another { String::new() } else { era });
        CheckIn { era, expected: self.position, position, purpose: CheckInPurpose::Stay }
    }

    fn is_of_same_run(&self, receipt: &Receipt) -> bool {
        !self.server.is_empty() && self.server == receipt.server
    }
}
