//! The one encoding of events, for wire, disk and delivery.
//!
//! ```text
//! batch  = events_length:u32 event+ topic+
//! event  = head:varint                     topic index * 8, plus the flags below
//!          [skip:varint]                   flag 4: offsets left out before this event
//!          [time:zigzag varint]            flag 1: milliseconds since the event before, or 1970
//!          [length:varint metadata]        flag 2
//!          length:varint payload
//! topic  = length:varint UTF-8
//! ```
//!
//! Events hold offsets, not `seq`s, so the broker stores and delivers the publisher's own bytes.
//! A 128-byte event costs three bytes more.

mod builder;
mod metadata;
mod part;
mod topic_table;
mod varint;

use std::ops::Range;

use bytes::Bytes;

pub use self::builder::{BatchBuilder, Draft};
pub use self::metadata::{Field, FieldKinds, Metadata, MetadataBuilder, Mqtt, Request};
pub use self::part::Directory;
use self::topic_table::TopicTable;
use crate::error::{ErrorCode, ProtocolError};
use crate::limits::{
    ADDED_METADATA_BYTES, MAX_BATCH_EVENTS, MAX_METADATA_BYTES, MAX_PAYLOAD_BYTES,
};
use crate::topic::Topic;

const HEADER_BYTES: usize = 4;
const HAS_TIME: u64 = 1;
const HAS_METADATA: u64 = 2;
const HAS_SKIP: u64 = 4;
const FLAG_BITS: u32 = 3;

/// One or more events, encoded and known to be well formed.
#[derive(Clone, Debug)]
pub struct Batch {
    bytes: Bytes,
    events_end: usize,
    topics: TopicTable,
    count: u32,
    span: u32,
    fields: FieldKinds,
}

/// Where one event lies in its batch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slot {
    /// The event's place among those that the publisher put in the batch.
    pub offset: u32,
    /// Its topic's index in the batch.
    pub topic: u32,
    /// The publisher's time, in milliseconds since 1970.
    pub time: u64,
    metadata: Range<u32>,
    payload: Range<u32>,
}

impl Slot {
    /// About what the event takes in its batch.
    pub fn bytes(&self) -> usize {
        self.metadata.len() + self.payload.len() + 3
    }
}

/// A place between two events of a batch. The default is the start.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bookmark {
    consumed: u32,
    offset: u32,
    time: u64,
}

fn malformed(detail: &str) -> ProtocolError {
    ErrorCode::MALFORMED_BATCH.because(detail)
}

impl Batch {
    /// Checks every byte of an untrusted batch.
    pub fn parse(bytes: Bytes) -> Result<Self, ProtocolError> {
        let events_end = bytes
            .first_chunk()
            .and_then(|length| (u32::from_le_bytes(*length) as usize).checked_add(HEADER_BYTES))
            .filter(|end| (HEADER_BYTES + 1..=bytes.len()).contains(end))
            .ok_or_else(|| malformed("it has no events, or is shorter than it says"))?;
        let topics = TopicTable::decode(&bytes[events_end..])?;
        let mut batch =
            Self { bytes, events_end, topics, count: 0, span: 0, fields: FieldKinds::default() };

        let mut bookmark = Bookmark::default();
        while HEADER_BYTES + (bookmark.consumed as usize) < events_end {
            let slot = batch
                .next_slot(&mut bookmark)
                .ok_or_else(|| malformed("an event is cut short, or there are too many"))?;
            if slot.topic >= batch.topics.len() {
                return Err(malformed("an event's topic is not in the table"));
            }
            check_size(slot.metadata.len(), slot.payload.len(), || batch.topic(&slot).as_str())?;
            if !slot.metadata.is_empty() {
                let (metadata, mut fields) = (batch.metadata(&slot), batch.fields);
                metadata.check().ok_or_else(|| malformed("an event's metadata is malformed"))?;
                fields.note(metadata);
                batch.fields = fields;
            }
            batch.count += 1;
        }
        batch.span = bookmark.offset;
        Ok(batch)
    }

    /// The encoded batch.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// About the memory that it holds: its bytes, and its topics decoded.
    pub fn memory_bytes(&self) -> usize {
        self.bytes.len() + self.topics.encoded_bytes() + 2 * self.topics.len() as usize
    }

