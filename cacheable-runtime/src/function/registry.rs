//! What a cache keeps for each annotated function.

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use thread_local::ThreadLocal;

use crate::base::trace;
use crate::function::deriving::Deriving;
use crate::function::instance::{Instance, InstancePath};
use crate::function::miss_streak::MissStreak;
use crate::function::overrides::Overrides;
use crate::function::reason::Reason;
use crate::function::size_estimate::SizeEstimate;

const FIRST_BLOCK: usize = 256;

/// An annotated function's identity.
pub struct Site {
    name: fn() -> &'static str,
    max_loads: Option<u32>,
    trusts: Option<&'static [&'static str]>,
    /// Its place in every cache's table, plus one. Zero until it is first called.
    number: AtomicUsize,
    entry_size: SizeEstimate,
}

/// The path of the function around a closure, which no macro can know inside an `impl`.
pub fn name_of<Closure>(_: Closure) -> &'static str {
    let path = std::any::type_name::<Closure>();
    let function = path.rsplit_once("::SITE").map_or(path, |(function, _)| function);
    function.trim_end_matches("::{{closure}}")
}

/// Whether a function's path ends in `name`, such as `find` or `UserRepo::find`.
pub(crate) fn is_named(path: &str, name: &str) -> bool {
    let ends_in_name = |path: &str| path.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with("::"));
    // A trait's method has the path `<Type as Trait>::method`.
    match path.strip_prefix('<').and_then(|path| Some((path.split_once(" as ")?.0, path.rsplit_once(">::")?.1))) {
        Some((owner, method)) => path == name || ends_in_name(&format!("{owner}::{method}")),
        None => ends_in_name(path),
    }
}

#[doc(hidden)]
impl Site {
    pub const fn new(name: fn() -> &'static str) -> Self {
        Self { name, max_loads: None, trusts: None, number: AtomicUsize::new(0), entry_size: SizeEstimate::new() }
    }

    pub const fn max_loads(mut self, limit: u32) -> Self {
        self.max_loads = Some(limit);
        self
    }

