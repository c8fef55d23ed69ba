//! One PostgreSQL server.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::process::Process;
use crate::server::Port;
use crate::wait_for;

/// PostgreSQL refuses to run as root, so under root it runs as `nobody`.
const NOBODY: u32 = 65_534;

pub struct Postgres {
    process: Process,
    port: Port,
    _folder: TempDir,
}

impl Postgres {
    pub fn start() -> Self {
        let (port, folder) = (Port::free(), TempDir::new().expect("a temporary folder"));
        let is_root = rustix::process::getuid().is_root();
        if is_root {
            std::os::unix::fs::chown(folder.path(), Some(NOBODY), Some(NOBODY)).expect("our own folder");
        }
        let command = |name: &str, arguments: &str| {
            let mut command = Command::new(programs().join(name));
            command.args(arguments.split(' ')).current_dir(folder.path()).env("LC_ALL", "C").stdout(Stdio::null());
            if is_root {
                command.uid(NOBODY).gid(NOBODY);
            }
            command
        };
        assert!(Process::spawn(&mut command("initdb", "-D data -U test -A trust -E UTF8 --no-sync")).succeeded());
        let options = format!("-D data -h 127.0.0.1 -p {} -F -c unix_socket_directories=", port.number);
        let mut process = Process::spawn(command("postgres", &options).args(["-c", "log_min_messages=panic"]));
        wait_for("PostgreSQL to start", || {
            assert!(!process.has_ended(), "PostgreSQL ended");
            let question = format!("-h 127.0.0.1 -p {} -U test -d postgres", port.number);
            Process::spawn(&mut command("pg_isready", &question)).succeeded().then_some(())
        });
        Self { process, port, _folder: folder }
    }

    pub fn url(&self) -> String {
        format!("postgres://test@127.0.0.1:{}/postgres", self.port.number)
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // Killed, it would leave its children and its shared memory behind.
        self.process.signal(Signal::QUIT);
        self.process.succeeded();
    }
}

/// Debian's folder for the server's programs, or else none, which leaves it to the `PATH`.
fn programs() -> PathBuf {
    let versions = Path::new("/usr/lib/postgresql").read_dir().into_iter().flatten().flatten();
    versions
        .map(|version| version.path().join("bin"))
        .filter(|bin| bin.join("initdb").exists())
        .max()
        .unwrap_or_default()
}
