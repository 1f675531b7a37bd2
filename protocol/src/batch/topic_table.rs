//! The distinct topics of one batch.

use super::varint;
use crate::error::{ErrorCode, ProtocolError};
use crate::limits::MAX_BATCH_EVENTS;
use crate::topic::Topic;

/// Topics end to end in one string, so that a thousand of them cost two allocations.
#[derive(Clone, Debug, Default)]
pub(super) struct TopicTable {
    text: String,
    ends: Vec<u32>,
}

impl TopicTable {
    pub(super) fn decode(mut bytes: &[u8]) -> Result<Self, ProtocolError> {
        let mut table = Self { text: String::with_capacity(bytes.len()), ends: Vec::new() };
        while !bytes.is_empty() {
            let name = varint::take_bytes(&mut bytes)
                .filter(|_| table.len() < MAX_BATCH_EVENTS)
                .ok_or_else(|| super::malformed("its topic table is cut short or too long"))?;
            let name = str::from_utf8(name)
                .map_err(|_| ErrorCode::INVALID_TOPIC.because("it is not UTF-8"))?;
            table.push(Topic::new(name).map_err(|error| ErrorCode::INVALID_TOPIC.because(error))?);
        }
        Ok(table)
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        for index in 0..self.len() {
            varint::put_bytes(out, self.get(index).as_str().as_bytes());
        }
    }

    /// At least what [`encode`](Self::encode) writes: a topic's length takes two bytes at most.
    #[inline]
    pub(super) fn encoded_bytes(&self) -> usize {
        self.text.len() + 2 * self.ends.len()
    }

    #[inline]
    pub(super) fn len(&self) -> u32 {
        self.ends.len() as u32
    }

    pub(super) fn push(&mut self, topic: Topic<'_>) -> u32 {
        self.text.push_str(topic.as_str());
        self.ends.push(self.text.len() as u32);
        self.len() - 1
    }

    #[inline]
    pub(super) fn get(&self, index: u32) -> Topic<'_> {
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before as usize]);
        Topic(&self.text[start as usize..self.ends[index as usize] as usize])
    }
}
