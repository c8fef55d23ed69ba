//! What is derived from each statement of `rules.txt`. Every version of PostgreSQL must give that same text.
//!
//! `RECORD=1` writes the file anew.

use cacheable_sqlx::explain_reads;

use super::*;

const SCHEMA: &str = "
    CREATE EXTENSION citext; CREATE TYPE mood AS ENUM ('sad', 'glad');
    CREATE COLLATION ci (provider = icu, locale = 'und-u-ks-level1', deterministic = false);
    ALTER TABLE users ADD login text COLLATE ci UNIQUE, ADD email citext UNIQUE, ADD mood mood, ADD born date,
        ADD code varchar(9), ADD doc jsonb, ADD shout text GENERATED ALWAYS AS (upper(name)) STORED;
    CREATE TABLE likes (post_id int8, user_id int8, at timestamptz, PRIMARY KEY (post_id, user_id));
    INSERT INTO likes VALUES (10, 2);
    CREATE TABLE \"Odd {name}\" (\":a b\" int4);
    CREATE TABLE secrets (id int8 PRIMARY KEY, owner_id int8); ALTER TABLE secrets ENABLE ROW LEVEL SECURITY;
    CREATE POLICY own ON secrets USING (EXISTS (SELECT FROM posts WHERE posts.id = secrets.id));
    CREATE TABLE tenanted (id int8); ALTER TABLE tenanted ENABLE ROW LEVEL SECURITY;
    CREATE POLICY own ON tenanted USING (id = current_setting('app.tenant', true)::int8);
    CREATE TABLE events (id int8, day date) PARTITION BY RANGE (day); CREATE TABLE rest PARTITION OF events DEFAULT;
    CREATE UNLOGGED TABLE scratch (id int8); CREATE MATERIALIZED VIEW totals AS SELECT count(*) FROM posts;
    CREATE VIEW bylines AS SELECT p.id, title, name FROM posts p JOIN users u ON u.id = p.author_id;
    CREATE VIEW latest AS SELECT * FROM posts ORDER BY id DESC LIMIT 5;
    CREATE FUNCTION post_count(users) RETURNS int8 IMMUTABLE LANGUAGE sql RETURN (SELECT count(*) FROM posts);
    CREATE FUNCTION near(int8, int8) RETURNS bool IMMUTABLE LANGUAGE sql RETURN $1 = $2;
    CREATE OPERATOR ~= (function = near, leftarg = int8, rightarg = int8);
    CREATE AGGREGATE total(int8) (sfunc = int8pl, stype = int8);
    CREATE FUNCTION plus(int8, int8) RETURNS int8 IMMUTABLE LANGUAGE sql RETURN $1 + $2;
    CREATE AGGREGATE own_total(int8) (sfunc = plus, stype = int8);
    CREATE ROLE app LOGIN; GRANT ALL ON ALL TABLES IN SCHEMA public TO app;
    CREATE TABLE closed (id int8 PRIMARY KEY, user_id int8);
    CREATE VIEW opened AS TABLE closed; GRANT SELECT ON opened TO app";

#[cacheable(key = "<#statement>", reads = auto)]
async fn run(db: &Pool, statement: &str) {
    let query = sqlx::query(AssertSqlSafe(statement)).bind(10_i64).bind("Ada").bind([1_i64, 2]).bind(None::<i64>);
    query.execute(db).await.expect(statement);
}

#[tokio::test]
async fn each_statement_has_its_dependencies() {
    let postgres = Postgres::start();
    postgres.sql(&format!("{} {SCHEMA}", BLOG.replace("CREATE PUBLICATION cacheable FOR TABLE users, posts;", "")));
    postgres.sql("UPDATE users SET login = name, email = name");
    let db = Pool::connect(&postgres.url().replace("test@", "app@")).await.unwrap();
    let (expected, mut actual) = (include_str!("rules.txt"), String::new());
    for line in expected.lines().filter(|line| !line.starts_with(' ')) {
        actual += &format!("{line}\n");
        if !line.is_empty() && !line.starts_with("--") {
            let ((), explanation) = explain_reads(run(&db, line)).await;
            actual.extend(explanation.lines().filter(|line| line.starts_with("    ")).map(|line| format!("{line}\n")));
        }
    }
    if std::env::var_os("RECORD").is_some() {
        std::fs::write(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/auto/rules.txt"), &actual).unwrap();
    }
    let difference = actual.lines().zip(expected.lines()).find(|(actual, expected)| actual != expected);
    assert!(actual == expected, "{difference:#?}");
}
