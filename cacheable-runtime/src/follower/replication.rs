//! A replication connection, which `tokio-postgres` does not offer: logging in, commands, and the stream's frames.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::time::{sleep, timeout};

use super::address::{APPLICATION_NAME, Socket, TIMEOUT};
use super::{Problem, Source};

/// Each status asks for a reply, so only a dead connection is silent for this long.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);
/// Creating a slot waits for every transaction that is writing.
const LONGEST_COMMAND: Duration = Duration::from_secs(300);
const STATUS_INTERVAL: Duration = Duration::from_millis(500);
const BUFFER_BYTES: usize = 64 << 10;
/// PostgreSQL's own limit.
const MAX_FRAME_BYTES: usize = 1 << 30;

pub(super) struct Replication {
    pub frames: Frames,
    pub status: Status,
}

pub(super) struct Frames {
    socket: ReadHalf<Box<dyn Socket>>,
    buffer: BytesMut,
}

pub(super) struct Status(WriteHalf<Box<dyn Socket>>);

impl Replication {
    pub async fn connect(source: &Source) -> Result<Self, Problem> {
        timeout(TIMEOUT, Self::log_in(source)).await?
    }

    async fn log_in(source: &Source) -> Result<Self, Problem> {
        let address = &source.primary;
        let (socket, writer) = tokio::io::split(address.open().await?);
        let mut this = Self { frames: Frames { socket, buffer: BytesMut::new() }, status: Status(writer) };
        let parameters = [
            ("user", address.user()),
            ("database", address.database()),
            ("options", address.config.get_options().unwrap_or_default()),
            ("replication", "database"),
            ("application_name", APPLICATION_NAME),
            ("client_encoding", "UTF8"),
        ];
        this.status.send(|out| frontend::startup_message(parameters, out)).await?;
        let password = address.config.get_password().unwrap_or_default();
        let mut scram = ScramSha256::new(password, ChannelBinding::unsupported());
        let mut owes_proof = false;
        loop {
            let (kind, mut body) = this.frames.next().await?;
            let number = body.try_get_i32().unwrap_or(-1);
            match (kind, number) {
                (b'R', 0) if !owes_proof => {}
                (b'R', 3) => this.status.send(|out| frontend::password_message(password, out)).await?,
                (b'R', 5) => {
                    let salt = body.try_get_u32().map_err(|_| malformed())?.to_be_bytes();
                    let hash = md5_hash(address.user().as_bytes(), password, salt);
                    this.status.send(|out| frontend::password_message(hash.as_bytes(), out)).await?;
                }
                (b'R', 10) => {
                    owes_proof = true;
                    this.status
                        .send(|out| frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), out))
                        .await?;
                }
                (b'R', 11) => {
                    scram.update(&body)?;
                    this.status.send(|out| frontend::sasl_response(scram.message(), out)).await?;
                }
                (b'R', 12) => {
                    scram.finish(&body)?;
                    owes_proof = false;
                }
                (b'R', _) => {
                    return Err(Problem::Refused("PostgreSQL asks for a login other than a password".to_owned()));
                }
                (b'Z', _) => return Ok(this),
                _ => {}
            }
        }
    }

    /// Sets how long a frozen leader keeps the slot, and gives the id of the server's process. Both could be part of the
    /// login, but Neon's proxy drops that setting and makes up an id.
    pub async fn introduce(&mut self, source: &Source) -> Result<i32, Problem> {
        /// The number of columns, and the length of the first.
        const ROW_HEADER_BYTES: usize = 6;
        let patience = source.max_lag.clamp(STATUS_INTERVAL * 6, LONGEST_SILENCE).as_millis();
        let query = format!("SET wal_sender_timeout = {patience}; SELECT pg_backend_pid()");
        self.status.send(|out| frontend::query(&query, out)).await?;
        let mut process = None;
        loop {
            match timeout(TIMEOUT, self.frames.next()).await?? {
                (b'D', row) => {
                    process = row.get(ROW_HEADER_BYTES..).and_then(|text| str::from_utf8(text).ok()?.parse().ok())
                }
                (b'Z', _) => return process.ok_or_else(malformed),
                _ => {}
            }
        }
    }

    /// Returns when the command has ended, or has started the stream.
    async fn command(&mut self, command: &str) -> Result<(), Problem> {
        self.status.send(|out| frontend::query(command, out)).await?;
        while !matches!(timeout(LONGEST_COMMAND, self.frames.next()).await??.0, b'Z' | b'W') {}
        Ok(())
    }

    pub async fn drop_slot(&mut self, source: &Source) -> Result<(), Problem> {
        self.command(&format!("DROP_REPLICATION_SLOT \"{}\"", source.slot)).await
    }

    pub async fn create_slot(&mut self, source: &Source) -> Result<(), Problem> {
        let temporary = if source.is_temporary { "TEMPORARY" } else { "" };
        let slot = &source.slot;
        self.command(&format!("CREATE_REPLICATION_SLOT \"{slot}\" {temporary} LOGICAL pgoutput (SNAPSHOT 'nothing')"))
            .await
    }

    /// Streams the commits after `position`. Without a word, the server starts later if the slot has moved past that.
    pub async fn start(&mut self, source: &Source, position: u64) -> Result<(), Problem> {
        let Source { slot, publication, .. } = source;
        let (high, low) = (position >> 32, position as u32);
        let options = format!("proto_version '1', publication_names '\"{publication}\"', messages 'true'");
        self.command(&format!("START_REPLICATION SLOT \"{slot}\" LOGICAL {high:X}/{low:X} ({options})")).await
    }
}

