//! What a call inherits from the futures around it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use foldhash::HashSet;
use parking_lot::Mutex;
use tokio::task::futures::TaskLocalFuture;

use crate::control::Caller;
use crate::follow::ReadsCheck;
use crate::function::Site;
use crate::inputs::{Gap, Inputs, ReadSet};
use crate::invalidation::Invalidation;
use crate::key::{Key, Namespace};
use crate::state::cache::{Cache, Components};
use crate::state::derivation::Derivation;
use crate::state::plan::{Deferral, Purpose, Surroundings};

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
    /// Inside a write that has a transaction among its arguments.
    pub is_in_transaction: bool,
    pub caller: Option<Arc<Caller>>,
    pub loader_call: Option<Arc<LoaderCall>>,
    pub reads_check: Option<Arc<ReadsCheck>>,
}

/// A running body, and what it holds. A call inside it that waited for any of this would wait for itself.
pub(crate) struct Body {
    pub cache: Cache,
    /// That of the scope in which it was called.
    pub callers_namespace: Option<Arc<Namespace>>,
    /// The keys that it loads.
    pub loaded: HashSet<Key>,
    /// The keys and tags that it is about to remove.
    pub removed: HashSet<Key>,
    /// `None` unless its result is to be stored or shared.
    pub read_set: Option<ReadSet>,
    pub has_reads: bool,
    /// For `reads = auto`.
    #[cfg_attr(not(feature = "postgres"), expect(dead_code, reason = "only a driver reads it"))]
    pub derivation: Option<Arc<Derivation>>,
    /// The function whose `max_loads` permit it has.
    pub permit_of: Option<&'static Site>,
    pub has_unlocked_permit: bool,
    pub outer: Option<Arc<Body>>,
}

impl Body {
    fn open_read_set(&self) -> Option<&ReadSet> {
        self.read_set.as_ref().filter(|read_set| read_set.is_open())
    }

    /// Its own, and those of the bodies around it.
    #[cfg(feature = "postgres")]
    pub fn open_read_sets(self: &Arc<Self>) -> impl Iterator<Item = &ReadSet> {
        outward(Some(self)).filter_map(|body| body.open_read_set())
    }

    #[cfg(feature = "postgres")]
    pub fn open_derivation(&self) -> Option<Arc<Derivation>> {
        self.derivation.clone().filter(|derivation| derivation.is_open())
    }

    fn uses(&self, cache: &Components) -> bool {
        std::ptr::eq(&*self.cache.inner, cache)
    }

    /// Whether all tenants would get what this body reads from its caller's tenant.
    fn is_shared_by(&self, handle: &Cache) -> bool {
        let tenants = self.callers_namespace.as_ref().zip(handle.own_namespace());
        self.cache.is_shared && tenants.is_some_and(|(caller, used)| used.names().starts_with(caller.names()))
    }
}

/// A body, and then each one around it.
fn outward(innermost: Option<&Arc<Body>>) -> impl Iterator<Item = &Arc<Body>> {
    std::iter::successors(innermost, |body| body.outer.as_ref())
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

    fn may_remove<'a>(&self, names: impl Iterator<Item = &'a Key>) -> bool {
        let waiting = self.0.lock();
        let removed = waiting.as_ref().and_then(|waiting| waiting.removed.as_ref());
        removed.is_none_or(|removed| has_subject_of(removed, names))
    }

    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub fn is_open(&self) -> bool {
        self.0.lock().is_some()
    }

    pub fn close(&self) -> InvalidationsByCache {
        self.0.lock().take().unwrap_or_default().groups
    }
}

fn has_subject_of<'a>(removed: &HashSet<Key>, mut names: impl Iterator<Item = &'a Key>) -> bool {
    !removed.is_empty() && names.any(|name| removed.contains(&name.split_hidden().1))
}

impl Context {
    pub fn current() -> Self {
        CONTEXT.try_with(Self::clone).unwrap_or_default()
    }

    #[inline(always)]
    pub fn is_set() -> bool {
        CONTEXT.try_with(|_| ()).is_ok()
    }

    #[inline(always)]
    pub fn with<T>(act: impl FnOnce(Option<&Self>) -> T) -> T {
        if Self::is_set() { CONTEXT.with(|context| act(Some(context))) } else { act(None) }
    }

