//! The reader's side of following a database: asking for dependencies, and knowing how far the follower has got.
//!
//! It needs only the store, so the follower can be in another process.

mod catch_up;
mod counts;
#[cfg(feature = "postgres")]
pub(crate) mod derived;
pub(crate) mod set_up;
mod summary;
mod view;

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use foldhash::fast::FixedState;
use parking_lot::{Mutex, RwLock};
use smallvec::SmallVec;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use self::counts::CountsByDependency;
pub use self::counts::DependencyCounts;
use self::summary::Summary;
use self::view::{Asked, FunctionId, Item, View};
use crate::base::{CoarseInstant, Tasks};
use crate::config::Config;
use crate::filter::Filters;
use crate::follow::dependency::{Declaration, Dependency, FollowedFilter, Subject};
use crate::follow::record::{Answers, Reading, Record, State};
use crate::function::Coverage;
use crate::key::column::ValueType;
use crate::key::{ItemTokens, Key, tokens_in};
use crate::near::NearCache;
use crate::store::{Field, RecordCopy, RecordPart, SharedMap, Store};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// The follower drops a dependency that no process has asked for in this time.
const REQUEST_TTL: Duration = Duration::from_secs(600);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(60);
/// For a request that a running follower has not answered. The store may have lost it.
const REPEAT_INTERVAL: Duration = Duration::from_millis(500);
/// How long a shutdown waits for this process's follower to give up its slot.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);
const NO_FOLLOWER: &str = "no follower is running: call `Builder::follow`, or run `cacheable follow`";
const TOO_MANY: &str =
    "one prefix can follow 1,000 dependencies, and this is one more: use fewer, or a second `prefix`";
const TENANTS_IN_DOUBT: &str = "it is called in a namespace, and the server has another database in use, which could be \
    that tenant's: give each database a cache of its own, or set `tenants_share_database`";

/// A transaction that began after every commit so far.
#[derive(Clone)]
pub struct Barrier {
    pub transaction: u32,
    /// Of the server. After a failover, an id can be used again.
    pub run: String,
}

pub(crate) type BarrierRequest = oneshot::Sender<Result<Barrier, String>>;
pub(crate) type Tokens = SmallVec<[ItemTokens; 4]>;

/// One call of a function with `reads`.
#[derive(Clone, Copy)]
pub(crate) struct Asker<'a> {
    pub declaration: &'static Declaration,
    /// Those of all the columns, in order.
    pub types: &'a [ValueType],
    pub is_in_namespace: bool,
}

pub(crate) struct FollowStatus {
    view: RwLock<View>,
    summary: Summary,
    pub counts: CountsByDependency,
    /// Set if this process has a connection to the database.
    pub barriers: OnceLock<mpsc::Sender<BarrierRequest>>,
    /// Why this process's own follower last failed.
    pub problem: Mutex<Option<String>>,
    /// Of the database that `follow` names, when this process last asked.
    pub own_run: Mutex<Option<String>>,
    pub is_leader: AtomicBool,
    /// Asks this process's follower to stop.
    pub stop: CancellationToken,
    /// That follower holds it while it may have the slot.
    pub term: tokio::sync::Mutex<()>,
    is_polling: AtomicBool,
    has_polled: Notify,
    waiting_callers: AtomicUsize,
    is_wanted: Notify,
    store: Store,
    near: Arc<NearCache>,
    filters: Arc<Filters>,
    config: Config,
    created_at: CoarseInstant,
    tasks: Tasks,
}

pub(crate) struct Progress {
    pub lag: Duration,
    pub retained_bytes: u64,
}

/// Has the record read after each of its writes, for as long as it lives.
struct Hurry<'a>(&'a FollowStatus);

impl Drop for Hurry<'_> {
    fn drop(&mut self) {
        self.0.waiting_callers.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Asker<'_> {
    fn id(&self) -> FunctionId {
        (std::ptr::from_ref(self.declaration).addr(), FixedState::with_seed(0).hash_one(self.types))
    }
}

/// For calls.
impl FollowStatus {
    pub fn new(store: Store, near: Arc<NearCache>, filters: Arc<Filters>, config: &Config, tasks: Tasks) -> Self {
        Self {
            view: RwLock::default(),
            summary: Summary::default(),
            counts: CountsByDependency::default(),
            barriers: OnceLock::new(),
            problem: Mutex::default(),
            own_run: Mutex::default(),
            is_leader: AtomicBool::new(false),
            stop: CancellationToken::new(),
            term: tokio::sync::Mutex::default(),
            is_polling: AtomicBool::new(false),
            has_polled: Notify::new(),
            waiting_callers: AtomicUsize::new(0),
            is_wanted: Notify::new(),
            store,
            near,
            filters,
            config: config.clone(),
            created_at: config.clock.now(),
            tasks,
        }
    }

