//! One term as the leader. Any problem ends it, and the next begins where the record says.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::address::Address;
use super::changes::{Batch, Effect, Feed};
use super::control::Control;
use super::ledger::{Moment, RecordWriter};
use super::replication::Replication;
use super::roster::Roster;
use super::server::Server;
use super::{FollowError, Follower};
use crate::key::row_tag::tag_of_row;
use crate::store::{Membership, pipelined};

/// How often the leader looks for new dependencies.
const TICK: Duration = Duration::from_millis(50);
/// Further behind than this, starting afresh is quicker than catching up.
const MAX_REPLAY_BYTES: u64 = 1 << 30;
const LONGEST_VISIBILITY_PAUSE: Duration = Duration::from_millis(20);
/// Creating a slot takes less than this unless it waits for a transaction.
const SLOT_PATIENCE: Duration = Duration::from_millis(500);
const LONGEST_SERVER_STOP: Duration = Duration::from_secs(30);
const ADMITS_AT_ONCE: usize = 1000;

#[derive(PartialEq)]
pub(super) enum Start {
    /// If that is possible.
    FromRecord,
    Afresh,
}

struct Term<'a> {
    follower: &'a Follower,
    control: Control,
    replicas: Vec<Control>,
    primary_run: String,
    ledger: RecordWriter,
    roster: Roster,
    feed: &'a Feed,
    acknowledged: &'a AtomicU64,
    has_had_beat: &'a AtomicBool,
    /// The heartbeat that is on its way: its content, and a moment before it was committed.
    beat: Option<(String, Moment)>,
    beats_sent: u64,
    next_beat_at: Instant,
}

/// Returns once another process has the slot, or the cache is shutting down.
pub(super) async fn lead(follower: &Follower, start: Start, has_had_beat: &AtomicBool) -> Result<(), FollowError> {
    let source = &*follower.source;
    // 1. Take the slot. PostgreSQL gives it to one process at a time.
    let control = Control::connect(&source.primary).await?;
    let (server, slot) = (Server::of(&control, source).await?, control.slot(source).await?);
    *follower.following.own_run.lock() = Some(server.run.clone());
    if slot.as_ref().is_some_and(|slot| slot.holder.is_some()) {
        return follower.wait_for_holder(&control).await;
    }
    let is_usable = slot.as_ref().is_some_and(|slot| !slot.is_lost);
    server.require_fit(source, slot.is_some())?;
    let identity = server.identity(source)?;
    let (mut ledger, mut answers) = RecordWriter::open(&follower.store).await?;
    let replicas = try_join_all(source.replicas.iter().map(Control::connect)).await?;
    try_join_all(replicas.iter().map(|replica| replica.has_replayed(0, &server.run))).await?;
    let _term = follower.following.term.lock().await;
    let mut replication = Replication::connect(source, &control.host).await?;
    let process = replication.process;
    if !is_usable {
        if slot.is_some() {
            replication.drop_slot(source).await?;
        }
        tokio::select! {
            created = replication.create_slot(source) => created?,
            Err(problem) = report_slot_wait(follower, &control, process) => return Err(problem),
        }
    }

    // 2. Go on from the record if the slot still has all that came after it.
    let confirmed = control.slot(source).await?.map_or(u64::MAX, |slot| slot.confirmed);
    let RecordWriter { record, .. } = &ledger;
    let can_replay =
        (confirmed..).contains(&record.position) && server.position.saturating_sub(record.position) < MAX_REPLAY_BYTES;
    let is_fresh_start = start == Start::Afresh || record.source != identity || !can_replay;
    if is_fresh_start {
        ledger.start_afresh(identity, server.position.max(confirmed));
        answers.by_name.clear();
    }
    replication.start(source, ledger.record.position).await?;
    // This also proves that both connections have reached the same server.
    let slot = control.slot(source).await?;
    if !slot.is_some_and(|slot| slot.holder == Some(process) && slot.confirmed <= ledger.record.position) {
        return Err(FollowError::failed("the slot changed while it was being opened, or the URL leads to a pooler"));
    }

    let (feed, acknowledged) = (Feed::default(), AtomicU64::new(0));
    let primary = Address { hosts: vec![control.host.clone()], ..source.primary.clone() };
    ledger.record.has_neighbours |= server.has_neighbours;
    let mut session = Term {
        follower,
        control,
        replicas,
        primary_run: server.run,
        roster: Roster::new(follower.store.clone(), answers.by_name),
        ledger,
        feed: &feed,
        acknowledged: &acknowledged,
        has_had_beat,
        beat: None,
        beats_sent: 0,
        next_beat_at: Instant::now(),
    };
    let follow = async {
        session.roster.read_requests().await?;
        session.look().await?;
        session.record().await?;
        follower.following.is_leader.store(true, Ordering::Relaxed);
        tracing::info!(slot = source.slot, is_fresh_start, "this process follows the database");
        tokio::select! {
            Err(problem) = feed.fill(&mut replication.frames) => Err(problem),
            stopped = session.run() => stopped,
        }
    };
    let ended = tokio::select! {
        ended = follow => ended,
        problem = replication.status.keep_sending(&acknowledged) => Err(problem),
    };

    // 7. `pg_upgrade` refuses a slot that has changes left to read. A server that restarts starts the follower afresh anyway.
    if ended.is_ok() {
        replication.status.send(acknowledged.into_inner()).await?;
        return replication.close().await;
    } else if session.control.is_closed() && matches!(Control::connect(&primary).await, Err(FollowError::NotRunning)) {
        let _ = timeout(LONGEST_SERVER_STOP, replication.confirm_the_rest()).await;
    }
    ended
}

