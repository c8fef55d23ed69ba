//! One term as the leader. Any problem ends it, and the next begins where the record says.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep, timeout_at};

use super::batch::{Batch, Effect, Feed};
use super::record_writer::{Moment, RecordWriter};
use super::roster::Roster;
use super::{FollowError, FollowResult, Follower};
use crate::follow::record::Servers;
use crate::follow::source::{ChangeSource, ChangeStream};
use crate::key::tag_of_row;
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

struct Term<'a, S: ChangeSource> {
    follower: &'a Follower<S>,
    source: S,
    writer: RecordWriter,
    roster: Roster,
    feed: &'a Feed,
    acknowledged: &'a AtomicU64,
    has_had_beat: &'a AtomicBool,
    /// The beat that is on its way: its content, and a moment before it was committed.
    beat: Option<(String, Moment)>,
    beats_sent: u64,
    next_beat_at: Instant,
}

/// Returns once another process has the stream, or the cache is shutting down.
pub(super) async fn lead<S: ChangeSource>(
    follower: &Follower<S>,
    start: Start,
    has_had_beat: &AtomicBool,
) -> FollowResult<()> {
    // 1. Take the stream. The database gives it to one process at a time.
    let mut source = follower.connect().await?;
    if follower.wait_for_other_leader(&source).await? {
        return Ok(());
    }
    let status = source.status().await?;
    let (mut writer, mut answers) = RecordWriter::open(&follower.store).await?;
    let _term = follower.following.term.lock().await;
    let (mut stream, oldest) = source.open_stream(&|reason| follower.report(Some(FollowError::Failed(reason)))).await?;

    // 2. Go on from the record if the stream still has all that came after it.
    let RecordWriter { record, .. } = &writer;
    let can_replay = oldest <= record.position && status.position.saturating_sub(record.position) < MAX_REPLAY_BYTES;
    let is_fresh_start = start == Start::Afresh || record.source != status.identity || !can_replay;
    if is_fresh_start {
        writer.start_afresh(status.identity, status.position.max(oldest));
        answers.by_name.clear();
    }
    writer.record.has_neighbours |= status.has_neighbours;
    let (feed, acknowledged) = (Feed::default(), AtomicU64::new(0));
    let mut term = Term {
        follower,
        source,
        roster: Roster::new(follower.store.clone(), answers.by_name),
        writer,
        feed: &feed,
        acknowledged: &acknowledged,
        has_had_beat,
        beat: None,
        beats_sent: 0,
        next_beat_at: Instant::now(),
    };
    term.roster.read_requests().await?;
    term.look().await?;
    term.source.start(&mut stream, term.writer.record.position).await?;
    term.record().await?;
    follower.following.is_leader.store(true, Ordering::Relaxed);
    tracing::info!(is_fresh_start, "this process follows the database");
    let ended = tokio::select! {
        // In a backlog, the stream uses up the task's budget, so it comes last.
        biased;
        stopped = term.run() => stopped,
        problem = stream.fill(&feed, &acknowledged) => Err(problem),
    };
    let closed = term.source.close(stream, ended.is_ok().then_some(term.writer.record.acknowledged)).await;
    ended.and(closed)
}