    /// The first call asks the follower for what the function reads.
    pub fn coverage(self: &Arc<Self>, asker: Asker<'_>) -> (Coverage, Tokens) {
        let view = self.view.read();
        let Some(items) = view.functions.get(&asker.id()) else {
            drop(view);
            self.ask(asker);
            return self.coverage(asker);
        };
        let tokens = items.iter().map(|item| view.tokens_of(item)).collect();
        let (Some(tokens), false) = (tokens, self.may_read_another_database(&view, asker)) else {
            return (Coverage::Unfollowed, Tokens::new());
        };
        let are_decided = items.iter().flat_map(Item::places).all(|place| view.asked[place].is_decided());
        let is_current = are_decided && self.is_current(&view);
        (if is_current { Coverage::Current { connections: view.connections } } else { Coverage::Lapsed }, tokens)
    }

    /// Nothing shows which database a body asks, and a database for each tenant is common.
    fn may_read_another_database(&self, view: &View, asker: Asker<'_>) -> bool {
        asker.is_in_namespace
            && !self.config.tenants_share_database
            && view.record.as_ref().is_some_and(|record| record.has_neighbours)
    }

    /// Whether the follower has kept these tokens, and has been within `max_lag` since a call `began`.
    pub fn vouches_for(&self, tokens: &[u64], began: CoarseInstant) -> bool {
        if tokens.is_empty() {
            return true;
        }
        let view = self.view.read();
        let is_valid = |token: &u64| {
            view.tokens.contains_key(token) && view.set_ups.get(token).is_none_or(|name| set_up::is_in_use(name))
        };
        self.is_current(&view) && view.current_since <= began && tokens.iter().all(is_valid)
    }

    /// For a hit. The follower would drop these tokens once the process that asked for them has gone.
    pub fn keep_asking_for(&self, tokens: &[u64], function: &'static str) {
        let names = |view: &View| tokens.iter().filter_map(|token| view.unasked.get(token).cloned()).collect();
        let unasked: Vec<String> = if tokens.is_empty() { Vec::new() } else { names(&self.view.read()) };
        for dependency in unasked.iter().filter_map(|name| Dependency::from_name(name)) {
            self.view.write().ask(dependency, function, self.config.clock.now());
        }
    }

    /// A result was not stored, because this tag was evicted while its body ran.
    pub fn count_refused_store(&self, tag: &Key) {
        let (tokens, view) = (tokens_in(std::slice::from_ref(tag)), self.view.read());
        let has_token = |asked: &&Asked| asked.last_token().is_some_and(|token| tokens.contains(&token));
        view.asked
            .iter()
            .find(has_token)
            .into_iter()
            .for_each(|asked| self.counts.add_refused_store(&asked.dependency));
    }

    /// For `replica_lag`: a new token is an eviction too. Gives the time from `since` until every replica has the cause of the
    /// first of these tags' tokens.
    pub fn lag_left(&self, tags: &[Key], since: CoarseInstant) -> Option<Duration> {
        if self.config.replica_lag.is_zero() {
            return None;
        }
        let (tokens, view) = (tokens_in(tags), self.view.read());
        let issued = tokens.iter().filter_map(|token| view.tokens.get(token)).filter(|&&at| at != CoarseInstant::PAST);
        issued.map(|&at| (at + self.config.replica_lag).since(since)).filter(|left| !left.is_zero()).min()
    }

    /// An entry can depend on `reads` that this process has never met. Gives the time by which the record has been read, or
    /// `None` if that was done before.
    pub async fn first_poll(self: &Arc<Self>) -> Option<CoarseInstant> {
        if self.view.read().has_polled {
            return None;
        }
        self.start_polling();
        timeout(self.config.first_wait, self.wait_until(|view| view.has_polled))
            .await
            .ok()
            .map(|()| self.config.clock.now())
    }

    fn is_current(&self, view: &View) -> bool {
        view.owed.is_none() && self.is_fresh(view)
    }

    fn is_fresh(&self, view: &View) -> bool {
        view.record.is_some()
            && view.complete_at != CoarseInstant::PAST
            && self.config.clock.now() + CoarseInstant::LAG < view.complete_at + self.config.max_lag
            && view.connections == self.store.connections()
    }

