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
mod replay;

use std::borrow::Cow;
use std::fmt::Display;
use std::sync::Arc;

use futures_util::future::BoxFuture;

pub(crate) use self::deferred::deferred;
use crate::backlog::Change;
use crate::context::{Context, Held, Target};
use crate::key::{Key, text_of};
use crate::local::{Claim, TagCells};
use crate::redis::{Attempt, LockRequest, Removal};
use crate::state::Cache;
use crate::subject::{Grant, Loaded, Subject};

/// What a write does to the cache once its body has succeeded.
pub struct Changes {
    cache: Option<Cache>,
    list: Vec<Change>,
}

#[doc(hidden)]
impl Changes {
    pub fn new(target: Target<'_>) -> Self {
        Self { cache: target.cache().map(Cow::into_owned), list: Vec::new() }
    }

    pub fn evict(&mut self, key: Key) {
        self.list.push(Change::Remove(Removal::Evict, key));
    }

    pub fn evict_tag(&mut self, tag: Key) {
        self.list.push(Change::Remove(Removal::Tag, tag));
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
            Box::new(Self { changes, put: put.zip(right), context })
        })
    }

    /// The body's own reads of the keys that it changes go to the database.
    fn context_of_body(&self) -> Context {
        let keys = self.changes.list.iter().filter_map(|change| match change {
            Change::Remove(Removal::Evict, key) => Some(key.clone()),
            _ => None,
        });
        let held = self.changes.cache.clone().map(|cache| {
            Arc::new(Held {
                cache,
                keys: keys.collect(),
                slot_of: None,
                has_unlocked_slot: false,
                outer: self.context.held.clone(),
            })
        });
        Context { held: held.or_else(|| self.context.held.clone()), ..self.context.clone() }
    }

    fn finish(mut self: Box<Self>, loaded: Option<Loaded>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            let Some(cache) = self.changes.cache.clone() else { return };
            if let Some(((subject, right), loaded)) = self.put.take().zip(loaded) {
                let _ = cache.state.deliver(self.changes.admits()).await;
                self.changes.list.retain(|change| !matches!(change, Change::Admit { .. }));
                if store(&subject, right, &loaded).await {
                    self.changes.list.clear();
                }
            }
            // A failure is queued, counted and given to the hook. It is not the caller's.
            let _ = cache.change(std::mem::take(&mut self.changes.list)).await;
        })
    }
}

impl Drop for Write {
    fn drop(&mut self) {
        let changes = std::mem::take(&mut self.changes.list);
        match (&self.changes.cache, &self.context.deferred) {
            (Some(cache), Some(deferred)) => {
                deferred.lock().extend(changes.into_iter().map(|change| (cache.clone(), change)))
            }
            (Some(cache), None) => cache.state.deliver_in_doubt(changes.into_iter().map(sparing_backup).collect()),
            (None, _) => {}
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

/// False if the key is still to be evicted.
async fn store(subject: &Subject, right: PutRight, loaded: &Loaded) -> bool {
    let (state, mut life) = (subject.state(), subject.life(loaded));
    match (right, &state.redis) {
        (PutRight::Local(claim, tags), _) => {
            claim.replace(life.and_then(|life| subject.original(&loaded.value, life, state.local.clock.now(), &tags)))
        }
        (PutRight::Redis(grant), Some(redis)) => {
            // If the lock was lost, the script has evicted.
            let is_done = subject.store(redis, grant, &loaded.value, &mut life, true).await.is_ok();
            state.local.invalidate(&subject.key, false);
            is_done
        }
        (PutRight::Redis(_), None) => false,
    }
}