    pub fn around<F: Future>(self, future: F) -> TaskLocalFuture<Self, F> {
        CONTEXT.scope(self, future)
    }

    #[cfg(feature = "tower")]
    pub fn around_call<T>(self, call: impl FnOnce() -> T) -> T {
        CONTEXT.sync_scope(self, call)
    }

    /// The context of a body whose call used this handle. A namespace's handle passes to the calls inside.
    pub fn passing_on(&self, handle: &Cache) -> Self {
        let cache = if handle.namespace.is_some() { Some(handle.clone()) } else { self.cache.clone() };
        Self { cache, ..self.clone() }
    }

    /// A body that holds nothing yet.
    pub fn new_body(&self, handle: &Cache) -> Body {
        Body {
            cache: handle.clone(),
            callers_namespace: self.cache.as_ref().and_then(|scoped| scoped.namespace.clone()),
            loaded: HashSet::default(),
            removed: HashSet::default(),
            read_set: None,
            has_reads: false,
            derivation: None,
            permit_of: None,
            has_unlocked_permit: false,
            outer: self.body.clone(),
        }
    }

    fn bodies(&self) -> impl Iterator<Item = &Arc<Body>> {
        outward(self.body.as_ref())
    }

    /// The body that a statement counts for. A function inside another answers for its own statements if it has `reads`.
    #[cfg(feature = "postgres")]
    pub fn reader() -> Option<Arc<Body>> {
        Self::with(|context| context?.bodies().find(|body| body.has_reads).cloned())
    }

    /// Whether any enclosing body that uses this cache passes the test.
    pub fn is_inside(&self, cache: &Components, test: impl Fn(&Body) -> bool) -> bool {
        self.bodies().any(|body| body.uses(cache) && test(body))
    }

    /// Whether the transaction or a write around the call is yet to remove one of these keys or tags.
    pub fn will_remove<'a>(&self, cache: &Components, names: impl Iterator<Item = &'a Key> + Clone) -> bool {
        self.deferred.as_ref().is_some_and(|deferred| deferred.may_remove(names.clone()))
            || self.is_inside(cache, |body| has_subject_of(&body.removed, names.clone()))
    }

    /// The key and the tags are as the store knows them. The tags are needed only where something may be removed.
    #[inline]
    pub fn surroundings<Tags: std::ops::Deref<Target = [Key]>>(
        &self,
        cache: &Components,
        key: &Key,
        tags: impl Fn() -> Tags,
    ) -> Surroundings {
        let imposed = match &self.loader_call {
            _ if self.is_refreshing => Some(Purpose::Force),
            Some(call) if call.is_refresh => Some(Purpose::Refresh),
            Some(_) => Some(Purpose::Warm),
            None => None,
        };
        if self.deferred.is_none() && self.body.is_none() {
            return Surroundings { imposed, ..Surroundings::default() };
        }
        let will_be_removed = self.will_remove(cache, std::iter::once(key).chain(&*tags()));
        let deferral = if self.serves_hits && !will_be_removed { Deferral::TakesHit } else { Deferral::RunsBody };
        Surroundings {
            deferral: self.deferred.as_ref().map(|_| deferral),
            imposed,
            is_inside_own_entry: will_be_removed || self.is_inside(cache, |body| body.loaded.contains(key)),
            is_inside_reads: self.bodies().any(|body| body.has_reads),
            is_nested: self.bodies().any(|body| body.open_read_set().is_some()),
        }
    }

    /// Tells the bodies around a call what it has read for this key.
    pub fn report(&self, handle: &Cache, key: &Key, inputs: &Inputs) {
        for (body, read_set) in self.bodies().filter_map(|body| Some((body, body.read_set.as_ref()?))) {
            if !body.uses(&handle.inner) {
                read_set.add(&Inputs::of_gap(Gap::OtherCache));
            } else if body.is_shared_by(handle) {
                read_set.add(&Inputs::of_gap(Gap::TenantInShared));
            } else if !body.removed.contains(key) {
                // A put that reads its own key does not depend on the entry that it replaces.
                read_set.add(inputs);
            }
        }
    }

    /// What the innermost body has read, for this many entries. Call it when that body has ended.
    pub fn close_read_set(&self, entries: usize) -> Inputs {
        let read_set = self.body.as_ref().and_then(|body| body.read_set.as_ref());
        read_set.map(|read_set| read_set.close(entries)).unwrap_or_default()
    }
}
