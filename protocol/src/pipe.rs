//! A byte stream with its buffers, for any protocol.
//!
//! tokio-util's `Framed` speaks only when a frame is whole. Both ends need to hear of every byte,
//! or a large event on a slow link would look like silence.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::AsyncWrite;
use tokio_util::io::{poll_read_buf, poll_write_buf};

use crate::codec::LinkError;
use crate::inbound::Inbound;
use crate::link::{Pumped, Transport};
use crate::meter::Meter;
use crate::outbound::Outbound;

/// One connection's bytes, on their way in and out.
pub struct Pipe {
    transport: Box<dyn Transport>,
    meter: Arc<Meter>,
    pub(crate) inbound: Inbound,
    outbound: Outbound,
    is_drained: bool,
}

impl Pipe {
    /// `meter` lies beneath any layers. A broker's read buffers are rationed.
    pub fn new(transport: Box<dyn Transport>, meter: Arc<Meter>, is_rationed: bool) -> Self {
        let (inbound, outbound) = (Inbound::new(is_rationed), Outbound::default());
        Self { transport, meter, inbound, outbound, is_drained: false }
    }

    /// The bytes that have arrived. The caller takes off those that it has used.
    #[inline]
    pub fn arrived(&mut self) -> &mut BytesMut {
        &mut self.inbound.bytes
    }

    /// Whether some are still there.
    pub fn has_partial_frame(&self) -> bool {
        !self.inbound.bytes.is_empty()
    }

    /// The queue to add to. The caller bounds it, by [`unsent_bytes`](Self::unsent_bytes).
    #[inline]
    pub fn queue(&mut self) -> &mut Outbound {
        self.is_drained = false;
        &mut self.outbound
    }

    /// Queues all that has arrived on `other`.
    pub fn take_from(&mut self, other: &mut Self) {
        if other.has_partial_frame() {
            self.queue().write(|open| open.extend_from_slice(&other.inbound.bytes));
            other.inbound.bytes.clear();
        }
    }

    /// How much is queued.
    #[inline]
    pub fn unsent_bytes(&self) -> usize {
        self.outbound.remaining()
    }

    /// The size of its own buffers, and the queued pieces that it may share with others.
    pub fn memory(&self) -> (usize, impl Iterator<Item = &Bytes>) {
        let (own, shared) = self.outbound.memory();
        (own + self.inbound.own_bytes, shared)
    }

    /// Says that the peer may now be silent for long, so that it keeps no large buffer meanwhile.
    pub fn rest(&mut self) {
        self.inbound.rest();
    }

    /// Writes what is queued and, if `listen` is set, reads, until either gets somewhere.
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

    /// Writes what is queued, ends our side, and waits for the peer to end its own. Closing with
    /// bytes unread would reset the connection, which can destroy our last words.
    ///
    /// Cancel safe.
    pub async fn close(&mut self) {
        self.inbound = Inbound::new(self.inbound.is_rationed);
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
        while self.outbound.has_remaining() {
            let count = if self.outbound.chunk().len() == self.outbound.remaining() {
                // On a socket, a plain write is a shorter way through the kernel.
                let count = ready!(transport.as_mut().poll_write(context, self.outbound.chunk()))?;
                self.outbound.advance(count);
                count
            } else {
                ready!(poll_write_buf(transport.as_mut(), context, &mut self.outbound))?
            };
            if count == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
        }
        ready!(transport.poll_flush(context))?;
        self.outbound.shrink();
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
