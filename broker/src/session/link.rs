//! A link whose buffers count against the broker's memory.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use holdline_protocol::codec::LinkError;
use holdline_protocol::error::ProtocolError;
use holdline_protocol::frame::{BrokerFrame, ClientFrame};
use holdline_protocol::link::{Pumped, Transport};
use holdline_protocol::meter::Meter;

use crate::limits::UNCOUNTED_BYTES;
use crate::memory::Tab;
use crate::statistics::Activity;

type Inner = holdline_protocol::link::Link<ClientFrame, BrokerFrame>;

pub(super) struct Link {
    inner: Inner,
    tab: Tab,
    activity: Arc<Activity>,
    /// What else the session keeps for as long as it lasts.
    pub carried_bytes: usize,
    pub has_said_goodbye: bool,
}

impl Link {
    pub fn new(
        transport: Box<dyn Transport>,
        meter: Arc<Meter>,
        tab: Tab,
        activity: Arc<Activity>,
    ) -> Self {
        Self {
            inner: Inner::layered(transport, meter),
            tab,
            activity,
            carried_bytes: 0,
            has_said_goodbye: false,
        }
    }

    pub fn limit_frames(&mut self, bytes: usize) {
        self.inner.limit_frames(bytes);
    }

    pub fn rest(&mut self) {
        self.inner.rest();
    }

    pub fn send(&mut self, frame: BrokerFrame) {
        self.inner.send(frame);
    }

    pub fn unsent_bytes(&self) -> usize {
        self.inner.unsent_bytes()
    }

    pub fn has_partial_frame(&self) -> bool {
        self.inner.has_partial_frame()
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
        // A client that only probes, and reads nothing, is getting nowhere.
        if frame.is_some() && self.inner.unsent_bytes() == 0 {
            self.tab.note_progress();
        }
        Ok(frame)
    }

    pub async fn pump(&mut self, listen: bool) -> Result<Pumped, LinkError> {
        poll_fn(|context| {
            let pumped = self.inner.poll_pump(context, listen)?;
            if pumped == Poll::Ready(Pumped::Drained) && !self.inner.has_partial_frame() {
                self.tab.note_progress();
            } else if pumped == Poll::Ready(Pumped::Heard) {
                self.activity.note_heard();
            }
            self.count()?;
            pumped.map(Ok)
        })
        .await
    }

    pub async fn close(&mut self) {
        if self.count().is_ok() {
            self.inner.close().await;
        }
    }

    /// Gives the reason for closing, unless the client is dismissed and that would keep memory.
    pub async fn close_with(&mut self, error: ProtocolError) {
        self.send(BrokerFrame::Error(error));
        if self.count().is_err() {
            if self.unsent_bytes() > UNCOUNTED_BYTES {
                return;
            }
            let _ = self.tab.hold(0);
        }
        self.inner.close().await;
    }

    /// Each pump does this. So must a loop that may queue much between two.
    pub fn count(&mut self) -> Result<(), LinkError> {
        let (own, shared) = self.inner.memory();
        Ok(self.tab.hold_shared(own + self.carried_bytes, shared)?)
    }
}
