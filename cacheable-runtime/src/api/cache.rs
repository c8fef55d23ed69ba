//! The public methods of [`Cache`].

use std::fmt::Display;
use std::time::Duration;

use futures_util::future::Either;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Builder, Callers, EntryHandle, FilterHandle, deferred};
use crate::api::loader::Loader;
use crate::api::reporting;
use crate::base::{CoarseInstant, Error, ErrorKind};
use crate::call::write::deferred::deliver_or_defer;
use crate::call::write::{MAX_LIST_KEYS, TOO_MANY_KEYS};
use crate::config::Mode;
use crate::function::{Policy, Site};
use crate::invalidation::Invalidation;
use crate::key::{Key, Namespace, TagSet};
use crate::observe::monitor::Traffic;
use crate::observe::stats::Stats;
use crate::state::{Cache, Context, INSTALLED, Target};
use crate::store::{Listener, Removal, TtlChange};

/// Setting up.
impl Cache {
    /// Starts to describe a cache.
    pub fn builder() -> Builder {
        Builder::new()
    }

    /// An empty in-memory cache with the default settings, for one test to use through [`scope`](Self::scope).
    /// It follows Tokio's clock, which a test can pause.
    pub fn isolated() -> Self {
        Builder::new().isolated()
    }

    /// Makes this the cache of every annotated function in the process.
    ///
    /// # Errors
    /// If a cache has been installed already.
    pub fn install(&self) -> Result<(), Error> {
        INSTALLED
            .set(self.clone())
            .map_err(|_| Error::new(ErrorKind::AlreadyInstalled, "a cache is installed already; in tests, use `scope`"))
    }

    /// The cache that an annotated function would use here: that of the enclosing `scope`, or else the
    /// installed one.
    pub fn current() -> Option<Self> {
        Target::current().with(|cache, _| Some(cache.clone()))
    }

    /// Runs the future with this cache in place of the installed one. A spawned task keeps it through
    /// [`in_current_scope`](Self::in_current_scope).
    pub fn scope<F: Future>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        let (cache, future) = (Some(self.clone()), Box::pin(future));
        async move { Context { cache, ..Context::current() }.around(future).await }
    }

    /// Carries the present scope into a future that is to be spawned: its tenant, its `deferred`, and the cached function
    /// whose body is running.
    ///
    /// ```
    /// # async fn invoice(id: u64) {}
    /// # async fn run() {
    /// tokio::spawn(cacheable_runtime::Cache::in_current_scope(invoice(1)));
    /// # }
    /// ```
    pub fn in_current_scope<F: Future>(future: F) -> impl Future<Output = F::Output> + use<F> {
        Context::current().around(Box::pin(future))
    }

    /// Waits for detached writes, delivers pending evictions, frees this process's locks and stops the tasks. Later
    /// calls run as if Redis were down.
    ///
    /// # Errors
    /// If Redis took nothing for 2 s, or a detached write outlasted `max_hold`. [`Error::undelivered`] then lists what it never received.
    pub async fn shutdown(&self) -> Result<(), Error> {
        let inner = &self.inner;
        let unfinished_writes = inner.tasks.finish_writes(inner.config.max_hold).await;
        inner.store.release_all_locks();
        inner.tasks.drain(inner.config.redis_timeout * 2).await;
        let mut undelivered = inner.invalidator.flush().await;
        inner.following.stop_follower().await;
        inner.recovery.leave().await;
        inner.near.coherent_until(CoarseInstant::PAST);
        inner.tasks.stop();
        inner.tasks.join().await;
        undelivered.sort_unstable();
        undelivered.extend(std::iter::repeat_n("finish a detached write".to_owned(), unfinished_writes));
        if undelivered.is_empty() { Ok(()) } else { Err(Error::with_undelivered(undelivered, inner.config.logs_keys)) }
    }
}

/// Reading and keeping warm.
impl Cache {
    /// The read path without the attribute. It shares entries with functions that return `T` or `Option<T>`.
    ///
    /// ```
    /// use cacheable_runtime::{Policy, key};
    ///
    /// # async fn name(cache: cacheable_runtime::Cache, id: u64) -> std::io::Result<Option<String>> {
    /// cache.get_or_load(key!("user:<id>"), &Policy::new().sync(true), async || Ok(Some("Ada".to_owned()))).await
    /// # }
    /// ```
    ///
    /// # Errors
    /// Only the loader's own.
    pub async fn get_or_load<T, E, Load>(
        &self,
        key: impl Into<Key>,
        policy: &Policy,
        loader: impl FnOnce() -> Load,
    ) -> Result<Option<T>, E>
    where
        T: Serialize + DeserializeOwned + Clone + Send + Sync + 'static,
        Load: Future<Output = Result<Option<T>, E>>,
    {
        self.entry(key, policy).get_or_load(loader).await
    }

