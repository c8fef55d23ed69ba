//! How one call may use the cache, or why it may not. [`Plan::new`] is the only place that decides this.
//!
//! The rule: when the cache cannot know that an answer is right, the call runs its body.

use crate::function::{Coverage, Reason};
use crate::state::transaction::TransactionState;

/// What a call does with its entry.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Purpose {
    /// The application wants a value.
    Call,
    /// The same, but a hit also runs the body, to compare the two.
    Audit,
    /// A `Loader` wants the entry to be there. It waits for other processes, and takes no stale value for an answer.
    Warm,
    /// The same, but it reloads the entry that is there when it starts.
    Refresh,
    /// Inside `refreshing`: it loads and stores, whatever is there and whoever else is loading.
    Force,
    /// It takes a fresh entry. Without one it waits for nobody, and stores nothing.
    Peek,
    /// It runs its own body, within the load limits.
    Uncached,
    /// It runs its own body at once. It may hold something that the loads in the limiter's queue are waiting for.
    Bare,
}

impl Purpose {
    pub fn is_for_loader(self) -> bool {
        matches!(self, Self::Warm | Self::Refresh)
    }

    pub fn ignores_entry(self) -> bool {
        matches!(self, Self::Force | Self::Uncached | Self::Bare)
    }
}

/// What a call knows of itself.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    /// `Call`, `Audit` or `Peek`.
    pub purpose: Purpose,
    /// Its `condition`.
    pub is_wanted: bool,
    pub has_key: bool,
    /// Neither the mode nor a setting has turned its function off.
    pub is_on: bool,
    pub lacks_tenant: bool,
    pub transaction: TransactionState,
    pub coverage: Coverage,
}

/// What the futures around a call mean for it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Surroundings {
    pub deferral: Option<Deferral>,
    /// From `refreshing` or a `Loader`.
    pub imposed: Option<Purpose>,
    pub is_inside_own_entry: bool,
    pub is_inside_reads: bool,
    /// The result of a body around it is to be stored.
    pub is_nested: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Deferral {
    RunsBody,
    /// Inside `deferred_with_hits`, which has not evicted the entry.
    TakesHit,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Plan {
    pub purpose: Purpose,
    pub bypass: Option<Reason>,
    /// It tells the bodies around it what it reads.
    pub is_nested: bool,
}

impl Plan {
    #[inline(always)]
    pub fn new(call: Call, around: Surroundings) -> Self {
        let plan = |purpose, bypass| Self { purpose, bypass, is_nested: around.is_nested };
        let never_waits = call.purpose == Purpose::Peek || around.deferral.is_some();
        if let Some(bypass) = reason_to_run_at_once(call, around) {
            plan(Purpose::Bare, Some(bypass))
        } else if let Some(bypass) = reason_not_to_cache(call) {
            plan(if never_waits { Purpose::Bare } else { Purpose::Uncached }, Some(bypass))
        } else if never_waits {
            plan(if around.imposed == Some(Purpose::Force) { Purpose::Bare } else { Purpose::Peek }, None)
        } else {
            plan(around.imposed.unwrap_or(call.purpose), None)
        }
    }

    /// Whether a value in this process's memory will do. It can be a second old, and has no tokens, so a nested call takes none.
    #[inline(always)]
    pub fn takes_local_hit(self) -> bool {
        matches!(self.purpose, Purpose::Call | Purpose::Peek) && !self.is_nested
    }
}

#[inline(always)]
fn reason_to_run_at_once(call: Call, around: Surroundings) -> Option<Reason> {
    let has_reads = call.coverage != Coverage::Unneeded;
    Some(match (around.deferral, call.transaction) {
        _ if !call.is_wanted => Reason::Condition,
        _ if !call.has_key => Reason::BrokenKey,
        (Some(Deferral::RunsBody), _) => Reason::Deferred,
        // A transaction evicts nothing for `reads`, so it could not know which hits it has made old.
        (Some(Deferral::TakesHit), _) if has_reads => Reason::Deferred,
        _ if around.is_inside_own_entry => Reason::OwnEntry,
        (None, TransactionState::Open | TransactionState::Reported) => Reason::Transaction,
        (None, TransactionState::Assumed) => Reason::AssumedTransaction,
        _ if around.is_inside_reads && !has_reads => Reason::InsideReads,
        _ => return None,
    })
}

#[inline(always)]
fn reason_not_to_cache(call: Call) -> Option<Reason> {
    if !call.is_on {
        Some(Reason::Off)
    } else if call.lacks_tenant {
        Some(Reason::NoTenant)
    } else if call.coverage == Coverage::Unfollowed {
        Some(Reason::Unfollowed)
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use Purpose::{Bare, Force, Peek, Uncached, Warm};

    use super::*;

    #[test]
    fn each_case_has_its_purpose_and_its_reason() {
        let call = Call {
            purpose: Purpose::Call,
            is_wanted: true,
            has_key: true,
            is_on: true,
            lacks_tenant: false,
            transaction: TransactionState::None,
            coverage: Coverage::Unneeded,
        };
        let followed = Call { coverage: Coverage::Current { connections: 0 }, ..call };
        let in_transaction = Call { transaction: TransactionState::Open, ..call };
        let no_tenant = Call { lacks_tenant: true, ..call };
        let plain = Surroundings::default();
        let with_hits = Surroundings { deferral: Some(Deferral::TakesHit), ..plain };
        let refreshing = Surroundings { imposed: Some(Force), ..plain };
        let inside_reads = Surroundings { is_inside_reads: true, is_nested: true, ..plain };
        let cases = [
            (call, plain, Purpose::Call, None),
            (call, refreshing, Force, None),
            (call, Surroundings { imposed: Some(Warm), ..plain }, Warm, None),
            (Call { purpose: Peek, ..call }, refreshing, Bare, None),
            (Call { is_wanted: false, ..no_tenant }, plain, Bare, Some(Reason::Condition)),
            (Call { has_key: false, ..call }, plain, Bare, Some(Reason::BrokenKey)),
            (Call { is_on: false, ..call }, refreshing, Uncached, Some(Reason::Off)),
            (no_tenant, plain, Uncached, Some(Reason::NoTenant)),
            (no_tenant, with_hits, Bare, Some(Reason::NoTenant)),
            (in_transaction, refreshing, Bare, Some(Reason::Transaction)),
            (in_transaction, with_hits, Peek, None),
            (Call { transaction: TransactionState::Assumed, ..call }, plain, Bare, Some(Reason::AssumedTransaction)),
            (call, Surroundings { deferral: Some(Deferral::RunsBody), ..plain }, Bare, Some(Reason::Deferred)),
            (followed, with_hits, Bare, Some(Reason::Deferred)),
            (call, Surroundings { is_inside_own_entry: true, ..plain }, Bare, Some(Reason::OwnEntry)),
            (call, inside_reads, Bare, Some(Reason::InsideReads)),
            (followed, inside_reads, Purpose::Call, None),
            (Call { coverage: Coverage::Unfollowed, ..call }, plain, Uncached, Some(Reason::Unfollowed)),
        ];
        for (row, (call, around, purpose, bypass)) in cases.into_iter().enumerate() {
            let plan = Plan::new(call, around);
            assert_eq!((plan.purpose, plan.bypass), (purpose, bypass), "row {row}");
        }
        assert!(Plan::new(call, with_hits).takes_local_hit() && !Plan::new(followed, inside_reads).takes_local_hit());
    }
}
