//! The program, run as an operator would, beside an application's cache.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::process::Command;

use cacheable_runtime::{Builder, Cache, Caller, Codec, Filter, Listing, Mode, Monitor, cacheable};
use serde_json::{Value, json};
use testkit::gateway::{Gateway, Rules};
use testkit::postgres::{FOLLOWABLE, Postgres};
use testkit::process::Process;
use testkit::server::{Port, Server};
use testkit::topology::{Kind, Topology};
use testkit::{PATIENCE, until};

struct Run {
    code: i32,
    out: String,
    error: String,
}

fn run_with(variables: &[(&str, &str)], words: &[&str]) -> Run {
    let mut command = Command::new(env!("CARGO_BIN_EXE_cacheable"));
    command.env_clear().env("CACHEABLE_REDIS_TIMEOUT", "20s").envs(variables.iter().copied()).args(words);
    let output = command.output().unwrap();
    let [out, error] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    let is_wild = |c: char| (c.is_control() && c != '\n') || c == '\u{202e}';
    assert!(!out.contains(is_wild) && !error.contains(is_wild), "{out:?} {error:?}");
    Run { code: output.status.code().unwrap(), out, error }
}

struct Shop {
    server: Server,
    cache: Cache,
}

impl Shop {
    async fn start(adjust: impl FnOnce(Builder) -> Builder) -> Self {
        let server = Server::start();
        let builder = Cache::builder().redis(server.url()).prefix("shop").redis_timeout(PATIENCE);
        Self { cache: adjust(builder).build().await.unwrap(), server }
    }

    fn run(&self, line: &str) -> Run {
        let words: Vec<&str> = line.split(' ').collect();
        run_with(&[("CACHEABLE_REDIS", &self.server.url()), ("CACHEABLE_PREFIX", "shop")], &words)
    }

    fn json(&self, line: &str) -> Value {
        let run = self.run(&format!("{line} --json"));
        serde_json::from_str(&run.out).unwrap_or_else(|_| panic!("{}{}", run.out, run.error))
    }

    #[track_caller]
    fn says(&self, line: &str, code: i32, text: &str) {
        let run = self.run(line);
        assert!(
            run.code == code && (run.out.clone() + &run.error).contains(text),
            "{}: {}{}",
            run.code,
            run.out,
            run.error
        );
    }
}

#[cacheable(key = "user:<name>", ttl = "10m", jitter = "0s", fallback = "1h", tags = "users", cache = cache)]
async fn user(cache: &Cache, name: &str) -> Option<BTreeMap<String, String>> {
    (!name.starts_with("nobody")).then(|| [("name".to_owned(), name.to_owned())].into())
}

