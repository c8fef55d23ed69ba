//! The reader's side of following a database: asking for dependencies, and knowing how far the follower has got.
//!
//! It needs only the store, so the follower can be in another process.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use foldhash::HashMap;
use foldhash::fast::FixedState;
use parking_lot::{Mutex, RwLock};
use smallvec::SmallVec;
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::time::timeout;

use crate::dependency::{Dependency, FollowedFilter, Kind, Read, Record, State};
use crate::error::{Error, ErrorKind};
use crate::filter::Filters;
use crate::policy::Standing;
use crate::store::{Field, Store, TtlHash};
use crate::tasks::Tasks;
use crate::time::{Clock, CoarseInstant};
use crate::tuning::Tuning;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// While a caller waits for the follower.
const HURRIED_POLL_INTERVAL: Duration = Duration::from_millis(3);
/// How long the first calls of a function wait for the follower to take up its dependencies.
const FIRST_WAIT: Duration = Duration::from_secs(1);
/// The follower drops a dependency that no process has asked for in this time.
const REQUEST_TTL: Duration = Duration::from_secs(600);
const NO_FOLLOWER: &str = "no follower is running: call `Builder::follow`, or run `cacheable follow`";

/// A position in the WAL that is after every commit so far.
#[derive(Clone)]
#[cfg_attr(not(feature = "postgres"), allow(dead_code))]
pub(crate) struct Barrier {
    pub position: u64,
    /// Of the server. After a failover, a position can be lower than an earlier one.
    pub run: String,
}

pub(crate) type BarrierRequest = oneshot::Sender<Result<Barrier, String>>;
pub(crate) type Tokens = SmallVec<[u64; 4]>;

pub(crate) struct Following {
    view: RwLock<View>,
    /// Set if this process has a connection to the database.
    pub barriers: OnceLock<mpsc::Sender<BarrierRequest>>,
    /// Why this process's own follower last failed.
    pub problem: Mutex<Option<String>>,
    /// Of the database that `follow` names, when this process last asked.
    pub own_run: Mutex<Option<String>>,
    pub is_leader: AtomicBool,
    is_polling: AtomicBool,
    has_polled: watch::Sender<()>,
    waiting_callers: AtomicUsize,
    is_wanted: Notify,
    store: Store,
    filters: Arc<Filters>,
    max_lag: Duration,
    clock: Clock,
    tasks: Tasks,
}

/// What the last poll found.
#[derive(Default)]
struct View {
    /// For each function, by the address and the kinds of its `reads`: their places in `asked`.
    functions: HashMap<(usize, u64), Vec<usize>>,
    asked: Vec<Asked>,
    /// `None` while there is none that can be trusted.
    record: Option<Record>,
    /// Every commit before this has been evicted.
    complete_at: CoarseInstant,
    /// It has been within `max_lag` ever since.
    current_since: CoarseInstant,
    connections: u32,
    has_polled: bool,
}

struct Asked {
    dependency: Dependency,
    name: String,
    /// `None` while the record does not name it.
    state: Option<State>,
    last_token: Option<u64>,
    first_asked_at: CoarseInstant,
    requested_at: CoarseInstant,
}

pub(crate) struct Progress {
    pub lag: Duration,
    pub retained_bytes: u64,
}

/// Has the record read often for as long as it lives.
struct Hurry<'a>(&'a Following);

