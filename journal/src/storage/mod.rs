//! Files: on disk, in memory or simulated. The journal does all its I/O through these traits.

mod aligned;
mod blocking;
mod disk;
mod memory;
mod recycled;
#[cfg(feature = "simulation")]
mod simulated;

use std::fmt::Debug;
use std::io;

use bytes::Bytes;

pub use self::aligned::{AlignedBuffer, BLOCK_BYTES};
pub use self::blocking::{run_work, spawn_owner};
pub use self::disk::{DirectoryError, DiskStorage};
pub use self::memory::MemoryStorage;
#[cfg(feature = "simulation")]
pub use self::simulated::SimulatedDisk;

/// The system's number for a block that cannot be read: `EIO`, or `ERROR_CRC` on Windows.
pub(crate) const BAD_BLOCK_ERROR: i32 = if cfg!(windows) { 23 } else { 5 };

/// The smallest unit that a device writes whole.
pub(crate) const SECTOR_BYTES: usize = 512;

/// One directory. Changes to its names are durable only after [`sync`](Self::sync).
pub trait Storage: Debug + Send + Sync {
    /// Each file's name and length.
    fn list(&self) -> io::Result<Vec<(String, u64)>>;

    /// Opens a file for writing too, and creates it if need be.
    fn create(&self, name: &str) -> io::Result<Box<dyn File>>;

    /// Opens a file for reading. The handle outlives the file's removal.
    fn open(&self, name: &str) -> io::Result<Box<dyn File>>;

    /// Removes a file.
    fn remove(&self, name: &str) -> io::Result<()>;

    /// Renames a file, in one step.
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;

    /// The room left on the device, if it has a limit that can be known.
    fn free_bytes(&self) -> Option<u64> {
        None
    }

    /// Makes the directory's names durable.
    fn sync(&self) -> io::Result<()>;

    /// The unit that a power cut can tear. Writes begin and end on multiples of it.
    fn block_bytes(&self) -> usize;

    /// Whether calls wait for a device, and so must stay off an async runtime's threads.
    fn is_blocking(&self) -> bool;
}

/// One open file. Changes are durable only after [`sync`](Self::sync).
pub trait File: Send + Sync {
    /// Reads `length` bytes, or fewer if the file ends first.
    fn read_at(&mut self, offset: u64, length: usize) -> io::Result<Bytes>;

    /// Writes whole blocks.
    fn write_at(&mut self, offset: u64, blocks: &AlignedBuffer) -> io::Result<()>;

    /// Cuts the file to `length`.
    fn truncate(&mut self, length: u64) -> io::Result<()>;

    /// Makes the file's contents and length durable.
    fn sync(&mut self) -> io::Result<()>;
}

/// The part of `contents` that a read would return.
fn read_range(contents: &[u8], offset: u64, length: usize) -> Bytes {
    let rest = contents.get(offset as usize..).unwrap_or_default();
    Bytes::copy_from_slice(&rest[..length.min(rest.len())])
}

/// Changes `contents` as a write would.
fn write_range(contents: &mut Vec<u8>, offset: u64, bytes: &[u8]) {
    let offset = offset as usize;
    contents.resize(contents.len().max(offset), 0);
    let (over, beyond) = bytes.split_at(bytes.len().min(contents.len() - offset));
    contents[offset..][..over.len()].copy_from_slice(over);
    contents.extend_from_slice(beyond);
}
