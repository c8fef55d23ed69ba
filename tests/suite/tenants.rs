//! Calls that name no tenant, and entries that all tenants share.

use std::convert::Infallible;

use cacheable_runtime::{Builder, Cache, Filter, NamespaceLayer, Policy, cache_evict, cache_put, cacheable};
use futures_util::future::join_all;
use testkit::until;
use tower::{Layer, ServiceExt};

use crate::app::*;
use crate::filters::{create, filtered, members};
use crate::local::{near, until_local};
use crate::stage::{MINUTE, Stage};
use crate::tags::tagged;

run_on!([Memory, Single, Cluster]:
    a_read_that_names_no_tenant_runs_its_body,
    a_write_that_names_no_tenant_reaches_them_all,
    a_write_in_any_namespace_evicts_the_shared_entry,
);
run_on!([Memory, Single]:
    reads_without_a_tenant_keep_within_the_load_limit,
    an_admit_that_names_no_tenant_reaches_every_filter,
    a_namespaces_handle_passes_to_nested_calls,
    a_shared_entry_is_not_built_from_the_callers_tenant,
    a_reload_keeps_the_tenant_of_a_task_local,
    a_write_that_is_hung_up_on_keeps_it_too,
);
run_on!([Memory]: bodies_that_wait_for_calls_in_other_tasks_do_not_stall_until_max_hold);
run_on!([Single]: reaching_all_tenants_is_one_command, the_layer_scopes_a_request);

tokio::task_local!(static TENANT: &'static str);

fn tenant() -> &'static str {
    TENANT.try_with(|name| *name).unwrap_or("default")
}

#[cacheable(key = "invoice:<id>")]
async fn invoice(id: u64, _owner: &'static str) -> String {
    _owner.to_owned()
}

async fn a_read_that_names_no_tenant_runs_its_body(stage: Stage) {
    let cache = stage.app().await.cache;
    for name in ["a", "b"] {
        let request = async {
            // As the installed cache would be.
            let spawned = tokio::spawn(cache.scope(invoice(1, name))).await.unwrap();
            let by_hand =
                cache.get_or_load("by-hand", &Policy::new(), async || Ok::<_, ()>(Some(name.to_owned()))).await;
            let carried = tokio::spawn(Cache::in_current_scope(invoice(1, name))).await.unwrap();
            [spawned, by_hand.unwrap().unwrap(), carried, invoice(1, "not loaded").await]
        };
        assert_eq!(cache.namespace(name).scope(request).await, [name; 4]);
    }
    assert_eq!((cache.stats().bypassed, cache.stats().hits, stage.logged("names no tenant")), (4, 2, 2));
}

async fn reads_without_a_tenant_keep_within_the_load_limit(stage: Stage) {
    let app = stage.app_with(|builder| builder.max_unlocked_loads(2)).await;
    let (_tenant, hold) = (app.tenant("a"), app.hold(10));
    let crowd = app.crowd(10, async |app, id| find(&app, id).await);
    until("the rest queue", async || app.cache.stats().queued_loads == 8).await;
    drop(hold);
    assert_all(crowd.await, Some(1));
    assert_eq!(app.most_running(), 2);
}

async fn bodies_that_wait_for_calls_in_other_tasks_do_not_stall_until_max_hold(stage: Stage) {
    #[cacheable(key = "nested:<depth>", wait = "1s", cache = app.cache)]
    async fn nested(app: App, depth: u8) -> u8 {
        fn spawn(app: App, depth: u8) -> tokio::task::JoinHandle<u8> {
            tokio::spawn(nested(app, depth))
        }
        if depth == 0 { 0 } else { spawn(app, depth - 1).await.unwrap() + 1 }
    }
    let app = stage.app_with(|builder| builder.max_unlocked_loads(1).max_hold(60 * MINUTE)).await;
    let _tenant = app.tenant("a");
    assert_eq!(nested(app, 1).await, 1);
}

