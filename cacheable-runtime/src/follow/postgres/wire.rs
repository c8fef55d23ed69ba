//! The messages of PostgreSQL's protocol, for what `tokio-postgres` does not offer: our way to log in, and replication.

use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf};

use super::FollowError;

const BUFFER_BYTES: usize = 64 << 10;
/// PostgreSQL's own limit.
const MAX_FRAME_BYTES: usize = 1 << 30;

pub(super) trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send> Socket for S {}

pub(super) struct Wire {
    pub input: Input,
    pub output: Output,
}

pub(super) struct Input {
    socket: ReadHalf<Box<dyn Socket>>,
    buffer: BytesMut,
}

pub(super) struct Output(WriteHalf<Box<dyn Socket>>);

impl Wire {
    pub fn new(socket: Box<dyn Socket>) -> Self {
        let (socket, writer) = tokio::io::split(socket);
        Self { input: Input { socket, buffer: BytesMut::new() }, output: Output(writer) }
    }

    /// Lets a driver that wants to log in by itself use this connection, which has done that already.
    pub async fn serve(self, mut driver: impl Socket) -> std::io::Result<()> {
        const LOGGED_IN_AND_READY: &[u8] = b"R\0\0\0\x08\0\0\0\0Z\0\0\0\x05I";
        let mut startup = vec![0; (driver.read_u32().await? as usize).saturating_sub(4)];
        driver.read_exact(&mut startup).await?;
        driver.write_all(&[LOGGED_IN_AND_READY, &self.input.buffer].concat()).await?;
        tokio::io::copy_bidirectional(&mut driver, &mut self.input.socket.unsplit(self.output.0)).await.map(drop)
    }
}

impl Input {
    /// A message's kind and its body. It is safe to cancel.
    pub async fn next(&mut self) -> Result<(u8, Bytes), FollowError> {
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
                return Err(FollowError::failed("PostgreSQL closed the connection"));
            }
        }
    }
}

impl Output {
    pub async fn send(&mut self, write: impl FnOnce(&mut BytesMut) -> std::io::Result<()>) -> Result<(), FollowError> {
        let mut message = BytesMut::new();
        write(&mut message)?;
        self.0.write_all(&message).await?;
        Ok(self.0.flush().await?)
    }
}

pub(super) fn malformed() -> FollowError {
    FollowError::failed("PostgreSQL sent a message of an unknown form")
}

fn server_error(body: &[u8]) -> FollowError {
    let field = |kind: u8| {
        let text = body.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(&[kind]));
        String::from_utf8_lossy(text.unwrap_or_default())
    };
    FollowError::of_server(&field(b'C'), &field(b'M'))
}