impl<S: ChangeSource> Term<'_, S> {
    /// Returns when the cache is shutting down.
    async fn run(&mut self) -> FollowResult<()> {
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
        self.writer.record.acknowledged = self.writer.record.position;
        self.record().await
    }

    async fn apply(&mut self, mut batch: Batch) -> FollowResult<()> {
        // 3. Wait until a reader's query would see the commits. Before that, it would refill the entry with the old row.
        self.wait_until_visible(&batch).await?;
        // 4. Evict.
        let has_new_tokens = self.evict(&mut batch).await?;
        let record = &mut self.writer.record;
        record.position = batch.end;
        for &transaction in &batch.transactions {
            if !record.has_reached(transaction) {
                record.newest_transaction = Some(transaction);
            }
        }
        // 5. When the beat is through, look for DDL. Then all is known of the time before it.
        if let Some((_, moment)) = self.beat.take_if(|(content, _)| batch.messages.contains(content.as_bytes())) {
            // Only now has each of these replicas all that was evicted before.
            self.writer.record.servers = self.check_server().await?;
            self.look().await?;
            self.writer.complete_until(moment);
            self.has_had_beat.store(true, Ordering::Relaxed);
            *self.follower.following.problem.lock() = None;
        }
        // 6. Tell the readers. Only a beat, `caught_up` or a new token needs that.
        if has_new_tokens || !batch.messages.is_empty() { self.record().await } else { Ok(()) }
    }

    async fn wait_until_visible(&mut self, batch: &Batch) -> FollowResult<()> {
        let mut pause = Duration::ZERO;
        let mut checked_at = Instant::now();
        while !self.source.is_visible(batch).await? {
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

    /// True if a dependency has got a new token.
    async fn evict(&mut self, batch: &mut Batch) -> FollowResult<bool> {
        let mut tags = Vec::new();
        let mut has_new_tokens = false;
        for (token, followed) in self.roster.with_tokens() {
            let Some(effect) = batch.effects.remove(&followed.id) else { continue };
            if followed.filter.is_none() {
                self.follower.following.counts.add_evictions(&followed.dependency, effect.tags().max(1));
            }
            match (effect, &followed.filter) {
                // Admits go first: after an eviction, a reader asks the filter.
                (Effect::Rows(rows), Some(filter)) if !followed.is_unhashed() => {
                    let new = rows.iter().filter_map(|values| values.first()?.as_deref());
                    let mut members: Vec<&str> = new.flat_map(|text| [text, text.trim_end_matches(' ')]).collect();
                    members.dedup();
                    for chunk in members.chunks(ADMITS_AT_ONCE) {
                        let admits: Vec<_> =
                            chunk.iter().map(|member| filter.change(member, Membership::Add)).collect();
                        pipelined(try_join_all(admits)).await?;
                    }
                }
                (Effect::Rows(rows), None) if !followed.is_unhashed() => {
                    tags.extend(
                        rows.iter().filter_map(|values| tag_of_row(token, &followed.dependency.columns, values)),
                    );
                }
                _ => {
                    followed.issue_token().await?;
                    has_new_tokens = true;
                }
            }
        }
        self.follower.invalidator.evict_rows(&tags).await?;
        Ok(has_new_tokens)
    }

    async fn send_beat(&mut self) -> FollowResult<()> {
        self.next_beat_at = Instant::now() + self.follower.beat_interval;
        let (content, moment) = (crate::base::random::token(), self.writer.now().await?);
        self.source.emit(&content).await?;
        self.beats_sent += 1;
        self.beat = Some((content, moment));
        Ok(())
    }

    async fn take_up_requests(&mut self) -> FollowResult<()> {
        if self.roster.read_requests().await? {
            self.look().await?;
        } else if self.roster.waits_for_writers() {
            self.advance().await?;
        }
        if self.roster.has_unrecorded_answers() { self.record().await } else { Ok(()) }
    }

    async fn check_server(&mut self) -> FollowResult<Servers> {
        let (status, record) = (self.source.status().await?, &mut self.writer.record);
        record.retained_bytes = status.retained_bytes;
        record.has_neighbours |= status.has_neighbours;
        if status.identity == record.source {
            Ok(status.servers)
        } else {
            Err(FollowError::failed("the publication was replaced"))
        }
    }

    async fn look(&mut self) -> FollowResult<()> {
        self.roster.look(&mut self.source).await?;
        // After a fresh start there is no such transaction yet, whatever the stamp is.
        if self.writer.record.published.0 != self.roster.published || self.writer.record.published.1 == 0 {
            self.writer.record.published = (self.roster.published, self.source.new_transaction_id().await?);
        }
        self.advance().await
    }

    async fn advance(&mut self) -> FollowResult<()> {
        let arrived = self.beats_sent - u64::from(self.beat.is_some());
        self.roster.advance(&self.source, self.writer.record.published.1, arrived, self.beats_sent + 1).await
    }

    async fn record(&mut self) -> FollowResult<()> {
        let mut answers = None;
        if self.roster.has_unrecorded_answers() {
            answers = Some(self.roster.take_answers(self.writer.now().await?.latest()));
        }
        self.writer.write(answers).await?;
        self.acknowledged.store(self.writer.record.acknowledged, Ordering::Relaxed);
        self.follower.following.note_written();
        Ok(())
    }
}
