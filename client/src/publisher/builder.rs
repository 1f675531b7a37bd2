//! A publisher's settings.

use std::sync::{Arc, Mutex};

use super::driver::Driver;
use super::queue::Queue;
use super::{Handle, Locked, Publisher, Shared};
use crate::deadline::Deadline;
use crate::{Builder, Error};

/// Enough to ride out minutes of a typical service's events, and little beside its own memory.
const DEFAULT_BUFFER_BYTES: usize = 64 * 1024 * 1024;

/// A [`Publisher`]'s settings.
pub type PublisherBuilder = Builder<PublisherSettings>;

#[derive(Clone)]
pub struct PublisherSettings {
    buffer_bytes: usize,
}

impl Default for PublisherSettings {
    fn default() -> Self {
        Self { buffer_bytes: DEFAULT_BUFFER_BYTES }
    }
}

impl PublisherBuilder {
    /// The memory for unconfirmed events, past which publishing waits: 64 MiB by default.
    pub fn buffer(mut self, bytes: usize) -> Self {
        self.role.buffer_bytes = bytes;
        self
    }

    /// Starts the publisher, and waits until a broker has registered it.
    ///
    /// Cancel safe: the publisher is dropped.
    pub async fn connect(self) -> Result<Publisher, Error> {
        let publisher = self.start()?;
        publisher.handle.state.connected(Deadline::after(publisher.timeout)).await?;
        Ok(publisher)
    }

    /// Starts the publisher without waiting. Events gather in its buffer until a broker answers.
    ///
    /// # Panics
    ///
    /// Outside a Tokio runtime.
    pub fn start(self) -> Result<Publisher, Error> {
        let (connector, state) = self.connector()?;
        let queue = Queue::new(self.role.buffer_bytes.max(1));
        let shared = Arc::new(Shared {
            locked: Mutex::new(Locked { queue, is_closed: false, has_stopped: false }),
            has_news: Default::default(),
            has_settled: Default::default(),
            stop: Default::default(),
        });
        tokio::spawn(Driver::new(shared.clone(), connector).run());
        Ok(Publisher { handle: Arc::new(Handle { shared, state }), timeout: self.timeout })
    }
}
