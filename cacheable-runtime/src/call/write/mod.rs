//! The write path.
//!
//! ```text
//! admit known members -> a put takes the lock -> body -> admit -> a put stores -> evict
//! ```
//!
//! A write that does not get to its end, through an error, a panic or a drop, is handled by the `Drop` of [`Write`].

pub(crate) mod deferred;
pub(crate) mod detach;
mod reach;

use std::borrow::Cow;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

use self::deferred::deliver_all;
use crate::base::trace;
use crate::call::fill::{Fill, Filler};
use crate::call::read::describe;
use crate::entry::{Declared, EntrySpec, Loaded};
use crate::function::{Count, Site, Warning};
use crate::inputs::ReadSet;
use crate::invalidation::Invalidation;
use crate::key::{Key, text_of};
use crate::state::{
    Body, Cache, Context, InvalidationsByCache, OpenTransaction, Plan, Postponed, Purpose, Surroundings, Target,
    TransactionState,
};
use crate::store::{LockAttempt, LockRequest, Removal, Writer};

/// The most keys that the lists in one key or tag may stand for.
pub(crate) const MAX_LIST_KEYS: usize = 1_000_000;
pub(crate) const TOO_MANY_KEYS: &str = "its lists stand for over 1,000,000 keys";

/// What a write does to the cache once its body has succeeded. Generated code fills it in.
pub struct Changes {
    site: &'static Site,
    pub(crate) cache: Option<Cache>,
    list: Vec<Invalidation>,
    /// The template of a key or tag that is not known until the body has returned.
    awaited: Option<&'static str>,
    /// Another write attribute is below this one, and so around it.
    is_stacked: bool,
    /// Its body's statements commit after it has returned.
    is_in_transaction: bool,
    /// The same, but the driver reports the commit, so its evictions need no hold.
    is_in_reported_transaction: bool,
}

#[doc(hidden)]
impl Changes {
    pub fn new(site: &'static Site, target: Target<'_>) -> Self {
        let cache = if target.is_wanted { target.cache().map(Cow::into_owned) } else { None };
        cache.iter().for_each(|cache| cache.note_write(site));
        let is_in_transaction = target.transaction > TransactionState::Reported;
        let is_in_reported_transaction = target.transaction == TransactionState::Reported;
        Self {
            site,
            cache,
            list: Vec::new(),
            awaited: None,
            is_stacked: false,
            is_in_transaction,
            is_in_reported_transaction,
        }
    }

    pub fn awaits_result(&mut self, template: &'static str) {
        self.awaited = Some(template);
    }

    pub fn stacked(&mut self) {
        self.is_stacked = true;
    }

    pub fn evict(&mut self, key: Key) {
        self.remove(Removal::Evict, key);
    }

    pub fn evict_tag(&mut self, tag: Key) {
        self.remove(Removal::Tag, tag);
    }

    pub fn admit(&mut self, filter: &str, member: &dyn Display) {
        if let Some((cache, member)) = self.cache.as_ref().zip(text_of(member)) {
            self.list.extend(cache.admits(filter, member));
        }
    }

    /// Gives the entry that a put is to store. Its key is evicted unless that succeeds.
    pub(crate) fn put(&mut self, declared: Declared<'_>) -> Option<EntrySpec> {
        let cache = self.cache.as_ref()?;
        self.list.extend(cache.removals(Removal::Evict, declared.key.clone()));
        let function = cache.inner.functions.of(self.site);
        let spec = EntrySpec::new(declared, cache.own_namespace(), function, &cache.inner.config)?;
        // It may store where a read of its entry could.
        let call = describe(Target::current(), cache, function, declared.policy, Purpose::Call);
        (Plan::new(call, Surroundings::default()).bypass.is_none() && !self.is_in_reported_transaction).then_some(spec)
    }

    fn remove(&mut self, removal: Removal, key: Key) {
        let Some(cache) = &self.cache else { return };
        let keys = key.with_items(MAX_LIST_KEYS).unwrap_or_else(|| {
            self.count_lost(&key, TOO_MANY_KEYS);
            vec![key]
        });
        self.list.extend(keys.into_iter().flat_map(|key| cache.removals(removal, key)));
    }

    fn count_lost(&self, key: &dyn Display, reason: &str) {
        if let Some(cache) = &self.cache {
            let function = cache.inner.functions.of(self.site);
            function.count(Count::LostEvictions);
            function.warn_once(Warning::LostEviction, key, &reason);
        }
    }

    async fn deliver_admits(&self) {
        let admits: Vec<_> =
            self.list.iter().filter(|invalidation| invalidation.removal().is_none()).cloned().collect();
        if let Some(cache) = self.cache.as_ref().filter(|_| !admits.is_empty()) {
            let _ = Box::pin(cache.inner.invalidator.deliver(admits)).await;
        }
    }
}

/// A write whose body may run. If it is dropped before it has finished, its outcome is unknown: a statement that failed
/// or was cancelled can still commit.
pub(crate) struct Write {
    pub changes: Changes,
    put: Option<(Box<EntrySpec>, Fill)>,
    context: Context,
    /// Collects the invalidations of the attributes that are stacked on this one, so that all are delivered as one.
    own: Postponed,
}

