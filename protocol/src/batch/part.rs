//! Finding some of a batch's events, and copying them out as a batch of their own.

use bytes::Bytes;

use super::builder::{EVENT_OVERHEAD_BYTES, Writer};
use super::{Batch, Bookmark, Slot, varint};

/// Neither an event's number nor a topic's, since a batch has fewer.
const NONE: u16 = u16::MAX;

/// Where each topic's events lie in one batch, so that finding a few does not read the rest.
#[derive(Debug)]
pub struct Directory {
    /// For each topic, the number of its last event.
    last: Vec<u16>,
    /// For each event, where it begins, and the number of the one before it with its topic.
    events: Vec<(Bookmark, u16)>,
}

impl Directory {
    /// Reads through `batch` once.
    pub fn of(batch: &Batch) -> Self {
        let mut last = vec![NONE; batch.topics.len() as usize];
        let mut events = Vec::with_capacity(batch.count as usize);
        let (mut before, mut after) = (Bookmark::default(), Bookmark::default());
        while let Some(slot) = batch.next_slot(&mut after) {
            let earlier = std::mem::replace(&mut last[slot.topic as usize], events.len() as u16);
            events.push((std::mem::replace(&mut before, after), earlier));
        }
        Self { last, events }
    }

    /// The memory that the directory of `batch` holds.
    pub fn bytes_for(batch: &Batch) -> usize {
        batch.count as usize * size_of::<(Bookmark, u16)>() + 2 * batch.topics.len() as usize
    }

    /// The events of one topic of the same batch, last first.
    pub fn slots_of(&self, batch: &Batch, topic: u32) -> impl Iterator<Item = Slot> {
        let mut next = self.last[topic as usize];
        std::iter::from_fn(move || {
            let (mut bookmark, earlier) = *self.events.get(usize::from(next))?;
            next = earlier;
            batch.next_slot(&mut bookmark)
        })
    }
}

impl Batch {
    /// A copy with only the events that `keep` wants; see [`encode_part`](Self::encode_part).
    pub fn select(&self, keep: impl FnMut(&Slot) -> bool) -> Option<Self> {
        let bytes = self.encode_part(&Vec::from_iter(self.slots().filter(keep)))?;
        Some(Self::parse(bytes).expect("a part of a sound batch is sound"))
    }

    /// These events, which must be in order, as a batch in which each has its old offset; `None` if
    /// there are none. It names no topic but theirs.
    pub fn encode_part(&self, slots: &[Slot]) -> Option<Bytes> {
        let mut writer = Writer::default();
        let most_bytes =
            |slot: &Slot| slot.bytes() + self.topic(slot).as_str().len() + EVENT_OVERHEAD_BYTES;
        let at_most = self.bytes.len() + EVENT_OVERHEAD_BYTES;
        writer.bytes.reserve_exact(slots.iter().map(most_bytes).sum::<usize>().min(at_most));
        let mut new_indexes = vec![NONE; self.topics.len() as usize];
        let mut topics = Vec::with_capacity(slots.len());
        for slot in slots {
            let index = &mut new_indexes[slot.topic as usize];
            if *index == NONE {
                *index = topics.len() as u16;
                topics.push(self.topic(slot).as_str());
            }
            let (metadata, payload) = (self.metadata(slot), self.payload(slot));
            writer.push(slot.offset, u32::from(*index), slot.time, metadata, payload);
        }
        writer.end_events()?;
        topics.iter().for_each(|topic| varint::put_bytes(&mut writer.bytes, topic.as_bytes()));
        Some(writer.bytes.into())
    }
}
