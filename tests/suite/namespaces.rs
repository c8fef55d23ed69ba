//! Tenants.

use cacheable_runtime::{Cache, Filter, Key, Policy, cache_evict, cacheable, key};
use testkit::until;

use crate::app::*;
use crate::filters::{create, filtered, members};
use crate::local::{near, until_local};
use crate::modes::shared;
use crate::outage::{until_degraded, until_recovered};
use crate::stage::{MINUTE, Stage};
use crate::tags::tagged;

run_on!([Memory, Single, Cluster, Sentinel]:
    keys_and_tags_stay_in_their_namespace,
    clear_reaches_entries_copies_loads_and_inner_namespaces_only,
    each_namespace_has_its_own_members,
);
run_on!([Memory, Single]:
    no_name_reaches_the_entries_of_another,
    a_list_still_stands_for_its_items,
    reloads_and_transactions_keep_the_namespace,
);
run_on!([Single]:
    a_replayed_eviction_keeps_its_namespace,
    clear_is_one_command_and_set_ttl_outlasts_the_hidden_tag,
    a_hundred_thousand_namespaces_cost_no_task_or_connection,
);

/// Its answer is the namespace that its body ran in.
#[cacheable(key = "whose:<id>", fallback = "1h", background = true)]
async fn in_background(id: u64) -> String {
    current_name()
}

#[cacheable(key = "queued:<id>", fallback = "1h", queue = "names")]
async fn in_queue(id: u64) -> Result<String, String> {
    Ok(current_name())
}

#[cache_evict(key = "whose:<id>")]
async fn forget(id: u64) {}

#[cache_evict(key = "user:<ids>", cache = app.cache)]
async fn update_all(app: &App, ids: &[u64]) {
    ids.iter().for_each(|&id| app.update(id, 2));
}

fn current_name() -> String {
    Cache::current().unwrap().namespace_name().unwrap_or("none").to_owned()
}

async fn keys_and_tags_stay_in_their_namespace(stage: Stage) {
    let root = stage.app().await;
    let (c, a, b) = (root.tenant("c"), root.tenant("a"), root.tenant("b"));
    for (version, app) in [(1, &c), (2, &a), (3, &b)] {
        (1..=4).for_each(|id| app.update(id, version));
        for _ in 0..3 {
            let answers = vec![near(app, 1).await, tagged(app, 2).await, find(app, 3).await, Ok(*shared(app, 4).await)];
            assert_all(answers, Some(version));
        }
    }
    assert_eq!(root.loads(), 12);
    update(&a, 1, 9).await;
    a.update(2, 9);
    a.cache.evict_tag("users").await.unwrap();
    save(&a, 3, 9).await.unwrap();
    for (version, app) in [(1, &c), (9, &root.tenant("a")), (3, &b)] {
        assert_all(vec![near(app, 1).await, tagged(app, 2).await, find(app, 3).await], Some(version));
    }
    assert_eq!(root.loads(), 14);
}

async fn clear_reaches_entries_copies_loads_and_inner_namespaces_only(stage: Stage) {
    let (root, other) = stage.two_apps().await;
    let root = root.shared();
    let (a, inner, b) = (root.tenant("a"), root.tenant("a").tenant("x"), root.tenant("b"));
    for app in [&root, &a, &inner, &b] {
        until_local(app, 1).await;
        backed_up(app, 2).await.unwrap();
    }
    let (hold, load) = a.held(async |app| find(&app, 3).await).await;
    (1..=3).for_each(|id| root.update(id, 2));
    other.tenant("a").cache.clear().await.unwrap();
    drop(hold);
    assert_eq!((load.await.unwrap(), find(&a, 3).await), (Ok(Some(1)), Ok(Some(2))));
    for app in [&a, &inner] {
        until("the copy is gone", async || near(app, 1).await == Ok(Some(2))).await;
    }
    root.set_down(true);
    assert_eq!(backed_up(&a, 2).await, Err(Failure::Down));
    inner.cache.clear().await.unwrap();
    assert_eq!(near(&a, 1).await, Ok(Some(2)));
    assert_all(vec![near(&root, 1).await, near(&b, 1).await, backed_up(&b, 2).await], Some(1));
    root.cache.clear().await.unwrap();
    assert_eq!(backed_up(&b, 2).await, Err(Failure::Down));
}

async fn no_name_reaches_the_entries_of_another(stage: Stage) {
    let root = stage.app().await.cache;
    let long = "n".repeat(2000);
    let names = [
        "",
        "a",
        "A",
        "a ",
        "a:",
        "a:b",
        "a%3Ab",
        "a:%in:b",
        "%in:a",
        "{a}",
        "*",
        "\n",
        "é",
        &long,
        &format!("{long}2"),
    ];
    let mut caches: Vec<Cache> = names.iter().map(|name| root.namespace(name)).collect();
    caches.extend([root.namespace("a").namespace("b"), root.namespace("a").namespace(""), root.shared()]);
    let texts = ["k", "b:k", "%in:a:k", "%in:b:k", "%all", &long];
    let keys: Vec<Key> = texts.iter().map(|text| key!("<text>")).chain(["b:k".into(), ":k".into()]).collect();
    let entries = || caches.iter().flat_map(|cache| keys.iter().map(move |key| cache.entry(key, &Policy::new())));
    for (number, entry) in entries().enumerate() {
        assert_eq!(entry.get_or_load(async || Ok::<_, ()>(Some(number))).await, Ok(Some(number)), "{entry:?}");
    }
    for (number, entry) in entries().enumerate() {
        assert_eq!(entry.get().await, Some(Some(number)), "{entry:?}");
    }
}