impl Drop for Hurry<'_> {
    fn drop(&mut self) {
        self.0.waiting_callers.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Asked {
    fn take_answer(&mut self, record: Option<&Record>) {
        self.state = record.and_then(|record| record.answers.get(&self.name)).map(|answer| answer.state.clone());
        match self.state {
            Some(State::Followed(token)) => self.last_token = Some(token),
            Some(State::Refused(_)) => self.last_token = None,
            Some(State::Starting) | None => {}
        }
    }

    fn is_decided(&self) -> bool {
        matches!(self.state, Some(State::Followed(_) | State::Refused(_)))
    }
}

/// For calls.
impl Following {
    pub fn new(store: Store, filters: Arc<Filters>, tuning: &Tuning, tasks: Tasks) -> Self {
        Self {
            view: RwLock::default(),
            barriers: OnceLock::new(),
            problem: Mutex::default(),
            own_run: Mutex::default(),
            is_leader: AtomicBool::new(false),
            is_polling: AtomicBool::new(false),
            has_polled: watch::Sender::default(),
            waiting_callers: AtomicUsize::new(0),
            is_wanted: Notify::new(),
            store,
            filters,
            max_lag: tuning.max_lag,
            clock: tuning.clock,
            tasks,
        }
    }

    /// `kinds` are those of all the columns, in order. The first call asks the follower for them.
    pub fn standing(self: &Arc<Self>, reads: &'static [Read], kinds: &[Kind]) -> (Standing, Tokens) {
        let view = self.view.read();
        let Some(places) = view.functions.get(&function_id(reads, kinds)) else {
            drop(view);
            self.ask(reads, kinds);
            return self.standing(reads, kinds);
        };
        let asked = places.iter().map(|&place| &view.asked[place]);
        let Some(tokens) = asked.clone().map(|asked| asked.last_token).collect() else {
            return (Standing::Unfollowed, Tokens::new());
        };
        let is_current = self.is_current(&view) && asked.clone().all(Asked::is_decided);
        (if is_current { Standing::Current { connections: view.connections } } else { Standing::Lapsed }, tokens)
    }

    /// Whether the follower has kept these tokens, and has been within `max_lag` since a call `began`.
    pub fn vouches_for(&self, tokens: &[u64], began: CoarseInstant) -> bool {
        if tokens.is_empty() {
            return true;
        }
        let view = self.view.read();
        let answers = view.record.iter().flat_map(|record| record.answers.values());
        let is_kept = |token: &u64| answers.clone().any(|answer| answer.state == State::Followed(*token));
        self.is_current(&view) && view.current_since <= began && tokens.iter().all(is_kept)
    }

    /// An entry can depend on `reads` that this process has never met. Gives the time by which the record has been read, or
    /// `None` if that was done before.
    pub async fn first_poll(self: &Arc<Self>) -> Option<CoarseInstant> {
        if self.view.read().has_polled {
            return None;
        }
        self.start_polling();
        self.wait_until(FIRST_WAIT, |view| view.has_polled).await.then(|| self.clock.now())
    }

    fn is_current(&self, view: &View) -> bool {
        view.record.is_some()
            && view.complete_at != CoarseInstant::PAST
            && self.clock.now() + CoarseInstant::LAG < view.complete_at + self.max_lag
            && view.connections == self.store.connections()
    }

    fn ask(self: &Arc<Self>, reads: &'static [Read], kinds: &[Kind]) {
        let mut unused_kinds = kinds.iter().copied();
        let view = &mut *self.view.write();
        let mut places = Vec::new();
        for read in reads {
            let filter = read.filter.and_then(|name| self.filters.get(name)).filter(|filter| !filter.is_custom());
            let dependency = Dependency {
                table: read.table_name(),
                columns: read.columns.iter().map(|&name| name.to_owned()).zip(&mut unused_kinds).collect(),
                filter: filter
                    .map(|filter| FollowedFilter { name: filter.name().to_owned(), is_bitmap: filter.is_bitmap() }),
            };
            let known = view.asked.iter().position(|asked| asked.dependency == dependency);
            places.push(known.unwrap_or(view.asked.len()));
            if known.is_none() {
                let asked = Asked {
                    name: dependency.name(),
                    dependency,
                    state: None,
                    last_token: None,
                    first_asked_at: self.clock.now(),
                    requested_at: CoarseInstant::PAST,
                };
                view.asked.push_mut(asked).take_answer(view.record.as_ref());
            }
        }
        view.functions.insert(function_id(reads, kinds), places);
        self.start_polling();
    }

    /// For a function that is not followed. A follower that runs is given a moment to take it up.
    pub async fn wait_for_answers(&self, reads: &'static [Read], kinds: &[Kind]) {
        let id = function_id(reads, kinds);
        let time_left = |view: &View| {
            let open = view.functions.get(&id)?.iter().map(|&place| &view.asked[place]).filter(|one| !one.is_decided());
            let may_come = !view.has_polled || self.is_current(view) || self.has_working_follower();
            let deadline = open.map(|asked| asked.first_asked_at + FIRST_WAIT).max().filter(|_| may_come)?;
            Some(deadline.since(self.clock.now())).filter(|left| !left.is_zero() && self.can_have_follower())
        };
        let limit = time_left(&self.view.read());
        if let Some(limit) = limit {
            self.wait_until(limit, |view| time_left(view).is_none()).await;
        }
    }

    pub fn why_unfollowed(&self, reads: &'static [Read], kinds: &[Kind]) -> Option<String> {
        let view = self.view.read();
        let mut asked = view.functions.get(&function_id(reads, kinds))?.iter().map(|&place| &view.asked[place]);
        let Asked { dependency, state, .. } = asked.find(|asked| asked.last_token.is_none())?;
        let reason = match state {
            Some(State::Refused(reason)) => reason.clone(),
            Some(_) => "the follower is waiting for older transactions that write to the table".to_owned(),
            None if self.is_current(&view) => "the follower has not taken it up yet".to_owned(),
            None => self.problem.lock().clone().unwrap_or_else(|| NO_FOLLOWER.to_owned()),
        };
        Some(format!("{dependency}: {reason}"))
    }

    /// Another service may follow its own database under this prefix. A process without `follow` cannot tell.
    pub fn is_of_own_database(&self, record: &Record) -> bool {
        let followed_run = record.source.rsplit_once(' ').map(|(run, _publication)| run);
        self.barriers.get().is_none() || self.own_run.lock().as_deref().is_some_and(|run| followed_run == Some(run))
    }

    fn has_working_follower(&self) -> bool {
        self.barriers.get().is_some() && self.problem.lock().is_none()
    }

    fn can_have_follower(&self) -> bool {
        self.store.is_shared() || self.barriers.get().is_some()
    }

    /// Waits until every commit before this call has been evicted from the store.
    pub async fn caught_up(self: &Arc<Self>) -> Result<(), Error> {
        let failed =
            |reason: &str| Error::new(ErrorKind::Unavailable, format_args!("the cache has not caught up: {reason}"));
        if !self.can_have_follower() {
            return Err(Error::setting("caught_up", "an in-memory cache needs `follow`"));
        }
        self.start_polling();
        let began = self.clock.now();
        let limit = self.max_lag + Duration::from_secs(1);
        let mut barrier = None;
        if let Some(barriers) = self.barriers.get() {
            let (request, answer) = oneshot::channel();
            let position = async { barriers.send(request).await.ok().and(answer.await.ok()) };
            let position = timeout(limit, position).await.ok().flatten().ok_or_else(|| failed("no answer"))?;
            barrier = Some(position.map_err(|reason| failed(&reason))?);
        }
        let has_passed = |view: &View| {
            let has_barrier = view.record.as_ref().zip(barrier.as_ref()).is_some_and(|(record, barrier)| {
                record.source.starts_with(&barrier.run) && record.position >= barrier.position
            });
            self.is_current(view) && (has_barrier || view.complete_at > began + CoarseInstant::LAG)
        };
        if self.wait_until(limit.saturating_sub(self.clock.now().since(began)), has_passed).await {
            return Ok(());
        }
        let problem = self.problem.lock().clone();
        Err(failed(problem.as_deref().unwrap_or("the follower is behind, or none is running")))
    }

    /// Whether a dependency that was followed is not followed just now.
    pub fn lacks_a_token(&self) -> bool {
        self.view.read().asked.iter().any(|asked| asked.last_token.is_some() && !asked.is_decided())
    }

    async fn wait_until(&self, limit: Duration, is_done: impl Fn(&View) -> bool) -> bool {
        self.waiting_callers.fetch_add(1, Ordering::Relaxed);
        let _hurry = Hurry(self);
        self.is_wanted.notify_one();
        timeout(limit, self.has_polled.subscribe().wait_for(|()| is_done(&self.view.read()))).await.is_ok()
    }

    /// `None` until a follower has been heard of.
    pub fn progress(&self) -> Option<Progress> {
        let view = self.view.read();
        let retained_bytes = view.record.as_ref().map_or(0, |record| record.retained_bytes);
        let lag = self.clock.now().since(view.complete_at);
        (view.complete_at != CoarseInstant::PAST).then_some(Progress { lag, retained_bytes })
    }
}

/// Polling, from the first call that needs it.
impl Following {
    pub fn start_polling(self: &Arc<Self>) {
        if !self.can_have_follower() || self.is_polling.swap(true, Ordering::Relaxed) {
            return;
        }
        let following = Arc::clone(self);
        self.tasks.spawn_background(async move {
            loop {
                following.poll().await;
                following.renew_requests().await;
                let is_hurried = following.waiting_callers.load(Ordering::Relaxed) > 0;
                let pause = if is_hurried { HURRIED_POLL_INTERVAL } else { POLL_INTERVAL };
                let _ = timeout(pause, following.is_wanted.notified()).await;
            }
        });
    }

    /// If the store does not answer, the last view stays until it is too old.
    async fn poll(&self) {
        let (sent_at, connections) = (self.clock.now(), self.store.connections());
        let found = self.store.read_record().await.map(|copies| Record::oldest_of(&copies));
        let found = found.map(|found| found.filter(|(record, _)| self.is_of_own_database(record)));
        let mut guard = self.view.write();
        let view = &mut *guard;
        view.has_polled = true;
        if let Ok(found) = found {
            if !self.is_current(view) {
                view.current_since = self.clock.now();
            }
            if let Some((_, lag)) = &found {
                view.complete_at = sent_at - *lag;
            }
            view.record = found.map(|(record, _)| record);
            view.connections = connections;
            view.asked.iter_mut().for_each(|asked| asked.take_answer(view.record.as_ref()));
        }
        drop(guard);
        self.has_polled.send_replace(());
    }

    async fn renew_requests(&self) {
        let now = self.clock.now();
        let take_if_due = |asked: &mut Asked| {
            // The store may have lost the request.
            let interval = if asked.state.is_some() { REQUEST_TTL / 10 } else { FIRST_WAIT / 2 };
            let is_due = asked.requested_at == CoarseInstant::PAST || now.since(asked.requested_at) >= interval;
            is_due.then(|| {
                asked.requested_at = now;
                asked.name.clone()
            })
        };
        let due: Vec<String> = self.view.write().asked.iter_mut().filter_map(take_if_due).collect();
        for name in due {
            let request = Field { name, ttl: REQUEST_TTL, text: "wanted".to_owned() };
            let _ = self.store.write_field(TtlHash::Dependencies, request).await;
        }
    }
}

fn function_id(reads: &'static [Read], kinds: &[Kind]) -> (usize, u64) {
    (reads.as_ptr().addr(), FixedState::with_seed(0).hash_one(kinds))
}
