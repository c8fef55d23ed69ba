//! The process that reads the database's stream and evicts. This file is the election, and `term` shows all that the
//! elected one does. `docs/internals/following.md` says why it is safe.

mod barrier;
pub(super) mod batch;
mod error;
mod record_writer;
#[cfg_attr(not(feature = "postgres"), allow(dead_code))]
pub(super) mod roster;
mod term;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::time::{Instant, sleep};

pub use self::batch::{Batch, DependencyId, Feed};
pub use self::error::{FollowError, FollowResult};
use self::term::Start;
use crate::base::{Backoff, Tasks};
use crate::follow::record::{Reading, Record};
use crate::follow::source::ChangeSource;
use crate::follow::status::FollowStatus;
use crate::invalidation::Invalidator;
use crate::store::{RecordPart, Store};

/// Some errors in the stream come again at the same place. After this many, the follower leaves that place behind.
const MAX_FAILED_REPLAYS: u8 = 3;
/// While the record is of another database. A name can lead to the wrong server for a while after a failover.
const COMPARE_INTERVAL: Duration = Duration::from_secs(10);
const OTHER_DATABASE: &str = "this prefix follows another database: give each database a `prefix` of its own";

/// One process's candidate for the stream.
pub(crate) struct Follower<S: ChangeSource> {
    pub settings: Arc<S::Settings>,
    pub store: Store,
    pub invalidator: Arc<Invalidator>,
    pub following: Arc<FollowStatus>,
    pub beat_interval: Duration,
}

impl<S: ChangeSource> Follower<S> {
    pub fn start(self, tasks: &Tasks) {
        let _ = self.following.barriers.set(barrier::start::<S>(Arc::clone(&self.settings), tasks));
        self.following.start_polling();
        tasks.spawn_background(self.run());
    }

    async fn run(self) {
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));
        let mut was_leader = false;
        let mut terms_without_beat = 0_u8;
        loop {
            match self.following.stop.run_until_cancelled(self.stand_by(was_leader)).await {
                None => return,
                Some(true) => terms_without_beat = 0,
                Some(false) => {}
            }
            let start = if terms_without_beat < MAX_FAILED_REPLAYS { Start::FromRecord } else { Start::Afresh };
            let has_had_beat = AtomicBool::new(false);
            self.report(term::lead(&self, start, &has_had_beat).await.err());
            was_leader = self.following.is_leader.swap(false, Ordering::Relaxed);
            if has_had_beat.into_inner() {
                backoff.reset();
                terms_without_beat = 0;
            } else {
                terms_without_beat = terms_without_beat.saturating_add(was_leader.into());
            }
            sleep(backoff.next_pause()).await;
        }
    }

    /// Waits while another process follows, and holds no connection to the database meanwhile. True if it has waited.
    async fn stand_by(&self, was_leader: bool) -> bool {
        let mut has_waited = false;
        let mut compared: Option<(String, Instant)> = None;
        while let Some(record) = self.live_record().await {
            let mut problem = None;
            // The server may have restarted since this process last asked.
            compared.take_if(|(source, at)| *source != record.source || at.elapsed() > COMPARE_INTERVAL);
            if !self.following.is_of_own_database(&record) && compared.is_none() {
                problem = self.connect().await.err();
                compared = problem.is_none().then(|| (record.source.clone(), Instant::now()));
            }
            let is_own = self.following.is_of_own_database(&record);
            // The last writer of the record was this process.
            if is_own && was_leader && !has_waited {
                break;
            }
            self.report((!is_own).then(|| problem.unwrap_or_else(|| FollowError::failed(OTHER_DATABASE))));
            has_waited = true;
            sleep(self.beat_interval / 2).await;
        }
        has_waited
    }

    /// While another process has the stream but writes no record, one connection is enough to see when that ends. True if
    /// it has waited.
    async fn wait_for_other_leader(&self, source: &S) -> FollowResult<bool> {
        let mut has_waited = false;
        while let Some(reason) = source.other_leader().await? {
            has_waited = true;
            if self.live_record().await.is_some() {
                break;
            }
            self.report(reason.map(FollowError::Failed));
            sleep(self.beat_interval / 2).await;
        }
        Ok(has_waited)
    }

    /// The record, if a follower has written it within the last beats.
    async fn live_record(&self) -> Option<Record> {
        let Reading { record, lag, .. } = Reading::of(&self.store.read_record(RecordPart::Head).await.ok()?)?;
        (self.store.is_shared() && lag < self.beat_interval * 3 / 2).then_some(record)
    }

    /// Also learns which server it has reached.
    async fn connect(&self) -> FollowResult<S> {
        let source = S::connect(&self.settings).await?;
        let run = source.run().await?;
        *self.following.own_run.lock() = Some(run);
        Ok(source)
    }

    /// Logs a problem once, however often it returns.
    fn report(&self, problem: Option<FollowError>) {
        let reason = problem.as_ref().map(FollowError::to_string);
        let is_news = std::mem::replace(&mut *self.following.problem.lock(), reason.clone()) != reason;
        match (problem, reason) {
            (Some(FollowError::Refused(_)), Some(reason)) if is_news => {
                tracing::error!(?reason, "the database cannot be followed")
            }
            (_, Some(reason)) if is_news => tracing::warn!(?reason, "following the database was interrupted"),
            _ => {}
        }
    }
}
