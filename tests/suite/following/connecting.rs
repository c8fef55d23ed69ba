//! URLs, TLS and logins.

use std::process::Command;
use std::sync::Arc;

use parking_lot::Mutex;
use testkit::postgres::Postgres;
use testkit::server::Port;
use testkit::until;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::{BLOG, Blog, database, doctor, following};
use crate::settings::refusal;
use crate::stage::Stage;

run_on!([Single]:
    a_wrong_url_fails_the_build_and_a_dead_server_does_not,
    it_works_with_tls_and_scram_and_few_rights,
    it_takes_the_certificates_and_settings_that_libpq_takes,
    it_works_behind_a_proxy_that_makes_up_process_ids,
    it_finds_the_primary_among_several_hosts,
    a_provider_renews_the_password,
);

async fn a_wrong_url_fails_the_build_and_a_dead_server_does_not(stage: Stage) {
    let port = Port::free();
    let url = format!("postgres://shop:hunter2@127.0.0.1:{}/shop", port.number);
    for (url, cause) in [
        ("mysql://shop:hunter2@127.0.0.1/shop".to_owned(), "expected a URL like"),
        (url.replace("hunter2", "p@hunter2"), "write it as `%40`"),
        (format!("{url}?sslmode=always"), "`sslmode` is not"),
        (format!("{url}?sslmode=require&sslrootcert=system"), "needs `sslmode=verify-full`"),
        (format!("{url}?colour=red"), "colour"),
        (format!("{url}?channel_binding=always"), "`channel_binding` is not"),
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

async fn reload(postgres: &Postgres) {
    let before = postgres.sql("SELECT pg_conf_load_time()");
    postgres.sql("SELECT pg_reload_conf()");
    until("it has reloaded", async || postgres.sql("SELECT pg_conf_load_time()") != before).await;
}

async fn it_takes_the_certificates_and_settings_that_libpq_takes(stage: Stage) {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name).display().to_string();
    let openssl = |arguments: &str| {
        let output = Command::new("openssl").args(arguments.split(' ')).current_dir(&folder).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    };
    // As PostgreSQL's manual makes them. Before OpenSSL 3.2, those that the CA signs have version 1.
    let new_key = "req -new -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256";
    for (name, subject) in [("ca", "ca"), ("own", "localhost")] {
        openssl(&format!("{new_key} -x509 -days 2 -subj /CN={subject} -keyout {name}.key -out {name}.crt"));
    }
    for (name, subject) in [("signed", "localhost"), ("client", "certified")] {
        openssl(&format!("{new_key} -subj /CN={subject} -keyout {name}.key -out {name}.csr"));
        openssl(&format!("x509 -req -days 2 -in {name}.csr -CA ca.crt -CAkey ca.key -CAcreateserial -out {name}.crt"));
    }
    let roles = ["follower", "certified", "clear", "bare"]
        .map(|role| format!("CREATE ROLE {role} LOGIN REPLICATION PASSWORD 'hunter2'"));
    let postgres = database(&format!("{BLOG}; {}", roles.join(";")));
    let rules = "host all test all trust\nhostssl all follower all scram-sha-256\nhostssl all certified all cert
        host all clear all password\nhostnossl all bare all trust";
    postgres.write_file("pg_hba.conf", rules);
    postgres.write_file("ca.crt", &std::fs::read_to_string(path("ca.crt")).unwrap());
    postgres.sql("ALTER SYSTEM SET ssl = on");
    postgres.sql("ALTER SYSTEM SET ssl_ca_file = 'ca.crt'");

    let (ca, own, client) = (path("ca.crt"), path("own.crt"), path("client"));
    let works = "came through the stream";
    for (certificate, version, cases) in [
        (
            "signed",
            "TLSv1.3",
            vec![
                ("follower", "localhost", String::new(), works),
                (
                    "follower",
                    "localhost",
                    format!("sslmode=verify-full&sslrootcert={ca}&channel_binding=require"),
                    works,
                ),
                ("follower", "127.0.0.1", format!("sslmode=verify-ca&sslrootcert={ca}"), works),
                ("follower", "127.0.0.1", format!("sslmode=verify-full&sslrootcert={ca}"), "a name in the certificate"),
                ("follower", "localhost", format!("sslmode=require&sslrootcert={own}"), "not trusted"),
                ("follower", "localhost", "sslrootcert=system".to_owned(), "not trusted"),
                ("certified", "localhost", format!("sslcert={client}.crt&sslkey={client}.key"), works),
                ("clear", "localhost", "require_auth=scram-sha-256".to_owned(), "which `require_auth` forbids"),
                ("clear", "localhost", "channel_binding=require".to_owned(), "needs TLS and a SCRAM password"),
                ("clear", "localhost", "password=".to_owned(), "asks for a password"),
                ("bare", "localhost", String::new(), works),
            ],
        ),
        (
            "own",
            "TLSv1.2",
            vec![
                ("follower", "localhost", format!("sslmode=verify-full&sslrootcert={own}"), works),
                ("follower", "localhost", "ssl_min_protocol_version=TLSv1.3".to_owned(), "TLS failed"),
            ],
        ),
    ] {
        for ending in ["crt", "key"] {
            let text = std::fs::read_to_string(path(&format!("{certificate}.{ending}"))).unwrap();
            postgres.write_file(&format!("server.{ending}"), &text);
        }
        postgres.sql(&format!("ALTER SYSTEM SET ssl_max_protocol_version = '{version}'"));
        reload(&postgres).await;
        for (user, host, options, expected) in cases {
            let url = format!("postgres://{user}:hunter2@{host}:{}/postgres?{options}", postgres.port());
            let findings = doctor(stage.builder().follow(url)).await;
            assert!(findings.contains(expected), "{user} {options}: {findings}");
        }
    }
}

async fn it_finds_the_primary_among_several_hosts(stage: Stage) {
    let (mut primary, dead) = (database(BLOG), Port::free());
    let replica = primary.replica(&[]);
    let ports = format!("{},{},{}", dead.number, replica.port(), primary.port());
    let url = format!("postgres://test@127.0.0.1,127.0.0.1,127.0.0.1/postgres?port={ports}&statement-cache-capacity=9");
    let blog = Blog::leading(following(&stage, &primary).follow(url), &primary).await;
    blog.assert_follows(&primary, async || blog.name(1).await, "UPDATE users SET name = 'A'").await;
    primary.crash();
    replica.sql("SELECT pg_promote()");
    let blog = Blog { url: replica.url(), ..blog };
    until("it has a slot there", async || replica.sql("SELECT active FROM pg_replication_slots") == "t").await;
    blog.assert_follows(&replica, async || blog.name(1).await, "UPDATE users SET name = 'B'").await;
}

async fn a_provider_renews_the_password(stage: Stage) {
    let postgres = database(&format!("{BLOG}; CREATE ROLE follower LOGIN REPLICATION PASSWORD 'first'"));
    postgres.write_file("pg_hba.conf", "host all test all trust\nhost all follower all password");
    reload(&postgres).await;
    let (token, own_port) = (Arc::new(Mutex::new("first")), postgres.port());
    let given = Arc::clone(&token);
    let builder = following(&stage, &postgres)
        .follow(format!("host=127.0.0.1 port={own_port} user=follower dbname=postgres"))
        .follow_password_provider(move |host, port| {
            let is_own = (&*host, port) == ("127.0.0.1", own_port);
            std::future::ready(if is_own { Ok(given.lock().to_owned()) } else { Err("another server") })
        });
    let blog = Blog::leading(builder, &postgres).await;
    *token.lock() = "second";
    postgres.sql("ALTER ROLE follower PASSWORD 'second'");
    postgres.sql("SELECT pg_terminate_backend(pid, 9000) FROM pg_stat_activity WHERE usename = 'follower'");
    blog.assert_follows(&postgres, async || blog.name(1).await, "UPDATE users SET name = 'A'").await;
}
