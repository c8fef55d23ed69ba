//! Following PostgreSQL's logical stream, and evicting the tags of the rows that change. `docs/guide/following.md` says why it is
//! safe, and `session` shows the whole of it.
//!
//! ```text
//! replication -> pgoutput -> changes ==batch==> session -> evictions, and then the record
//! ```

mod address;
mod barrier;
mod catalog;
mod changes;
pub(crate) mod check;
mod connection_string;
mod control;
pub(crate) mod doctor;
mod ledger;
mod login;
pub(crate) mod migration;
mod pgoutput;
mod problem;
mod replication;
mod roster;
mod server;
mod session;
mod settings;
mod surroundings;
mod tls;
mod vendor;
mod watch;
mod wire;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::time::{Instant, sleep};

pub(crate) use self::address::PasswordProvider;
use self::control::Control;
pub(crate) use self::problem::FollowError;
use self::replication::Replication;
use self::server::Server;
use self::session::Start;
pub(crate) use self::settings::{FollowSettings, Source};
use crate::base::error::Error;
use crate::base::tasks::Tasks;
use crate::follow::record::{Reading, Record};
use crate::follow::status::FollowStatus;
use crate::invalidation::Invalidator;
use crate::store::{RecordPart, Store};

const LEAST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Some errors in the stream come again at the same place. After this many, the follower leaves that place behind.
const MAX_FAILED_REPLAYS: u8 = 3;
/// While the record is of another database. A name can lead to the wrong server for a while after a failover.
const COMPARE_INTERVAL: Duration = Duration::from_secs(10);
const OTHER_DATABASE: &str = "this prefix follows another database: give each database a `prefix` of its own";

/// One process's candidate for the slot.
pub(crate) struct Follower {
    pub source: Arc<Source>,
    pub store: Store,
    pub invalidator: Arc<Invalidator>,
    pub following: Arc<FollowStatus>,
}

/// Fails if the server can never be followed as it is set up. One that is out of reach is tried again later.
pub(crate) async fn check_server(source: &Source) -> Result<(), Error> {
    let check = async {
        let control = Control::connect(&source.primary).await?;
        let server = Server::of(&control, source).await?;
        server.require_fit(source, control.slot(source).await?.is_some())?;
        Replication::connect(source, &control.host).await?.close().await
    };
    match check.await {
        Err(refusal @ FollowError::Refused(_)) => Err(refusal.into()),
        _ => Ok(()),
    }
}

impl Follower {
    pub fn start(self, tasks: &Tasks) {
        let _ = self.following.barriers.set(barrier::start(Arc::clone(&self.source), tasks));
        self.following.start_polling();
        tasks.spawn_background(self.run());
    }

    async fn run(self) {
        let mut pause = LEAST_PAUSE;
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
            self.report(session::lead(&self, start, &has_had_beat).await.err());
            was_leader = self.following.is_leader.swap(false, Ordering::Relaxed);
            if has_had_beat.into_inner() {
                (pause, terms_without_beat) = (LEAST_PAUSE, 0);
            } else {
                pause = (pause * 2).min(LONGEST_PAUSE);
                terms_without_beat = terms_without_beat.saturating_add(was_leader.into());
            }
            sleep(pause.mul_f32(0.5 + fastrand::f32() / 2.0)).await;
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
                problem = self.ask_for_run().await.err();
                compared = problem.is_none().then(|| (record.source.clone(), Instant::now()));
            }
            let is_own = self.following.is_of_own_database(&record);
            // The last writer of the record was this process.
            if is_own && was_leader && !has_waited {
                break;
            }
            self.report((!is_own).then(|| problem.unwrap_or_else(|| FollowError::failed(OTHER_DATABASE))));
            has_waited = true;
            sleep(self.source.beat_interval() / 2).await;
        }
        has_waited
    }

    /// While another process has the slot but writes no record, one connection is enough to see when that ends.
    async fn wait_for_holder(&self, control: &Control) -> Result<(), FollowError> {
        while let Some(holder) = control.slot(&self.source).await?.and_then(|slot| slot.holder)
            && self.live_record().await.is_none()
        {
            self.report(control.why_slot_waits(holder).await?.map(FollowError::Failed));
            sleep(self.source.beat_interval() / 2).await;
        }
        Ok(())
    }

    /// The record, if a follower has written it within the last heartbeats.
    async fn live_record(&self) -> Option<Record> {
        let Reading { record, lag, .. } = Reading::of(&self.store.read_record(RecordPart::Head).await.ok()?)?;
        (self.store.is_shared() && lag < self.source.beat_interval() * 3 / 2).then_some(record)
    }

    async fn ask_for_run(&self) -> Result<(), FollowError> {
        let server = Server::of(&Control::connect(&self.source.primary).await?, &self.source).await?;
        *self.following.own_run.lock() = Some(server.run);
        Ok(())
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
