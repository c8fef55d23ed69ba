//! Tags that come from the body's result, for a load or a put.
//!
//! Their tokens can be taken only after the body, and an eviction leaves no trace in the store. But it is announced. So the
//! writer takes the tokens, waits until it has heard every announcement so far, and stores only if none since the start of
//! the body named one of the tags. A later eviction removes the token, as with any tag.

use std::time::Duration;

use crate::entry::{EntrySpec, Loaded};
use crate::inner::Cache;
use crate::key::{Key, MAX_TAGS};
use crate::metrics::{Function, Warning};
use crate::namespace::tags_of_entry;
use crate::store::{Lock, Store};
use crate::table::{LogMark, TagCells};

/// Listens for evictions from before a body starts.
pub(crate) struct Watch {
    store: Store,
    mark: LogMark,
    /// Evictions from this long before count too.
    lag: Duration,
}

impl Watch {
    /// `None` if no announcements arrive, so that nothing can be stored.
    pub async fn start(cache: &Cache, function: &Function, store: &Store, lag: Duration) -> Option<Box<Self>> {
        // Otherwise the late announcement of an earlier eviction would count against this body.
        if !store.hear_all(cache.inner.tuning.redis_timeout).await {
            function.warn_once_of_all_keys(
                Warning::NoResultTags,
                &"no message comes through Redis, or its shards are behind one endpoint",
            );
            return None;
        }
        Some(Box::new(Self { store: store.clone(), mark: cache.inner.local.mark_tag_log(), lag }))
    }

    /// Adds the result's tags to the lock. Gives the entry with all its tags, and the new ones as this process knows them.
    /// `None` if the value must not be stored.
    pub async fn finish(
        &self,
        cache: &Cache,
        function: &Function,
        lock: &mut Lock,
        spec: &EntrySpec,
        loaded: &Loaded,
    ) -> Option<(EntrySpec, TagCells)> {
        let Some(names) = new_names(cache, spec, &loaded.result_tags) else {
            function.count_unstorable(&spec.key, &"its result gives it over 255 tags, or one that cannot be written");
            return None;
        };
        if !names.is_empty() {
            lock.add_tags(&names).await.ok()?;
            self.store.hear_all(cache.inner.tuning.redis_timeout).await.then_some(())?;
        }
        let cells = cache.inner.local.capture_tags_at(&names, self.mark, self.lag);
        cells.are_alive().then(|| (spec.with_result_tags(&names), cells))
    }
}

fn new_names(cache: &Cache, spec: &EntrySpec, given: &[Key]) -> Option<Vec<Key>> {
    let mut names = tags_of_entry(cache.own_namespace(), given).filter(|_| !given.iter().any(Key::is_broken))?;
    names.retain(|name| !spec.tags.contains(name));
    (spec.tags.len() + names.len() <= MAX_TAGS).then_some(names)
}
