//! An event as a subscriber receives it.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use holdline_protocol::batch::{Batch, Slot};
use holdline_protocol::position::{Epoch, Position};
use serde::Deserialize;

use crate::Error;

/// A delivered batch, which its events share.
pub(super) struct Delivered {
    pub batch: Batch,
    pub epoch: Epoch,
    pub first_seq: u64,
    pub stored_at: u64,
    pub possible_repeat: bool,
    /// How many changes of filters the broker had applied when it sent this.
    pub filter_changes: u64,
}

/// A received event. It is a view into the batch that it came in, so it is cheap to clone and
/// keeps that batch in memory; copy out what you store for long.
#[derive(Clone)]
pub struct Event {
    pub(super) delivered: Arc<Delivered>,
    pub(super) slot: Slot,
}

impl Event {
    /// The topic.
    #[inline]
    pub fn topic(&self) -> &str {
        self.delivered.batch.topic(&self.slot).as_str()
    }

    /// The payload, as it was published.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        self.delivered.batch.payload(&self.slot)
    }

    /// The payload, owned and not copied.
    pub fn payload_bytes(&self) -> Bytes {
        self.delivered.batch.bytes().slice_ref(self.payload())
    }

    /// The payload, read as JSON.
    pub fn json<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Error> {
        serde_json::from_slice(self.payload()).map_err(Error::Json)
    }

    /// The key, if the publisher gave one.
    pub fn key(&self) -> Option<&str> {
        self.delivered.batch.metadata(&self.slot).key()
    }

    /// The headers, in the publisher's order.
    pub fn headers(&self) -> impl Iterator<Item = (&str, &str)> {
        self.delivered.batch.metadata(&self.slot).headers()
    }

    /// The value of the first header with exactly this name.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers().find(|(other, _)| *other == name).map(|(_, value)| value)
    }

    /// The event's place in the broker's log. It only grows, and may skip numbers.
    #[inline]
    pub fn seq(&self) -> u64 {
        self.delivered.first_seq + u64::from(self.slot.offset)
    }

    /// Where a later subscriber can [start](crate::SubscriberBuilder::from) to get what follows.
    pub fn position(&self) -> Position {
        Position { epoch: self.delivered.epoch, seq: self.seq() }
    }

    /// When the publisher took it, by the publisher's clock, to the millisecond.
    pub fn published_at(&self) -> SystemTime {
        time(self.slot.time)
    }

    /// When the broker stored it, by the broker's clock, to the millisecond.
    pub fn stored_at(&self) -> SystemTime {
        time(self.delivered.stored_at)
    }

    /// Whether this event may have been delivered before, under another `seq`. That happens only
    /// if its publisher had to resend to a broker that no longer knew it.
    pub fn is_possible_repeat(&self) -> bool {
        self.delivered.possible_repeat
    }
}

/// A peer may send any number. Times are held to the year 9999, which every system and format takes.
fn time(millis: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_millis(millis.min(253_402_000_000_000))
}

impl fmt::Debug for Event {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("Event"))
            .field("seq", &self.seq())
            .field("topic", &self.topic())
            .field("key", &self.key())
            .field("payload", &self.payload_bytes())
            .finish_non_exhaustive()
    }
}
