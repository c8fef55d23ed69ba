//! A connection that is in use: it writes pipelines, and reads their answers in order.
//!
//! The `redis` crate's connection would do that through a channel and a second task, with a copy of each command.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};
use redis::Value;
use tokio::io::AsyncWrite;
use tokio_util::io::poll_read_buf;

use super::commands::Commands;
use super::resp::Parser;
use super::socket::{Flow, Stream};

/// The room for one read.
const READ_BYTES: usize = 32 << 10;
/// A buffer that has held more than this is given back.
const KEPT_BYTES: usize = 1 << 20;

pub(super) struct Wire {
    stream: Box<dyn Stream>,
    pub flow: Flow,
    unsent: VecDeque<Bytes>,
    needs_flush: bool,
    received: BytesMut,
    has_grown: bool,
    parser: Parser,
    answers: VecDeque<Value>,
    /// How many answers are still to come, and how many of the first of those nobody wants.
    awaited: usize,
    unwanted: usize,
}

impl Wire {
    /// No answer may be on its way.
    pub fn new(stream: Box<dyn Stream>, flow: Flow) -> Self {
        Self {
            stream,
            flow,
            unsent: VecDeque::new(),
            needs_flush: false,
            received: BytesMut::new(),
            has_grown: false,
            parser: Parser::default(),
            answers: VecDeque::new(),
            awaited: 0,
            unwanted: 0,
        }
    }

    /// They leave with the next poll.
    pub fn send(&mut self, commands: Commands) {
        self.awaited += commands.count;
        self.unsent.push_back(commands.bytes.into());
    }

    pub fn has_answers(&self, count: usize) -> bool {
        self.answers.len() >= count
    }

    /// The oldest answers, of those that have come.
    pub fn take(&mut self, count: usize) -> impl Iterator<Item = Value> {
        self.answers.drain(..count.min(self.answers.len()))
    }

    /// Drops the oldest answers, now or when they come.
    pub fn skip(&mut self, count: usize) {
        self.unwanted += count - self.take(count).count();
    }

    pub async fn exchange(&mut self, commands: Commands) -> io::Result<Vec<Value>> {
        let count = commands.count;
        self.send(commands);
        poll_fn(|context| match self.poll(context) {
            _ if self.has_answers(count) => Poll::Ready(Ok(self.take(count).collect())),
            end => end.map(Err),
        })
        .await
    }

    /// Moves all bytes that can move. It is ready only if the connection has failed.
    pub fn poll(&mut self, context: &mut Context<'_>) -> Poll<io::Error> {
        let written = self.poll_write(context);
        // Read first what the server has said, since that can be the reason.
        match (self.poll_read(context), written) {
            (Poll::Ready(Err(error)), _) | (_, Poll::Ready(Err(error))) => Poll::Ready(error),
            _ => Poll::Pending,
        }
    }

    fn poll_write(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while let Some(bytes) = self.unsent.front_mut() {
            match ready!(Pin::new(&mut self.stream).poll_write(context, bytes))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => bytes.advance(count),
            }
            self.unsent.pop_front_if(|bytes| bytes.is_empty());
            self.needs_flush = true;
        }
        if self.needs_flush {
            ready!(Pin::new(&mut self.stream).poll_flush(context))?;
            self.needs_flush = false;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_read(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            self.has_grown |= self.received.len() > KEPT_BYTES;
            while let Some(answer) = self.parser.next(&mut self.received)? {
                self.awaited = self.awaited.checked_sub(1).ok_or_else(|| io::Error::other("an answer to nothing"))?;
                match self.unwanted.checked_sub(1) {
                    Some(left) => self.unwanted = left,
                    None => self.answers.push_back(answer),
                }
            }
            if self.received.is_empty() && std::mem::take(&mut self.has_grown) {
                self.received = BytesMut::new();
            }
            self.received.reserve(READ_BYTES);
            if ready!(poll_read_buf(Pin::new(&mut self.stream), context, &mut self.received))? == 0 {
                return Poll::Ready(Err(io::Error::other("the server has closed the connection")));
            }
        }
    }
}
