//! A small value in a file of its own, which a crash leaves old or new.
//!
//! ```text
//! file = slot slot                        a block each
//! slot = checksum:u32 "HLJN" version:u32 length:u32 bytes zeros
//! ```
//!
//! Each write goes to both slots, one after the other. A tear thus spares one, and damage to one
//! cannot bring an older value back.

use std::io;

use bytes::{Buf, BufMut, Bytes};

use crate::format::{CHECKSUM_BYTES, Place, VERSION, check_version};
use crate::reserve::with_room;
use crate::storage::{AlignedBuffer, BLOCK_BYTES, Storage};

const MAGIC: &[u8; 4] = b"HLJN";
const SLOTS: [Place; 2] =
    [Place { salt: 0, offset: 0 }, Place { salt: 0, offset: BLOCK_BYTES as u64 }];

/// The name of a file with a value of under 4,000 bytes.
#[derive(Clone, Copy, Debug)]
pub struct Note(pub &'static str);

impl Note {
    /// `None` if there is no such file, or nothing sound in it.
    pub fn read(self, storage: &dyn Storage) -> io::Result<Option<Bytes>> {
        let mut file = match storage.open(self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        for place in SLOTS {
            let slot = file.read_at(place.offset, BLOCK_BYTES)?;
            let fields = place.verify(&slot).filter(|_| slot.len() == BLOCK_BYTES);
            if let Some(mut fields) = fields.and_then(|fields| fields.strip_prefix(MAGIC)) {
                check_version(fields.get_u32_le())?;
                let length = fields.get_u32_le() as usize;
                return Ok(fields.get(..length).map(|value| slot.slice_ref(value)));
            }
        }
        Ok(None)
    }

    /// Returns once `value` is durable.
    pub fn write(self, storage: &dyn Storage, value: &[u8]) -> io::Result<()> {
        self.overwrite(storage, value)?;
        storage.sync()
    }

    /// The same with one sync fewer, once a [`write`](Self::write) has made the file.
    pub fn overwrite(self, storage: &dyn Storage, value: &[u8]) -> io::Result<()> {
        let mut block = AlignedBuffer::zeroed(BLOCK_BYTES);
        let mut fields = &mut block[CHECKSUM_BYTES..];
        fields.put_slice(MAGIC);
        fields.put_u32_le(VERSION);
        fields.put_u32_le(value.len() as u32);
        fields.put_slice(value);
        let mut file = storage.create(self.0)?;
        for place in SLOTS {
            place.sign(&mut block);
            with_room(storage, || file.write_at(place.offset, &block))?;
            file.sync()?;
        }
        Ok(())
    }
}
