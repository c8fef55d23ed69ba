//! `hot_ttl`: extending the TTL of keys that are hit often.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;

use crate::base::Tasks;
use crate::function::LONGEST;
use crate::key::Key;
use crate::observe::monitor::TopK;
use crate::store::{Store, TtlChange};

/// One hit in this many is counted.
const SAMPLE: u32 = 4;
const ROUND: Duration = Duration::from_millis(500);
/// Each round gives a hot key this long to live. So it expires within this time after it stops being hot.
const EXTENSION: Duration = Duration::from_secs(3);

pub(crate) struct HotKeys {
    /// This round's sampled hits, by key and `hot_ttl`.
    samples: Mutex<TopK<(String, Duration)>>,
    /// The hits a second that make a key hot.
    hot_rate: u32,
    store: Store,
    tasks: Tasks,
}

impl HotKeys {
    pub fn new(hot_rate: u32, store: Store, tasks: Tasks) -> Self {
        Self { samples: Mutex::default(), hot_rate, store, tasks }
    }

    #[inline]
    pub fn saw_hit(self: &Arc<Self>, key: &Key, hot_ttl: Duration) {
        if !hot_ttl.is_zero() && fastrand::u32(..).is_multiple_of(SAMPLE) {
            self.sample(key, hot_ttl.min(LONGEST));
        }
    }

    #[cold]
    fn sample(self: &Arc<Self>, key: &Key, hot_ttl: Duration) {
        let mut samples = self.samples.lock();
        let is_first = samples.is_empty();
        samples.add(&(key.as_str().to_owned(), hot_ttl));
        drop(samples);
        // A round starts with its first sample, so an idle cache has no timer.
        if is_first {
            let hot_keys = Arc::clone(self);
            self.tasks.spawn_background(async move {
                tokio::time::sleep(ROUND).await;
                hot_keys.end_round().await;
            });
        }
    }

    async fn end_round(&self) {
        let min_samples = (f64::from(self.hot_rate) * ROUND.as_secs_f64() / f64::from(SAMPLE)).ceil() as u64;
        let samples = std::mem::take(&mut *self.samples.lock());
        let hot = samples.items().filter(|&(_, samples)| samples >= min_samples);
        let extend = |((key, max_age), _): ((String, Duration), u64)| async move {
            self.store.change_ttl(&Key::verbatim(&key), TtlChange::Extend { ttl: EXTENSION, max_age }).await
        };
        join_all(hot.map(extend)).await;
    }
}
