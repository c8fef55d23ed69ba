//! Waiting until the follower has passed a moment, and doing without it if it does not get there.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::timeout;

use super::view::{Goal, View};
use super::{Barrier, FollowStatus};
use crate::base::{CoarseInstant, Error, ErrorKind};
use crate::key::table_tag;
use crate::store::Removal;

/// A follower that is further behind counts as down, whatever `max_lag` is.
const LONGEST_STALL: Duration = Duration::from_secs(5);

/// Dropping it before the goal is reached keeps this process from serving anything older.
struct Attempt<'a> {
    following: &'a FollowStatus,
    goal: Goal,
    /// The store's connections at that time.
    reached_with: Option<u32>,
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        let view = &mut *self.following.view.write();
        view.promised = Some(self.goal.clone().and(view.promised.take()));
        if self.reached_with != Some(view.connections) {
            self.following.owe(view, self.goal.clone());
        }
    }
}

impl FollowStatus {
    /// Waits until every commit before this call has been evicted, in the store and in this process. With a `barrier`, it is
    /// those before that.
    pub async fn caught_up(self: &Arc<Self>, barrier: Option<Barrier>) -> Result<(), Error> {
        if !self.can_have_follower() {
            return Err(Error::setting("caught_up", "an in-memory cache needs `follow`"));
        }
        self.start_polling();
        let goal = Goal { moment: self.config.clock.now(), barrier };
        let mut attempt = Attempt { following: self, goal, reached_with: None };
        let reached = timeout(self.config.max_lag + Duration::from_secs(1), self.reach(&mut attempt.goal)).await;
        let connections = reached.unwrap_or_else(|_| Err(self.why_behind())).map_err(|reason| {
            Error::new(ErrorKind::Unavailable, format_args!("the follower has not caught up: {reason}"))
        })?;
        // What this process holds goes by message. No message comes for a dependency that is between two tokens.
        let has_heard = self.store.wait_for_invalidations(self.config.redis_timeout).await;
        let view = self.view.read();
        let undecided = view.asked.iter().filter(|asked| !asked.is_decided());
        let unheard =
            if has_heard { undecided.filter_map(|asked| asked.last_token()).collect() } else { view.all_tokens() };
        drop(view);
        self.drop_local(&unheard);
        attempt.reached_with = Some(connections);
        Ok(())
    }

    async fn reach(&self, goal: &mut Goal) -> Result<u32, String> {
        if !self.store.is_any_reachable() {
            return Err("Redis is down".to_owned());
        } else if self.is_stalled(&self.view.read()) {
            return Err(self.why_behind());
        }
        if let Some(barriers) = self.barriers.get().filter(|_| goal.barrier.is_none()) {
            let (request, answer) = oneshot::channel();
            let barrier = async { barriers.send(request).await.ok().and(answer.await.ok()) };
            goal.barrier = Some(barrier.await.ok_or("the cache has shut down")??);
        }
        let has_passed = |view: &View| self.is_fresh(view) && view.has_passed(goal);
        self.wait_until(|view| has_passed(view) || self.is_stalled(view) || !self.store.is_any_reachable()).await;
        let view = self.view.read();
        if has_passed(&view) { Ok(view.connections) } else { Err(self.why_behind()) }
    }

    pub(super) fn owe(&self, view: &mut View, goal: Goal) {
        view.owed = Some(goal.and(view.owed.take()));
        self.summarize(view);
        self.drop_local(&view.all_tokens());
    }

    #[cfg(feature = "postgres")]
    pub fn can_catch_up(&self) -> bool {
        self.store.is_any_reachable() && !self.is_stalled(&self.view.read())
    }

    /// Whether waiting for the follower is of no use.
    fn is_stalled(&self, view: &View) -> bool {
        let now = self.config.clock.now();
        let is_starting =
            !view.has_polled || (self.has_working_follower() && now < self.created_at + self.config.max_lag);
        let is_behind = view.complete_at == CoarseInstant::PAST
            || now.since(view.complete_at) > LONGEST_STALL.min(self.config.max_lag / 2);
        is_behind && !is_starting
    }

    fn why_behind(&self) -> String {
        self.problem.lock().clone().unwrap_or_else(|| "it is behind, or none is running".to_owned())
    }

    /// Drops this process's copies, entries of degraded mode and shared answers under these tokens, and nothing else.
    pub(super) fn drop_local(&self, tokens: &[u64]) {
        tokens.iter().for_each(|&token| self.near.invalidate(&table_tag(token), Removal::Tag));
    }

    /// Waits for the heartbeat that passes the time of this call. False if that takes longer than `max_lag`.
    pub fn passing_now(self: &Arc<Self>) -> impl Future<Output = bool> + use<> {
        let (following, goal) = (Arc::clone(self), Goal { moment: self.config.clock.now(), barrier: None });
        async move {
            let has_passed = following.wait_until(|view| following.is_fresh(view) && view.has_passed(&goal));
            timeout(following.config.max_lag, has_passed).await.is_ok()
        }
    }
}
