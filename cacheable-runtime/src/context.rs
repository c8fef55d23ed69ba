//! What a call inherits from the futures around it, and the process's installed cache.

use std::borrow::Cow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once, OnceLock};

use foldhash::HashSet;
use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tokio::task::futures::TaskLocalFuture;

use crate::access::Caller;
use crate::dependency::TableName;
use crate::inner::{Cache, Inner};
use crate::invalidator::Invalidation;
use crate::key::Key;
use crate::metrics::Site;
use crate::namespace::tags_of_entry;

pub(crate) static INSTALLED: OnceLock<Cache> = OnceLock::new();

tokio::task_local! {
    static CONTEXT: Context;
}

#[derive(Clone, Default)]
pub(crate) struct Context {
    /// From `Cache::scope`.
    pub cache: Option<Cache>,
    /// The innermost annotated function whose body is running.
    pub body: Option<Arc<Body>>,
    /// Inside `deferred`: the invalidations that wait for its end.
    pub deferred: Option<Postponed>,
    /// Inside `deferred_with_hits`, and inside no `deferred`.
    pub serves_hits: bool,
    /// Inside `Cache::refreshing`.
    pub is_refreshing: bool,
    /// The invalidations of the innermost write. An attribute that is stacked on it adds its own.
    pub write: Option<Postponed>,
    pub caller: Option<Arc<Caller>>,
    pub loader_call: Option<Arc<LoaderCall>>,
    pub reads_check: Option<Arc<ReadsCheck>>,
}

/// Inside `check_reads`: the first function with `reads` names its tables, and waits until the others are watched.
#[derive(Default)]
pub(crate) struct ReadsCheck {
    pub declared: SetOnce<(&'static str, Vec<TableName>)>,
    pub is_ready: SetOnce<()>,
}

/// A running body, and what it holds. A call inside it that waited for any of this would wait for itself.
pub(crate) struct Body {
    pub cache: Cache,
    /// The keys that it loads or changes.
    pub keys: HashSet<Key>,
    /// The tags that it evicts.
    pub tags: HashSet<Key>,
    /// Its result is to be stored, so it must not be built from a value that may be stale.
    pub is_load: bool,
    /// The follower evicts in no order, so an entry that a call inside it took could be older than its own.
    pub has_reads: bool,
    pub has_used_backup: AtomicBool,
    /// The function whose `max_loads` permit it has.
    pub permit_of: Option<&'static Site>,
    pub has_unlocked_permit: bool,
    pub outer: Option<Arc<Body>>,
}

/// A call that a `Loader` makes.
#[derive(Default)]
pub(crate) struct LoaderCall {
    /// It reloads even an entry that is fresh.
    pub is_refresh: bool,
    pub has_loaded: AtomicBool,
}

/// Invalidations that wait for the end of an enclosing future. A detached write can outlive that, and finds it closed.
#[derive(Clone)]
pub(crate) struct Postponed(Arc<Mutex<Option<Waiting>>>);

#[derive(Default)]
struct Waiting {
    groups: InvalidationsByCache,
    /// The keys and tags in `groups`, if reads are to ask for them.
    removed: Option<HashSet<Key>>,
}

pub(crate) type InvalidationsByCache = Vec<(Cache, Vec<Invalidation>)>;

impl Postponed {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Some(Waiting::default()))))
    }

    /// One that can answer [`may_remove`](Self::may_remove) with false.
    pub fn indexed() -> Self {
        Self(Arc::new(Mutex::new(Some(Waiting { groups: Vec::new(), removed: Some(HashSet::default()) }))))
    }

    /// Takes the invalidations out of the list, unless it is closed.
    pub fn take_over(&self, cache: &Cache, list: &mut Vec<Invalidation>) {
        let mut waiting = self.0.lock();
        let Some(Waiting { groups, removed }) = waiting.as_mut().filter(|_| !list.is_empty()) else { return };
        if let Some(removed) = removed {
            removed.extend(list.iter().filter_map(Invalidation::removal).map(|(_, key)| key.clone()));
        }
        match groups.iter_mut().find(|(known, _)| Arc::ptr_eq(&known.inner, &cache.inner)) {
            Some((_, known)) => known.append(list),
            None => groups.push((cache.clone(), std::mem::take(list))),
        }
    }

    fn may_remove(&self, key: &Key, tags: &[Key]) -> bool {
        let waiting = self.0.lock();
        let removed = waiting.as_ref().and_then(|waiting| waiting.removed.as_ref());
        removed.is_none_or(|removed| removed.contains(key) || tags.iter().any(|tag| removed.contains(tag)))
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().as_ref().is_none_or(|waiting| waiting.groups.is_empty())
    }

    pub fn is_open(&self) -> bool {
        self.0.lock().is_some()
    }

    pub fn close(&self) -> InvalidationsByCache {
        self.0.lock().take().unwrap_or_default().groups
    }
}

