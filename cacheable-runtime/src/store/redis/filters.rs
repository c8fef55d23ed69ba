//! A filter's shards in Redis. `filter_layout` says where a member belongs, and the scripts do the rest.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};

use super::Redis;
use super::script::script;
use crate::base::{Error, millis, token};
use crate::redis_client::{Name, Operation};
use crate::store::filter_layout::{FilterStatus, Layout, Members, SHARDS};
use crate::store::remote::Server;
use crate::store::types::{FilterRef, Membership, StoreError, StoreResult};

/// How long a rebuild's keys outlast its last sign of life.
const REBUILD_LEASE: Duration = Duration::from_secs(60);

/// The script that does `$task` for this kind of filter.
macro_rules! filter_script {
    ($filter:expr, $task:literal $(; $method:ident)?) => {
        if $filter.is_bitmap() {
            script!("clock", "filter_header", "bitmap", $task $(; $method)?)
        } else {
            script!("clock", "filter_header", "bloom", $task $(; $method)?)
        }
    };
}

pub(crate) struct RedisFilter<'a> {
    redis: &'a Redis,
    filter: FilterRef<'a>,
}

impl Redis {
    pub fn filter<'a>(&'a self, filter: FilterRef<'a>) -> RedisFilter<'a> {
        RedisFilter { redis: self, filter }
    }
}

impl RedisFilter<'_> {
    fn is_bitmap(&self) -> bool {
        matches!(self.filter.layout, Layout::Bitmap)
    }

    fn hash_tag(&self, shard: usize) -> String {
        format!("{}:{shard}", self.filter.name)
    }

    fn key(&self, shard: usize, suffix: &str) -> Name {
        self.redis.names.own(if self.is_bitmap() { "bitmap" } else { "bloom" }, &self.hash_tag(shard), suffix)
    }

    async fn call<T: redis::FromRedisValue>(&self, shard: usize, operation: impl Into<Operation>) -> StoreResult<T> {
        self.redis.call(self.hash_tag(shard).as_bytes(), operation.into()).await
    }

    pub async fn may_contain(&self, code: u64) -> StoreResult<bool> {
        let shard = self.filter.layout.shard(code);
        let call = filter_script!(self, "filter_ask"; reading).call(&[self.key(shard, "")]);
        self.call(shard, call.arg(self.filter.layout.address(code)).arg(self.redis.void_until())).await
    }

    pub async fn change(&self, code: u64, change: Membership) -> StoreResult<()> {
        let shard = self.filter.layout.shard(code);
        let change_in = |keys: &[Name]| {
            let call = filter_script!(self, "filter_change").call(keys);
            self.call::<()>(shard, call.arg(self.filter.layout.address(code)).arg(change == Membership::Add))
        };
        // The journal is first, so that a swap between two calls brings the change along.
        let keys = [self.key(shard, ":journal"), self.key(shard, "")];
        match change_in(&keys).await {
            // While a slot moves, Redis takes its keys one at a time only.
            Err(StoreError::Moving) => {
                change_in(&keys[..1]).await?;
                change_in(&keys[1..]).await
            }
            result => result,
        }
    }

    /// A rebuild that is under way fails too, since its journal is gone.
    pub async fn reset(&self) -> StoreResult<()> {
        try_join_all((0..SHARDS).map(|shard| self.reset_shard(shard))).await.map(drop)
    }

    async fn reset_shard(&self, shard: usize) -> StoreResult<()> {
        for suffix in [":journal", ""] {
            self.call::<()>(shard, redis::cmd("UNLINK").arg(&self.key(shard, suffix)[..]).take()).await?;
        }
        Ok(())
    }

    pub async fn status(&self) -> StoreResult<FilterStatus> {
        let script = filter_script!(self, "filter_status");
        let ask = |shard| self.call(shard, script.call(&[self.key(shard, "")]).arg(self.redis.void_until()));
        let shards: Vec<(bool, u64, u64, u64)> = try_join_all((0..SHARDS).map(ask)).await?;
        let mut status = FilterStatus { is_ready: true, ..FilterStatus::default() };
        for (is_ready, age, members, capacity) in shards {
            status.is_ready &= is_ready;
            status.age = status.age.max(Duration::from_millis(age));
            status.members = status.members.saturating_add(members);
            status.capacity = status.capacity.max(capacity);
        }
        Ok(status)
    }

    /// Builds each shard's next generation beside the live one, and swaps it in.
    pub async fn rebuild(&self, members: impl Future<Output = Result<Members, Error>>) -> Result<Option<u64>, Error> {
        let id = format!("rebuild-{}", token());
        try_join_all((0..SHARDS).map(|shard| self.open_journal(shard, &id))).await?;
        let build = async {
            let members = members.await?;
            let count = members.count();
            for (shard, codes) in members.by_shard.into_iter().enumerate() {
                for pieces in self.filter.layout.grown_for(count).uploads(&codes) {
                    self.stage(shard, &id, &pieces).await?;
                }
                if !self.swap(shard, &id, self.filter.max_age).await? {
                    return Ok(None);
                }
            }
            Ok(Some(count as u64))
        };
        tokio::select! {
            result = build => result,
            never = self.keep_journals() => never,
        }
    }

    async fn keep_journals<Never>(&self) -> Never {
        loop {
            tokio::time::sleep(REBUILD_LEASE / 6).await;
            join_all((0..SHARDS).map(|shard| self.keep_journal(shard))).await;
        }
    }

    async fn open_journal(&self, shard: usize, rebuild: &str) -> StoreResult<()> {
        let call = script!("filter_begin").call(&[self.key(shard, ":journal")]);
        self.call(shard, call.arg(rebuild).arg(millis(REBUILD_LEASE))).await
    }

    async fn keep_journal(&self, shard: usize) -> StoreResult<()> {
        self.call(shard, redis::cmd("PEXPIRE").arg(&self.key(shard, ":journal")[..]).arg(millis(REBUILD_LEASE)).take())
            .await
    }

    /// Writes pieces, each with its offset or field.
    async fn stage(&self, shard: usize, rebuild: &str, pieces: &[(String, Vec<u8>)]) -> StoreResult<()> {
        let call = filter_script!(self, "filter_stage").call(&[self.key(shard, &format!(":{rebuild}"))]);
        let mut call = call.arg(millis(REBUILD_LEASE)).moving(pieces.iter().map(|(_, bytes)| bytes.len()).sum());
        for (place, bytes) in pieces {
            call = call.arg(place).arg(&bytes[..]);
        }
        self.call(shard, call).await
    }

    /// False if the journal or the staged shard was lost on the way.
    async fn swap(&self, shard: usize, rebuild: &str, max_age: Duration) -> StoreResult<bool> {
        let keys = ["", ":journal", &format!(":{rebuild}")].map(|suffix| self.key(shard, suffix));
        let call = filter_script!(self, "filter_swap").call(&keys);
        self.call(shard, call.arg(rebuild).arg(millis(max_age))).await
    }
}
