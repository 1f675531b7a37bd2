//! A batch on its way to a client, one event at a time.

use bytestring::ByteString;
use holdline_protocol::batch::{Batch, Bookmark, Slot};
use holdline_protocol::error::ProtocolError;
use holdline_protocol::frame::Deliver;

use super::message::Traits;
use super::strict::fit;
use crate::delivery::Picked;

pub struct Parcel {
    pub batch: Batch,
    first_seq: u64,
    /// How far its publisher's clock is ahead of the broker's.
    skew: i64,
    /// The next event, and the place after it.
    next: Option<Slot>,
    bookmark: Bookmark,
    /// The last topic that was asked for, by its index.
    topic: Option<(u32, ByteString)>,
}

/// One event of a parcel.
pub struct Event<'a> {
    pub batch: &'a Batch,
    pub slot: Slot,
    pub seq: u64,
    pub topic: ByteString,
    pub traits: Traits,
    /// If it expires.
    pub millis_left: Option<u64>,
}

impl Parcel {
    pub fn delivered(deliver: Deliver, now: impl FnOnce() -> u64) -> Result<Self, ProtocolError> {
        let skew = deliver.publisher_now.map_or(0, |theirs| theirs.wrapping_sub(now()) as i64);
        Ok(Self::new(Batch::parse(deliver.batch)?, deliver.first_seq, skew))
    }

    pub fn picked(Picked { first_seq, skew, batch, .. }: Picked) -> Self {
        Self::new(batch, first_seq, skew)
    }

    fn new(batch: Batch, first_seq: u64, skew: i64) -> Self {
        let mut bookmark = Bookmark::default();
        let next = batch.next_slot(&mut bookmark);
        Self { batch, first_seq, skew, next, bookmark, topic: None }
    }

    pub fn next_seq(&self) -> Option<u64> {
        Some(self.first_seq + u64::from(self.next.as_ref()?.offset))
    }

    /// The next event. It stays that until [`advance`](Self::advance).
    #[inline]
    pub fn peek(&mut self, now: u64) -> Option<Event<'_>> {
        let (slot, batch) = (self.next.clone()?, &self.batch);
        self.topic.take_if(|(index, _)| *index != slot.topic);
        let (_, topic) =
            self.topic.get_or_insert_with(|| (slot.topic, fit(batch.topic(&slot).as_str())));
        let (traits, now) = (Traits::of(batch.metadata(&slot)), now.wrapping_add_signed(self.skew));
        let millis_left =
            traits.time_to_live.map(|life| slot.time.saturating_add(life).saturating_sub(now));
        let (seq, topic) = (self.first_seq + u64::from(slot.offset), topic.clone());
        Some(Event { batch, slot, seq, topic, traits, millis_left })
    }

    #[inline]
    pub fn advance(&mut self) {
        self.next = self.batch.next_slot(&mut self.bookmark);
    }

    /// Makes the event with this `seq` the next, if it has that.
    pub fn turn_to(&mut self, seq: u64) -> bool {
        if !(self.first_seq..self.first_seq + u64::from(self.batch.span())).contains(&seq) {
            return false;
        }
        if self.next_seq().is_none_or(|next| next > seq) {
            self.bookmark = Bookmark::default();
            self.advance();
        }
        while self.next_seq().is_some_and(|next| next < seq) {
            self.advance();
        }
        self.next_seq() == Some(seq)
    }
}

impl Event<'_> {
    pub fn has_expired(&self) -> bool {
        self.millis_left == Some(0)
    }
}
