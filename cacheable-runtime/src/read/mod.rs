//! The read path.
//!
//! ```text
//! key -> local tier -> Redis read -> flight -> filter -> lock -> slot -> body -> store
//!        '-glance-'    '- find -'    '------ contend -------'   slots    '-- load --'
//! ```
//!
//! `call` and `batch` are the typed edges that generated code uses. Everything between them works on a
//! [`Lookup`], with the value's type erased.

mod audit;
mod batch;
mod call;
mod contend;
mod find;
mod glance;
mod load;
mod many;
mod slots;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::Instant;

pub use self::call::{Begun, Looked};
use self::contend::{Step, Waited};
use self::load::Right;
use self::slots::{Need, Slots};
use crate::clock::{Moment, Tick};
use crate::codec::Stored;
use crate::context::Context;
use crate::error::Overloaded;
use crate::local::{Lane, Leader, TagCells};
use crate::observe::Count;
use crate::redis::{Failure, Outcome, Redis, Wake};
use crate::subject::Subject;

/// One call's way from a local miss to an answer, or to the right to run the body. Large parts that only a
/// miss needs are boxed, since each Redis hit makes one of these.
struct Lookup {
    /// Declared before `leader`, so that the lock's release is queued before a follower asks for it.
    right: Right,
    leader: Option<Box<Leader>>,
    subject: Subject,
    context: Context,
    tier: Tier,
    began: (Tick, Moment),
    /// The function can answer `None`.
    is_optional: bool,
    /// It has an `on_overload`.
    sheds: bool,
    is_audited: bool,
    /// The filter's name and the member, until the filter has been asked.
    member: Option<(&'static str, String)>,
    /// The reload queue's name and the loader's argument.
    queue: Option<(&'static str, Vec<u8>)>,
    /// A backup or an entry that is due for a refresh: the answer while someone else reloads.
    old: Option<Stored>,
    is_old_a_backup: bool,
    has_loaded_from_backup: bool,
    /// Identifies the primary that was seen and not taken, so that looking again finds only a newer one.
    passed_over: Vec<u8>,
    /// The write id of a primary that was refused once, on tags that may have been older than it.
    doubted: Option<u64>,
    tag_cells: TagCells,
    lane: Lane,
    /// Loads that this call waited for and saw fail.
    failures: u8,
    waiting_since: Option<Instant>,
    wake: Option<Box<Wake>>,
    /// Set while the body runs.
    load_began: Option<(Tick, Moment, Instant)>,
}

/// Where a call looks for its entry.
#[derive(Clone, Copy, PartialEq)]
enum Tier {
    Redis,
    /// An in-memory cache, or the stand-in for a Redis that is cut off.
    Local,
    /// Redis failed this call but is not cut off. Evictions go on there, so nothing may stand in for it.
    Neither,
}

enum Found {
    Answer(Stored),
    Load(Box<Lookup>, Slots),
    Shed(Overloaded),
}

impl Lookup {
    fn new(subject: Subject, context: Context, is_optional: bool, is_audited: bool) -> Box<Self> {
        let state = subject.state();
        Box::new(Self {
            tier: if state.redis.is_some() { Tier::Redis } else { Tier::Local },
            began: (state.local.sequence.current(), state.local.clock.now()),
            is_audited: is_audited && context.errand.is_none(),
            right: Right::None,
            leader: None,
            sheds: false,
            member: None,
            queue: None,
            old: None,
            is_old_a_backup: false,
            has_loaded_from_backup: false,
            passed_over: Vec::new(),
            doubted: None,
            tag_cells: TagCells::default(),
            lane: Lane::Main,
            failures: 0,
            waiting_since: None,
            wake: None,
            load_began: None,
            subject,
            context,
            is_optional,
        })
    }

    /// Boxed, so that a hit does not pay for the room that a miss needs.
    fn miss(self: Box<Self>) -> BoxFuture<'static, Found> {
        Box::pin(self.settle())
    }

    async fn settle(mut self: Box<Self>) -> Found {
        loop {
            let obstacle = match self.contend().await {
                Step::Answer(value) => return Found::Answer(value),
                Step::Load => break,
                Step::Blocked(obstacle) => obstacle,
            };
            match self.wait(obstacle).await {
                Waited::Answer(value) => return Found::Answer(value),
                Waited::TryAgain => {}
                Waited::TooLong if self.sheds => return Found::Shed(self.shed()),
                Waited::TooLong => self.give_up_waiting(),
            }
        }
        let need = Need { is_unlocked: self.is_unlocked(), can_do_without: self.can_serve_old() };
        match (self.take_slots(need).await, self.can_serve_old()) {
            (Some(slots), _) => Found::Load(self, slots),
            (None, true) => Found::Answer(self.serve_old()),
            (None, false) => Found::Shed(self.shed()),
        }
    }

    /// Lent, because threads would contend for its reference count.
    fn redis(&self) -> Outcome<&Arc<Redis>> {
        self.subject.state().redis.as_ref().filter(|_| self.tier == Tier::Redis).ok_or(Failure::CutOff)
    }

    /// Goes on without Redis for the rest of the call, which thus waits for it no more.
    fn lose_redis(&mut self, failure: &Failure) {
        let is_reachable = |redis: &Arc<Redis>| redis.is_reachable(redis.slot(&self.subject.key));
        let is_cut_off = *failure == Failure::CutOff || !self.redis().is_ok_and(is_reachable);
        // A change of primary also cuts calls off, though the next one reaches Redis.
        let has_outage = || self.subject.state().redis.as_ref().is_some_and(|redis| redis.has_outage());
        self.tier = if is_cut_off && has_outage() { Tier::Local } else { Tier::Neither };
        self.wake = None;
    }

    /// When the call's `wait` runs out. It starts to count when this is first asked.
    fn deadline(&mut self) -> Instant {
        let wait = self.subject.policy.wait.min(Duration::from_secs(365 * 24 * 3600));
        *self.waiting_since.get_or_insert_with(Instant::now) + wait
    }

    fn count_hit(&self, detail: Option<Count>) {
        let (subject, function) = (&self.subject, self.subject.function());
        function.count(Count::Hits);
        detail.inspect(|&detail| function.count(detail));
        subject.state().saw_hit(&subject.key, &subject.policy);
    }

    fn count_miss(&self, count: Count) {
        self.subject.count(count);
        if self.context.errand.is_none() {
            self.subject.state().watch.saw_miss(&self.subject.key, self.context.caller.as_deref());
        }
    }

    fn serve_old(&mut self) -> Stored {
        self.count_hit((!matches!(self.right, Right::Audit { .. })).then_some(Count::Old));
        self.take_old().flatten()
    }

    fn take_old(&self) -> Option<Stored> {
        if self.is_old_a_backup {
            self.context.note_backup();
        }
        self.old.clone()
    }

    fn shed(&self) -> Overloaded {
        self.count_miss(Count::Shed);
        Overloaded { function: self.subject.site.name(), waited: self.subject.policy.wait }
    }
}
