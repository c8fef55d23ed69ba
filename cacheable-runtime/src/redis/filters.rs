//! A filter's shards in Redis. The caller says where a member belongs, and the scripts do the rest.

use std::time::Duration;

use super::Redis;
use super::failure::Outcome;
use super::names::Name;
use super::script::script;
use crate::clock::millis;

/// The script that does `$task` for this kind of filter.
macro_rules! filter_script {
    ($filter:expr, $task:literal) => {
        if $filter.is_bitmap {
            script!("clock", "filter_header", "bitmap", $task)
        } else {
            script!("clock", "filter_header", "bloom", $task)
        }
    };
}

pub(crate) struct SharedFilter<'a> {
    pub redis: &'a Redis,
    pub name: &'a str,
    pub is_bitmap: bool,
}

pub(crate) struct ShardStatus {
    pub is_ready: bool,
    pub age: Duration,
    pub members: u64,
    pub capacity: u64,
}

impl SharedFilter<'_> {
    /// How long a rebuild's keys outlast its last sign of life.
    pub const REBUILD_LEASE: Duration = Duration::from_secs(60);

    fn hash_tag(&self, shard: usize) -> String {
        format!("{}:{shard}", self.name)
    }

    fn key(&self, shard: usize, suffix: &str) -> Name {
        self.redis.names.own(if self.is_bitmap { "bitmap" } else { "bloom" }, &self.hash_tag(shard), suffix)
    }

    async fn call<T: redis::FromRedisValue>(&self, shard: usize, command: redis::Cmd) -> Outcome<T> {
        self.redis.call(self.hash_tag(shard).as_bytes(), command).await
    }

    pub async fn may_contain(&self, shard: usize, member: &str) -> Outcome<bool> {
        self.call(shard, filter_script!(self, "filter_ask").call(&[&self.key(shard, "")]).arg(member).take()).await
    }

    pub async fn change(&self, shard: usize, member: &str, is_present: bool) -> Outcome<()> {
        let mut call =
            filter_script!(self, "filter_change").call(&[&self.key(shard, ""), &self.key(shard, ":journal")]);
        self.call(shard, call.arg(member).arg(is_present).take()).await
    }

    /// Makes the shard let everything through, and any rebuild of it fail.
    pub async fn forget(&self, shard: usize) -> Outcome<()> {
        for suffix in [":journal", ""] {
            self.call::<()>(shard, redis::cmd("UNLINK").arg(&self.key(shard, suffix)[..]).take()).await?;
        }
        Ok(())
    }

    pub async fn status(&self, shard: usize) -> Outcome<ShardStatus> {
        let (is_ready, age, members, capacity) =
            self.call(shard, filter_script!(self, "filter_status").call(&[&self.key(shard, "")])).await?;
        Ok(ShardStatus { is_ready, age: Duration::from_millis(age), members, capacity })
    }

    pub async fn begin(&self, shard: usize, rebuild: &str) -> Outcome<()> {
        let mut call = script!("filter_begin").call(&[&self.key(shard, ":journal")]);
        self.call(shard, call.arg(rebuild).arg(millis(Self::REBUILD_LEASE)).take()).await
    }

    pub async fn keep_journal(&self, shard: usize) -> Outcome<()> {
        self.call(
            shard,
            redis::cmd("PEXPIRE").arg(&self.key(shard, ":journal")[..]).arg(millis(Self::REBUILD_LEASE)).take(),
        )
        .await
    }

    /// Writes pieces, each with its offset or field.
    pub async fn stage(&self, shard: usize, rebuild: &str, pieces: &[(String, Vec<u8>)]) -> Outcome<()> {
        let mut call = filter_script!(self, "filter_stage").call(&[&self.key(shard, &format!(":{rebuild}"))]);
        call.arg(millis(Self::REBUILD_LEASE));
        for (place, bytes) in pieces {
            call.arg(place).arg(&bytes[..]);
        }
        self.call(shard, call).await
    }

    /// False if the journal or the staged shard was lost on the way.
    pub async fn swap(&self, shard: usize, rebuild: &str, max_age: Duration) -> Outcome<bool> {
        let keys = ["", ":journal", &format!(":{rebuild}")].map(|suffix| self.key(shard, suffix));
        let mut call = filter_script!(self, "filter_swap").call(&keys.each_ref());
        self.call(shard, call.arg(rebuild).arg(millis(max_age)).take()).await
    }
}
