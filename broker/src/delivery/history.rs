//! Reads the part of the log that has left memory.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use futures_util::future::{BoxFuture, FutureExt, Shared};
use holdline_journal::storage::{BLOCK_BYTES, run_work};
use holdline_journal::{Cursor, Entry, Excerpt, Reader};
use holdline_protocol::batch::Batch;
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::position::{Gap, GapCause};
use tokio::sync::Semaphore;
use tokio::task::JoinError;
use tokio_util::task::TaskTracker;
use tracing::error;

use super::feed::Feed;
use super::router::Routing;
use super::stored::{Piece, Stored};
use crate::cluster::DamageWatch;
use crate::limits::{FETCH_BYTES, MAX_DISK_READS, SHARED_READ_BYTES};
use crate::log::record::decode_with_batch;
use crate::log::topic_keys::Query;

/// The single events looked up at a time.
const CHOSEN_PER_READ: usize = 8192;

/// For an event this close, reading on is cheaper than a seek.
const NEAR_SEQS: u64 = 256;

/// The batches of an excerpt, or `None` if only a cursor can tell what became of them.
type SharedRead = Shared<BoxFuture<'static, Option<Arc<[Arc<Stored>]>>>>;

pub(super) struct History {
    pub reader: Reader,
    damage: Option<Arc<DamageWatch>>,
    turns: Arc<Semaphore>,
    /// The latest reads, oldest first. Subscribers that lag together read and route a batch once.
    shared: Mutex<VecDeque<(Excerpt, SharedRead)>>,
    tasks: TaskTracker,
}

impl History {
    pub fn new(reader: Reader, damage: Option<Arc<DamageWatch>>) -> Self {
        let turns = Arc::new(Semaphore::new(MAX_DISK_READS));
        Self { reader, damage, turns, shared: Mutex::default(), tasks: TaskTracker::new() }
    }

    /// The next pieces, and the cursor that stands after them. There are none only at `head`, past
    /// which a cluster's log may not be committed.
    pub async fn scan(
        &self,
        mut cursor: Box<Cursor>,
        head: u64,
    ) -> io::Result<(Vec<Piece>, Box<Cursor>)> {
        let damage = self.damage.clone();
        self.in_turn(move || {
            let pieces = scan(&mut cursor, head, damage.as_deref())?;
            // A subscriber may now stall for days, and files are scarce.
            cursor.rest();
            Ok((pieces, cursor))
        })
        .await
    }

    /// What may match from `seq` to the end of its segment, if that has an index.
    pub async fn look_up(&self, seq: u64, query: Arc<Query>) -> Option<Vec<Excerpt>> {
        let reader = self.reader.is_indexed(seq).then(|| self.reader.clone())?;
        self.in_turn(move || reader.look_up(seq, |keys| query.may_match(keys))).await
    }

    /// Starts reading `excerpt`, unless that was done lately.
    pub fn read(&self, excerpt: &Excerpt, feed: &Arc<Feed>) -> SharedRead {
        let mut shared = self.shared.lock().unwrap();
        if let Some((_, read)) = shared.iter().rfind(|(other, _)| other == excerpt) {
            return read.clone();
        }
        let (feed, wanted) = (feed.clone(), excerpt.clone());
        let task = self.in_turn(move || {
            if feed.history.reader.is_blocking() {
                feed.strain.give_way();
            }
            let records = feed.history.reader.read_excerpt(&wanted)?;
            // The shared reads are counted by their size on disk.
            let is_small = |routing: &Routing, batch: &Batch| {
                routing.bytes() <= batch.bytes().len().max(BLOCK_BYTES)
            };
            let route = |batch: &Batch| {
                Some(feed.route(batch)).filter(|one| is_small(one, batch)).unwrap_or_default()
            };
            records.iter().map(|record| decode(record, route).ok()?.map(Arc::new)).collect()
        });
        let read = task.boxed().shared();
        shared.push_back((excerpt.clone(), read.clone()));
        let cost = |(excerpt, _): &(Excerpt, _)| FETCH_BYTES.max(excerpt.bytes() as usize);
        while shared.iter().map(cost).sum::<usize>() > SHARED_READ_BYTES {
            shared.pop_front();
        }
        read
    }

    pub fn has_free_turn(&self) -> bool {
        self.turns.available_permits() > 0
    }

