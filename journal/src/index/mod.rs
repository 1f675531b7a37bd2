//! Which parts of a finished segment hold records with given keys.
//!
//! ```text
//! file   = checksum:u32 "HLJI" version:u32 length:u32 segment_bytes:u64 end_seq:u64 run* zeros
//! run    = first_seq:u64 offset:u64 bytes:u32 records:u32 filter aside_span:u32 [aside]
//! aside  = filter length:u32 bytes          if its span is not zero
//! filter = words:u16 word:u64*
//! ```
//!
//! A run is a few neighbouring records, with a Bloom filter of their keys. One whose filter has no
//! words stands for records that could not be read. A run with an [`Aside`] is a single record.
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

/// A filter takes at most this part of the room of its run.
const FILTER_SHARE: usize = 16;

/// What an index is told about one record.
#[derive(Debug, Default)]
pub struct Listing {
    /// Whoever wants any of these reads the record.
    pub keys: Keys,
    /// For whoever wants none of them, but some of the rest.
    pub aside: Option<Aside>,
}

/// A thinned copy of a large record, which the index itself holds.
#[derive(Debug)]
pub struct Aside {
    /// The keys that it stands in for.
    pub keys: Keys,
    /// How many of the record's `seq`s it takes; not zero.
    pub span: u32,
    /// What a reader gets as the record.
    pub bytes: Vec<u8>,
}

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

    fn encode(&self, keys: Option<Keys>, aside: Option<Aside>, out: &mut Vec<u8>) {
        let put_filter = |keys: Option<Keys>, out: &mut Vec<u8>| {
            let words =
                keys.map_or(Vec::new(), |keys| keys.fold(self.bytes as usize / FILTER_SHARE));
            out.put_u16_le(words.len() as u16);
            words.iter().for_each(|word| out.put_u64_le(*word));
        };
        out.put_u64_le(self.first_seq);
        out.put_u64_le(self.offset);
        out.put_u32_le(self.bytes);
        out.put_u32_le(self.records);
        put_filter(keys, out);
        out.put_u32_le(aside.as_ref().map_or(0, |aside| aside.span));
        if let Some(Aside { keys, bytes, .. }) = aside {
            put_filter(Some(keys), out);
            out.put_u32_le(bytes.len() as u32);
            out.put_slice(&bytes);
        }
    }
}

/// A run as it is read from an index.
struct Listed<'a> {
    run: Run,
    keys: KeyFilter<'a>,
    /// Its keys, span and bytes.
    aside: Option<(KeyFilter<'a>, u32, &'a [u8])>,
}

impl<'a> Listed<'a> {
    fn decode(bytes: &mut &'a [u8]) -> Option<Self> {
        let take_filter = |bytes: &mut &'a [u8]| {
            let words = usize::from(bytes.try_get_u16_le().ok()?);
            Some(KeyFilter(bytes.split_off(..words * size_of::<u64>())?.as_chunks().0))
        };
        let run = Run {
            first_seq: bytes.try_get_u64_le().ok()?,
            offset: bytes.try_get_u64_le().ok()?,
            bytes: bytes.try_get_u32_le().ok()?,
            records: bytes.try_get_u32_le().ok()?,
        };
        let (keys, span) = (take_filter(bytes)?, bytes.try_get_u32_le().ok()?);
        if span == 0 {
            return Some(Self { run, keys, aside: None });
        }
        let (aside_keys, length) = (take_filter(bytes)?, bytes.try_get_u32_le().ok()? as usize);
        Some(Self { run, keys, aside: Some((aside_keys, span, bytes.split_off(..length)?)) })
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
