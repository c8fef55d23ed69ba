//! A loopback proxy in front of one server, which can cut, delay or swallow its traffic.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const CATCH_UP: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Mode {
    #[default]
    Pass,
    /// Holds each piece of a request back.
    Delay(Duration),
    /// Passes this many bytes a second, each way.
    Throttle(u64),
    /// Takes data and passes none on. A connection that has lost any stays silent for good.
    Swallow,
    /// As `Swallow`, for subscribers only.
    SwallowSubscribers,
    /// Keeps answers to commands back until the mode changes.
    HoldAnswers,
    /// Closes each new connection.
    Refuse,
}

pub struct Proxy {
    port: u16,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    mode: Mutex<Mode>,
    links: Mutex<Vec<Arc<Link>>>,
    round_trips: AtomicU64,
    is_closed: AtomicBool,
}

struct Link {
    client: TcpStream,
    server: TcpStream,
    is_subscriber: AtomicBool,
    is_silent: AtomicBool,
    awaits_answer: AtomicBool,
}

impl Proxy {
    pub fn to(server_port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a free port");
        let proxy = Self { port: listener.local_addr().expect("an address").port(), shared: Arc::default() };
        let shared = Arc::clone(&proxy.shared);
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !shared.is_closed.load(SeqCst)) {
                if *shared.mode.lock() != Mode::Refuse
                    && let Ok(server) = TcpStream::connect(("127.0.0.1", server_port))
                {
                    shared.link(client, server);
                }
            }
        });
        proxy
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn set(&self, mode: Mode) {
        *self.shared.mode.lock() = mode;
    }

    pub fn cut(&self) {
        self.shared.links.lock().drain(..).for_each(|link| link.close());
    }

    /// Cuts every connection and refuses new ones, until the mode changes.
    pub fn disconnect(&self) {
        self.set(Mode::Refuse);
        self.cut();
    }

    /// How often a request about an entry of the prefix `t` has followed an answer to the one before.
    pub fn round_trips(&self) -> u64 {
        self.shared.round_trips.load(SeqCst)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, SeqCst);
        self.disconnect();
        // Wakes the thread that accepts.
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

impl Link {
    fn close(&self) {
        let _ = (self.client.shutdown(Shutdown::Both), self.server.shutdown(Shutdown::Both));
    }
}

impl Shared {
    fn link(self: &Arc<Self>, client: TcpStream, server: TcpStream) {
        let _ = (client.set_nodelay(true), server.set_nodelay(true));
        let link = Arc::new(Link {
            client,
            server,
            is_subscriber: false.into(),
            is_silent: false.into(),
            awaits_answer: false.into(),
        });
        self.links.lock().push(Arc::clone(&link));
        // A connection that was being accepted must not outlive a `disconnect`.
        if *self.mode.lock() == Mode::Refuse {
            link.close();
        }
        for is_request in [true, false] {
            let (shared, link) = (Arc::clone(self), Arc::clone(&link));
            thread::spawn(move || {
                shared.pump(&link, is_request);
                link.close();
                shared.links.lock().retain(|other| !Arc::ptr_eq(other, &link));
            });
        }
    }

    fn pump(&self, link: &Link, is_request: bool) -> Option<()> {
        let (mut from, mut to) = if is_request { (&link.client, &link.server) } else { (&link.server, &link.client) };
        let mut buffer = vec![0; 1 << 18];
        let mut free_at = Instant::now();
        loop {
            let room = if matches!(*self.mode.lock(), Mode::Throttle(_)) { 1 << 16 } else { buffer.len() };
            let length = from.read(&mut buffer[..room]).ok().filter(|&length| length > 0)?;
            let holds = |text: &[u8]| buffer[..length.min(4096)].windows(text.len()).any(|window| window == text);
            if !is_request {
                link.awaits_answer.store(false, SeqCst);
            } else if holds(b"SUBSCRIBE") {
                link.is_subscriber.store(true, SeqCst);
            } else if holds(b"t:{") && !link.awaits_answer.swap(true, SeqCst) {
                self.round_trips.fetch_add(1, SeqCst);
            }
            let (mode, is_subscriber) = (*self.mode.lock(), link.is_subscriber.load(SeqCst));
            match mode {
                Mode::Delay(delay) if is_request => thread::sleep(delay),
                Mode::Throttle(rate) => {
                    // Time that a busy machine has cost is made up for, but idle time is not.
                    let earliest = Instant::now().checked_sub(CATCH_UP)?;
                    free_at = free_at.max(earliest) + Duration::from_secs_f64(length as f64 / rate as f64);
                    thread::sleep(free_at.saturating_duration_since(Instant::now()));
                }
                Mode::Swallow => link.is_silent.store(true, SeqCst),
                Mode::SwallowSubscribers if is_subscriber => link.is_silent.store(true, SeqCst),
                Mode::HoldAnswers if !is_request && !is_subscriber => {
                    while *self.mode.lock() == Mode::HoldAnswers {
                        thread::sleep(Duration::from_millis(1));
                    }
                }
                _ => {}
            }
            if !link.is_silent.load(SeqCst) {
                to.write_all(&buffer[..length]).ok()?;
            }
        }
    }
}
