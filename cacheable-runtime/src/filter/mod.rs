//! Filters, which answer `None` for ids that exist nowhere. Whenever one is in doubt, the id may exist.

mod spec;

use std::fmt::Display;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use futures_util::future::try_join;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, Stream, StreamExt};
use parking_lot::Mutex;
use tokio::time::timeout;

pub use self::spec::Filter;
use self::spec::{Kind, member_text};
use crate::base::{BoxError, Error, ErrorKind, Tasks};
use crate::config::{Config, call_hook};
use crate::function::LONGEST;
use crate::key::{Key, plain_name};
use crate::store::{FilterRef, FilterStatus, Layout, Members, Membership, Removal, Store, StoreResult};

/// Spares the database a source that keeps failing.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(10);

pub(crate) struct Filters {
    known: HashMap<String, Arc<LiveFilter>>,
    /// Unknown names that have been logged.
    warned_of: Mutex<HashSet<String>>,
}

/// A filter in its store.
pub(crate) struct LiveFilter {
    spec: Filter,
    store: Store,
}

impl Filters {
    pub fn validate(specs: &[Filter]) -> Result<(), Error> {
        let mut names = HashSet::default();
        for spec in specs {
            spec.validate()?;
            if !names.insert(&spec.name) {
                return Err(Error::setting("filter", format_args!("two are named {:?}", spec.name)));
            }
        }
        Ok(())
    }

    pub fn new(specs: Vec<Filter>, store: &Store) -> Self {
        let live = |spec: Filter| (spec.name.clone(), Arc::new(LiveFilter::new(spec, store.clone())));
        Self { known: specs.into_iter().map(live).collect(), warned_of: Mutex::default() }
    }

    /// The name may be qualified by a namespace, whose filter has the same description and members of its own.
    pub fn get(&self, name: &str) -> Option<Arc<LiveFilter>> {
        let filter = self.known.get(plain_name(name))?;
        Some(if filter.name() == name {
            Arc::clone(filter)
        } else {
            Arc::new(LiveFilter::new(filter.spec.for_namespace(name), filter.store.clone()))
        })
    }

    /// For a name from an attribute, where a mistake cannot be an error.
    pub fn named(&self, name: &str) -> Option<Arc<LiveFilter>> {
        let filter = self.get(name);
        if filter.is_none() && self.warned_of.lock().insert(plain_name(name).to_owned()) {
            tracing::warn!(filter = plain_name(name), "the cache has no such filter, so every id is let through");
        }
        filter
    }

    /// Starts a task for each filter that rebuilds itself from a source.
    pub fn start_rebuilds(&self, config: &Config, tasks: &Tasks) {
        for filter in self.known.values().filter(|filter| filter.spec.source.is_some()) {
            let config = Arc::new(config.clone());
            tasks.repeat_at_home(filter, move |filter| {
                let config = Arc::clone(&config);
                async move { Some(filter.rebuild_if_due(&config).await) }
            });
        }
    }
}

/// Members.
impl LiveFilter {
    pub fn new(spec: Filter, store: Store) -> Self {
        Self { spec, store }
    }

    pub fn name(&self) -> &str {
        &self.spec.name
    }

    /// `None` for a custom filter, which the application keeps.
    fn stored(&self) -> Option<FilterRef<'_>> {
        let Kind::Stored(layout) = self.spec.kind else { return None };
        Some(FilterRef { name: &self.spec.name, layout, max_age: self.spec.max_age })
    }

    pub fn is_custom(&self) -> bool {
        self.stored().is_none()
    }

    pub fn is_bitmap(&self) -> bool {
        matches!(self.spec.kind, Kind::Stored(Layout::Bitmap))
    }

    /// Whether this can be a member at all: a bitmap holds integers only.
    pub fn can_hold(&self, member: &str) -> bool {
        self.is_custom() || self.locate(member).is_some()
    }

    fn locate(&self, member: &str) -> Option<(FilterRef<'_>, u64)> {
        let filter = self.stored()?;
        Some((filter, filter.layout.code(member)?))
    }

    pub async fn may_contain(&self, member: &str) -> StoreResult<bool> {
        match (&self.spec.kind, self.locate(member)) {
            (Kind::Custom(contains), _) => Ok(contains(member)),
            (_, Some((filter, code))) if plain_name(filter.name) == filter.name => {
                self.store.filter_contains(filter, code).await
            }
            (_, Some((filter, code))) => {
                let pass = self.pass_of(code);
                let (has, has_pass) =
                    try_join(self.store.filter_contains(filter, code), self.store.is_on_hold(&pass)).await?;
                Ok(has || has_pass)
            }
            (_, None) => Ok(true),
        }
    }

    pub async fn change(&self, member: &str, change: Membership) -> StoreResult<()> {
        if let Some((filter, code)) = self.locate(member) {
            return self.store.change_filter(filter, code, change).await;
        }
        if let Some(add) = self.spec.on_add.as_ref().filter(|_| change == Membership::Add) {
            call_hook(|| add(member));
        }
        Ok(())
    }

    /// For a new row whose tenant is not known. Each filter that lacks the row lapses before the pass does.
    pub async fn admit_everywhere(&self, member: &str) -> StoreResult<()> {
        let Some((filter, code)) = self.locate(member) else { return Ok(()) };
        let time = filter.max_age.min(LONGEST) * 2;
        self.store.hold(&self.pass_of(code), Removal::SharedEntry, time).await
    }

    /// While this name is on hold, every namespace's filter lets the member through.
    fn pass_of(&self, code: u64) -> Key {
        Key::verbatim(&format!("%pass:{}:{code}", plain_name(self.name())))
    }

    /// Lets everything through until the next rebuild.
    pub async fn reset(&self) -> StoreResult<()> {
        let Some(filter) = self.stored() else { return Ok(()) };
        self.store.reset_filter(filter).await
    }

    pub async fn status(&self) -> StoreResult<FilterStatus> {
        let Some(filter) = self.stored() else { return Ok(FilterStatus { is_ready: true, ..FilterStatus::default() }) };
        self.store.filter_status(filter).await
    }
}

