//! The codec over any byte stream.
//!
//! tokio-util's `Framed` speaks only when a frame is whole. Both ends need to hear of every byte,
//! or a large event on a slow link would look like silence.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::codec::Decoder;
use tokio_util::io::{poll_read_buf, poll_write_buf};

use crate::codec::{FrameDecoder, FrameEncoder, LinkError, SHARE_FROM_BYTES};
use crate::frame::Frame;
use crate::inbound::Inbound;
use crate::meter::Meter;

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
    meter: Arc<Meter>,
    decoder: FrameDecoder<In>,
    inbound: Inbound,
    encoder: FrameEncoder<Out>,
    is_drained: bool,
}

impl<In: Frame, Out: Frame> Link<In, Out> {
    /// Takes over a new connection, and queues the preamble.
    pub fn new(transport: Box<dyn Transport>) -> Self {
        let (transport, meter) = Meter::attach(transport);
        Self::layered(transport, meter)
    }

    /// The same, where `meter` lies beneath other layers.
    pub fn layered(transport: Box<dyn Transport>, meter: Arc<Meter>) -> Self {
        Self {
            transport,
            meter,
            decoder: FrameDecoder::default(),
            inbound: Inbound::new(In::IS_RATIONED),
            encoder: FrameEncoder::default(),
            is_drained: false,
        }
    }

    /// Refuses larger frames than this from now on.
    pub fn limit_frames(&mut self, bytes: usize) {
        self.decoder.max_bytes = bytes.min(In::MAX_BYTES);
    }

    /// The size of its own buffers, and the queued pieces that it may share with others.
    pub fn memory(&self) -> (usize, impl Iterator<Item = &Bytes>) {
        let (own, shared) = self.encoder.memory();
        (own + self.inbound.own_bytes, shared)
    }

    /// Says that the peer may now be silent for long, so that it keeps no large buffer meanwhile.
    pub fn rest(&mut self) {
        self.inbound.rest();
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
        let mut frame = self.decoder.decode(&mut self.inbound.bytes)?;
        let batch = frame.as_mut().and_then(Frame::batch_mut);
        if let Some(shared) = batch.filter(|batch| batch.len() >= SHARE_FROM_BYTES) {
            self.inbound.lend(shared);
        }
        Ok(frame)
    }

    /// Whether bytes have arrived that no frame has yet been made of.
    pub fn has_partial_frame(&self) -> bool {
        !self.inbound.bytes.is_empty()
    }

    /// Writes what is queued and, if `listen` is set, reads, until either gets somewhere.
    pub async fn pump(&mut self, listen: bool) -> Result<Pumped, LinkError> {
        poll_fn(|context| self.poll_pump(context, listen)).await
    }

    /// One step of [`pump`](Self::pump).
    pub fn poll_pump(
        &mut self,
        context: &mut Context<'_>,
        listen: bool,
    ) -> Poll<Result<Pumped, LinkError>> {
        let written = if self.is_drained { Poll::Pending } else { self.poll_drain(context) };
        // Reading wins over a failed write, since the peer may have said why it closed.
        if listen && let Poll::Ready(read) = self.poll_read(context) {
            return Poll::Ready(read.map(|()| Pumped::Heard));
        }
        written.map(|result| Ok(result.map(|()| Pumped::Drained)?))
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
        self.inbound = Inbound::new(In::IS_RATIONED);
        let written = poll_fn(|context| {
            ready!(self.poll_drain(context))?;
            Pin::new(&mut self.transport).poll_shutdown(context)
        });
        if written.await.is_ok() {
            while poll_fn(|context| self.poll_read(context)).await.is_ok() {
                self.inbound.bytes.clear();
            }
        }
    }

    fn poll_drain(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut transport = Pin::new(&mut self.transport);
        while self.encoder.has_remaining() {
            let count = if self.encoder.chunk().len() == self.encoder.remaining() {
                // On a socket, a plain write is a shorter way through the kernel.
                let count = ready!(transport.as_mut().poll_write(context, self.encoder.chunk()))?;
                self.encoder.advance(count);
                count
            } else {
                ready!(poll_write_buf(transport.as_mut(), context, &mut self.encoder))?
            };
            if count == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
        }
        ready!(transport.poll_flush(context))?;
        self.encoder.shrink();
        self.is_drained = true;
        Poll::Ready(Ok(()))
    }

    fn poll_read(&mut self, context: &mut Context<'_>) -> Poll<Result<(), LinkError>> {
        let room = self.inbound.make_room();
        let read = poll_read_buf(Pin::new(&mut self.transport), context, &mut self.inbound.bytes)?;
        match read {
            Poll::Pending => self.inbound.note_pause(),
            Poll::Ready(0) => return Poll::Ready(Err(LinkError::Closed)),
            Poll::Ready(count) => self.inbound.note_read(count, room),
        }
        if self.meter.take_heard() { Poll::Ready(Ok(())) } else { read.map(|_| Ok(())) }
    }
}