impl Write {
    pub fn begin(mut changes: Changes, put: Option<EntrySpec>) -> BoxFuture<'static, Box<Self>> {
        // What only a put or an admit needs is boxed, here and in `finish`, to keep the future of an eviction small.
        let put = put.map(Box::new);
        Box::pin(async move {
            let context = Context::current();
            changes.is_in_transaction |= context.is_in_transaction;
            if let Some(cache) =
                changes.cache.as_ref().filter(|_| changes.is_in_transaction && context.deferred.is_none())
            {
                let advice = "to spare the database that, run the whole transaction inside `deferred`; if the connection was in \
                    none, give it a concrete type and turn on the feature `sqlx` or `diesel-async`";
                cache.inner.functions.of(changes.site).count_for_reason(Count::HeldEvictions, Warning::Held, advice);
            }
            let mut fill = None;
            // A put in a transaction only evicts, so that a rollback leaves nothing behind.
            if let Some(cache) =
                changes.cache.as_ref().filter(|_| context.deferred.is_none() && !changes.is_in_transaction)
            {
                // A row is visible from its commit, which is before the admit that follows the body.
                changes.deliver_admits().await;
                let (store, function) = (&cache.inner.store, cache.inner.functions.of(changes.site));
                if let Some(spec) = &put
                    && let Ok(LockAttempt::Granted(lock)) = Box::pin(store.lock(spec, LockRequest::Put)).await
                {
                    fill = Fill::begin(Filler { cache, function, spec }, store, lock, Duration::ZERO).await;
                }
            }
            Box::new(Self { changes, put: put.zip(fill), context, own: Postponed::new() })
        })
    }

    /// The entry that this write will try to store.
    pub fn put_spec(&self) -> Option<&EntrySpec> {
        self.put.as_ref().map(|(spec, _)| &**spec)
    }

    /// The body's own reads of the keys and tags that it changes go to the database.
    pub fn context_of_body(&self) -> Context {
        let (write, is_in_transaction) = (Some(self.own.clone()), self.changes.is_in_transaction);
        let Some(cache) = &self.changes.cache else {
            return Context { write, is_in_transaction, ..self.context.clone() };
        };
        let body = Body {
            removed: self.changes.list.iter().filter_map(Invalidation::removal).map(|(_, name)| name.clone()).collect(),
            read_set: self.put.as_ref().map(|_| ReadSet::default()),
            ..self.context.new_body(cache)
        };
        Context { body: Some(Arc::new(body)), write, is_in_transaction, ..self.context.passing_on(cache) }
    }

    /// From here on, no key is waiting for the result.
    pub fn body_returned(&mut self) {
        self.changes.awaited = None;
    }

    /// The body has succeeded. A put has `loaded`.
    pub fn finish(mut self: Box<Self>, loaded: Option<Loaded>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            if let (Some(cache), Some((spec, fill)), Some(loaded)) =
                (self.changes.cache.clone(), self.put.take(), loaded)
                // The body may have left a transaction open.
                && !OpenTransaction::is_in_this_task()
            {
                self.changes.deliver_admits().await;
                self.changes.list.retain(|invalidation| invalidation.removal().is_some());
                let filler =
                    Filler { cache: &cache, function: cache.inner.functions.of(self.changes.site), spec: &spec };
                if Box::pin(store(filler, fill, loaded)).await {
                    self.changes.list.retain(|left| left.removal().is_some_and(|(removal, _)| removal.is_shared()));
                }
            }
            deliver_all(self.take_invalidations(), self.changes.is_in_transaction).await;
        })
    }

    /// The invalidations that are for this write to deliver, and not for `deferred` or the attribute below.
    fn take_invalidations(&mut self) -> InvalidationsByCache {
        if let Some(cache) = &self.changes.cache {
            self.own.take_over(cache, &mut self.changes.list);
        }
        let mut groups = self.own.close();
        let below = self.context.write.as_ref().filter(|_| self.changes.is_stacked);
        for (cache, list) in &mut groups {
            for later in self.context.deferred.iter().chain(below) {
                later.take_over(cache, list);
            }
        }
        groups
    }
}

impl Drop for Write {
    fn drop(&mut self) {
        if let Some(template) = self.changes.awaited {
            let reason = format!("the write ended before it had a result for {template}: remove `detach = false`");
            self.changes.count_lost(&template, &reason);
        }
        for (cache, list) in self.take_invalidations() {
            let list = list.into_iter().map(sparing_backup);
            let list = list.map(|one| if self.changes.is_in_transaction { one.uncommitted() } else { one });
            let list: Vec<Invalidation> = list.collect();
            OpenTransaction::repeat_after_commit(&cache, &list);
            cache.inner.invalidator.deliver_in_doubt(list);
        }
    }
}

/// Stores a put's value, or evicts its key. False if the key is still to be evicted.
async fn store(filler: Filler<'_>, fill: Fill, mut loaded: Loaded) -> bool {
    let Filler { cache, function, spec } = filler;
    let span = trace::put(function.name, function.shown(&spec.key));
    fill.complete_inputs(filler, &mut loaded).await;
    let connections = cache.inner.store.connections();
    let saved = fill.store(filler, &loaded, Writer::Put).await.and_then(Result::ok);
    let is_stored = saved.as_ref().is_some_and(|saved| saved.is_accepted && saved.ttls.is_some());
    trace::conclude(&span, if is_stored { "stored" } else { "evicted" }, cache.inner.store.tier());
    if saved.is_some() {
        cache.inner.invalidator.note_replaced(&spec.key, connections);
    }
    saved.is_some()
}

/// A write that failed is a sign of a database in trouble, which is what backups are for.
fn sparing_backup(invalidation: Invalidation) -> Invalidation {
    match invalidation {
        Invalidation::Remove(Removal::Evict, key) => Invalidation::Remove(Removal::Expire, key),
        other => other,
    }
}
