//! Setting a cache up.

use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use foldhash::fast::SeedableRandomState;
use futures_util::TryFutureExt;

use crate::api::reporting;
use crate::base::{Clock, Error, ErrorKind, Tasks};
use crate::config::{Config, Mode};
use crate::control;
use crate::filter::{Filter, Filters};
#[cfg(feature = "postgres")]
use crate::follow::postgres::{self, FollowSettings, Postgres, PostgresConfig};
use crate::format::Envelope;
use crate::function::Overrides;
use crate::key::{Key, check_name};
use crate::observe::monitor::Monitor;
use crate::state::{Cache, Components, Parts};
use crate::store::redis::{Access, Credentials, Location, Redis, Secret};
use crate::store::{Listener, Store};
use crate::value::Codec;

/// Makes a [`Cache`].
///
/// Say where it is kept, with [`redis`](Self::redis), [`redis_cluster`](Self::redis_cluster),
/// [`redis_sentinel`](Self::redis_sentinel) or [`in_memory`](Self::in_memory). A later call of a method overrides an
/// earlier one, except that filters and functions' overrides add up.
///
/// ```no_run
/// # async fn start() -> Result<(), cacheable_runtime::Error> {
/// let cache = cacheable_runtime::Cache::builder().redis("redis://127.0.0.1").prefix("shop").build().await?;
/// cache.install()
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Builder {
    place: Option<Place>,
    access: Access,
    prefix: String,
    pub(super) config: Config,
    envelope: Envelope,
    #[cfg(feature = "postgres")]
    pub(super) follow: FollowSettings,
    filters: Vec<Filter>,
    pub(super) monitor: Option<Monitor>,
}

#[derive(Clone)]
enum Place {
    Memory,
    Redis(Location),
}

impl Builder {
    pub(super) fn new() -> Self {
        Self {
            place: None,
            access: Access::default(),
            prefix: "cache".to_owned(),
            envelope: Envelope::default(),
            #[cfg(feature = "postgres")]
            follow: FollowSettings::default(),
            filters: Vec::new(),
            monitor: None,
            config: Config::default(),
        }
    }

    /// One process and no server. Entries share `local_capacity`.
    pub fn in_memory(self) -> Self {
        Self { place: Some(Place::Memory), ..self }
    }

    /// One server: `redis://user:password@host:6379/0`, `rediss://…` with the `tls` feature, or
    /// `unix:///path?user=…&pass=…`.
    pub fn redis(self, url: impl Into<String>) -> Self {
        self.at(Location::Url(url.into()))
    }

    /// One server, as an application's pool describes it. The pool's own size and time-outs do not apply,
    /// because the cache shares one connection.
    pub fn redis_config(self, config: deadpool_redis::Config) -> Self {
        self.at(Location::Pool(config))
    }

    /// A Cluster, by any of its nodes. The first URL's credentials and scheme apply to all.
    pub fn redis_cluster(self, urls: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.at(Location::Cluster(urls.into_iter().map(Into::into).collect()))
    }

    /// The primary that these sentinels know by `name`. The first URL's credentials, scheme and database
    /// apply to the primary too.
    pub fn redis_sentinel(self, urls: impl IntoIterator<Item = impl Into<String>>, name: impl Into<String>) -> Self {
        self.at(Location::Sentinel(urls.into_iter().map(Into::into).collect(), name.into()))
    }

    fn at(self, location: Location) -> Self {
        Self { place: Some(Place::Redis(location)), ..self }
    }

    /// Credentials for the data servers in place of the URL's, without escaping. An empty user is Redis's
    /// default one. Sentinels keep those of their URLs.
    pub fn credentials(mut self, user: impl Into<String>, password: impl Into<String>) -> Self {
        self.access.credentials = Some(Credentials::new(user, password));
        self.access.secret = None;
        self
    }

