//! Settings, the printed migration, `doctor` and the test helper.

use cacheable_runtime::{cacheable, check_reads};
use testkit::postgres::{FOLLOWABLE, Postgres};
use testkit::until;

use super::{BLOG, Blog, database, doctor, following, migration};
use crate::settings::refusal;
use crate::stage::Stage;

run_on!([Single]:
    a_server_that_is_not_set_up_fails_the_build,
    the_printed_migration_is_complete_and_breaks_no_update,
    no_later_migration_makes_updates_fail,
    only_the_followers_role_gets_rights,
    each_vendor_gets_its_own_remedy,
    a_pooler_is_refused_for_the_follower_and_serves_the_bodies,
    doctor_sends_a_heartbeat_and_finds_what_stops_one,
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

    let given = [("keyless", "n"), ("keyed", "twice"), ("listed", "kind"), ("missing", "id")];
    let script = async || migration(following(&stage, &postgres), None, &given).await.join("\n");
    // A reader keeps one table from getting its identity.
    let reader = super::connect(&postgres.url()).await.unwrap();
    reader.batch_execute("BEGIN; TABLE countries").await.unwrap();
    assert!(postgres.script(&script().await.replace("'5s'", "'1s'")).contains("lock timeout"));
    reader.batch_execute("UPDATE countries SET code = code; COMMIT").await.unwrap();
    assert_eq!(postgres.script(&script().await), "");
    let left = migration(following(&stage, &postgres), None, &given).await;
    assert!(left.iter().all(|line| line.starts_with("--")), "{left:#?}");

    postgres.sql("UPDATE keyless SET n = 2; UPDATE keyed SET kind = 'b'; UPDATE listed SET kind = 'b'");
    blog.assert_follows(&postgres, &profile, "UPDATE countries SET code = 'de'").await;
    blog.assert_follows(&postgres, &profile, "UPDATE posts SET author_id = 2").await;
    blog.assert_follows(&postgres, &events, "UPDATE events SET kind = 'b'").await;
    let findings = doctor(following(&stage, &postgres)).await;
    assert!(findings.lines().all(|finding| finding.contains(r#""ok""#)), "{findings}");
    assert!(findings.contains("countries: can be followed (read by suite::following::Blog::profile)"), "{findings}");
    postgres.sql(
        "CREATE TABLE later PARTITION OF events FOR VALUES IN (2); INSERT INTO later VALUES (2, 2); DELETE FROM later",
    );
}

async fn no_later_migration_makes_updates_fail(stage: Stage) {
    let postgres = database(
        "CREATE TABLE users (id int8 PRIMARY KEY, name text); INSERT INTO users VALUES (1, 'Ada');
         CREATE TABLE posts (id int8 PRIMARY KEY, author_id int8, title text, twice int8 GENERATED ALWAYS AS (id * 2) STORED);
         INSERT INTO posts VALUES (10, 1, 'Notes'), (20, 2, 'Tales'); CREATE TABLE countries (code text);
         CREATE TABLE events (id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE admins () INHERITS (users);
         INSERT INTO admins VALUES (2, 'Bob')",
    );
    let given = [("users", "id"), ("posts", "author_id"), ("countries", "code"), ("events", "id")];
    assert_eq!(postgres.script(&migration(following(&stage, &postgres), None, &given).await.join("\n")), "");
    let blog = Blog::leading(following(&stage, &postgres), &postgres).await;
    blog.cached(&async || blog.profile(2).await).await;
    blog.assert_follows(&postgres, async || blog.profile(1).await, "UPDATE posts SET title = 'New' WHERE id = 10")
        .await;
    assert!(blog.is_hit(blog.profile(2)).await, "a generated column costs the old values");

    postgres.sql("CREATE TABLE later PARTITION OF events DEFAULT; INSERT INTO events VALUES (1)");
    let mut changes = vec![
        "ALTER TABLE users DROP CONSTRAINT users_pkey",
        "ALTER TABLE events DROP CONSTRAINT events_pkey",
        "ALTER TABLE users ADD loud text GENERATED ALWAYS AS (upper(name)) STORED",
    ];
    if postgres.sql("SHOW server_version_num").as_str() >= "18" {
        changes.push("ALTER TABLE posts ADD thrice int8 GENERATED ALWAYS AS (id * 3)");
        changes.push("ALTER TABLE users ADD quiet text GENERATED ALWAYS AS (lower(name))");
    }
    for change in changes {
        postgres.sql(change);
        postgres.sql(
            "UPDATE users SET name = name || '.'; UPDATE posts SET title = title || '.'; UPDATE events SET id = id + 1",
        );
    }
}

async fn only_the_followers_role_gets_rights(stage: Stage) {
    let postgres = database(&format!("{BLOG}; CREATE ROLE owner LOGIN; CREATE ROLE own LOGIN"));
    let as_role =
        |role: &str| following(&stage, &postgres).follow(postgres.url().replace("test@", &format!("{role}@")));
    postgres.sql("UPDATE pg_proc SET proacl = '{test=X/test}' WHERE proname = 'pg_logical_emit_message'");
    for role in [None, Some("own")] {
        assert_eq!(postgres.script(&migration(as_role("owner"), role, &[]).await.join("\n")), "");
    }
    assert_eq!(
        postgres.sql("SELECT rolname FROM pg_roles WHERE rolreplication ORDER BY 1"),
        "cacheable_follower\nown\ntest"
    );
    let blog = Blog::leading(as_role("cacheable_follower"), &postgres).await;
    blog.assert_follows(&postgres, async || blog.name(1).await, "UPDATE users SET name = 'A'").await;
}

/// A plain server stands in for each, with the role or the function that marks it.
async fn each_vendor_gets_its_own_remedy(stage: Stage) {
    let (off, unlimited) = (Postgres::start(), Postgres::with(&["wal_level=logical"]));
    let aurora = "CREATE FUNCTION aurora_version() RETURNS int LANGUAGE sql AS 'SELECT 1'";
    for (mark, wal_level, limit, grant) in [
        ("CREATE ROLE supabase_admin", "Supabase has it", "supabase postgres-config", "REPLICATION;|only `postgres`"),
        ("CREATE ROLE rds_superuser", "RDS parameter group", "RDS parameter group", "GRANT rds_replication TO \"f\""),
        ("CREATE ROLE neon_superuser", "Neon project", "Neon manages", "Neon's console"),
        ("CREATE ROLE cloudsqlsuperuser", "cloudsql.logical_decoding", "Cloud SQL flag", "\"f\" REPLICATION"),
        ("CREATE ROLE azure_pg_admin", "Azure's server parameters", "Azure does not", "\"f\" REPLICATION"),
        (aurora, "cluster parameter group", "cluster parameter group", "GRANT rds_replication"),
    ] {
        for (postgres, remedy) in [(&off, wal_level), (&unlimited, limit)] {
            postgres.sql(mark);
            let message = refusal(following(&stage, postgres)).await;
            assert!(message.contains(remedy), "{message}");
        }
        let script = migration(following(&stage, &off), Some("f"), &[]).await.join("\n");
        let has_grant = grant.split('|').any(|grant| script.contains(grant));
        assert!(has_grant && script.contains(wal_level) && !script.contains("ALTER SYSTEM"), "{script}");
    }
    let with_readers = following(&stage, &unlimited).replicas([off.url()]);
    assert!(refusal(with_readers).await.contains("set `replica_lag` in place of `replicas`"));
}

async fn a_pooler_is_refused_for_the_follower_and_serves_the_bodies(stage: Stage) {
    let postgres = database(BLOG);
    let (_pooler, url) = postgres.pooler();
    let pooled = following(&stage, &postgres).follow(&url);
    let builder = match pooled.clone().build().await {
        // From 1.23 on, PgBouncer carries replication.
        Ok(_) => pooled,
        Err(error) => {
            assert!(error.to_string().contains("leads to a pooler"), "{error}");
            assert!(doctor(pooled).await.contains("leads to a pooler"));
            following(&stage, &postgres)
        }
    };
    let blog = Blog::leading(builder, &postgres).await;
    *blog.client.lock().await = super::connect(&url).await.unwrap();
    blog.assert_follows(&postgres, async || blog.name(1).await, "UPDATE users SET name = 'A'").await;
}

async fn doctor_sends_a_heartbeat_and_finds_what_stops_one(stage: Stage) {
    let postgres = Postgres::with(&[FOLLOWABLE, &["max_replication_slots=1"]].concat());
    postgres.sql(&format!("{BLOG}; CREATE ROLE follower LOGIN REPLICATION"));
    let builder = || following(&stage, &postgres).follow(postgres.url().replace("test@", "follower@"));
    assert!(doctor(builder()).await.contains("came through the stream"));
    until("its slot is gone", async || postgres.sql("SELECT count(*) FROM pg_replication_slots") == "0").await;
    for (fault, reason) in [
        ("SELECT pg_create_physical_replication_slot('other')", "all replication slots are in use"),
        ("UPDATE pg_proc SET proacl = '{test=X/test}' WHERE proname = 'pg_logical_emit_message'", "needs EXECUTE"),
    ] {
        postgres.sql(fault);
        assert!(doctor(builder()).await.contains(reason) && refusal(builder()).await.contains(reason), "{reason}");
    }
}

#[cacheable(key = "misspelt", reads = [users(nmae = "Ada")], cache = blog.cache)]
async fn misspelt(blog: &Blog) {}

#[cacheable(key = "mistyped", reads = [users(id = "1")], cache = blog.cache)]
async fn mistyped(blog: &Blog) {}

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
    assert!(check_reads(&url, misspelt(&blog)).await.unwrap_err().to_string().contains("there is no column nmae"));
    assert!(check_reads(&url, mistyped(&blog)).await.unwrap_err().to_string().contains("but the function gives Text"));
}