async fn a_list_still_stands_for_its_items(stage: Stage) {
    let app = stage.app().await.tenant("a,b");
    assert_all(vec![find(&app, 1).await, find(&app, 2).await], Some(1));
    update_all(&app, &[1, 2]).await;
    assert_all(vec![find(&app, 1).await, find(&app, 2).await], Some(2));
}

async fn each_namespace_has_its_own_members(stage: Stage) {
    let root = stage.app_with(|builder| builder.filter(Filter::bitmap("users"))).await.shared();
    let (a, b) = (root.tenant("a"), root.tenant("b"));
    root.cache.filter("users").unwrap().rebuild(|| members(0..1)).await.unwrap();
    a.cache.filter("users").unwrap().rebuild(|| members(1..2)).await.unwrap();
    create(&a, 2).await;
    a.cache.clear().await.unwrap();
    for (app, exist) in [(&root, [true, false, true]), (&a, [false, true, true]), (&b, [true; 3])] {
        for (id, exists) in (0..).zip(exist) {
            assert_eq!(filtered(app, id).await.unwrap().is_some(), exists);
        }
    }
    assert!(root.cache.filter("users%in:a:").is_err());
}

async fn reloads_and_transactions_keep_the_namespace(stage: Stage) {
    let (app, worker) = stage.two_apps_with(|builder| builder.wrap_tasks(|task| task)).await;
    worker.cache.loader("names", in_queue).unwrap().serve_queue();
    let tenant = app.cache.namespace("a").namespace("b:c");
    let holds = async |key: &'static str, name: &str| {
        tenant.entry(key, &Policy::new()).get().await == Some(Some(name.to_owned()))
    };
    for key in ["whose:1", "queued:1"] {
        tenant.entry(key, &Policy::new().fallback(MINUTE)).put(Some("old".to_owned())).await;
        tenant.expire(key).await.unwrap();
    }
    assert_eq!(tenant.scope(async { [in_background(1).await, in_queue(1).await.unwrap()] }).await, ["old"; 2]);
    until("both are reloaded", async || holds("whose:1", "b:c").await && holds("queued:1", "b:c").await).await;

    tenant.loader("names", in_queue).unwrap().serve_queue();
    assert_eq!(stage.logged("must be made outside any namespace"), 1);

    tenant.deferred(forget(1)).await;
    assert!(!holds("whose:1", "b:c").await);
    tenant.loader("scheduled", in_queue).unwrap().reload_every(MINUTE, async || [2]);
    until("the schedule has run", async || holds("queued:2", "b:c").await).await;
}

async fn a_replayed_eviction_keeps_its_namespace(stage: Stage) {
    let (writer, proxy) = stage.proxied_app(|builder| builder).await;
    let reader = stage.app().await;
    for app in [&reader.tenant("c"), &reader.tenant("a"), &reader.tenant("b")] {
        find(app, 1).await.unwrap();
    }
    proxy.disconnect();
    until_degraded(&writer).await;
    update(&writer.tenant("a"), 1, 2).await;
    assert!(writer.tenant("b").cache.clear().await.is_err());
    proxy.set(testkit::proxy::Mode::Pass);
    until_recovered(&writer).await;
    assert_all(vec![find(&reader.tenant("a"), 1).await, find(&reader.tenant("b"), 1).await], Some(2));
    assert_eq!(find(&reader.tenant("c"), 1).await, Ok(Some(1)));
}

async fn clear_is_one_command_and_set_ttl_outlasts_the_hidden_tag(stage: Stage) {
    let app = stage.app().await.tenant("a");
    app.crowd(200, async |app, id| find(&app, id).await).await;
    assert!(app.cache.set_ttl("user:1", Policy::NEVER).await.unwrap());
    assert_eq!(stage.redis::<i64>("TTL t:{%in:a:%all}:tag"), -1);
    let unlinks = stage.server().calls("unlink");
    app.cache.clear().await.unwrap();
    assert_eq!((stage.server().calls("unlink") - unlinks, stage.server().calls("scan")), (1, 0));
}

async fn a_hundred_thousand_namespaces_cost_no_task_or_connection(stage: Stage) {
    let app = stage.app().await;
    until_recovered(&app).await;
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let connections = || stage.server().run::<String>("CLIENT LIST").lines().count();
    let before = (tasks(), connections());
    let tenants: Vec<App> = (0..100_000).map(|number| app.tenant(&number.to_string())).collect();
    for tenant in tenants.iter().step_by(500) {
        find(tenant, 1).await.unwrap();
    }
    assert_eq!((app.loads(), stage.keys("t:{*").len()), (200, 401));
    until("nothing has been added", async || tasks() <= before.0 && connections() <= before.1).await;
}
