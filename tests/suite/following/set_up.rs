//! Settings, logins, the printed migration and the test helper.

use cacheable_runtime::__private::admin::Database;
use cacheable_runtime::{cacheable, check_reads};
use testkit::postgres::{FOLLOWABLE, Postgres};
use testkit::server::Port;
use testkit::until;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::{BLOG, Blog, database, following};
use crate::settings::refusal;
use crate::stage::Stage;

run_on!([Single]:
    a_server_that_is_not_set_up_fails_the_build,
    a_wrong_url_fails_the_build_and_a_dead_server_does_not,
    it_works_with_tls_and_scram_and_few_rights,
    it_works_behind_a_proxy_that_makes_up_process_ids,
    the_printed_migration_is_complete_and_breaks_no_update,
);
run_on!([Memory]: the_helper_finds_an_undeclared_table);

async fn a_server_that_is_not_set_up_fails_the_build(stage: Stage) {
    assert!(refusal(following(&stage, &Postgres::start())).await.contains("`wal_level` is not `logical`"));
    let unlimited = Postgres::with(&["wal_level=logical"]);
    unlimited.sql(&format!("{BLOG}; CREATE ROLE plain LOGIN"));
    assert!(refusal(following(&stage, &unlimited)).await.contains("could fill the disk"));
    let plain = following(&stage, &unlimited).follow(unlimited.url().replace("test@", "plain@"));
    assert!(refusal(plain).await.contains("REPLICATION"));
    assert_eq!(unlimited.sql("SELECT count(*) FROM pg_replication_slots"), "0");
    Blog::leading(following(&stage, &unlimited).allow_unlimited_wal(true), &unlimited).await;
}

async fn a_wrong_url_fails_the_build_and_a_dead_server_does_not(stage: Stage) {
    let port = Port::free();
    let url = format!("postgres://shop:hunter2@127.0.0.1:{}/shop", port.number);
    for (url, cause) in [
        ("mysql://shop:hunter2@127.0.0.1/shop".to_owned(), "expected a URL like"),
        (url.replace("hunter2", "p@hunter2"), "write it as `%40`"),
        (format!("{url}?sslmode=always"), "`sslmode` is not"),
        (format!("{url}?colour=red"), "colour"),
        (format!("{url}?sslmode=require&channel_binding=require"), "`channel_binding=require` is not supported"),
        (format!("{url}?sslrootcert=%2Fno%2Fsuch"), "`sslrootcert`"),
    ] {
        let message = refusal(stage.builder().follow(url)).await;
        assert!(message.contains(cause), "{message}");
    }
    assert!(refusal(stage.builder().follow(&url).publication("a'b")).await.contains("`publication`"));
    let cache = stage.builder().follow(format!(" {url}\n")).build().await.unwrap();
    assert!(cache.caught_up().await.unwrap_err().to_string().contains("refused"));
}

async fn it_works_with_tls_and_scram_and_few_rights(stage: Stage) {
    let postgres = database(&format!("{BLOG}; CREATE ROLE follower LOGIN REPLICATION PASSWORD 'hunter2 é?'"));
    let url = |password: &str, options: &str| {
        format!("postgres://follower:{password}@localhost:{}/postgres?{options}", postgres.port())
    };
    let with = |password: &str, options: &str| following(&stage, &postgres).follow(url(password, options));
    let password = "hunter2%20%C3%A9%3F";
    assert!(refusal(with(password, "sslmode=require")).await.contains("offers no TLS"));

    let keys = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    postgres.write_file("server.crt", &keys.cert.pem());
    postgres.write_file("server.key", &keys.signing_key.serialize_pem());
    postgres
        .write_file("pg_hba.conf", "hostssl all follower 127.0.0.1/32 scram-sha-256\nhost all test 127.0.0.1/32 trust");
    postgres.sql("ALTER SYSTEM SET ssl = on");
    postgres.sql("SELECT pg_reload_conf()");
    until("it has TLS", async || postgres.sql("SHOW ssl") == "on").await;
    let root = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(root.path(), keys.cert.pem()).unwrap();

    assert!(refusal(with(password, "sslmode=verify-full")).await.contains("`sslrootcert`"));
    assert!(refusal(with(password, "sslmode=disable")).await.contains("pg_hba.conf"));
    assert!(refusal(with("wrong", "")).await.contains("password authentication failed"));
    let verified = format!("sslmode=verify-full&sslrootcert={}", root.path().display());
    let blog = Blog::leading(with(password, &verified), &postgres).await;
    blog.assert_follows(&postgres, async || blog.name(1).await, "UPDATE users SET name = 'A'").await;
}

/// As Neon's proxy does, it changes the id that the login gives.
async fn relay(client: TcpStream, port: u16) -> std::io::Result<()> {
    let (mut from_client, mut to_client) = client.into_split();
    let (mut from_server, mut to_server) = TcpStream::connect(("127.0.0.1", port)).await?.into_split();
    tokio::spawn(async move { tokio::io::copy(&mut from_client, &mut to_server).await });
    loop {
        let (kind, length) = (from_server.read_u8().await?, from_server.read_u32().await?);
        let mut body = vec![0; length as usize - 4];
        from_server.read_exact(&mut body).await?;
        if kind == b'K' {
            body[0] = 0x7f;
        }
        to_client.write_all(&[&[kind][..], &length.to_be_bytes(), &body].concat()).await?;
    }
}

