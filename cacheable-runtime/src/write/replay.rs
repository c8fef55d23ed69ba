//! Delivering what is owed, by a task that exists only while something is.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use super::deliver::CHUNK;
use crate::backlog::Change;
use crate::clock::Moment;
use crate::error::Error;
use crate::redis::Redis;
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
        self.replay_clears(redis).await;
        let debts = self.backlog.debts(|change| match change {
            Change::Remove(_, key) => redis.is_reachable(redis.slot(key)),
            Change::ClearSlot(_) => false,
            Change::Admit { .. } | Change::DistrustFilter(_) => true,
        });
        for debts in debts.chunks(CHUNK) {
            let outcomes = join_all(debts.iter().map(|(change, _)| self.send(redis, change)).collect::<Vec<_>>()).await;
            for ((change, serial), _) in debts.iter().zip(outcomes).filter(|(_, outcome)| outcome.is_ok()) {
                self.apply_locally(change);
                self.backlog.settle(change, *serial);
            }
        }
    }

    async fn replay_clears(&self, redis: &Redis) {
        let debts = self.backlog.debts(|change| matches!(change, Change::ClearSlot(slot) if redis.is_reachable(*slot)));
        let slot = |change: &Change| if let Change::ClearSlot(slot) = change { Some(*slot) } else { None };
        let slots: Vec<u16> = debts.iter().filter_map(|(change, _)| slot(change)).collect();
        if slots.is_empty() {
            return;
        }
        let cleared: foldhash::HashSet<u16> = redis.clear(&slots).await.into_iter().collect();
        if !cleared.is_empty() {
            tracing::warn!("evictions were lost while Redis was away, so the prefix was cleared");
            self.local.clear();
        }
        for (change, serial) in
            debts.iter().filter(|(change, _)| slot(change).is_some_and(|slot| cleared.contains(&slot)))
        {
            self.backlog.settle(change, *serial);
        }
    }

    pub(crate) async fn shut_down(self: &Arc<Self>) -> Result<(), Error> {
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
        if undelivered.is_empty() { Ok(()) } else { Err(Error::with_undelivered(undelivered)) }
    }
}
