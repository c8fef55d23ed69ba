//! What a test runs on: its servers, its database, its runtime and its log.

use std::sync::{Arc, Once};
use std::time::Duration;

use cacheable_runtime::Builder;
use parking_lot::Mutex;
use testkit::PATIENCE;
use testkit::pool::{Lent, with_topology};
use testkit::proxy::Proxy;
use testkit::server::Server;
use testkit::topology::Kind;
use tracing::{Dispatch, dispatcher};

use crate::app::{App, Database};

/// Makes a test of each function, for each kind of topology.
macro_rules! run_on {
    ($kinds:tt: $($test:ident),+ $(,)?) => {$(run_on!(@one $test $kinds);)+};
    (@one $test:ident [$($kind:ident),+]) => {
        mod $test {$(
            #[test]
            #[allow(non_snake_case)]
            fn $kind() {
                $crate::stage::run(testkit::topology::Kind::$kind, super::$test);
            }
        )+}
    };
}

pub const SECOND: Duration = Duration::from_secs(1);
pub const MINUTE: Duration = Duration::from_secs(60);

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

pub fn run(kind: Kind, test: impl AsyncFnOnce(Stage)) {
    with_topology(kind, |topology| run_in_own_runtime(topology, test));
}

fn run_in_own_runtime(topology: Lent, test: impl AsyncFnOnce(Stage)) {
    static SUBSCRIBER: Once = Once::new();
    // Without a global subscriber, an event on a thread that has none can switch that event off for all threads.
    SUBSCRIBER.call_once(|| tracing_subscriber::fmt().with_writer(std::io::sink).init());
    let log = Log::default();
    let stage = Stage { topology, database: Arc::default(), log: log.clone() };
    let subscriber = Dispatch::new(tracing_subscriber::fmt().with_writer(move || log.clone()).finish());
    let _logging = dispatcher::set_default(&subscriber);
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime
        .worker_threads(2)
        .enable_all()
        .on_thread_start(move || std::mem::forget(dispatcher::set_default(&subscriber)));
    let test = async { tokio::time::timeout(PATIENCE * 6, test(stage)).await.expect("the test hangs") };
    runtime.build().unwrap().block_on(test);
}

pub struct Stage {
    pub topology: Lent,
    pub database: Arc<Database>,
    log: Log,
}

impl Stage {
    pub fn is_in_memory(&self) -> bool {
        self.topology.kind == Kind::Memory
    }

    /// The lease is long, so that a busy machine costs no lock.
    pub fn builder(&self) -> Builder {
        self.topology.builder().lease(30 * SECOND)
    }

    pub async fn app(&self) -> App {
        self.app_with(|builder| builder).await
    }

    pub async fn app_with(&self, adjust: impl FnOnce(Builder) -> Builder) -> App {
        App { cache: adjust(self.builder()).build().await.unwrap(), database: self.database.clone() }
    }

    /// Two caches that share nothing but Redis. In memory, one cache twice.
    pub async fn two_apps(&self) -> (App, App) {
        self.two_apps_with(|builder| builder).await
    }

    pub async fn two_apps_with(&self, adjust: impl Fn(Builder) -> Builder) -> (App, App) {
        let first = self.app_with(&adjust).await;
        let second = if self.is_in_memory() { first.clone() } else { self.app_with(&adjust).await };
        (first, second)
    }

    pub async fn proxied_app(&self, adjust: impl FnOnce(Builder) -> Builder) -> (App, Proxy) {
        let proxy = Proxy::to(self.server().port());
        (self.app_with(|builder| adjust(builder.redis(proxy.url()))).await, proxy)
    }

    pub fn server(&self) -> &Server {
        &self.topology.servers[0]
    }

    pub fn server_mut(&mut self) -> &mut Server {
        &mut self.topology.servers[0]
    }

    /// Runs a command whose second word is a key, where that key lives.
    #[track_caller]
    pub fn redis<T: redis::FromRedisValue>(&self, command: &str) -> T {
        self.owner(command.split(' ').nth(1).unwrap()).run(command)
    }

    pub fn owner(&self, key: &str) -> &Server {
        match self.topology.kind {
            Kind::Cluster => &self.topology.servers[self.topology.owner(key)],
            _ => self.server(),
        }
    }

    pub fn keys(&self, pattern: &str) -> Vec<String> {
        let keys =
            self.topology.servers.iter().flat_map(|server| server.run::<Vec<String>>(&format!("KEYS {pattern}")));
        // Each process keeps a register there from its start.
        let mut keys: Vec<_> = keys.filter(|key| !key.contains(":#register:")).collect();
        keys.sort();
        keys
    }

    pub fn flush(&self) {
        self.topology.servers.iter().for_each(|server| server.run("FLUSHALL"));
    }

    /// The key of an entry also exists while a load has claimed it, but a claim is shorter than any entry.
    pub fn has_entry(&self, key: &str) -> bool {
        self.redis::<usize>(&format!("STRLEN t:{{{key}}}")) > 33
    }

    /// Makes an entry older by `time`. In memory, that ages all entries.
    pub fn age(&self, app: &App, key: &str, time: Duration) {
        if self.is_in_memory() {
            return app.cache.advance(time).unwrap();
        }
        let script = "for _, key in ipairs(KEYS) do
            local left = redis.call('PTTL', key)
            if left > 0 then
              local written, expiry = struct.unpack('>I6I6', redis.call('GET', key), 25)
              redis.call('SETRANGE', key, 24, struct.pack('>I6I6', written - ARGV[1], expiry - ARGV[1]))
              redis.call('PEXPIRE', key, string.format('%.0f', left - ARGV[1]))
            end
          end";
        let (primary, backup) = (format!("t:{{{key}}}"), format!("t:{{{key}}}:backup"));
        let words = ["EVAL", script, "2", &primary, &backup, &time.as_millis().to_string()];
        self.owner(&primary).try_run::<()>(&words).unwrap();
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&self.log.0.lock()).into_owned()
    }

    pub fn logged(&self, text: &str) -> usize {
        self.log().matches(text).count()
    }
}