/// Rebuilding.
impl LiveFilter {
    /// Gives the number of members.
    pub async fn rebuild<Source, Member, Failure>(&self, open: impl FnOnce() -> Source) -> Result<u64, Error>
    where
        Source: Stream<Item = Result<Member, Failure>>,
        Member: Display,
        Failure: Into<BoxError>,
    {
        let filter = self.stored().ok_or_else(|| Error::setting("filter", "a custom filter cannot be rebuilt"))?;
        let members = async { self.collect(filter.layout, open()).await };
        self.store
            .rebuild_filter(filter, members)
            .await?
            .ok_or_else(|| self.failed("it was reset meanwhile, or Redis lost part of it"))
    }

    async fn collect(
        &self,
        layout: Layout,
        source: impl Stream<Item = Result<impl Display, impl Into<BoxError>>>,
    ) -> Result<Members, Error> {
        let mut source = pin!(source.map(member_text));
        let mut members = Members::new();
        while let Some(member) = source.next().await {
            let member = member.map_err(|cause| self.failed("its source failed").caused_by(cause))?;
            let not_an_integer = || self.failed("a member is not an integer").caused_by(format!("{member:?}").into());
            let code = layout.code(&member).ok_or_else(not_an_integer)?;
            members.by_shard[layout.shard(code)].push(code);
            tokio::task::consume_budget().await;
        }
        for codes in &mut members.by_shard {
            codes.sort_unstable();
            codes.dedup();
            tokio::task::yield_now().await;
        }
        Ok(members)
    }

    fn failed(&self, reason: &str) -> Error {
        Error::new(ErrorKind::Rebuild, format_args!("filter {:?} was not rebuilt: {reason}", self.name()))
    }

    fn rebuild_interval(&self) -> Duration {
        self.spec.rebuild_every.unwrap_or(self.spec.max_age / 2)
    }

    async fn is_due(&self) -> bool {
        let status = self.status().await;
        status.is_ok_and(|status| !status.is_ready || status.age >= self.rebuild_interval() || status.fullness() > 1.0)
    }

    /// One process at a time does this. Says when to look again.
    async fn rebuild_if_due(&self, config: &Config) -> Duration {
        let pause = config.filter_poll_interval().min(self.rebuild_interval() / 4);
        if let Some(source) = &self.spec.source
            && self.is_due().await
            && let Ok(Ok(lease)) = self.store.try_lead(&format!("filter:{}", self.name())).await
            // Another process may have finished between the look and the lock.
            && self.is_due().await
        {
            let rebuild = async {
                let rebuilt = lease.guard(self.rebuild(|| with_timeout(source(), config.max_hold))).await;
                rebuilt.unwrap_or_else(|| Err(self.failed("this process lost the lock")))
            };
            match AssertUnwindSafe(rebuild).catch_unwind().await {
                Ok(Ok(members)) => {
                    tracing::info!(filter = self.name(), members, "the filter was rebuilt");
                    return pause;
                }
                // Only the error's source can quote a member.
                Ok(Err(error)) if !config.logs_keys => tracing::warn!(%error, "a filter's rebuild failed"),
                Ok(Err(error)) => tracing::warn!(error = &error as &dyn std::error::Error, "a filter's rebuild failed"),
                Err(_) => tracing::error!(filter = self.name(), "the filter's source panicked"),
            }
            let cooldown = PAUSE_AFTER_FAILURE.min(self.rebuild_interval());
            lease.cool_down(cooldown);
            return cooldown;
        }
        pause
    }
}

type Source = BoxStream<'static, Result<String, BoxError>>;

/// Fails a source that hangs, which would keep every other process from rebuilding.
fn with_timeout(source: Source, max_silence: Duration) -> Source {
    let next = move |mut source: Source| async move {
        let member = timeout(max_silence, source.next()).await;
        Some((member.unwrap_or_else(|_| Some(Err("it gave no member for `max_hold`".into())))?, source))
    };
    stream::unfold(source, next).boxed()
}