impl Context {
    pub fn current() -> Self {
        CONTEXT.try_with(Self::clone).unwrap_or_default()
    }

    #[inline(always)]
    pub fn is_set() -> bool {
        CONTEXT.try_with(|_| ()).is_ok()
    }

    pub fn around<F: Future>(self, future: F) -> TaskLocalFuture<Self, F> {
        CONTEXT.scope(self, future)
    }

    fn bodies(&self) -> impl Iterator<Item = &Body> {
        std::iter::successors(self.body.as_deref(), |body| body.outer.as_deref())
    }

    /// Whether any enclosing body that uses this cache passes the test.
    pub fn is_inside(&self, cache: &Inner, test: impl Fn(&Body) -> bool) -> bool {
        self.bodies().any(|body| std::ptr::eq(&*body.cache.inner, cache) && test(body))
    }

    /// Whether a read skips the cache: inside `deferred`, inside a body with `reads`, or inside one that loads or
    /// changes the same entry.
    ///
    /// The key is as the store knows it, and the tags are as the attribute gave them.
    #[inline]
    pub fn skips_cache(&self, cache: &Cache, key: &Key, tags: &[Key]) -> bool {
        let all_tags = || tags_of_entry(cache.own_namespace(), tags).unwrap_or_default();
        let evicts_tag = |body: &Body| !body.tags.is_empty() && all_tags().iter().any(|tag| body.tags.contains(tag));
        self.deferred.as_ref().is_some_and(|deferred| !self.serves_hits || deferred.may_remove(key, &all_tags()))
            || self.bodies().any(|body| body.has_reads)
            || (self.body.is_some() && self.is_inside(&cache.inner, |body| body.keys.contains(key) || evicts_tag(body)))
    }

    /// A read inside a load must not use the near cache. That can be a second old, and the load would store what it
    /// makes of it for a whole TTL.
    pub fn is_inside_load(&self) -> bool {
        self.bodies().any(|body| body.is_load)
    }

    /// Keeps the bodies around a call from storing what they make of its answer.
    pub fn note_backup(&self) {
        self.bodies().for_each(|body| body.has_used_backup.store(true, Ordering::Relaxed));
    }

    /// Whether a call inside the innermost body answered with a backup.
    pub fn has_used_backup(&self) -> bool {
        self.body.as_ref().is_some_and(|body| body.has_used_backup.load(Ordering::Relaxed))
    }
}

/// Which cache a call uses.
#[derive(Clone, Copy)]
#[doc(hidden)]
pub enum Target<'a> {
    Current,
    Explicit(&'a Cache),
    Nothing,
}

#[doc(hidden)]
impl Target<'_> {
    #[inline]
    pub fn when(self, condition: bool) -> Self {
        if condition { self } else { Self::Nothing }
    }

    /// Lends the cache, since counting a reference to it would cost more than a local hit does.
    #[inline(always)]
    pub(crate) fn with<T>(self, act: impl FnOnce(&Cache, Option<&Context>) -> Option<T>) -> Option<T> {
        if Context::is_set() {
            CONTEXT.with(|context| act(self.resolve(context.cache.as_ref())?, Some(context)))
        } else {
            act(self.resolve(None)?, None)
        }
    }

    #[inline(always)]
    pub(crate) fn resolve<'a>(&'a self, scoped: Option<&'a Cache>) -> Option<&'a Cache> {
        match self {
            Self::Current => scoped.or_else(|| INSTALLED.get()),
            Self::Explicit(cache) => Some(cache),
            Self::Nothing => None,
        }
    }

    /// The installed cache is borrowed, which spares threads a contended reference count.
    pub(crate) fn cache(self) -> Option<Cow<'static, Cache>> {
        let cache = self.with(|cache, _| {
            let is_same = |installed: &&Cache| {
                Arc::ptr_eq(&installed.inner, &cache.inner)
                    && installed.namespace.is_none()
                    && cache.namespace.is_none()
            };
            let installed = INSTALLED.get().filter(is_same);
            Some(installed.map_or_else(|| Cow::Owned(cache.clone()), Cow::Borrowed))
        });
        if cache.is_none() && matches!(self, Self::Current) {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| {
                tracing::warn!("no cache is installed, so annotated functions just run: call `Cache::install`")
            });
        }
        cache
    }
}
