//! The file that vouches for the last group.
//!
//! Every other group is vouched for by its successor. The seal lies outside the segments, so it
//! also shows when the newest one was cut short or removed.
//!
//! ```text
//! file = slot slot                        a block each, written in turn, so a tear spares one
//! slot = checksum:u32 "HLJS" version:u32 counter:u64 index:u64 seq:u64 unused_seq:u64 closed:u8
//! ```

use std::io;

use bytes::{Buf, BufMut};

use crate::format::{CHECKSUM_BYTES, Place, Point, VERSION, check_version};
use crate::storage::{AlignedBuffer, BLOCK_BYTES, File};

pub(crate) const FILE_NAME: &str = "holdline.seal";
const MAGIC: &[u8; 4] = b"HLJS";
const SLOT_BYTES: usize = 45;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Seal {
    /// Every group before this was synced.
    pub end: Point,
    /// A `seq` below this may have been given out, even if it lies past `end`.
    pub unused_seq: u64,
    /// Nothing was written afterwards.
    pub is_closed: bool,
}

pub(crate) struct SealFile {
    file: Box<dyn File>,
    counter: u64,
    /// What the file says, if it says anything valid.
    pub seal: Option<Seal>,
}

fn slot_place(counter: u64) -> Place {
    Place { salt: 0, offset: counter % 2 * BLOCK_BYTES as u64 }
}

impl SealFile {
    pub fn read(file: Box<dyn File>) -> io::Result<Self> {
        let mut this = Self { file, counter: 0, seal: None };
        for place in [slot_place(0), slot_place(1)] {
            let slot = this.file.read_at(place.offset, SLOT_BYTES)?;
            let fields = place.verify(&slot).filter(|_| slot.len() == SLOT_BYTES);
            let Some(mut fields) = fields.and_then(|fields| fields.strip_prefix(MAGIC)) else {
                continue;
            };
            check_version(fields.get_u32_le())?;
            let counter = fields.get_u64_le();
            if counter > this.counter {
                let end = Point { index: fields.get_u64_le(), seq: fields.get_u64_le() };
                let (unused_seq, is_closed) = (fields.get_u64_le(), fields.get_u8() != 0);
                (this.counter, this.seal) = (counter, Some(Seal { end, unused_seq, is_closed }));
            }
        }
        Ok(this)
    }

    pub fn write(&mut self, seal: Seal) -> io::Result<()> {
        self.counter += 1;
        let mut block = AlignedBuffer::zeroed(BLOCK_BYTES);
        let mut fields = &mut block[CHECKSUM_BYTES..];
        fields.put_slice(MAGIC);
        fields.put_u32_le(VERSION);
        for field in [self.counter, seal.end.index, seal.end.seq, seal.unused_seq] {
            fields.put_u64_le(field);
        }
        fields.put_u8(seal.is_closed.into());
        let place = slot_place(self.counter);
        place.sign(&mut block[..SLOT_BYTES]);
        self.file.write_at(place.offset, &block)?;
        self.file.sync()?;
        self.seal = Some(seal);
        Ok(())
    }
}
