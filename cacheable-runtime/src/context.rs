//! What a call inherits from the futures around it, and the process's installed cache.

use std::borrow::Cow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once, OnceLock};

use foldhash::HashSet;
use parking_lot::Mutex;
use tokio::task::futures::TaskLocalFuture;

use crate::backlog::Change;
use crate::key::{Key, distinct_tags};
use crate::observe::{Caller, Site};
use crate::state::{Cache, State};

pub(crate) static INSTALLED: OnceLock<Cache> = OnceLock::new();

/// Changes that wait for the end of an enclosing future. A detached write can outlive that, and then finds it closed.
#[derive(Clone)]
pub(crate) struct Postponed(Arc<Mutex<Option<ChangesByCache>>>);

pub(crate) type ChangesByCache = Vec<(Cache, Vec<Change>)>;

impl Postponed {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Some(Vec::new()))))
    }

    /// Takes the changes out of the list, unless it is closed.
    pub fn take_over(&self, cache: &Cache, changes: &mut Vec<Change>) {
        let mut groups = self.0.lock();
        let Some(groups) = groups.as_mut().filter(|_| !changes.is_empty()) else { return };
        match groups.iter_mut().find(|(known, _)| Arc::ptr_eq(&known.state, &cache.state)) {
            Some((_, known)) => known.append(changes),
            None => groups.push((cache.clone(), std::mem::take(changes))),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().as_ref().is_none_or(Vec::is_empty)
    }

    pub fn is_open(&self) -> bool {
        self.0.lock().is_some()
    }

    pub fn close(&self) -> ChangesByCache {
        self.0.lock().take().unwrap_or_default()
    }
}

tokio::task_local! {
    static CONTEXT: Context;
}

#[derive(Clone, Default)]
pub(crate) struct Context {
    pub cache: Option<Cache>,
    pub held: Option<Arc<Held>>,
    /// Inside `deferred`: the changes that wait for its end.
    pub deferred: Option<Postponed>,
    /// The changes of the innermost write. An attribute that is stacked on it adds its own.
    pub write: Option<Postponed>,
    pub caller: Option<Arc<Caller>>,
    pub errand: Option<Arc<Errand>>,
}

/// What an enclosing body holds. A call inside it that waited for any of this would wait for itself.
pub(crate) struct Held {
    pub cache: Cache,
    pub keys: HashSet<Key>,
    /// The tags that it evicts.
    pub tags: HashSet<Key>,
    /// Its result is to be stored, so it must not be built from a value that may be old.
    pub is_load: bool,
    pub has_used_backup: AtomicBool,
    /// The function whose `max_loads` slot it has.
    pub slot_of: Option<&'static Site>,
    pub has_unlocked_slot: bool,
    pub outer: Option<Arc<Held>>,
}

/// A call made by a `Loader`. It waits for other processes, and takes no old value for an answer.
#[derive(Default)]
pub(crate) struct Errand {
    /// Reload even an entry that is fresh.
    pub is_forced: bool,
    pub has_loaded: AtomicBool,
}

impl Errand {
    pub fn note_load(&self) {
        self.has_loaded.store(true, Ordering::Relaxed);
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

    fn enclosing(&self) -> impl Iterator<Item = &Held> {
        std::iter::successors(self.held.as_deref(), |held| held.outer.as_deref())
    }

    pub fn holds(&self, state: &State, test: impl Fn(&Held) -> bool) -> bool {
        self.enclosing().any(|held| std::ptr::eq(&*held.cache.state, state) && test(held))
    }

    /// Whether a read of this key runs straight through.
    #[inline]
    pub fn bypasses(&self, state: &State, key: &Key, tags: &[Key]) -> bool {
        let is_evicted = |held: &Held| {
            !held.tags.is_empty() && distinct_tags(tags).iter().flatten().any(|tag| held.tags.contains(tag))
        };
        self.deferred.is_some()
            || (self.held.is_some() && self.holds(state, |held| held.keys.contains(key) || is_evicted(held)))
    }

    /// Whether a read must pass over what this process holds of a Redis cache. That can be a second old, and a body
    /// around the read would store it for a whole `ttl`.
    pub fn needs_current(&self, state: &State) -> bool {
        state.redis.is_some() && self.enclosing().any(|held| held.is_load)
    }

    /// Keeps the bodies around a call from storing what they make of its answer.
    pub fn note_backup(&self) {
        self.enclosing().for_each(|held| held.has_used_backup.store(true, Ordering::Relaxed));
    }

    /// Whether a call inside the innermost body answered with a backup.
    pub fn has_used_backup(&self) -> bool {
        self.held.as_ref().is_some_and(|held| held.has_used_backup.load(Ordering::Relaxed))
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
            let installed = INSTALLED.get().filter(|installed| Arc::ptr_eq(&installed.state, &cache.state));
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
