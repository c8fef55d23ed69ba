//! Limits on bodies running at once: a function's `max_loads`, and the cache's `max_unlocked_loads`.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout_at};

use super::Lookup;
use crate::context::{Context, Held};
use crate::key::Key;
use crate::state::{Cache, State};

#[derive(Clone, Copy)]
pub(super) struct Need {
    pub is_unlocked: bool,
    /// There is an old value to answer with, so the load is not worth a wait.
    pub can_do_without: bool,
}

#[derive(Default)]
pub(super) struct Slots {
    unlocked: Option<OwnedSemaphorePermit>,
    function: Option<OwnedSemaphorePermit>,
}

impl Lookup {
    /// `None` if the call is to do without its load.
    pub(super) async fn take_slots(&mut self, need: Need) -> Option<Slots> {
        let (state, site) = (Arc::clone(self.subject.state()), self.subject.site);
        let mut slots = Slots::default();
        // The function's own comes first, so that its queue holds none of the slots that all functions share.
        if let Some(limit) = &state.functions.of(site).loads
            && !self.context.holds(&state, |held| held.slot_of.is_some_and(|holder| std::ptr::eq(holder, site)))
        {
            slots.function = self.take_slot(limit, need, pending()).await?;
        }
        if need.is_unlocked && !self.context.holds(&state, |held| held.has_unlocked_slot) {
            slots.unlocked = self.take_slot(&state.unlocked_loads, need, state.unlocked_loads_hang()).await?;
            if slots.unlocked.is_some() {
                *state.last_unlocked_load.lock() = Instant::now();
            }
        }
        Some(slots)
    }

    /// `Some(None)` lets the body run without a slot. A call that is not shed queues until `is_hopeless`.
    async fn take_slot(
        &mut self,
        limit: &Arc<Semaphore>,
        need: Need,
        is_hopeless: impl Future<Output = ()>,
    ) -> Option<Option<OwnedSemaphorePermit>> {
        let at_once = Arc::clone(limit).try_acquire_owned();
        if at_once.is_ok() || need.can_do_without {
            return at_once.ok().map(Some);
        }
        let slot = Arc::clone(limit).acquire_owned();
        // Two bodies that each hold a slot that the other wants would otherwise wait for ever.
        let is_inside_slot =
            self.context.holds(self.subject.state(), |held| held.has_unlocked_slot || held.slot_of.is_some());
        if !self.sheds && !is_inside_slot {
            return Some(tokio::select! { biased; slot = slot => slot.ok(), () = is_hopeless => None });
        }
        match timeout_at(self.deadline(), slot).await {
            Ok(slot) => Some(slot.ok()),
            Err(_) => (!self.sheds).then_some(None),
        }
    }

    /// The context of a body that runs for these keys.
    pub(super) fn context_of_body(&self, keys: HashSet<Key>, slots: &Slots) -> Context {
        let held = Held {
            cache: Cache::clone(&self.subject.cache),
            keys,
            tags: HashSet::default(),
            is_load: true,
            has_used_backup: false.into(),
            slot_of: slots.function.as_ref().map(|_| self.subject.site),
            has_unlocked_slot: slots.unlocked.is_some(),
            outer: self.context.held.clone(),
        };
        Context { held: Some(Arc::new(held)), errand: None, ..self.context.clone() }
    }
}

impl State {
    /// Ends once no shared slot has changed hands for `max_hold`. Their bodies then hang, perhaps on a call in
    /// another task that queues behind them.
    async fn unlocked_loads_hang(&self) {
        loop {
            let idle_for = self.last_unlocked_load.lock().elapsed();
            let Some(left) = self.tuning.max_hold.checked_sub(idle_for) else { return };
            sleep(left + Duration::from_millis(1)).await;
        }
    }
}
