//! Counts a connection's buffers against the broker's memory, and notes its signs of life.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use holdline_protocol::codec::LinkError;
use holdline_protocol::link::Pumped;
use holdline_protocol::pipe::Pipe;

use crate::door::Guest;
use crate::limits::UNCOUNTED_BYTES;
use crate::memory::Tab;
use crate::statistics::Activity;

pub struct Upkeep {
    tab: Tab,
    activity: Arc<Activity>,
    /// What else the connection keeps.
    pub carried_bytes: usize,
}

impl Upkeep {
    pub fn new(guest: &Guest) -> Self {
        Self { tab: guest.payer.tab(), activity: guest.activity.clone(), carried_bytes: 0 }
    }

    /// A whole message has come. A client that only probes, and reads nothing, is getting nowhere.
    pub fn note_received(&mut self, pipe: &Pipe) {
        if pipe.unsent_bytes() == 0 {
            self.tab.note_progress();
        }
    }

    pub async fn pump(&mut self, pipe: &mut Pipe, listen: bool) -> Result<Pumped, LinkError> {
        poll_fn(|context| {
            let pumped = pipe.poll_pump(context, listen)?;
            if pumped == Poll::Ready(Pumped::Drained) && !pipe.has_partial_frame() {
                self.tab.note_progress();
            } else if pumped == Poll::Ready(Pumped::Heard) {
                self.activity.note_heard();
            }
            self.count(pipe)?;
            pumped.map(Ok)
        })
        .await
    }

    /// Writes the last words and closes, unless the client is dismissed and that would keep memory.
    pub async fn close(&mut self, pipe: &mut Pipe) {
        if self.count(pipe).is_err() {
            if pipe.unsent_bytes() > UNCOUNTED_BYTES {
                return;
            }
            let _ = self.tab.hold(0);
        }
        pipe.close().await;
    }

    /// Each pump does this. So must a loop that may queue much between two.
    pub fn count(&mut self, pipe: &Pipe) -> Result<(), LinkError> {
        let (own, shared) = pipe.memory();
        Ok(self.tab.hold_shared(own + self.carried_bytes, shared)?)
    }
}
