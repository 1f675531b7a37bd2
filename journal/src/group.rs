//! Gathering records for one write.

use std::ops::Range;

use crate::format::{GROUP_HEADER_BYTES, GroupHeader, Place, Point, RECORD_HEADER_BYTES, Record};
use crate::storage::AlignedBuffer;

/// The group being gathered. Its memory is used again for the next one.
#[derive(Default)]
pub(crate) struct GroupBuffer {
    bytes: AlignedBuffer,
}

impl GroupBuffer {
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Adds a record made of `parts` to a group that will lie at `place`, and gives its offsets.
    pub fn push(&mut self, place: Place, seq: u64, span: u32, parts: &[&[u8]]) -> Range<u64> {
        let start = self.bytes.len().max(GROUP_HEADER_BYTES);
        self.bytes.resize(start + RECORD_HEADER_BYTES);
        parts.iter().for_each(|part| self.bytes.extend(part));
        Record::encode_header(place.plus(start), seq, span, &mut self.bytes[start..]);
        place.plus(start).offset..place.plus(self.bytes.len()).offset
    }

    /// Pads the group to whole blocks, so that the next write never touches a synced one.
    pub fn finish(&mut self, place: Place, start: Point, end: Point, block: usize) -> GroupHeader {
        let length = self.bytes.len().max(GROUP_HEADER_BYTES);
        let padded = length.next_multiple_of(block);
        let padded_length = u32::try_from(padded).expect("a group is under 4 GiB");
        let header = GroupHeader { length: length as u32, padded_length, start, end };
        self.bytes.resize(padded);
        header.encode(place, &mut self.bytes);
        header
    }

    /// The finished group, followed by zeros up to `length`.
    pub fn filled_to(&mut self, length: usize) -> &AlignedBuffer {
        self.bytes.resize(length);
        &self.bytes
    }

    pub fn clear(&mut self) {
        self.bytes.resize(0);
    }
}
