//! One term as the leader. Any problem ends it, and the next begins where the record says.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep, timeout_at};

use super::changes::{Batch, Effect, Feed};
use super::control::Control;
use super::ledger::{Ledger, Moment};
use super::replication::Replication;
use super::roster::Roster;
use super::{Follower, Problem};
use crate::dependency::tag_of_row;
use crate::store::{Membership, pipelined};

/// How often the leader looks for new dependencies.
const TICK: Duration = Duration::from_millis(50);
/// Further behind than this, starting afresh is quicker than catching up.
const MAX_REPLAY_BYTES: u64 = 1 << 30;
const LONGEST_VISIBILITY_PAUSE: Duration = Duration::from_millis(20);
const ADMITS_AT_ONCE: usize = 1000;

#[derive(PartialEq)]
pub(super) enum Start {
    /// If that is possible.
    FromRecord,
    Afresh,
}

struct Session<'a> {
    follower: &'a Follower,
    control: Control,
    replicas: Vec<Control>,
    primary_run: String,
    ledger: Ledger,
    roster: Roster,
    feed: &'a Feed,
    acknowledged: &'a AtomicU64,
    has_had_beat: &'a AtomicBool,
    /// The heartbeat that is on its way: its content, and a moment before it was committed.
    beat: Option<(String, Moment)>,
    beats_sent: u64,
    next_beat_at: Instant,
}

/// Returns at once if another process has the slot.
pub(super) async fn lead(follower: &Follower, start: Start, has_had_beat: &AtomicBool) -> Result<(), Problem> {
    let source = &*follower.source;
    // 1. Take the slot. PostgreSQL gives it to one process at a time.
    let control = Control::connect(&source.primary).await?;
    let (server, slot) = (control.server(source).await?, control.slot(source).await?);
    *follower.following.own_run.lock() = Some(server.run.clone());
    if slot.as_ref().is_some_and(|slot| slot.holder.is_some()) {
        return Ok(());
    }
    let is_usable = slot.as_ref().is_some_and(|slot| !slot.is_lost);
    server.require_fit(source, is_usable)?;
    let identity = server.identity(source)?;
    let mut ledger = Ledger::open(&follower.store).await?;
    let replicas = try_join_all(source.replicas.iter().map(Control::connect)).await?;
    try_join_all(replicas.iter().map(|replica| replica.has_replayed(0, &server.run))).await?;
    let mut replication = Replication::connect(source).await?;
    let process = replication.introduce(source).await?;
    if !is_usable {
        if slot.is_some() {
            replication.drop_slot(source).await?;
        }
        replication.create_slot(source).await?;
    }

    // 2. Go on from the record if the slot still has all that came after it.
    let confirmed = control.slot(source).await?.map_or(u64::MAX, |slot| slot.confirmed);
    let Ledger { record, .. } = &ledger;
    let can_replay =
        (confirmed..).contains(&record.position) && server.position.saturating_sub(record.position) < MAX_REPLAY_BYTES;
    let is_fresh_start = start == Start::Afresh || record.source != identity || !can_replay;
    if is_fresh_start {
        ledger.start_afresh(identity, server.position.max(confirmed));
    }
    replication.start(source, ledger.record.position).await?;
    // This also proves that both connections have reached the same server.
    let slot = control.slot(source).await?;
    if !slot.is_some_and(|slot| slot.holder == Some(process) && slot.confirmed <= ledger.record.position) {
        return Err(Problem::failed("the slot changed while it was being opened, or the URL leads to a pooler"));
    }

    let (feed, acknowledged) = (Feed::default(), AtomicU64::new(0));
    let mut session = Session {
        follower,
        control,
        replicas,
        primary_run: server.run,
        roster: Roster::new(follower.store.clone(), &ledger.record.answers),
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
        tokio::try_join!(feed.fill(&mut replication.frames), session.run())
    };
    tokio::select! {
        Err(problem) = follow => Err(problem),
        problem = replication.status.keep_sending(&acknowledged) => Err(problem),
    }
}