impl Frames {
    /// A message's kind and its body.
    async fn next(&mut self) -> Result<(u8, Bytes), Problem> {
        loop {
            if let [kind, a, b, c, d, ..] = self.buffer[..] {
                let length = u32::from_be_bytes([a, b, c, d]) as usize;
                if !(4..=MAX_FRAME_BYTES).contains(&length) {
                    return Err(malformed());
                } else if self.buffer.len() > length {
                    let body = self.buffer.split_to(length + 1).freeze().slice(5..);
                    // One large row must not keep its memory.
                    if length > BUFFER_BYTES {
                        self.buffer = BytesMut::from(&self.buffer[..]);
                    }
                    return if kind == b'E' { Err(server_error(&body)) } else { Ok((kind, body)) };
                }
            }
            self.buffer.reserve(BUFFER_BYTES / 2);
            if self.socket.read_buf(&mut self.buffer).await? == 0 {
                return Err(Problem::failed("PostgreSQL closed the stream"));
            }
        }
    }

    /// The next message of the output plugin.
    pub async fn next_change(&mut self) -> Result<Bytes, Problem> {
        const WAL_HEADER_BYTES: usize = 25;
        loop {
            match timeout(LONGEST_SILENCE, self.next()).await?? {
                (b'd', body) if body.len() > WAL_HEADER_BYTES && body[0] == b'w' => {
                    return Ok(body.slice(WAL_HEADER_BYTES..));
                }
                (b'c' | b'C', _) => return Err(Problem::failed("PostgreSQL ended the stream")),
                _ => {}
            }
        }
    }
}

impl Status {
    async fn send(&mut self, write: impl FnOnce(&mut BytesMut) -> std::io::Result<()>) -> Result<(), Problem> {
        let mut message = BytesMut::new();
        write(&mut message)?;
        self.0.write_all(&message).await?;
        Ok(self.0.flush().await?)
    }

    /// Keeps the connection alive, also while nothing is read from it, and tells the server what it may forget.
    pub async fn keep_sending(&mut self, acknowledged: &AtomicU64) -> Problem {
        loop {
            let mut status = vec![b'r'];
            // Written, flushed and applied; then no time, and a request for a reply.
            (0..3).for_each(|_| status.put_u64(acknowledged.load(Ordering::Relaxed)));
            status.put_u64(0);
            status.put_u8(1);
            let write = |out: &mut BytesMut| frontend::CopyData::new(&status[..]).map(|data| data.write(out));
            if let Err(problem) = self.send(write).await {
                return problem;
            }
            sleep(STATUS_INTERVAL).await;
        }
    }
}

pub(super) fn malformed() -> Problem {
    Problem::failed("PostgreSQL sent a message of an unknown form")
}

fn server_error(body: &[u8]) -> Problem {
    let field = |kind: u8| {
        let text = body.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(&[kind]));
        String::from_utf8_lossy(text.unwrap_or_default())
    };
    Problem::of_server(&field(b'C'), &field(b'M'))
}
