//! Verified reads within one segment.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use memchr::memmem;

use crate::format::{
    CHECKSUM_BYTES, GROUP_HEADER_BYTES, GROUP_MAGIC, GroupHeader, RECORD_HEADER_BYTES, Record,
};
use crate::segment::Segment;
use crate::storage::{BAD_BLOCK_ERROR, BLOCK_BYTES, File, Storage};

/// Reads start small, for a look at one record, and grow to what keeps a disk busy.
const MIN_READ_BYTES: usize = 64 * 1024;
const MAX_READ_BYTES: usize = 1024 * 1024;

/// A group with a valid header, and how far its records have been read.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Group {
    pub header: GroupHeader,
    pub offset: u64,
    read: u32,
    /// Whether every record so far was valid.
    pub is_intact: bool,
}

impl Group {
    /// Where the next record begins.
    pub fn read_offset(&self) -> u64 {
        self.offset + u64::from(self.read)
    }

    pub fn end_offset(&self) -> u64 {
        self.offset + u64::from(self.header.padded_length)
    }
}

pub(crate) struct Scanner {
    pub segment: Arc<Segment>,
    /// `None` if the file is gone, which reads as an empty one.
    file: Option<Box<dyn File>>,
    window: Bytes,
    window_offset: u64,
    read_bytes: usize,
}

impl Scanner {
    pub fn open(storage: &dyn Storage, segment: Arc<Segment>) -> io::Result<Self> {
        let file = match storage.open(&segment.name()) {
            Ok(file) => Some(file),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => return Err(error),
        };
        Ok(Self {
            segment,
            file,
            window: Bytes::new(),
            window_offset: 0,
            read_bytes: MIN_READ_BYTES,
        })
    }

    /// The bytes from `offset`: at least `length` of them, unless the committed part ends first.
    pub fn read(&mut self, offset: u64, length: usize) -> io::Result<Bytes> {
        let cached = offset.checked_sub(self.window_offset).map(|skip| skip as usize);
        if let Some(skip) = cached.filter(|skip| skip + length <= self.window.len()) {
            return Ok(self.window.slice(skip..));
        }
        let committed = self.segment.bytes().saturating_sub(offset);
        let length = committed.min(length.max(self.read_bytes) as u64) as usize;
        let Some(file) = self.file.as_mut().filter(|_| length > 0) else { return Ok(Bytes::new()) };
        self.window = match file.read_at(offset, length) {
            Err(error) if is_bad_block(&error) => {
                read_around_bad_blocks(&mut **file, offset, length)?
            }
            read => read?,
        };
        self.window_offset = offset;
        self.read_bytes = MAX_READ_BYTES.min(self.read_bytes * 4);
        Ok(self.window.clone())
    }

    /// The first group at or after `offset` whose header is valid.
    pub fn find_group(&mut self, mut offset: u64) -> io::Result<Option<Group>> {
        loop {
            let bytes = self.read(offset, GROUP_HEADER_BYTES)?;
            if bytes.len() < GROUP_HEADER_BYTES {
                return Ok(None);
            }
            let header = GroupHeader::decode(self.segment.place(offset), &bytes)?;
            if let Some(header) = header.filter(|header| self.segment.may_hold(header, offset)) {
                self.segment.note_group(header.start, offset);
                return Ok(Some(Group {
                    header,
                    offset,
                    read: GROUP_HEADER_BYTES as u32,
                    is_intact: true,
                }));
            }
            let next_magic = memmem::find(&bytes[CHECKSUM_BYTES + 1..], GROUP_MAGIC);
            offset += 1 + next_magic.unwrap_or(bytes.len() - GROUP_HEADER_BYTES) as u64;
        }
    }

    /// The group's next valid record. It steps over a bad one by its length, which may be sound.
    pub fn next_record(&mut self, group: &mut Group) -> io::Result<Option<Record>> {
        while group.read < group.header.length {
            let offset = group.read_offset();
            let left = (group.header.length - group.read) as usize;
            let length = Record::claimed_length(&self.read(offset, RECORD_HEADER_BYTES)?)
                .map_or(left, |length| length.min(left));
            let mut item = self.read(offset, length)?;
            item.truncate(length);
            group.read += length as u32;
            match Record::decode(self.segment.place(offset), item) {
                Some(record) => return Ok(Some(record)),
                None => group.is_intact = false,
            }
        }
        Ok(None)
    }
}

fn is_bad_block(error: &io::Error) -> bool {
    error.raw_os_error() == Some(BAD_BLOCK_ERROR)
}

/// Puts zeros for each block that the device cannot read, so that it shows as damage.
fn read_around_bad_blocks(file: &mut dyn File, offset: u64, length: usize) -> io::Result<Bytes> {
    let mut bytes = Vec::with_capacity(length);
    while bytes.len() < length {
        let at = offset + bytes.len() as u64;
        let wanted = (BLOCK_BYTES - (at % BLOCK_BYTES as u64) as usize).min(length - bytes.len());
        match file.read_at(at, wanted) {
            Ok(block) if block.is_empty() => break,
            Ok(block) => bytes.extend_from_slice(&block),
            Err(error) if is_bad_block(&error) => bytes.resize(bytes.len() + wanted, 0),
            Err(error) => return Err(error),
        }
    }
    Ok(bytes.into())
}
