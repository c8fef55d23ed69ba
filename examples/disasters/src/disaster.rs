//! What is asked for in each disaster, and what happens to Redis when.

use std::time::Duration;

use shop::database::SEEDED;
use testkit::server::Server;
use testkit::trace::zipf;

use crate::instance::{Caching, key};

/// Requests a second, over all instances. They are sent on time, whether or not earlier ones were answered.
pub const RATE: usize = 2000;
/// Traffic is normal until then.
pub const ONSET: Duration = Duration::from_secs(2);
pub const REDIS_DIES: Duration = Duration::from_secs(8);
const HOT_ID: i64 = 1;

#[derive(Clone, Copy, PartialEq)]
pub enum Disaster {
    Flood,
    HotKey,
    Avalanche,
}

#[derive(Clone, Copy)]
pub enum Blow {
    ExpireHotKey,
    AgeEntries,
    KillRedis,
}

impl Disaster {
    pub const ALL: [Self; 3] = [Self::Flood, Self::HotKey, Self::Avalanche];

    pub fn title(self) -> &'static str {
        match self {
            Self::Flood => "A flood of unknown ids",
            Self::HotKey => "A hot key expires, 4 times",
            Self::Avalanche => "Mass expiry, then Redis dies",
        }
    }

    pub fn length(self) -> Duration {
        Duration::from_secs(if self == Self::Avalanche { 14 } else { 10 })
    }

    /// `outage_ttl` matters only where Redis dies.
    pub fn cachings(self) -> &'static [Caching] {
        &Caching::ALL[..if self == Self::Avalanche { 3 } else { 2 }]
    }

    /// The product of each request, the same in all runs.
    pub fn ids(self) -> Vec<i64> {
        let usual = zipf(SEEDED as _, self.length().as_secs() as usize * RATE, 1);
        let id = |(number, rank)| match self {
            Self::Flood if number >= ONSET.as_secs() as usize * RATE && number % 10 != 0 => SEEDED + number as i64,
            Self::HotKey if number % 10 != 0 => HOT_ID,
            _ => i64::from(rank) + 1,
        };
        usual.into_iter().enumerate().map(id).collect()
    }

    pub fn blows(self) -> Vec<(Duration, Blow)> {
        match self {
            Self::Flood => Vec::new(),
            Self::HotKey => (1..=4).map(|round| (ONSET * round, Blow::ExpireHotKey)).collect(),
            Self::Avalanche => vec![(ONSET, Blow::AgeEntries), (REDIS_DIES, Blow::KillRedis)],
        }
    }
}

impl Blow {
    pub fn strike(self, redis: &mut Server) -> anyhow::Result<()> {
        // Skips the minutes since the warm-up: every entry ages by as much, so that the first expires now.
        const AGE: &str = "
            local keys, least = redis.call('KEYS', ARGV[1]), math.huge
            for _, key in ipairs(keys) do least = math.min(least, redis.call('PTTL', key)) end
            for _, key in ipairs(keys) do redis.call('PEXPIRE', key, redis.call('PTTL', key) - least + 1) end";
        match self {
            Self::ExpireHotKey => redis.try_run(&["PEXPIRE", &key(HOT_ID), "1"])?,
            Self::AgeEntries => redis.try_run(&["EVAL", AGE, "0", "shop:{product:*}"])?,
            Self::KillRedis => redis.process.kill(),
        }
        Ok(())
    }
}
