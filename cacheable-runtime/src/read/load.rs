//! Around the body: what its start means, and where its result goes.

use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::Instant;
use tracing::Span;

use super::Lookup;
use crate::clock::Moment;
use crate::codec::Stored;
use crate::local::{Claim, Landing};
use crate::observe::Count;
use crate::policy::Life;
use crate::redis::TagTokens;
use crate::subject::{Grant, Loaded};

/// How long a value stands in for Redis, counted from the start of its load.
const STAND_IN_LIFE: Duration = Duration::from_secs(1).saturating_sub(Moment::LAG);
/// The pause after a failed reload, while the old value is served.
const BACK_OFF: Duration = Duration::from_secs(1);

/// What a load may do with its result.
#[derive(Default)]
pub(super) enum Right {
    /// Share it with the flight, at most.
    #[default]
    None,
    Redis(Box<Grant>),
    Local(Box<Claim>),
    /// Compare it with the entry that was hit.
    Audit {
        write_id: u64,
        tokens: Option<TagTokens>,
    },
}

impl Lookup {
    /// Call just before the body starts. With `is_background`, the caller has its answer already.
    pub(super) fn begin_load(&mut self, is_background: bool) {
        let local = &self.subject.state().local;
        self.load_began = Some((local.sequence.next(), local.clock.now(), Instant::now()));
        self.context.errand.as_ref().inspect(|errand| errand.note_load());
        match self.right {
            _ if is_background => {}
            Right::Audit { .. } => self.count_hit(None),
            _ => self.count_miss(Count::Misses),
        }
    }

    /// Counts one run of the body, which may serve many lookups.
    pub(super) fn count_load(&self, is_unlocked: bool) -> Span {
        self.subject.count(Count::Loads);
        if is_unlocked {
            self.subject.count(Count::Unlocked);
        }
        tracing::debug_span!("cache.load", function = self.subject.site.name(), key = %self.subject.key)
    }

    pub(super) fn time_load(&self, is_ok: bool) {
        if !is_ok {
            self.subject.count(Count::Errors);
        }
        if let Some((.., started)) = self.load_began {
            self.subject.function().time_load(started.elapsed());
        }
    }

    pub(super) fn finish(mut self: Box<Self>, loaded: Loaded) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            let Some((began, began_at, _)) = self.load_began.take() else { return };
            let Some(value) = &loaded.stored() else {
                // Followers can get no clone, so they run their own bodies.
                if let Err(limit) = &loaded.value {
                    self.subject.refuse(limit);
                }
                return self.give_up();
            };
            if loaded.is_from_backup {
                // Its own backup stays, since the database may be in trouble.
                self.right = Right::None;
                self.has_loaded_from_backup = true;
            }
            let subject = &self.subject;
            let state = subject.state();
            if value.is_none() && self.context.errand.is_none() {
                state.watch.saw_absence(self.context.caller.as_deref());
            }
            let mut current_at = began;
            let stands_in_until = if state.redis.is_some() { began_at + STAND_IN_LIFE } else { Moment::NEVER };
            match (std::mem::take(&mut self.right), &state.redis) {
                (Right::Redis(grant), Some(redis)) => {
                    let (sent, sent_at, mut life) = (state.local.sequence.next(), Moment::now(), subject.life(&loaded));
                    if subject.store(redis, *grant, &loaded, &mut life, false).await == Ok(true) {
                        // No eviction came between the lock and the store, so the value was current when it left,
                        // unless this process owes Redis the eviction of a tag.
                        if self.tag_cells.are_alive() {
                            current_at = sent;
                        }
                        if let Some(Life { primary, .. }) = life {
                            self.keep_copy(
                                value,
                                subject.refresh_point(value, sent_at + primary - Moment::LAG, primary),
                                began,
                            );
                        }
                    }
                }
                (Right::Local(claim), None) => {
                    claim.store(
                        subject
                            .life(&loaded)
                            .and_then(|life| subject.original(&loaded, life, state.local.clock.now(), &self.tag_cells)),
                    );
                }
                (Right::Local(claim), Some(_)) => {
                    let cut = |life: Life| Life { primary: life.primary.min(STAND_IN_LIFE), fallback: Duration::ZERO };
                    let mut entry = subject
                        .life(&loaded)
                        .and_then(|life| subject.original(&loaded, cut(life), began_at, &self.tag_cells));
                    // Reloading ahead would only add to the load on a database that has lost its cache.
                    if let Some(entry) = &mut entry {
                        entry.fresh_until =
                            entry.original.as_ref().map_or(entry.fresh_until, |original| original.expires_at);
                    }
                    claim.store(entry);
                }
                (Right::Audit { write_id, tokens }, _) => return self.audit(value, write_id, tokens),
                _ => {}
            }
            self.share(value, current_at, stands_in_until);
        })
    }

    /// The body failed. Gives the old value, if there is one to answer with.
    pub(super) fn fail(&mut self) -> Option<Stored> {
        self.give_up();
        self.can_serve_old().then(|| self.take_old())?
    }

    /// Ends a load that has nothing to store or to share.
    pub(super) fn give_up(&mut self) {
        self.load_began = None;
        match std::mem::take(&mut self.right) {
            Right::Redis(grant) if self.old.is_some() => grant.lock.rest(BACK_OFF),
            Right::Local(_claim) if self.old.is_some() => self.rest_in_local(BACK_OFF),
            _ => {}
        }
        if let Some(leader) = self.leader.take() {
            leader.land(Landing::Failed);
        }
    }
}

impl Drop for Lookup {
    fn drop(&mut self) {
        // A cancelled load is not the body's fault, so it is merely abandoned.
        if self.load_began.is_some() && std::thread::panicking() {
            self.give_up();
        }
    }
}
