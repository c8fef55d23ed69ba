//! Lifetimes that change after the store: `hot_ttl`, and an operator's `set_ttl`.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use crate::clock::Moment;
use crate::error::Error;
use crate::key::Key;
use crate::policy::{LONGEST, Policy};
use crate::state::State;

/// One hit in this many is looked at.
const SAMPLE: u32 = 4;
const ROUND: Duration = Duration::from_millis(500);
/// The life that a hot key is topped up to, and so how long it outlasts its heat.
const RESERVE: Duration = Duration::from_secs(3);

impl State {
    #[inline]
    pub(crate) fn saw_hit(self: &Arc<Self>, key: &Key, policy: &Policy) {
        self.watch.saw_hit(|| key);
        if !policy.hot_ttl.is_zero() && fastrand::u32(..).is_multiple_of(SAMPLE) {
            self.sample_for_longer_life(key, policy.hot_ttl.min(LONGEST));
        }
    }

    #[cold]
    fn sample_for_longer_life(self: &Arc<Self>, key: &Key, hot_ttl: Duration) {
        let mut candidates = self.hot_candidates.lock();
        let is_first = candidates.is_empty();
        candidates.add(&(key.as_str().to_owned(), hot_ttl));
        drop(candidates);
        // A round starts with its first sample, so an idle cache has no timer.
        if is_first {
            let state = Arc::downgrade(self);
            self.tasks.service(async move {
                tokio::time::sleep(ROUND).await;
                if let Some(state) = state.upgrade() {
                    state.lengthen_hot_lives().await;
                }
            });
        }
    }

    async fn lengthen_hot_lives(&self) {
        let least_samples = (f64::from(self.tuning.hot_rate) * ROUND.as_secs_f64() / f64::from(SAMPLE)).ceil() as u64;
        let hot =
            std::mem::take(&mut *self.hot_candidates.lock()).items().filter(|&(_, samples)| samples >= least_samples);
        join_all(
            hot.map(
                |((key, oldest), _)| async move { self.set_life(&Key::verbatim(&key), RESERVE, Some(oldest)).await },
            ),
        )
        .await;
    }

    /// Gives the entry `life` from now. With `oldest`, only lengthens a value's life, and not past that age.
    pub(crate) async fn set_life(&self, key: &Key, life: Duration, oldest: Option<Duration>) -> Result<bool, Error> {
        if let Some(redis) = &self.redis {
            let has_changed = redis.set_life(key, life, oldest).await;
            if oldest.is_none() {
                self.local.invalidate(key, false);
            }
            return Ok(has_changed?);
        }
        let now = self.local.clock.now();
        let change = self.local.update(key, |entry| {
            let original =
                entry.original.as_ref().filter(|original| now < original.expires_at && entry.tags.are_alive())?;
            let expires_at = (now + life).min(oldest.map_or(Moment::NEVER, |oldest| original.written_at + oldest));
            (oldest.is_none() || (entry.value.is_some() && expires_at > original.expires_at))
                .then(|| entry.set_expiry(expires_at))
        });
        Ok(change.is_some())
    }
}
