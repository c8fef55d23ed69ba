//! Comparing a hit with what the body gives now, to find writes that forget to evict.
//!
//! A write commits before it evicts, so for a moment even a correct program has a wrong entry. A difference therefore
//! counts only if the very same entry is still there a while later.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use parking_lot::Mutex;

use crate::base::Tasks;
use crate::entry::EntrySpec;
use crate::follow::FollowStatus;
use crate::function::{Count, Function};
use crate::invalidation::Invalidator;
use crate::key::Key;
use crate::store::EntryId;
use crate::value::Stored;

const MAX_SUSPECTS: usize = 1024;

pub(crate) struct Auditor {
    /// Keys with a difference that a write may yet explain.
    suspects: Arc<Mutex<HashSet<Key>>>,
    delay: Duration,
    invalidator: Arc<Invalidator>,
    following: Arc<FollowStatus>,
    tasks: Tasks,
}

impl Auditor {
    pub fn new(delay: Duration, invalidator: Arc<Invalidator>, following: Arc<FollowStatus>, tasks: Tasks) -> Self {
        Self { suspects: Arc::default(), delay, invalidator, following, tasks }
    }

    pub fn compare(&self, function: &Arc<Function>, spec: &EntrySpec, id: &EntryId, cached: &Stored, loaded: &Stored) {
        function.count(Count::Audits);
        let structure = |value: &Stored| value.as_ref().map(|value| spec.value_type.structure(&**value, spec.codec));
        if structure(cached) == structure(loaded) {
            return;
        }
        let mut suspects = self.suspects.lock();
        if suspects.len() >= MAX_SUSPECTS || !suspects.insert(spec.key.clone()) {
            return;
        }
        drop(suspects);
        let (spec, id) = (spec.clone(), id.clone());
        let function = Arc::clone(function);
        let suspects = Arc::clone(&self.suspects);
        let invalidator = Arc::clone(&self.invalidator);
        let delay = self.delay;
        // The follower may be further behind than the delay.
        let is_followed =
            spec.policy.has_reads() || id.dependencies.as_ref().is_some_and(|all| !all.followed.is_empty());
        let follower = is_followed.then(|| self.following.passing_now());
        self.tasks.spawn_background(async move {
            tokio::time::sleep(delay).await;
            let is_settled = match follower {
                Some(has_passed) => has_passed.await,
                None => true,
            };
            if is_settled && invalidator.remove_if_current(&spec, &id).await == Ok(true) {
                let key = function.shown(&spec.key);
                tracing::error!(function = function.name, %key, "the cached value was out of date: a write does not evict this key");
                function.count(Count::Mismatches);
            }
            suspects.lock().remove(&spec.key);
        });
    }
}
