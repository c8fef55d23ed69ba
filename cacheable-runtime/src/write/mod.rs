//! The write path.
//!
//! ```text
//! admit known members -> a put takes the lock -> body -> admit -> a put stores -> evict
//! ```
//!
//! A write that does not get to its end, through an error, a panic or a drop, is handled by the `Drop` of [`Write`].

pub(crate) mod deferred;
pub(crate) mod detach;

use std::borrow::Cow;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

use self::deferred::deliver_all;
use crate::context::{Body, Context, InvalidationsByCache, Postponed, Target};
use crate::entry::{Declared, EntrySpec, Loaded};
use crate::inner::Cache;
use crate::invalidator::Invalidation;
use crate::key::{Key, text_of};
use crate::metrics::{Count, Site, Warning};
use crate::result_tags::Watch;
use crate::store::{Lock, LockAttempt, LockRequest, Removal, Writer};
use crate::trace;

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
}

#[doc(hidden)]
impl Changes {
    pub fn new(site: &'static Site, target: Target<'_>) -> Self {
        Self { site, cache: target.cache().map(Cow::into_owned), list: Vec::new(), awaited: None, is_stacked: false }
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
            self.list.push(Invalidation::Admit { filter: cache.qualify_name(filter).into_owned(), member });
        }
    }

    /// Gives the entry that a put is to store. Its key is evicted unless that succeeds.
    pub(crate) fn put(&mut self, declared: Declared<'_>) -> Option<EntrySpec> {
        let cache = self.cache.as_ref()?;
        self.list.push(Invalidation::Remove(Removal::Evict, cache.qualify(declared.key.clone())));
        let function = cache.inner.functions.of(self.site);
        EntrySpec::new(declared, cache.own_namespace(), function, &cache.inner.tuning)
            .filter(|_| cache.inner.caches(function))
    }

    fn remove(&mut self, removal: Removal, key: Key) {
        let Some(cache) = &self.cache else { return };
        let keys = key.with_items(MAX_LIST_KEYS).unwrap_or_else(|| {
            self.count_lost(&key, TOO_MANY_KEYS);
            vec![key]
        });
        self.list.extend(keys.into_iter().map(|key| Invalidation::Remove(removal, cache.qualify(key))));
    }

    fn count_lost(&self, key: &dyn Display, reason: &str) {
        if let Some(cache) = &self.cache {
            let function = cache.inner.functions.of(self.site);
            function.count(Count::LostEvictions);
            function.warn_once(Warning::LostEviction, key, &reason);
        }
    }

    fn admits(&self) -> Vec<Invalidation> {
        self.list.iter().filter(|invalidation| invalidation.removal().is_none()).cloned().collect()
    }
}

/// A write whose body may run. If it is dropped before it has finished, its outcome is unknown: a statement that failed
/// or was cancelled can still commit.
pub(crate) struct Write {
    pub changes: Changes,
    put: Option<(EntrySpec, Lock)>,
    /// For a put with tags from its result.
    watch: Option<Box<Watch>>,
    context: Context,
    /// Collects the invalidations of the attributes that are stacked on this one, so that all are delivered as one.
    own: Postponed,
}

