//! An event as a subscriber receives it.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use holdline_protocol::batch::Metadata;
use holdline_protocol::json::{JsonEvent, JsonLetter};
use holdline_protocol::position::{Position, UnixMillis};
use serde::{Deserialize, Serialize, Serializer};

use super::card::{Card, Delivered};
use crate::Error;

/// A received event. It is a view into the batch that it came in, and keeps that batch in memory;
/// copy out what you store for long.
///
/// Under a name, an event that is dropped without [`ack`](Self::ack) comes again, before any later
/// one; or in a group, before any later one with its key.
pub struct Event {
    pub(super) card: Card,
    /// Its tenure's count of hangs when it was handed out.
    hangs_before: u32,
    /// Whether this value has yet to say what became of the event.
    pub(super) is_owed: AtomicBool,
}

impl Event {
    #[inline]
    pub(super) fn hand_out(card: Card) -> Self {
        let duty = card.delivered.duty.as_ref();
        let hangs_before = duty.map_or(0, |duty| duty.tenure.hangs.load(Ordering::Relaxed));
        Self { is_owed: duty.is_some().into(), hangs_before, card }
    }

    /// The events of a batch that no subscriber is to acknowledge.
    pub(crate) fn all_of(delivered: Delivered) -> Vec<Self> {
        let delivered = Arc::new(delivered);
        let card = |slot| Card { delivered: delivered.clone(), slot, before: None };
        delivered.batch.slots().map(card).map(Self::hand_out).collect()
    }

    /// A copy that can neither acknowledge the event nor make it come again.
    #[inline]
    pub(crate) fn view(&self) -> Self {
        Self { card: self.card.clone(), hangs_before: self.hangs_before, is_owed: false.into() }
    }

    pub(crate) fn as_json_letter(&self) -> JsonLetter<'_> {
        let Card { delivered, slot, .. } = &self.card;
        JsonLetter::new(&delivered.batch, slot, self.seq(), delivered.stored_at)
    }

    fn metadata(&self) -> Metadata<'_> {
        self.card.delivered.batch.metadata(&self.card.slot)
    }

    /// The topic.
    #[inline]
    pub fn topic(&self) -> &str {
        self.card.delivered.batch.topic(&self.card.slot).as_str()
    }

    /// The payload, as it was published.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        self.card.delivered.batch.payload(&self.card.slot)
    }

    /// The payload, owned and not copied.
    pub fn payload_bytes(&self) -> Bytes {
        self.card.delivered.batch.bytes().slice_ref(self.payload())
    }

    /// The payload, read as JSON.
    pub fn json<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Error> {
        serde_json::from_slice(self.payload()).map_err(Error::Json)
    }

    /// The key, if the publisher gave one.
    pub fn key(&self) -> Option<&str> {
        self.metadata().key()
    }

    /// The headers, in the publisher's order.
    pub fn headers(&self) -> impl Iterator<Item = (&str, &str)> {
        self.metadata().headers()
    }

    /// The value of the first header with exactly this name.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers().find(|(other, _)| *other == name).map(|(_, value)| value)
    }

    /// The event's place in the broker's log. It only grows, and may skip numbers.
    #[inline]
    pub fn seq(&self) -> u64 {
        self.card.seq()
    }

    /// Where a later subscriber can [start](crate::SubscriberBuilder::from) to get what follows.
    pub fn position(&self) -> Position {
        Position { epoch: self.card.delivered.epoch, seq: self.seq() }
    }

    /// When the publisher took it, by the publisher's clock, to the millisecond.
    pub fn published_at(&self) -> SystemTime {
        UnixMillis(self.card.slot.time).into()
    }

    /// When the broker stored it, by the broker's clock, to the millisecond.
    pub fn stored_at(&self) -> SystemTime {
        UnixMillis(self.card.delivered.stored_at).into()
    }

    /// Whether this event may have been seen before: by an earlier holder of the name, by this
    /// subscriber before it was dropped, or under another `seq`, if its publisher had to resend it
    /// to a broker that no longer knew that publisher.
    pub fn is_possible_repeat(&self) -> bool {
        self.card.before.is_some() || self.seq() <= self.card.delivered.repeats_through
    }

    /// One more than the times that it has failed. The count begins again if a name's only holder
    /// restarts, or if a group's broker does.
    pub fn attempt(&self) -> u32 {
        self.card.before.map_or(0, |tries| tries.failures).saturating_add(1)
    }

    /// Under a name, a number that is higher than any that was given with this event or its key to
    /// someone who has lost it. Store it with your side effects, and refuse a lower one.
    pub fn fencing_token(&self) -> u64 {
        let Some(duty) = &self.card.delivered.duty else { return 0 };
        duty.fencing_token.saturating_add(self.hangs_before.into())
    }

    /// Whether it has been taken from this subscriber, so that acknowledging it is in vain: its
    /// lease or its connection has ended, or the name has moved on without it.
    pub fn is_revoked(&self) -> bool {
        self.card.is_void()
    }

    /// If it is a [request](crate::Requester), the topic on which to publish the reply.
    pub fn reply_to(&self) -> Option<&str> {
        self.metadata().request().map(|request| request.reply_to)
    }

    /// Whether it was published as its topic's last value. An empty one cleared that value.
    pub fn is_retained(&self) -> bool {
        self.metadata().is_retained()
    }

    /// The idempotency key, if the publisher gave one.
    pub fn idempotency_key(&self) -> Option<&str> {
        self.metadata().idempotency_key()
    }

    /// How long after it was published it expires, if it does.
    pub fn expires_after(&self) -> Option<Duration> {
        self.metadata().time_to_live().map(Duration::from_millis)
    }
}

/// In the form of `holdline sub --json`.
impl Serialize for Event {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Card { delivered, slot, .. } = &self.card;
        JsonEvent::new(
            &delivered.batch,
            slot,
            self.position(),
            delivered.stored_at,
            self.is_possible_repeat(),
        )
        .serialize(serializer)
    }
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
