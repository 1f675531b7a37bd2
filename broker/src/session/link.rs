//! A link whose buffers count against the broker's memory.

use std::future::poll_fn;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::task::Poll;

use holdline_protocol::codec::LinkError;
use holdline_protocol::frame::{BrokerFrame, ClientFrame};
use holdline_protocol::link::{Pumped, Transport};
use holdline_protocol::meter::Meter;

use crate::memory::Tab;

type Inner = holdline_protocol::link::Link<ClientFrame, BrokerFrame>;

pub(super) struct Link {
    inner: Inner,
    tab: Tab,
    /// What else the session keeps for as long as it lasts.
    pub carried_bytes: usize,
}

impl Link {
    pub fn new(transport: Box<dyn Transport>, meter: Arc<Meter>, tab: Tab) -> Self {
        Self { inner: Inner::layered(transport, meter), tab, carried_bytes: 0 }
    }

    pub fn try_receive(&mut self) -> Result<Option<ClientFrame>, LinkError> {
        let frame = self.inner.try_receive()?;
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
            }
            self.count()?;
            pumped.map(Ok)
        })
        .await
    }

    pub async fn receive(&mut self) -> Result<ClientFrame, LinkError> {
        loop {
            if let Some(frame) = self.try_receive()? {
                return Ok(frame);
            }
            self.pump(true).await?;
        }
    }

    pub async fn close(&mut self) {
        if self.count().is_ok() {
            self.inner.close().await;
        }
    }

    /// For one that may be dismissed already.
    pub async fn close_uncounted(&mut self) {
        self.inner.close().await;
    }

    fn count(&mut self) -> Result<(), LinkError> {
        let (own, shared) = self.inner.memory();
        Ok(self.tab.hold_shared(own + self.carried_bytes, shared)?)
    }
}

impl Deref for Link {
    type Target = Inner;

    fn deref(&self) -> &Inner {
        &self.inner
    }
}

impl DerefMut for Link {
    fn deref_mut(&mut self) -> &mut Inner {
        &mut self.inner
    }
}
