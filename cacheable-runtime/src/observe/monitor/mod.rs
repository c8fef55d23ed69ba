//! The monitor: it samples traffic, and raises the alarm when the hit rate falls.

mod alarm;
mod top_k;

use std::borrow::Borrow;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub use self::alarm::Alarm;
use self::alarm::Detector;
pub(crate) use self::top_k::TopK;
pub use self::top_k::{Ranked, rank};
use crate::base::{CoarseInstant, Error};
use crate::config::call_hook;
use crate::control::Caller;
use crate::key::Key;
use crate::observe::stats::{Counts, Stats};

/// One hit in this many is looked at.
const SAMPLE: u32 = 32;
const LISTED: usize = 20;
/// The time between two reports.
pub(crate) const TICK: Duration = Duration::from_secs(1);

type AlarmHook = Arc<dyn Fn(&Alarm) + Send + Sync>;

/// Turns on the watching of traffic: [`Cache::traffic`](crate::Cache::traffic), the alarm, and this
/// process's part in `cacheable top`.
///
/// ```
/// use cacheable_runtime::{Cache, Monitor};
///
/// let monitor = Monitor::new().on_alarm(|alarm| eprintln!("{alarm:?}"));
/// let builder = Cache::builder().in_memory().monitor(monitor);
/// ```
#[derive(Clone)]
#[must_use]
pub struct Monitor {
    window: Duration,
    least_fall: f64,
    on_alarm: Option<AlarmHook>,
    auto_block: Option<(u32, Duration)>,
}

impl Default for Monitor {
    fn default() -> Self {
        Self::new()
    }
}

impl Monitor {
    /// Watches, logs alarms, and blocks nobody.
    pub fn new() -> Self {
        Self { window: Duration::from_secs(5), least_fall: 0.2, on_alarm: None, auto_block: None }
    }

    /// Rankings cover between one and two of these. 5 s by default.
    pub fn window(self, window: Duration) -> Self {
        Self { window, ..self }
    }

    /// How far the hit rate must fall below its usual level. 0.2 by default, as from 95% to 75%.
    pub fn alarm_fall(self, least_fall: f64) -> Self {
        Self { least_fall, ..self }
    }

    /// Called once for each fall, on the monitor's task, so it must not block.
    pub fn on_alarm(self, hook: impl Fn(&Alarm) + Send + Sync + 'static) -> Self {
        Self { on_alarm: Some(Arc::new(hook)), ..self }
    }

    /// Blocks a caller in every process for `time`, once one process has seen it look up more than
    /// `per_second` absent ids in a second. Allowed callers are exempt.
    pub fn auto_block(self, per_second: u32, time: Duration) -> Self {
        Self { auto_block: Some((per_second, time)), ..self }
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        let problem = match self.auto_block {
            _ if self.window < TICK => "`window` must be 1 s or more",
            _ if !(self.least_fall > 0.0 && self.least_fall <= 1.0) => {
                "`alarm_fall` must be above 0 and at most 1, like 0.2"
            }
            Some((per_second, time)) if per_second == 0 || time.is_zero() => {
                "`auto_block` needs a rate and a time above zero"
            }
            _ => return Ok(()),
        };
        Err(Error::setting("monitor", problem))
    }
}

crate::base::debug!(Monitor, |this| window: this.window);

/// What this process has been asked for lately, most frequent first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Traffic {
    /// The time that the counts cover.
    pub period: Duration,
    /// Keys by hits, from a sample.
    pub hot_keys: Vec<Ranked>,
    /// Keys by calls that were not hits.
    pub missed_keys: Vec<Ranked>,
    /// Callers by calls that were not hits.
    pub callers: Vec<Ranked>,
}

/// What a process tells `top` each second.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
#[doc(hidden)]
pub struct Report {
    pub process: u32,
    pub stats: Stats,
    /// The counts of the last `interval`.
    pub recent: Counts,
    /// The same for each function, with the reasons.
    #[serde(default)]
    pub by_function: Stats,
    pub interval: Duration,
    pub traffic: Traffic,
}

pub(crate) struct TrafficSampler {
    monitor: Option<Monitor>,
    /// The current window and the one before.
    windows: Mutex<[Window; 2]>,
    /// Absent lookups in this second, by caller.
    absences: Mutex<TopK<Caller>>,
}

struct Window {
    opened_at: CoarseInstant,
    hits: TopK<Vec<u8>>,
    misses: TopK<Vec<u8>>,
    callers: TopK<Caller>,
}

