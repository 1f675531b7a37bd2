//! An event as a subscriber receives it.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use holdline_protocol::batch::{Batch, Slot};
use holdline_protocol::position::{Epoch, Position};
use serde::Deserialize;
use tokio::time::Instant;

use super::acks::Ticket;
use super::returned::ReturnSlot;
use crate::Error;

/// A delivered batch, which its events share.
pub(super) struct Delivered {
    pub batch: Batch,
    pub epoch: Epoch,
    pub first_seq: u64,
    pub stored_at: u64,
    /// Its events up to this `seq` may have been seen before.
    pub repeats_through: u64,
    /// What the publisher's clock said at a moment, if any of its events can expire.
    pub publisher_clock: Option<(u64, Instant)>,
    /// How many changes of filters the broker had applied when it sent this.
    pub filter_changes: u64,
    /// Under a name.
    pub owed: Option<(Arc<Ticket>, ReturnSlot)>,
}

impl Delivered {
    #[inline]
    pub fn seq_of(&self, slot: &Slot) -> u64 {
        self.first_seq + u64::from(slot.offset)
    }

    #[inline]
    pub fn ack(&self, slot: &Slot) {
        if let Some((ticket, _)) = &self.owed {
            ticket.ack(slot.offset);
        }
    }

    #[inline]
    pub fn poll_certain(&self, context: &mut Context<'_>) -> Poll<()> {
        self.owed.as_ref().map_or(Poll::Ready(()), |(ticket, _)| ticket.poll_certain(context))
    }

    #[inline]
    pub fn is_void(&self) -> bool {
        self.owed.as_ref().is_some_and(|(ticket, _)| ticket.is_void())
    }

    #[inline]
    pub fn has_expired(&self, slot: &Slot) -> bool {
        self.publisher_clock.is_some_and(|(then, at)| {
            self.batch.has_expired(slot, then.saturating_add(at.elapsed().as_millis() as u64))
        })
    }
}

/// A received event. It is a view into the batch that it came in, and keeps that batch in memory;
/// copy out what you store for long.
///
/// Under a name, an event that is dropped without [`ack`](Self::ack) comes again, before any later
/// one.
pub struct Event {
    pub(super) delivered: Arc<Delivered>,
    pub(super) slot: Slot,
    /// How often it has been handed out, this time included.
    pub(super) attempts: u32,
}

impl Drop for Event {
    #[inline]
    fn drop(&mut self) {
        if let Some((ticket, returns)) = &self.delivered.owed
            && ticket.is_owed(self.slot.offset)
        {
            returns.put(self.delivered.clone(), self.slot.clone(), self.attempts);
        }
    }
}

impl Event {
    /// Says that the event has been dealt with, so that a named subscription need not keep it.
    /// Events may be acknowledged in any order, from any thread. The broker hears within about 100
    /// ms, or at [`close`](crate::Subscriber::close). Without a name there is nothing to tell it.
    #[inline]
    pub fn ack(&self) {
        self.delivered.ack(&self.slot);
    }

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
        self.delivered.seq_of(&self.slot)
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

    /// Whether this event may have been seen before: by an earlier holder of the name, by this
    /// subscriber before it was dropped, or under another `seq`, if its publisher had to resend it
    /// to a broker that no longer knew that publisher.
    pub fn is_possible_repeat(&self) -> bool {
        self.attempts > 1 || self.seq() <= self.delivered.repeats_through
    }

    /// Whether it was published as its topic's last value. An empty one cleared that value.
    pub fn is_retained(&self) -> bool {
        self.delivered.batch.metadata(&self.slot).is_retained()
    }

    /// The idempotency key, if the publisher gave one.
    pub fn idempotency_key(&self) -> Option<&str> {
        self.delivered.batch.metadata(&self.slot).idempotency_key()
    }

    /// How long after it was published it expires, if it does.
    pub fn expires_after(&self) -> Option<Duration> {
        self.delivered.batch.metadata(&self.slot).time_to_live().map(Duration::from_millis)
    }
}

/// A peer may send any number. Times are held to the year 9999, which every system and format
/// takes.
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
