//! The write path.
//!
//! ```text
//! admit known members -> a put takes the lock -> body -> admit -> store or evict
//! ```
//!
//! `call` is the typed edge that generated code uses. `deliver` takes changes to the tiers, and `replay`
//! takes those that failed there again.

mod call;
mod deferred;
mod deliver;
mod detach;
mod group;
mod replay;

use std::borrow::Cow;
use std::fmt::Display;
use std::sync::Arc;

use futures_util::future::{BoxFuture, join_all};

pub(crate) use self::deferred::deferred;
use crate::backlog::Change;
use crate::context::{ChangesByCache, Context, Held, Postponed, Target};
use crate::key::{Key, text_of};
use crate::local::{Claim, TagCells};
use crate::observe::{Count, Site, Warning};
use crate::redis::{Attempt, LockRequest, Removal};
use crate::state::Cache;
use crate::subject::{Grant, Loaded, Subject};

/// The most keys that the lists in one key or tag may stand for.
pub(crate) const MAX_LIST_KEYS: usize = 1_000_000;
pub(crate) const TOO_MANY_KEYS: &str = "its lists stand for over 1,000,000 keys";

/// What a write does to the cache once its body has succeeded.
pub struct Changes {
    site: &'static Site,
    cache: Option<Cache>,
    list: Vec<Change>,
    /// The template of a change that is not known until the body has returned.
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

    fn remove(&mut self, removal: Removal, key: Key) {
        let keys = key.with_items(MAX_LIST_KEYS).unwrap_or_else(|| {
            self.lose(&key, TOO_MANY_KEYS);
            vec![key]
        });
        self.list.extend(keys.into_iter().map(|key| Change::Remove(removal, key)));
    }

    fn lose(&self, key: &dyn Display, reason: &str) {
        if let Some(cache) = &self.cache {
            let function = cache.state.functions.of(self.site);
            function.count(Count::LostEvictions);
            function.warn_once(Warning::LostEviction, key, &reason);
        }
    }

    pub fn admit(&mut self, filter: &'static str, member: &dyn Display) {
        self.list.extend(text_of(member).map(|member| Change::Admit { filter: filter.to_owned(), member }));
    }

    fn admits(&self) -> Vec<Change> {
        self.list.iter().filter(|change| matches!(change, Change::Admit { .. })).cloned().collect()
    }
}

/// A write whose body may run. Dropped before it has finished, it treats the outcome as unknown: a
/// statement that failed or was cancelled can still commit.
struct Write {
    changes: Changes,
    put: Option<(Subject, PutRight)>,
    context: Context,
    /// Collects the changes of the attributes that are stacked on this one, so that all are delivered as one.
    own: Postponed,
}

enum PutRight {
    Redis(Grant),
    Local(Claim, TagCells),
}

