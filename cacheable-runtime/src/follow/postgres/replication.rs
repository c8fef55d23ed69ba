//! A replication connection: its commands, and the stream's frames.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use postgres_protocol::message::frontend;
use tokio::time::{sleep, timeout};

use super::address::{Host, TIMEOUT};
use super::login::{Purpose, log_in};
use super::wire::{Input, Output, Wire, malformed};
use super::{FollowError, PostgresConfig};

/// Each status asks for a reply, so only a dead connection is silent for this long.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);
/// Creating a slot waits for every transaction that is writing.
const LONGEST_COMMAND: Duration = Duration::from_secs(3600);
const STATUS_INTERVAL: Duration = Duration::from_millis(500);
const POOLER: &str = "the URL leads to a pooler, which carries no replication: give the database's direct address";

pub(super) struct Replication {
    pub frames: Frames,
    pub status: Status,
    /// The id of the server's process.
    pub process: i32,
}

pub(super) struct Frames(Input);

pub(super) struct Status(Output);

impl Replication {
    pub async fn connect(source: &PostgresConfig, host: &Host) -> Result<Self, FollowError> {
        let Wire { input, output } = match log_in(&source.primary, host, Purpose::Replication).await {
            Ok(connection) => connection.wire,
            Err(FollowError::Failed(reason)) if reason.contains("startup parameter") => {
                return Err(FollowError::refused(POOLER));
            }
            Err(problem) => return Err(problem),
        };
        let mut this = Self { frames: Frames(input), status: Status(output), process: 0 };
        timeout(TIMEOUT, this.introduce(source)).await??;
        Ok(this)
    }

    /// Sets how long a frozen leader keeps the slot, and asks for the id of the server's process. Both could be part of the
    /// login, but Neon's proxy drops that setting and makes up an id.
    async fn introduce(&mut self, source: &PostgresConfig) -> Result<(), FollowError> {
        /// The number of columns, and the length of the first.
        const ROW_HEADER_BYTES: usize = 6;
        let patience = source.max_lag.clamp(STATUS_INTERVAL * 6, LONGEST_SILENCE).as_millis();
        let query = format!("SET wal_sender_timeout = {patience}; SET DateStyle = ISO; SELECT pg_backend_pid()");
        let row = self.command(&query).await?;
        let process = row.get(ROW_HEADER_BYTES..).and_then(|text| str::from_utf8(text).ok()?.parse().ok());
        self.process = process.ok_or_else(malformed)?;
        // A pooler that drops the wish for replication has given an ordinary connection.
        match self.command("IDENTIFY_SYSTEM").await {
            Err(FollowError::Failed(reason)) if reason.contains("IDENTIFY_SYSTEM") => Err(FollowError::refused(POOLER)),
            result => result.map(drop),
        }
    }

    /// Returns when the command has ended, or has started the stream. Gives its last row.
    async fn command(&mut self, command: &str) -> Result<Bytes, FollowError> {
        self.status.0.send(|out| frontend::query(command, out)).await?;
        let mut last_row = Bytes::new();
        loop {
            match timeout(LONGEST_COMMAND, self.frames.0.next()).await?? {
                (b'D', row) => last_row = row,
                (b'Z' | b'W', _) => return Ok(last_row),
                _ => {}
            }
        }
    }

    pub async fn drop_slot(&mut self, source: &PostgresConfig) -> Result<(), FollowError> {
        self.command(&format!("DROP_REPLICATION_SLOT \"{}\"", source.slot)).await.map(drop)
    }

    pub async fn create_slot(&mut self, source: &PostgresConfig) -> Result<(), FollowError> {
        let (slot, temporary) = (&source.slot, if source.is_temporary { "TEMPORARY" } else { "" });
        let command = format!("CREATE_REPLICATION_SLOT \"{slot}\" {temporary} LOGICAL pgoutput (SNAPSHOT 'nothing')");
        self.command(&command).await.map(drop)
    }

    /// Streams the commits after `position`. Without a word, the server starts later if the slot has moved past that.
    pub async fn start(&mut self, source: &PostgresConfig, position: u64) -> Result<(), FollowError> {
        let PostgresConfig { slot, publication, .. } = source;
        let (high, low) = (position >> 32, position as u32);
        let options = format!("proto_version '1', publication_names '\"{publication}\"', messages 'true'");
        self.command(&format!("START_REPLICATION SLOT \"{slot}\" LOGICAL {high:X}/{low:X} ({options})")).await.map(drop)
    }

    /// Returns once the server has freed the slot, or dropped a temporary one.
    pub async fn close(mut self) -> Result<(), FollowError> {
        let terminate = |out: &mut _| {
            frontend::terminate(out);
            Ok(())
        };
        self.status.0.send(terminate).await?;
        while timeout(TIMEOUT, self.frames.0.next()).await?.is_ok() {}
        Ok(())
    }

    /// For a server that is shutting down: confirms all that it sends, until it closes the stream.
    pub async fn confirm_the_rest(mut self) -> Result<(), FollowError> {
        // Each status is answered with a keepalive, which says how far the server has got.
        self.status.send(0).await?;
        loop {
            if let (b'd', mut body) = timeout(TIMEOUT, self.frames.0.next()).await??
                && body.try_get_u8() == Ok(b'k')
            {
                self.status.send(body.try_get_u64().map_err(|_| malformed())?).await?;
            }
        }
    }
}

impl Frames {
    /// The next message of the output plugin.
    pub async fn next_change(&mut self) -> Result<Bytes, FollowError> {
        const WAL_HEADER_BYTES: usize = 25;
        loop {
            match timeout(LONGEST_SILENCE, self.0.next()).await?? {
                (b'd', body) if body.len() > WAL_HEADER_BYTES && body[0] == b'w' => {
                    return Ok(body.slice(WAL_HEADER_BYTES..));
                }
                (b'c' | b'C', _) => return Err(FollowError::failed("PostgreSQL ended the stream")),
                _ => {}
            }
        }
    }
}

impl Status {
    /// Tells the server what it may forget.
    pub async fn send(&mut self, acknowledged: u64) -> Result<(), FollowError> {
        let mut status = vec![b'r'];
        // Written, flushed and applied; then no time, and a request for a reply.
        (0..3).for_each(|_| status.put_u64(acknowledged));
        status.put_u64(0);
        status.put_u8(1);
        self.0.send(|out| frontend::CopyData::new(&status[..]).map(|data| data.write(out))).await
    }

    /// Keeps the connection alive, also while nothing is read from it.
    pub async fn keep_sending(&mut self, acknowledged: &AtomicU64) -> FollowError {
        loop {
            if let Err(problem) = self.send(acknowledged.load(Ordering::Relaxed)).await {
                return problem;
            }
            sleep(STATUS_INTERVAL).await;
        }
    }
}
