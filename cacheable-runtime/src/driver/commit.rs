//! The wait after a commit, which lets the writer read its own write.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::future::{join, join_all};
use tokio::time::{Instant, timeout_at};

use super::database::IS_OUTSIDE_TRANSACTION;
use super::statement::Written;
use super::{Database, Link};
use crate::follow::FollowStatus;
use crate::follow::postgres::{MESSAGE_PREFIX, RUN};
use crate::follow::status::Barrier;
use crate::state::{Cache, InvalidationsByCache};

const LONGEST_WAIT: Duration = Duration::from_millis(250);

/// It need not wait for a standby. It gives no row on a replica or in a transaction, where nothing has been committed.
static BARRIER: LazyLock<String> = LazyLock::new(|| {
    format!(
        "SELECT pg_current_xact_id(), {RUN}, pg_logical_emit_message(true, '{MESSAGE_PREFIX}', ''::text),
            set_config('synchronous_commit', 'local', true) WHERE NOT pg_is_in_recovery() AND {IS_OUTSIDE_TRANSACTION}"
    )
});

/// What a statement has committed, and the cache is yet to evict for. If it is dropped before [`wait`](Self::wait), this process
/// does without those entries until the follower has caught up.
#[derive(Default)]
#[must_use]
pub struct Evictions {
    /// Those of `#[cache_evict]` in the transaction.
    pub(super) repeats: InvalidationsByCache,
    followers: Vec<Arc<FollowStatus>>,
    written: Written,
    waits: bool,
    barrier: Option<Barrier>,
    deadline: Option<Instant>,
}

impl Evictions {
    pub(super) fn expect(&mut self, database: &Database, written: Written, waits: bool) {
        (self.written, self.waits) = (written.max(self.written), waits);
        if waits && written != Written::Nothing {
            let current = Cache::current();
            let current = current.as_ref().map(|cache| &cache.inner.following);
            self.followers = FollowStatus::concerned_by(&database.0.server.read(), current);
        }
    }

    pub(super) fn needs_barrier(&self) -> bool {
        self.followers.iter().any(|following| following.can_catch_up())
    }

    /// Any role may commit a message, so the process needs no `follow`.
    pub(super) async fn send_barrier(&mut self, link: &mut impl Link) {
        let Ok(Ok(rows)) = timeout_at(self.deadline(), link.rows(&BARRIER, &[])).await else { return };
        match rows.first().map(Vec::as_slice) {
            Some([Some(id), Some(run), ..]) => {
                self.barrier = id.parse::<u64>().ok().map(|id| Barrier { transaction: id as u32, run: run.clone() });
            }
            _ => self.followers.clear(),
        }
    }

    fn deadline(&mut self) -> Instant {
        *self.deadline.get_or_insert_with(|| Instant::now() + LONGEST_WAIT)
    }

    /// Waits until the entries are evicted, for 250 ms at most. However it ends, this process then serves nothing older.
    pub async fn wait(mut self) {
        if self.waits && !(self.repeats.is_empty() && self.followers.is_empty()) {
            Box::pin(self.evict()).await;
        }
    }

    /// Each of these futures sees to its own safety if it is dropped.
    async fn evict(&mut self) {
        let (deadline, repeats, followers) =
            (self.deadline(), std::mem::take(&mut self.repeats), std::mem::take(&mut self.followers));
        let delivered =
            repeats.into_iter().map(|(cache, list)| async move { cache.inner.invalidator.deliver(list).await });
        let caught_up = followers.iter().map(|following| following.caught_up(self.barrier.clone()));
        // Only a heartbeat shows that the follower has seen DDL.
        if self.written == Written::Catalog {
            followers.iter().for_each(|following| following.skip_entries_until_next_beat());
        }
        let _ = timeout_at(deadline, join(join_all(delivered), join_all(caught_up))).await;
    }
}

impl Drop for Evictions {
    fn drop(&mut self) {
        self.followers.iter().for_each(|following| following.skip_entries_until_next_beat());
        for (cache, list) in self.repeats.drain(..) {
            list.into_iter().for_each(|invalidation| cache.inner.invalidator.deliver_unawaited(invalidation));
        }
    }
}

crate::base::debug!(Evictions);
