//! A locked directory on a real file system.

use std::fs::{self, OpenOptions, TryLockError};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::{AlignedBuffer, BLOCK_BYTES, File, Storage};

const LOCK_FILE: &str = "holdline.lock";

/// A directory cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum DirectoryError {
    /// Another process, or another part of this one, holds its lock.
    #[error("{0:?} is locked by another process; stop that process, or use another directory")]
    Locked(PathBuf),
    /// It cannot be created or written.
    #[error("cannot write to {0:?}: {1}; name a directory, and check its permissions")]
    Unwritable(PathBuf, io::Error),
}

/// A directory that this process alone may use until the value is dropped.
#[derive(Debug)]
pub struct DiskStorage {
    directory: PathBuf,
    is_direct: bool,
    lock: Option<fs::File>,
}

impl DiskStorage {
    /// Creates `directory` if need be, private to its owner, and locks it.
    ///
    /// Files bypass the page cache where the system allows: filling it is the largest cost of a
    /// synced append.
    pub fn lock(directory: impl AsRef<Path>) -> Result<Self, DirectoryError> {
        let given = directory.as_ref();
        let unwritable = |error| DirectoryError::Unwritable(given.to_owned(), error);
        let directory = std::path::absolute(given).map_err(unwritable)?;
        create_directory(&directory).map_err(unwritable)?;
        let lock_path = directory.join(LOCK_FILE);
        let lock = options(true, false).open(&lock_path).map_err(unwritable)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(DirectoryError::Locked(given.to_owned())),
            Err(TryLockError::Error(error)) => return Err(unwritable(error)),
        }
        // A file system without direct I/O refuses the flag at `open`.
        let is_direct = options(false, true).open(&lock_path).is_ok();
        Ok(Self { directory, is_direct, lock: Some(lock) })
    }

    /// A directory to look at, which another process may be using. Write nothing through it.
    pub fn unlocked(directory: impl Into<PathBuf>) -> Self {
        let directory = directory.into();
        let is_direct = options(false, true).open(directory.join(LOCK_FILE)).is_ok();
        Self { directory, is_direct, lock: None }
    }

    /// The directory's absolute path.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Goes through the page cache, as on systems without direct I/O.
    pub fn buffered(mut self) -> Self {
        self.is_direct = false;
        self
    }

    fn file(&self, name: &str, writable: bool) -> io::Result<Box<dyn File>> {
        let file = options(writable, self.is_direct).open(self.directory.join(name))?;
        Ok(Box::new(DiskFile(file)))
    }
}

#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
fn options(writable: bool, direct: bool) -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(writable).create(writable);
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    #[cfg(target_os = "linux")]
    if direct {
        std::os::unix::fs::OpenOptionsExt::custom_flags(
            &mut options,
            rustix::fs::OFlags::DIRECT.bits() as i32,
        );
    }
    options
}

/// Like `create_dir_all`, but durable: a synced file is lost with a directory that was not.
fn create_directory(path: &Path) -> io::Result<()> {
    let Some(parent) = path.parent().filter(|_| !path.is_dir()) else { return Ok(()) };
    create_directory(parent)?;
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path)?;
    sync_directory(parent)
}

fn sync_directory(path: &Path) -> io::Result<()> {
    // Only Unix lets a directory be opened and synced.
    if cfg!(unix) { fs::File::open(path)?.sync_all() } else { Ok(()) }
}

impl Drop for DiskStorage {
    fn drop(&mut self) {
        // Closing is not enough: a child that is being forked shares the lock until it execs.
        if let Some(lock) = &self.lock {
            let _ = lock.unlock();
        }
    }
}

impl Storage for DiskStorage {
    fn list(&self) -> io::Result<Vec<(String, u64)>> {
        let mut files = Vec::new();
        for entry in fs::read_dir(&self.directory)? {
            let entry = entry?;
            match entry.metadata() {
                Ok(found) => {
                    files.push((entry.file_name().to_string_lossy().into_owned(), found.len()))
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
        Ok(files)
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn File>> {
        self.file(name, true)
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn File>> {
        self.file(name, false)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.directory.join(name))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.directory.join(from), self.directory.join(to))
    }

    #[cfg(unix)]
    fn free_bytes(&self) -> Option<u64> {
        let found = rustix::fs::statvfs(&self.directory).ok().filter(|found| found.f_blocks > 0)?;
        Some(found.f_bavail.saturating_mul(found.f_frsize))
    }

    fn sync(&self) -> io::Result<()> {
        sync_directory(&self.directory)
    }

    fn block_bytes(&self) -> usize {
        BLOCK_BYTES
    }

    fn is_blocking(&self) -> bool {
        true
    }
}

struct DiskFile(fs::File);

impl File for DiskFile {
    fn read_at(&mut self, offset: u64, length: usize) -> io::Result<Bytes> {
        let lead = (offset % BLOCK_BYTES as u64) as usize;
        let mut buffer = AlignedBuffer::for_reading((lead + length).next_multiple_of(BLOCK_BYTES));
        self.0.seek(SeekFrom::Start(offset - lead as u64))?;
        let mut filled = 0;
        // A part of a block is the end of the file, and direct I/O would refuse to read on from it.
        while filled < buffer.len() && filled.is_multiple_of(BLOCK_BYTES) {
            match self.0.read(&mut buffer[filled..]) {
                Ok(0) => break,
                Ok(count) => filled += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(buffer.into_bytes().slice(lead.min(filled)..(lead + length).min(filled)))
    }

    fn write_at(&mut self, offset: u64, blocks: &AlignedBuffer) -> io::Result<()> {
        #[cfg(unix)]
        return std::os::unix::fs::FileExt::write_all_at(&self.0, blocks, offset);
        #[cfg(not(unix))]
        self.0.seek(SeekFrom::Start(offset)).and_then(|_| io::Write::write_all(&mut self.0, blocks))
    }

    fn truncate(&mut self, length: u64) -> io::Result<()> {
        self.0.set_len(length)
    }

    fn sync(&mut self) -> io::Result<()> {
        self.0.sync_data()
    }
}
