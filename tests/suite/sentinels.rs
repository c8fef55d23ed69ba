//! Sentinels that disagree, or do not answer.

use futures_util::FutureExt;
use testkit::server::Server;
use testkit::until;

use crate::app::*;
use crate::stage::{MINUTE, Stage};

run_on!([Single]:
    the_sentinel_with_the_newest_epoch_is_followed,
    a_minority_of_sentinels_cannot_bring_a_deposed_primary_back,
    a_sentinel_that_is_set_up_anew_is_followed,
    where_epochs_may_not_be_read_most_sentinels_are_followed,
    a_frozen_sentinel_holds_nothing_up,
    a_call_that_a_switch_interrupts_leaves_no_stand_in,
);

fn sentinel(primary: &Server, epoch: u64) -> Server {
    let port = primary.port();
    Server::sentinel(&format!("sentinel monitor main 127.0.0.1 {port} 9\nsentinel config-epoch main {epoch}"))
}

fn set_up_anew(sentinel: &Server, primary: &Server) {
    sentinel.run::<()>("SENTINEL REMOVE main");
    sentinel.run::<()>(&format!("SENTINEL MONITOR main 127.0.0.1 {} 9", primary.port()));
}

async fn app_behind(stage: &Stage, sentinels: impl IntoIterator<Item = String>) -> App {
    stage.app_with(|builder| builder.redis_sentinel(sentinels, "main").redis_timeout(10 * MINUTE)).await
}

async fn until_it_uses(app: &App, primary: &Server) {
    until("an entry reaches the primary", async || {
        app.cache.evict("user:1").await.is_ok()
            && find(app, 1).await.is_ok()
            && primary.run::<bool>("UNLINK t:{user:1}")
    })
    .await;
}

/// Until the sentinel has had a few more rounds of questions.
async fn until_asked_again(sentinel: &Server) {
    let mut connection = sentinel.connect().unwrap();
    let mut commands = || {
        let info: redis::InfoDict = redis::cmd("INFO").query(&mut connection).unwrap();
        info.get::<u64>("total_commands_processed").unwrap()
    };
    let mut enough = commands() + 8;
    until("the sentinel has been asked", async || {
        // Each look is a command too.
        enough += 1;
        commands() >= enough
    })
    .await;
}

async fn the_sentinel_with_the_newest_epoch_is_followed(stage: Stage) {
    let deposed = Server::start();
    let (behind, current) = (sentinel(&deposed, 1), sentinel(stage.server(), 2));
    let reader = app_behind(&stage, [behind.url(), current.url()]).await;
    let writer = app_behind(&stage, [current.url(), behind.url()]).await;
    assert_eq!(find(&reader, 1).await, Ok(Some(1)));
    update(&writer, 1, 2).await;
    assert_eq!((find(&reader, 1).await, deposed.calls("eval")), (Ok(Some(2)), 0));
}

async fn a_minority_of_sentinels_cannot_bring_a_deposed_primary_back(stage: Stage) {
    let deposed = Server::start();
    let (behind, mut current) = (sentinel(&deposed, 1), sentinel(stage.server(), 2));
    let app = app_behind(&stage, [behind.url(), current.url()]).await;
    current.process.kill();
    until_asked_again(&behind).await;
    assert_eq!((find(&app, 1).await, deposed.calls("eval")), (Ok(Some(1)), 0));
    assert_eq!(stage.keys("*"), ["t:{user:1}"]);
    until("the silent one is logged", async || stage.logged("a sentinel names no primary") > 0).await;
}

async fn a_sentinel_that_is_set_up_anew_is_followed(stage: Stage) {
    let (sentinel, successor) = (sentinel(stage.server(), 5), Server::start());
    let app = app_behind(&stage, [sentinel.url()]).await;
    until_it_uses(&app, stage.server()).await;
    set_up_anew(&sentinel, &successor);
    until_it_uses(&app, &successor).await;
}

async fn where_epochs_may_not_be_read_most_sentinels_are_followed(stage: Stage) {
    let deposed = Server::start();
    let sentinels = [sentinel(&deposed, 9), sentinel(stage.server(), 2), sentinel(stage.server(), 2)];
    for sentinel in &sentinels {
        sentinel.run::<()>("ACL SETUSER default -sentinel +sentinel|get-master-addr-by-name");
    }
    until_it_uses(&app_behind(&stage, sentinels.iter().map(Server::url)).await, stage.server()).await;
}

async fn a_frozen_sentinel_holds_nothing_up(stage: Stage) {
    let mut sentinels = [(); 3].map(|()| sentinel(stage.server(), 1));
    sentinels[0].process.freeze();
    let app = app_behind(&stage, sentinels.iter().map(Server::url)).await;
    assert_eq!((find(&app, 1).await, stage.keys("*")), (Ok(Some(1)), vec!["t:{user:1}".to_owned()]));
}

async fn a_call_that_a_switch_interrupts_leaves_no_stand_in(mut stage: Stage) {
    let (sentinel, successor) = (sentinel(stage.server(), 1), Server::start());
    let app = app_behind(&stage, [sentinel.url()]).await;
    stage.server_mut().process.freeze();
    let mut call = find(&app, 1).boxed();
    assert_eq!((&mut call).now_or_never(), None);
    set_up_anew(&sentinel, &successor);
    assert_eq!((call.await, app.cache.stats().local_entries), (Ok(Some(1)), 0));
}
