//! What one connection is, and what it is doing.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use holdline_protocol::frame::{Claim, Delay};
use holdline_protocol::limits::MAX_NAME_BYTES;
use holdline_protocol::report::{Client, Connection};
use tokio::time::Instant;

use super::Totals;

/// Enough to tell one subscriber from another.
const SHOWN_FILTERS: usize = 3;

pub struct Activity {
    pub totals: Arc<Totals>,
    peer: Option<SocketAddr>,
    since: Instant,
    /// After `since`.
    heard_millis: AtomicU64,
    events: AtomicU64,
    /// Where a subscriber is reading, or zero while it waits for new events.
    reading_at: AtomicU64,
    is_standing_by: AtomicBool,
    /// Why a batch is waiting.
    pub held_up_by: Mutex<Option<Delay>>,
    /// From when it takes a role until it ends.
    pub part: Mutex<Option<Part>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Publisher,
    Subscriber,
    Member,
    Supervisor,
    /// A subscriber or a member, while another holds its name.
    Standby,
}

/// What a client has said of itself.
pub struct Part {
    pub role: Role,
    pub label: Box<str>,
    pub transport: &'static str,
    /// Over HTTP there is neither.
    pub claim: Option<Claim>,
    pub lease: Option<Duration>,
    pub name: Option<Box<str>>,
    pub filters: Box<[Box<str>]>,
}

impl Role {
    pub const WORDS: [&str; 5] = ["publisher", "subscriber", "member", "supervisor", "standby"];
}

impl Part {
    pub fn new(role: Role, label: &str, transport: &'static str) -> Self {
        Self {
            role,
            label: shorten(label),
            transport,
            claim: None,
            lease: None,
            name: None,
            filters: Box::default(),
        }
    }

    pub fn subscribing<'a>(
        self,
        name: Option<&str>,
        filters: impl Iterator<Item = &'a str>,
    ) -> Self {
        Self {
            name: name.map(shorten),
            filters: filters.take(SHOWN_FILTERS).map(shorten).collect(),
            ..self
        }
    }
}

fn shorten(text: &str) -> Box<str> {
    text[..text.floor_char_boundary(MAX_NAME_BYTES)].into()
}

impl Activity {
    pub fn new(totals: Arc<Totals>, peer: Option<SocketAddr>) -> Self {
        Self {
            totals,
            peer,
            since: Instant::now(),
            heard_millis: 0.into(),
            events: 0.into(),
            reading_at: 0.into(),
            is_standing_by: false.into(),
            held_up_by: Mutex::default(),
            part: Mutex::default(),
        }
    }

    /// For a reader inside the broker, whose events count only once a client is sent them.
    pub fn uncounted() -> Arc<Self> {
        Self::new(Arc::default(), None).into()
    }

    pub fn note_heard(&self) {
        self.heard_millis.store(self.connected_millis(), Relaxed);
    }

    pub fn note_published(&self, events: u32) {
        self.events.fetch_add(events.into(), Relaxed);
    }

    pub fn note_delivered(&self, events: u64) {
        if events > 0 {
            self.events.fetch_add(events, Relaxed);
            self.totals.delivered_events.add(events);
        }
    }

    pub fn note_reading_at(&self, seq: Option<u64>) {
        self.reading_at.store(seq.unwrap_or(0), Relaxed);
    }

    pub fn note_standing_by(&self, is_standing_by: bool) {
        self.is_standing_by.store(is_standing_by, Relaxed);
    }

    /// For a client that is a publisher until it subscribes to something.
    pub fn note_filters<'a>(&self, filters: impl Iterator<Item = &'a str>) {
        if let Some(part) = &mut *self.part.lock().unwrap() {
            part.filters = filters.take(SHOWN_FILTERS).map(shorten).collect();
            part.role = if part.filters.is_empty() { Role::Publisher } else { Role::Subscriber };
        }
    }

    pub fn reading_at(&self) -> Option<u64> {
        Some(self.reading_at.load(Relaxed)).filter(|seq| *seq > 0)
    }

    pub fn role(&self) -> Option<Role> {
        self.part.lock().unwrap().as_ref().map(|part| part.role)
    }

    pub fn client(&self, part: &Part, user: Option<&str>) -> Client {
        let role = if self.is_standing_by.load(Relaxed) { Role::Standby } else { part.role };
        Client {
            label: part.label.to_string(),
            role: Role::WORDS[role as usize].into(),
            user: user.map(str::to_owned),
            address: self.peer.map(|peer| peer.to_string()),
            transport: part.transport.into(),
            name: part.name.as_deref().map(str::to_owned),
            filters: part.filters.iter().map(|filter| filter.to_string()).collect(),
            reconnects: part.claim.map(|claim| claim.connection.saturating_sub(1)),
            lease_ms: part.lease.map(|lease| lease.as_millis() as u64),
        }
    }

    /// If it has a role. How far it is behind takes a look at the log.
    pub fn report(&self, user: Option<&str>) -> Option<Connection> {
        let (client, connected_ms) =
            (self.client(self.part.lock().unwrap().as_ref()?, user), self.connected_millis());
        let waiting = self.held_up_by.lock().unwrap().as_ref().map(Delay::to_string);
        Some(Connection {
            client,
            connected_ms,
            silent_ms: connected_ms.saturating_sub(self.heard_millis.load(Relaxed)),
            events: self.events.load(Relaxed),
            behind_ms: None,
            waiting,
        })
    }

    fn connected_millis(&self) -> u64 {
        self.since.elapsed().as_millis() as u64
    }
}
