//! A publisher's settings.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use holdline_journal::storage::{Storage, run_work};
use holdline_protocol::position::unix_millis;

use super::buffer::Buffer;
use super::driver::Driver;
use super::shared::{Locked, Shared};
use super::window::{Label, Window};
use super::{Handle, Publisher};
use crate::connection::Preference;
use crate::deadline::Deadline;
use crate::outbox::{self, Place, Store};
use crate::{Builder, Error};

/// Enough to ride out minutes of a typical service's events, and little beside its own memory.
const DEFAULT_BUFFER_BYTES: usize = 64 * 1024 * 1024;

/// Before an outbox, the buffer only has to fill one write while another is synced.
const OUTBOX_BUFFER_BYTES: usize = 4 * 1024 * 1024;

/// A [`Publisher`]'s settings.
pub type PublisherBuilder = Builder<PublisherSettings>;

#[derive(Clone)]
pub struct PublisherSettings {
    buffer_bytes: Option<usize>,
    outbox: Option<Place>,
    outbox_bytes: u64,
    clock: fn() -> SystemTime,
}

impl Default for PublisherSettings {
    fn default() -> Self {
        Self {
            buffer_bytes: None,
            outbox: None,
            outbox_bytes: outbox::DEFAULT_BYTES,
            clock: SystemTime::now,
        }
    }
}

impl PublisherSettings {
    fn open_outbox(&self) -> Result<Option<Store>, Error> {
        self.outbox.as_ref().map(|place| Store::open(place.lock()?, self.outbox_bytes)).transpose()
    }
}

impl PublisherBuilder {
    /// The memory for events on their way, past which publishing waits: 64 MiB by default, or 4 MiB
    /// with an outbox.
    pub fn buffer(mut self, bytes: usize) -> Self {
        self.role.buffer_bytes = Some(bytes);
        self
    }

    /// Keeps events in `directory` until the broker has them, so that they outlive this process.
    /// `publish` then returns once an event is on the local disk, and `connect` at once. What an
    /// earlier run left there is sent first. One publisher at a time may use a directory.
    pub fn outbox(mut self, directory: impl Into<PathBuf>) -> Self {
        self.role.outbox = Some(Place::Directory(directory.into()));
        self
    }

    /// Like [`outbox`](Self::outbox), on storage of your own, such as a disk that fails on demand.
    pub fn outbox_storage(mut self, storage: Arc<dyn Storage>) -> Self {
        self.role.outbox = Some(Place::Given(storage));
        self
    }

    /// The outbox's size, past which publishing waits: 1 GiB by default, and at least 1 MiB.
    pub fn outbox_limit(mut self, bytes: u64) -> Self {
        self.role.outbox_bytes = bytes;
        self
    }

    /// Reads the events' time from `clock`, as a simulation needs.
    pub fn clock(mut self, clock: fn() -> SystemTime) -> Self {
        self.role.clock = clock;
        self
    }

    /// Starts the publisher. Unless it has an outbox, this waits until a broker has registered it.
    ///
    /// Cancel safe: the publisher is dropped.
    pub async fn connect(self) -> Result<Publisher, Error> {
        let settings = self.role.clone();
        let is_blocking = settings.outbox.as_ref().is_some_and(Place::is_blocking);
        let store = run_work(is_blocking, move || settings.open_outbox()).await?;
        let publisher = self.start_with(store)?;
        if publisher.handle.outbox.is_none() {
            publisher.handle.state.connected(Deadline::after(publisher.timeout)).await?;
        }
        Ok(publisher)
    }

    /// Starts the publisher without waiting for a broker. Events gather until one answers. It
    /// blocks while an outbox is opened.
    ///
    /// # Panics
    ///
    /// Outside a Tokio runtime.
    pub fn start(self) -> Result<Publisher, Error> {
        let store = self.role.open_outbox()?;
        self.start_with(store)
    }

    fn start_with(self, store: Option<Store>) -> Result<Publisher, Error> {
        let (mut connector, state) = self.connector()?;
        connector.preference = Preference::Leader;
        let PublisherSettings { buffer_bytes, clock, .. } = self.role;
        let (has_outbox, backlog) =
            (store.is_some(), store.as_ref().map_or(0, |store| store.status().events));
        let default_bytes = if has_outbox { OUTBOX_BUFFER_BYTES } else { DEFAULT_BUFFER_BYTES };
        let locked = Locked {
            buffer: Buffer::new(buffer_bytes.unwrap_or(default_bytes).max(1)),
            window: Window::new(Label::first(unix_millis(clock()))),
            taken: backlog,
            stored: backlog,
            answered: 0,
            unreported: store
                .as_ref()
                .filter(|store| store.found_damage)
                .map(|_| Error::OutboxDamaged),
            is_closed: false,
            has_stopped: false,
            outbox_failure: None,
        };
        let shared = Arc::new(Shared {
            locked: Mutex::new(locked),
            has_outbox,
            clock,
            for_driver: Default::default(),
            for_outbox: Default::default(),
            for_callers: Default::default(),
            stop: Default::default(),
            unbudgeted_bytes: 0.into(),
        });
        let outbox = store.map(|store| outbox::start(store, shared.clone()));
        if has_outbox {
            // A device behind a login page must go on storing its events.
            connector.outlast_strangers();
        }
        tokio::spawn(Driver { shared: shared.clone(), connector }.run());
        Ok(Publisher { handle: Arc::new(Handle { shared, state, outbox }), timeout: self.timeout })
    }
}
