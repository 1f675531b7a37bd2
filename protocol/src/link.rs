//! The codec over any byte stream.

use std::future::poll_fn;
use std::marker::PhantomData;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::codec::Decoder;

use crate::codec::{self, FrameDecoder, LinkError};
use crate::frame::Frame;
use crate::meter::Meter;
use crate::outbound::SHARE_FROM_BYTES;
use crate::pipe::Pipe;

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
    /// Its bytes.
    pub pipe: Pipe,
    decoder: FrameDecoder<In>,
    sends: PhantomData<fn(Out)>,
}

impl<In: Frame, Out: Frame> Link<In, Out> {
    /// Takes over a new connection, and queues the preamble.
    pub fn new(transport: Box<dyn Transport>) -> Self {
        let (transport, meter) = Meter::attach(transport);
        Self::layered(transport, meter)
    }

    /// The same, where `meter` lies beneath other layers.
    pub fn layered(transport: Box<dyn Transport>, meter: Arc<Meter>) -> Self {
        let mut pipe = Pipe::new(transport, meter, In::IS_RATIONED);
        *pipe.queue() = codec::preamble();
        Self { pipe, decoder: FrameDecoder::default(), sends: PhantomData }
    }

    /// Refuses larger frames than this from now on.
    pub fn limit_frames(&mut self, bytes: usize) {
        self.decoder.max_bytes = bytes.min(In::MAX_BYTES);
    }

    /// Queues `frame`. The caller bounds the queue, by [`unsent_bytes`](Self::unsent_bytes).
    pub fn send(&mut self, frame: Out) {
        codec::encode(frame, self.pipe.queue());
    }

    /// How much is queued.
    pub fn unsent_bytes(&self) -> usize {
        self.pipe.unsent_bytes()
    }

    /// The next frame among the bytes that have arrived.
    pub fn try_receive(&mut self) -> Result<Option<In>, LinkError> {
        let mut frame = self.decoder.decode(self.pipe.arrived())?;
        let batch = frame.as_mut().and_then(Frame::batch_mut);
        if let Some(shared) = batch.filter(|batch| batch.len() >= SHARE_FROM_BYTES) {
            self.pipe.inbound.lend(shared);
        }
        Ok(frame)
    }

    /// Writes what is queued and, if `listen` is set, reads, until either gets somewhere.
    pub async fn pump(&mut self, listen: bool) -> Result<Pumped, LinkError> {
        poll_fn(|context| self.pipe.poll_pump(context, listen)).await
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
}