    fn ask(self: &Arc<Self>, asker: Asker<'_>) {
        let (function, now) = (asker.declaration.site.name(), self.config.clock.now());
        let mut unused_types = asker.types.iter();
        let view = &mut *self.view.write();
        let mut items = Vec::new();
        for read in asker.declaration.reads {
            let types: Vec<&ValueType> = unused_types.by_ref().take(read.columns.len()).collect();
            let rows = read.dependency(types.iter().map(|value| value.kind));
            let can_be_none = read.is_from_result || types.iter().any(|value| value.is_optional);
            let table = can_be_none.then(|| {
                // An update can move a row into the answer through any of the columns that are compared.
                let compared = read.columns.iter().filter(|_| !rows.selected.is_empty()).map(|&name| name.to_owned());
                let selected = rows.selected.iter().cloned().chain(compared).collect();
                Dependency { columns: Vec::new(), selected, ..rows.clone() }
            });
            let filter = read.filter.and_then(|name| self.filters.get(name)).filter(|filter| !filter.is_custom());
            let filter = filter.map(|filter| Dependency {
                filter: Some(FollowedFilter { name: filter.name().to_owned(), is_bitmap: filter.is_bitmap() }),
                selected: Vec::new(),
                ..rows.clone()
            });
            let mut ask = |dependency| view.ask(dependency, function, now);
            items.push(Item { rows: ask(rows), table: table.map(&mut ask), filter: filter.map(&mut ask) });
        }
        if asker.declaration.site.trusts().is_some() {
            items.push(Item { rows: view.ask(Dependency::of_routines(""), function, now), table: None, filter: None });
        }
        view.functions.insert(asker.id(), items);
        self.start_polling();
    }

    /// For a function that is not followed. A follower that runs is given a moment to take it up.
    pub async fn wait_for_answers(&self, asker: Asker<'_>) {
        let places: Vec<usize> = self.view.read().places_of(asker.id()).collect();
        self.wait_for_places(&places).await;
    }

    pub async fn wait_for_places(&self, places: &[usize]) {
        let time_left = |view: &View| {
            let asked = places.iter().map(|&place| &view.asked[place]);
            let open = asked.filter(|asked| !asked.is_decided() && !self.is_over_limit(view, asked));
            let may_come = !view.has_polled || self.is_fresh(view) || self.has_working_follower();
            let deadline =
                open.map(|asked| asked.first_asked_at + self.config.first_wait).max().filter(|_| may_come)?;
            Some(deadline.since(self.config.clock.now())).filter(|left| !left.is_zero() && self.can_have_follower())
        };
        let limit = time_left(&self.view.read());
        if let Some(limit) = limit {
            let _ = timeout(limit, self.wait_until(|view| time_left(view).is_none())).await;
        }
    }

    pub fn why_unfollowed(&self, asker: Asker<'_>) -> Option<String> {
        let view = self.view.read();
        let of_asked = view.places_of(asker.id()).find_map(|place| self.why_without_token(&view, &view.asked[place]));
        of_asked.or(self.may_read_another_database(&view, asker).then(|| TENANTS_IN_DOUBT.to_owned()))
    }

    /// One line for each dependency that has been asked for and is not followed.
    #[cfg(feature = "postgres")]
    pub fn all_unfollowed(&self) -> Vec<String> {
        let view = self.view.read();
        let line = |asked: &Asked| Some(format!("{} reads {}", asked.function, self.why_without_token(&view, asked)?));
        view.asked.iter().filter_map(line).collect()
    }

    fn why_without_token(&self, view: &View, asked: &Asked) -> Option<String> {
        let reason = match &asked.state {
            _ if asked.last_token().is_some() => return None,
            Some(State::Refused(reason) | State::Waiting(reason)) => reason.clone(),
            None if self.is_over_limit(view, asked) => TOO_MANY.to_owned(),
            _ if self.is_fresh(view) => "the follower has not taken it up yet".to_owned(),
            _ => self.problem.lock().clone().unwrap_or_else(|| NO_FOLLOWER.to_owned()),
        };
        // What keeps the routines from being followed is the same for all.
        let has_table = asked.dependency.subject != Subject::Routines;
        Some(if has_table { format!("{}: {reason}", asked.dependency) } else { reason })
    }

    fn is_over_limit(&self, view: &View, asked: &Asked) -> bool {
        asked.state.is_none()
            && asked.requested_at == CoarseInstant::PAST
            && self.config.clock.now() < view.is_full_until
    }

    /// Another service may follow its own database under this prefix. A process without `follow` cannot tell.
    pub fn is_of_own_database(&self, record: &Record) -> bool {
        self.barriers.get().is_none() || self.own_run.lock().as_deref() == Some(record.run())
    }

    fn has_working_follower(&self) -> bool {
        self.barriers.get().is_some() && self.problem.lock().is_none()
    }

    fn can_have_follower(&self) -> bool {
        self.store.is_shared() || self.barriers.get().is_some()
    }

    async fn wait_until(&self, is_done: impl Fn(&View) -> bool) {
        self.waiting_callers.fetch_add(1, Ordering::Relaxed);
        let _hurry = Hurry(self);
        self.is_wanted.notify_one();
        crate::base::tasks::until(&self.has_polled, || is_done(&self.view.read())).await;
    }

