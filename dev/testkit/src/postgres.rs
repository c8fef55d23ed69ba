//! One PostgreSQL server. `POSTGRES_BIN` names the folder of another version's programs.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::process::Process;
use crate::server::Port;
use crate::wait_for;

/// The settings of a server that can be followed.
pub const FOLLOWABLE: &[&str] = &["wal_level=logical", "max_slot_wal_keep_size=2GB"];

/// PostgreSQL refuses to run as root, so under root it runs as `nobody`.
const NOBODY: u32 = 65_534;

pub struct Postgres {
    process: Option<Process>,
    port: Port,
    /// Each is `name=value`.
    settings: Vec<String>,
    programs: PathBuf,
    folder: TempDir,
}

impl Postgres {
    pub fn start() -> Self {
        Self::with(&[])
    }

    pub fn with(settings: &[&str]) -> Self {
        let mut server = Self::without_data(programs(), settings);
        server.run_program("initdb", "-D data -U test -A trust -E UTF8 --no-sync");
        server.restart();
        server
    }

    /// A streaming replica of this server, whose `application_name` is `replica`.
    pub fn replica(&self, settings: &[&str]) -> Self {
        let mut replica = Self::without_data(self.programs.clone(), &["cluster_name=replica"]);
        replica.settings.extend(self.settings.iter().cloned().chain(settings.iter().map(|&one| one.to_owned())));
        let source = format!("-h 127.0.0.1 -p {} -U test", self.port.number);
        replica.run_program("pg_basebackup", &format!("{source} -D data -R -c fast --no-sync"));
        replica.restart();
        replica
    }

    fn without_data(programs: PathBuf, settings: &[&str]) -> Self {
        let folder = TempDir::new().expect("a temporary folder");
        give_to_server(folder.path());
        let settings = settings.iter().map(|&setting| setting.to_owned()).collect();
        Self { process: None, port: Port::free(), settings, programs, folder }
    }

    fn command(&self, name: &str, arguments: &str) -> Command {
        let mut command = self.as_owner(Command::new(self.programs.join(name)));
        command.args(arguments.split(' '));
        command
    }

    fn as_owner(&self, mut command: Command) -> Command {
        command.current_dir(self.folder.path()).env("LC_ALL", "C").stdout(Stdio::null());
        if rustix::process::getuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    fn run_program(&self, name: &str, arguments: &str) {
        assert!(Process::spawn(&mut self.command(name, arguments)).succeeded(), "{name} failed");
    }

    /// Ends it as a crash would. Killed, it would leave its children and its shared memory behind.
    pub fn crash(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.signal(Signal::QUIT);
            process.succeeded();
        }
    }

    /// As `pg_ctl stop -m fast`, which waits for the streams' readers.
    pub fn stop(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.signal(Signal::INT);
            wait_for("PostgreSQL to stop", || process.has_ended().then_some(()));
        }
    }

    pub fn restart(&mut self) {
        self.crash();
        let options = format!("-D data -h 127.0.0.1 -p {} -F -c unix_socket_directories=", self.port.number);
        let mut command = self.command("postgres", &format!("{options} -c log_min_messages=panic"));
        let mut process = Process::spawn(command.args(self.settings.iter().flat_map(|setting| ["-c", setting])));
        wait_for("PostgreSQL to start", || {
            assert!(!process.has_ended(), "PostgreSQL ended");
            let question = format!("-h 127.0.0.1 -p {} -U test -d postgres", self.port.number);
            Process::spawn(&mut self.command("pg_isready", &question)).succeeded().then_some(())
        });
        self.process = Some(process);
    }

    pub fn port(&self) -> u16 {
        self.port.number
    }

    pub fn url(&self) -> String {
        format!("postgres://test@127.0.0.1:{}/postgres", self.port.number)
    }

    /// One of the server's programs, such as `pgbench`, aimed at this server.
    pub fn client(&self, name: &str) -> Command {
        let mut command = Command::new(self.programs.join(name));
        command.env("PGHOST", "127.0.0.1").env("PGPORT", self.port.number.to_string());
        command.env("PGUSER", "test").env("PGDATABASE", "postgres");
        command
    }

    /// Runs statements through `psql`, and gives the rows with `|` between their values.
    pub fn try_sql(&self, statements: &str) -> Result<String, String> {
        let output = self.client("psql").args(["-XqAt", "-v", "ON_ERROR_STOP=1", "-c", statements]).output();
        let output = output.expect("psql");
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }

    #[track_caller]
    pub fn sql(&self, statements: &str) -> String {
        self.try_sql(statements).expect(statements)
    }

    /// Runs each statement by itself, as `psql -f` does, and goes on after an error. Gives the errors.
    pub fn script(&self, text: &str) -> String {
        self.write_file("script.sql", text);
        let output =
            self.client("psql").arg("-Xqf").arg(self.folder.path().join("data/script.sql")).output().expect("psql");
        String::from_utf8_lossy(&output.stderr).into_owned()
    }

    /// Gives PgBouncer in front of this server, with its URL.
    pub fn pooler(&self) -> (Process, String) {
        let port = Port::free();
        let settings = format!(
            "[databases]\n* = host=127.0.0.1 port={} user=test\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {}\n\
             unix_socket_dir =\nauth_type = any\npool_mode = transaction",
            self.port.number, port.number
        );
        self.write_file("pooler.ini", &settings);
        let debian = "/usr/sbin/pgbouncer";
        let mut command = self.as_owner(Command::new(if Path::new(debian).exists() { debian } else { "pgbouncer" }));
        let process = Process::spawn(command.args(["--quiet", "data/pooler.ini"]));
        wait_for("PgBouncer to start", || std::net::TcpStream::connect(("127.0.0.1", port.number)).ok());
        (process, format!("postgres://test@127.0.0.1:{}/postgres", port.number))
    }

    /// Whether `pg_upgrade` would take this server, which has stopped.
    pub fn can_be_upgraded(&self) -> bool {
        self.run_program("initdb", "-D newer -U test -A trust -E UTF8 --no-sync");
        let options = format!("--check -U test -d data -D newer -p {0} -P {0}", self.port.number);
        let mut command = self.command("pg_upgrade", &options);
        command.arg("-b").arg(&self.programs).args(["-O", "-c wal_level=logical", "-o", "-c wal_level=logical"]);
        let succeeded = Process::spawn(&mut command).succeeded();
        std::fs::remove_dir_all(self.folder.path().join("newer")).expect("our own folder");
        succeeded
    }

    /// Writes a file in the data folder that only the server can read.
    pub fn write_file(&self, name: &str, text: &str) {
        let path = self.folder.path().join("data").join(name);
        std::fs::write(&path, text).expect("our own folder");
        std::fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o600)).expect("our own file");
        give_to_server(&path);
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.crash();
    }
}

fn give_to_server(path: &Path) {
    if rustix::process::getuid().is_root() {
        std::os::unix::fs::chown(path, Some(NOBODY), Some(NOBODY)).expect("our own folder");
    }
}

/// Debian's folder for the server's programs, or else none, which leaves it to the `PATH`.
fn programs() -> PathBuf {
    let versions = Path::new("/usr/lib/postgresql").read_dir().into_iter().flatten().flatten();
    let debian = versions.map(|version| version.path().join("bin")).filter(|bin| bin.join("initdb").exists()).max();
    std::env::var_os("POSTGRES_BIN").map(PathBuf::from).or(debian).unwrap_or_default()
}