    /// Reads the data servers' password from this file for each new connection, so that a mounted secret can change.
    /// The user is that of [`credentials`](Self::credentials), or else the URL's.
    pub fn password_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.access.secret = Some(Secret::File(path.into()));
        self
    }

    /// Asks for the data servers' user and password for each new connection, and again before they
    /// [expire](Credentials::valid_for). It is for tokens, such as those of AWS IAM and Microsoft Entra.
    ///
    /// The provider runs on the cache's own thread, so it must not block. It has 10 s. A failure counts as an outage.
    ///
    /// ```
    /// # use cacheable_runtime::{Cache, Credentials};
    /// # async fn new_token() -> std::io::Result<String> { Ok(String::new()) }
    /// let builder = Cache::builder().credentials_provider(|| async {
    ///     let credentials = Credentials::new("shop", new_token().await?);
    ///     std::io::Result::Ok(credentials.valid_for(std::time::Duration::from_secs(900)))
    /// });
    /// ```
    pub fn credentials_provider<Answer, E>(mut self, provider: impl Fn() -> Answer + Send + Sync + 'static) -> Self
    where
        Answer: Future<Output = Result<Credentials, E>> + Send + 'static,
        E: Into<Box<dyn std::error::Error + Send + Sync>> + 'static,
    {
        self.access.secret = Some(Secret::Provider(Arc::new(move || Box::pin(provider().err_into()))));
        self
    }

    /// Uses a server that [`build`](Self::build) would refuse because it can give old values or break the lock, such as
    /// Upstash or a replica that takes writes. `docs/reference/servers.md` lists them. False by default.
    pub fn allow_unsafe_server(mut self, allow: bool) -> Self {
        self.access.allows_unsafe_server = allow;
        self
    }

    /// Trusts these PEM certificates instead of the system's.
    #[cfg(feature = "tls")]
    pub fn root_certificate(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.access.tls.roots = Some(pem.into());
        self
    }

    /// Shows this certificate chain to the servers. It and its key are in PEM.
    #[cfg(feature = "tls")]
    pub fn client_certificate(mut self, chain: impl Into<Vec<u8>>, key: impl Into<Vec<u8>>) -> Self {
        self.access.tls.identity = Some((chain.into(), key.into()));
        self
    }

    /// Checks every server's certificate against this name, and not against the server's own name or address. A Cluster
    /// or sentinels that announce IP addresses need it.
    #[cfg(feature = "tls")]
    pub fn tls_server_name(mut self, name: impl Into<String>) -> Self {
        self.access.tls.server_name = Some(name.into().trim().to_owned());
        self
    }

    /// Follows this PostgreSQL primary, and evicts for functions with `reads`. Of all processes that do, one at a time
    /// leads. The URL is like `postgres://user:password@host/database?sslmode=verify-full`, and must not lead to a pooler.
    ///
    /// `docs/guide/following.md` says how to prepare the database.
    #[cfg(feature = "postgres")]
    pub fn follow(mut self, url: impl Into<String>) -> Self {
        self.follow.url = Some(url.into());
        self
    }

    /// Asks for the database's password for each new connection, also to `replicas`. It is for tokens, such as those of
    /// AWS IAM and Microsoft Entra, and is given the server's host and port.
    ///
    /// The provider runs on the cache's own thread, so it must not block. It has 10 s. A failure counts as an outage.
    #[cfg(feature = "postgres")]
    pub fn follow_password_provider<Answer, E>(
        mut self,
        provider: impl Fn(String, u16) -> Answer + Send + Sync + 'static,
    ) -> Self
    where
        Answer: Future<Output = Result<String, E>> + Send + 'static,
        E: Into<Box<dyn std::error::Error + Send + Sync>> + 'static,
    {
        let provider: postgres::PasswordProvider =
            Arc::new(move |host, port| Box::pin(provider(host, port).err_into()));
        self.follow.password_provider = Some(provider);
        self
    }

    /// The URL of each replica that bodies can read. The follower evicts only once all of them have a commit.
    #[cfg(feature = "postgres")]
    pub fn replicas(mut self, urls: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.follow.replicas = urls.into_iter().map(Into::into).collect();
        self
    }

    /// The publication to follow. `cacheable` by default.
    #[cfg(feature = "postgres")]
    pub fn publication(mut self, name: impl Into<String>) -> Self {
        self.follow.publication = Some(name.into().trim().to_lowercase());
        self
    }

    /// The replication slot. By default its name comes from the prefix and the database's name. Two Redis deployments with
    /// the same prefix need a slot each.
    #[cfg(feature = "postgres")]
    pub fn slot(mut self, name: impl Into<String>) -> Self {
        self.follow.slot = Some(name.into().trim().to_lowercase());
        self
    }

    /// Lets the follower create its slot while `max_slot_wal_keep_size` is unlimited. If all followers then stop, the
    /// database's disk fills up.
    #[cfg(feature = "postgres")]
    pub fn allow_unlimited_wal(mut self, allow: bool) -> Self {
        self.follow.allows_unlimited_wal = allow;
        self
    }

    /// How far the follower may be behind before functions with `reads` stop using their entries. 5 s by default.
    pub fn max_lag(mut self, lag: Duration) -> Self {
        self.config.max_lag = lag;
        self
    }

    /// States that the bodies of all namespaces read the followed database. Without it, functions with `reads` run uncached
    /// in namespaces once another database of that server is in use, since that could be a tenant's.
    pub fn tenants_share_database(mut self, share: bool) -> Self {
        self.config.tenants_share_database = share;
        self
    }

    /// Takes the place of DNS.
    #[cfg(feature = "simulation")]
    #[doc(hidden)]
    pub fn resolver(mut self, resolver: impl Fn(&str) -> Vec<std::net::SocketAddr> + Send + Sync + 'static) -> Self {
        self.access.resolver = Some(Arc::new(resolver));
        self
    }

    /// What every Redis key starts with, before a `:`. `cache` by default.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        let prefix = prefix.into().trim().trim_end_matches(':').to_owned();
        Self { prefix, ..self }
    }

    /// Adds a filter.
    pub fn filter(mut self, filter: Filter) -> Self {
        self.filters.push(filter);
        self
    }

    /// The mode at the start. [`Cache::set_mode`] changes it later.
    pub fn mode(mut self, mode: Mode) -> Self {
        self.config.mode = mode;
        self
    }

    /// Overrides options of the functions whose path ends in `name`, such as `"find"` or `"UserRepo::find"`. Calls add up.
    pub fn function(mut self, name: impl Into<String>, overrides: Overrides) -> Self {
        self.config.overrides.push((name.into().trim().to_owned(), overrides));
        self
    }

    /// Whether logs and spans may show keys, and messages that can quote a value. False by default, since a key can
    /// hold a token or an address.
    pub fn log_keys(mut self, log_keys: bool) -> Self {
        self.config.logs_keys = log_keys;
        self
    }

    /// The `ttl` of functions that state none. 30 minutes by default.
    pub fn default_ttl(mut self, ttl: Duration) -> Self {
        self.config.default_ttl = ttl;
        self
    }

    /// How long a lock outlives its process. 3 s by default.
    ///
    /// Four delays have the same length: before a failed write's eviction is repeated, before an audit's verdict, before
    /// another worker takes over a queued reload, and between two checks of a filter.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.config.lease = lease;
        self
    }

    /// How long one load may keep its key locked, and how long after its eviction a transaction may commit. 60 s by default.
    pub fn max_hold(mut self, max_hold: Duration) -> Self {
        self.config.max_hold = max_hold;
        self
    }

    /// The deadline of each call to Redis. 250 ms by default.
    pub fn redis_timeout(mut self, redis_timeout: Duration) -> Self {
        self.config.redis_timeout = redis_timeout;
        self
    }

    /// How old a value may be while Redis is down, for functions that state no `outage_ttl`. 1 s by default.
    ///
    /// Each process then keeps what it loads for this long, and serves its local copies for this long after it last heard
    /// from Redis. It sees its own evictions meanwhile, but not those of other processes.
    pub fn outage_ttl(mut self, ttl: Duration) -> Self {
        self.config.outage_ttl = ttl;
        self
    }

    /// The longest that the replicas which bodies read can be behind. Zero by default.
    ///
    /// What is loaded within this time after an eviction or a put expires at the end of this time. Give it to every
    /// process, also to those that only write. It adds a round trip to each load.
    pub fn replica_lag(mut self, lag: Duration) -> Self {
        self.config.replica_lag = lag;
        self
    }

    /// How many bodies may run at once because waiting or Redis failed, Redis has lost data, or a call is not cached. 32 by default.
    pub fn max_unlocked_loads(mut self, limit: usize) -> Self {
        self.config.max_unlocked_loads = limit;
        self
    }

    /// The bytes that entries may take in this process. 64 MiB by default.
    pub fn local_capacity(mut self, bytes: u64) -> Self {
        self.config.local_capacity = bytes;
        self
    }

    /// How values are written. MessagePack by default.
    pub fn codec(mut self, codec: Codec) -> Self {
        self.config.codec = codec;
        self
    }

    /// Compresses values that take more than this many bytes in Redis, with LZ4. Any process with the feature reads them.
    #[cfg(feature = "compression")]
    pub fn compress_above(mut self, bytes: usize) -> Self {
        self.envelope.compress_above = Some(bytes);
        self
    }

    /// Encrypts values in Redis with XChaCha20-Poly1305. Each key is an id and 32 random bytes. The first key encrypts,
    /// and all of them decrypt. An entry that none of them opens is a miss, and so is one that is not encrypted.
    ///
    /// The entries' keys and tags stay readable, and so do values in this process's memory.
    #[cfg(feature = "encryption")]
    pub fn encryption_keys(mut self, keys: impl IntoIterator<Item = (u32, [u8; 32])>) -> Self {
        self.envelope.keyring = Some(crate::format::Keyring::new(keys));
        self
    }

    /// The share of hits, from 0 to 1, that also run the body to find forgotten evictions. None by default.
    pub fn audit(mut self, share: f64) -> Self {
        self.config.audit = share;
        self
    }

    /// The hits a second, in one process, that make a key hot for `hot_ttl`. 100 by default.
    pub fn hot_rate(mut self, hits_per_second: u32) -> Self {
        self.config.hot_rate = hits_per_second;
        self
    }

    /// Watches the traffic. Off by default.
    pub fn monitor(self, monitor: Monitor) -> Self {
        Self { monitor: Some(monitor), ..self }
    }

    /// Called with the key or tag of each eviction that Redis did not confirm. The eviction is queued and
    /// replayed, and until then other processes can read the old value. The hook must not block.
    pub fn on_failed_eviction(mut self, hook: impl Fn(&Key, &Error) + Send + Sync + 'static) -> Self {
        self.config.on_failed_eviction = Some(Arc::new(hook));
        self
    }

    /// Wraps each task that the cache starts for a body: a `background` or `soft_timeout` reload, a detached write, and a
    /// loader's call from a schedule or a queue. Use it to carry your task-locals, which such a task would lack.
    ///
    /// The hook is called in the caller's task, and must run the task that it is given. A schedule or a queue has no caller,
    /// so there it finds the tenant in [`Cache::current`]. Without the hook, a reload in a namespace stays in its caller's task.
    ///
    /// ```
    /// tokio::task_local!(static TENANT: Option<String>);
    ///
    /// let builder = cacheable_runtime::Cache::builder().wrap_tasks(|task| {
    ///     let tenant = TENANT.try_with(Clone::clone).ok().flatten();
    ///     TENANT.scope(tenant, task)
    /// });
    /// ```
    pub fn wrap_tasks<Wrapped: Future<Output = ()> + Send + 'static>(
        mut self,
        hook: impl Fn(Pin<Box<dyn Future<Output = ()> + Send>>) -> Wrapped + Send + Sync + 'static,
    ) -> Self {
        self.config.wrap_tasks = Some(Arc::new(move |task| Box::pin(hook(task))));
        self
    }

    /// Connects, and starts the cache's tasks.
    ///
    /// # Errors
    /// If a setting is wrong, or Redis is unsafe or refuses the credentials or the cache's scripts, or the database of
    /// `follow` is not set up to be followed. If either is merely unreachable, the cache logs a warning and starts
    /// degraded.
    pub async fn build(self) -> Result<Cache, Error> {
        self.validate()?;
        #[cfg(feature = "postgres")]
        let source = self.source()?;
        #[cfg(feature = "postgres")]
        if let Some(source) = &source {
            postgres::check_server(source).await?;
        }
        let tasks = match &self.place {
            Some(Place::Redis(_)) => Tasks::with_own_thread().map_err(|error| {
                Error::new(ErrorKind::System, "cannot start the cache's thread").caused_by(error.into())
            })?,
            _ => Tasks::new(),
        };
        // Stops what connecting has started, if it fails or is cancelled.
        let stop_on_failure = tasks.stop_on_drop();
        let shared_store = match &self.place {
            Some(Place::Redis(location)) => Some(Store::Redis(
                Redis::connect(location, self.access.clone(), &self.prefix, &self.config, &tasks).await?,
            )),
            _ => None,
        };
        #[cfg(feature = "metrics")]
        let prefix = self.prefix.clone();
        let cache = self.assemble(shared_store, tasks, SeedableRandomState::random());
        stop_on_failure.disarm();
        subscribe(&cache).await;
        cache.inner.filters.start_rebuilds(&cache.inner.config, &cache.inner.tasks);
        #[cfg(feature = "postgres")]
        if let Some(source) = source {
            cache.start_follower::<Postgres>(Arc::new(source));
        }
        reporting::start_monitor(&cache.inner);
        #[cfg(feature = "metrics")]
        reporting::start_metrics(&cache.inner, prefix);
        Ok(cache)
    }

    #[cfg(feature = "postgres")]
    pub(super) fn source(&self) -> Result<Option<PostgresConfig>, Error> {
        let prefix = (!matches!(self.place, Some(Place::Memory))).then_some(self.prefix.as_str());
        self.follow.source(prefix, self.config.max_lag)
    }

    pub(crate) fn isolated(mut self) -> Cache {
        self.config.clock = Clock::tokio();
        self.assemble(None, Tasks::new(), SeedableRandomState::random())
    }

    /// A cache in one process of a simulation.
    #[cfg(feature = "simulation")]
    #[doc(hidden)]
    pub async fn simulated(mut self, process: &crate::store::simulated::Process) -> Cache {
        self.config.clock = process.clock();
        let tasks = Tasks::new();
        let store = Store::Simulated(crate::store::simulated::Simulated::connect(process, &self.config, &tasks));
        let cache = self.assemble(Some(store), tasks, SeedableRandomState::fixed());
        subscribe(&cache).await;
        cache
    }

    fn assemble(self, shared_store: Option<Store>, tasks: Tasks, hasher: SeedableRandomState) -> Cache {
        let Self { mut config, envelope, prefix, filters, monitor, .. } = self;
        config.envelope = envelope.if_used(prefix);
        Cache::from_parts(Parts { config, shared_store, filters, monitor, tasks, hasher })
    }

    fn validate(&self) -> Result<(), Error> {
        const DAY: Duration = Duration::from_secs(24 * 3600);
        let config = &self.config;
        let require = |setting, holds, problem| if holds { Ok(()) } else { Err(Error::setting(setting, problem)) };
        let is_within = |least_millis, time| (Duration::from_millis(least_millis)..=DAY).contains(time);
        let places = "say where the cache lives: call `redis`, `redis_cluster`, `redis_sentinel` or `in_memory`";
        require("redis", self.place.is_some(), places)?;
        require("default_ttl", config.default_ttl >= Duration::from_millis(1), "must be 1 ms or more")?;
        require("lease", is_within(50, &config.lease), "must be from 50 ms to a day")?;
        require("max_hold", (config.lease..=DAY).contains(&config.max_hold), "must be from `lease` to a day")?;
        require("redis_timeout", is_within(1, &config.redis_timeout), "must be from 1 ms to a day")?;
        require("max_lag", is_within(1000, &config.max_lag), "must be from 1 s to a day")?;
        require("outage_ttl", config.outage_ttl <= DAY, "must be a day at most")?;
        require("replica_lag", config.replica_lag <= DAY, "must be a day at most")?;
        require(
            "max_unlocked_loads",
            matches!(config.max_unlocked_loads, 1..=1_000_000),
            "must be from 1 to 1,000,000",
        )?;
        let has_capacity = (16 << 10..=1 << 50).contains(&config.local_capacity);
        require("local_capacity", has_capacity, "is in bytes, and must be from 16 KiB to 1 PiB")?;
        require("audit", (0.0..=1.0).contains(&config.audit), "must be from 0 to 1, like 0.01")?;
        require("hot_rate", config.hot_rate > 0, "must be above zero")?;
        require("build", tokio::runtime::Handle::try_current().is_ok(), "must be called inside a Tokio runtime")?;
        self.envelope.validate()?;
        check_name("prefix", &self.prefix)?;
        self.monitor.as_ref().map_or(Ok(()), Monitor::validate)?;
        Filters::validate(&self.filters)
    }
}

/// Checks in with the servers, and starts to hear what other processes evict, and what mode an operator sets.
async fn subscribe(cache: &Cache) {
    if !cache.inner.store.is_shared() {
        return;
    }
    cache.inner.recovery.start(&cache.inner.tasks).await;
    let poll =
        |inner: Arc<Components>| async move { Some(control::poll(&inner.store, &inner.switch, &inner.callers).await) };
    poll(Arc::clone(&cache.inner)).await;
    cache.inner.tasks.repeat(&cache.inner, poll);
    let listener: Arc<dyn Listener> = cache.inner.near.clone();
    cache.inner.store.subscribe(Arc::downgrade(&listener)).await;
}

crate::base::debug!(Builder, |this| prefix: this.prefix);
