//! Other databases, replicas and poolers.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use testkit::process::Process;

use super::*;

/// Gives the port of a proxy that drops the server's notices.
fn without_notices(port: u16) -> u16 {
    fn pass_on(mut server: TcpStream, mut client: TcpStream) -> std::io::Result<()> {
        loop {
            let mut head = [0; 5];
            server.read_exact(&mut head)?;
            let mut body = vec![0; u32::from_be_bytes(head[1..].try_into().unwrap()) as usize - 4];
            server.read_exact(&mut body)?;
            if head[0] != b'N' {
                client.write_all(&[&head[..], &body].concat())?;
            }
        }
    }
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let own = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut client in listener.incoming().map_while(Result::ok) {
            let mut server = TcpStream::connect(("127.0.0.1", port)).unwrap();
            let (from_server, to_client) = (server.try_clone().unwrap(), client.try_clone().unwrap());
            to_client.set_nodelay(true).unwrap();
            std::thread::spawn(move || pass_on(from_server, to_client));
            std::thread::spawn(move || std::io::copy(&mut client, &mut server));
        }
    });
    own
}

/// The same cache, with a pool for a server that has the same tables.
async fn on_another_server(app: &App) -> (Postgres, App) {
    let elsewhere = Postgres::with(FOLLOWABLE);
    elsewhere.sql(BLOG);
    let db = Pool::connect(&elsewhere.url()).await.unwrap();
    (elsewhere, App { db, ..app.clone() })
}

async fn behind_a_pooler(stage: &Stage) -> (Process, App) {
    let (pooler, url) = stage.postgres.pooler();
    let options: sqlx::postgres::PgConnectOptions = url.parse().unwrap();
    let db = Pool::connect_with(options.extra_float_digits(None)).await.unwrap();
    (pooler, App::new(stage.follower(), db).await)
}

#[tokio::test]
async fn a_pool_for_another_database_is_refused_and_its_writes_cost_nothing() {
    let stage = Stage::new("");
    let app = stage.app().await;
    let (_elsewhere, stranger) = on_another_server(&app).await;
    stage.assert_refused(&app, async || stranger.text(NAME, 2).await, "for another database").await;

    app.cached(async || app.copy(NAME, 1).await).await;
    app.cache.scope(stranger.run("UPDATE users SET name = 'Stranger'")).await;
    assert!(app.is_hit(app.copy(NAME, 1)).await);
}

#[tokio::test]
async fn declared_reads_are_not_cached_from_another_database() {
    let stage = Stage::new("");
    let app = stage.app().await;
    let (elsewhere, stranger) = on_another_server(&app).await;
    app.cached(async || (app.name_by_reads(1).await, app.name_or_stranger(1).await)).await;
    stage.assert_refused(&app, async || stranger.name_by_reads(3).await, "for another database").await;

    assert_eq!(stranger.name_or_stranger(3).await, "stranger");
    elsewhere.sql("INSERT INTO users VALUES (3, 'Cy')");
    assert_eq!([stranger.name_by_reads(3).await, stranger.name_or_stranger(3).await], ["Cy", "Cy"]);
    elsewhere.sql("UPDATE users SET name = 'Cyd'");
    assert_eq!(stranger.name_in_two_statements(3).await.unwrap(), "Cyd");
}

#[tokio::test]
async fn declared_reads_are_cached_again_after_a_restart_behind_a_pooler() {
    let mut stage = Stage::new("");
    let (_pooler, app) = behind_a_pooler(&stage).await;
    app.cached(async || app.name_in_two_statements(1).await).await.unwrap();
    stage.postgres.restart();
    assert_eq!(app.cached(async || app.name_in_two_statements(2).await).await.unwrap(), "Bob");
}

#[tokio::test]
async fn a_replica_of_an_unknown_server_is_read_only_for_declared_reads() {
    let stage = Stage::new(
        "CREATE ROLE guest LOGIN; GRANT SELECT ON users TO guest; REVOKE EXECUTE ON FUNCTION pg_control_system FROM public",
    );
    let replica = stage.postgres.replica(&[]);
    let db = Pool::connect(&replica.url().replace("test@", "guest@")).await.unwrap();
    let app = App::new(stage.follower().replica_lag(Duration::from_millis(200)), db).await;
    app.cached(async || app.name_by_reads(1).await).await;
    stage.assert_refused(&app, async || app.text(NAME, 1).await, "EXECUTE on `pg_control_system`").await;
}