    /// One entry, for code without the attribute: with tags and a filter, to read without loading, or to put.
    pub fn entry(&self, key: impl Into<Key>, policy: &Policy) -> EntryHandle<'_> {
        EntryHandle::new(self, key.into(), *policy)
    }

    /// Makes the reads inside the future run their bodies and store the results, even where an entry is fresh. If a body
    /// fails, its caller gets the error, and the old entry stays unless `fallback_if` rejects that error. If the result cannot
    /// be stored, the key is evicted. A nested call expires its old entry first.
    ///
    /// It holds for every cache that the future uses, and it does not reach spawned tasks.
    pub fn refreshing<F: Future>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        let future = self.scope_namespace(future);
        async move { Context { is_refreshing: true, ..Context::current() }.around(future).await }
    }

    /// Names a way to call an annotated function, for warm-up, schedules and the reload queue.
    ///
    /// # Errors
    /// If the name is not 1 to 128 bytes of letters, digits and `_-.:/`.
    pub fn loader<A, Call, T, E>(
        &self,
        name: &str,
        call: impl Fn(A) -> Call + Send + Sync + 'static,
    ) -> Result<Loader<A>, Error>
    where
        A: Send + 'static,
        Call: Future<Output = Result<T, E>> + Send + 'static,
        E: Display,
    {
        Loader::new(self.clone(), name, call)
    }

    /// The filter that the builder was given under this name. In a namespace it has members of its own, and lets
    /// everything through until you rebuild it there.
    ///
    /// # Errors
    /// If there is none.
    pub fn filter(&self, name: &str) -> Result<FilterHandle, Error> {
        let filter = self
            .inner
            .filters
            .get(&self.qualify_name(name))
            .filter(|_| !name.contains('%'))
            .ok_or_else(|| Error::setting("filter", format_args!("none is named {name:?}")))?;
        Ok(FilterHandle { cache: self.clone(), filter })
    }
}

/// Changing entries.
///
/// An error from an eviction means that Redis has not confirmed it. It holds in this process at once, and is
/// replayed until Redis has it, so there is no need to try again. A list in a key or tag also stands for each of its
/// items, up to 1,000,000 keys.
impl Cache {
    /// Removes an entry everywhere, with its backup, any load of it that is under way, and the entries that were built from it.
    pub async fn evict(&self, key: impl Into<Key>) -> Result<(), Error> {
        self.evict_all([key]).await
    }

    /// Removes many entries, a thousand to a round trip.
    pub async fn evict_all(&self, keys: impl IntoIterator<Item = impl Into<Key>>) -> Result<(), Error> {
        self.remove(Removal::Evict, keys.into_iter().map(Into::into).collect()).await
    }

    /// As [`evict`](Self::evict), but the backup stays.
    pub async fn expire(&self, key: impl Into<Key>) -> Result<(), Error> {
        self.remove(Removal::Expire, vec![key.into()]).await
    }

    /// Removes every entry that has this tag, in constant time.
    pub async fn evict_tag(&self, tag: impl Into<Key>) -> Result<(), Error> {
        self.remove(Removal::Tag, vec![tag.into()]).await
    }

    async fn remove(&self, removal: Removal, keys: Vec<Key>) -> Result<(), Error> {
        static SITE: Site = Site::new(|| "evict");
        self.note_write(&SITE);
        let mut changes = Vec::with_capacity(keys.len());
        for key in keys {
            let keys = key.with_items(MAX_LIST_KEYS).ok_or_else(|| Error::setting("key", TOO_MANY_KEYS))?;
            changes.extend(keys.into_iter().flat_map(|key| self.removals(removal, key)));
        }
        deliver_or_defer(self, changes).await
    }

    /// Removes every entry under the prefix, by a scan. Filters, caller lists, locks and the mode stay.
    ///
    /// It fails if a server is out of reach or a Cluster slot is moving, and finishes that part in the background.
    /// It also fails, for good, on a server that refuses `SCAN`.
    ///
    /// In a [namespace](Self::namespace) it removes that namespace's entries only, as one eviction in constant time.
    pub async fn clear(&self) -> Result<(), Error> {
        match self.own_namespace().and_then(|namespace| namespace.tags().last()) {
            Some(tag) => deliver_or_defer(self, vec![Invalidation::Remove(Removal::Tag, tag.clone())]).await,
            None => self.inner.invalidator.clear().await,
        }
    }

