//! Which parts of a finished segment hold records with given keys.
//!
//! ```text
//! file = checksum:u32 "HLJI" version:u32 length:u32 segment_bytes:u64 end_seq:u64 run* zeros
//! run  = first_seq:u64 offset:u64 bytes:u32 records:u32 words:u16 word:u64*
//! ```
//!
//! A run is a few neighbouring records, and its words are a Bloom filter of their keys. A run with
//! no words stands for records that could not be read.
//!
//! An index only saves reading. It is never synced, one that fails its checksum is ignored, and the
//! records that it leads to are verified as on any other read.
//!
//! | Module | Job |
//! |---|---|
//! | `keys` | The Bloom filter |
//! | `builder` | Making an index, from appends or from the segment |
//! | `excerpt` | Choosing runs, and reading them |

mod builder;
mod excerpt;
mod keys;

use bytes::{Buf, BufMut};

pub(crate) use self::builder::IndexBuilder;
pub use self::excerpt::Excerpt;
pub use self::keys::{KeyFilter, Keys};
use crate::format::{CHECKSUM_BYTES, Place, VERSION};
use crate::segment::Segment;

/// What follows a segment's name in that of its index.
pub(crate) const ENDING: &str = ".index";

const MAGIC: &[u8; 4] = b"HLJI";
const HEADER_BYTES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
struct Run {
    first_seq: u64,
    offset: u64,
    bytes: u32,
    /// Those that take `seq`s.
    records: u32,
}

impl Run {
    fn end_offset(&self) -> u64 {
        self.offset + u64::from(self.bytes)
    }

    fn encode(&self, words: &[u64], out: &mut Vec<u8>) {
        out.put_u64_le(self.first_seq);
        out.put_u64_le(self.offset);
        out.put_u32_le(self.bytes);
        out.put_u32_le(self.records);
        out.put_u16_le(words.len() as u16);
        words.iter().for_each(|word| out.put_u64_le(*word));
    }

    fn decode<'a>(bytes: &mut &'a [u8]) -> Option<(Self, KeyFilter<'a>)> {
        let run = Self {
            first_seq: bytes.try_get_u64_le().ok()?,
            offset: bytes.try_get_u64_le().ok()?,
            bytes: bytes.try_get_u32_le().ok()?,
            records: bytes.try_get_u32_le().ok()?,
        };
        let words = usize::from(bytes.try_get_u16_le().ok()?);
        Some((run, KeyFilter(bytes.split_off(..words * size_of::<u64>())?.as_chunks().0)))
    }
}

/// No item of the segment has this offset.
fn place_of(segment: &Segment) -> Place {
    segment.place(u64::MAX)
}

fn encode(segment: &Segment, end_seq: u64, runs: &[u8]) -> Vec<u8> {
    let mut file = vec![0; CHECKSUM_BYTES];
    file.put_slice(MAGIC);
    file.put_u32_le(VERSION);
    file.put_u32_le((HEADER_BYTES + runs.len()) as u32);
    file.put_u64_le(segment.bytes());
    file.put_u64_le(end_seq);
    file.put_slice(runs);
    place_of(segment).sign(&mut file);
    file
}

/// The `seq` after the last that it covers, and its runs; `None` unless it is this segment's.
fn decode<'a>(segment: &Segment, file: &'a [u8]) -> Option<(u64, &'a [u8])> {
    let mut start = file.get(CHECKSUM_BYTES..)?.strip_prefix(MAGIC)?;
    let (version, length) = (start.try_get_u32_le().ok()?, start.try_get_u32_le().ok()? as usize);
    let file = file.get(..length).filter(|_| version == VERSION && length >= HEADER_BYTES)?;
    place_of(segment).verify(file)?;
    let (segment_bytes, end_seq) = (start.get_u64_le(), start.get_u64_le());
    (segment_bytes == segment.bytes()).then_some((end_seq, &file[HEADER_BYTES..]))
}