impl Write {
    pub fn begin(changes: Changes, put: Option<EntrySpec>) -> BoxFuture<'static, Box<Self>> {
        Box::pin(async move {
            let context = Context::current();
            let (mut lock, mut watch) = (None, None);
            if let Some(cache) = changes.cache.as_ref().filter(|_| context.deferred.is_none()) {
                // A row is visible from its commit, which is before the admit that follows the body.
                let _ = cache.inner.invalidator.deliver(changes.admits()).await;
                if let Some(spec) = &put
                    && let Ok(LockAttempt::Granted(granted)) = cache.inner.store.lock(spec, LockRequest::Put).await
                {
                    if spec.policy.result_tags != 0 {
                        let function = cache.inner.functions.of(changes.site);
                        watch = Watch::start(cache, function, &cache.inner.store, Duration::ZERO).await;
                    }
                    lock = (spec.policy.result_tags == 0 || watch.is_some()).then_some(granted);
                }
            }
            Box::new(Self { changes, put: put.zip(lock), watch, context, own: Postponed::new() })
        })
    }

    /// The entry that this write will try to store.
    pub fn put_spec(&self) -> Option<&EntrySpec> {
        self.put.as_ref().map(|(spec, _)| spec)
    }

    /// The body's own reads of the keys and tags that it changes go to the database.
    pub fn context_of_body(&self) -> Context {
        let removed = |wanted: Removal| {
            let removals = self.changes.list.iter().filter_map(Invalidation::removal);
            removals.filter(|(removal, _)| *removal == wanted).map(|(_, key)| key.clone()).collect()
        };
        let body = self.changes.cache.clone().map(|cache| {
            Arc::new(Body {
                cache,
                keys: removed(Removal::Evict),
                tags: removed(Removal::Tag),
                is_load: self.put.is_some(),
                has_reads: false,
                has_used_backup: false.into(),
                permit_of: None,
                has_unlocked_permit: false,
                outer: self.context.body.clone(),
            })
        });
        Context {
            body: body.or_else(|| self.context.body.clone()),
            write: Some(self.own.clone()),
            ..self.context.clone()
        }
    }

    /// From here on, no key is waiting for the result.
    pub fn body_returned(&mut self) {
        self.changes.awaited = None;
    }

    /// The body has succeeded. A put has `loaded`.
    pub fn finish(mut self: Box<Self>, loaded: Option<Loaded>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            if let (Some(cache), Some((spec, lock)), Some(loaded)) =
                (self.changes.cache.clone(), self.put.take(), loaded)
            {
                let _ = cache.inner.invalidator.deliver(self.changes.admits()).await;
                self.changes.list.retain(|invalidation| invalidation.removal().is_some());
                if self.store(&cache, &spec, lock, &loaded).await {
                    self.changes.list.clear();
                }
            }
            deliver_all(self.take_invalidations()).await;
        })
    }

    /// False if the put's key is still to be evicted.
    async fn store(&self, cache: &Cache, spec: &EntrySpec, mut lock: Lock, loaded: &Loaded) -> bool {
        let function = cache.inner.functions.of(self.changes.site);
        let span = trace::put(function.name, function.shown(&spec.key));
        let mut with_result_tags = None;
        if let Some(watch) = &self.watch {
            let Some((spec, _)) = watch.finish(cache, function, &mut lock, spec, loaded).await else { return false };
            with_result_tags = Some(spec);
        }
        let saved = lock.store(with_result_tags.as_ref().unwrap_or(spec), loaded, Writer::Put).await;
        let is_stored = saved.as_ref().is_ok_and(|saved| saved.is_accepted && saved.ttls.is_some());
        trace::conclude(&span, if is_stored { "stored" } else { "evicted" }, cache.inner.store.tier());
        cache.inner.near.invalidate(&spec.key, Removal::Evict);
        let Ok(saved) = saved else { return false };
        if let Some(reason) = &saved.refusal {
            function.count_unstorable(&spec.key, reason);
        }
        // A put that stores nothing has evicted. But the key can be refilled from the other keys of the write, if there
        // are any, so it goes again with them.
        let is_alone = !self.changes.is_stacked && self.own.is_empty();
        is_stored || is_alone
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
            let reason = "the write was dropped or panicked before it had a result: add `detach = true`";
            self.changes.count_lost(&template, reason);
        }
        for (cache, list) in self.take_invalidations() {
            cache.inner.invalidator.deliver_in_doubt(list.into_iter().map(sparing_backup).collect());
        }
    }
}

/// A write that failed is a sign of a database in trouble, which is what backups are for.
fn sparing_backup(invalidation: Invalidation) -> Invalidation {
    match invalidation {
        Invalidation::Remove(Removal::Evict, key) => Invalidation::Remove(Removal::Expire, key),
        other => other,
    }
}
