//! The bytes of a group and of a record. Integers are little-endian.
//!
//! ```text
//! segment = group*
//! group   = header record* zeros          one write and one sync, padded to whole blocks
//! header  = checksum:u32 "HLJG" version:u32 length:u32 padded_length:u32
//!           index:u64 first_seq:u64 next_index:u64 next_seq:u64
//! record  = checksum:u32 length:u32 seq:u64 span:u32 bytes
//! ```
//!
//! A checksum is the CRC-32C of what follows it, xor the CRC-32C of the segment's random salt and
//! the item's offset. So nothing is valid in another place or file, and a publisher cannot forge a
//! header inside a payload.
//!
//! A group is written only after the one before it is synced, so its `index` says how far the log
//! was durable.

use std::io;

use bytes::{Buf, BufMut, Bytes};

use crate::storage::BLOCK_BYTES;

/// The version of every file of a journal.
pub(crate) const VERSION: u32 = 1;

pub(crate) const CHECKSUM_BYTES: usize = 4;
pub(crate) const GROUP_MAGIC: &[u8; 4] = b"HLJG";
pub(crate) const GROUP_HEADER_BYTES: usize = 52;
pub(crate) const RECORD_HEADER_BYTES: usize = 20;

/// No log reaches this `seq` or index, and sums of lower ones cannot overflow.
const MAX_NUMBER: u64 = 1 << 62;

/// A place between two groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Point {
    /// The index of the group that follows.
    pub index: u64,
    /// The lowest `seq` that it may hold.
    pub seq: u64,
}

impl Point {
    pub const ORIGIN: Self = Self { index: 1, seq: 1 };
}

/// Where an item lies, which its checksum covers.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub salt: u64,
    pub offset: u64,
}

impl Place {
    pub fn plus(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes as u64, ..self }
    }

    fn checksum(self, item: &[u8]) -> [u8; CHECKSUM_BYTES] {
        if cfg!(fuzzing) {
            return [0; CHECKSUM_BYTES];
        }
        let place = (u128::from(self.offset) << 64 | u128::from(self.salt)).to_le_bytes();
        (crc_fast::crc32_iscsi(&item[CHECKSUM_BYTES..]) ^ crc_fast::crc32_iscsi(&place))
            .to_le_bytes()
    }

    /// Fills in the checksum at the front of `item`.
    pub fn sign(self, item: &mut [u8]) {
        let checksum = self.checksum(item);
        item[..CHECKSUM_BYTES].copy_from_slice(&checksum);
    }

    /// What follows the checksum of `item`, if that is right.
    pub fn verify(self, item: &[u8]) -> Option<&[u8]> {
        let (checksum, rest) = item.split_first_chunk()?;
        (*checksum == self.checksum(item)).then_some(rest)
    }
}

/// Refuses a file from a later release, which recovery would otherwise take for damage.
pub(crate) fn check_version(version: u32) -> io::Result<()> {
    if version == VERSION {
        return Ok(());
    }
    let message = format!(
        "it was written in format {version}, and this release reads format {VERSION}; upgrade Holdline"
    );
    Err(io::Error::new(io::ErrorKind::InvalidData, message))
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct GroupHeader {
    /// Header and records, without the padding.
    pub length: u32,
    pub padded_length: u32,
    pub start: Point,
    /// One index on, unless the group stands for others that were rewritten.
    pub end: Point,
}

impl GroupHeader {
    pub fn encode(&self, place: Place, out: &mut [u8]) {
        let mut fields = &mut out[CHECKSUM_BYTES..];
        fields.put_slice(GROUP_MAGIC);
        [VERSION, self.length, self.padded_length].iter().for_each(|n| fields.put_u32_le(*n));
        [self.start.index, self.start.seq, self.end.index, self.end.seq]
            .iter()
            .for_each(|n| fields.put_u64_le(*n));
        place.sign(&mut out[..GROUP_HEADER_BYTES]);
    }

    /// `None` if no valid header begins `bytes`.
    pub fn decode(place: Place, bytes: &[u8]) -> io::Result<Option<Self>> {
        let fields = bytes.get(..GROUP_HEADER_BYTES).and_then(|header| place.verify(header));
        let Some(mut fields) = fields.and_then(|fields| fields.strip_prefix(GROUP_MAGIC)) else {
            return Ok(None);
        };
        check_version(fields.get_u32_le())?;
        let (length, padded_length) = (fields.get_u32_le(), fields.get_u32_le());
        let mut point = || Point { index: fields.get_u64_le(), seq: fields.get_u64_le() };
        let header = Self { length, padded_length, start: point(), end: point() };
        Ok(header.is_possible().then_some(header))
    }

    /// A checksum can match by chance, or in a file that another program has made.
    fn is_possible(&self) -> bool {
        let Self { length, padded_length, start, end } = *self;
        (GROUP_HEADER_BYTES as u32..=padded_length).contains(&length)
            && padded_length - length < BLOCK_BYTES as u32
            && (start.index..MAX_NUMBER).contains(&end.index)
            && (start.seq..MAX_NUMBER).contains(&end.seq)
            && start.index.min(start.seq) > 0
    }
}

/// A record, read back and verified.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// The first `seq` that it takes; if it takes none, the next to be given out.
    pub seq: u64,
    /// How many `seq`s it takes.
    pub span: u32,
    /// What was appended.
    pub bytes: Bytes,
}

impl Record {
    /// The `seq` after its last.
    pub fn end_seq(&self) -> u64 {
        self.seq + u64::from(self.span)
    }

    /// Its bytes that come before `last_part`, with which it ends.
    pub fn before(&self, last_part: &[u8]) -> &[u8] {
        &self.bytes[..self.bytes.len() - last_part.len()]
    }

    /// Fills in the header at the front of `item`.
    pub(crate) fn encode_header(place: Place, seq: u64, span: u32, item: &mut [u8]) {
        let length = u32::try_from(item.len()).expect("a record is under 4 GiB");
        let mut fields = &mut item[CHECKSUM_BYTES..];
        fields.put_u32_le(length);
        fields.put_u64_le(seq);
        fields.put_u32_le(span);
        place.sign(item);
    }

    /// The length, header included, that a record claims before it can be verified.
    pub(crate) fn claimed_length(header: &[u8]) -> Option<usize> {
        let length = header.get(CHECKSUM_BYTES..)?.try_get_u32_le().ok()? as usize;
        (length >= RECORD_HEADER_BYTES).then_some(length)
    }

    pub(crate) fn decode(place: Place, item: Bytes) -> Option<Self> {
        let mut fields = place.verify(&item)?;
        let length = fields.try_get_u32_le().ok()? as usize;
        let (seq, span) = (fields.try_get_u64_le().ok()?, fields.try_get_u32_le().ok()?);
        (length == item.len() && seq < MAX_NUMBER).then(|| Self {
            seq,
            span,
            bytes: item.slice(RECORD_HEADER_BYTES..),
        })
    }
}
