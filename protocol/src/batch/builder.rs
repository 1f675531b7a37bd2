//! Packing events into a batch.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

use super::topic_table::TopicTable;
use super::{
    Batch, FLAG_BITS, FieldKinds, HAS_METADATA, HAS_SKIP, HAS_TIME, HEADER_BYTES, Metadata, varint,
};
use crate::error::{ErrorCode, ProtocolError};
use crate::limits::{MAX_BATCH_EVENTS, TARGET_BATCH_BYTES};
use crate::topic::Topic;

/// More than an event's head, time and lengths take, with its topic's length.
pub(super) const EVENT_OVERHEAD_BYTES: usize = 32;

/// An event to be packed.
#[derive(Clone, Copy, Debug)]
pub struct Draft<'a> {
    /// Its topic, not yet validated.
    pub topic: &'a str,
    /// Its optional parts.
    pub metadata: Metadata<'a>,
    /// Its payload.
    pub payload: &'a [u8],
}

impl Draft<'_> {
    /// Says why [`BatchBuilder::push`] would refuse this event, if it would.
    pub fn check(&self) -> Result<(), ProtocolError> {
        super::check_size(self.metadata.0.len(), self.payload.len(), || self.topic)?;
        check_topic(self.topic).map(drop)
    }

    #[inline]
    fn most_bytes(&self) -> usize {
        self.topic.len() + self.metadata.0.len() + self.payload.len() + EVENT_OVERHEAD_BYTES
    }
}

fn check_topic(text: &str) -> Result<Topic<'_>, ProtocolError> {
    Topic::new(text).map_err(|error| ErrorCode::INVALID_TOPIC.because(error))
}

/// Packs events into one batch after another.
#[derive(Debug, Default)]
pub struct BatchBuilder {
    writer: Writer,
    topics: TopicTable,
    topic_indexes: HashTable<u32>,
    hasher: DefaultHashBuilder,
    last_topic: Option<u32>,
    /// The size of the batch before, which the next one is likely to share.
    expected_bytes: usize,
}

impl BatchBuilder {
    /// The number of events so far.
    #[inline]
    pub fn count(&self) -> u32 {
        self.writer.count
    }

    /// About the encoded size so far.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.writer.bytes.len() + self.topics.encoded_bytes()
    }

    /// Whether `event` belongs in this batch, and not in the next. An empty batch takes any.
    #[inline]
    pub fn has_room_for(&self, event: &Draft<'_>) -> bool {
        self.count() == 0
            || (self.count() < MAX_BATCH_EVENTS
                && self.bytes() + event.most_bytes() <= TARGET_BATCH_BYTES)
    }

    /// Adds an event for which there is room, and returns its offset. An error changes nothing.
    #[inline]
    pub fn push(&mut self, event: &Draft<'_>, time: u64) -> Result<u32, ProtocolError> {
        super::check_size(event.metadata.0.len(), event.payload.len(), || event.topic)?;
        let topic = match self.last_topic {
            Some(last) if self.topics.get(last).as_str() == event.topic => last,
            _ => self.index_of(event.topic)?,
        };
        self.last_topic = Some(topic);
        let offset = self.count();
        if offset == 0 {
            self.writer.bytes.reserve_exact(self.expected_bytes.max(event.most_bytes()));
        }
        self.writer.push(offset, topic, time, event.metadata, event.payload);
        Ok(offset)
    }

    /// Takes the batch, if it has any events, and starts the next.
    pub fn finish(&mut self) -> Option<Batch> {
        self.expected_bytes = self.bytes().next_power_of_two().min(TARGET_BATCH_BYTES);
        self.topic_indexes.clear();
        self.last_topic = None;
        let events_end = self.writer.end_events()?;
        let Writer { mut bytes, count, span, fields, .. } = std::mem::take(&mut self.writer);
        let topics = std::mem::take(&mut self.topics);
        bytes.reserve_exact(topics.encoded_bytes());
        topics.encode(&mut bytes);
        // Queues count a batch by its length, so it must not hold much more than that.
        if bytes.capacity() > bytes.len() + bytes.len() / 4 + 64 {
            bytes.shrink_to_fit();
        }
        Some(Batch { bytes: bytes.into(), events_end, topics, count, span, fields })
    }

    fn index_of(&mut self, text: &str) -> Result<u32, ProtocolError> {
        let topics = &mut self.topics;
        let hash = self.hasher.hash_one(text);
        let is_same = |index: &u32| topics.get(*index).as_str() == text;
        if let Some(index) = self.topic_indexes.find(hash, is_same) {
            return Ok(*index);
        }
        let index = topics.push(check_topic(text)?);
        self.topic_indexes
            .insert_unique(hash, index, |index| self.hasher.hash_one(topics.get(*index).as_str()));
        Ok(index)
    }
}

/// Encodes events that are known to be valid.
#[derive(Debug, Default)]
pub(super) struct Writer {
    pub(super) bytes: Vec<u8>,
    count: u32,
    span: u32,
    time: u64,
    fields: FieldKinds,
}

impl Writer {
    #[inline]
    pub(super) fn push(
        &mut self,
        offset: u32,
        topic: u32,
        time: u64,
        metadata: Metadata<'_>,
        payload: &[u8],
    ) {
        let out = &mut self.bytes;
        if self.count == 0 {
            out.extend_from_slice(&[0; HEADER_BYTES]);
        }
        let flag = |is_set: bool, flag: u64| if is_set { flag } else { 0 };
        let head = u64::from(topic) << FLAG_BITS
            | flag(offset != self.span, HAS_SKIP)
            | flag(time != self.time, HAS_TIME)
            | flag(!metadata.0.is_empty(), HAS_METADATA);
        varint::put(out, head);
        if head & HAS_SKIP != 0 {
            varint::put(out, u64::from(offset - self.span));
        }
        if head & HAS_TIME != 0 {
            varint::put(out, varint::zigzag(time.wrapping_sub(self.time)));
        }
        if head & HAS_METADATA != 0 {
            varint::put_bytes(out, metadata.0);
            self.fields.note(metadata);
        }
        varint::put_bytes(out, payload);
        self.count += 1;
        self.span = offset + 1;
        self.time = time;
    }

    /// Fills in the header, after which the topics may follow. `None` if there are no events.
    pub(super) fn end_events(&mut self) -> Option<usize> {
        let events_end = self.bytes.len();
        let header = self.bytes.first_chunk_mut()?;
        *header = ((events_end - HEADER_BYTES) as u32).to_le_bytes();
        Some(events_end)
    }
}
