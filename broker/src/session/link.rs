//! A link whose buffers count against the broker's memory.

use std::sync::Arc;

use holdline_protocol::codec::LinkError;
use holdline_protocol::frame::{BrokerFrame, ClientFrame};
use holdline_protocol::link::{Pumped, Transport};
use holdline_protocol::meter::Meter;
use holdline_protocol::pipe::Pipe;

use crate::door::Guest;
use crate::upkeep::Upkeep;

type Inner = holdline_protocol::link::Link<ClientFrame, BrokerFrame>;

pub(super) struct Link {
    inner: Inner,
    pub upkeep: Upkeep,
    pub has_said_goodbye: bool,
}

impl Link {
    pub fn new(transport: Box<dyn Transport>, meter: Arc<Meter>, guest: &Guest) -> Self {
        let (inner, upkeep) = (Inner::layered(transport, meter), Upkeep::new(guest));
        Self { inner, upkeep, has_said_goodbye: false }
    }

    pub fn into_bytes(self) -> (Pipe, Upkeep) {
        (self.inner.pipe, self.upkeep)
    }

    pub fn limit_frames(&mut self, bytes: usize) {
        self.inner.limit_frames(bytes);
    }

    pub fn rest(&mut self) {
        self.inner.pipe.rest();
    }

    pub fn send(&mut self, frame: BrokerFrame) {
        self.inner.send(frame);
    }

    pub fn unsent_bytes(&self) -> usize {
        self.inner.unsent_bytes()
    }

    pub fn has_partial_frame(&self) -> bool {
        self.inner.pipe.has_partial_frame()
    }

    /// The first frame is too small to count.
    pub async fn receive_first(&mut self) -> Result<ClientFrame, LinkError> {
        self.inner.receive().await
    }

    pub fn try_receive(&mut self) -> Result<Option<ClientFrame>, LinkError> {
        let frame = self.inner.try_receive()?;
        if matches!(frame, Some(ClientFrame::Goodbye)) {
            self.has_said_goodbye = true;
            return Err(LinkError::Closed);
        }
        Ok(frame.inspect(|_| self.upkeep.note_received(&self.inner.pipe)))
    }

    pub fn pump(&mut self, listen: bool) -> impl Future<Output = Result<Pumped, LinkError>> {
        self.upkeep.pump(&mut self.inner.pipe, listen)
    }

    pub fn close(&mut self) -> impl Future<Output = ()> {
        self.upkeep.close(&mut self.inner.pipe)
    }

    pub fn count(&mut self) -> Result<(), LinkError> {
        self.upkeep.count(&self.inner.pipe)
    }
}