    /// Makes an entry expire `ttl` from now, or never with [`Policy::NEVER`]. False if there is no entry.
    /// Unlike an eviction, it is not replayed. An entry with tags or nested calls lasts no longer than their tokens do.
    pub async fn set_ttl(&self, key: impl Into<Key>, ttl: Duration) -> Result<bool, Error> {
        let key = key.into();
        let tags = TagSet::new(self.own_namespace(), Some(&key), &[]).unwrap_or_default();
        self.inner.store.extend_tags(&tags, ttl).await?;
        let key = self.qualify(key);
        let has_changed = self.inner.store.change_ttl(&key, TtlChange::Set(ttl)).await;
        self.inner.near.invalidate(&key, Removal::SharedEntry);
        Ok(has_changed?)
    }

    /// The same as the function [`deferred`]. A namespace's handle also [scopes](Self::scope) the future.
    pub fn deferred<F: Future>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        deferred(self.scope_namespace(future))
    }
}

/// Following a database.
impl Cache {
    /// Waits until the follower has evicted for every commit before this call. Call it where a writer must read its own
    /// write, or use `CaughtUpLayer`.
    ///
    /// With `follow` it takes a few milliseconds. A process without that waits for the follower's next heartbeat, which
    /// takes up to 2 s.
    ///
    /// However it ends, also with an error or a time-out of yours, functions with `reads` in this process then return
    /// nothing older. If the follower has not got there, they do without their entries until it has.
    ///
    /// # Errors
    /// At once while Redis, the database or the follower is down. Also if the follower has not got there within `max_lag`
    /// and a second. Only other processes can then return older values, so a service can ignore the error.
    pub async fn caught_up(&self) -> Result<(), Error> {
        self.inner.following.caught_up(None).await
    }
}

/// Tenants and the off switch.
impl Cache {
    /// A cache with keys, tags, filters' members and locks of its own. It shares this one's connections, memory, limits,
    /// mode and counters, and costs only its handle. Names may be any text, and namespaces nest.
    ///
    /// ```
    /// # async fn handle_request() {}
    /// # async fn serve(cache: cacheable_runtime::Cache, tenant: &str) {
    /// cache.namespace(tenant).scope(handle_request()).await;
    /// # }
    /// ```
    ///
    /// From the first call on, a call that names no tenant is in doubt: a read runs its body, and a write evicts in every
    /// namespace. That is a call outside every scope, or one through the plain handle.
    pub fn namespace(&self, name: impl Display) -> Self {
        Self::within(&self.inner, Some(Namespace::new(self.own_namespace(), &name)))
    }

    /// The handle for entries that all tenants share, as the option `shared = true` marks them. A write of their key or tag
    /// in any namespace evicts them. A write through this handle also reaches every tenant's own entry.
    pub fn shared(&self) -> Self {
        Self { is_shared: true, ..Self::within(&self.inner, None) }
    }

    /// The name that [`namespace`](Self::namespace) was given. A queue's worker learns its tenant from that of
    /// [`current`](Self::current).
    pub fn namespace_name(&self) -> Option<&str> {
        self.own_namespace()?.names().last().map(String::as_str)
    }

    /// Lets a namespace's handle stand for its namespace in the future. Any other handle leaves the scope as it is.
    fn scope_namespace<F: Future>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        if self.namespace.is_some() { Either::Left(self.scope(future)) } else { Either::Right(Box::pin(future)) }
    }

    /// Sets this process's mode, for all namespaces. `cacheable mode` sets one for all processes. The cache only evicts
    /// while either of the two says so.
    pub fn set_mode(&self, mode: Mode) {
        self.inner.switch.set_own(mode);
    }

    /// The mode that holds now.
    pub fn mode(&self) -> Mode {
        self.inner.switch.mode()
    }
}

/// Observing and testing.
impl Cache {
    /// A snapshot of this process's counters.
    pub fn stats(&self) -> Stats {
        reporting::stats(&self.inner)
    }

    /// This process's hot keys, most-missed keys and top callers. Empty without a [`Monitor`](crate::Monitor).
    pub fn traffic(&self) -> Traffic {
        self.inner.sampler.traffic()
    }

    /// The block and allow lists. From the first call on, this process keeps a copy of them.
    pub fn callers(&self) -> Callers {
        self.inner.callers.keep_in_sync();
        Callers { cache: self.clone() }
    }

    /// Ages every entry of an in-memory cache by `time`, so that a test need not wait.
    ///
    /// # Errors
    /// If the cache uses Redis, whose clock is its own.
    pub fn advance(&self, time: Duration) -> Result<(), Error> {
        let is_moved = self.inner.store.advance(time);
        if is_moved { Ok(()) } else { Err(Error::setting("advance", "only an in-memory cache has a clock to move")) }
    }
}

crate::base::debug!(Cache, |this| in_memory: !this.inner.store.is_shared());
