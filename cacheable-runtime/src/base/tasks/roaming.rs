//! A task that moves between two runtimes.
//!
//! It is quickest beside its callers, on the runtime that built the cache, because a call then wakes no other thread.
//! The cache's own thread pings it there, and takes it over for as long as the pings go unanswered. Its timers are always
//! on the own thread.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::sleep;

const PING_INTERVAL: Duration = Duration::from_millis(25);
/// The task goes home after this many answers in a row.
const ANSWERS_TO_RETURN: u32 = 4;
/// How often one poll is repeated for a task that has woken itself, before other tasks get a turn.
const MAX_ROUNDS: usize = 8;

const IDLE: u8 = 0;
const POLLING: u8 = 1;
const WOKEN: u8 = 2;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Place {
    Home,
    OwnThread,
}

/// Where the task runs. It is also the task's waker.
pub(crate) struct Host {
    /// These two are indexed by [`Place`].
    runtimes: [Handle; 2],
    wakers: [AtomicWaker; 2],
    is_at_home: AtomicBool,
    state: AtomicU8,
}

struct Task {
    host: Arc<Host>,
    /// Taken out during a poll, so that a panic drops it.
    work: Mutex<Option<BoxFuture<'static, ()>>>,
    has_ended: AtomicBool,
    has_answered: AtomicBool,
}

/// Starts the task at home, and gives the part to run on the own thread. Dropping that part ends the task.
pub(super) fn start<Make, Work>(home: &Handle, own: &Handle, work: Make) -> BoxFuture<'static, ()>
where
    Make: FnOnce(Arc<Host>) -> Work,
    Work: Future<Output = ()> + Send + 'static,
{
    let host = Arc::new(Host {
        runtimes: [home.clone(), own.clone()],
        wakers: Default::default(),
        is_at_home: AtomicBool::new(true),
        state: AtomicU8::new(IDLE),
    });
    let work = Mutex::new(Some(Box::pin(work(Arc::clone(&host))) as BoxFuture<'static, ()>));
    let task = Arc::new(Task { host, work, has_ended: false.into(), has_answered: false.into() });
    let at_home = Arc::clone(&task);
    home.spawn(async move { at_home.run(Place::Home).await });
    let task = EndOnDrop(task);
    Box::pin(async move {
        tokio::select! {
            () = task.0.run(Place::OwnThread) => {}
            () = task.0.supervise() => {}
        }
    })
}

impl Host {
    pub fn place(&self) -> Place {
        if self.is_at_home.load(SeqCst) { Place::Home } else { Place::OwnThread }
    }

    pub fn runtime(&self, place: Place) -> &Handle {
        &self.runtimes[place as usize]
    }

    fn move_to(&self, place: Place) {
        if place != self.place() {
            self.is_at_home.store(place == Place::Home, SeqCst);
            self.wake_at(place);
        }
    }

    fn wake_at(&self, place: Place) {
        self.wakers[place as usize].wake();
    }
}

impl Wake for Host {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    /// During a poll it only asks for another round. Tokio would wake a second thread for that.
    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.swap(WOKEN, SeqCst) == IDLE {
            self.wake_at(self.place());
        }
    }
}

impl Task {
    async fn run(&self, place: Place) {
        let waker = Waker::from(Arc::clone(&self.host));
        poll_fn(|context| {
            self.host.wakers[place as usize].register(context.waker());
            if place == Place::Home {
                self.has_answered.store(true, SeqCst);
            }
            if self.has_ended.load(SeqCst) {
                Poll::Ready(())
            } else if place == self.host.place() {
                self.poll_work(&waker)
            } else {
                Poll::Pending
            }
        })
        .await;
        self.end();
    }

    fn poll_work(&self, waker: &Waker) -> Poll<()> {
        let mut slot = self.work.lock();
        let Some(mut work) = slot.take() else { return Poll::Ready(()) };
        let _timers = self.host.runtime(Place::OwnThread).enter();
        for round in 1..=MAX_ROUNDS {
            self.host.state.store(POLLING, SeqCst);
            if work.as_mut().poll(&mut Context::from_waker(waker)).is_ready() {
                return Poll::Ready(());
            }
            if self.host.state.compare_exchange(POLLING, IDLE, SeqCst, SeqCst).is_ok() {
                break;
            }
            if round == MAX_ROUNDS {
                self.host.wake_at(self.host.place());
            }
        }
        *slot = Some(work);
        Poll::Pending
    }

    async fn supervise(&self) {
        let mut answers_in_a_row = 0_u32;
        loop {
            self.host.wake_at(Place::Home);
            sleep(PING_INTERVAL).await;
            answers_in_a_row =
                if self.has_answered.swap(false, SeqCst) { answers_in_a_row.saturating_add(1) } else { 0 };
            if answers_in_a_row == 0 && self.host.place() == Place::Home {
                tracing::debug!("the runtime that built the cache does not respond; the cache's own thread takes over");
                self.host.move_to(Place::OwnThread);
            } else if answers_in_a_row >= ANSWERS_TO_RETURN {
                self.host.move_to(Place::Home);
            }
        }
    }

    fn end(&self) {
        self.has_ended.store(true, SeqCst);
        let work = self.work.lock().take();
        drop(work);
        self.host.wakers.iter().for_each(AtomicWaker::wake);
    }
}

struct EndOnDrop(Arc<Task>);

impl Drop for EndOnDrop {
    fn drop(&mut self) {
        self.0.end();
    }
}
