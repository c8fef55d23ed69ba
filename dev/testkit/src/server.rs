//! One Redis server. `REDIS_SERVER` names the program, which is `redis-server` by default.

use std::fs::File;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};

use redis::{FromRedisValue, RedisResult};
use tempfile::TempDir;
use tokio::net::TcpSocket;

use crate::process::Process;
use crate::{PATIENCE, wait_for};

/// A loopback port that stays ours while its server is down. It is below the range that the system hands
/// out, and a file lock keeps other tests off it.
pub struct Port {
    pub number: u16,
    _lock: File,
}

impl Port {
    pub fn free() -> Self {
        let locks = std::env::temp_dir().join(format!("cacheable-ports-{}", rustix::process::getuid().as_raw()));
        std::fs::create_dir_all(&locks).expect("a temporary folder");
        wait_for("a free port", || {
            let number = fastrand::u16(11_000..21_000);
            let lock = File::create(locks.join(number.to_string())).ok()?;
            // A Cluster node also listens 10,000 higher.
            let is_free = lock.try_lock().is_ok() && try_bind(number).is_ok() && try_bind(number + 10_000).is_ok();
            is_free.then_some(Self { number, _lock: lock })
        })
    }
}

/// It must not listen. A child that another thread forks now keeps the socket until its `exec`, and a server could not bind.
fn try_bind(port: u16) -> std::io::Result<()> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv4Addr::LOCALHOST, port).into())
}

pub struct Server {
    pub process: Process,
    port: Port,
    folder: TempDir,
    is_sentinel: bool,
    /// A command has changed more than its data.
    pub(crate) is_altered: AtomicBool,
}

impl Server {
    pub fn start() -> Self {
        Self::with("")
    }

    /// `config` holds lines of `redis.conf`.
    pub fn with(config: &str) -> Self {
        let config = format!("save \"\"\nappendonly no\nrepl-diskless-sync-delay 0\n{config}");
        Self::launch(&config, false)
    }

    pub fn sentinel(config: &str) -> Self {
        Self::launch(config, true)
    }

    fn launch(config: &str, is_sentinel: bool) -> Self {
        let (port, folder) = (Port::free(), TempDir::new().expect("a temporary folder"));
        let config = format!("bind 127.0.0.1\nport {}\ndir {:?}\nlogfile log\n{config}\n", port.number, folder.path());
        std::fs::write(folder.path().join("redis.conf"), config).expect("a writable folder");
        let mut server = Self {
            process: spawn(folder.path(), is_sentinel),
            port,
            folder,
            is_sentinel,
            is_altered: AtomicBool::new(false),
        };
        server.wait_until_up();
        server
    }

    /// Kills it if it runs. It comes back with the data of its last `SAVE`, if any.
    pub fn restart(&mut self) {
        self.process.kill();
        self.process = spawn(self.folder.path(), self.is_sentinel);
        self.wait_until_up();
    }

    pub fn forget_saved_data(&self) {
        let _ = std::fs::remove_file(self.path("dump.rdb"));
    }

    fn wait_until_up(&mut self) {
        wait_for("Redis to start", || {
            assert!(!self.process.has_ended(), "Redis ended: {:?}", std::fs::read_to_string(self.path("log")));
            let answer = self.try_run::<String>(&["PING"]);
            (answer.is_ok() || answer.is_err_and(|error| error.code() == Some("NOAUTH"))).then_some(())
        });
    }

    pub fn port(&self) -> u16 {
        self.port.number
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn connect(&self) -> RedisResult<redis::Connection> {
        let connection = redis::Client::open(self.url())?.get_connection_with_timeout(PATIENCE)?;
        connection.set_read_timeout(Some(PATIENCE))?;
        Ok(connection)
    }

    pub fn try_run<T: FromRedisValue>(&self, words: &[impl AsRef<[u8]>]) -> RedisResult<T> {
        const ALTERING: [&[u8]; 7] = [b"ACL", b"CLIENT", b"CLUSTER", b"CONFIG", b"DEBUG", b"REPLICAOF", b"SHUTDOWN"];
        if words.first().is_some_and(|name| ALTERING.contains(&name.as_ref())) {
            self.is_altered.store(true, Ordering::Relaxed);
        }
        let mut command = redis::Cmd::new();
        for word in words {
            command.arg(word.as_ref());
        }
        command.query(&mut self.connect()?)
    }

    /// Runs a command whose words hold no spaces.
    #[track_caller]
    pub fn run<T: FromRedisValue>(&self, command: &str) -> T {
        match self.try_run(&command.split(' ').collect::<Vec<_>>()) {
            Ok(answer) => answer,
            Err(error) => panic!("{command}: {error}"),
        }
    }

    /// One field of `INFO`, or nothing.
    pub fn info(&self, field: &str) -> String {
        let info: String = self.try_run(&["INFO", "all"]).unwrap_or_default();
        info.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap_or_default().to_owned()
    }

    /// How often a command has run, in scripts too.
    pub fn calls(&self, command: &str) -> u64 {
        calls_in(&self.info(&format!("cmdstat_{command}")))
    }
}

/// Reads one field of `INFO commandstats`.
pub fn calls_in(statistics: &str) -> u64 {
    statistics.split(['=', ',']).nth(1).and_then(|calls| calls.parse().ok()).unwrap_or(0)
}

fn spawn(folder: &Path, is_sentinel: bool) -> Process {
    let mut command = Command::new(std::env::var_os("REDIS_SERVER").unwrap_or_else(|| "redis-server".into()));
    Process::spawn(
        command.arg(folder.join("redis.conf")).args(is_sentinel.then_some("--sentinel")).stdout(Stdio::null()),
    )
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::os::unix::process::CommandExt;

    use super::*;

    #[test]
    fn a_free_port_can_be_used_while_other_threads_fork() {
        std::thread::scope(|scope| {
            let forks = scope.spawn(|| {
                for _ in 0..300 {
                    // With a user's id, the standard library forks, as it does for PostgreSQL.
                    Command::new("true").uid(rustix::process::getuid().as_raw()).status().unwrap();
                }
            });
            let mut taken = Vec::new();
            while !forks.is_finished() && taken.len() < 400 {
                let port = Port::free();
                taken.push((TcpListener::bind(("127.0.0.1", port.number)).unwrap(), port));
                std::thread::yield_now();
            }
        });
    }
}
