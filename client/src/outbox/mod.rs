//! A publisher's events on its own disk, until the broker has them.
//!
//! | Module | Job |
//! |---|---|
//! | `ledger` | The records, and the state that follows from them |
//! | `store` | The journal that holds them |
//! | `tidy` | Giving back the space of what has been confirmed |
//! | `rejected` | The events that the broker refused |
//! | `worker` | The task between the publisher's buffer and its window |

mod ledger;
mod rejected;
mod store;
mod tidy;
mod worker;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use holdline_journal::storage::{DiskStorage, Storage};
use holdline_journal::{Entry, Reader, Sieve};
use tokio::sync::{mpsc, oneshot, watch};

use self::ledger::Ledger;
pub use self::rejected::RejectedEvent;
pub(crate) use self::store::Store;
pub(crate) use self::worker::start;
use self::worker::{Job, Worker};
use crate::Error;

/// Days of a device's events, and little of its disk.
pub(crate) const DEFAULT_BYTES: u64 = 1024 * 1024 * 1024;

#[derive(Clone)]
pub(crate) enum Place {
    Directory(PathBuf),
    Given(Arc<dyn Storage>),
}

impl Place {
    pub fn is_blocking(&self) -> bool {
        !matches!(self, Self::Given(storage) if !storage.is_blocking())
    }

    pub fn lock(&self) -> Result<Arc<dyn Storage>, Error> {
        Ok(match self {
            Self::Directory(directory) => Arc::new(
                DiskStorage::lock(directory)
                    .map_err(|error| Error::Outbox(io::Error::other(error)))?,
            ),
            Self::Given(storage) => storage.clone(),
        })
    }
}

/// What an outbox holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutboxStatus {
    /// Events that wait for the broker.
    pub events: u64,
    /// Events that the broker refused. They stay until they are retried or discarded.
    pub rejected: u64,
    /// Whether damage to the disk may have taken events, since the last discard.
    pub is_damaged: bool,
    /// The size of its files, which is what its limit counts.
    pub bytes: u64,
}

/// A handle on a running publisher's outbox. It does not keep the publisher alive.
#[derive(Clone, Debug)]
pub struct Outbox {
    jobs: mpsc::Sender<Job>,
    status: watch::Receiver<OutboxStatus>,
}

impl Outbox {
    /// What it holds now.
    pub fn status(&self) -> OutboxStatus {
        *self.status.borrow()
    }

    /// The next status that this handle has not seen; `None` once the publisher has stopped.
    ///
    /// Cancel safe.
    pub async fn changed(&mut self) -> Option<OutboxStatus> {
        self.status.changed().await.ok()?;
        Some(*self.status.borrow_and_update())
    }

    /// The oldest rejected events, up to `most`.
    ///
    /// Cancel safe.
    pub async fn rejected(&self, most: usize) -> Result<Vec<RejectedEvent>, Error> {
        self.run(move |worker| rejected::list(worker.store.reader(), &worker.store.ledger, most))
            .await
    }

    /// Puts the rejected events at the back of the outbox, and counts them.
    ///
    /// Cancel safety: a cancelled call may still be carried out.
    pub async fn retry_rejected(&self) -> Result<u64, Error> {
        self.run(Worker::retry_rejected).await
    }

    /// Deletes the rejected events and the note of damage, and counts the events.
    ///
    /// Cancel safety: a cancelled call may still be carried out.
    pub async fn discard_rejected(&self) -> Result<u64, Error> {
        self.run(|worker| worker.store.discard_rejected()).await
    }

    /// What the outbox in `directory` holds, with its oldest rejected events, up to `most`. It
    /// blocks while it verifies the events, changes nothing, and works while a publisher uses the
    /// outbox.
    pub fn inspect(
        directory: &Path,
        most: usize,
    ) -> Result<(OutboxStatus, Vec<RejectedEvent>), Error> {
        let look = || loop {
            let storage = Arc::new(existing(directory)?);
            let (reader, recovery) = Reader::inspect(storage.clone())?;
            let (mut ledger, _) = Ledger::rebuild(&reader, &recovery)?;
            let oldest =
                ledger.rejected.first().map_or(ledger.settled.seq, |first| first.seqs.start);
            let mut cursor = reader.cursor_at(oldest.max(1));
            while let Some(entry) = cursor.read()? {
                ledger.is_damaged |=
                    matches!(entry, Entry::Lost(loss) if ledger.may_need(&loss.seqs));
            }
            let rejected = rejected::list(&reader, &ledger, most)?;
            // A file that the publisher has tidied away meanwhile would look like damage.
            if !ledger.is_damaged
                || reader.segments().iter().all(|one| storage.open(&one.name()).is_ok())
            {
                return Ok((ledger.status(reader.bytes()), rejected));
            }
        };
        look().map_err(Error::Outbox)
    }

    /// [`discard_rejected`](Self::discard_rejected) for an outbox that no publisher is using. It
    /// blocks.
    pub fn discard_rejected_in(directory: &Path) -> Result<u64, Error> {
        existing(directory).map_err(Error::Outbox)?;
        let mut store = Store::open(Place::Directory(directory.to_owned()).lock()?, DEFAULT_BYTES)?;
        store
            .discard_rejected()
            .and_then(|count| store.close().map(|()| count))
            .map_err(Error::Outbox)
    }

    pub(crate) async fn ended(&self) {
        let mut own = self.clone();
        while own.changed().await.is_some() {}
    }

    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Worker) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let (reply, answer) = oneshot::channel();
        let job: Job = Box::new(move |worker| {
            let result = work(worker);
            worker.publish_status();
            drop(reply.send(result));
        });
        self.jobs.send(job).await.map_err(|_| Error::Closed)?;
        answer.await.map_err(|_| Error::Closed)?.map_err(Error::Outbox)
    }
}

/// A mistyped path must not look like an empty outbox.
fn existing(directory: &Path) -> io::Result<DiskStorage> {
    let storage = DiskStorage::unlocked(directory);
    if holdline_journal::exists(&storage)? {
        return Ok(storage);
    }
    Err(io::Error::new(io::ErrorKind::NotFound, format!("there is none in {directory:?}")))
}