impl Window {
    fn new() -> Self {
        Self {
            opened_at: CoarseInstant::now(),
            hits: TopK::default(),
            misses: TopK::default(),
            callers: TopK::default(),
        }
    }
}

impl TrafficSampler {
    pub fn new(monitor: Option<Monitor>) -> Self {
        Self { monitor, windows: Mutex::new([Window::new(), Window::new()]), absences: Mutex::default() }
    }

    #[inline]
    fn is_on(&self) -> bool {
        self.monitor.is_some()
    }

    /// `key` is called for a sample of the hits only.
    #[inline(always)]
    pub fn saw_hit<K: Borrow<Key>>(&self, key: impl FnOnce() -> K) {
        // Drawn at random, since every n-th hit could be in step with the traffic.
        if self.is_on() && fastrand::u32(..).is_multiple_of(SAMPLE) {
            self.sample(key().borrow());
        }
    }

    #[cold]
    fn sample(&self, key: &Key) {
        self.windows.lock()[0].hits.add(key.as_bytes());
    }

    pub fn saw_miss(&self, key: &Key, caller: Option<&Caller>) {
        if self.is_on() {
            let window = &mut self.windows.lock()[0];
            window.misses.add(key.as_bytes());
            if let Some(caller) = caller {
                window.callers.add(caller);
            }
        }
    }

    pub fn saw_absence(&self, caller: &Caller) {
        self.absences.lock().add(&caller.widened());
    }

    pub fn traffic(&self) -> Traffic {
        let windows = self.windows.lock();
        let keys = |top: fn(&Window) -> &TopK<Vec<u8>>, scale: u32| {
            let items = windows.iter().flat_map(|window| top(window).items());
            rank(
                items.map(|(key, count)| (String::from_utf8_lossy(&key).into_owned(), count * u64::from(scale))),
                LISTED,
            )
        };
        let callers = windows.iter().flat_map(|window| window.callers.items());
        Traffic {
            period: windows[1].opened_at.elapsed(),
            hot_keys: keys(|window| &window.hits, SAMPLE),
            missed_keys: keys(|window| &window.misses, 1),
            callers: rank(callers.map(|(caller, count)| (caller.to_string(), count)), LISTED),
        }
    }

    /// The allowed absent ids a second, and the time to block a caller for.
    pub fn auto_block(&self) -> Option<(u32, Duration)> {
        self.monitor.as_ref()?.auto_block
    }

    /// Each caller's lookups of absent ids since the last call.
    pub fn take_absences(&self) -> Vec<(Caller, u64)> {
        std::mem::take(&mut *self.absences.lock()).items().collect()
    }

    pub fn reporter(&self) -> Option<Reporter> {
        let monitor = self.monitor.clone()?;
        Some(Reporter {
            monitor,
            detector: Detector::default(),
            counted: Stats::default(),
            counted_at: CoarseInstant::now(),
        })
    }

    fn rotate_window(&self, length: Duration) {
        let mut windows = self.windows.lock();
        if windows[0].opened_at.elapsed() >= length {
            windows[1] = std::mem::replace(&mut windows[0], Window::new());
        }
    }
}

/// What the monitor remembers from one report to the next.
pub(crate) struct Reporter {
    monitor: Monitor,
    detector: Detector,
    counted: Stats,
    counted_at: CoarseInstant,
}

impl Reporter {
    /// Also raises the alarm, if it is due.
    pub fn report(&mut self, sampler: &TrafficSampler, stats: Stats) -> Report {
        let traffic = sampler.traffic();
        if let Some((usual_hit_rate, hit_rate)) = self.detector.observe(*stats, self.monitor.least_fall) {
            tracing::warn!(usual_hit_rate, hit_rate, top_caller = ?traffic.callers.first(), "the hit rate has fallen fast");
            if let Some(hook) = &self.monitor.on_alarm {
                call_hook(|| hook(&Alarm { usual_hit_rate, hit_rate, traffic: traffic.clone() }));
            }
        }
        sampler.rotate_window(self.monitor.window);
        let by_function = stats.since(&std::mem::replace(&mut self.counted, stats.clone()));
        let interval = std::mem::replace(&mut self.counted_at, CoarseInstant::now()).elapsed();
        Report { process: std::process::id(), stats, recent: *by_function, by_function, interval, traffic }
    }
}
