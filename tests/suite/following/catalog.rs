//! Changes of which the stream says nothing.

use cacheable_runtime::cacheable;
use testkit::until;

use super::rows::EVENTS;
use super::{BLOG, Blog, connect};
use crate::stage::Stage;

run_on!([Single]:
    ddl_on_a_table_evicts_all_and_upkeep_does_not,
    ddl_on_partitions_evicts_all,
    a_name_without_a_schema_covers_every_schema,
    views_policies_and_inner_types_are_watched,
    a_transaction_from_before_the_table_was_published_is_waited_for,
    a_dropped_publication_stops_the_caching_until_it_is_back,
    tables_whose_rows_never_arrive_are_refused,
    a_quiet_heartbeat_does_not_read_the_tables,
);

impl Blog {
    #[cacheable(key = "user:<id>", reads = [users(id = id)], cache = self.cache)]
    async fn user(&self, id: i64) -> String {
        self.query(&format!("SELECT * FROM users WHERE id = {id}")).await
    }
}

async fn ddl_on_a_table_evicts_all_and_upkeep_does_not(stage: Stage) {
    let (blog, postgres) = Blog::start(&stage, BLOG).await;
    let user = async || blog.user(1).await;
    blog.cached(&user).await;
    postgres.sql("INSERT INTO users VALUES (3, 'Cy')");
    for statements in [
        "VACUUM ANALYZE users; REINDEX TABLE CONCURRENTLY users; ALTER TABLE users SET (autovacuum_enabled = off);
         ALTER TABLE users ALTER name SET STATISTICS 50; CREATE TABLE notes (author int8 REFERENCES users)",
        "VACUUM FULL users; CREATE INDEX CONCURRENTLY ON users (name)",
    ] {
        assert_eq!(postgres.script(statements), "");
        blog.heartbeat().await;
        assert!(blog.is_hit(user()).await, "{statements}");
    }

    for statement in [
        "ALTER TABLE users ALTER name TYPE text USING lower(name), ALTER name SET STATISTICS 60",
        "ALTER TABLE users ALTER name TYPE varchar USING upper(name)",
        "CREATE TYPE mood AS ENUM ('calm'); ALTER TABLE users ADD mood mood DEFAULT 'calm'",
        "ALTER TYPE mood RENAME VALUE 'calm' TO 'quiet'",
        "ALTER TABLE users DROP mood",
        "ALTER PUBLICATION cacheable DROP TABLE users; UPDATE users SET name = 'Unseen'; ALTER PUBLICATION cacheable ADD TABLE users",
        "CREATE TABLE next (LIKE users INCLUDING ALL); INSERT INTO next VALUES (1, 'Next');
         ALTER TABLE users RENAME TO former; ALTER TABLE next RENAME TO users",
    ] {
        blog.assert_notices(&postgres, &user, statement).await;
    }
    blog.assert_refused(&stage, &user, "users is not in the publication").await;
    postgres.sql("ALTER PUBLICATION cacheable ADD TABLE users");
    blog.assert_follows(&postgres, &user, "UPDATE users SET name = 'Seen'").await;
}

impl Blog {
    #[cacheable(key = "users:<query>", reads = [users], cache = self.cache)]
    async fn of_users(&self, query: &str) -> String {
        self.query(query).await
    }
}

async fn a_name_without_a_schema_covers_every_schema(stage: Stage) {
    let tenant = "CREATE SCHEMA app; CREATE TABLE app.users (id int8 PRIMARY KEY, name text);
        INSERT INTO app.users VALUES (1, 'Eve'); CREATE ROLE follower LOGIN REPLICATION";
    let postgres = super::database(&format!("{BLOG}; {tenant}"));
    // That role has no USAGE on the schema.
    let builder = super::following(&stage, &postgres).follow(postgres.url().replace("test@", "follower@"));
    let blog = Blog::leading(builder, &postgres).await;
    blog.query("SET search_path = app").await;
    let name = async || blog.name(1).await;
    blog.assert_refused(&stage, &name, "app.users is not in the publication").await;
    assert!(stage.logged("2 schemas have a table of that name") > 0);
    postgres.sql("ALTER PUBLICATION cacheable ADD TABLE app.users");
    blog.assert_follows(&postgres, &name, "UPDATE app.users SET name = 'New'").await;
    blog.query("SET search_path = public").await;
    blog.assert_follows(&postgres, &name, "UPDATE public.users SET name = 'Other'").await;
    blog.assert_notices(&postgres, &name, "ALTER SCHEMA public RENAME TO old; ALTER SCHEMA app RENAME TO public").await;
}

