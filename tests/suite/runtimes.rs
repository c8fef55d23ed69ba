//! Calls from other runtimes than the one that built the cache.

use std::sync::mpsc;

use actix_web::{HttpServer, web};
use testkit::proxy::{Mode, Proxy};
use testkit::topology::{Kind, Topology};
use testkit::{PATIENCE, until};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::{Builder, Runtime};

use crate::app::*;
use crate::stage::{SECOND, Stage};

run_on!([Single]: a_clean_shutdown_logs_no_warning);

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

#[derive(Clone, Copy)]
enum Home {
    Idle,
    Blocked,
    Dropped,
}

/// Builds a cache, leaves its runtime in this state, and runs the test on another.
fn away_from(home: Home, builder: cacheable_runtime::Builder, test: impl AsyncFnOnce(App)) {
    let (built, cache) = mpsc::channel();
    let (_finish, finished) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        let runtime = runtime();
        let cache = runtime.block_on(builder.build()).unwrap();
        let stand_still = || drop((built.send(cache), finished.recv()));
        match home {
            Home::Idle => stand_still(),
            Home::Blocked => runtime.block_on(async { stand_still() }),
            Home::Dropped => {
                drop(runtime);
                stand_still();
            }
        }
    });
    let app = App { cache: cache.recv().unwrap(), database: Default::default() };
    runtime().block_on(async { tokio::time::timeout(PATIENCE, test(app)).await.expect("the test hangs") });
}

fn caches_and_evicts(kind: Kind, home: Home) {
    let topology = Topology::start(kind);
    away_from(home, topology.builder(), async |app| {
        let other = App { cache: topology.builder().build().await.unwrap(), ..app.clone() };
        assert_all(vec![find(&app, 1).await, find(&app, 1).await, find(&other, 1).await], Some(1));
        update(&app, 1, 2).await;
        assert_all(vec![find(&other, 1).await, find(&app, 1).await], Some(2));
        assert_eq!((app.loads(), app.cache.stats().outages), (2, 0));
        app.cache.shutdown().await.unwrap();
    });
}

#[test]
fn a_cache_works_while_its_runtime_is_idle() {
    caches_and_evicts(Kind::Single, Home::Idle);
}

#[test]
fn a_cache_works_while_its_runtime_is_blocked() {
    caches_and_evicts(Kind::Sentinel, Home::Blocked);
}

#[test]
fn a_cache_works_after_its_runtime_is_dropped() {
    caches_and_evicts(Kind::Single, Home::Dropped);
    caches_and_evicts(Kind::Cluster, Home::Dropped);
}

#[test]
fn deadlines_hold_and_evictions_are_retried_without_the_runtime() {
    for home in [Home::Idle, Home::Blocked, Home::Dropped] {
        let topology = Topology::start(Kind::Single);
        let (server, proxy) = (&topology.servers[0], Proxy::to(topology.servers[0].port()));
        away_from(home, topology.builder().redis(proxy.url()).redis_timeout(SECOND), async |app| {
            let is_stored = || server.run::<bool>("EXISTS t:{user:1}");
            until("the entry is stored", async || find(&app, 1).await.is_ok() && is_stored()).await;
            proxy.set(Mode::Swallow);
            update(&app, 1, 2).await;
            assert_eq!((find(&app, 1).await, is_stored()), (Ok(Some(2)), true));
            proxy.set(Mode::Pass);
            until("the eviction arrives", async || !is_stored()).await;
        });
    }
}

/// Each of its workers has a runtime of its own. The main thread builds the cache, and then blocks.
#[test]
fn a_cache_works_under_actix_web() {
    async fn read(app: web::Data<App>) -> String {
        format!("{:?}", find(&app, 1).await)
    }
    async fn write(app: web::Data<App>, version: web::Path<u32>) -> &'static str {
        update(&app, 1, *version).await;
        "written"
    }
    async fn request(port: u16, line: &str) -> String {
        let mut stream = tokio::net::TcpStream::connect(("127.0.0.1", port)).await.unwrap();
        stream.write_all(format!("{line} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).await.unwrap();
        response.lines().last().unwrap().to_owned()
    }
    let topology = Topology::start(Kind::Single);
    actix_web::rt::System::new().block_on(async {
        let app = App { cache: topology.builder().build().await.unwrap(), database: Default::default() };
        let data = web::Data::new(app.clone());
        let routes = move || {
            let service = actix_web::App::new().app_data(data.clone());
            service.route("/", web::get().to(read)).route("/{version}", web::put().to(write))
        };
        let server = HttpServer::new(routes).workers(2).disable_signals().bind(("127.0.0.1", 0)).unwrap();
        let (port, server) = (server.addrs()[0].port(), server.run());
        let handle = server.handle();
        actix_web::rt::spawn(server);
        assert_eq!(request(port, "GET /").await, "Ok(Some(1))");

        let client = async move {
            for version in 2..6 {
                assert_eq!(request(port, &format!("PUT /{version}")).await, "written");
                for _ in 0..3 {
                    assert_eq!(request(port, "GET /").await, format!("Ok(Some({version}))"));
                }
            }
        };
        let client = move || runtime().block_on(async { tokio::time::timeout(PATIENCE, client).await });
        std::thread::spawn(client).join().unwrap().expect("the test hangs");
        assert_eq!((app.loads(), app.cache.stats().outages), (5, 0));
        handle.stop(false).await;
        app.cache.shutdown().await.unwrap();
    });
}

/// In many rounds, since the connection's task races with the end of the cache's own thread.
async fn a_clean_shutdown_logs_no_warning(stage: Stage) {
    for _ in 0..300 {
        let app = stage.app().await;
        assert_eq!(find(&app, 1).await, Ok(Some(1)));
        app.cache.shutdown().await.unwrap();
        assert_eq!((stage.logged("WARN"), app.cache.stats().outages), (0, 0), "{}", stage.log());
    }
}