#[tokio::test(flavor = "multi_thread")]
async fn get_shows_the_value_and_its_lifetimes_under_either_codec() {
    for codec in [Codec::MessagePack, Codec::Json] {
        let shop = Shop::start(|builder| builder.codec(codec)).await;
        user(&shop.cache, "ada").await;
        user(&shop.cache, "nobody").await;
        let entry = shop.json("get user:ada");
        assert_eq!((&entry["primary"]["value"], &entry["lock"]), (&json!({"name": "ada"}), &Value::Null));
        assert!((500_000..=600_000).contains(&entry["primary"]["ttl_ms"].as_u64().unwrap()));
        assert!(entry["backup"]["ttl_ms"].as_u64().unwrap() > 3_600_000);
        shop.says("get shop:{user:ada}:backup", 0, "\"name\": \"ada\"");
        shop.says("get user:nobody", 0, "value    None");
        shop.says("get user:eve", 1, "no entry at shop:{user:eve}");
        shop.says("get blog:{user:ada}", 2, "--prefix blog");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn get_shows_what_json_lacks_and_garbage_and_a_lock() {
    #[cacheable(key = "grid", cache = cache)]
    async fn grid(cache: &Cache) -> BTreeMap<(u8, u8), f64> {
        [((1, 2), f64::NAN)].into()
    }
    let shop = Shop::start(|builder| builder).await;
    grid(&shop.cache).await;
    assert_eq!(shop.json("get grid")["primary"]["value"], json!({"[1,2]": "NaN"}));
    shop.server.run::<()>("SET shop:{junk} \x1b[2J");
    shop.says("get junk", 1, "unreadable: 4 bytes");
    shop.server.run::<()>("SET shop:{slow}:lock \x1b[2J EX 600");
    shop.says("get slow", 1, "held by a load");
}

#[tokio::test(flavor = "multi_thread")]
async fn control_characters_never_reach_the_terminal() {
    let shop = Shop::start(|builder| builder).await;
    let name = "\x1b[2J\u{9b}\x7f\u{202e}\r";
    user(&shop.cache, name).await;
    let key = cacheable_runtime::key!("user:<name>");
    assert_eq!(shop.json(&format!("get {key}"))["primary"]["value"]["name"], name);
    shop.says(&format!("get {key}"), 0, "\\u001b[2J\\u009b\\u007f\\u202e\\r");
    shop.says(&format!("block {name}x"), 0, "blocked name:%1B");
    shop.says(&format!("ttl key {name}"), 2, "not a duration");
    shop.says(name, 2, "unrecognized");
}

#[tokio::test(flavor = "multi_thread")]
async fn entries_can_be_evicted_expired_and_given_a_lifetime() {
    let shop = Shop::start(|builder| builder).await;
    user(&shop.cache, "ada").await;
    shop.says("ttl user:ada 2h", 0, "expires in 2h");
    assert!(shop.json("ttl user:ada")["ttl_ms"].as_u64().unwrap() > 7_000_000);
    shop.says("ttl user:ada never", 0, "never expires");
    assert_eq!(shop.server.run::<i64>("TTL shop:{user:ada}"), -1);
    shop.says("ttl user:ada 300", 2, "with a unit");

    shop.says("expire user:ada", 0, "expired shop:{user:ada}");
    assert_eq!(shop.server.run::<Vec<String>>("KEYS shop:{user:*"), ["shop:{user:ada}:backup"]);
    shop.says("ttl user:ada 5m", 1, "no entry");
    shop.says("evict user:ada user:eve", 0, "evicted shop:{user:ada}");
    shop.says("get user:ada", 1, "no entry");

    user(&shop.cache, "ada").await;
    shop.says("evict --tag users", 0, "evicted the tag");
    user(&shop.cache, "ada").await;
    assert_eq!(shop.cache.stats().loads, 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_block_reaches_the_application() {
    let shop = Shop::start(|builder| builder).await;
    let (callers, eve) = (shop.cache.callers(), "10.1.2.3".parse::<Caller>().unwrap());
    shop.says("block 10.0.0.0/8 --for forever", 0, "never expires");
    until("the block arrives", async || callers.listing(&eve) == Some(Listing::Blocked)).await;
    assert_eq!(shop.json("callers"), json!([{"caller": "10.0.0.0/8", "listing": "blocked", "ttl_ms": null}]));
    shop.says("unblock 10.1.2.3", 1, "a range that covers it is still blocked");
    shop.says("unblock 10.0.0.0/8", 0, "off its list");
    until("the block ends", async || callers.listing(&eve).is_none()).await;

    shop.says("allow 10.0.0.0/8", 0, "expires in 1h");
    shop.says("block 10.1.2.3", 1, "no effect");
    shop.says("block 10.1.2.300", 2, "not an address");
    shop.says("block eve --for 0s", 2, "above zero");
}

#[tokio::test(flavor = "multi_thread")]
async fn filters_can_be_read_and_changed() {
    let shop =
        Shop::start(|builder| builder.filter(Filter::bloom("users", 200, 1e-6)).filter(Filter::bitmap("ids"))).await;
    shop.says("filter users", 1, "no filter \"users\" has been built");
    for name in ["users", "ids"] {
        let filter = shop.cache.filter(name).unwrap();
        filter.rebuild(|| futures_util::stream::iter((0..100).map(Ok::<_, Infallible>))).await.unwrap();
        shop.says(&format!("filter {name} contains 7"), 0, "may exist");
        shop.says(&format!("filter {name} contains -5"), 1, "ruled out");
        shop.says(&format!("filter {name} add -5"), 0, "added");
        assert!(filter.contains(-5).await.unwrap());
    }
    shop.says("filter users", 0, "101 of 200 (50% full)");
    shop.says("filter users remove 7", 2, "not a bitmap");
    shop.says("filter ids remove 7", 0, "removed");
    shop.says("filter ids contains 7", 1, "ruled out");
    shop.says("filter ids add seven", 2, "holds integers");
}

#[tokio::test(flavor = "multi_thread")]
async fn top_adds_up_all_processes() {
    let shop = Shop::start(|builder| builder).await;
    shop.says("top", 1, "give the application's cache a `monitor`");
    let builder =
        Cache::builder().redis(shop.server.url()).prefix("shop").redis_timeout(PATIENCE).monitor(Monitor::new());
    let caches = [builder.clone().build().await.unwrap(), builder.build().await.unwrap()];
    let mut unknown = 0;
    until("top shows the flood", async || {
        for cache in &caches {
            futures_util::future::join_all((0..200).map(|_| user(cache, "ada"))).await;
            unknown += 1;
            Caller::named("eve").scope(user(cache, &format!("nobody{unknown}"))).await;
        }
        let (top, function) = (shop.json("top"), shop.json("top --functions")["functions"][0].clone());
        top["processes"].as_array().unwrap().len() == 2
            && function["name"] == "commands::user"
            && function["reasons_per_second"]["cold"].as_f64() > Some(0.0)
            && top["total"]["hit_rate"].as_f64() > Some(0.9)
            && top["hot_keys"][0]["name"] == "user:ada"
            && top["callers"][0]["name"] == "name:eve"
    })
    .await;
    shop.says("top", 0, "all 2");
    shop.says("top --functions", 0, "commands::user");
}

#[test]
fn doctor_checks_every_shard() {
    let topology = Topology::start(Kind::Cluster);
    let run = run_with(&[], &["doctor", "--json", "--redis-cluster", &topology.servers[0].url()]);
    let findings: Vec<Value> = serde_json::from_str(&run.out).unwrap();
    let count = |check: &str, severity: &str| {
        findings.iter().filter(|finding| finding["check"] == check && finding["severity"] == severity).count()
    };
    let counts = [count("version", "ok"), count("eviction policy", "warning"), count("acl", "ok")];
    assert_eq!((run.code, counts), (0, [3, 3, 1]), "{}", run.out);

    for (right, user) in [("cluster|nodes", "`clear`"), ("asking", "keys in a slot that moves")] {
        // Redis 6 can deny a subcommand only by allowing the others.
        let rights = if right == "asking" { "-asking" } else { "-cluster +cluster|slots" };
        for (server, rights) in topology.servers.iter().zip(std::iter::once(rights).chain(std::iter::repeat(""))) {
            server.run::<()>(format!("ACL SETUSER app reset on >secret ~* allchannels +@all {rights}").trim());
        }
        let access = [("CACHEABLE_USER", "app"), ("CACHEABLE_PASSWORD", "secret")];
        let run = run_with(&access, &["doctor", "--redis-cluster", &topology.servers[0].url()]);
        assert!(run.code == 0 && run.out.contains(user) && run.out.contains(&format!(": {right}")), "{}", run.out);
    }
}

#[test]
fn doctor_names_missing_rights() {
    let server = Server::with("maxmemory 100mb\nmaxmemory-policy volatile-lru");
    let doctor = |rights: &str| {
        server.run::<()>(&format!("ACL SETUSER app reset on >secret ~* +@all {rights}"));
        run_with(&[("CACHEABLE_USER", "app"), ("CACHEABLE_PASSWORD", "secret")], &["doctor", "--redis", &server.url()])
    };
    let run = doctor("allchannels");
    assert!(run.code == 0 && run.out.lines().all(|line| line.starts_with("ok")), "{}", run.out);
    let run = doctor("resetchannels -pexpire");
    assert!(
        run.code == 1 && run.out.contains("needed by the cache: pexpire") && run.out.contains("will poll"),
        "{}",
        run.out
    );
    let run = doctor("allchannels -xadd");
    assert!(run.code == 0 && run.out.contains("needed by reload queues: xadd"), "{}", run.out);
}

#[test]
fn doctor_names_what_a_server_gives_up() {
    let server = Server::start();
    let assert_finds = |url: &str, code: i32, findings: &[&str]| {
        let run = run_with(&[], &["doctor", "--redis", url]);
        let text = run.out + &run.error;
        assert!(run.code == code && findings.iter().all(|finding| text.contains(finding)), "{}: {text}", run.code);
    };
    for (rules, code, findings) in [
        (Rules::Enterprise, 0, &["the endpoint is sharded"][..]),
        (Rules::Serverless, 0, &["the endpoint is sharded", "PUBLISH in a script is refused"]),
        (Rules::ServerlessWithoutTime, 2, &["TIME inside a script"]),
        (Rules::Twemproxy { hashes_tags: true }, 0, &["SCAN", "copies are off", "INFO failed"]),
    ] {
        assert_finds(&Gateway::to(server.port(), rules).url(), code, findings);
    }
    let replica = Server::with(&format!("replicaof 127.0.0.1 {}\nreplica-read-only no", server.port()));
    testkit::wait_for("the replica to sync", || (replica.info("master_link_status") == "up").then_some(()));
    assert_finds(&replica.url(), 1, &["a replica that takes writes"]);
    assert_finds(&Server::with(&format!("replicaof 127.0.0.1 {}", Port::free().number)).url(), 3, &["read only"]);
    assert_finds(&Server::with("requirepass eyJh.eyJp.c2ln").url().replace("//", "//:eyJh.eyJp.c2ln@"), 0, &["token"]);
}

#[test]
fn only_doctor_uses_an_unsafe_server_unasked() {
    let server = Server::start();
    for (info, code, cause) in [("upstash_version:1.12.0", 0, "Upstash"), ("redis_version:6.0.20", 1, "older than 6.2")]
    {
        let gateway = Gateway::to(server.port(), Rules::Info(info));
        let run = run_with(&[], &["doctor", "--redis", &gateway.url()]);
        assert!(run.code == code && run.out.matches(cause).count() == 1, "{}{}", run.out, run.error);
        let evict = ["evict", "user:1", "--redis", &gateway.url()];
        let run = run_with(&[], &evict);
        assert!(run.code == 2 && run.error.contains(cause), "{}{}", run.out, run.error);
        let run = run_with(&[("CACHEABLE_ALLOW_UNSAFE_SERVER", "true")], &evict);
        assert!(run.code == 0 && run.out.contains("user:1"), "{}{}", run.out, run.error);
    }
}

#[test]
fn failures_have_a_message_and_an_exit_code() {
    let (port, server) = (Port::free(), Server::with("requirepass right"));
    let nowhere = format!("redis://127.0.0.1:{}", port.number);
    for command in ["top", "get a", "evict a", "expire a", "ttl a 1m", "block a", "unblock a", "filter a", "doctor"] {
        let run = run_with(&[("CACHEABLE_REDIS", &nowhere)], &command.split(' ').collect::<Vec<_>>());
        assert_eq!(run.code, 3, "{command}: {}{}", run.out, run.error);
    }
    let run = run_with(&[], &["get", "a", "--json", "--redis", &nowhere]);
    assert_eq!((run.out.as_str(), run.error.trim()), ("", r#"{"error":"Redis is unreachable"}"#));

    for (variables, cause) in [
        (&[][..], "say where Redis is"),
        (&[("CACHEABLE_REDIS", &*server.url()), ("CACHEABLE_PASSWORD", "hunter2")], "refused the user or password"),
        (&[("CACHEABLE_REDIS", "redis://:hunter2@")], "expected a URL"),
        (&[("CACHEABLE_PREFX", "shop")], "`CACHEABLE_PREFX`: no such setting"),
        (&[("CACHEABLE_LEASE", "3")], "`CACHEABLE_LEASE`: \"3\" is not a duration"),
    ] {
        let run = run_with(variables, &["get", "a"]);
        assert!(run.code == 2 && run.error.contains(cause) && !run.error.contains("hunter2"), "{}", run.error);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pattern_a_prefixed_key_and_a_list_of_addresses_are_refused() {
    let shop = Shop::start(|builder| builder).await;
    user(&shop.cache, "ada").await;
    for command in ["evict", "expire", "evict --tag"] {
        shop.says(&format!("{command} user:*"), 2, "no wildcard");
    }
    shop.says("evict shop:user:ada", 2, "without the prefix");
    shop.says("evict --tag shop:users", 2, "without the prefix");
    shop.says("evict shop:user:eve shop:{user:*}", 0, "evicted");
    user(&shop.cache, "*").await;
    shop.says("evict user:*", 0, "evicted shop:{user:*}");
    shop.says("get user:ada", 0, "ada");

    for list in ["10.0.0.1, 10.0.0.2", "10.0.0.1 10.0.0.0/8", "::1;::2"] {
        let run = run_with(&[("CACHEABLE_REDIS", &shop.server.url())], &["block", list]);
        assert!(run.code == 2 && run.error.contains("one at a time"), "{}", run.error);
    }
    shop.says("block Doe,John", 0, "blocked name:Doe,John");
}

#[tokio::test(flavor = "multi_thread")]
async fn get_shows_a_uuid_as_one() {
    #[cacheable(key = "id", cache = cache)]
    async fn id(cache: &Cache) -> uuid::Uuid {
        uuid::Uuid::from_u128(0x67e5_5044_10b1_426f_9247_bb68_0e5f_e0c8)
    }
    let shop = Shop::start(|builder| builder).await;
    id(&shop.cache).await;
    shop.says("get id", 0, "value    \"67e55044-10b1-426f-9247-bb680e5fe0c8\"");
}

#[test]
fn the_variables_of_a_kubernetes_service_are_no_settings() {
    let server = Server::start();
    let url = server.url() + "?db=0";
    let mut variables = vec![
        ("CACHEABLE_REDIS", url.as_str()),
        ("CACHEABLE_REDIS_SERVICE_HOST", "10.0.0.11"),
        ("CACHEABLE_REDIS_SERVICE_PORT", "6379"),
        ("CACHEABLE_REDIS_SERVICE_PORT_TCP_REDIS", "6379"),
        ("CACHEABLE_REDIS_PORT", "tcp://10.0.0.11:6379"),
        ("CACHEABLE_REDIS_PORT_6379_TCP", "tcp://10.0.0.11:6379"),
        ("CACHEABLE_REDIS_PORT_6379_TCP_PROTO", "tcp"),
        ("CACHEABLE_REDIS_PORT_6379_TCP_PORT", "6379"),
        ("CACHEABLE_REDIS_PORT_6379_TCP_ADDR", "10.0.0.11"),
    ];
    assert_eq!(run_with(&variables, &["callers"]).error, "");
    variables.push(("CACHEABLE_PORT", "6379"));
    assert!(run_with(&variables, &["callers"]).error.contains("`CACHEABLE_PORT`: no such setting"));
}

#[tokio::test(flavor = "multi_thread")]
async fn mode_turns_every_process_off_and_on() {
    let shop = Shop::start(|builder| builder).await;
    shop.says("mode", 0, "is normal");
    shop.says("mode evict-only", 0, "is evict-only");
    until("the process follows", async || shop.cache.mode() == Mode::EvictOnly).await;
    assert_eq!(shop.json("mode"), json!({ "mode": "evict-only" }));
    shop.says("mode off", 2, "`normal` or `evict-only`");
    shop.says("mode normal --namespace a", 2, "all namespaces");
    shop.says("mode Normal", 0, "is normal");
    until("the process is back", async || shop.cache.mode() == Mode::Normal).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn clear_and_the_other_commands_work_in_a_namespace() {
    let shop = Shop::start(|builder| builder).await;
    for cache in [shop.cache.shared(), shop.cache.namespace("a:1"), shop.cache.namespace("b")] {
        user(&cache, "ada").await;
    }
    shop.says("get user:ada --namespace a:1", 0, "ada");
    shop.says("get user:bob --namespace a:1", 1, "shop:{%in:a%3A1:user:bob}");
    shop.says("clear --namespace a:1", 0, "cleared the namespace");
    user(&shop.cache.namespace("a:1"), "ada").await;
    user(&shop.cache.shared(), "ada").await;
    assert_eq!(shop.cache.stats().loads, 4);
    shop.says("evict user:ada --namespace b", 0, "shop:{%in:b:user:ada}");
    shop.says("get user:ada --namespace a:1", 0, "ada");
    user(&shop.cache.shared(), "ada").await;
    shop.says("get user:ada", 0, "ada");
    shop.says("clear", 0, "cleared `shop`");
    shop.says("get user:ada", 1, "no entry");
}

#[tokio::test(flavor = "multi_thread")]
async fn get_opens_a_sealed_value_only_with_its_key() {
    let shop = Shop::start(|builder| builder.compress_above(0).encryption_keys([(1, [0xab; 32])])).await;
    user(&shop.cache, "ada").await;
    shop.says("get user:ada", 0, "it is encrypted");
    let (url, keys) = (shop.server.url(), format!("1:{}", "AB".repeat(32)));
    let variables = [("CACHEABLE_REDIS", &*url), ("CACHEABLE_PREFIX", "shop"), ("CACHEABLE_ENCRYPTION_KEYS", &keys)];
    assert!(run_with(&variables, &["get", "user:ada"]).out.contains(r#""name": "ada""#));
}

#[cacheable(key = "page", tags = "pages", cache = cache)]
async fn page(cache: &Cache) -> bool {
    user(cache, "ada").await.is_some()
}

#[tokio::test(flavor = "multi_thread")]
async fn explain_names_what_was_evicted_and_get_fails_for_it() {
    let shop = Shop::start(|builder| builder).await;
    shop.says("explain page", 1, "state    absent");
    page(&shop.cache).await;
    for line in ["state    live", "intact   the tag pages", "intact   the entry user:ada", "intact   the tag users"] {
        shop.says("explain page", 0, line);
    }
    shop.says("expire user:ada", 0, "expired");
    shop.says("explain user:ada", 1, "only its backup is left");
    shop.says("explain page", 1, "EVICTED  the entry user:ada");
    page(&shop.cache).await;
    shop.says("get user:ada", 0, "ada");
    shop.says("evict --tag users", 0, "evicted");
    shop.says("get user:ada", 1, "no reader accepts this entry");
    shop.says("explain page", 1, "EVICTED  the tag users");
    assert_eq!(shop.json("explain user:ada")["state"], "evicted");
}

#[cacheable(key = "price:<id>", reads = [products(id = id)], ignore(database), cache = cache)]
async fn price(cache: &Cache, database: &Postgres, id: i64) -> String {
    database.sql(&format!("SELECT price FROM products WHERE id = {id}"))
}

#[tokio::test(flavor = "multi_thread")]
async fn follow_prints_its_migration_and_evicts_for_an_application_without_the_database() {
    let (shop, database) = (Shop::start(|builder| builder.max_lag(PATIENCE)).await, Postgres::with(FOLLOWABLE));
    database.sql("CREATE TABLE products (id int8 PRIMARY KEY, price int); INSERT INTO products VALUES (1, 10)");
    let with_database = |command: &str| format!("{command} --follow {}", database.url());
    shop.says("follow", 2, "say where PostgreSQL is");
    shop.says("follow sql users(", 2, "is not like");
    assert!(
        run_with(&[], &["follow", "sql", "Shop.Posts(author_id = id)"]).out.contains("To be published: shop.posts")
    );
    shop.says(&with_database("doctor"), 1, "the publication cacheable does not exist");
    shop.says(&with_database("follow sql"), 0, "No table was checked");
    shop.says(&with_database("follow sql nope"), 1, "there is no such table");
    shop.says(&with_database("follow sql products(nope)"), 1, "there is no column nope");
    let pasted = ["follow", "sql", "products[price](id in pick(a, b))", "--follow", &database.url()];
    assert!(run_with(&[], &pasted).out.contains("ADD TABLE ONLY products"));
    shop.says("evict --tag products(id=1)", 2, "an item of `reads` is no tag");
    let url = database.url();
    for variable in [("PGSSLMODE", "verify-full"), ("PGSSLROOTCERT", "system")] {
        assert!(run_with(&[variable], &["follow", "sql", "--follow", &url]).error.contains("offers no TLS"));
    }

    price(&shop.cache, &database, 1).await;
    until("the table is asked for", async || {
        shop.run(&with_database("follow sql")).out.contains("ADD TABLE ONLY products")
    })
    .await;
    database.sql(&shop.run(&with_database("follow sql")).out);
    shop.says(&with_database("follow sql"), 0, "Nothing is missing");
    shop.says(&with_database("doctor"), 0, "products(id): can be followed");
    assert_eq!(database.sql("SELECT count(*) FROM pg_replication_slots"), "0");

    let mut command = Command::new(env!("CARGO_BIN_EXE_cacheable"));
    command.env_clear().env("CACHEABLE_FOLLOW", database.url()).env("CACHEABLE_REDIS_TIMEOUT", "20s");
    let mut follower = Process::spawn(command.args(["follow", "--prefix", "shop", "--redis", &shop.server.url()]));
    until("it is cached", async || price(&shop.cache, &database, 1).await == "10" && shop.cache.stats().hits > 0).await;
    shop.says("explain price:1", 0, "intact   rows of products(id)");
    database.sql("UPDATE products SET price = 20");
    shop.cache.caught_up().await.unwrap();
    shop.says("get price:1", 1, "no reader accepts this entry");
    assert_eq!(price(&shop.cache, &database, 1).await, "20");
    assert!(!follower.has_ended());
}
