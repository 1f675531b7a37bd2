//! The codec over any byte stream.
//!
//! tokio-util's `Framed` speaks only when a frame is whole. Both ends need to hear of every byte,
//! or a large event on a slow link would look like silence.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::codec::Decoder;
use tokio_util::io::{poll_read_buf, poll_write_buf};

use crate::codec::{FrameDecoder, FrameEncoder, LinkError};
use crate::frame::Frame;

/// Reads start small, so that an idle connection costs little, and grow while they come back full.
const MIN_READ_BYTES: usize = 512;
const MAX_READ_BYTES: usize = 512 * 1024;

/// A byte stream that can carry a connection.
pub trait Transport: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Transport for T {}

/// What [`Link::pump`] got done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pumped {
    /// Bytes arrived, though perhaps not a whole frame.
    Heard,
    /// All that was queued has been written.
    Drained,
}

/// One connection, which receives `In` and sends `Out`. Every async method is cancel safe.
pub struct Link<In, Out> {
    transport: Box<dyn Transport>,
    decoder: FrameDecoder<In>,
    inbound: BytesMut,
    read_bytes: usize,
    encoder: FrameEncoder<Out>,
    is_drained: bool,
}

impl<In: Frame, Out: Frame> Link<In, Out> {
    /// Takes over a new connection, and queues the preamble.
    pub fn new(transport: Box<dyn Transport>) -> Self {
        Self {
            transport,
            decoder: FrameDecoder::default(),
            inbound: BytesMut::new(),
            read_bytes: MIN_READ_BYTES,
            encoder: FrameEncoder::default(),
            is_drained: false,
        }
    }

    /// Queues `frame`. The caller bounds the queue, by [`unsent_bytes`](Self::unsent_bytes).
    pub fn send(&mut self, frame: Out) {
        self.encoder.push(frame);
        self.is_drained = false;
    }

    /// How much is queued.
    pub fn unsent_bytes(&self) -> usize {
        self.encoder.remaining()
    }

    /// The next frame among the bytes that have arrived.
    pub fn try_receive(&mut self) -> Result<Option<In>, LinkError> {
        self.decoder.decode(&mut self.inbound)
    }

    /// Whether bytes have arrived that no frame has yet been made of.
    pub fn has_partial_frame(&self) -> bool {
        !self.inbound.is_empty()
    }

    /// Writes what is queued and, if `listen` is set, reads, until either gets somewhere.
    pub async fn pump(&mut self, listen: bool) -> Result<Pumped, LinkError> {
        poll_fn(|context| {
            let written = if self.is_drained { Poll::Pending } else { self.poll_drain(context) };
            // Reading wins over a failed write, since the peer may have said why it closed.
            if listen && let Poll::Ready(read) = self.poll_read(context) {
                return Poll::Ready(read.map(|()| Pumped::Heard));
            }
            written.map(|result| Ok(result.map(|()| Pumped::Drained)?))
        })
        .await
    }

    /// Pumps until a frame has arrived.
    pub async fn receive(&mut self) -> Result<In, LinkError> {
        loop {
            if let Some(frame) = self.try_receive()? {
                return Ok(frame);
            }
            self.pump(true).await?;
        }
    }

    /// Writes what is queued, ends our side, and waits for the peer to end its own. Closing with
    /// bytes unread would reset the connection, which can destroy our last words.
    pub async fn close(&mut self) {
        let written = poll_fn(|context| {
            ready!(self.poll_drain(context))?;
            Pin::new(&mut self.transport).poll_shutdown(context)
        });
        if written.await.is_ok() {
            while poll_fn(|context| self.poll_read(context)).await.is_ok() {
                self.inbound.clear();
            }
        }
    }

    fn poll_drain(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut transport = Pin::new(&mut self.transport);
        while self.encoder.has_remaining() {
            if ready!(poll_write_buf(transport.as_mut(), context, &mut self.encoder))? == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
        }
        ready!(transport.poll_flush(context))?;
        self.is_drained = true;
        Poll::Ready(Ok(()))
    }

    fn poll_read(&mut self, context: &mut Context<'_>) -> Poll<Result<(), LinkError>> {
        if self.inbound.capacity() - self.inbound.len() < self.read_bytes / 8 {
            self.inbound.reserve(self.read_bytes);
        }
        let room = self.inbound.capacity() - self.inbound.len();
        let count =
            ready!(poll_read_buf(Pin::new(&mut self.transport), context, &mut self.inbound))?;
        if count == 0 {
            return Poll::Ready(Err(LinkError::Closed));
        }
        if count == room && count >= self.read_bytes / 2 {
            self.read_bytes = MAX_READ_BYTES.min(self.read_bytes * 4);
        } else if count < self.read_bytes / 64 {
            self.read_bytes = MIN_READ_BYTES.max(self.read_bytes / 2);
        }
        Poll::Ready(Ok(()))
    }
}
