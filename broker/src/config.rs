//! A broker's settings.

use std::path::PathBuf;
use std::sync::Arc;

use holdline_journal::storage::{DiskStorage, MemoryStorage, Storage};

use crate::Error;

const MIB: u64 = 1024 * 1024;

/// A broker's settings.
#[derive(Clone, Debug)]
pub struct Config {
    place: Place,
    pub(crate) max_bytes: u64,
}

#[derive(Clone, Debug)]
enum Place {
    Disk(PathBuf),
    Memory,
    Given(Arc<dyn Storage>),
}

impl Config {
    /// The least that [`max_disk`](Self::max_disk) accepts.
    pub(crate) const MIN_BYTES: u64 = MIB;

    /// Keeps up to 10 GiB of events in `directory`, each synced before it is confirmed.
    pub fn disk(directory: impl Into<PathBuf>) -> Self {
        Self { place: Place::Disk(directory.into()), max_bytes: 10 * 1024 * MIB }
    }

    /// Keeps up to 256 MiB of events in memory. They end with the broker, and subscribers that come
    /// back to a new one are told so.
    pub fn memory() -> Self {
        Self { place: Place::Memory, max_bytes: 256 * MIB }
    }

    /// Like [`disk`](Self::disk), on storage of your own, such as a disk that fails on demand.
    pub fn storage(storage: Arc<dyn Storage>) -> Self {
        Self { place: Place::Given(storage), ..Self::disk("") }
    }

    /// The size of the log, past which its oldest events are removed. At least 1 MiB.
    #[must_use]
    pub fn max_disk(self, bytes: u64) -> Self {
        Self { max_bytes: bytes, ..self }
    }

    pub(crate) fn is_blocking(&self) -> bool {
        match &self.place {
            Place::Disk(_) => true,
            Place::Memory => false,
            Place::Given(storage) => storage.is_blocking(),
        }
    }

    pub(crate) fn open_storage(&self) -> Result<Arc<dyn Storage>, Error> {
        Ok(match &self.place {
            Place::Disk(directory) => {
                let storage = DiskStorage::lock(directory)?;
                tracing::info!("keeping the log in {:?}", storage.directory());
                Arc::new(storage)
            }
            Place::Memory => Arc::new(MemoryStorage::default()),
            Place::Given(storage) => storage.clone(),
        })
    }
}
