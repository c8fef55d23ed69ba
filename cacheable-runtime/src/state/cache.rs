//! What a cache is made of. Each component owns its data and knows nothing of this module.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use foldhash::fast::SeedableRandomState;
use futures_util::FutureExt;

use crate::base::Tasks;
use crate::config::{Config, Mode};
use crate::control::{CallerLists, Switch};
use crate::entry::EntrySpec;
use crate::filter::{Filter, Filters};
use crate::follow::FollowStatus;
use crate::function::{Function, Registry};
use crate::invalidation::Invalidator;
use crate::invalidation::recovery::Recovery;
use crate::key::{Key, Namespace, qualify, qualify_name};
use crate::limiter::LoadLimiter;
use crate::near::NearCache;
use crate::observe::audit::Auditor;
use crate::observe::hot_keys::HotKeys;
use crate::observe::monitor::{Monitor, TrafficSampler};
use crate::store::{MemoryStore, Store};
use crate::table::Table;

/// A handle to a cache. Clones are cheap and share everything.
///
/// Build one at start-up and [`install`](Self::install) it. Annotated functions then use it, and you keep the handle to
/// evict by hand, to read [`stats`](Self::stats) and to [`shutdown`](Self::shutdown).
///
/// ```
/// use cacheable_runtime::{Cache, key};
///
/// # #[tokio::main]
/// # async fn main() -> Result<(), cacheable_runtime::Error> {
/// let cache = Cache::builder().in_memory().build().await?; // or .redis("redis://127.0.0.1")
/// cache.install()?;
///
/// let id = 7;
/// cache.evict(key!("user:<id>")).await?;
/// println!("hit rate: {}", cache.stats().hit_rate());
/// cache.shutdown().await
/// # }
/// ```
///
/// Any Tokio runtime may use it. With Redis it has one thread of its own, so it goes on caching and evicting while the
/// runtime that built it is idle, blocked or gone. Only loaders, filter rebuilds, the monitor and the export of metrics
/// need that runtime. All its tasks end on `shutdown`, or with the last handle.
#[derive(Clone)]
pub struct Cache {
    pub(crate) inner: Arc<Components>,
    pub(crate) namespace: Option<Arc<Namespace>>,
    /// It has no namespace on purpose.
    pub(crate) is_shared: bool,
}

/// Aligned, so that counting references to it does not slow down its readers.
#[repr(align(128))]
pub(crate) struct Components {
    pub config: Config,
    pub switch: Switch,
    pub store: Store,
    /// Where a local hit looks: the near cache's copies, or all entries of an in-memory cache.
    pub local: Arc<Table>,
    pub near: Arc<NearCache>,
    pub invalidator: Arc<Invalidator>,
    pub recovery: Arc<Recovery>,
    pub limiter: LoadLimiter,
    pub filters: Arc<Filters>,
    pub following: Arc<FollowStatus>,
    pub auditor: Auditor,
    pub hot_keys: Arc<HotKeys>,
    pub callers: Arc<CallerLists>,
    pub functions: Registry,
    pub sampler: TrafficSampler,
    pub tasks: Tasks,
}

/// What the builder hands over.
pub(crate) struct Parts {
    pub config: Config,
    /// `None` for an in-memory cache.
    pub shared_store: Option<Store>,
    pub filters: Vec<Filter>,
    pub monitor: Option<Monitor>,
    pub tasks: Tasks,
    pub hasher: SeedableRandomState,
}

