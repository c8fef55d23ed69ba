//! What a load and a put do between the grant of the lock and the store.
//!
//! The tokens of tags from the result can be taken only after the body, and an eviction leaves no trace in the store. But it is
//! announced. So the writer takes the tokens, waits until it has heard every announcement so far, and stores only if none since
//! the start of the body named one of the tags. A later eviction removes the token, as with any tag.

use std::sync::Arc;
use std::time::Duration;

use crate::base::CoarseInstant;
use crate::entry::{EntrySpec, Loaded};
use crate::function::{Count, Function, Warning};
use crate::inputs::{Dependencies, Gap, Inputs, LogMark};
use crate::key::{Key, table_tag, tokens_in};
use crate::state::Cache;
use crate::store::{Lock, Saved, Store, StoreResult, TTL_UNDER_HOLD, Writer};

/// The right to store one entry. Dropping it frees the lock.
pub(crate) struct Fill {
    lock: Lock,
    short_ttl: Option<Duration>,
    /// For tags from the result.
    watch: Option<Box<EvictionWatch>>,
    /// The store is this process's own, so the dependencies need no tokens.
    is_in_memory: bool,
}

/// Listens for evictions from before the body starts.
struct EvictionWatch {
    store: Store,
    mark: LogMark,
    began_at: CoarseInstant,
    /// Evictions from this long before count too.
    lag: Duration,
}

/// Whose entry is being filled.
#[derive(Clone, Copy)]
pub(crate) struct Filler<'a> {
    pub cache: &'a Cache,
    pub function: &'a Function,
    pub spec: &'a EntrySpec,
}

impl Fill {
    /// Learns what can be learned only between the grant and the body. `lag` is how far behind the body's database can be.
    /// `None` if the result could not be stored.
    pub async fn begin(filler: Filler<'_>, store: &Store, lock: Lock, lag: Duration) -> Option<Self> {
        let Filler { cache, function, spec } = filler;
        let mut fill = Self { short_ttl: lock.short_ttl(), lock, watch: None, is_in_memory: !store.is_shared() };
        if !lag.is_zero() {
            let lag_left = Box::pin(cache.inner.lag_left(store, spec)).await;
            fill.short_ttl = fill.short_ttl.into_iter().chain(lag_left).min();
        }
        if spec.policy.has_result_tags() {
            // Otherwise the late announcement of an earlier eviction would count against this body.
            if !Box::pin(store.wait_for_invalidations(cache.inner.config.redis_timeout)).await {
                let reason = "no message comes through Redis, or its shards are behind one endpoint";
                function.warn_once_of_all_keys(Warning::NoResultTags, &reason);
                return None;
            }
            let (mark, began_at) =
                (cache.inner.local.tags.log.mark(cache.inner.local.now()), cache.inner.config.clock.now());
            fill.watch = Some(Box::new(EvictionWatch { store: store.clone(), mark, began_at, lag }));
        }
        Some(fill)
    }

    /// Adds to the value's inputs all that the body's read set lacks.
    pub async fn complete_inputs(&self, filler: Filler<'_>, loaded: &mut Loaded) {
        loaded.inputs.shorten(self.short_ttl);
        if let Some(watch) = &self.watch {
            let of_result = Box::pin(watch.inputs(filler, &loaded.result_tags, &loaded.derived_tags)).await;
            loaded.inputs = loaded.inputs.and(&of_result.unwrap_or_else(|| Inputs::of_gap(Gap::Overtaken)));
        }
    }

    /// `None` if the value has inputs that nothing would evict it for. The old entry is then left alone.
    pub async fn store(self, filler: Filler<'_>, loaded: &Loaded, writer: Writer) -> Option<StoreResult<Saved>> {
        let Filler { function, spec, .. } = filler;
        match loaded.inputs.gap {
            None => {}
            Some(Gap::NoTokens) if self.is_in_memory => {}
            Some(gap) => {
                let count = |advice| function.count_for_reason(Count::Unstorable, Warning::Unstorable, advice);
                gap.advice().into_iter().for_each(count);
                return None;
            }
        }
        let saved = self.lock.store(spec, loaded, writer).await;
        if let Ok(Saved { refusal: Some(reason), .. }) = &saved {
            function.count_unstorable(&spec.key, reason);
        }
        Some(saved)
    }

    pub fn cool_down(self, time: Duration) {
        self.lock.cool_down(time);
    }
}

impl EvictionWatch {
    /// `None` if the value must not be stored.
    async fn inputs(&self, filler: Filler<'_>, given: &[Key], derived: &[Key]) -> Option<Inputs> {
        let Some(mut names) = filler.spec.tags.added_by(filler.cache.own_namespace(), given) else {
            let reason = "its result gives it over 255 tags, or one that cannot be written";
            filler.function.count_unstorable(&filler.spec.key, &reason);
            return None;
        };
        let unknown: Vec<Key> =
            derived.iter().filter(|tag| !names.contains(tag) && !filler.spec.tags.contains(tag)).cloned().collect();
        names.extend(unknown);
        if names.is_empty() {
            return Some(Inputs::default());
        }
        let inner = &filler.cache.inner;
        // Captured first, as a store in memory needs.
        let early_cells = inner.local.tags.capture(&names);
        let state = self.store.take_tokens(&names).await.ok()?;
        self.store.wait_for_invalidations(inner.config.redis_timeout).await.then_some(())?;
        let cells = inner.local.tags.capture_at(&names, self.mark, self.lag);
        if !(early_cells.are_alive() && cells.are_alive()) {
            let was_evicted = |tag: &&Key| !inner.local.tags.log.are_untouched([*tag], self.mark, self.lag);
            names.iter().find(was_evicted).into_iter().for_each(|tag| inner.following.count_refused_store(tag));
            return None;
        }
        let mut inputs = Inputs { short_ttl: state.is_on_hold.then_some(TTL_UNDER_HOLD), ..Inputs::default() };
        inputs.shorten(inner.following.lag_left(&names, self.began_at));
        // The entry's digest covers the tokens of rows, but not those of whole tables.
        let followed = tokens_in(&names).into_iter().filter(|&token| names.contains(&table_tag(token))).collect();
        let dependencies = Dependencies { tags: names.into_iter().zip(state.tokens).collect(), followed, cells };
        Some(Inputs { dependencies: Some(Arc::new(dependencies)), ..inputs })
    }
}