async fn a_write_that_names_no_tenant_reaches_them_all(stage: Stage) {
    // The writer's process has never used a namespace.
    let (root, writer) = stage.two_apps().await;
    let tenants = [root.tenant("a"), root.tenant("b").tenant("inner")];
    for tenant in &tenants {
        until_local(tenant, 1).await;
        assert_all(vec![tagged(tenant, 2).await, find(tenant, 3).await, backed_up(tenant, 4).await], Some(1));
        find(tenant, 5).await.unwrap();
    }
    let (hold, load) = tenants[0].held(async |app| find(&app, 6).await).await;
    (1..=6).for_each(|id| root.update(id, 2));
    writer.cache.evict_all(["user:1", "user:6"]).await.unwrap();
    writer.cache.evict_tag("own:2").await.unwrap();
    save(&writer, 3, 2).await.unwrap();
    tenants[0].cache.scope(root.cache.evict("user:4")).await.unwrap();
    drop(hold);
    assert_eq!(load.await.unwrap(), Ok(Some(1)));
    for tenant in &tenants {
        until("the copy is gone", async || near(tenant, 1).await == Ok(Some(2))).await;
        assert_all(vec![tagged(tenant, 2).await, find(tenant, 3).await, find(tenant, 6).await], Some(2));
        assert_eq!(find(tenant, 5).await, Ok(Some(1)), "other keys stay");
    }
    root.set_down(true);
    assert_eq!(backed_up(&tenants[1], 4).await, Err(Failure::Down));
    assert!(root.cache.stats().wide_evictions > 0 && stage.logged("a write named no tenant") > 0);
}

async fn reaching_all_tenants_is_one_command(stage: Stage) {
    let root = stage.app().await;
    root.crowd(200, async |root, name| find(&root.tenant(&name.to_string()), 1).await).await;
    let unlinks = stage.server().calls("unlink");
    update(&root, 1, 2).await;
    // The connection's probe removes a key too.
    assert!(stage.server().calls("unlink") - unlinks < 10 && stage.server().calls("scan") == 0);
    assert_all(root.crowd(200, async |root, name| find(&root.tenant(&name.to_string()), 1).await).await, Some(2));
}

#[cacheable(key = "user:<id>", tags = "countries", local = "1h", shared = true, cache = app.cache)]
async fn country(app: &App, id: u64) -> Answer {
    app.select(id).await
}

async fn a_write_in_any_namespace_evicts_the_shared_entry(stage: Stage) {
    #[cache_put(key = "user:<id>", tags = "countries", shared = true, cache = app.cache)]
    async fn rename(app: &App, id: u64, version: u32) -> u32 {
        app.update(id, version);
        version
    }
    let (root, other) = stage.two_apps().await;
    let (a, b, writer) = (root.tenant("a"), root.tenant("b"), other.tenant("c"));
    assert_all(vec![country(&a, 1).await, country(&b, 1).await, country(&root, 1).await, find(&b, 1).await], Some(1));
    assert_eq!((root.loads(), root.cache.stats().bypassed), (2, 0));
    for version in 2..=4 {
        writer.update(1, version);
        match version {
            2 => writer.cache.evict("user:1").await.unwrap(),
            3 => writer.cache.evict_tag("countries").await.unwrap(),
            _ => drop(save(&writer, 1, version).await),
        }
        until("the shared entry is new", async || country(&a, 1).await == Ok(Some(version))).await;
        assert_eq!(find(&b, 1).await, Ok(Some(1)), "another tenant's own entry stays");
    }
    rename(&a, 1, 5).await;
    let loads = root.loads();
    assert_eq!((country(&b, 1).await, root.loads(), find(&b, 1).await), (Ok(Some(5)), loads, Ok(Some(5))));
}

async fn an_admit_that_names_no_tenant_reaches_every_filter(stage: Stage) {
    let root = stage.app_with(|builder| builder.filter(Filter::bitmap("users"))).await;
    let a = root.tenant("a");
    a.cache.filter("users").unwrap().rebuild(|| members(0..1)).await.unwrap();
    create(&root, 2).await;
    assert_eq!((filtered(&a, 1).await, filtered(&a, 2).await.unwrap().is_some()), (Ok(None), true));
}

async fn a_namespaces_handle_passes_to_nested_calls(stage: Stage) {
    #[cacheable(key = "page", condition = is_cached, ignore(is_cached), cache = cache)]
    async fn page(cache: &Cache, _owner: &'static str, is_cached: bool) -> String {
        invoice(1, _owner).await
    }
    let cache = stage.app().await.cache;
    let (a, b) = (cache.namespace("a"), cache.namespace("b"));
    let load = async || Ok::<_, ()>(Some(invoice(1, "a").await));
    assert_eq!(b.scope(a.get_or_load("by-hand", &Policy::new(), load)).await, Ok(Some("a".to_owned())));
    assert_eq!(a.scope(page(&b, "b", true)).await, "b");
    assert_eq!([b.scope(page(&a, "not loaded", false)).await, b.scope(invoice(1, "not loaded")).await], ["a", "b"]);
}