#[tokio::test]
async fn a_replica_is_read_only_if_the_follower_waits_for_it_or_its_lag_is_known() {
    let stage = Stage::new("");
    let replica = stage.postgres.replica(&[]);
    let db = Pool::connect(&replica.url()).await.unwrap();
    let unlisted = App::new(stage.follower().prefix("unlisted"), db.clone()).await;
    stage.assert_refused(&unlisted, async || unlisted.text(NAME, 1).await, "list it in `replicas`").await;
    until("declared reads are refused too", async || {
        !unlisted.is_hit(unlisted.name_by_reads(1)).await && stage.logged("list it in `replicas`") > 1
    })
    .await;
    assert!(!unlisted.is_hit(unlisted.name_by_reads(1)).await && !unlisted.is_hit(unlisted.name_by_reads(1)).await);
    assert_eq!(stage.logged("list it in `replicas`"), 2);

    let lagging =
        App::new(stage.follower().prefix("lagging").replica_lag(Duration::from_millis(200)), db.clone()).await;
    lagging.cached(async || lagging.text(BYLINE, 10).await).await;
    lagging.cached(async || lagging.name_by_reads(1).await).await;

    let listed = App::new(stage.follower().prefix("listed").replicas([replica.url()]), db).await;
    listed.cached(async || listed.text(BYLINE, 10).await).await;
    listed.cached(async || listed.name_by_reads(1).await).await;
    stage.postgres.sql("UPDATE users SET name = 'Ava'");
    listed.cache.caught_up().await.unwrap();
    assert_eq!(listed.text(BYLINE, 10).await, "Notes by Ava");
}

#[tokio::test]
async fn the_analysis_goes_through_a_pooler() {
    let stage = Stage::new("");
    let (_pooler, app) = behind_a_pooler(&stage).await;
    app.cached(async || app.unprepared().await).await;
    app.run("UPDATE users SET name = 'Ava'").await;
    assert_eq!(app.unprepared().await, "Ava");
}

#[tokio::test]
async fn a_server_that_withholds_the_tree_is_reported_once() {
    let stage = Stage::new("");
    let proxy = without_notices(stage.postgres.port());
    let db = Pool::connect(&format!("postgres://test@127.0.0.1:{proxy}/postgres?sslmode=disable")).await.unwrap();
    let app = App::new(stage.follower(), db).await;
    stage.assert_refused(&app, async || app.text(NAME, 1).await, "withholds the trees").await;
    assert_eq!(app.text(NAME, 1).await, "Ada");
}

impl App {
    #[cacheable(key = "or stranger:<id>", cache = self.cache)]
    async fn name_or_stranger(&self, id: i64) -> String {
        self.name_in_two_statements(id).await.unwrap_or_else(|_| "stranger".to_owned())
    }

    #[cacheable(key = "in two:<id>", reads = [users(id = id)], cache = self.cache)]
    async fn name_in_two_statements(&self, id: i64) -> sqlx::Result<String> {
        self.loads.fetch_add(1, SeqCst);
        let query = format!("SET LOCAL statement_timeout = 5000; SELECT name FROM users WHERE id = {id}");
        sqlx::Row::try_get(&sqlx::raw_sql(AssertSqlSafe(query)).fetch_one(&self.db).await?, 0)
    }

    #[cacheable(key = "by reads:<id>", reads = [users(id = id)], cache = self.cache)]
    async fn name_by_reads(&self, id: i64) -> String {
        self.select(NAME, id).await
    }

    #[cacheable(key = "unprepared", reads = auto, cache = self.cache)]
    async fn unprepared(&self) -> String {
        self.loads.fetch_add(1, SeqCst);
        sqlx::Row::get(&sqlx::raw_sql("SELECT name FROM users WHERE id = 1").fetch_one(&self.db).await.unwrap(), 0)
    }
}