    /// For `reads = auto`.
    pub const fn derives(mut self, trusts: &'static [&'static str]) -> Self {
        self.trusts = Some(trusts);
        self
    }

    /// `None` without `reads = auto`.
    #[inline]
    pub(crate) fn trusts(&self) -> Option<&'static [&'static str]> {
        self.trusts
    }

    pub(crate) fn name(&self) -> &'static str {
        (self.name)()
    }

    pub(crate) fn load_limit(&self) -> Option<usize> {
        self.max_loads.map(|limit| limit as usize)
    }

    #[inline]
    fn index(&self) -> usize {
        self.number.load(Ordering::Relaxed).checked_sub(1).unwrap_or_else(|| self.take_index())
    }

    #[cold]
    fn take_index(&self) -> usize {
        static SITES: AtomicUsize = AtomicUsize::new(0);
        let number = SITES.fetch_add(1, Ordering::Relaxed) + 1;
        self.number
            .compare_exchange(0, number, Ordering::Relaxed, Ordering::Relaxed)
            .map_or_else(|taken| taken, |_| number)
            - 1
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Count {
    /// A hit and a local hit in one write.
    InstantHits,
    Hits,
    Local,
    Shared,
    Stale,
    Misses,
    Filtered,
    Shed,
    Bypassed,
    Loads,
    Errors,
    Unlocked,
    Unreadable,
    Unstorable,
    LostEvictions,
    WideEvictions,
    HeldEvictions,
    Audits,
    Mismatches,
}

const COUNTS: usize = Count::Mismatches as usize + 1;

#[derive(Clone, Copy)]
pub(crate) enum Warning {
    BrokenKey,
    Unreadable,
    Unstorable,
    NoLocalCopy,
    NoResultTags,
    Unfollowed,
    Bypassed,
    EvictedEverywhere,
    Held,
    LostEviction,
}

pub(crate) struct Function {
    pub name: &'static str,
    pub entry_size: &'static SizeEstimate,
    pub miss_streak: MissStreak,
    pub deriving: Deriving,
    /// For `reads`, outside and inside a namespace: the last digest of its tokens, XORed with the follower's generation at the
    /// time. Under any other generation that gives a digest which no entry has.
    pub last_tokens: [AtomicU64; 2],
    pub overrides: Overrides,
    logs_keys: bool,
    /// Each thread has its own, so that counting takes no lock and bounces no cache line.
    counts: ThreadLocal<ThreadCounts>,
    has_warned: [AtomicBool; Warning::LostEviction as usize + 1],
    /// Whether it is in a generic `impl`, or is a trait's default.
    is_generic: OnceLock<bool>,
}

#[derive(Default)]
#[repr(align(128))]
struct ThreadCounts([AtomicU64; COUNTS], [AtomicU64; Reason::ALL.len()]);

impl Function {
    #[inline(always)]
    pub fn count(&self, count: Count) {
        self.counter(count)();
    }

    /// Counts one when it is called, which must be on this thread.
    #[inline(always)]
    pub fn counter(&self, count: Count) -> impl FnOnce() {
        let counter = &self.counts.get().unwrap_or_else(|| self.first_counts()).0[count as usize];
        let next = counter.load(Ordering::Relaxed) + 1;
        move || counter.store(next, Ordering::Relaxed)
    }

    #[cold]
    fn first_counts(&self) -> &ThreadCounts {
        self.counts.get_or_default()
    }

    pub(crate) fn total(&self, count: Count) -> u64 {
        self.counts.iter().map(|counts| counts.0[count as usize].load(Ordering::Relaxed)).sum()
    }

    pub fn count_reason(&self, reason: Reason) {
        self.counts.get_or_default().1[reason as usize].fetch_add(1, Ordering::Relaxed);
    }

    pub fn total_of_reason(&self, reason: Reason) -> u64 {
        self.counts.iter().map(|counts| counts.1[reason as usize].load(Ordering::Relaxed)).sum()
    }

    pub fn instance(&self, path: InstancePath) -> Option<Instance> {
        let instance = || Instance::of(self.name, path);
        self.is_generic.get_or_init(|| instance().is_some()).then(instance)?
    }

    pub fn count_unstorable(&self, key: &dyn Display, reason: &dyn Display) {
        self.count(Count::Unstorable);
        self.warn_once(Warning::Unstorable, key, reason);
    }

    /// For a reason that quotes no key or value.
    pub fn count_for_reason(&self, count: Count, warning: Warning, reason: &str) {
        self.count(count);
        if !self.has_warned(warning) {
            self.warn_once_of_all_keys(warning, &reason);
        }
    }

    pub fn has_warned(&self, warning: Warning) -> bool {
        self.has_warned[warning as usize].load(Ordering::Relaxed)
    }

    /// The reason is logged even without `log_keys`, so any part that can quote a key or a value must be a `MayQuote`.
    pub fn warn_once(&self, warning: Warning, key: &dyn Display, reason: &dyn Display) {
        if let Some((what, reason)) = self.first_warning(warning, reason) {
            tracing::warn!(function = self.name, key = %self.shown(key), ?reason, "{what}");
        }
    }

    /// For a reason that holds for all keys, and quotes no key or value.
    pub fn warn_once_of_all_keys(&self, warning: Warning, reason: &dyn Display) {
        if let Some((what, reason)) = self.first_warning(warning, reason) {
            tracing::warn!(function = self.name, ?reason, "{what}");
        }
    }

    /// What happened and why. `None` if it has been logged before.
    fn first_warning(&self, warning: Warning, reason: &dyn Display) -> Option<(&'static str, String)> {
        if self.has_warned[warning as usize].swap(true, Ordering::Relaxed) {
            return None;
        }
        let what = match warning {
            Warning::BrokenKey => "a key could not be built, so the call was not cached",
            Warning::Unreadable => "an entry could not be read, so it is a miss",
            Warning::Unstorable => "a value could not be stored, so it was only returned",
            Warning::NoLocalCopy => "a value is too large for a local copy, so its hits go to Redis",
            Warning::NoResultTags => "a value with tags from its result was not stored",
            Warning::Unfollowed => "something that a function reads is not followed, so it runs uncached",
            Warning::Bypassed => "the cache cannot know that an answer is right, so the call ran its body",
            Warning::EvictedEverywhere => "a write named no tenant, so it evicted its keys and tags for all of them",
            Warning::Held => {
                "a write may commit after it returns, so its entries live under 1 s each until `max_hold` is over"
            }
            Warning::LostEviction => "an eviction was lost, so an old value may stay until it expires",
        };
        // A decoder's message can quote what was stored.
        let reason = if self.logs_keys { format!("{reason:#}") } else { reason.to_string() };
        Some((what, reason.chars().take(600).collect()))
    }

    /// Text from a key or a value, as a log or a span may show it.
    #[inline]
    pub fn shown<'a>(&self, text: &'a dyn Display) -> &'a dyn Display {
        trace::shown(self.logs_keys, text)
    }

    pub fn time_load(&self, time: Duration) {
        self.record("cacheable_load_seconds", time);
    }

    pub fn time_wait(&self, time: Duration) {
        self.record("cacheable_wait_seconds", time);
    }

    #[cfg(not(feature = "metrics"))]
    fn record(&self, _: &'static str, _: Duration) {}

    #[cfg(feature = "metrics")]
    fn record(&self, histogram: &'static str, time: Duration) {
        metrics::histogram!(histogram, "function" => self.name).record(time);
    }
}

