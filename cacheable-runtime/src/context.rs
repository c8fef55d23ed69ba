//! What a call inherits from the futures around it, and the process's installed cache.

use std::borrow::Cow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once, OnceLock};

use foldhash::HashSet;
use parking_lot::Mutex;
use tokio::task::futures::TaskLocalFuture;

use crate::backlog::Change;
use crate::key::Key;
use crate::observe::{Caller, Site};
use crate::state::{Cache, State};

pub(crate) static INSTALLED: OnceLock<Cache> = OnceLock::new();

pub(crate) type Postponed = Arc<Mutex<Vec<(Cache, Change)>>>;

tokio::task_local! {
    static CONTEXT: Context;
}

#[derive(Clone, Default)]
pub(crate) struct Context {
    pub cache: Option<Cache>,
    pub held: Option<Arc<Held>>,
    /// Inside `deferred`: the changes that wait for its end.
    pub deferred: Option<Postponed>,
    pub caller: Option<Arc<Caller>>,
    pub errand: Option<Arc<Errand>>,
}

/// What an enclosing body holds. A call inside it that waited for any of this would wait for itself.
pub(crate) struct Held {
    pub cache: Cache,
    pub keys: HashSet<Key>,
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

    pub fn holds(&self, state: &State, test: impl Fn(&Held) -> bool) -> bool {
        let mut enclosing = std::iter::successors(self.held.as_deref(), |held| held.outer.as_deref());
        enclosing.any(|held| std::ptr::eq(&*held.cache.state, state) && test(held))
    }

    /// Whether a read of this key runs straight through.
    #[inline]
    pub fn bypasses(&self, state: &State, key: &Key) -> bool {
        self.deferred.is_some() || (self.held.is_some() && self.holds(state, |held| held.keys.contains(key)))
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
