//! Working with a filter by hand.

use std::fmt::{self, Display};
use std::sync::Arc;

use futures_util::Stream;

use crate::base::{BoxError, Error};
use crate::call::write::deferred::deliver_or_defer;
use crate::filter::LiveFilter;
use crate::key::{plain_name, text_of};
use crate::state::Cache;
use crate::store::{FilterStatus, Membership};

/// One of a cache's filters, from [`Cache::filter`].
#[derive(Clone)]
pub struct FilterHandle {
    pub(super) cache: Cache,
    pub(super) filter: Arc<LiveFilter>,
}

impl FilterHandle {
    /// Adds a member, as `admit` does. If Redis does not confirm it, that is an error, and it is replayed.
    pub async fn add(&self, member: impl Display) -> Result<(), Error> {
        let admits = self.cache.admits(plain_name(self.filter.name()), self.text(member)?);
        deliver_or_defer(&self.cache, admits.collect()).await
    }

    /// Removes a member of a bitmap, at once. Call it after the row's deletion has committed.
    pub async fn remove(&self, member: impl Display) -> Result<(), Error> {
        if !self.filter.is_bitmap() {
            return Err(Error::setting(
                "filter",
                format_args!("{:?} is not a bitmap, so only a rebuild removes members", self.filter.name()),
            ));
        }
        let member = self.text(member)?;
        Ok(self.filter.change(&member, Membership::Remove).await?)
    }

    /// False only if the member certainly does not exist. A filter that is not ready contains everything.
    pub async fn contains(&self, member: impl Display) -> Result<bool, Error> {
        let member = self.text(member)?;
        Ok(self.cache.inner.invalidator.has_pending_admit(self.filter.name(), &member)
            || self.filter.may_contain(&member).await?)
    }

    /// Replaces the members by those of a stream, and returns their number.
    ///
    /// The old members serve until it is done, and adds made meanwhile are kept. For that, the query must
    /// start in `open`, and read from a server that has every committed row. It takes 8 bytes of memory a member.
    pub async fn rebuild<Members, Member, Failure>(&self, open: impl FnOnce() -> Members) -> Result<u64, Error>
    where
        Members: Stream<Item = Result<Member, Failure>>,
        Member: Display,
        Failure: Into<BoxError>,
    {
        self.filter.rebuild(open).await
    }

    /// Whether it is ready, and how full.
    pub async fn status(&self) -> Result<FilterStatus, Error> {
        Ok(self.filter.status().await?)
    }

    pub(super) fn text(&self, member: impl Display) -> Result<String, Error> {
        let text = text_of(&member).ok_or_else(|| Error::setting("member", "its Display failed"))?;
        if self.filter.can_hold(&text) {
            Ok(text)
        } else {
            Err(Error::setting("member", format_args!("a bitmap holds integers, not {text:?}")))
        }
    }
}

impl fmt::Debug for FilterHandle {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("FilterHandle").field(&self.filter.name()).finish()
    }
}