async fn views_policies_and_inner_types_are_watched(stage: Stage) {
    let around = "CREATE VIEW inner_view AS TABLE users; CREATE VIEW outer_view AS TABLE inner_view;
        CREATE TYPE mood AS ENUM ('calm'); CREATE TYPE state AS (mood mood); CREATE DOMAIN states AS state[];
        ALTER TABLE users ADD states states DEFAULT ARRAY[ROW('calm')::state];
        CREATE FUNCTION least_id() RETURNS int LANGUAGE sql AS 'SELECT 1';
        CREATE FUNCTION may_see(id int8) RETURNS bool LANGUAGE plpgsql AS 'BEGIN RETURN id >= least_id(); END';
        CREATE ROLE staff; CREATE ROLE app IN ROLE staff; GRANT SELECT ON users TO app;
        ALTER TABLE users ENABLE ROW LEVEL SECURITY; CREATE POLICY shown ON users TO staff USING (may_see(id))";
    let (blog, postgres) = Blog::start(&stage, &format!("{BLOG}; {around}")).await;
    let as_app = "SET LOCAL ROLE app; SELECT name FROM users";
    for (query, statement) in [
        ("TABLE outer_view", "CREATE OR REPLACE VIEW outer_view AS SELECT * FROM inner_view WHERE id = 1"),
        ("TABLE users", "ALTER TYPE state ADD ATTRIBUTE since int"),
        ("TABLE users", "ALTER TYPE mood RENAME VALUE 'calm' TO 'quiet'"),
        (as_app, "CREATE OR REPLACE FUNCTION least_id() RETURNS int LANGUAGE sql AS 'SELECT 2'"),
        (as_app, "REVOKE staff FROM app"),
        (as_app, "ALTER ROLE app BYPASSRLS"),
    ] {
        blog.assert_notices(&postgres, async || blog.of_users(query).await, statement).await;
    }
    postgres.sql("DROP POLICY shown ON users");
    blog.heartbeat().await;
    blog.assert_notices(&postgres, async || blog.of_users(as_app).await, "ALTER ROLE app NOBYPASSRLS").await;
    postgres.sql("ALTER TABLE users DISABLE ROW LEVEL SECURITY; CREATE VIEW for_staff AS SELECT name FROM users WHERE pg_has_role('app', 'staff', 'member')");
    blog.heartbeat().await;
    blog.assert_notices(&postgres, async || blog.of_users("TABLE for_staff").await, "GRANT staff TO app").await;
}

async fn ddl_on_partitions_evicts_all(stage: Stage) {
    let (blog, postgres) = Blog::start(&stage, EVENTS).await;
    for statement in [
        "ALTER TABLE events DETACH PARTITION old",
        "ALTER TABLE events ATTACH PARTITION old FOR VALUES IN (1)",
        "ALTER TABLE events DETACH PARTITION old; INSERT INTO old VALUES (5, 1, 'a');
         ALTER TABLE events ATTACH PARTITION old FOR VALUES IN (1)",
        "CREATE TABLE later PARTITION OF events FOR VALUES IN (3); INSERT INTO events VALUES (6, 3, 'a')",
        "DROP TABLE old",
    ] {
        blog.assert_notices(&postgres, async || blog.events("a").await, statement).await;
    }
    postgres.sql("ALTER PUBLICATION cacheable SET (publish_via_partition_root = true)");
    until("it is refused", async || stage.logged("without `publish_via_partition_root`") > 0).await;
}

async fn a_transaction_from_before_the_table_was_published_is_waited_for(stage: Stage) {
    let (blog, postgres) = Blog::start(&stage, &format!("{BLOG}; ALTER PUBLICATION cacheable DROP TABLE users")).await;
    let writer = connect(&postgres.url()).await.unwrap();
    writer.batch_execute("BEGIN; UPDATE users SET name = 'Late'").await.unwrap();
    let unrelated = connect(&postgres.url()).await.unwrap();
    unrelated.batch_execute("BEGIN; INSERT INTO countries VALUES ('fr')").await.unwrap();
    postgres.sql("ALTER PUBLICATION cacheable ADD TABLE users");
    let name = async || blog.name(1).await;
    blog.assert_refused(&stage, &name, "the follower waits for the end of the open transaction").await;
    assert!(super::doctor(super::following(&stage, &postgres)).await.contains("the open transaction"));
    writer.batch_execute("COMMIT").await.unwrap();
    assert_eq!(blog.cached(&name).await, "Late");
}

async fn a_dropped_publication_stops_the_caching_until_it_is_back(stage: Stage) {
    let postgres = super::database(BLOG);
    let blog = Blog::leading(super::following(&stage, &postgres).max_lag(2 * crate::stage::SECOND), &postgres).await;
    let name = async || blog.name(1).await;
    blog.assert_notices(&postgres, &name, "DROP PUBLICATION cacheable; UPDATE users SET name = 'Unseen'").await;
    until("it says why", async || stage.logged("the publication cacheable does not exist") > 0).await;
    assert!(blog.cache.caught_up().await.unwrap_err().to_string().contains("does not exist"));
    postgres.sql("CREATE PUBLICATION cacheable FOR TABLE users");
    until("it follows again", async || blog.cache.stats().is_follower).await;
    assert_eq!(blog.cached(&name).await, "Unseen");
}

/// The catalog is made to look as that of Citus does, and then as that of 19 with `FOR ALL TABLES EXCEPT`.
async fn tables_whose_rows_never_arrive_are_refused(stage: Stage) {
    let citus = "SET allow_system_table_mods = on; CREATE TABLE pg_catalog.pg_dist_partition AS SELECT 'posts'::regclass AS logicalrelid";
    let (blog, postgres) = Blog::start(&stage, &format!("{BLOG}; {citus}")).await;
    blog.assert_refused(&stage, async || blog.titles(&[10]).await, "Citus distributes posts").await;
    postgres.sql("UPDATE pg_publication SET puballtables = true");
    blog.assert_refused(&stage, async || blog.name(1).await, "users is not in the publication").await;
}

async fn a_quiet_heartbeat_does_not_read_the_tables(stage: Stage) {
    let postgres = testkit::postgres::Postgres::with(&[testkit::postgres::FOLLOWABLE, &["autovacuum=off"]].concat());
    postgres.sql(BLOG);
    let blog = Blog::leading(super::following(&stage, &postgres), &postgres).await;
    blog.cached(&async || blog.name(1).await).await;
    for _ in 0..3 {
        blog.heartbeat().await;
    }
    // Reading a table's entries would wait for this.
    let locker = connect(&postgres.url()).await.unwrap();
    locker.batch_execute("BEGIN; LOCK pg_policy").await.unwrap();
    blog.heartbeat().await;
    assert!(blog.is_hit(blog.name(1)).await && stage.logged("interrupted") == 0);
}