async fn a_shared_entry_is_not_built_from_the_callers_tenant(stage: Stage) {
    #[cacheable(key = "banner", shared = true)]
    async fn banner(_owner: &'static str) -> String {
        tokio::task::yield_now().await;
        invoice(1, _owner).await
    }
    let cache = stage.app().await.cache;
    let names = ["a", "b", "c", "a"];
    assert_eq!(join_all(names.map(|name| cache.namespace(name).scope(banner(name)))).await, names);
    assert_eq!(stage.logged("its body used one tenant's entry"), 1);
}

fn carrying_the_tenant(builder: Builder) -> Builder {
    builder.wrap_tasks(|task| TENANT.scope(tenant(), task))
}

async fn a_reload_keeps_the_tenant_of_a_task_local(stage: Stage) {
    #[cacheable(key = "rows:0", fallback = "1h", background = true, cache = app.cache)]
    async fn in_background(app: &App) -> String {
        tenant().to_owned()
    }
    #[cacheable(key = "rows:1", fallback = "1h", soft_timeout = "1ms", cache = app.cache)]
    async fn slow(app: &App) -> String {
        tokio::time::sleep(std::time::Duration::from_millis(30)).await;
        tenant().to_owned()
    }
    for (name, app) in [("a", stage.app().await), ("b", stage.app_with(carrying_the_tenant).await)] {
        let app = app.tenant(name);
        let entries = ["rows:0", "rows:1"].map(|key| app.cache.entry(key, &Policy::new().fallback(MINUTE)));
        for (entry, key) in entries.iter().zip(["rows:0", "rows:1"]) {
            entry.put(Some("old".to_owned())).await;
            app.cache.expire(key).await.unwrap();
        }
        let answers = TENANT.scope(name, async { [in_background(&app).await, slow(&app).await] }).await;
        assert_eq!(answers, [if name == "a" { "a" } else { "old" }; 2], "only the hook lets a reload leave the task");
        for entry in entries {
            until("it is reloaded", async || entry.get::<String>().await.is_some()).await;
            assert_eq!(entry.get().await, Some(Some(name.to_owned())));
        }
    }
}

async fn a_write_that_is_hung_up_on_keeps_it_too(stage: Stage) {
    #[cache_evict(key = "user:<result>", detach = true, cache = app.cache)]
    async fn write(app: &App) -> u64 {
        app.select(0).await.unwrap();
        app.update(1, tenant().len() as u32);
        1
    }
    let plain = stage.app().await.tenant("a");
    TENANT.scope("abc", write(&plain)).await;
    assert_eq!(find(&plain, 1).await, Ok(Some(3)), "while its caller waits, it needs no hook");

    let app = stage.app_with(carrying_the_tenant).await.tenant("a");
    find(&app, 1).await.unwrap();
    let (hold, caller) = app.held(|app| TENANT.scope("abcd", async move { write(&app).await })).await;
    caller.abort();
    assert!(caller.await.is_err());
    drop(hold);
    until("the write has finished", async || find(&app, 1).await == Ok(Some(4))).await;
}

async fn the_layer_scopes_a_request(stage: Stage) {
    let cache = stage.app().await.cache;
    let layer = NamespaceLayer::new(&cache, |request| request.uri.query().map(str::to_owned));
    let handler = async |request: http::Request<()>| {
        let owner = request.uri().path().to_owned().leak();
        Ok::<_, Infallible>(http::Response::builder().header("owner", invoice(1, owner).await).body(()).unwrap())
    };
    for (uri, owner) in [("/0", "/0"), ("/1", "/1"), ("/2?a", "/2"), ("/3?b", "/3"), ("/4?a", "/2")] {
        let request = http::Request::builder().uri(uri).body(()).unwrap();
        let response = layer.layer(tower::service_fn(handler)).oneshot(request).await.unwrap();
        assert_eq!(response.headers()["owner"], owner);
    }
}
