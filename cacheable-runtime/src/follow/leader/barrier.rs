//! For `caught_up`: committing a message, which the stream has after every commit so far. Callers that wait share one.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::timeout;

use super::FollowResult;
use crate::base::Tasks;
use crate::follow::source::ChangeSource;
use crate::follow::status::{Barrier, BarrierRequest};

const QUEUE_CAPACITY: usize = 1024;
/// The connection is closed when it has not been used for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) fn start<S: ChangeSource>(settings: Arc<S::Settings>, tasks: &Tasks) -> mpsc::Sender<BarrierRequest> {
    let (sender, mut requests) = mpsc::channel::<BarrierRequest>(QUEUE_CAPACITY);
    tasks.spawn_background(async move {
        let mut connection = None;
        let mut waiting = Vec::new();
        loop {
            match timeout(IDLE_TIMEOUT, requests.recv_many(&mut waiting, QUEUE_CAPACITY)).await {
                Ok(0) => return,
                Ok(_) => {
                    let barrier = emit::<S>(&settings, &mut connection).await.map_err(|problem| problem.to_string());
                    waiting.drain(..).for_each(|request| drop(request.send(barrier.clone())));
                }
                Err(_) => connection = None,
            }
        }
    });
    sender
}

async fn emit<S: ChangeSource>(settings: &Arc<S::Settings>, connection: &mut Option<S>) -> FollowResult<Barrier> {
    // The server may have closed it meanwhile.
    if let Some(source) = connection
        && let Ok(barrier) = source.emit("").await
    {
        return Ok(barrier);
    }
    *connection = None;
    connection.insert(S::connect(settings).await?).emit("").await
}