async fn it_works_behind_a_proxy_that_makes_up_process_ids(stage: Stage) {
    let (postgres, listener) = (database(BLOG), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let url = format!("postgres://test@{}/postgres?sslmode=disable", listener.local_addr().unwrap());
    let port = postgres.port();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay(client, port));
        }
    });
    let blog = Blog::leading(following(&stage, &postgres).follow(url), &postgres).await;
    blog.assert_follows(&postgres, async || blog.name(1).await, "UPDATE users SET name = 'A'").await;
}

async fn the_printed_migration_is_complete_and_breaks_no_update(stage: Stage) {
    let postgres = Postgres::with(FOLLOWABLE);
    postgres.sql(
        "CREATE TABLE users (id int8 PRIMARY KEY, name text); CREATE TABLE countries (code text);
         CREATE TABLE posts (id int8 PRIMARY KEY, author_id int8 NOT NULL, title text);
         CREATE TABLE events (id int, year int, kind text) PARTITION BY LIST (year);
         CREATE TABLE \"Old one\" PARTITION OF events FOR VALUES IN (1);
         CREATE TABLE keyless (n int, twice int GENERATED ALWAYS AS (n * 2) STORED);
         CREATE TABLE keyed (id int PRIMARY KEY, kind text, twice int GENERATED ALWAYS AS (id * 2) STORED);
         CREATE TABLE listed (id int PRIMARY KEY, kind text); INSERT INTO listed VALUES (1, 'a');
         CREATE PUBLICATION other FOR TABLE listed (id);
         INSERT INTO users VALUES (1, 'Ada'); INSERT INTO posts VALUES (10, 1, 'Notes'); INSERT INTO countries VALUES ('fr');
         INSERT INTO events VALUES (1, 1, 'a'); INSERT INTO keyless VALUES (1); INSERT INTO keyed VALUES (1, 'a')",
    );
    let blog = Blog::of(following(&stage, &postgres), &postgres).await;
    let (profile, events) = (async || blog.profile(1).await, async || blog.events("a").await);
    blog.assert_refused(&stage, async || profile().await + &events().await, "the publication cacheable does not exist")
        .await;
    until("all are asked for", async || stage.redis::<usize>("HLEN t:#board:{dependencies}") == 5).await;
    assert_eq!(postgres.sql("SELECT count(*) FROM pg_replication_slots"), "0");

    let (_, database) = Database::take_from(following(&stage, &postgres)).unwrap();
    let given = [("keyless", "n"), ("keyed", "twice"), ("listed", "kind"), ("missing", "id")];
    let given = given.map(|(table, column)| (None, table.to_owned(), vec![column.to_owned()])).to_vec();
    let script = async || database.migration(&blog.cache, given.clone()).await.unwrap().join("\n");
    // A reader keeps one table from getting its identity.
    let reader = super::connect(&postgres.url()).await.unwrap();
    reader.batch_execute("BEGIN; TABLE countries").await.unwrap();
    assert!(postgres.script(&script().await.replace("'5s'", "'1s'")).contains("lock timeout"));
    reader.batch_execute("UPDATE countries SET code = code; COMMIT").await.unwrap();
    assert_eq!(postgres.script(&script().await), "");
    let left = database.migration(&blog.cache, given.clone()).await.unwrap();
    assert!(left.iter().all(|line| line.starts_with("--")), "{left:#?}");

    postgres.sql("UPDATE keyless SET n = 2; UPDATE keyed SET kind = 'b'; UPDATE listed SET kind = 'b'");
    blog.assert_follows(&postgres, &profile, "UPDATE countries SET code = 'de'").await;
    blog.assert_follows(&postgres, &profile, "UPDATE posts SET author_id = 2").await;
    blog.assert_follows(&postgres, &events, "UPDATE events SET kind = 'b'").await;
    let findings = serde_json::to_value(database.diagnose(&blog.cache).await).unwrap();
    assert!(findings.as_array().unwrap().iter().all(|finding| finding["severity"] == "ok"), "{findings:#}");
    postgres.sql(
        "CREATE TABLE later PARTITION OF events FOR VALUES IN (2); INSERT INTO later VALUES (2, 2); DELETE FROM later",
    );
}

#[cacheable(key = "any:<query>", reads = [users], cache = blog.cache)]
async fn claims_users(blog: &Blog, query: &str) -> String {
    blog.query(query).await
}

async fn the_helper_finds_an_undeclared_table(stage: Stage) {
    let hidden = "CREATE VIEW shown AS TABLE posts;
        CREATE FUNCTION counted() RETURNS int8 LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT count(*) FROM countries); END'";
    let postgres = database(&format!("{BLOG}; {hidden}"));
    let (blog, url) = (Blog::of(stage.builder(), &postgres).await, postgres.url());
    assert_eq!(check_reads(&url, blog.profile(1)).await.unwrap(), "Ada {Notes} {}");
    for (query, table) in
        [("TABLE posts", "posts"), ("TABLE shown", "posts"), ("SELECT counted() FROM users", "countries")]
    {
        let message = check_reads(&url, claims_users(&blog, query)).await.unwrap_err().to_string();
        assert!(message.contains(&format!("claims_users reads {table}, which it does not declare")), "{message}");
    }
    assert!(check_reads(&url, async {}).await.unwrap_err().to_string().contains("no function with `reads`"));
    assert!(check_reads(&url, blog.events("a")).await.unwrap_err().to_string().contains("no such table"));
}
