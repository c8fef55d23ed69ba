//! Filters, which answer `None` for ids that exist nowhere. Whenever one is in doubt, the id may exist.

mod layout;
mod memory;
mod rebuild;
mod spec;
mod upkeep;

use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use serde::Serialize;

use self::layout::{Layout, SHARDS};
use self::memory::MemoryFilter;
pub use self::spec::Filter;
use self::spec::Kind;
use crate::error::Error;
use crate::redis::{Outcome, Redis, SharedFilter};

#[derive(Default)]
pub(crate) struct Filters {
    known: HashMap<String, Arc<LiveFilter>>,
    warned_of: Mutex<HashSet<String>>,
}

pub(crate) struct LiveFilter {
    spec: Filter,
    /// The members, in a cache without Redis.
    memory: MemoryFilter,
}

/// How a filter stands.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct FilterStatus {
    /// False if any part is unbuilt, lost or too old. Such a part lets every id through.
    pub is_ready: bool,
    /// The time since the oldest part was built.
    pub age: Duration,
    /// The members at the last build, and about as many as were added since.
    pub members: u64,
    /// How many members a Bloom filter holds at its false positive rate. Zero for other kinds.
    pub capacity: u64,
}

impl FilterStatus {
    /// Members over capacity. Above 1, false positives exceed the rate that was asked for.
    pub fn fullness(&self) -> f64 {
        if self.capacity == 0 { 0.0 } else { self.members as f64 / self.capacity as f64 }
    }
}

impl Filters {
    pub fn new(specs: Vec<Filter>) -> Result<Self, Error> {
        let mut known = HashMap::default();
        for spec in specs {
            spec.validate()?;
            let name = spec.name.clone();
            if known.insert(name.clone(), Arc::new(LiveFilter::new(spec))).is_some() {
                return Err(Error::setting("filter", format_args!("two are named {name:?}")));
            }
        }
        Ok(Self { known, warned_of: Mutex::default() })
    }

    pub fn get(&self, name: &str) -> Option<&Arc<LiveFilter>> {
        self.known.get(name)
    }

    /// For a name from an attribute, where a mistake cannot be an error.
    pub fn named(&self, name: &str) -> Option<&Arc<LiveFilter>> {
        let filter = self.get(name);
        if filter.is_none() && self.warned_of.lock().insert(name.to_owned()) {
            tracing::warn!(filter = name, "the cache has no such filter, so every id is let through");
        }
        filter
    }
}

impl LiveFilter {
    pub fn new(spec: Filter) -> Self {
        Self { spec, memory: MemoryFilter::default() }
    }

    pub fn name(&self) -> &str {
        &self.spec.name
    }

    pub fn is_custom(&self) -> bool {
        self.layout().is_none()
    }

    pub fn is_bitmap(&self) -> bool {
        matches!(self.layout(), Some(Layout::Bitmap))
    }

    /// Whether this can be a member at all: a bitmap holds integers only.
    pub fn can_hold(&self, member: &str) -> bool {
        self.layout().is_none_or(|layout| layout.code(member).is_some())
    }

    fn layout(&self) -> Option<Layout> {
        match self.spec.kind {
            Kind::Stored(layout) => Some(layout),
            Kind::Custom(_) => None,
        }
    }

    fn in_redis<'a>(&'a self, redis: &'a Redis) -> SharedFilter<'a> {
        SharedFilter { redis, name: self.name(), is_bitmap: self.is_bitmap() }
    }

    pub async fn may_contain(&self, redis: Option<&Redis>, member: &str) -> Outcome<bool> {
        let layout = match &self.spec.kind {
            Kind::Custom(contains) => return Ok(contains(member)),
            Kind::Stored(layout) => layout,
        };
        match (layout.code(member), redis) {
            (None, _) => Ok(true),
            (Some(code), None) => Ok(self.memory.may_contain(code, self.spec.max_age)),
            (Some(code), Some(redis)) => {
                self.in_redis(redis).may_contain(layout.shard(code), &layout.address(code)).await
            }
        }
    }

    pub async fn change(&self, redis: Option<&Redis>, member: &str, is_present: bool) -> Outcome<()> {
        match (redis, self.layout().and_then(|layout| Some((layout, layout.code(member)?)))) {
            (Some(redis), Some((layout, code))) => {
                self.in_redis(redis).change(layout.shard(code), &layout.address(code), is_present).await
            }
            _ => {
                self.change_in_memory(member, is_present);
                Ok(())
            }
        }
    }

    pub fn change_in_memory(&self, member: &str, is_present: bool) {
        if let Some(code) = self.layout().and_then(|layout| layout.code(member)) {
            self.memory.change(code, is_present);
        } else if let Some(add) = self.spec.on_add.as_ref().filter(|_| is_present) {
            crate::state::call_hook(|| add(member));
        }
    }

    /// Lets everything through until the next rebuild.
    pub async fn distrust(&self, redis: &Redis) -> Outcome<()> {
        let shared = self.in_redis(redis);
        try_join_all((0..SHARDS).map(|shard| shared.forget(shard))).await.map(drop)
    }

    pub async fn status(&self, redis: Option<&Redis>) -> Outcome<FilterStatus> {
        let shared = match redis {
            _ if self.is_custom() => return Ok(FilterStatus { is_ready: true, ..FilterStatus::default() }),
            None => return Ok(self.memory.status(self.spec.max_age)),
            Some(redis) => self.in_redis(redis),
        };
        let shards = try_join_all((0..SHARDS).map(|shard| shared.status(shard))).await?;
        Ok(FilterStatus {
            is_ready: shards.iter().all(|shard| shard.is_ready),
            age: shards.iter().map(|shard| shard.age).max().unwrap_or_default(),
            members: shards.iter().map(|shard| shard.members).fold(0, u64::saturating_add),
            capacity: shards.iter().map(|shard| shard.capacity).max().unwrap_or_default(),
        })
    }
}
