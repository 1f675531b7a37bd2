//! Copying a journal while it is being written.

use std::io;
use std::sync::Arc;

use bytes::Bytes;

use crate::catalog::{Reader, list_segments};
use crate::seal::FILE_NAME as SEAL;
use crate::segment::Segment;
use crate::storage::{AlignedBuffer, File, Storage};

const COPY_BYTES: usize = 1024 * 1024;

/// A rewrite takes a moment, so this many tries meet a moment without one.
const TRIES: usize = 100;

/// Copies all that was committed in `from` at some moment during the call, and returns its size.
/// To the copy, a group that was being written is a torn write.
/// `progress` is told the bytes copied, and those in all.
pub fn back_up(
    from: &dyn Storage,
    to: &dyn Storage,
    mut progress: impl FnMut(u64, u64),
) -> io::Result<u64> {
    // First, so that it vouches for nothing that the copy lacks.
    let seal = from.open(SEAL)?.read_at(0, COPY_BYTES)?;
    let (mut total, opened) = (0, open_all(from, || Ok(list_segments(from)?.0))?);
    let expected = opened.iter().map(|one| one.bytes).sum();
    for mut source in opened {
        let mut target = to.create(&source.name)?;
        while let Some((offset, bytes)) = source.read_piece()? {
            total += write(&mut *target, offset, &bytes, to.block_bytes())?;
            progress(total, expected);
        }
        target.sync()?;
    }
    let mut target = to.create(SEAL)?;
    write(&mut *target, 0, &seal, to.block_bytes())?;
    target.sync()?;
    to.sync()?;
    Ok(total)
}

/// A segment's file, open for copying.
pub struct SegmentFile {
    /// Its name.
    pub name: String,
    /// How much of it is to be copied.
    pub bytes: u64,
    file: Box<dyn File>,
    offset: u64,
}

impl SegmentFile {
    /// The next part, with its offset.
    pub fn read_piece(&mut self) -> io::Result<Option<(u64, Bytes)>> {
        let (offset, length) = (self.offset, (self.bytes - self.offset).min(COPY_BYTES as u64));
        self.offset += length;
        (length > 0).then(|| Ok((offset, self.file.read_at(offset, length as usize)?))).transpose()
    }
}

impl Reader {
    /// Every segment, as far as it is committed now.
    pub fn open_segments(&self) -> io::Result<Vec<SegmentFile>> {
        open_all(self.storage(), || Ok(self.segments()))
    }
}

/// An open file outlives its removal, so once all are open, retention cannot spoil the copy.
fn open_all(
    storage: &dyn Storage,
    segments: impl Fn() -> io::Result<Vec<Arc<Segment>>>,
) -> io::Result<Vec<SegmentFile>> {
    let list =
        || io::Result::Ok(Vec::from_iter(segments()?.iter().map(|one| (one.name(), one.bytes()))));
    for _ in 0..TRIES {
        let listed = list()?;
        let opened = listed.iter().cloned().map(|(name, bytes)| {
            Ok(SegmentFile { file: storage.open(&name)?, name, bytes, offset: 0 })
        });
        match opened.collect::<io::Result<Vec<_>>>() {
            // A listing that ran beside a rewrite may have missed both the old file and the new.
            Ok(opened) if list()?.iter().zip(&listed).all(|(now, then)| now.0 == then.0) => {
                return Ok(opened);
            }
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    Err(io::Error::other("its files kept changing"))
}

fn write(file: &mut dyn File, offset: u64, bytes: &[u8], block: usize) -> io::Result<u64> {
    let blocks = AlignedBuffer::padded(bytes, block);
    file.write_at(offset, &blocks)?;
    Ok(blocks.len() as u64)
}
