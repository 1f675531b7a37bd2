//! Reads the part of the log that has left memory.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use holdline_journal::storage::{BLOCK_BYTES, run_work};
use holdline_journal::{Cursor, Entry, Reader};
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::position::{Gap, GapCause};
use tokio::sync::Semaphore;
use tracing::error;

use super::stored::{Piece, Stored};
use crate::limits::{FETCH_BYTES, MAX_DISK_READS};
use crate::log::record::{Record, decode_with_batch};

/// The retained events looked up at a time.
const RETAINED_PER_READ: usize = 8192;

/// For a retained event this close, reading on is cheaper than a seek.
const NEAR_SEQS: u64 = 256;

pub(super) struct History {
    reader: Reader,
    turns: Arc<Semaphore>,
}

/// Pieces of the log, and the cursor that now stands after them.
pub(super) struct Chunk {
    pub pieces: Vec<Piece>,
    pub cursor: Box<Cursor>,
}

impl History {
    pub fn new(reader: Reader) -> Self {
        Self { reader, turns: Arc::new(Semaphore::new(MAX_DISK_READS)) }
    }

    pub fn cursor_at(&self, seq: u64) -> Box<Cursor> {
        Box::new(self.reader.cursor_at(seq))
    }

    /// The chunk has no pieces only at the end of the log.
    pub fn read(&self, cursor: Box<Cursor>) -> impl Future<Output = io::Result<Chunk>> + use<> {
        self.in_turn(|| read_chunk(cursor))
    }

    /// Reads the first few of `seqs`, and says how many. One that has been cleaned away since is
    /// left out: it was replaced, and its replacement comes in its own place.
    pub fn read_retained(
        &self,
        seqs: &VecDeque<u64>,
    ) -> impl Future<Output = io::Result<(Vec<Piece>, usize)>> + use<> {
        let (reader, seqs) =
            (self.reader.clone(), Vec::from_iter(seqs.iter().copied().take(RETAINED_PER_READ)));
        self.in_turn(move || read_retained(&reader, &seqs))
    }

    fn in_turn<T: Send + 'static, W: FnOnce() -> T + Send + 'static>(
        &self,
        work: W,
    ) -> impl Future<Output = T> + use<T, W> {
        let (turns, is_blocking) = (self.turns.clone(), self.reader.is_blocking());
        async move {
            let turn = turns.acquire_owned().await;
            run_work(is_blocking, move || (work(), turn).0).await
        }
    }
}

fn read_chunk(mut cursor: Box<Cursor>) -> io::Result<Chunk> {
    let (mut pieces, mut bytes) = (Vec::new(), 0);
    while bytes < FETCH_BYTES
        && let Some(entry) = cursor.read()?
    {
        match entry {
            Entry::Record(found) if found.span > 0 => {
                let Some(stored) = decode(&found)? else { continue };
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
    Ok(Chunk { pieces, cursor })
}

fn read_retained(reader: &Reader, seqs: &[u64]) -> io::Result<(Vec<Piece>, usize)> {
    let (mut pieces, mut bytes, mut rest) = (Vec::new(), 0, seqs);
    let mut cursor = reader.cursor_at(seqs[0]);
    while let Some(&next) = rest.first().filter(|_| bytes < FETCH_BYTES) {
        if next > cursor.next_seq() + NEAR_SEQS {
            cursor = reader.cursor_at(next);
        }
        let Some(entry) = cursor.read()? else { return Ok((pieces, seqs.len())) };
        let passed;
        (passed, rest) = rest.split_at(rest.partition_point(|seq| *seq < cursor.next_seq()));
        match (entry, passed) {
            (_, []) => {}
            (Entry::Lost(_), [.., last]) => pieces.push(damage(next..last + 1)),
            (Entry::Record(found), _) => {
                let Some(Stored { first_seq, stamp, batch, .. }) = decode(&found)? else {
                    continue;
                };
                let chosen = batch.select(|slot| {
                    passed.binary_search(&(first_seq + u64::from(slot.offset))).is_ok()
                });
                let chosen = chosen.map(|batch| Arc::new(Stored::new(first_seq, stamp, batch)));
                bytes += chosen.as_ref().map_or(0, |chosen| chosen.cost());
                pieces.extend(chosen.map(Piece::Retained));
            }
        }
    }
    Ok((pieces, seqs.len() - rest.len()))
}

fn decode(found: &holdline_journal::Record) -> io::Result<Option<Stored>> {
    Ok(match decode_with_batch(found)? {
        (Record::Events(events), Some(batch)) => Some(Stored::new(found.seq, events.stamp, batch)),
        _ => None,
    })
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