async fn report_slot_wait(follower: &Follower, control: &Control, process: i32) -> Result<Infallible, FollowError> {
    loop {
        sleep(SLOT_PATIENCE).await;
        if let Some(reason) = control.why_slot_waits(process).await? {
            follower.report(Some(FollowError::Failed(reason)));
        }
    }
}

impl Term<'_> {
    /// Returns when the cache is shutting down.
    async fn run(&mut self) -> Result<(), FollowError> {
        let mut next_tick = Instant::now();
        while !self.follower.following.stop.is_cancelled() {
            if self.beat.is_none() && (self.next_beat_at <= Instant::now() || self.roster.waits_for_beat()) {
                self.send_beat().await?;
            }
            if let Ok(batch) = timeout_at(next_tick, self.feed.take()).await {
                self.apply(batch).await?;
            }
            if next_tick <= Instant::now() {
                next_tick = Instant::now() + TICK;
                self.take_up_requests().await?;
            }
        }
        self.send_beat().await?;
        while self.beat.is_some() {
            let batch = self.feed.take().await;
            self.apply(batch).await?;
        }
        self.ledger.record.acknowledged = self.ledger.record.position;
        self.record().await
    }

    async fn apply(&mut self, mut batch: Batch) -> Result<(), FollowError> {
        // 3. Wait until a reader's query would see the commits. Before that, it would refill the entry with the old row.
        self.wait_until_visible(&batch).await?;
        // 4. Evict.
        let has_new_tokens = self.evict(&mut batch).await?;
        let record = &mut self.ledger.record;
        record.position = batch.end;
        for &transaction in &batch.transactions {
            if !record.has_reached(transaction) {
                record.newest_transaction = Some(transaction);
            }
        }
        // 5. When the heartbeat is through, look for DDL. Then all is known of the time before it.
        if let Some((_, moment)) = self.beat.take_if(|(content, _)| batch.messages.contains(content.as_bytes())) {
            self.check_server().await?;
            self.look().await?;
            self.ledger.complete_until(moment);
            self.has_had_beat.store(true, Ordering::Relaxed);
            *self.follower.following.problem.lock() = None;
        }
        // 6. Tell the readers. Only a heartbeat, `caught_up` or a new token needs that.
        if has_new_tokens || !batch.messages.is_empty() { self.record().await } else { Ok(()) }
    }

    async fn wait_until_visible(&mut self, batch: &Batch) -> Result<(), FollowError> {
        let mut pause = Duration::ZERO;
        let mut checked_at = Instant::now();
        while !self.is_visible(batch).await? {
            // If the follower has become a synchronous standby, the commit is waiting for it.
            if checked_at.elapsed() > Duration::from_millis(250) {
                self.check_server().await?;
                checked_at = Instant::now();
            }
            if !pause.is_zero() {
                sleep(pause).await;
            }
            pause = (pause * 5 / 4 + Duration::from_micros(250)).min(LONGEST_VISIBILITY_PAUSE);
        }
        Ok(())
    }

    async fn is_visible(&self, batch: &Batch) -> Result<bool, FollowError> {
        let replayed =
            try_join_all(self.replicas.iter().map(|replica| replica.has_replayed(batch.end, &self.primary_run)));
        let (is_seen, replayed) = tokio::try_join!(self.control.sees(&batch.transactions), replayed)?;
        Ok(is_seen && !replayed.contains(&false))
    }

    /// True if a dependency has got a new token.
    async fn evict(&mut self, batch: &mut Batch) -> Result<bool, FollowError> {
        let mut tags = Vec::new();
        let mut has_new_tokens = false;
        for (token, followed) in self.roster.with_tokens() {
            match (batch.effects.remove(&followed.id), &followed.filter) {
                (None, _) => {}
                // Admits go first: after an eviction, a reader asks the filter.
                (Some(Effect::Rows(rows)), Some(filter)) if !followed.is_unhashed() => {
                    let new = rows.iter().filter_map(|values| values.first()?.as_deref());
                    let mut members: Vec<&str> = new.flat_map(|text| [text, text.trim_end_matches(' ')]).collect();
                    members.dedup();
                    for chunk in members.chunks(ADMITS_AT_ONCE) {
                        let admits: Vec<_> =
                            chunk.iter().map(|member| filter.change(member, Membership::Add)).collect();
                        pipelined(try_join_all(admits)).await?;
                    }
                }
                (Some(Effect::Rows(rows)), None) if !followed.is_unhashed() => {
                    tags.extend(
                        rows.iter().filter_map(|values| tag_of_row(token, &followed.dependency.columns, values)),
                    );
                }
                (Some(_), _) => {
                    followed.issue_token().await?;
                    has_new_tokens = true;
                }
            }
        }
        self.follower.invalidator.evict_rows(&tags).await?;
        Ok(has_new_tokens)
    }

    async fn send_beat(&mut self) -> Result<(), FollowError> {
        self.next_beat_at = Instant::now() + self.follower.source.beat_interval();
        let (content, moment) = (crate::base::random::token(), self.ledger.now().await?);
        self.control.emit(&content).await?;
        self.beats_sent += 1;
        self.beat = Some((content, moment));
        Ok(())
    }

    async fn take_up_requests(&mut self) -> Result<(), FollowError> {
        if self.roster.read_requests().await? {
            self.look().await?;
        } else if self.roster.waits_for_writers() {
            self.advance().await?;
        }
        if self.roster.has_unrecorded_answers() { self.record().await } else { Ok(()) }
    }

    async fn check_server(&mut self) -> Result<(), FollowError> {
        let source = &self.follower.source;
        let (server, slot) = tokio::try_join!(Server::of(&self.control, source), self.control.slot(source))?;
        server.require_fit(source, true)?;
        let record = &mut self.ledger.record;
        record.retained_bytes = slot.map_or(0, |slot| slot.retained_bytes);
        record.has_neighbours |= server.has_neighbours;
        if server.identity(source)? == record.source {
            Ok(())
        } else {
            Err(FollowError::failed("the publication was replaced"))
        }
    }

    async fn look(&mut self) -> Result<(), FollowError> {
        if let Some(plan) = self.roster.look(&self.control, &self.follower.source).await? {
            *self.feed.plan.lock() = Arc::new(plan);
        }
        if self.ledger.record.published.0 != self.roster.published() {
            self.ledger.record.published = (self.roster.published(), self.control.new_transaction_id().await?);
        }
        self.advance().await
    }

    async fn advance(&mut self) -> Result<(), FollowError> {
        let arrived = self.beats_sent - u64::from(self.beat.is_some());
        self.roster.advance(&self.control, self.ledger.record.published.1, arrived, self.beats_sent + 1).await
    }

    async fn record(&mut self) -> Result<(), FollowError> {
        let mut answers = None;
        if self.roster.has_unrecorded_answers() {
            answers = Some(self.roster.take_answers(self.ledger.now().await?.latest()));
        }
        self.ledger.write(answers).await?;
        self.acknowledged.store(self.ledger.record.acknowledged, Ordering::Relaxed);
        self.follower.following.note_written();
        Ok(())
    }
}
