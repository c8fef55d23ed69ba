//! The socket under a connection. It follows its task from one runtime to another, and counts the bytes that flow.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, ready};

use futures_util::future::select_ok;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use crate::base::{Host, Place};

pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

/// A stream that one runtime watches for readiness.
pub(super) trait Registered: Stream {
    /// Hands it to the present runtime.
    fn register_again(self: Box<Self>) -> io::Result<Box<dyn Registered>>;
}

impl Registered for TcpStream {
    fn register_again(self: Box<Self>) -> io::Result<Box<dyn Registered>> {
        Ok(Box::new(Self::from_std(self.into_std()?)?))
    }
}

#[cfg(unix)]
impl Registered for tokio::net::UnixStream {
    fn register_again(self: Box<Self>) -> io::Result<Box<dyn Registered>> {
        Ok(Box::new(Self::from_std(self.into_std()?)?))
    }
}

/// The bytes that the other side is known to have sent or taken.
#[derive(Clone, Default)]
pub(super) struct Flow(Arc<AtomicU64>);

impl Flow {
    pub fn bytes(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    fn add(&self, bytes: usize) {
        self.0.fetch_add(bytes as u64, Ordering::Relaxed);
    }
}

pub(super) struct Socket {
    /// `None` after a move has failed.
    stream: Option<Box<dyn Registered>>,
    /// `None` for a task that stays on the cache's own thread.
    host: Option<Arc<Host>>,
    registered_at: Place,
    flow: Flow,
    was_full: bool,
}

/// Tries all addresses at once, and says which it reached.
pub(super) async fn connect_tcp(addresses: Vec<SocketAddr>) -> io::Result<(Box<dyn Registered>, SocketAddr)> {
    let attempts: Vec<_> = addresses.into_iter().map(|address| Box::pin(TcpStream::connect(address))).collect();
    if attempts.is_empty() {
        return Err(io::Error::other("the name has no address"));
    }
    let (stream, _) = select_ok(attempts).await?;
    stream.set_nodelay(true)?;
    let peer = stream.peer_addr()?;
    Ok((Box::new(stream), peer))
}

impl Socket {
    /// The stream was opened with the runtime of the cache's own thread.
    pub fn new(stream: Box<dyn Registered>, host: Option<Arc<Host>>, flow: Flow) -> Self {
        Self { stream: Some(stream), host, registered_at: Place::OwnThread, flow, was_full: false }
    }

    fn count(&mut self, written: Poll<usize>) -> Poll<io::Result<usize>> {
        // The system takes bytes even for a dead server, until its buffer is full.
        if let (true, Poll::Ready(count)) = (self.was_full, written) {
            self.flow.add(count);
        }
        self.was_full = written.is_pending();
        written.map(Ok)
    }

    fn stream(&mut self) -> io::Result<Pin<&mut dyn Registered>> {
        if let Some(host) = self.host.as_ref().filter(|host| host.place() != self.registered_at) {
            self.registered_at = host.place();
            let _runtime = host.runtime(self.registered_at).enter();
            self.stream = self.stream.take().map(Registered::register_again).transpose()?;
        }
        match &mut self.stream {
            Some(stream) => Ok(Pin::new(&mut **stream)),
            None => Err(io::ErrorKind::NotConnected.into()),
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(self.stream()?.poll_read(context, buffer))?;
        self.flow.add(buffer.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let written = self.stream()?.poll_write(context, bytes)?;
        self.count(written)
    }

    /// TLS sends its handshake so. In several writes, a server's refusal could break one, and its reason would be lost.
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        pieces: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = self.stream()?.poll_write_vectored(context, pieces)?;
        self.count(written)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream()?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream()?.poll_shutdown(context)
    }
}

/// A stream that the `redis` crate has for the login and the probe, and that is then taken back.
#[derive(Clone)]
pub(super) struct Lent(Arc<Mutex<Box<dyn Stream>>>);

impl Lent {
    pub fn new(stream: Box<dyn Stream>) -> Self {
        Self(Arc::new(Mutex::new(stream)))
    }

    pub fn take_back(&self) -> Box<dyn Stream> {
        std::mem::replace(&mut self.0.lock(), Box::new(tokio::io::empty()))
    }
}

impl AsyncRead for Lent {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.lock()).poll_read(context, buffer)
    }
}

impl AsyncWrite for Lent {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.0.lock()).poll_write(context, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.lock()).poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.lock()).poll_shutdown(context)
    }
}
