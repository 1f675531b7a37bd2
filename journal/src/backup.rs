//! Copying a journal while it is being written.

use std::io;

use crate::catalog::list_segments;
use crate::seal::FILE_NAME as SEAL;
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
    let (mut total, opened) = (0, open_all(from)?);
    let expected = opened.iter().map(|(_, bytes, _)| bytes).sum();
    for (name, bytes, mut source) in opened {
        let mut target = to.create(&name)?;
        for offset in (0..bytes).step_by(COPY_BYTES) {
            total += write(
                &mut *target,
                offset,
                &source.read_at(offset, COPY_BYTES.min((bytes - offset) as usize))?,
                to.block_bytes(),
            )?;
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

type Opened = (String, u64, Box<dyn File>);

/// An open file outlives its removal, so once all are open, retention cannot spoil the copy.
fn open_all(storage: &dyn Storage) -> io::Result<Vec<Opened>> {
    let list = || {
        io::Result::Ok(Vec::from_iter(
            list_segments(storage)?.0.iter().map(|one| (one.name(), one.bytes())),
        ))
    };
    for _ in 0..TRIES {
        let listed = list()?;
        let opened =
            listed.iter().map(|(name, bytes)| Ok((name.clone(), *bytes, storage.open(name)?)));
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
