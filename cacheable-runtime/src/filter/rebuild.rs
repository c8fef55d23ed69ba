//! Building a filter's next generation beside the live one.
//!
//! The journal opens before the source does. So a row is either old enough for the source to have it,
//! or its admit comes late enough for the journal to.

use std::fmt::Display;
use std::pin::pin;

use futures_util::future::{join_all, try_join_all};
use futures_util::{Stream, StreamExt};

use super::LiveFilter;
use super::layout::{Layout, SHARDS};
use super::spec::member_text;
use crate::error::{BoxError, Error, ErrorKind};
use crate::redis::{Redis, SharedFilter, nonce};

impl LiveFilter {
    /// Returns the number of members.
    pub async fn rebuild<Members, Member, Failure>(
        &self,
        redis: Option<&Redis>,
        open: impl FnOnce() -> Members,
    ) -> Result<u64, Error>
    where
        Members: Stream<Item = Result<Member, Failure>>,
        Member: Display,
        Failure: Into<BoxError>,
    {
        let layout = self.layout().ok_or_else(|| Error::setting("filter", "a custom filter cannot be rebuilt"))?;
        let Some(redis) = redis else {
            let rebuild = self.memory.begin_rebuild();
            let (shards, members) = self.collect(layout, open()).await?;
            rebuild.finish(layout.grown_for(members), &shards);
            return Ok(members as u64);
        };
        let (shared, id) = (self.in_redis(redis), format!("rebuild-{:016x}", nonce()));
        try_join_all((0..SHARDS).map(|shard| shared.begin(shard, &id))).await?;
        let build = async {
            let (shards, members) = self.collect(layout, open()).await?;
            for (shard, codes) in shards.into_iter().enumerate() {
                for pieces in layout.grown_for(members).uploads(&codes) {
                    shared.stage(shard, &id, &pieces).await?;
                }
                if !shared.swap(shard, &id, self.spec.max_age).await? {
                    return Err(self.failed("Redis lost part of it"));
                }
            }
            Ok(members as u64)
        };
        tokio::select! {
            result = build => result,
            never = keep_journals(&shared) => never,
        }
    }

    /// The members' codes by shard, and their number.
    async fn collect(
        &self,
        layout: Layout,
        members: impl Stream<Item = Result<impl Display, impl Into<BoxError>>>,
    ) -> Result<(Vec<Vec<u64>>, usize), Error> {
        let mut members = pin!(members.map(member_text));
        let mut shards = vec![Vec::new(); SHARDS];
        while let Some(member) = members.next().await {
            let member = member.map_err(|cause| self.failed("its source failed").caused_by(cause))?;
            let code = layout.code(&member).ok_or_else(|| self.failed(&format!("{member:?} is not an integer")))?;
            shards[layout.shard(code)].push(code);
            tokio::task::consume_budget().await;
        }
        for codes in &mut shards {
            codes.sort_unstable();
            codes.dedup();
            tokio::task::yield_now().await;
        }
        let count = shards.iter().map(Vec::len).sum();
        Ok((shards, count))
    }

    fn failed(&self, reason: &str) -> Error {
        Error::new(ErrorKind::Rebuild, format_args!("filter {:?} was not rebuilt: {reason}", self.name()))
    }
}

async fn keep_journals<Never>(shared: &SharedFilter<'_>) -> Never {
    loop {
        tokio::time::sleep(SharedFilter::REBUILD_LEASE / 6).await;
        join_all((0..SHARDS).map(|shard| shared.keep_journal(shard))).await;
    }
}
