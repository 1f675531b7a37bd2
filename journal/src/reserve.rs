//! A file of zeros that is given up when the disk fills, so that the work that frees space can go
//! on.

use std::io;

use crate::storage::{AlignedBuffer, BLOCK_BYTES, Storage};

const FILE_NAME: &str = "holdline.reserve";

/// Whether `error` says that the disk, or this user's part of it, is full.
pub fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

/// Sets `bytes` aside, unless that has been done. Says whether it has.
pub fn keep_reserve(storage: &dyn Storage, bytes: usize) -> io::Result<bool> {
    let bytes = bytes.next_multiple_of(BLOCK_BYTES);
    let kept = storage.create(FILE_NAME).and_then(|mut file| {
        if file.read_at((bytes - BLOCK_BYTES) as u64, 1)?.is_empty() {
            file.write_at(0, &AlignedBuffer::zeroed(bytes))?;
        }
        Ok(())
    });
    match kept {
        Err(error) if is_full(&error) => Ok(false),
        kept => kept.map(|()| true),
    }
}

/// Runs `work`, and once more without the reserve if the disk was full.
pub(crate) fn with_room<T>(
    storage: &dyn Storage,
    mut work: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    match work() {
        Err(error) if is_full(&error) && storage.remove(FILE_NAME).is_ok() => {
            // Some file systems reuse the blocks only once the removal is durable.
            storage.sync()?;
            work()
        }
        done => done,
    }
}