    pub async fn finish_reads(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// Reads the first few of `seqs`, and says how many. One that has been cleaned away since is
    /// left out: if it was a retained value, its replacement comes in its own place.
    pub fn read_chosen(
        &self,
        seqs: &VecDeque<u64>,
    ) -> impl Future<Output = io::Result<(Vec<Piece>, usize)>> + use<> {
        let (reader, seqs) =
            (self.reader.clone(), Vec::from_iter(seqs.iter().copied().take(CHOSEN_PER_READ)));
        let damage = self.damage.clone();
        self.in_turn(move || read_chosen(&reader, &seqs, damage.as_deref()))
    }

    /// In a task of its own, since a subscriber that stalls must not hold a turn.
    fn in_turn<T: Send + 'static, W: FnOnce() -> T + Send + 'static>(
        &self,
        work: W,
    ) -> impl Future<Output = T> + use<T, W> {
        let (turns, is_blocking) = (self.turns.clone(), self.reader.is_blocking());
        let task = self.tasks.spawn(async move {
            let _turn = turns.acquire_owned().await;
            run_work(is_blocking, work).await
        });
        async {
            match task.await.map_err(JoinError::try_into_panic) {
                Ok(result) => result,
                Err(Ok(panic)) => std::panic::resume_unwind(panic),
                // The runtime is shutting down, and is about to drop this task too.
                Err(Err(_)) => std::future::pending().await,
            }
        }
    }
}

/// In a cluster, damage is no gap while another node has the events.
fn read(cursor: &mut Cursor, damage: Option<&DamageWatch>) -> io::Result<Option<Entry>> {
    match cursor.read()? {
        Some(Entry::Lost(loss)) if damage.is_some_and(|watch| watch.note_loss(&loss.seqs)) => {
            Err(io::Error::other("this node's copy is damaged"))
        }
        entry => Ok(entry),
    }
}

fn scan(cursor: &mut Cursor, head: u64, watch: Option<&DamageWatch>) -> io::Result<Vec<Piece>> {
    let (mut pieces, mut bytes) = (Vec::new(), 0);
    while bytes < FETCH_BYTES
        && cursor.next_seq() < head
        && let Some(entry) = read(cursor, watch)?
    {
        match entry {
            Entry::Record(found) if found.span > 0 => {
                let Some(stored) = decode(&found, unrouted)? else { continue };
                // A small batch pins the padded block that it was read in.
                bytes += stored.cost().max(BLOCK_BYTES);
                pieces.push(Piece::Batch(Arc::new(stored)));
            }
            Entry::Lost(loss) if !loss.seqs.is_empty() => match pieces.last_mut() {
                Some(Piece::Missing(gap)) if gap.last + 1 == loss.seqs.start => {
                    gap.last = loss.seqs.end - 1
                }
                _ => pieces.push(damage(loss.seqs)),
            },
            _ => {}
        }
    }
    Ok(pieces)
}

fn read_chosen(
    reader: &Reader,
    seqs: &[u64],
    watch: Option<&DamageWatch>,
) -> io::Result<(Vec<Piece>, usize)> {
    let (mut pieces, mut bytes, mut rest) = (Vec::new(), 0, seqs);
    let mut cursor = reader.cursor_at(seqs[0]);
    while let Some(&next) = rest.first().filter(|_| bytes < FETCH_BYTES) {
        if next > cursor.next_seq() + NEAR_SEQS {
            cursor = reader.cursor_at(next);
        }
        let Some(entry) = read(&mut cursor, watch)? else { return Ok((pieces, seqs.len())) };
        let passed;
        (passed, rest) = rest.split_at(rest.partition_point(|seq| *seq < cursor.next_seq()));
        match (entry, passed) {
            (_, []) => {}
            (Entry::Lost(_), [.., last]) => pieces.push(damage(next..last + 1)),
            (Entry::Record(found), _) => {
                let Some(Stored { first_seq, stamp, batch, .. }) = decode(&found, unrouted)? else {
                    continue;
                };
                let chosen = batch.select(|slot| {
                    passed.binary_search(&(first_seq + u64::from(slot.offset))).is_ok()
                });
                let stored = |batch| Stored::new(first_seq, stamp, batch, Routing::default());
                let chosen = chosen.map(stored).map(Arc::new);
                bytes += chosen.as_ref().map_or(0, |chosen| chosen.cost());
                pieces.extend(chosen.map(Piece::Retained));
            }
        }
    }
    Ok((pieces, seqs.len() - rest.len()))
}

/// For a batch that one subscriber has to itself.
fn unrouted(_: &Batch) -> Routing {
    Routing::default()
}

fn decode(
    found: &holdline_journal::Record,
    route: impl Fn(&Batch) -> Routing,
) -> io::Result<Option<Stored>> {
    let (record, batch) = decode_with_batch(found)?;
    Ok(record.stamp().zip(batch).map(|(stamp, batch)| {
        let routing = route(&batch);
        Stored::new(found.seq, stamp, batch, routing)
    }))
}

fn damage(seqs: Range<u64>) -> Piece {
    error!(seq = seqs.start, "the log is damaged here; run `holdline-broker check` to see how far");
    Piece::Missing(Gap {
        cause: GapCause::Damage,
        is_certain: false,
        first: seqs.start,
        last: seqs.end - 1,
    })
}

pub(super) fn unreadable(error: io::Error) -> ProtocolError {
    error!(%error, "cannot read the log");
    ErrorCode::STORAGE_FAILED.because(error)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use holdline_journal::Journal;
    use holdline_journal::storage::MemoryStorage;

    use super::*;

    #[tokio::test]
    async fn subscribers_that_stall_in_the_queue_keep_no_one_from_the_disk() {
        let (journal, _) = Journal::open(Arc::new(MemoryStorage::default())).unwrap();
        let history = History::new(journal.reader().clone(), None);
        let scan = || Box::pin(history.scan(Box::new(history.reader.cursor_at(1)), 1));
        let all_turns = history.turns.acquire_many(MAX_DISK_READS as u32).await;
        let mut stalled = Vec::from_iter((0..MAX_DISK_READS).map(|_| scan()));
        assert!(stalled.iter_mut().all(|read| read.now_or_never().is_none()));
        drop(all_turns);
        tokio::time::timeout(Duration::from_secs(30), scan()).await.unwrap().unwrap();
    }
}