impl Cache {
    pub(crate) fn from_parts(Parts { config, shared_store, filters, monitor, tasks, hasher }: Parts) -> Self {
        let table = |capacity| Arc::new(Table::new(capacity, config.clock, hasher.clone()));
        let local = table(config.local_capacity);
        let (store, near_table) = match shared_store {
            Some(store) => (store, Arc::clone(&local)),
            // There is nothing to keep copies of, so the near cache gets no room.
            None => (Store::Memory(Arc::new(MemoryStore::new(Arc::clone(&local), &config))), table(0)),
        };
        let near = Arc::new(NearCache::new(near_table, &config));
        let filters = Arc::new(Filters::new(filters, &store));
        let invalidator =
            Arc::new(Invalidator::new(store.clone(), Arc::clone(&near), Arc::clone(&filters), &config, tasks.clone()));
        let following =
            Arc::new(FollowStatus::new(store.clone(), Arc::clone(&near), Arc::clone(&filters), &config, tasks.clone()));
        let inner = Components {
            recovery: Arc::new(Recovery::new(store.clone(), Arc::clone(&invalidator), Arc::clone(&near), &config)),
            limiter: LoadLimiter::new(&config),
            auditor: Auditor::new(
                config.audit_delay(),
                Arc::clone(&invalidator),
                Arc::clone(&following),
                tasks.clone(),
            ),
            hot_keys: Arc::new(HotKeys::new(config.hot_rate, store.clone(), tasks.clone())),
            callers: Arc::new(CallerLists::new(store.clone(), tasks.clone())),
            functions: Registry::new(config.overrides.clone(), config.logs_keys),
            switch: Switch::new(&config),
            sampler: TrafficSampler::new(monitor),
            config,
            store,
            local,
            near,
            invalidator,
            following,
            filters,
            tasks,
        };
        Self { inner: Arc::new(inner), namespace: None, is_shared: false }
    }

    /// Makes this process a candidate for following the database.
    #[doc(hidden)]
    #[cfg(any(feature = "postgres", feature = "simulation"))]
    pub fn start_follower<S: crate::follow::source::ChangeSource>(&self, settings: Arc<S::Settings>) {
        let Components { store, invalidator, following, config, tasks, .. } = &*self.inner;
        let (store, invalidator, following) = (store.clone(), Arc::clone(invalidator), Arc::clone(following));
        let beat_interval = (config.max_lag / 5).min(Duration::from_secs(1));
        crate::follow::leader::Follower::<S> { settings, store, invalidator, following, beat_interval }.start(tasks);
    }

    /// The only way to a handle with a namespace.
    pub(crate) fn within(inner: &Arc<Components>, namespace: Option<Arc<Namespace>>) -> Self {
        if namespace.is_some() {
            inner.switch.note_tenants();
        }
        Self { inner: Arc::clone(inner), namespace, is_shared: false }
    }

    /// Whether the process has tenants, and this handle does not say whose entries it means.
    #[inline(always)]
    pub(crate) fn lacks_tenant(&self) -> bool {
        self.namespace.is_none() && !self.is_shared && self.inner.switch.has_tenants()
    }

    #[inline(always)]
    pub(crate) fn own_namespace(&self) -> Option<&Namespace> {
        self.namespace.as_deref()
    }

    /// The key or tag as the store knows it.
    pub(crate) fn qualify(&self, key: Key) -> Key {
        qualify(self.own_namespace(), key)
    }

    pub(crate) fn qualify_name<'a>(&self, name: &'a str) -> Cow<'a, str> {
        qualify_name(self.own_namespace(), name)
    }
}

impl Components {
    /// False if the mode or a setting has turned the function off.
    #[inline]
    pub fn caches(&self, function: &Function) -> bool {
        self.switch.is_plain() || (self.switch.mode() == Mode::Normal && !function.overrides.is_off())
    }

    /// For `replica_lag`: how long a replica may still lack a write of the entry.
    pub async fn lag_left(&self, store: &Store, spec: &EntrySpec) -> Option<Duration> {
        let lag = self.config.replica_lag;
        if lag.is_zero() {
            return None;
        }
        let of_tokens = self.following.lag_left(&spec.tags, self.config.clock.now());
        store.lag_left(&spec.key, &spec.tags, lag).await.into_iter().chain(of_tokens).min()
    }

    /// Runs a caller's body after its call has returned.
    pub fn spawn_reload(&self, reload: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn_reload(self.config.wrap_task(reload).map(drop));
    }
}

impl Drop for Components {
    fn drop(&mut self) {
        self.tasks.stop();
    }
}