impl Write {
    fn begin(changes: Changes, put: Option<Subject>) -> BoxFuture<'static, Box<Self>> {
        Box::pin(async move {
            let context = Context::current();
            let mut right = None;
            if let Some(cache) = changes.cache.as_ref().filter(|_| context.deferred.is_none()) {
                // A row is visible from its commit, which is before the admit that follows the body.
                let _ = cache.state.deliver(changes.admits()).await;
                if let Some(subject) = &put {
                    right = take_key(subject).await;
                }
            }
            Box::new(Self { changes, put: put.zip(right), context, own: Postponed::new() })
        })
    }

    /// The body's own reads of the keys and tags that it changes go to the database.
    fn context_of_body(&self) -> Context {
        let removed = |wanted: Removal| {
            let removals = self.changes.list.iter().filter_map(Change::removal);
            removals.filter(|(removal, _)| *removal == wanted).map(|(_, key)| key.clone()).collect()
        };
        let held = self.changes.cache.clone().map(|cache| {
            Arc::new(Held {
                cache,
                keys: removed(Removal::Evict),
                tags: removed(Removal::Tag),
                is_load: self.put.is_some(),
                has_used_backup: false.into(),
                slot_of: None,
                has_unlocked_slot: false,
                outer: self.context.held.clone(),
            })
        });
        Context {
            held: held.or_else(|| self.context.held.clone()),
            write: Some(self.own.clone()),
            ..self.context.clone()
        }
    }

    /// The changes that are for this write to deliver, and not for one around it or for `deferred`.
    fn take_changes(&mut self) -> ChangesByCache {
        if let Some(cache) = &self.changes.cache {
            self.own.take_over(cache, &mut self.changes.list);
        }
        let mut groups = self.own.close();
        let below = self.context.write.as_ref().filter(|_| self.changes.is_stacked);
        for (cache, changes) in &mut groups {
            for later in self.context.deferred.iter().chain(below) {
                later.take_over(cache, changes);
            }
        }
        groups
    }

    fn finish(mut self: Box<Self>, loaded: Option<Loaded>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            if let Some(((subject, right), loaded)) = self.put.take().zip(loaded) {
                let _ = subject.state().deliver(self.changes.admits()).await;
                self.changes.list.retain(|change| !matches!(change, Change::Admit { .. }));
                // A key that was left empty goes again with the other keys of the write, since it can be refilled from them.
                let is_alone = !self.changes.is_stacked && self.own.is_empty();
                let put = store(&subject, right, &loaded).await;
                if put == Put::Stored || (put == Put::Evicted && is_alone) {
                    self.changes.list.clear();
                }
            }
            // A failure is queued, counted and given to the hook. It is not the caller's.
            join_all(
                self.take_changes()
                    .into_iter()
                    .map(|(cache, changes)| async move { cache.state.deliver(changes).await }),
            )
            .await;
        })
    }
}

impl Drop for Write {
    fn drop(&mut self) {
        if let Some(template) = self.changes.awaited {
            self.changes
                .lose(&template, "the write was dropped or panicked before it had a result: add `detach = true`");
        }
        for (cache, changes) in self.take_changes() {
            cache.state.deliver_in_doubt(changes.into_iter().map(sparing_backup).collect());
        }
    }
}

/// A write that failed is a sign of a database in trouble, which is what backups are for.
fn sparing_backup(change: Change) -> Change {
    match change {
        Change::Remove(Removal::Evict, key) => Change::Remove(Removal::Expire, key),
        other => other,
    }
}

async fn take_key(subject: &Subject) -> Option<PutRight> {
    let state = subject.state();
    let Some(redis) = &state.redis else {
        return Some(PutRight::Local(
            state.local.seize(&subject.key, state.tuning.max_hold),
            state.local.capture_tags(&subject.tags),
        ));
    };
    match subject.lock(redis, LockRequest { seizes: true, ..LockRequest::default() }).await {
        Ok((Attempt::Granted(lock), tokens)) => Some(PutRight::Redis(Grant { lock, tokens })),
        _ => None,
    }
}

/// What a put did to its key.
#[derive(PartialEq)]
enum Put {
    Stored,
    Evicted,
    Nothing,
}

async fn store(subject: &Subject, right: PutRight, loaded: &Loaded) -> Put {
    let (state, mut life) = (subject.state(), subject.life(loaded));
    match (right, &state.redis) {
        (PutRight::Local(claim, tags), _) => {
            let entry = life.and_then(|life| subject.original(loaded, life, state.local.clock.now(), &tags));
            let done = if entry.is_some() { Put::Stored } else { Put::Evicted };
            if claim.replace(entry) { done } else { Put::Nothing }
        }
        (PutRight::Redis(grant), Some(redis)) => {
            let outcome = subject.store(redis, grant, loaded, &mut life, true).await;
            state.local.invalidate(&subject.key, false);
            match outcome {
                Ok(true) if life.is_some() => Put::Stored,
                // If the lock was lost, the script has evicted.
                Ok(_) => Put::Evicted,
                Err(_) => Put::Nothing,
            }
        }
        (PutRight::Redis(_), None) => Put::Nothing,
    }
}