    /// The number of events.
    pub fn count(&self) -> u32 {
        self.count
    }

    /// One more than the last event's offset. It exceeds the count if events were left out.
    pub fn span(&self) -> u32 {
        self.span
    }

    /// The kinds of metadata that its events have.
    #[inline]
    pub fn fields(&self) -> FieldKinds {
        self.fields
    }

    /// Whether an event of this batch has expired by `now`, on its publisher's clock.
    pub fn has_expired(&self, slot: &Slot, now: u64) -> bool {
        self.metadata(slot).time_to_live().is_some_and(|life| slot.time.saturating_add(life) <= now)
    }

    /// The topics, in the order of their indexes.
    pub fn topics(&self) -> impl ExactSizeIterator<Item = Topic<'_>> {
        (0..self.topics.len()).map(|index| self.topics.get(index))
    }

    /// The topic with this index.
    #[inline]
    pub fn topic_at(&self, index: u32) -> Topic<'_> {
        self.topics.get(index)
    }

    /// The events, in order.
    pub fn slots(&self) -> impl Iterator<Item = Slot> {
        let mut bookmark = Bookmark::default();
        std::iter::from_fn(move || self.next_slot(&mut bookmark))
    }

    /// The event after `bookmark`, which moves past it.
    #[inline(always)]
    pub fn next_slot(&self, bookmark: &mut Bookmark) -> Option<Slot> {
        let mut rest =
            self.bytes.get(HEADER_BYTES + bookmark.consumed as usize..self.events_end)?;
        let take_range = |rest: &mut &[u8]| {
            let length = varint::take_bytes(rest)?.len();
            let end = self.events_end - rest.len();
            Some((end - length) as u32..end as u32)
        };

        let head = varint::take(&mut rest)?;
        let (mut offset, mut time) = (bookmark.offset, bookmark.time);
        if head & HAS_SKIP != 0 {
            offset = offset.checked_add(varint::take(&mut rest)?.try_into().ok()?)?;
        }
        if head & HAS_TIME != 0 {
            time = time.wrapping_add(varint::unzigzag(varint::take(&mut rest)?));
        }
        let metadata = if head & HAS_METADATA != 0 { take_range(&mut rest)? } else { 0..0 };
        let payload = take_range(&mut rest)?;
        let topic = (head >> FLAG_BITS).try_into().ok()?;
        if offset >= MAX_BATCH_EVENTS {
            return None;
        }
        *bookmark =
            Bookmark { consumed: payload.end - HEADER_BYTES as u32, offset: offset + 1, time };
        Some(Slot { offset, topic, time, metadata, payload })
    }

    /// The topic of an event of this batch.
    #[inline]
    pub fn topic(&self, slot: &Slot) -> Topic<'_> {
        self.topics.get(slot.topic)
    }

    /// The metadata of an event of this batch.
    #[inline]
    pub fn metadata(&self, slot: &Slot) -> Metadata<'_> {
        Metadata(&self.bytes[slot.metadata.start as usize..slot.metadata.end as usize])
    }

    /// The payload of an event of this batch.
    #[inline]
    pub fn payload(&self, slot: &Slot) -> &[u8] {
        &self.bytes[slot.payload.start as usize..slot.payload.end as usize]
    }
}

#[inline]
fn check_size<'a>(
    metadata_bytes: usize,
    payload_bytes: usize,
    topic: impl FnOnce() -> &'a str,
) -> Result<(), ProtocolError> {
    #[cold]
    fn too_large(part: &str, bytes: usize, limit: usize) -> ProtocolError {
        ErrorCode::EVENT_TOO_LARGE
            .because(format_args!("its {part} {bytes} bytes, and the limit is {limit}"))
    }
    if payload_bytes > MAX_PAYLOAD_BYTES {
        Err(too_large("payload takes", payload_bytes, MAX_PAYLOAD_BYTES))
    } else if metadata_bytes > MAX_METADATA_BYTES
        && (metadata_bytes > MAX_METADATA_BYTES + ADDED_METADATA_BYTES
            || !Topic(topic()).is_reserved())
    {
        Err(too_large("key and headers take", metadata_bytes, MAX_METADATA_BYTES))
    } else {
        Ok(())
    }
}
