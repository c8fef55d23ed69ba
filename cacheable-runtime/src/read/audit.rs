//! Comparing a hit with what the body gives now.
//!
//! A write commits before it evicts, so for a moment even a correct program has a wrong entry. A
//! difference therefore counts only if the very same entry is still there a lease later.

use std::sync::Arc;

use super::Lookup;
use crate::codec::Stored;
use crate::key::Key;
use crate::observe::Count;
use crate::redis::TagTokens;
use crate::state::State;

const MAX_SUSPECTS: usize = 1024;

impl Lookup {
    pub(super) fn audit(&self, loaded: &Stored, write_id: u64, tokens: Option<TagTokens>) {
        let (subject, state) = (&self.subject, self.subject.state());
        subject.count(Count::Audits);
        let structure =
            |value: &Stored| value.as_ref().map(|value| subject.value_type.structure(&**value, state.tuning.codec));
        if self.old.as_ref().is_none_or(|cached| structure(cached) == structure(loaded)) {
            return;
        }
        let mut suspects = state.suspects.lock();
        if suspects.len() >= MAX_SUSPECTS || !suspects.insert(subject.key.clone()) {
            return;
        }
        drop(suspects);
        let (key, tags, site) = (subject.key.clone(), subject.tags.clone(), subject.site);
        let (lease, weak) = (state.tuning.lease, Arc::downgrade(state));
        state.tasks.service(async move {
            tokio::time::sleep(lease).await;
            let Some(state) = weak.upgrade() else { return };
            if state.remove_if_unchanged(&key, &tags, write_id, tokens).await {
                tracing::error!(function = site.name(), %key, "the cached value was out of date: a write does not evict this key");
                state.functions.of(site).count(Count::Mismatches);
            }
            state.suspects.lock().remove(&key);
        });
    }
}

impl State {
    async fn remove_if_unchanged(&self, key: &Key, tags: &[Key], write_id: u64, tokens: Option<TagTokens>) -> bool {
        let is_unchanged = match &self.redis {
            Some(redis) => {
                !self.backlog.blocks(redis, key, tags)
                    && redis.read_tags(tags).await == Ok(tokens)
                    && redis.discard(key, write_id).await == Ok(true)
            }
            None => {
                let original = self.local.original(key).and_then(|entry| entry.original);
                original.is_some_and(|original| {
                    original.write_id == write_id && self.local.clock.now() < original.expires_at
                })
            }
        };
        if is_unchanged {
            self.local.invalidate(key, false);
        }
        is_unchanged
    }
}
