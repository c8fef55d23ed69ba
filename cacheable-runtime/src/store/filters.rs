//! The part of a store that keeps filters. Whenever one is in doubt, the member may exist.

use super::{FilterRef, FilterStatus, Members, Membership, Store, StoreResult, dispatch_unsimulated};
use crate::base::Error;

impl Store {
    pub async fn filter_contains(&self, filter: FilterRef<'_>, code: u64) -> StoreResult<bool> {
        dispatch_unsimulated!(self, store => store.filter(filter).may_contain(code).await,
            memory => Ok(store.filter(filter.name).is_none_or(|own| own.may_contain(code, filter.max_age))))
    }

    pub async fn change_filter(&self, filter: FilterRef<'_>, code: u64, change: Membership) -> StoreResult<()> {
        dispatch_unsimulated!(self, store => store.filter(filter).change(code, change).await, memory => {
            if let Some(own) = store.filter(filter.name) {
                own.change(code, change);
            }
            Ok(())
        })
    }

    /// Makes the filter let everything through until its next rebuild.
    pub async fn reset_filter(&self, filter: FilterRef<'_>) -> StoreResult<()> {
        dispatch_unsimulated!(self, store => store.filter(filter).reset().await, memory => {
            if let Some(own) = store.filter(filter.name) {
                own.reset();
            }
            Ok(())
        })
    }

    pub async fn filter_status(&self, filter: FilterRef<'_>) -> StoreResult<FilterStatus> {
        dispatch_unsimulated!(self, store => store.filter(filter).status().await,
            memory => Ok(store.filter(filter.name).map(|own| own.status(filter.max_age)).unwrap_or_default()))
    }

    /// Replaces the members, and gives their number, or `None` if the store lost part of the rebuild.
    ///
    /// It starts to record added ids before it polls `members`. So each id is in `members` or in that record.
    pub async fn rebuild_filter(
        &self,
        filter: FilterRef<'_>,
        members: impl Future<Output = Result<Members, Error>>,
    ) -> Result<Option<u64>, Error> {
        dispatch_unsimulated!(self, store => store.filter(filter).rebuild(members).await,
            memory => store.filter_to_rebuild(filter.name).rebuild(filter.layout, members).await)
    }
}
