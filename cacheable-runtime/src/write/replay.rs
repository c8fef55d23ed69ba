//! Delivering what is owed, by a task that exists only while something is.

use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use futures_util::future::join_all;

use super::group::{CHUNK, in_chunks, remove_together};
use crate::backlog::Change;
use crate::clock::Moment;
use crate::error::Error;
use crate::redis::{Outcome, Redis};
use crate::state::State;

const PAUSE: Duration = Duration::from_millis(20);
/// How long a shutdown goes on without getting anything delivered.
const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(2);

impl State {
    pub(super) fn start_replayer(self: &Arc<Self>) {
        if self.backlog.hire_replayer() {
            self.tasks.repeat(self, |state| async move {
                let started = Moment::now();
                state.replay(started).await;
                // Going through a long backlog for one dead shard must not take up a core.
                let pause = PAUSE + started.elapsed().min(Duration::from_millis(50)) * 8;
                (!state.backlog.dismiss_replayer()).then_some(pause)
            });
        }
    }

    async fn replay(self: &Arc<Self>, repeats_until: Moment) {
        let _ = self.deliver(self.backlog.take_repeats(repeats_until)).await;
        let Some(redis) = self.redis.as_ref().filter(|redis| redis.health().is_any_up) else { return };
        let cleared = self.replay_clears(redis).await;
        let debts = self.backlog.debts(|change| match change {
            Change::Remove(_, key) => redis.is_reachable(redis.slot(key)),
            Change::ClearSlot(_) => false,
            Change::Admit { .. } | Change::DistrustFilter(_) => true,
        });
        let (grouped, single): (Vec<_>, Vec<_>) =
            debts.into_iter().partition(|(change, _)| self.backlog.is_grouped(change));
        for debts in single.chunks(CHUNK) {
            let outcomes = join_all(debts.iter().map(|(change, _)| self.send(redis, change)).collect::<Vec<_>>()).await;
            for ((change, serial), _) in debts.iter().zip(outcomes).filter(|(_, outcome)| outcome.is_ok()) {
                self.apply_locally(change);
                self.backlog.settle(change, *serial);
            }
        }
        // While a node refuses what it is owed, removing the others again would only keep them from being cached.
        let trials = in_chunks(&grouped[..grouped.len().min(CHUNK)], |(change, _)| self.send(redis, change)).await;
        if !cleared.is_empty() || trials.iter().any(Result::is_ok) {
            let mut changes = self.backlog.grouped();
            if grouped.is_empty() {
                changes.retain(|change| change.removal().is_some_and(|(_, key)| !cleared.contains(&redis.slot(key))));
            }
            self.replay_groups(redis, &changes, grouped.into_iter().collect()).await;
        }
        self.backlog.release_groups(redis, &cleared);
    }

    async fn replay_groups(self: &Arc<Self>, redis: &Arc<Redis>, changes: &[Change], serials: HashMap<Change, u64>) {
        let outcomes: Vec<Outcome<()>> =
            remove_together(redis, &changes.iter().filter_map(Change::removal).collect::<Vec<_>>()).await;
        let failed: Vec<&Change> =
            changes.iter().zip(&outcomes).filter(|(_, outcome)| outcome.is_err()).map(|(change, _)| change).collect();
        self.owe(&failed, &[]);
        for (change, _) in changes.iter().zip(&outcomes).filter(|(_, outcome)| outcome.is_ok()) {
            self.apply_locally(change);
            if let Some(serial) = serials.get(change) {
                self.backlog.settle(change, *serial);
            }
        }
    }

    /// Gives the slots that it cleared. That also delivers the removals that were owed for them.
    async fn replay_clears(&self, redis: &Redis) -> HashSet<u16> {
        let clears =
            self.backlog.debts(|change| matches!(change, Change::ClearSlot(slot) if redis.is_reachable(*slot)));
        let slot = |change: &Change| match change {
            Change::ClearSlot(slot) => Some(*slot),
            Change::Remove(_, key) => Some(redis.slot(key)),
            _ => None,
        };
        let slots: Vec<u16> = clears.iter().filter_map(|(change, _)| slot(change)).collect();
        if slots.is_empty() {
            return HashSet::default();
        }
        let debts = self.backlog.debts(|_| true);
        let cleared: HashSet<u16> = redis.clear(&slots).await.into_iter().collect();
        if !cleared.is_empty() {
            tracing::warn!("evictions were lost while Redis was away, so the prefix was cleared");
            self.local.clear();
        }
        for (change, serial) in
            debts.iter().filter(|(change, _)| slot(change).is_some_and(|slot| cleared.contains(&slot)))
        {
            self.backlog.settle(change, *serial);
        }
        cleared
    }

    pub(crate) async fn shut_down(self: &Arc<Self>) -> Result<(), Error> {
        let unfinished = self.tasks.finish_writes(self.tuning.max_hold).await;
        if let Some(redis) = self.redis.as_ref().filter(|_| !self.tasks.is_stopped()) {
            redis.release_all();
            self.tasks.finish_chores(redis.timeout * 2).await;
            let (mut fewest, mut progress_at) = (usize::MAX, Moment::now());
            while progress_at.elapsed() < SHUTDOWN_PATIENCE {
                self.replay(Moment::NEVER).await;
                match self.backlog.len() {
                    0 => break,
                    owed if owed < fewest => (fewest, progress_at) = (owed, Moment::now()),
                    _ => tokio::time::sleep(PAUSE).await,
                }
            }
            self.local.set_heard_until(Moment::PAST);
        }
        self.tasks.stop();
        self.tasks.join().await;
        let mut undelivered: Vec<String> =
            self.backlog.debts(|_| true).iter().map(|(change, _)| change.to_string()).collect();
        undelivered.sort_unstable();
        undelivered.extend(std::iter::repeat_n("finish a detached write".to_owned(), unfinished));
        if undelivered.is_empty() { Ok(()) } else { Err(Error::with_undelivered(undelivered)) }
    }
}