type Cell = OnceLock<Arc<Function>>;

/// A table by [`Site`] that is read without a lock. It grows by blocks that double in size.
pub(crate) struct Registry {
    /// In place, which spares most programs' hits a step.
    first: [Cell; FIRST_BLOCK],
    later: [OnceLock<Box<[Cell]>>; 32],
    overrides: Vec<(String, Overrides)>,
    logs_keys: bool,
}

impl Registry {
    pub fn new(overrides: Vec<(String, Overrides)>, logs_keys: bool) -> Self {
        Self { first: [const { Cell::new() }; FIRST_BLOCK], later: Default::default(), overrides, logs_keys }
    }

    #[inline(always)]
    pub fn of(&self, site: &'static Site) -> &Arc<Function> {
        match self.first.get(site.number.load(Ordering::Relaxed).wrapping_sub(1)).and_then(Cell::get) {
            Some(function) => function,
            None => self.find_or_add(site),
        }
    }

    #[cold]
    fn find_or_add(&self, site: &'static Site) -> &Arc<Function> {
        let index = site.index();
        let cell = self.first.get(index).unwrap_or_else(|| {
            let size = 1 << index.ilog2();
            let block = &self.later[(index.ilog2() - FIRST_BLOCK.ilog2()) as usize % self.later.len()];
            &block.get_or_init(|| (0..size).map(|_| Cell::new()).collect())[index - size]
        });
        cell.get_or_init(|| {
            let name = (site.name)();
            Arc::new(Function {
                name,
                overrides: self.overrides_of(name),
                logs_keys: self.logs_keys,
                entry_size: &site.entry_size,
                miss_streak: MissStreak::default(),
                deriving: Deriving::default(),
                last_tokens: Default::default(),
                counts: ThreadLocal::new(),
                has_warned: Default::default(),
                is_generic: OnceLock::new(),
            })
        })
    }

    fn overrides_of(&self, function: &str) -> Overrides {
        let named = self.overrides.iter().filter(|(name, _)| is_named(function, name));
        let overrides = named.fold(Overrides::new(), |all, (_, later)| all.then(*later));
        if overrides != Overrides::new() {
            tracing::info!(function, ?overrides, "settings override a function's options");
        }
        overrides
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Function> {
        let cells = self.first.iter().chain(self.later.iter().filter_map(OnceLock::get).flatten());
        cells.filter_map(|cell| cell.get().map(AsRef::as_ref))
    }
}