impl Session<'_> {
    async fn run(&mut self) -> Result<Infallible, Problem> {
        let mut next_tick = Instant::now();
        loop {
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
    }

    async fn apply(&mut self, mut batch: Batch) -> Result<(), Problem> {
        // 3. Wait until a reader's query would see the commits. Before that, it would refill the entry with the old row.
        self.wait_until_visible(&batch).await?;
        // 4. Evict.
        let has_new_tokens = self.evict(&mut batch).await?;
        self.ledger.record.position = batch.end;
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

    async fn wait_until_visible(&mut self, batch: &Batch) -> Result<(), Problem> {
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

    async fn is_visible(&self, batch: &Batch) -> Result<bool, Problem> {
        let replayed =
            try_join_all(self.replicas.iter().map(|replica| replica.has_replayed(batch.end, &self.primary_run)));
        let (is_seen, replayed) = tokio::try_join!(self.control.sees(&batch.transactions), replayed)?;
        Ok(is_seen && !replayed.contains(&false))
    }

    /// True if a dependency has got a new token.
    async fn evict(&mut self, batch: &mut Batch) -> Result<bool, Problem> {
        let mut tags = Vec::new();
        let mut has_new_tokens = false;
        for (id, token, followed) in self.roster.with_tokens() {
            match batch.effects.remove(&id) {
                Some(Effect::Rows(rows)) => {
                    tags.extend(rows.keys().map(|values| tag_of_row(token, values)));
                    // Admits go first: after an eviction, a reader asks the filter.
                    let Some(filter) = &followed.filter else { continue };
                    let new =
                        rows.iter().filter(|(_, is_new)| **is_new).filter_map(|(values, _)| values.first()?.as_deref());
                    let mut members: Vec<&str> = new.flat_map(|text| [text, text.trim_end_matches(' ')]).collect();
                    members.dedup();
                    for chunk in members.chunks(ADMITS_AT_ONCE) {
                        let admits: Vec<_> =
                            chunk.iter().map(|member| filter.change(member, Membership::Add)).collect();
                        pipelined(try_join_all(admits)).await?;
                    }
                }
                Some(Effect::All) => {
                    followed.issue_token().await?;
                    has_new_tokens = true;
                }
                None => {}
            }
        }
        self.follower.invalidator.evict_rows(&tags).await?;
        Ok(has_new_tokens)
    }

    async fn send_beat(&mut self) -> Result<(), Problem> {
        self.next_beat_at = Instant::now() + self.follower.source.beat_interval();
        let (content, moment) = (crate::random::token(), self.ledger.now().await?);
        self.control.emit(&content).await?;
        self.beats_sent += 1;
        self.beat = Some((content, moment));
        Ok(())
    }

    async fn take_up_requests(&mut self) -> Result<(), Problem> {
        if self.roster.read_requests().await? {
            self.look().await?;
            self.record().await?;
        } else if self.roster.waits_for_writers() {
            self.advance().await?;
        }
        Ok(())
    }

    async fn check_server(&mut self) -> Result<(), Problem> {
        let source = &self.follower.source;
        let (server, slot) = tokio::try_join!(self.control.server(source), self.control.slot(source))?;
        server.require_fit(source, true)?;
        self.ledger.record.retained_bytes = slot.map_or(0, |slot| slot.retained_bytes);
        if server.identity(source)? == self.ledger.record.source {
            Ok(())
        } else {
            Err(Problem::failed("the publication was replaced"))
        }
    }

    async fn look(&mut self) -> Result<(), Problem> {
        let plan = self.roster.look(&self.control, &self.follower.source).await?;
        *self.feed.plan.lock() = Arc::new(plan);
        self.advance().await
    }

    async fn advance(&mut self) -> Result<(), Problem> {
        let arrived = self.beats_sent - u64::from(self.beat.is_some());
        self.roster.advance(&self.control, arrived, self.beats_sent + 1).await
    }

    async fn record(&mut self) -> Result<(), Problem> {
        self.ledger.record.answers = self.roster.answers();
        self.ledger.write().await?;
        self.acknowledged.store(self.ledger.record.acknowledged, Ordering::Relaxed);
        Ok(())
    }
}