    /// `None` until a follower has been heard of.
    pub fn progress(&self) -> Option<Progress> {
        let view = self.view.read();
        let retained_bytes = view.record.as_ref().map_or(0, |record| record.retained_bytes);
        let lag = self.config.clock.now().since(view.complete_at);
        (view.complete_at != CoarseInstant::PAST).then_some(Progress { lag, retained_bytes })
    }

    pub async fn stop_follower(&self) {
        self.stop.cancel();
        let _ = timeout(STOP_TIMEOUT, self.term.lock()).await;
    }
}

/// Polling, from the first call that needs it.
impl FollowStatus {
    pub fn start_polling(self: &Arc<Self>) {
        if !self.can_have_follower() || self.is_polling.swap(true, Ordering::Relaxed) {
            return;
        }
        #[cfg(feature = "postgres")]
        self.join_polling_caches();
        let following = Arc::clone(self);
        self.tasks.spawn_background(async move {
            loop {
                // Made before the poll, so that it misses no write.
                let news = following.is_hurried().then(|| following.store.waiter(&Key::verbatim(RecordCopy::NEWS)));
                following.poll().await;
                following.renew_requests().await;
                let pause = async {
                    match news.flatten() {
                        Some(news) => news.wait(POLL_INTERVAL).await,
                        None => sleep(POLL_INTERVAL).await,
                    }
                };
                tokio::select! {
                    biased;
                    () = following.is_wanted.notified() => {}
                    () = pause => {}
                }
            }
        });
    }

    fn is_hurried(&self) -> bool {
        self.waiting_callers.load(Ordering::Relaxed) > 0 || self.view.read().owed.is_some()
    }

    /// For this process's own follower, whose store may carry no messages.
    pub fn note_written(&self) {
        if !self.store.is_shared() || self.is_hurried() {
            self.is_wanted.notify_one();
        }
    }

    /// If the store does not answer, the last view stays until it is too old.
    async fn poll(&self) {
        let (sent_at, connections) = (self.config.clock.now(), self.store.connections());
        let known = self.view.read().answers.version.clone();
        if let Ok(copies) = self.store.read_record(RecordPart::Changes(&known)).await {
            let reading = Reading::of(&copies).filter(|reading| self.is_of_own_database(&reading.record));
            let redis_now = copies.iter().map(|copy| copy.now).min().unwrap_or(0);
            let view = &mut *self.view.write();
            if !self.is_current(view) {
                view.current_since = self.config.clock.now();
            }
            let (record, answers) = match reading {
                Some(Reading { record, lag, answers }) => {
                    view.complete_at = sent_at - lag;
                    (Some(record), answers)
                }
                None => (None, Some(Answers::default())),
            };
            if let Some(answers) = answers {
                // No eviction will name a replaced token, and entries of degraded mode do not ask the record.
                self.drop_local(&view.take_answers(answers, self.config.clock.now(), redis_now));
            }
            let is_reconnected = std::mem::replace(&mut view.connections, connections) != connections;
            view.last_record = record.clone().or(view.last_record.take());
            view.record = record;
            // After a failover the record can be an older one, with tokens that were replaced.
            if let Some(goal) = view.promised.clone().filter(|goal| is_reconnected && !view.has_passed(goal)) {
                self.owe(view, goal);
            }
            if view.owed.as_ref().is_some_and(|goal| view.has_passed(goal)) {
                // The messages of those evictions may still be on their way.
                self.drop_local(&view.all_tokens());
                view.owed = None;
            }
            self.summarize(view);
        }
        self.view.write().has_polled = true;
        self.has_polled.notify_waiters();
    }

    async fn renew_requests(&self) {
        let now = self.config.clock.now();
        for (place, request) in self.due_requests(now) {
            let Ok(answer) = self.store.write_field(SharedMap::Dependencies, request).await else { return };
            let mut view = self.view.write();
            view.asked[place].requested_at = if answer.is_some() { now } else { CoarseInstant::PAST };
            if answer.is_none() {
                view.is_full_until = now + RENEWAL_INTERVAL;
                return self.is_wanted.notify_one();
            }
        }
    }

    fn due_requests(&self, now: CoarseInstant) -> Vec<(usize, Field)> {
        let view = self.view.read();
        let has_follower = self.is_fresh(&view);
        let is_due = |asked: &Asked| {
            let interval = if asked.state.is_none() && has_follower { REPEAT_INTERVAL } else { RENEWAL_INTERVAL };
            match asked.requested_at {
                CoarseInstant::PAST => view.is_full_until <= now,
                requested_at => now.since(requested_at) >= interval,
            }
        };
        let request =
            |asked: &Asked| Field { name: asked.name.clone(), ttl: REQUEST_TTL, text: asked.function.to_owned() };
        view.asked
            .iter()
            .enumerate()
            .filter(|(_, asked)| is_due(asked))
            .map(|(at, asked)| (at, request(asked)))
            .collect()
    }
}
